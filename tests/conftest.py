import logging
import os
import signal
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import settings

from chirpwatch.stream.cli import main as stream_main
from chirpwatch.stream.sources.live.leap_seconds import import_gpstime_offline
from chirpwatch.training.cli import main as training_main
from support.frame_producer import make_topic_names
from support.kafka_broker import list_missing_tools, run_broker
from support.requirements import skip_or_fail

settings.register_profile("quick", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def data_dir():
    """The directory of real detector data."""
    default = Path(__file__).resolve().parents[2] / "shared" / "data"
    directory = Path(os.environ.get("CHIRPWATCH_TEST_DATA", default))
    if not (directory / "events").is_dir():
        skip_or_fail(f"no real detector data in {directory}; set CHIRPWATCH_TEST_DATA")
    return directory


@pytest.fixture(scope="session")
def broker_process():
    """The session's Kafka broker, for tests that stop it. They must start it again."""
    if missing := list_missing_tools():
        skip_or_fail(f"the Kafka broker needs Java 25 and Maven; not found: {', '.join(missing)}")
    with run_broker() as running:
        yield running


@pytest.fixture(scope="session")
def broker(broker_process):
    """The address of a real Kafka broker."""
    return broker_process.address


@pytest.fixture
def topics():
    """Topic names by detector that no other test uses."""
    return make_topic_names()


@pytest.fixture(scope="session")
def lldd():
    """Make igwn-lldd-common importable: its gpstime goes online if its leap seconds are old."""
    import_gpstime_offline()


@pytest.fixture
def chirpwatch(capsys, monkeypatch):
    """Run the command in this process, and return its exit status and what it printed."""
    return partial(run_command, stream_main, capsys, monkeypatch)


@pytest.fixture
def chirpwatch_train(capsys, monkeypatch):
    return partial(run_command, training_main, capsys, monkeypatch)


def run_command(main, capsys, monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["chirpwatch", *map(str, arguments)])
    monkeypatch.setattr(logging.getLogger("chirpwatch"), "handlers", [])
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr("gc.freeze", lambda: None)
    capsys.readouterr()
    with pytest.raises(SystemExit) as exit_:
        main()
    printed = capsys.readouterr()
    return SimpleNamespace(status=exit_.value.code, out=printed.out, err=printed.err)
