import json
import shutil
import signal
from functools import partial
from types import SimpleNamespace

import pytest

from chirpwatch.kernels.conversions import compute_chirp_mass
from chirpwatch.models.inference.model import get_model_path
from chirpwatch.stream.alerts.alert_directory import AlertDirectory
from chirpwatch.stream.outputs import interrupts
from chirpwatch.stream.records import parse_record
from chirpwatch.stream.simulation.injections import Injection, simulate_strain
from support.strain_files import GPS, generate_noise, write_gwosc


def read_records(path):
    return [parse_record(line) for line in path.read_text().splitlines()]


@pytest.fixture(scope="module")
def strain_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("strain")
    strains = simulate_strain(GPS, 32, [Injection(GPS + 15.2, 30, 25, 20)], 1024)
    for detector, strain in strains.items():
        write_gwosc(directory, detector, GPS, strain)
    return directory


def test_search_prints_table_and_writes_records(chirpwatch, strain_directory, tmp_path):
    result = chirpwatch("search", strain_directory, "--output", tmp_path / "out.jsonl")
    assert result.status == 0
    assert [(record.kind, record.id) for record in read_records(tmp_path / "out.jsonl")] == [
        (kind, f"CW{GPS + 15}") for kind in ("trigger", "estimate")
    ]
    assert result.out.count(f"CW{GPS + 15}") == 3
    assert "…" not in result.out


def test_search_lists_unsearched_time_below_tables(chirpwatch, strain_directory):
    printed = chirpwatch("search", strain_directory, "--end", GPS + 40).out
    assert printed.splitlines()[-2:] == [
        f"Not searched: GPS {GPS:.1f} to {GPS + 8.5:.1f} (8.5 s; warming up)",
        f"Not searched: GPS {GPS + 32:.1f} to {GPS + 40:.1f} (8 s; no data)",
    ]
    assert "Not searched" not in chirpwatch("search", strain_directory, "--start", GPS + 10).out


def test_search_overwrite_replaces_outputs_only_on_success(
    chirpwatch, strain_directory, tmp_path, monkeypatch
):
    def read_files():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    def interrupt(*_):
        raise KeyboardInterrupt

    arguments = "search", strain_directory, "--output", tmp_path / "out.jsonl", "--overwrite"
    chirpwatch(*arguments)
    expected = read_files()
    names = {"out.jsonl", "coverage.jsonl"}
    assert {path.name for path in expected} == names | {f"CW{GPS + 15}.npz"}
    with monkeypatch.context() as patch:
        patch.setattr("chirpwatch.stream.outputs.record_file.open_atomic", interrupt)
        assert chirpwatch(*arguments, "--start", GPS + 20).status == 130
    assert read_files() == expected
    assert chirpwatch(*arguments, "--start", GPS + 20).status == 0
    assert {path.name for path in read_files()} == names
    assert read_records(tmp_path / "out.jsonl") == []


def test_interrupted_search_leaves_alerts_unchanged(
    chirpwatch, strain_directory, tmp_path, monkeypatch
):
    def interrupt(*_):
        raise KeyboardInterrupt

    notice_path = tmp_path / "alerts" / f"CW{GPS + 15}" / "alert.json"
    notice_path.parent.mkdir(parents=True)
    notice_path.write_text("earlier")
    options = f"--output={tmp_path / 'out.jsonl'}", f"--alert-dir={tmp_path / 'alerts'}"
    monkeypatch.setattr("chirpwatch.stream.outputs.record_file.open_atomic", interrupt)
    assert chirpwatch("search", strain_directory, *options, "--overwrite").status == 130
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == [notice_path]
    assert notice_path.read_text() == "earlier"


