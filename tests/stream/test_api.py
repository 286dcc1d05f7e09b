import h5py
import numpy as np
import pycbc.types
import pytest
from gwpy.timeseries import StateVector, TimeSeries

from chirpwatch.stream import api
from chirpwatch.stream.outputs.mlgwsc import write_challenge_file
from chirpwatch.stream.records import Interval, parse_record
from chirpwatch.stream.simulation.injections import Injection, simulate_strain
from support.strain_files import GPS, generate_noise, write_gwosc

INJECTIONS = [Injection(GPS + 20.2, 30, 25, 20), Injection(GPS + 40.7, 35, 30, 20)]


def read_records(path):
    return [parse_record(line) for line in path.read_text().splitlines()]


def summarize_records(records):
    return [(record.kind, record.id, record.gpstime, record.snr) for record in records]


@pytest.fixture(scope="module")
def strain():
    return {
        detector: TimeSeries(samples, t0=GPS, sample_rate=1024, name=f"{detector}:STRAIN")
        for detector, samples in simulate_strain(GPS, 48, INJECTIONS, 1024).items()
    }


@pytest.fixture(scope="module")
def records(strain):
    results = api.search(strain)
    assert [record.id for record in results[::2]] == [f"CW{GPS + 20}", f"CW{GPS + 40}"]
    return results


@pytest.fixture
def challenge_file(strain, tmp_path):
    """Two segments of each detector, saved as the challenge's generator saves them."""
    path = tmp_path / "foreground.hdf"
    for detector, series in strain.items():
        for gps, half in zip((GPS, GPS + 24), np.split(series.value, 2), strict=True):
            segment = pycbc.types.TimeSeries(half, delta_t=1 / 1024, epoch=gps)
            segment.save(str(path), group=f"{detector}/{gps}")
    return path


def test_series_give_same_records_as_files(chirpwatch, strain, records, tmp_path):
    paths = [write_gwosc(tmp_path, name, GPS, series.value) for name, series in strain.items()]
    chirpwatch("search", *paths, "--output", tmp_path / "out.jsonl")
    assert read_records(tmp_path / "out.jsonl") == records
    printed = chirpwatch("estimate", *paths, "--gps", "2018-01-14T21:20:02.2").out
    assert parse_record(printed) == api.estimate(strain, GPS + 20.2)


def test_segments_in_any_order_are_joined(strain, records):
    segments = [part for series in strain.values() for part in (series[9000:], series[:9500])]
    assert api.search(segments) == records


def test_state_vector_vetoes_detector(strain):
    state = StateVector([511, 0], t0=GPS, dt=24, dtype="u4")
    results = api.search(strain | {"L1:GDS-CALIB_STATE_VECTOR": state})
    assert [record.ifos for record in results[::2]] == [["H1", "L1"], ["H1"]]


def test_interval_gives_triggers_of_whole_search(strain, records):
    time = records[2].gpstime
    restricted = api.search(strain, start=time, end=time + 0.01)
    assert summarize_records(restricted) == summarize_records(records[2:])
    assert (restricted[0].detection_statistic, restricted[1]) == (
        records[2].detection_statistic,
        records[3],
    )
    assert summarize_records(api.search(strain, end=time)) == summarize_records(records[:2])


@pytest.mark.parametrize(
    ("invalid_strain", "expected_error"),
    [
        ({"H1": generate_noise(1)}, "must be a gwpy TimeSeries, not numpy.ndarray"),
        ("H-H1_A-1-2.gwf", "must be a gwpy TimeSeries"),
        (TimeSeries(generate_noise(1), sample_rate=1024), "which detector"),
        ({"H1": TimeSeries(generate_noise(1), sample_rate=1000)}, "1000 Hz"),
        ({"H1": TimeSeries(generate_noise(1)[:3], times=[0, 1, 3])}, "not evenly sampled"),
        ({"V1": TimeSeries(generate_noise(1), sample_rate=1024)}, "only V1"),
        ({"H1": TimeSeries(generate_noise(2), sample_rate=1024)}, "too little data"),
        ({}, "no time series"),
    ],
)
def test_invalid_series_are_rejected(invalid_strain, expected_error):
    with pytest.raises(api.InputError, match=expected_error):
        api.search(invalid_strain)


