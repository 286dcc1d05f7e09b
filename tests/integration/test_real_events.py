"""The default settings on open data, against the published catalogs."""

import json

import numpy as np
import pytest

from chirpwatch.stream.offline.archive_search import OfflineConfig, analyze_event, search_archive
from chirpwatch.stream.outputs.record_file import read_events
from chirpwatch.stream.pipeline.pipeline import Pipeline
from chirpwatch.stream.posterior.samples_file import SamplesFile
from chirpwatch.stream.records import parse_record
from chirpwatch.stream.settings import DEFAULTS, Settings
from chirpwatch.stream.sources.archive.archive import Archive
from support.real_events import read_catalog, search_event


@pytest.fixture(scope="module")
def results(data_dir):
    return {name: search_event(data_dir, row) for name, row in read_catalog(data_dir).items()}


def test_twelve_clear_events_are_found_in_both_detectors(data_dir, results):
    names = [name for name, row in read_catalog(data_dir).items() if row["must_find"]]
    detectors = {name: results[name].trigger and results[name].trigger.ifos for name in names}
    assert detectors == {name: ["H1", "L1"] for name in names}
    assert len(names) == 12


def test_no_trigger_lies_away_from_catalog_time(results):
    assert len(results) == 43
    assert [item for result in results.values() for item in result.unmatched_triggers] == []


def test_39_of_43_events_are_found(results):
    assert sum(result.trigger is not None for result in results.values()) >= 39


def test_events_after_loud_glitch_or_in_one_detector_are_found(results):
    assert results["GW191204_171526"].trigger.ifos == ["H1", "L1"]
    assert results["GW250114_082203"].trigger.snr == pytest.approx(52, rel=0.1)


def test_combined_search_finds_events_of_separate_searches(data_dir, results):
    config = OfflineConfig(has_estimates=False)
    triggers = search_archive(Archive([data_dir / "events"]), DEFAULTS, config=config)
    separate = [result.trigger for result in results.values() if result.trigger]
    ids = {trigger.id for trigger in triggers}
    assert {trigger.id for trigger in separate if trigger.snr >= 9} <= ids
    assert len(ids & {trigger.id for trigger in separate}) >= 37


def test_gw150914_is_significant_and_single_detector_event_is_not(results):
    trigger = results["GW150914"].trigger
    assert (trigger.significant, trigger.far_method) == (True, "extrapolated")
    assert not results["GW250114_082203"].trigger.significant


def test_gw150914_is_circular_with_chirp_mass_31(results):
    estimate = results["GW150914"].estimate
    assert 27 < estimate.chirp_mass.lower < 31 < estimate.chirp_mass.upper < 35
    assert estimate.eccentricity.lower == 0
    assert estimate.log_odds_eccentric < 0


def test_every_found_event_has_chirp_mass_and_odds(results):
    estimates = [result.estimate for result in results.values() if result.trigger]
    assert [item for item in estimates if None in (item.chirp_mass, item.log_odds_eccentric)] == []


def test_light_event_limits_eccentricity_and_heavy_event_restates_prior(results):
    light, heavy = results["GW151226"].estimate, results["GW190521"].estimate
    assert light.max_eccentricity == 0.6
    assert light.eccentricity.upper < light.eccentricity_10hz.upper
    assert light.flags == []
    assert heavy.max_eccentricity < 0.25
    assert heavy.flags == ["eccentricity_unconstrained"]


def test_intervals_contain_catalog_chirp_masses(data_dir, results):
    def get_estimate(name, row):
        archive = Archive([data_dir / "events" / name])
        return results[name].estimate or analyze_event(archive, float(row["gps"]), DEFAULTS)[0]

    is_covered = {
        name: interval.lower <= float(row["chirp_mass_detector"]) <= interval.upper
        for name, row in read_catalog(data_dir).items()
        if row["chirp_mass_detector"] and (interval := get_estimate(name, row).chirp_mass)
    }
    assert len(is_covered) >= 32
    # The catalog's value for this event assumes a circular orbit.
    assert {name for name in is_covered if not is_covered[name]} <= {"GW200129_065458"}


