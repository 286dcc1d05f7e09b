"""Injection campaigns: the population, the sensitive distance, and the command."""

import csv
import json
import re
from itertools import product

import numpy as np
import pytest
from pycbc.filter import sigma
from pycbc.inject import InjectionSet
from pycbc.io import FieldArray
from pycbc.psd import from_string
from pycbc.types import TimeSeries

from chirpwatch.kernels.conversions import compute_chirp_mass
from chirpwatch.stream.core.errors import InputError
from chirpwatch.stream.core.gps_time import to_seconds
from chirpwatch.stream.offline.executor import open_executor
from chirpwatch.stream.simulation.injections import simulate_strain
from chirpwatch.stream.simulation.noise import O3_DESIGN_PSD
from chirpwatch.training.campaign.injection_matching import InjectionMatcher
from chirpwatch.training.campaign.injections import INJECTION_DTYPE, draw_injections
from chirpwatch.training.campaign.recipe import Campaign, Run
from chirpwatch.training.campaign.result_cache import ResultCache
from chirpwatch.training.campaign.segments import SegmentGenerator, load_psds
from chirpwatch.training.campaign.sensitivity import (
    MatchedInjections,
    compute_sensitive_distance,
    describe_short_background,
    plot_sensitivity,
    summarize_sensitivity,
)
from chirpwatch.training.preparation import read_merger_times
from support.strain_files import GPS, write_gwosc


@pytest.fixture
def run_campaign(chirpwatch_train, tmp_path):
    """Run a campaign, given its name or the text of its TOML file."""

    def run_campaign(campaign, *run_names):
        if "\n" in campaign:
            (tmp_path / "campaign.toml").write_text(campaign)
            campaign = tmp_path / "campaign.toml"
        options = "--folder", tmp_path / "out", "--data", tmp_path
        return chirpwatch_train("evaluate", "--campaign", campaign, *options, *run_names)

    return run_campaign


@pytest.fixture
def strain_directory(tmp_path):
    (tmp_path / "strain").mkdir()
    for detector, strain in simulate_strain(GPS, 300, [], 1024).items():
        write_gwosc(tmp_path / "strain", detector, GPS, strain)
    return tmp_path / "strain"


def write_injections(path, offsets, distances):
    columns = FieldArray.from_kwargs(
        tc=GPS + np.array(offsets), distance=np.array(distances, float)
    )
    parameters = {"mass1": 36.0, "mass2": 29.0, "ra": 1.0, "dec": 1.0, "polarization": 0.3}
    parameters |= {"approximant": "IMRPhenomXPHM", "f_lower": 20.0}
    InjectionSet.write(str(path), columns, static_args=parameters)


def test_weighted_injections_reproduce_the_unweighted_distance(data_dir):
    """Unweighted draws from MLGWSC-1's population give 1,579 +- 32 Mpc above an SNR of 7.5."""
    run = Run(hours=4, stretch_seconds=128, spectra="psd/o3a", signals="challenge", background="x")
    psd_choices, rng, rows = load_psds(run, data_dir), np.random.default_rng(0), []
    for start in range(GPS, GPS + 16 * 500, 160):
        psds = {detector: rng.choice(choices) for detector, choices in psd_choices.items()}
        rows += [row for row, _ in draw_injections(run, start, start + 160, 2048, psds, [0])]
    injections = np.array(rows)
    distance, error = compute_sensitive_distance(injections, injections["snr"] > 7.5)
    assert error < 70
    assert distance == pytest.approx(1579, abs=2.5 * np.hypot(error, 32))


def test_sensitive_distance_follows_the_mlgwsc_formula():
    injections = np.ones(4, INJECTION_DTYPE)
    injections["chirp_mass"] = [10, 20, 30, 40]
    max_chirp_mass = compute_chirp_mass(50, 50)
    max_distance = 350 * (max_chirp_mass / compute_chirp_mass(1.4, 1.4)) ** (5 / 6)
    volume = max_distance**3 * ((20 / max_chirp_mass) ** 2.5 + (40 / max_chirp_mass) ** 2.5) / 4
    distance, _ = compute_sensitive_distance(injections, np.array([False, True, False, True]))
    assert distance == pytest.approx(volume ** (1 / 3))


