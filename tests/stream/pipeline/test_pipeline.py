"""The engine on simulated strain: IMRPhenomXPHM signals, which it has no templates of."""

from dataclasses import replace

import numpy as np
import pytest

from chirpwatch.kernels.conversions import compute_chirp_mass
from chirpwatch.stream.core.detectors import SEARCH_DETECTORS
from chirpwatch.stream.core.gps_time import TICKS_PER_SECOND
from chirpwatch.stream.core.strain import NOT_OBSERVING, Gap
from chirpwatch.stream.pipeline.pipeline import Pipeline
from chirpwatch.stream.settings import Settings
from chirpwatch.stream.significance.background_file import load_backgrounds, save_backgrounds
from chirpwatch.stream.simulation.injections import Injection, simulate_strain, split_into_blocks

START, RATE = 1_400_000_000, 2048
INJECTION = Injection(START + 40.3, 36, 29, snr=20)


def simulate_blocks(injections=(INJECTION,), seconds=44, size=1, seed=0, rate=RATE):
    return list(
        split_into_blocks(
            simulate_strain(START, seconds, injections, rate, seed), START, rate, size
        )
    )


def process_blocks(blocks, detectors=SEARCH_DETECTORS, **settings):
    return list(Pipeline(detectors, Settings(**settings)).process(blocks))


def assert_single_event(records, injection, ifos=SEARCH_DETECTORS):
    trigger, estimate = records
    assert (trigger.kind, estimate.kind, estimate.id) == ("trigger", "estimate", trigger.id)
    assert trigger.gpstime == pytest.approx(injection.gps, abs=0.05)
    assert trigger.ifos == list(ifos)


def flatten(fields, prefix=""):
    flat = {}
    for name, value in fields.items():
        is_nested = isinstance(value, dict)
        flat |= flatten(value, f"{prefix}{name}.") if is_nested else {prefix + name: value}
    return flat


def is_at(block, detector, second):
    return block.detector == detector and block.start == (START + second) * TICKS_PER_SECOND


@pytest.mark.parametrize("phase", np.arange(0, 0.5, 0.0625))
@pytest.mark.parametrize("masses", [(9, 8), (90, 70)])
def test_trigger_latency_is_bounded_at_every_merger_phase(masses, phase):
    injection, block_ends = Injection(START + 20 + phase, *masses, snr=20), []

    def iterate_blocks():
        for block in simulate_blocks([injection], 25, size=1 / 16):
            block_ends.append(block.end / TICKS_PER_SECOND)
            yield block

    records, data_ends = zip(
        *(
            (record, block_ends[-1])
            for record in Pipeline(SEARCH_DETECTORS).process(iterate_blocks())
        ),
        strict=True,
    )
    assert_single_event(records, injection)
    assert data_ends[0] - records[0].gpstime <= 0.75
    assert data_ends[0] - records[0].gpstime == pytest.approx(records[0].latency, abs=1e-3)
    assert data_ends[0] < data_ends[1] <= records[0].gpstime + 3


def test_triggers_of_block_precede_estimates():
    injections = [Injection(START + 34.2, 30, 30, snr=20), Injection(START + 43.6, 40, 20, snr=20)]
    kinds = [record.kind for record in process_blocks(simulate_blocks(injections, 48, size=16))]
    assert kinds == ["trigger", "trigger", "estimate", "estimate"]


@pytest.mark.parametrize("rate", [1024, 16384])
def test_snr_and_chirp_mass_match_injection(rate):
    trigger, estimate = records = process_blocks(simulate_blocks(rate=rate))
    assert_single_event(records, INJECTION)
    assert trigger.snr == pytest.approx(INJECTION.snr, abs=2.5)
    assert estimate.chirp_mass.median == pytest.approx(compute_chirp_mass(36, 29), rel=0.07)


def test_single_precision_strain_gives_same_records():
    blocks = simulate_blocks()
    expected = process_blocks(blocks)
    records = process_blocks([replace(block, strain=block.strain.astype("f4")) for block in blocks])
    assert_single_event(records, INJECTION)
    for record, expected_record in zip(records, expected, strict=True):
        values, expected_values = (
            flatten(record.model_dump()),
            flatten(expected_record.model_dump()),
        )
        for name, value in expected_values.items():
            is_number = isinstance(value, float)
            assert values[name] == (
                pytest.approx(value, rel=1e-3, abs=0.002) if is_number else value
            )


