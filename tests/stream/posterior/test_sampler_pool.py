"""The pool's processes are real, and run `list_input_detectors` in place of the sampler."""

import multiprocessing
import os
import subprocess
import sys
from pathlib import Path

import pytest

from chirpwatch.stream.alerts.alert import Alert
from chirpwatch.stream.alerts.alert_directory import AlertDirectory
from chirpwatch.stream.alerts.sampler_input import SamplerInput
from chirpwatch.stream.posterior.sampler_pool import SamplerPool
from support.run_process import TIMEOUT_SECONDS, wait_until
from support.synthetic_samples import list_input_detectors, make_event


def make_update(name, detectors=("H1", "L1"), flags=()):
    event_strain, estimate = make_event(name, detectors)
    estimate = estimate.model_copy(update={"flags": list(map(str, flags))})
    notice = {"alert_type": "UPDATE", "superevent_id": name, "event": {"instruments": detectors}}
    return Alert(name, notice, None, SamplerInput(event_strain, estimate))


def make_retraction(name):
    return Alert(name, {"alert_type": "RETRACTION", "superevent_id": name, "event": None})


@pytest.fixture
def directory(tmp_path):
    return AlertDirectory(tmp_path / "alerts")


@pytest.fixture
def fifo(tmp_path):
    """Opening it for writing waits until a worker samples an update that has it as a flag."""
    os.mkfifo(path := tmp_path / "fifo")
    return path


def read_samples(directory):
    paths = Path(directory.name).glob("*/posterior.h5")
    return {path.parent.name: path.read_text() for path in paths}


def test_samples_are_those_of_latest_notice(directory, fifo):
    with SamplerPool(directory, sample=list_input_detectors) as pool:
        directory.write(make_update("CW1", flags=[fifo]))
        with fifo.open("w"):
            directory.write(make_retraction("CW1"))
            directory.write(make_update("CW2"))
            assert pool.pending_count == 2
        assert pool.drain(TIMEOUT_SECONDS)
        assert read_samples(directory) == {"CW2": "H1 L1"}

        directory.write(make_update("CW3", flags=[fifo]))
        with fifo.open("w"):
            directory.write(make_update("CW3", ("H1", "L1", "V1")))
            directory.write(make_retraction("CW2"))
        assert pool.drain(TIMEOUT_SECONDS)
    assert read_samples(directory) == {"CW3": "H1 L1 V1"}
    assert directory.find_sampler_inputs() == []


def test_exit_ends_process_and_next_pool_completes_newest_first(directory, fifo, caplog):
    earlier_children = set(multiprocessing.active_children())
    directory.write(make_update("CW1"))
    directory.write(make_update("CW2", flags=[fifo]))
    with SamplerPool(directory, sample=list_input_detectors):
        writer = fifo.open("w")
    wait_until(lambda: set(multiprocessing.active_children()) <= earlier_children)
    writer.close()
    assert read_samples(directory) == {}
    assert "lacks the posterior samples of 2 events" in caplog.text
    with (
        SamplerPool(directory, worker_count=2, sample=list_input_detectors) as pool,
        fifo.open("w"),
    ):
        wait_until(lambda: pool.pending_count == 1)
        assert read_samples(directory) == {"CW1": "H1 L1"}


def test_exception_and_crash_affect_only_their_own_samples(directory, caplog):
    for name, flags in {"CW1": [], "CW2": ["raise"], "CW3": ["crash"]}.items():
        directory.write(make_update(name, flags=flags))
    with SamplerPool(directory, sample=list_input_detectors) as pool:
        assert pool.drain(TIMEOUT_SECONDS)
    assert read_samples(directory) == {"CW1": "H1 L1"}
    assert len(list(Path(directory.name).glob("*/alert.json"))) == 3
    assert "the likelihood is not finite" in caplog.text
    assert [path.parent.name for path in directory.find_sampler_inputs()] == ["CW3"]


def test_process_ends_when_its_parent_is_killed(directory, fifo):
    directory.write(make_update("CW1", flags=[fifo]))
    code = f"""
import pathlib, sys
sys.path[:] = {sys.path!r}
from chirpwatch.stream.posterior.sampler_pool import AlertDirectory, SamplerPool
from support.synthetic_samples import list_input_detectors
SamplerPool(AlertDirectory(pathlib.Path({directory.name!r})), sample=list_input_detectors).drain()
"""
    command = [sys.executable, "-c", code]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as parent, fifo.open("w"):
        parent.kill()
        # The pipe ends only when the worker, which has inherited it, is gone too.
        parent.communicate(timeout=TIMEOUT_SECONDS)