def test_small_campaign_runs_and_resumes(run_campaign, tmp_path):
    results = json.loads(run_campaign("small").out)
    assert json.loads((tmp_path / "out/results.json").read_text()) == results
    assert {"rates.png", "eccentric.png"} <= {path.name for path in (tmp_path / "out").iterdir()}
    assert results["noise"]["background_years"] > 0.03
    assert results["challenge"]["chirpwatch"]["mpc_by_false_alarms_a_month"]["1000"][0] > 500
    assert "this_over_circular" in results["eccentric"]["chirpwatch"]
    deleted_path, *remaining_paths = sorted((tmp_path / "out/stretches").glob("*/*.npz"))
    modification_times = [path.stat().st_mtime_ns for path in remaining_paths]
    deleted_path.unlink()
    assert json.loads(run_campaign("small", "challenge").out)["challenge"] == results["challenge"]
    assert [path.stat().st_mtime_ns for path in remaining_paths] == modification_times


@pytest.mark.usefixtures("strain_directory")
def test_signals_are_injected_into_strain_files(run_campaign):
    result = run_campaign(
        """seed = 3
        run = { hours = 1, strain = ["strain"] }
        runs.noise = {}
        runs.signals = { signals = "circular", background = "noise" }
        """
    )
    summary = json.loads(result.out)["signals"]["chirpwatch"]
    assert summary["injections"] == 13
    assert summary["mpc_by_false_alarms_a_month"]["1000"][0] > 500


@pytest.mark.usefixtures("strain_directory")
def test_repeats_have_new_injections_and_only_their_own_events(tmp_path):
    noise = {"hours": 1, "strain": ["strain"]}
    signals = noise | {"signals": "circular", "background": "noise"}
    runs = {"noise": noise, "once": signals, "twice": signals | {"repeats": 2}}
    result_cache = ResultCache(Campaign(seed=3, runs=runs), tmp_path / "out", tmp_path)
    with open_executor(1, None) as executor:
        for name in runs:
            list(result_cache.compute_missing_results(name, executor))
    matcher = InjectionMatcher(result_cache)
    once, twice = (matcher.match_run(name)["chirpwatch"] for name in ("once", "twice"))
    first, second = np.split(twice.injections, [len(once.injections)])
    np.testing.assert_array_equal(first, once.injections)
    np.testing.assert_array_equal(twice.fars[: len(first)], once.fars)
    assert np.isin(np.floor(second["gps"] - 0.2), np.floor(first["gps"] - 0.2) + 1).all()
    assert not np.isin(second["mass1"], first["mass1"]).any()
    assert (twice.fars[len(first) :] < 1e-4).any()


@pytest.mark.usefixtures("strain_directory")
def test_injection_file_is_searched_in_one_detector(run_campaign, tmp_path):
    campaign = """seed = 3
        run = { hours = 1, strain = ["strain"], detectors = ["L1"] }
        runs.noise = {}
        runs.file = { injections = "injections.hdf", background = "noise" }
        """
    write_injections(tmp_path / "injections.hdf", [200.3, 10, 120.6], [500, 500, 50_000])
    result = run_campaign(campaign)
    summary = json.loads(result.out)["file"]["chirpwatch"]
    assert (summary["injections"], summary["injections_not_analyzed"]) == (2, 1)
    assert summary["found_by_false_alarms_a_month"]["1000"] == 1
    assert "too few to count a FAR of 1000 per month" in summary["warning"]
    assert "too few to count" in result.err
    near, far = csv.DictReader((tmp_path / "out/file.csv").read_text().splitlines())
    assert (near["row"], far["row"]) == ("0", "2")
    assert float(near["far"]) < 1e-4 < float(far["far"])
    # A changed file must not be answered from the cache.
    write_injections(tmp_path / "injections.hdf", [200.3, 10, 120.6], [500, 500, 500])
    summary = json.loads(run_campaign(campaign).out)["file"]["chirpwatch"]
    assert summary["found_by_false_alarms_a_month"]["1000"] == 2


