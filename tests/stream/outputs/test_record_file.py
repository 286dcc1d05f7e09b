import os
from pathlib import Path

import pytest

from chirpwatch.stream.core.errors import InputError
from chirpwatch.stream.outputs.record_file import read_events, write_records
from chirpwatch.stream.records import Estimate


def make_record(second):
    nulls = dict.fromkeys(["chirp_mass", "eccentricity", "log_odds_eccentric"])
    values = {"ifos": ["H1"], "snr": 9, "flags": [], "model_hash": "", "reference_frequency": 15}
    return Estimate(id=f"CW{second}", gpstime=second, **values, **nulls)


def encode_lines(*seconds):
    return "".join(f"{make_record(second).to_json()}\n" for second in seconds).encode()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "out.jsonl"


def test_write_records_replaces_file_only_with_overwrite(path):
    path.write_text("existing")
    with pytest.raises(InputError, match=r"out\.jsonl exists"):
        write_records([make_record(1)], path, overwrite=False)
    assert path.read_text() == "existing"
    write_records([make_record(1)], path, overwrite=True)
    assert path.read_bytes() == encode_lines(1)


def test_write_records_interrupted_leaves_file_unchanged(path):
    def generate_records():
        yield make_record(2)
        raise KeyboardInterrupt

    path.write_bytes(encode_lines(1))
    with pytest.raises(KeyboardInterrupt):
        write_records(generate_records(), path, overwrite=True)
    assert path.read_bytes() == encode_lines(1)
    assert list(path.parent.iterdir()) == [path]


def test_write_records_missing_directory_raises_input_error(tmp_path):
    with pytest.raises(InputError, match=r"cannot write .*directory is missing"):
        write_records([], tmp_path / "absent" / "out.jsonl", overwrite=False)


def test_records_pass_through_pipe():
    read_descriptor, write_descriptor = os.pipe()
    write_records([make_record(1)], Path(f"/dev/fd/{write_descriptor}"), overwrite=False)
    os.close(write_descriptor)
    (event,) = read_events(Path(f"/dev/fd/{read_descriptor}"))
    os.close(read_descriptor)
    assert event.estimate == make_record(1)


def test_read_events_skips_only_partial_last_line(path):
    first, second = encode_lines(1, 2).splitlines()
    for length in range(1, len(second)):
        path.write_bytes(first + b"\n" + second[:length])
        assert [event.record for event in read_events(path)] == [make_record(1)]
    for separator in (b"", b"\r"):
        path.write_bytes(first + separator + second)
        with pytest.raises(InputError, match=r"line 1 .*trailing characters"):
            read_events(path)
