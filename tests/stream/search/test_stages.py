"""Each stage on its own, for a window with an injection and one with noise."""

import numpy as np
import pytest

from chirpwatch.kernels.coincidence import MAX_LAG, compute_antenna_terms
from chirpwatch.kernels.conversions import compute_chirp_mass
from chirpwatch.stream.core.geometry import TICKS_PER_SNR_SAMPLE, TIME_SLIDE_COUNT
from chirpwatch.stream.core.gps_time import to_seconds, to_ticks
from chirpwatch.stream.core.tables import Candidate, DetectorTrigger, WindowTable
from chirpwatch.stream.search.chunk_search import MatchedFilterSearch, measure_livetime
from chirpwatch.stream.search.coincidence import CoincidenceSearch, count_usable_slides
from chirpwatch.stream.search.screen import SecondStageScreen
from chirpwatch.stream.search.single_triggers import (
    compute_followup_triggers,
    expand_conjugate_templates,
    find_single_triggers,
)


@pytest.fixture(scope="module")
def primary(searched):
    engine, windows = searched.engine, searched.windows
    buffer, bank_search = engine.buffer, engine.bank_search
    template_ids, log_priors = bank_search.select_templates(
        bank_search.transform_windows(buffer, windows)
    )
    templates = expand_conjugate_templates(engine.bank, template_ids, buffer)
    triggers = find_single_triggers(
        buffer, engine.screen, engine.bank, windows, template_ids, log_priors, templates
    )
    return triggers, templates


def test_screen_passes_injection_and_rejects_noise(searched):
    screen, buffer, windows = searched.engine.screen, searched.engine.buffer, searched.windows
    slots = buffer.get_slots(0, windows.steps[:, None] + np.array([-1, 0]))
    scores = screen.score_windows(buffer, slots)
    assert screen.select_windows(buffer, windows, scores).tolist() == [True, False]


def test_second_stage_outweighs_marginal_score(searched):
    bank_search = searched.engine.bank_search
    segments = bank_search.transform_windows(searched.engine.buffer, searched.windows)
    has_passed = SecondStageScreen(bank_search).test_segments(segments, np.array([-2.0, 0.5]))
    assert has_passed.tolist() == [True, False]


def test_single_trigger_recovers_injection(searched, primary):
    triggers, best = primary[0], primary[0].log_likelihoods.argmax(axis=1)
    masses = searched.engine.bank.parameters[triggers.template_ids[0, best[0]], :2]
    assert to_seconds(triggers.get_times(best)[0]) == pytest.approx(
        searched.injection.gps, abs=0.04
    )
    assert compute_chirp_mass(*masses) == pytest.approx(compute_chirp_mass(30, 25), rel=0.15)
    assert abs(triggers.snrs[0, best[0]]) > 10
    assert triggers.chisqs[0, best[0]] < 2
    assert np.abs(triggers.snrs[1]).max() < 7


def test_coincidence_of_injection_exceeds_its_time_slides(searched, primary):
    engine, (triggers, templates) = searched.engine, primary
    terms = compute_antenna_terms(engine.bank.sky_samples)[None]
    search = CoincidenceSearch(
        engine.buffer, engine.screen, engine.bank, terms, triggers, templates
    )
    candidates, slides, exceeds_background = search.find_events()
    hanford, livingston = candidates[0].peaks["H1"], candidates[0].peaks["L1"]
    assert exceeds_background.tolist() == [True, False]
    assert abs(hanford.time - livingston.time) <= MAX_LAG * TICKS_PER_SNR_SAMPLE
    assert np.hypot(abs(hanford.snr), abs(livingston.snr)) == pytest.approx(20, abs=2.5)
    assert len(slides) > 0
    assert (slides.times[:, 0] - slides.times[:, 1] > to_ticks(0.98)).all()


def test_slide_count_grows_with_coincident_history(searched):
    steps = searched.windows.steps[::-1]
    earlier, later = count_usable_slides(searched.engine.buffer, steps)
    # Slides are 24 samples apart at 1024 Hz, and the windows 10 s.
    assert later - earlier == pytest.approx(10 * 1024 / 24, abs=1)
    assert later < TIME_SLIDE_COUNT


def test_chunk_search_skips_second_detector_after_loud_coincidence(searched):
    engine = searched.engine
    windows = WindowTable(np.arange(2), searched.windows.steps[:1].repeat(2))
    search = MatchedFilterSearch(engine.buffer, engine.screen, engine.bank_search, np)
    events = search.search_windows(windows, measure_livetime(engine.buffer, windows))
    assert [candidate.detectors for candidate, _ in events.candidates] == ["H1L1"]
    assert len(events.singles) == 1


def test_followup_reproduces_single_trigger(searched, primary):
    engine, expected = (
        searched.engine,
        primary[0].get_detector_trigger(searched.engine.buffer, 0, 0)["H1"],
    )
    peaks = {"L1": DetectorTrigger(expected.time + to_ticks(1 / 64), 9, 1, 0, frozenset())}
    candidate = Candidate(50, int(primary[0].template_ids[0, 0]), peaks)
    trigger = compute_followup_triggers(engine.buffer, candidate, engine.bank, engine.screen.model)[
        "H1"
    ]
    assert trigger.time == expected.time
    assert trigger.snr == pytest.approx(expected.snr, rel=0.01)