def test_event_table_masks_absent_estimates(records, tmp_path):
    path = tmp_path / "records.jsonl"
    path.write_text("".join(f"{record.to_json()}\n" for record in records[:3]))
    table = api.event_table(path)
    assert table["time"].tolist() == [record.gpstime for record in records[::2]]
    assert table["chirp_mass_upper"].tolist() == [records[1].chirp_mass.upper, None]
    assert table["far"].tolist() == [record.far for record in records[::2]]
    assert api.event_table([]).colnames == table.colnames


def test_event_table_has_flags_and_marks_upper_limits(records):
    flagged = [record.model_copy(update={"flags": ["injection", "cat2"]}) for record in records[:2]]
    detected = {"eccentricity": Interval(median=0.2, lower=0.1, upper=0.3), "log_odds_eccentric": 5}
    table = api.event_table([*flagged, records[2], records[3].model_copy(update=detected)])
    assert table["flags"].tolist() == table["estimate_flags"].tolist() == ["injection,cat2", ""]
    assert table["eccentricity_is_upper_limit"].tolist() == [True, False]


def test_event_table_has_spin_mass_ratio_and_eccentricity_at_10_hz(records):
    interval = Interval(median=0.2, lower=0.1, upper=0.3)
    names = "eccentricity_10hz", "mass_ratio", "chi_eff"
    values = dict.fromkeys(names, interval) | {"max_eccentricity": 0.4}
    (row,) = api.event_table([records[0], records[1].model_copy(update=values)])
    assert [row[f"{name}_upper"] for name in names] == [0.3] * 3
    assert row["max_eccentricity"] == 0.4


def test_challenge_output_has_mlgwsc_format(chirpwatch, challenge_file, records, tmp_path):
    assert chirpwatch("search", challenge_file, "--output", tmp_path / "events.hdf").status == 0
    with h5py.File(tmp_path / "events.hdf") as file:
        times, statistics, tolerances = np.vstack([file["time"], file["stat"], file["var"]])
    for injection, trigger in zip(INJECTIONS, records[::2], strict=True):
        assert statistics[abs(times - injection.gps) <= tolerances] == [trigger.detection_statistic]
    assert set(tolerances) == {0.1}


def test_challenge_output_excludes_single_detector_triggers(chirpwatch, records, tmp_path):
    single, output = records[0].model_copy(update={"ifos": ["L1"]}), tmp_path / "events.hdf"
    write_challenge_file([single, *records[1:]], output)
    with h5py.File(output) as file:
        assert file["time"][:].tolist() == [records[2].gpstime]
    path = write_gwosc(tmp_path, "H1", GPS, generate_noise(1))
    assert "no file holds L1" in chirpwatch("search", path, "--output", output, "--overwrite").err


@pytest.mark.parametrize("command", [["search"], ["estimate", "--gps", GPS + 20.2]])
def test_input_file_is_never_overwritten(chirpwatch, challenge_file, command):
    before = challenge_file.read_bytes()
    result = chirpwatch(*command, challenge_file.parent, "--output", challenge_file, "--overwrite")
    assert "one of the inputs" in result.err
    assert result.status == 1
    assert challenge_file.read_bytes() == before


def test_config_file_accepts_gps_and_utc_times(chirpwatch, challenge_file, tmp_path):
    config = tmp_path / "settings.toml"
    config.write_text(f"start = 2018-01-14T21:20:10Z\nend = {GPS + 45}\ngps = {GPS + 20.2}")
    printed = chirpwatch("search", challenge_file, "--config", config).out
    assert f"CW{GPS + 20}" not in printed
    assert f"CW{GPS + 40}" in printed
    assert f"CW{GPS + 20}" in chirpwatch("estimate", challenge_file, "--config", config).out


@pytest.mark.parametrize(
    ("options", "expected_error"),
    [
        (["--start", GPS + 48], "outside the files"),
        (["--end", GPS], "outside the files"),
        (["--start", GPS + 9, "--end", GPS + 8], "must be before --end"),
    ],
)
def test_interval_without_data_is_rejected(chirpwatch, challenge_file, options, expected_error):
    result = chirpwatch("search", challenge_file, *options)
    assert expected_error in result.err
    assert result.status == 1
