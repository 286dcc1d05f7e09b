"""The order and the contents of a live event's updates."""

import pytest

from chirpwatch.stream.alerts.alert import build_alert, get_revision
from chirpwatch.stream.core.gps_time import to_ticks
from chirpwatch.stream.pipeline import event_updates
from chirpwatch.stream.pipeline.pipeline import Pipeline
from chirpwatch.stream.records import Trigger
from chirpwatch.stream.significance import selection
from chirpwatch.stream.simulation.injections import Injection, simulate_strain, split_into_blocks

START, RATE, DETECTORS = 1_400_000_000, 1024, ("V1", "H1", "L1")
INJECTION = Injection(START + 20.3, 36, 29, snr=30, declination=0.2, detectors=DETECTORS)


def process(virgo_delay, injections=(INJECTION,), duration=40, block_seconds=0.5):
    strains = simulate_strain(START, duration, injections, RATE, detectors=DETECTORS)
    blocks = sorted(
        split_into_blocks(strains, START, RATE, block_seconds),
        key=lambda block: block.start + to_ticks(virgo_delay) * (block.detector == "V1"),
    )
    return list(Pipeline(DETECTORS).process_events(blocks, has_preliminary_maps=True))


def summarize(update):
    notice = build_alert(update, is_test=True).notice
    return notice["alert_type"], notice["event"] and "".join(notice["event"]["instruments"])


@pytest.fixture(scope="module")
def punctual_outputs():
    return process(virgo_delay=0)


def test_preliminary_map_precedes_estimate_and_agrees_with_final_map(punctual_outputs):
    trigger, preliminary, final = punctual_outputs
    assert [summarize(update) for update in (preliminary, final)] == [
        ("PRELIMINARY", "H1L1V1"),
        ("UPDATE", "H1L1V1"),
    ]
    assert preliminary.trigger == final.trigger == trigger
    assert preliminary.sky_map.compute_area(0.9) == pytest.approx(
        final.estimate.sky_area_90, rel=0.1
    )
    assert trigger.p_astro > 0.99
    assert trigger.utc.startswith("2024-05-17T16:53:22.")
    assert final.estimate.ifos == ["H1", "L1"]
    assert final.estimate.chirp_mass_source.median < final.estimate.chirp_mass.median


def test_sky_map_is_reused_only_if_strain_was_already_complete(punctual_outputs):
    _, preliminary, final = process(virgo_delay=0, block_seconds=4)
    assert final.sky_map is preliminary.sky_map
    assert punctual_outputs[2].sky_map is not punctual_outputs[1].sky_map
    assert final.estimate == punctual_outputs[2].estimate


def test_late_virgo_data_gives_one_more_update(punctual_outputs):
    _, *updates = process(virgo_delay=8)
    assert list(map(summarize, updates)) == [
        ("PRELIMINARY", "H1L1"),
        ("UPDATE", "H1L1"),
        ("UPDATE", "H1L1V1"),
    ]
    revisions = [get_revision(build_alert(update, True).notice) for update in updates]
    assert revisions == sorted(set(revisions))
    assert updates[-1].sky_map.compute_area(0.9) == punctual_outputs[-1].sky_map.compute_area(0.9)


def test_wait_for_virgo_is_bounded(monkeypatch):
    monkeypatch.setattr(event_updates, "MAX_SNR_ONLY_DELAY_STEPS", 8)
    _, *updates = process(virgo_delay=8)
    assert list(map(summarize, updates)) == [("PRELIMINARY", "H1L1"), ("UPDATE", "H1L1")]


@pytest.mark.parametrize("tentative_statistic", [1000, 0])
def test_superseded_trigger_is_retracted_before_or_after_its_estimate(
    monkeypatch, tentative_statistic
):
    monkeypatch.setattr(selection, "TENTATIVE_STATISTIC", tentative_statistic)
    injections = [Injection(START + 20.3, 36, 29, snr=14), Injection(START + 22.8, 36, 29, snr=60)]
    outputs = process(0, injections, duration=28)
    first, second = (output for output in outputs if isinstance(output, Trigger))
    updates = [output for output in outputs if getattr(output, "trigger", None) == first]
    assert second.supersedes == first.id
    assert summarize(updates[-1]) == ("RETRACTION", None)
    assert len(updates) == (2 if tentative_statistic else 3)
    assert sum(bool(update.estimate) and not update.is_late for update in updates) == 1