def test_simulated_noise_contains_each_file_injection_once_as_pycbc_adds_it(tmp_path):
    offsets = [0.5, 23.9, 24.1, 5000.2]
    run = Run(hours=1, stretch_seconds=128, injections="injections.hdf", background="noise")
    segments = {}
    for distance in (1e9, 500):
        write_injections(tmp_path / "injections.hdf", offsets, [distance] * 4)
        generator = SegmentGenerator("file", run, 0, tmp_path)
        segments[distance] = list(
            map(generator.generate_segment, range(generator.count_segments(1)))
        )
    assert [segment.injections["row"].tolist() for segment in segments[500]] == [[0, 1], [2], [3]]
    for noise, block in zip(segments[1e9][-1].blocks, segments[500][-1].blocks, strict=True):
        expected = TimeSeries(0 * block.strain, 1 / block.rate, epoch=to_seconds(block.start))
        InjectionSet(str(tmp_path / "injections.hdf")).apply(expected, block.detector)
        tolerance = 1e-3 * abs(expected).max()
        np.testing.assert_allclose(block.strain - noise.strain, expected.numpy(), atol=tolerance)


def test_injection_file_outside_the_strain_is_rejected(strain_directory, tmp_path):
    write_injections(tmp_path / "injections.hdf", [1000], [500])
    run = Run(hours=1, strain=[strain_directory], injections="injections.hdf", background="noise")
    with pytest.raises(InputError, match=f"from GPS {GPS + 1000} .* none is in the strain"):
        SegmentGenerator("file", run, 0, tmp_path)


def test_population_in_one_detector_has_that_detectors_snr(tmp_path):
    run = Run(hours=1, detectors=["L1"], signals="circular", background="noise")
    psds = {"L1": load_psds(run, tmp_path)["L1"][0]}
    ((row, signals),) = draw_injections(run, GPS, GPS + 16, 2048, psds, [0])
    (_, strain), psd = signals.pop("L1"), from_string(O3_DESIGN_PSD, 16385, 1 / 16, 15)
    series = TimeSeries(strain, 1 / 2048).to_frequencyseries(1 / 16)
    assert not signals
    assert sigma(series, psd, 20) == pytest.approx(row["snr"], rel=0.01)


@pytest.mark.parametrize(
    ("background_days", "far_per_month", "expected_null_fars", "expected_warning"),
    [
        (2, 15, [1, 3, 10], "a FAR of 10 per month or lower.* no results at 1, 3, 10 per"),
        (2, 2, [1], "at 3, 10 per month use extrapolated FARs.* no results at 1 per"),
        (0, np.inf, [1, 3, 10, 30, 100, 300, 1000], "^0 days of background"),
        (30, np.inf, [], None),
    ],
)
def test_short_background_gives_a_warning_and_no_zero_distance(
    background_days, far_per_month, expected_null_fars, expected_warning
):
    injections = np.ones(3, INJECTION_DTYPE)
    injections["chirp_mass"] = 25
    fars = np.full(3, far_per_month / (30 * 86400))
    matched = MatchedInjections(injections, fars, background_days * 86400)
    summary, warning = summarize_sensitivity(matched), describe_short_background(matched)
    distances = summary["mpc_by_false_alarms_a_month"]
    assert [far for far, distance in distances.items() if distance is None] == expected_null_fars
    if expected_warning:
        assert re.search(expected_warning, warning)
        assert summary["found_and_missed_by_chirp_mass"] is None
    else:
        assert warning is None
        assert summary["found_and_missed_by_chirp_mass"]["20-30"] == [0, 3]
    plot_sensitivity({"chirpwatch": matched}).draw_without_rendering()


