"""An offline import of gpstime, which the Arrakis client and igwn-lldd-common depend on."""

import importlib
import importlib.resources
import os
import re
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch


def import_gpstime_offline() -> None:
    """Import gpstime, with tzdata's leap seconds if the system's table has expired.

    On import, gpstime downloads a table unless the system or its cache has one that is unexpired.
    """
    table = importlib.resources.files("tzdata.zoneinfo").joinpath("leapseconds").read_text()
    with TemporaryDirectory() as cache_home, patch.dict(os.environ, XDG_CACHE_HOME=cache_home):
        path = Path(cache_home, "gpstime", "leapseconds")
        path.parent.mkdir()
        path.write_text(re.sub(r"#expires \d+", "#expires 9999999999", table))
        importlib.import_module("gpstime")
