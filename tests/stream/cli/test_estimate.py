"""The posterior samples of `estimate` and of the Python API."""

import sys
from functools import partial

import numpy as np
import pytest
from gwpy.timeseries import TimeSeries

from chirpwatch.kernels.conversions import compute_chirp_mass
from chirpwatch.stream import api
from chirpwatch.stream.posterior import event_sampling
from chirpwatch.stream.posterior.samples_file import SamplesFile
from chirpwatch.stream.records import parse_record
from chirpwatch.stream.simulation.injections import Injection, simulate_strain
from support.strain_files import GPS, write_gwosc

DETECTORS, MERGER_GPS = ("H1", "L1", "V1"), GPS + 20.2


@pytest.fixture(scope="module")
def strains():
    injection = Injection(MERGER_GPS, 36, 29, snr=20, declination=0.2, detectors=DETECTORS)
    return simulate_strain(GPS, 24, [injection], 1024, detectors=DETECTORS)


@pytest.fixture
def strain_paths(strains, tmp_path):
    return [write_gwosc(tmp_path, name, GPS, strain) for name, strain in strains.items()]


@pytest.fixture
def run_estimate(chirpwatch, strain_paths, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *options, gps=MERGER_GPS: chirpwatch(
        "estimate", *strain_paths, f"--gps={gps}", *options
    )


def test_command_and_api_give_same_samples_with_virgo(run_estimate, strains, tmp_path):
    (path := tmp_path / "samples.h5").write_text("earlier")
    result = run_estimate("--samples", path, "--overwrite")
    samples, record = SamplesFile.load(path), parse_record(result.out)
    assert (samples.metadata["event_id"], samples.metadata["IFOs"]) == (record.id, "H1 L1 V1")
    assert np.median(samples.eccentric["chirp_mass"]) == pytest.approx(
        compute_chirp_mass(36, 29), rel=0.1
    )
    distance = np.median(samples.eccentric["luminosity_distance"])
    assert record.luminosity_distance.lower < distance < record.luminosity_distance.upper
    assert all(line in result.err for line in samples.format_evidence())

    series = {name: TimeSeries(item, t0=GPS, sample_rate=1024) for name, item in strains.items()}
    table = api.sample_posterior(series, MERGER_GPS)
    assert (len(table), table.meta) == (2000, samples.metadata)
    np.testing.assert_equal({name: table[name].value for name in table.colnames}, samples.eccentric)
    assert not api.sample_posterior(series, MERGER_GPS, circular=True)["eccentricity"].any()


def test_exact_prints_efficiency_and_bayes_factor_without_a_file(run_estimate, monkeypatch):
    sample_few = partial(event_sampling.sample_posterior, sample_count=8)
    monkeypatch.setattr(event_sampling, "sample_posterior", sample_few)
    result = run_estimate("--exact")
    assert parse_record(result.out).chirp_mass_source
    assert "8 samples from H1 L1 V1 with SEOBNRv5EHM," in result.err
    for text in ("Sample efficiency: ", "ln Bayes factor", "few_effective_samples"):
        assert text in result.err


@pytest.mark.parametrize(
    ("options", "expected_error"),
    [
        (["--samples=existing.h5"], "pass --overwrite"),
        (["--samples=absent/samples.h5"], "directory is missing"),
        (["--samples=samples.txt"], "ends in .h5 or .hdf5"),
        (["--samples=samples.h5", "--output=./samples.h5"], "name the same file"),
        (["--samples=link.h5", "--overwrite"], "one of the inputs; specify another --samples"),
        (["--exact"], "install chirpwatch[eob]"),
    ],
)
def test_invalid_options_are_refused_before_the_estimate(
    run_estimate, strain_paths, tmp_path, monkeypatch, options, expected_error
):
    monkeypatch.setitem(sys.modules, "pyseobnr", None)
    (tmp_path / "existing.h5").write_text("earlier")
    (tmp_path / "link.h5").symlink_to(strain_paths[-1])
    expected_files = {path: path.read_bytes() for path in tmp_path.iterdir()}
    result = run_estimate(*options)
    assert (result.status, result.out) == (1, "")
    assert expected_error in result.err
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == expected_files


def test_noise_gets_a_record_and_no_samples(run_estimate, tmp_path):
    result = run_estimate("--samples=samples.h5", gps=GPS + 14)
    assert parse_record(result.out).chirp_mass is None
    assert result.status == 1
    assert "has no posterior samples" in result.err
    assert not (tmp_path / "samples.h5").exists()
