from functools import cache

import pytest

from chirpwatch.stream.core.detectors import SEARCH_DETECTORS
from chirpwatch.stream.simulation.injections import Injection, simulate_strain
from support.frame_producer import START_GPS, make_frame
from support.run_process import make_kafka_options

SAMPLE_RATE, DURATION_SECONDS = 1024, 64
INJECTIONS = [
    Injection(START_GPS + 20.3, 36, 29, snr=20),
    Injection(START_GPS + 50.6, 30, 22, snr=18),
]


@pytest.fixture(autouse=True)
def _isolate_state_home(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))


@pytest.fixture(autouse=True)
def _keep_sampler_priority(monkeypatch):
    """A test that waits for samples must not yield its core to the other tests."""
    monkeypatch.setattr("chirpwatch.stream.online.service.SAMPLER_NICENESS", 0)


@cache
def simulate_default_strains():
    return simulate_strain(START_GPS, DURATION_SECONDS, INJECTIONS, SAMPLE_RATE)


class FrameDirectories:
    """Periodic strain with injections at 20 s and 50 s, and directories for its frames."""

    def __init__(self, root):
        self.strains, self.sample_rate, self._root = simulate_default_strains(), SAMPLE_RATE, root
        self.options = [f"--frame-dir={name}={root / name}" for name in SEARCH_DETECTORS]

    def get_path(self, detector, second):
        name = f"{detector[0]}-{detector}_llhoft-{START_GPS + second}-1.gwf"
        return self._root / detector / name

    def write(self, seconds, detectors=SEARCH_DETECTORS, strains=None):
        for second in seconds:
            for detector in detectors:
                strain = (strains or self.strains)[detector]
                temporary_path = self._root / detector / ".partial.gwf"
                temporary_path.parent.mkdir(exist_ok=True)
                temporary_path.write_bytes(make_frame(strain, detector, second, SAMPLE_RATE))
                temporary_path.rename(self.get_path(detector, second))


@pytest.fixture
def frames(tmp_path):
    return FrameDirectories(tmp_path)


@pytest.fixture
def output_path(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.fixture
def run_until_idle(chirpwatch, output_path):
    """Run in this process until the source has no more frames."""

    def run(*options, output=output_path):
        common_options = ["--idle-timeout=0", "--listen=127.0.0.1:0", f"--output={output}"]
        return chirpwatch("run", *common_options, *options)

    return run


@pytest.fixture
def run_on_directories(run_until_idle, frames):
    return lambda *options, **keywords: run_until_idle(*frames.options, *options, **keywords)


@pytest.fixture
def run_on_topics(run_until_idle, broker, topics):
    return lambda *options: run_until_idle(*make_kafka_options(broker, topics), *options)