def test_interrupt_after_records_are_replaced_waits_for_alerts(
    chirpwatch, strain_directory, tmp_path, monkeypatch, request
):
    def interrupt_and_write(directory, alert):
        signal.raise_signal(signal.SIGINT)
        return write(directory, alert)

    notice_path, write = tmp_path / "alerts" / f"CW{GPS + 15}" / "alert.json", AlertDirectory.write
    notice_path.parent.mkdir(parents=True)
    notice_path.write_text("earlier")
    options = f"--output={tmp_path / 'out.jsonl'}", f"--alert-dir={tmp_path / 'alerts'}"
    monkeypatch.setattr(AlertDirectory, "write", interrupt_and_write)
    # The fixture disables `signal.signal`, and a background job inherits an ignored SIGINT.
    monkeypatch.setattr(interrupts, "signal", SimpleNamespace(**vars(signal)))
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(partial(signal.signal, signal.SIGINT, handler))
    assert chirpwatch("search", strain_directory, *options, "--overwrite").status == 130
    assert len(read_records(tmp_path / "out.jsonl")) == 2
    assert '"alert_type":"UPDATE"' in notice_path.read_text()


def test_search_real_frames_and_hdf5_give_equal_records(chirpwatch, data_dir, tmp_path):
    chirpwatch("search", *data_dir.glob("formats/*LOSC*.gwf"), "--output", tmp_path / "gwf")
    chirpwatch("search", data_dir / "events/GW150914", "--output", tmp_path / "hdf5")
    assert read_records(tmp_path / "gwf") == read_records(tmp_path / "hdf5") != []


def test_estimate_locates_merger_near_rounded_time(chirpwatch, strain_directory):
    record = parse_record(chirpwatch("estimate", strain_directory, "--gps", GPS + 15.1).out)
    assert record.gpstime == pytest.approx(GPS + 15.2, abs=0.04)
    assert record.chirp_mass.median == pytest.approx(compute_chirp_mass(30, 25), rel=0.1)


def test_options_override_config_file(chirpwatch, strain_directory, tmp_path):
    config, output = tmp_path / "settings.toml", tmp_path / "out.jsonl"
    lines = [f"output = '{output}'", "screen-threshold = 1e6", "[topic]", "H1 = 'for-run'"]
    config.write_text("\r\n".join(lines), encoding="utf-8-sig")
    assert chirpwatch("search", strain_directory, "--config", config).status == 0
    assert read_records(output) == []
    chirpwatch(
        "search", strain_directory, "--config", config, "--screen-threshold", 2, "--overwrite"
    )
    assert len(read_records(output)) == 2


def assert_error(result, expected_error):
    assert result.status == 1
    (line,) = result.err.splitlines()
    assert line.startswith("error: ")
    assert expected_error in line


@pytest.mark.parametrize(
    ("arguments", "expected_error"),
    [
        (["search", "absent.hdf5"], "absent.hdf5"),
        (["search", "--channel", "H1=H1:NOTHING"], "H1:NOTHING"),
        (["search", "--max-far", "-1"], "max_far"),
        (["search", "--screen", "nothing"], "edat-paper"),
        (["search", "--screen", "eanet"], "for --estimator"),
        (["search", "--bank", "absent.npz"], "absent.npz"),
        (["search", "--bank", __file__], "not a valid template bank"),
        (["search", "--output", "absent/out.jsonl"], "directory is missing"),
        (["estimate", "--gps", "5"], "outside the files"),
        (["estimate", "--gps", GPS + 2], "too little"),
    ],
)
def test_invalid_input_gives_one_error_line(
    chirpwatch, strain_directory, arguments, expected_error
):
    assert_error(chirpwatch(*arguments, strain_directory), expected_error)


def test_search_with_too_little_data_leaves_output_unchanged(chirpwatch, tmp_path):
    path, output = write_gwosc(tmp_path, "H1", GPS, generate_noise(8)), tmp_path / "out.jsonl"
    output.write_text("existing")
    assert_error(chirpwatch("search", path, "--output", output), "exists")
    assert_error(chirpwatch("search", path, "--output", output, "--overwrite"), "too little data")
    assert output.read_text() == "existing"


def test_corrupt_or_newer_model_is_rejected(chirpwatch, strain_directory, tmp_path):
    graph = tmp_path / "custom.onnx"
    card = json.loads(get_model_path("edat").with_suffix(".json").read_text())
    shutil.copy(get_model_path("edat"), graph)
    graph.with_suffix(".json").write_text(json.dumps(card | {"format": 99}))
    assert_error(chirpwatch("search", strain_directory, "--screen", graph), "later release")
    graph.write_bytes(graph.read_bytes()[:1000])
    assert_error(chirpwatch("search", strain_directory, "--screen", graph), "corrupt")
