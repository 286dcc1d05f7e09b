import json
from importlib.resources import files

import jsonschema
import numpy as np
import pytest
from astropy.coordinates import SkyCoord

from chirpwatch.kernels.conversions import compute_chirp_mass
from chirpwatch.models.posterior import ECCENTRIC_ODDS
from chirpwatch.stream.cli.demo import INJECTIONS, SAMPLE_RATE
from chirpwatch.stream.posterior.event_sampling import sample_event
from chirpwatch.stream.posterior.samples_file import SamplesFile
from chirpwatch.stream.simulation.eccentric import ECCENTRICITY, MASSES
from chirpwatch.stream.simulation.injections import Injection


def test_demo_finds_its_injections(events):
    times = [event.trigger.gpstime for event in events]
    assert times == pytest.approx([injection.gps for injection in INJECTIONS], abs=0.05)
    for event, injection in zip(events[:3], INJECTIONS, strict=False):
        expected = compute_chirp_mass(injection.mass1, injection.mass2)
        assert event.estimate.chirp_mass.median == pytest.approx(expected, rel=0.1)


def test_demo_identifies_only_eccentric_injection_as_eccentric(events):
    odds = [event.estimate.log_odds_eccentric for event in events[:3]]
    assert [value > np.log(ECCENTRIC_ODDS) for value in odds] == [False, True, False]
    assert events[1].estimate.eccentricity.median == pytest.approx(ECCENTRICITY, abs=0.05)


def test_demo_writes_samples_of_eccentric_injection_only(demo_directory, events):
    for event, injection in zip(events, INJECTIONS, strict=True):
        names = {path.name for path in (demo_directory / "alerts" / event.trigger.id).iterdir()}
        samples_names = {"posterior.h5"} if injection is INJECTIONS[1] else set()
        assert names == {"alert.json", "skymap.multiorder.fits"} | samples_names


def test_samples_contain_demo_injections(demo_directory, events, event_strains):
    all_samples = (
        sample_event(event_strains[0], events[0].estimate),
        SamplesFile.load(demo_directory / "alerts" / events[1].trigger.id / "posterior.h5"),
        sample_event(event_strains[2], events[2].estimate),
    )
    for samples, injection in zip(all_samples, INJECTIONS, strict=False):
        masses = samples.eccentric["chirp_mass"]
        assert masses.min() < compute_chirp_mass(injection.mass1, injection.mass2) < masses.max()
        is_eccentric = samples.metadata["log_bayes_factor_eccentric"] > np.log(ECCENTRIC_ODDS)
        assert is_eccentric == (injection is INJECTIONS[1])


def test_demo_does_not_overwrite_earlier_output(chirpwatch, demo_directory):
    earlier = demo_directory.with_name("demo-output")
    result = chirpwatch("demo", "--output", earlier)
    assert result.status == 1
    assert "report.html exists" in result.err
    assert (earlier / "report.html").read_text() == "earlier"


def test_stored_waveform_matches_pyseobnr_at_reference_frequency(events):
    from pycbc.filter import match
    from pycbc.psd import aLIGO140MpcT1800545
    from pycbc.types import TimeSeries
    from pyseobnr.generate_waveform import GenerateWaveform

    def make_series(samples):
        return TimeSeries(np.pad(samples, (8 * SAMPLE_RATE - len(samples), 0)), 1 / SAMPLE_RATE)

    def compute_match(eccentricity):
        options = {"approximant": "SEOBNRv5EHM", "mode_array": [(2, 2)], "deltaT": 1 / SAMPLE_RATE}
        orbit = {"eccentricity": eccentricity, "f22_start": events[1].estimate.reference_frequency}
        binary = {"mass1": MASSES[0], "mass2": MASSES[1], "t_backwards": 4000.0}
        plus, _ = GenerateWaveform(options | orbit | binary).generate_td_polarizations()
        reference = make_series(plus.data.data)
        psd = aLIGO140MpcT1800545(4 * SAMPLE_RATE + 1, 1 / 8, 15)
        actual = make_series(INJECTIONS[1].project(SAMPLE_RATE)["H1"][1])
        return match(actual, reference, psd, 20, 500)[0]

    assert compute_match(ECCENTRICITY) > 0.995 > compute_match(ECCENTRICITY - 0.03)


def test_eccentric_injection_has_detector_response_of_circular_injection():
    from scipy.signal import hilbert

    def find_peaks(injection):
        for first_sample, strain in injection.project(SAMPLE_RATE).values():
            envelope = np.abs(hilbert(strain))
            yield (first_sample + envelope.argmax()) / SAMPLE_RATE, envelope.max()

    actual, expected = (
        np.array(list(find_peaks(item)))
        for item in (INJECTIONS[1], Injection(**vars(INJECTIONS[1])))
    )
    assert actual[:, 0] == pytest.approx(expected[:, 0], abs=0.005)
    assert np.diff(actual[:, 0]) == pytest.approx(np.diff(expected[:, 0]), abs=0.001)
    assert actual[:, 1] / actual[0, 1] == pytest.approx(expected[:, 1] / expected[0, 1], rel=0.03)


def test_demo_writes_valid_test_alerts_whose_maps_contain_injections(demo_directory, events):
    from ligo.skymap.io import read_sky_map
    from ligo.skymap.postprocess import crossmatch

    schema = json.loads(
        (files("igwn_gwalert_schema") / "igwn.alerts.Alert.schema.json").read_text()
    )
    for event, injection in zip(events, INJECTIONS, strict=True):
        directory = demo_directory / "alerts" / event.trigger.id
        notice = json.loads((directory / "alert.json").read_text())
        jsonschema.validate(notice, schema)
        assert (notice["superevent_id"], notice["alert_type"]) == (f"M{event.trigger.id}", "UPDATE")
        assert notice["event"]["time"] == event.trigger.utc
        position = SkyCoord(injection.right_ascension, injection.declination, unit="rad")
        match = crossmatch(
            read_sky_map(directory / "skymap.multiorder.fits", moc=True), position, contours=[0.9]
        )
        assert match.searched_prob < 0.995
        assert match.contour_areas[0] == pytest.approx(event.estimate.sky_area_90, rel=0.02)
