"""Records of schema 1, and their evidence directory v1."""

from dataclasses import astuple
from pathlib import Path

from chirpwatch.stream.api import event_table
from chirpwatch.stream.outputs.event_data_store import EventDataStore
from chirpwatch.stream.pipeline.factory import load_estimator
from chirpwatch.stream.records import parse_record

EXPECTED_TRIGGER = {
    "schema": 1,
    "kind": "trigger",
    "id": "CW1400000070",
    "gpstime": 1400000070.381836,
    "ifos": ["H1", "L1"],
    "snr": 17.111,
    "flags": [],
    "model_hash": "db697ad6bc61e597",
    "end_time": 1400000070,
    "end_time_ns": 381835937,
    "detection_statistic": 147.392,
    "far": 5.173881212861234e-6,
    "far_is_upper_limit": True,
    "background_seconds": 193278.5,
    "reweighted_snr": 16.298,
    "template": {
        "index": 11,
        "mass1": 40.298,
        "mass2": 25.105,
        "spin1z": -0.036,
        "spin2z": 0.058,
        "chirp_mass": 27.536,
        "eccentricity": 0.0,
    },
    "detectors": {
        "H1": {
            "snr": 12.407,
            "gpstime": 1400000070.381836,
            "phase": -1.563,
            "chi_square": 1.372,
            "edat_score": 13.07,
            "flags": [],
        },
        "L1": {
            "snr": 11.784,
            "gpstime": 1400000070.380859,
            "phase": 1.225,
            "chi_square": 0.92,
            "edat_score": 13.34,
            "flags": [],
        },
    },
    "settings_hash": "7d400d78feac97c7",
    "latency": 0.6182,
}
EXPECTED_ESTIMATE = {
    "schema": 1,
    "kind": "estimate",
    "id": "CW1400000070",
    "gpstime": 1400000070.381836,
    "ifos": ["H1", "L1"],
    "snr": 17.144,
    "flags": [],
    "model_hash": "902e5566b772dbc7",
    "chirp_mass": {"median": 28.42, "lower": 26.84, "upper": 29.98},
    "eccentricity": {"median": 0.086, "lower": 0.0, "upper": 0.153},
    "log_odds_eccentric": -0.47,
    "reference_frequency": 15.0,
}


def test_records_load_with_every_field():
    records = map(parse_record, Path("records.jsonl").read_text().splitlines())
    trigger = EXPECTED_TRIGGER | {"far_method": "counted", "significant": False, "supersedes": None}
    trigger |= dict.fromkeys(["p_astro", "utc"])
    estimate = EXPECTED_ESTIMATE | {"log_odds_eccentric_by_detector": {}}
    estimate |= dict.fromkeys(["chirp_mass_source", "luminosity_distance", "sky_area_90"])
    estimate |= dict.fromkeys(["eccentricity_10hz", "max_eccentricity", "mass_ratio", "chi_eff"])
    assert [record.model_dump() for record in records] == [trigger, estimate]
    (row,) = event_table("records.jsonl")
    assert (row["id"], row["snr"], row["chirp_mass"]) == ("CW1400000070", 17.111, 28.42)


def test_evidence_loads_with_every_field(describe_arrays):
    evidence = EventDataStore.from_records_path(Path("records.jsonl"))
    assert [astuple(span) for span in evidence.read_segments()] == [
        ("H1", 22937600000000, 22937600139264, "warming up"),
        ("H1", 22937600139264, 22937601638400, "analysed"),
        ("L1", 22937600000000, 22937600139264, "warming up"),
        ("L1", 22937600139264, 22937601638400, "analysed"),
    ]
    event = evidence.load_event_strain("CW1400000070", 1400000070.381836)
    assert (event.id, event.time, event.detectors) == ("CW1400000070", 22937601153136, ["H1", "L1"])
    assert event.is_incomplete is False
    assert describe_arrays({"strains": event.strains, "responses": event.responses}) == {
        "strains": ("float32", (2, 21504), 3648137327),
        "responses": ("complex64", (2, 4096), 2425196618),
    }


def test_the_report_draws_every_figure_from_stored_evidence(chirpwatch):
    assert chirpwatch("report", "records.jsonl", "--bank=bank.npz").status == 0
    stored_hash, path = EXPECTED_ESTIMATE["model_hash"], Path("records.jsonl")
    assert f"another estimator ({stored_hash})" in Path("records.html").read_text()
    # Posteriors are drawn only with the estimator that the record names.
    path.write_text(path.read_text().replace(stored_hash, load_estimator().model.digest))
    Path("records.html").unlink()
    assert chirpwatch("report", "records.jsonl", "--bank=bank.npz").status == 0
    page = Path("records.html").read_text()
    for description in ("H1: Q-scan", "L1: Q-scan", "Posteriors of chirp mass"):
        assert description in page
