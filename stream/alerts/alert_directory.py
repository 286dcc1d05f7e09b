"""The directory of `--alert-dir`, which holds each event's latest notice, sky map and samples."""

import json
import logging
import os
import pickle
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryFile

from chirpwatch.kernels.storage import open_atomic
from chirpwatch.stream.alerts.alert import NO_REVISION, Alert, Revision, get_revision
from chirpwatch.stream.core.errors import InputError
from chirpwatch.stream.outputs.event_data_store import encode_file_name

logger = logging.getLogger(__name__)

NOTICE_FILE_NAME, SKY_MAP_FILE_NAME = "alert.json", "skymap.multiorder.fits"
SAMPLES_FILE_NAME, _SAMPLER_INPUT_FILE_NAME = "posterior.h5", ".sampler-input.npz"
_EVENT_FILE_NAMES = NOTICE_FILE_NAME, SKY_MAP_FILE_NAME, SAMPLES_FILE_NAME, _SAMPLER_INPUT_FILE_NAME


class AlertDirectory:
    """Writes `path`/ID/. With `overwrite`, the notices that exist at the start do not count.

    `on_sampler_input` is called with the path of each new input for `write_samples`.
    """

    def __init__(self, path: Path, overwrite: bool = False) -> None:
        self.name, self._path = str(path), path
        try:
            path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"--alert-dir {path} cannot be created: {error.strerror}") from error
        if not os.access(path, os.W_OK):
            raise InputError(f"--alert-dir {path} is read-only")
        # A standby must not replace what the active instance writes after this.
        self._stale_directories = set(path.iterdir() if overwrite else ())
        self.on_sampler_input: Callable[[Path], None] = lambda _: None
        self._samples_lock = threading.Lock()

    def write(self, alert: Alert) -> bool:
        """Store `alert`, unless the same or a later notice is there. Return whether it did.

        The notice is written last, so its reader finds the map. Earlier samples are deleted.
        """
        directory = get_event_directory(self._path, alert.event_id)
        is_stale = directory in self._stale_directories
        if not is_stale and _read_revision(directory) >= get_revision(alert.notice):
            return False
        directory.mkdir(parents=True, exist_ok=True)
        input_path, sampler_input = directory / _SAMPLER_INPUT_FILE_NAME, alert.sampler_input
        with self._samples_lock:
            _replace_file(input_path, sampler_input.to_bytes() if sampler_input else None)
            _replace_file(directory / SAMPLES_FILE_NAME, None)
        _replace_file(directory / SKY_MAP_FILE_NAME, alert.sky_map_fits)
        _replace_file(directory / NOTICE_FILE_NAME, f"{alert.to_json()}\n".encode())
        self._stale_directories.discard(directory)
        if sampler_input:
            self.on_sampler_input(input_path)
        return True

    def find_sampler_inputs(self) -> list[Path]:
        """Return the paths of the inputs that have no samples yet, in the order of their ids."""
        return sorted(self._path.glob(f"*/{_SAMPLER_INPUT_FILE_NAME}"))

    def read_sampler_input(self, path: Path) -> bytes | None:
        """Return the input at `path`, or None if it has been sampled or retracted."""
        with suppress(FileNotFoundError):
            return path.read_bytes()
        return None

    def write_samples(self, input_path: Path, sampled_input: bytes, samples: bytes | None) -> None:
        """Replace an input with its `samples`, if any, unless a later notice has changed it."""
        with self._samples_lock:
            if self.read_sampler_input(input_path) == sampled_input:
                _replace_file(input_path.with_name(SAMPLES_FILE_NAME), samples)
                _replace_file(input_path, None)

    @contextmanager
    def defer_writes(self) -> Iterator[Callable[[Alert], None]]:
        """Yield a function that takes alerts, which are written if the block raises nothing.

        The files that they overwrite are all deleted first, so a failed write leaves none of those.
        """
        directories = []

        def add_alert(alert: Alert) -> None:
            directories.append(get_event_directory(self._path, alert.event_id))
            pickle.dump(alert, file)

        # A long search has more alerts than fit in memory. The file has no name, so none is left.
        with TemporaryFile(dir=self._path) as file:
            yield add_alert
            file.seek(0)
            with self._samples_lock:
                for directory in self._stale_directories.intersection(directories):
                    for name in _EVENT_FILE_NAMES:
                        _replace_file(directory / name, None)
            for _ in directories:
                if not self.write(alert := pickle.load(file)):
                    message = "%s already has an alert for %s; pass --overwrite to replace it"
                    logger.warning(message, self.name, alert.event_id)


def get_event_directory(alert_directory: Path, event_id: str) -> Path:
    """Return the directory of one event's files."""
    return alert_directory / encode_file_name(event_id, "")


def _replace_file(path: Path, contents: bytes | None) -> None:
    """Write `contents` atomically, or delete the file if that is None."""
    if contents is None:
        path.unlink(missing_ok=True)
        return
    with open_atomic(path) as file:
        file.write(contents)


def _read_revision(directory: Path) -> Revision:
    with suppress(FileNotFoundError, ValueError, KeyError, TypeError, AttributeError):
        return get_revision(json.loads((directory / NOTICE_FILE_NAME).read_bytes()))
    return NO_REVISION