@pytest.mark.parametrize("masses", [(8, 7), (36, 29), (140, 130)])
def test_very_loud_merger_is_one_trigger_and_is_not_gated(masses):
    injection = Injection(START + 40.3, *masses, snr=300)
    trigger, estimate = records = process_blocks(simulate_blocks([injection], 48))
    assert_single_event(records, injection)
    assert trigger.snr > 250
    assert estimate.flags[0] == "snr_above_domain"
    assert estimate.snr > 250
    assert estimate.chirp_mass.median == pytest.approx(compute_chirp_mass(*masses), rel=0.1)


def test_loud_glitch_gives_no_trigger_and_masks_no_later_merger():
    blocks = simulate_blocks()
    (block,) = (block for block in blocks if is_at(block, "H1", 36))
    times = np.arange(RATE) / RATE - 0.5
    block.strain[:] += 1e-18 * np.exp(-((times / 0.004) ** 2)) * np.cos(500 * times)
    records = process_blocks(blocks)
    assert_single_event(records, INJECTION)
    assert records[0].snr == pytest.approx(process_blocks(simulate_blocks())[0].snr, rel=0.05)


@pytest.mark.parametrize(
    ("corrupt", "cause"),
    [
        (lambda block: [], "missing data"),
        (lambda block: [replace(block, strain=block.strain * np.nan)], "NaN or infinity"),
        (lambda block: [replace(block, strain=block.strain * 0)], "zeros"),
        (lambda block: [replace(block, strain=block.strain * 1e21)], "values that are not"),
        (lambda block: [Gap(block.detector, block.start, block.end, NOT_OBSERVING)], NOT_OBSERVING),
    ],
)
@pytest.mark.parametrize("detectors", [["L1"], SEARCH_DETECTORS])
def test_invalid_data_is_gap_and_next_merger_is_found(corrupt, cause, detectors, caplog):
    blocks = []
    for block in simulate_blocks():
        blocks += corrupt(block) if any(is_at(block, name, 24) for name in detectors) else [block]
    pipeline = Pipeline(SEARCH_DETECTORS)
    assert_single_event(list(pipeline.process(blocks)), INJECTION)
    assert f"L1: gap from GPS {START + 24}.0000: {cause}" in caplog.text
    assert list(pipeline.segment_tracker.count_gaps("L1").values()) == [1]


def test_repeated_blocks_change_nothing():
    blocks = simulate_blocks()
    records = process_blocks(blocks[:82] + blocks[70:])
    assert_single_event(records, INJECTION)
    assert records == process_blocks(blocks)


def test_detector_that_drops_out_leaves_one_detector_trigger():
    end = (START + 38) * TICKS_PER_SECOND
    blocks = [
        Gap("L1", block.start, block.end, NOT_OBSERVING)
        if block.detector == "L1" and block.end > end
        else block
        for block in simulate_blocks()
    ]
    trigger, estimate = records = process_blocks(blocks)
    assert_single_event(records, INJECTION, ["H1"])
    assert estimate.ifos == ["H1"]
    assert trigger.far_is_upper_limit
    assert trigger.background_seconds < 40


def test_data_that_ends_just_after_merger_gives_flagged_estimate():
    injection = replace(INJECTION, gps=START + 39.7)
    records = process_blocks(simulate_blocks([injection], 40))
    assert_single_event(records, injection)
    assert records[1].flags == ["incomplete_data"]


def test_loud_merger_does_not_mask_quiet_one_in_its_slides():
    injections = [Injection(START + 30.3, 36, 29, snr=40), Injection(START + 60.1, 36, 29, snr=12)]
    triggers = Pipeline(SEARCH_DETECTORS).search(simulate_blocks(injections, 70))
    assert [
        (round(trigger.gpstime - START), trigger.far_is_upper_limit) for trigger in triggers
    ] == [(30, True), (60, True)]


def test_noise_trigger_count_matches_far():
    seconds, far = 1200, 1 / 120
    triggers = Pipeline(SEARCH_DETECTORS, Settings(max_far=far)).search(
        simulate_blocks([], seconds, size=16)
    )
    coincidences = [trigger for trigger in triggers if len(trigger.ifos) == 2]
    # Nine are expected, and a Poisson count of that mean is outside this range once in 400.
    assert 2 <= len(coincidences) <= 19
    assert sum(trigger.far <= 1 / 600 for trigger in triggers) <= 7
    assert all(trigger.background_seconds > 1000 * seconds for trigger in coincidences)
    assert all(trigger.snr < 8.5 for trigger in triggers)