def test_real_events_are_removed_from_strain_files(strain_directory, tmp_path):
    (tmp_path / "events.csv").write_text(
        f"name,gps\na,{GPS + 101.2}\nb,{GPS + 100.2}\nc,{GPS - 50}"
    )
    run = Run(hours=1, detectors=["H1"], strain=[strain_directory], mergers="events.csv")
    blocks = SegmentGenerator("noise", run, 0, tmp_path).generate_segment(0).blocks
    assert [len(block.strain) / block.rate for block in blocks] == [98, 198]


def test_low_passed_injections_keep_their_band_and_leave_the_noise_blocks(strain_directory):
    write_injections(path := strain_directory.parent / "injections.hdf", [120.6], [500])
    spectra = []
    for frequency in (None, 200):
        keys = {"injections": path, "background": "noise", "low_pass_frequency": frequency}
        run = Run(hours=1, strain=[strain_directory], **keys)
        segment = SegmentGenerator("signals", run, 0, strain_directory).generate_segment(0)
        signal = segment.blocks[0].strain - segment.noise_blocks[0].strain
        spectra.append(np.fft.rfft(signal))
    (unfiltered, filtered), frequencies = spectra, np.fft.rfftfreq(len(signal), 1 / 1024)
    is_passed, is_stopped = frequencies < 180, frequencies > 200
    assert abs(filtered[is_stopped]).max() < 1e-5 * abs(unfiltered[is_stopped]).max()
    tolerance = 1e-4 * abs(unfiltered).max()
    np.testing.assert_allclose(filtered[is_passed], unfiltered[is_passed], atol=tolerance)


def test_default_real_noise_has_no_training_time_and_no_merger(data_dir):
    run = Campaign.load("default").runs["real"]
    generator = SegmentGenerator("real", run, 0, data_dir)
    indices = range(generator.count_segments(run.hours))
    blocks = [block for index in indices for block in generator.generate_segment(index).blocks]
    with (data_dir / "manifest.csv").open() as file:
        rows = [row[:4] for row in csv.reader(file) if row[0].startswith(("noise/", "events/"))]
    intervals = [(float(start), float(start) + float(seconds)) for *_, start, seconds in rows]
    intervals += [(gps - 1, gps + 1) for gps in read_merger_times(data_dir / "events.csv")]
    assert [block.detector for block in blocks] == ["H1", "L1"] * 7
    for block, (start, end) in product(blocks, intervals):
        assert end <= to_seconds(block.start) or to_seconds(block.end) <= start


@pytest.mark.parametrize(
    ("run", "expected_error"),
    [
        ("{ hours = 1, glitches_per_minute = 1 }", "needs the file glitches"),
        ('{ hours = 1, signals = "challenge", background = "b" }', "plain noise"),
        ('{ hours = 1, injections = "i.hdf" }', "need a background"),
        ('{ hours = 1, injections = "i.hdf", background = "b", shifts = [1] }', "or shifts"),
        ('{ hours = 1, injections = "i.hdf", background = "b" }\nruns.b.hours = 1', "i.hdf is not"),
        (
            '{ hours = 1, signals = "circular", background = "b", detectors = ["H1"] }\n'
            "runs.b.hours = 1",
            "same detectors",
        ),
        ("{ hours = 1, repeats = 2 }", "repeats = 2 needs signals and strain"),
        ('{ hours = 1, excluded_strain = ["noise"] }', "excluded_strain needs strain"),
        ("{ huors = 1 }", "huors"),
        ('{ hours = 1, spectra = "absent" }', "absent"),
    ],
)
def test_invalid_campaign_is_rejected_with_the_cause(run_campaign, run, expected_error):
    result = run_campaign(f"seed = 1\nruns.a = {run}")
    assert result.status == 1
    assert expected_error in result.err


def test_default_campaign_loads():
    assert Campaign.load("default").runs["challenge"].background == "clean"