@pytest.mark.parametrize("seconds", [1 / 16, 1, 16])
def test_any_block_size_gives_offline_trigger(data_dir, results, seconds):
    archive, expected = Archive([data_dir / "events/GW150914"]), results["GW150914"]
    trigger, estimate = Pipeline(archive.detectors).process(archive.iterate_blocks(seconds))
    fields = {"id", "gpstime", "snr", "detection_statistic", "template"}
    assert trigger.model_dump(include=fields) == expected.trigger.model_dump(include=fields)
    assert estimate == expected.estimate


@pytest.mark.parametrize(("name", "gps"), [("GW170817", 1187008882.4), ("GW150914", 1126259470)])
def test_neutron_stars_and_noise_get_no_values(data_dir, name, gps):
    estimate = analyze_event(Archive([data_dir / "events" / name]), gps, DEFAULTS)[0]
    assert estimate.flags
    assert estimate.chirp_mass is estimate.eccentricity is None


@pytest.mark.parametrize("name", ["GW150914", "GW170814", "GW200129_065458"])
def test_paper_estimator_holds_catalog_chirp_mass_in_each_observing_run(data_dir, name):
    row, archive = read_catalog(data_dir)[name], Archive([data_dir / "events" / name])
    estimate = analyze_event(archive, float(row["gps"]), Settings(estimator="eanet-paper"))[0]
    assert estimate.chirp_mass.lower < float(row["chirp_mass_detector"]) < estimate.chirp_mass.upper


def test_paper_estimator_rejects_psd_of_filtered_strain(data_dir):
    archive = Archive([data_dir / "events/GW170608"])
    estimate = analyze_event(archive, 1180922494.5, Settings(estimator="eanet-paper"))[0]
    assert (estimate.flags[0], estimate.eccentricity) == ("spectrum_outside_domain", None)


@pytest.mark.parametrize(("name", "gps"), [("GW150914", 1126259462.4), ("GW170814", 1186741861.5)])
def test_estimate_has_localization_of_search(chirpwatch, data_dir, name, gps):
    directory = data_dir / "events" / name
    _, expected = search_archive(Archive([directory], include_snr_only=True), DEFAULTS)
    actual = parse_record(chirpwatch("estimate", directory, "--gps", gps).out)
    assert actual.sky_area_90 == pytest.approx(expected.sky_area_90, rel=0.03)
    for field in ("luminosity_distance", "chirp_mass_source"):
        values = [dict(getattr(record, field)) for record in (actual, expected)]
        assert values[0] == pytest.approx(values[1], rel=0.01)


def test_search_uses_virgo_in_sky_map_evidence_and_coinc_xml(chirpwatch, data_dir, tmp_path):
    from ligo.skymap.io import events, read_sky_map

    records_path, alerts = tmp_path / "records.jsonl", tmp_path / "alerts"
    arguments = "search", data_dir / "events" / "GW170814", "--alert-dir", alerts
    assert chirpwatch(*arguments, "--output", records_path).status == 0
    (event,) = read_events(records_path)
    directory = alerts / event.trigger.id
    notice = json.loads((directory / "alert.json").read_text())
    assert event.trigger.ifos == event.estimate.ifos == ["H1", "L1"]
    assert event.estimate.sky_area_90 < 150
    assert (notice["superevent_id"], notice["event"]["search"]) == (event.trigger.id, "BBH")
    assert read_sky_map(directory / "skymap.multiorder.fits", moc=True).meta["instruments"] == {
        "H1",
        "L1",
        "V1",
    }
    samples = SamplesFile.load(directory / "posterior.h5")
    published = np.genfromtxt(data_dir / "posteriors/GW170814.csv", delimiter=",", names=True)
    assert samples.metadata["IFOs"] == "H1 L1 V1"
    for name, published_name in {"luminosity_distance": "distance", "dec": "dec"}.items():
        lower, upper = np.quantile(samples.eccentric[name], [0.05, 0.95])
        assert lower < np.median(published[published_name]) < upper

    assert chirpwatch("gracedb", records_path, "--folder", tmp_path / "gracedb").status == 0
    (coinc,) = events.open(str(tmp_path / "gracedb" / f"{event.trigger.id}.coinc.xml")).values()
    assert {single.detector for single in coinc.singles if single.snr_series} == {"H1", "L1", "V1"}
    assert "already has an alert" in chirpwatch(*arguments).err