def test_blips_that_fit_heavy_templates_do_not_mask_quiet_merger():
    injection, rng = Injection(START + 150.3, 36, 29, snr=10), np.random.default_rng(0)
    strains, times = simulate_strain(START, 154, [injection], RATE), np.arange(RATE) / RATE - 0.5
    for second in range(20, 140, 4):
        width, phase = rng.uniform(0.008, 0.02), rng.uniform(0, 6.3)
        blip = np.exp(-((times / width) ** 2)) * np.cos(2 * np.pi * 45 * times + phase)
        strains["H1"][second * RATE : (second + 1) * RATE] += 1.2e-21 * blip
    pipeline = Pipeline(SEARCH_DETECTORS, Settings(screen_threshold=-2))
    (trigger,) = [
        trigger
        for trigger in pipeline.search(split_into_blocks(strains, START, RATE))
        if trigger.far < 1e-5
    ]
    assert (round(trigger.gpstime - START), trigger.far_is_upper_limit) == (150, True)


def test_low_mass_binary_below_screen_threshold_is_found():
    injection, pipeline = Injection(START + 28.2, 8, 7.5, snr=10), Pipeline(SEARCH_DETECTORS)
    (trigger,) = pipeline.search(simulate_blocks([injection], 31))
    assert trigger.gpstime == pytest.approx(injection.gps, abs=0.05)
    assert (
        max(detection.edat_score for detection in trigger.detectors.values())
        < pipeline.engine.screen.threshold
    )


def test_second_stage_rejects_noise_that_network_passes():
    pipeline = Pipeline(SEARCH_DETECTORS)
    pipeline.search(simulate_blocks([], 200, size=0.5))
    buffer = pipeline.engine.buffer
    has_passed = buffer.has_passed[buffer.scores > pipeline.engine.screen.threshold]
    assert 0.3 < np.mean(~has_passed) < 1
    assert 0 < pipeline.passed_window_count < 0.025 * pipeline.window_count


def test_loud_merger_with_marginal_score_passes_screen():
    injection = Injection(START + 20.2, 230, 55, snr=20)
    (trigger,) = Pipeline(SEARCH_DETECTORS, Settings(screen_threshold=8)).search(
        simulate_blocks([injection], 24)
    )
    assert trigger.gpstime == pytest.approx(injection.gps, abs=0.1)
    assert max(detection.edat_score for detection in trigger.detectors.values()) < 8


def test_short_background_of_quiet_triggers_reaches_high_fars():
    pipeline = Pipeline(SEARCH_DETECTORS)
    pipeline.search(simulate_blocks([], 100, size=4))
    background = pipeline.backgrounds["H1L1"]
    assert np.sum(background.statistics > 12.5) / background.seconds < 1 / 1800
    assert background.event_count / background.seconds > 1 / 300


def test_low_scoring_blip_is_not_published_with_short_background():
    strain, times = simulate_strain(START, 24, [], RATE)["H1"], np.arange(RATE) / RATE - 0.5
    blip = 2e-21 * np.exp(-((times / 0.016) ** 2)) * np.cos(2 * np.pi * 45 * times)
    strain[20 * RATE : 21 * RATE] += blip
    blocks = list(split_into_blocks({"H1": strain}, START, RATE))
    trigger = max(
        Pipeline(["H1"], Settings(max_far=1)).search(blocks), key=lambda trigger: trigger.snr
    )
    assert trigger.far_is_upper_limit
    assert trigger.reweighted_snr > 8
    assert process_blocks(blocks, ["H1"]) == []


def test_papers_models_run_in_stream():
    injection = Injection(START + 40.3, 36, 29, snr=30)
    strains = simulate_strain(START, 45, [injection], RATE, curve="aLIGO175MpcT1800545")
    records = process_blocks(
        split_into_blocks(strains, START, RATE), screen="edat-paper", estimator="eanet-paper"
    )
    assert_single_event(records, injection)
    assert records[1].chirp_mass.median == pytest.approx(compute_chirp_mass(36, 29), rel=0.15)
    assert records[1].flags == ["assumes_no_spin"]
    h1_records = process_blocks(
        split_into_blocks({"H1": strains["H1"]}, START, RATE), ["H1"], estimator="eanet-paper"
    )
    assert (h1_records[1].chirp_mass, h1_records[1].flags[0]) == (None, "needs_two_detectors")


