from dataclasses import replace

import numpy as np
import pytest

from chirpwatch.kernels.conversions import compute_chirp_mass
from chirpwatch.models.posterior import Posterior
from chirpwatch.stream.conditioning.conditioner import BlockWhitener
from chirpwatch.stream.core.detectors import SEARCH_DETECTORS
from chirpwatch.stream.core.gps_time import TICKS_PER_SECOND
from chirpwatch.stream.estimation.event_strain import extract_event_strains
from chirpwatch.stream.offline.archive_search import analyze_event, search_archive
from chirpwatch.stream.pipeline.factory import load_estimator
from chirpwatch.stream.pipeline.record_builder import build_estimate_records
from chirpwatch.stream.settings import DEFAULTS
from chirpwatch.stream.simulation.injections import Injection, simulate_strain, split_into_blocks
from chirpwatch.stream.sources.archive.archive import Archive

START, RATE = 1_400_000_000, 1024


def test_estimates_are_independent_of_batch():
    injections = [
        Injection(START + 20.2 + 12 * index, 50 - 10 * index, 20, snr=25) for index in range(3)
    ]
    whitener, estimator = BlockWhitener(SEARCH_DETECTORS), load_estimator()
    for block in split_into_blocks(simulate_strain(START, 48, injections, RATE), START, RATE, 16):
        whitener.add(block)
    times = [round(injection.gps * TICKS_PER_SECOND) for injection in injections]
    first, second, third = extract_event_strains(
        whitener.buffer, times, estimator.post_merger_steps
    )
    in_h1 = {name: getattr(second, name)[:1] for name in ("detectors", "strains", "responses")}
    events = [first, replace(second, **in_h1), third]
    for injection, event, estimate in zip(
        injections, events, estimator.estimate_parameters(events), strict=True
    ):
        (alone,) = estimator.estimate_parameters([event])
        np.testing.assert_allclose(estimate.chirp_mass, alone.chirp_mass, rtol=1e-4)
        np.testing.assert_allclose(estimate.eccentricity, alone.eccentricity, atol=1e-4)
        assert estimate.chirp_mass[1] == pytest.approx(
            compute_chirp_mass(injection.mass1, injection.mass2), rel=0.1
        )


def estimate_with_posterior(monkeypatch, eccentricity, log_odds, chirp_mass=20.0, is_full=True):
    """Return the record of a loud injection, with the network's posterior replaced."""
    whitener, estimator = BlockWhitener(SEARCH_DETECTORS), load_estimator()
    strains = simulate_strain(START, 16, [Injection(START + 14.2, 25, 20, snr=25)], RATE)
    for block in split_into_blocks(strains, START, RATE, 16):
        whitener.add(block)
    time = round((START + 14.2) * TICKS_PER_SECOND)
    (event,) = extract_event_strains(whitener.buffer, [time], estimator.post_merger_steps)
    columns = [chirp_mass * np.array([0.9, 1, 1.1]), eccentricity, log_odds, 0]
    columns += [[0.5, 1, 1], [-0.1, 0, 0.1]] if is_full else []
    posterior = Posterior(*(np.array([column]) for column in columns))
    monkeypatch.setattr(estimator, "_compute_posterior", lambda *_: posterior)
    return build_estimate_records(estimator, [event.select_detectors(["H1"])])[0]


@pytest.mark.parametrize(
    ("eccentricity", "log_odds", "chirp_mass", "expected_flags"),
    [
        ([0, 0.1, 0.2], -1, 20, []),
        ([0, 0.1, 0.2], -1, 70, ["eccentricity_unconstrained"]),
        ([0.48, 0.51, 0.52], 9, 20, ["eccentricity_above_domain", "eccentricity_in_one_detector"]),
        ([0, 0.03, 0.06], -1, 135, ["chirp_mass_above_domain"]),
    ],
)
def test_estimate_at_end_of_prior_keeps_values_and_has_flag(
    monkeypatch, eccentricity, log_odds, chirp_mass, expected_flags
):
    record = estimate_with_posterior(monkeypatch, eccentricity, log_odds, chirp_mass)
    assert record.flags == expected_flags
    assert (record.chirp_mass.median, record.log_odds_eccentric) == (chirp_mass, log_odds)
    assert record.eccentricity.upper == eccentricity[2]


def test_base_model_gives_null_for_fields_that_it_lacks(monkeypatch):
    record = estimate_with_posterior(monkeypatch, [0, 0.01, 0.02], -1, is_full=False)
    assert record.mass_ratio is record.chi_eff is record.max_eccentricity is None
    # A small eccentricity is proportional to the frequency to the power -19/18.
    assert record.eccentricity_10hz.upper == pytest.approx(0.02 * 1.5 ** (19 / 18), abs=5e-4)
    record = estimate_with_posterior(monkeypatch, [0, 0.01, 0.02], -1, 135, is_full=False)
    assert (record.flags, record.chirp_mass.median) == (["chirp_mass_above_domain"], 135)
    assert record.eccentricity is record.log_odds_eccentric is None


def test_gw200129_has_same_flagged_estimate_from_search_and_from_nearby_times(data_dir):
    archive = Archive([data_dir / "events" / "GW200129_065458"])
    trigger, expected = search_archive(archive, DEFAULTS)
    log_odds = expected.log_odds_eccentric_by_detector
    assert log_odds["H1"] < 0 < 3 < log_odds["L1"]
    assert {"cbc_cat2", "eccentricity_in_one_detector", "eccentricity_in_flagged_data"} <= set(
        expected.flags
    )
    for offset in (0, 0.1, -0.137):
        estimate = analyze_event(archive, trigger.gpstime + offset, DEFAULTS)[0]
        assert estimate.flags == expected.flags
        assert estimate.log_odds_eccentric == pytest.approx(expected.log_odds_eccentric, abs=0.02)
        assert estimate.chirp_mass.median == pytest.approx(expected.chirp_mass.median, abs=0.02)