@pytest.mark.parametrize(("mass1", "mass2", "eccentricity"), [(30, 22, 0.3), (18, 14, 0.15)])
def test_pyseobnrs_eccentric_signal_is_found_and_measured(mass1, mass2, eccentricity):
    from pyseobnr.generate_waveform import GenerateWaveform

    plus, cross = GenerateWaveform(
        {"mass1": mass1, "mass2": mass2, "spin1z": 0.3, "spin2z": -0.1, "inclination": 0.6}
        | {"approximant": "SEOBNRv5EHM", "eccentricity": eccentricity, "rel_anomaly": 2.0}
        | {"f22_start": 15.0, "deltaT": 1 / RATE, "t_backwards": 4000.0, "lmax_nyquist": 2}
    ).generate_td_polarizations()
    taper = np.minimum(np.arange(plus.data.length) / 500, 1)

    class Eccentric(Injection):
        def project(self, rate):
            first = round((self.gps + float(plus.epoch)) * rate)
            strain = taper * (plus.data.data + cross.data.data / 2)
            return {"H1": (first, strain), "L1": (first + 10, -0.8 * strain)}

    injection = Eccentric(START + 40.3, mass1, mass2, snr=28)
    _, estimate = records = process_blocks(simulate_blocks([injection]))
    assert_single_event(records, injection)
    assert estimate.eccentricity.median == pytest.approx(eccentricity, abs=0.05)
    assert estimate.eccentricity.lower > 0
    # Several templates nearly tie, so in any one noise the last bit of the waveform picks the best.
    templates = [
        process_blocks(simulate_blocks([injection], seed=seed))[0].template for seed in range(5)
    ]
    typical = np.median([template.eccentricity for template in templates])
    assert typical == pytest.approx(eccentricity, abs=0.15)


def test_restart_from_stored_background_reproduces_records(tmp_path):
    injections = [Injection(START + time, 30, 25, snr=14) for time in (240.3, 262.6)]
    blocks, uninterrupted = simulate_blocks(injections, 266, size=2), Pipeline(SEARCH_DETECTORS)

    def checkpoint_while_iterating():
        for block in blocks:
            if is_at(block, "H1", 250):
                save_backgrounds(uninterrupted.backgrounds, tmp_path / "background")
                steps.append(uninterrupted.step)
            yield block

    steps = []
    records = list(uninterrupted.process(checkpoint_while_iterating()))
    restarted = Pipeline(SEARCH_DETECTORS)
    fingerprint = restarted.engine.ranking_fingerprint
    restarted.backgrounds = load_backgrounds(tmp_path / "background", fingerprint)
    restarted.restart(last_finalized_step=steps[0])
    assert list(restarted.process(blocks[10:])) == records[-2:]
    assert records[-2].gpstime == pytest.approx(injections[1].gps, abs=0.05)


def test_virgo_changes_only_its_snr_and_sky_map():
    detectors = ("V1", *SEARCH_DETECTORS)
    injection = replace(INJECTION, snr=30, declination=0.2, detectors=detectors)
    strains = simulate_strain(START, 44, [injection], RATE, detectors=detectors)
    blocks = list(split_into_blocks(strains, START, RATE))
    trigger, estimate = process_blocks(blocks, detectors)
    squares = {name: np.sum(signal**2) for name, (_, signal) in injection.project(RATE).items()}
    expected = 30 * np.sqrt(squares["V1"] / sum(squares.values()))
    assert expected > 8
    assert trigger.detectors.pop("V1").snr == pytest.approx(expected, abs=3)
    late = [
        block for block in blocks if block.detector != "V1" or block.start < (START + 39) * 16384
    ]
    late_trigger, late_estimate = process_blocks(late, detectors)
    assert late_trigger == trigger
    assert estimate.sky_area_90 < late_estimate.sky_area_90 / 3
    map_fields = {"sky_area_90", "luminosity_distance", "chirp_mass_source"}
    assert late_estimate.model_dump(exclude=map_fields) == estimate.model_dump(exclude=map_fields)
