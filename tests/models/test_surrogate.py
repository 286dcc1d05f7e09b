import numpy as np
import pytest
import scipy.fft
from pycbc.psd import aLIGOZeroDetHighPower

from chirpwatch.kernels.td_waveforms import sample_waveforms
from chirpwatch.models import prior
from chirpwatch.models.higher_modes import ModeSampling
from chirpwatch.models.surrogate import (
    BinaryParameters,
    WaveformSurrogate,
    convert_to_relativistic_anomaly,
)
from chirpwatch.stream.posterior.proposal import Prior, to_binaries
from chirpwatch.training.data.waveforms import generate_knots, pack_knots

PSD = aLIGOZeroDetHighPower(4096, 1 / 8, 20).numpy()
WEIGHTS = np.divide(1e-46, PSD, out=np.zeros_like(PSD), where=PSD > 0)


def compute_spectrum(knots, total_mass):
    (series,) = sample_waveforms(knots, np.r_[0], np.r_[total_mass], np.r_[7.5], 8)
    return scipy.fft.fft(series)[:4096] * WEIGHTS**0.5


@pytest.mark.parametrize(
    "parameters",
    [
        (18, 0.5, 0.2, -0.1, 0.0),
        (22, 0.8, -0.3, 0.1, 0.15),
        (45, 0.7, 0.3, 0.2, 0.35),
        (80, 0.3, -0.2, 0.4, 0.2),
        (300, 0.6, 0.1, -0.3, 0.05),
    ],
)
def test_surrogate_matches_pyseobnr_at_the_same_parameters(parameters):
    arrays, mass, mean_anomalies = np.c_[list(parameters)], parameters[0], np.r_[2.0]
    eccentricities = BinaryParameters(*arrays).start_eccentricities
    (anomaly,) = convert_to_relativistic_anomaly(mean_anomalies, eccentricities, arrays[0])
    expected = compute_spectrum(pack_knots([generate_knots(parameters, anomaly, 7.4)]), mass)
    result = compute_spectrum(WaveformSurrogate.load().generate(*arrays, mean_anomalies, 7.4), mass)
    overlaps = abs(scipy.fft.ifft(result * expected.conj(), 2**17, norm="forward"))
    assert overlaps.max() / np.linalg.norm(result) / np.linalg.norm(expected) > 0.99
    delay = scipy.fft.fftfreq(len(overlaps), 1 / 8)[overlaps.argmax()]
    assert delay == pytest.approx(0, abs=1e-3)


def test_sampler_and_training_interpolate_the_same_waveform():
    binaries, anomalies = BinaryParameters(*np.c_[[40, 0.6, 0.2, -0.1, 0.3]]), np.r_[1.0]
    orbits = WaveformSurrogate.load().compute_orbits(binaries)
    ((_, modes),) = ModeSampling(4, 2048, 3).iterate_modes(orbits, anomalies)
    knots = orbits.compute_knots(anomalies, 3)
    (expected,) = sample_waveforms(knots, np.r_[0], np.r_[40.0], np.r_[3.75], 4)
    overlap = abs(np.sum(modes * expected)) / np.linalg.norm(expected) ** 2
    assert overlap == pytest.approx(1, abs=0.01)


def test_frequency_ratio_inverts_the_decay_of_the_eccentricity():
    eccentricities = np.array([0.01, 0.3, 0.6])
    ratios = prior.compute_frequency_ratio(eccentricities, 0.4)
    assert prior.evolve_eccentricity(eccentricities, ratios) == pytest.approx(0.4, rel=1e-4)


def test_every_waveform_of_the_prior_is_valid():
    rng = np.random.default_rng(0)
    binaries = to_binaries(Prior(is_eccentric=True).draw(3000, rng))
    orbits = WaveformSurrogate.load().compute_orbits(binaries)
    knots = orbits.compute_knots(rng.uniform(0, 2 * np.pi, 3000), 7.4)
    is_inside = ~np.isin(np.arange(1, len(knots.times)), knots.offsets)
    assert (np.diff(knots.times)[is_inside] > 0).all()
    peaks = np.maximum.reduceat(knots.amplitudes, knots.offsets[:-1])
    # In numerical relativity, the peak of |h22| r / M is about 1.5 times the symmetric mass ratio.
    ratios = peaks / prior.compute_chirp_mass_fraction(binaries.mass_ratios) ** (5 / 3)
    assert 1.35 < ratios.min() < ratios.max() < 1.7


def test_waveform_does_not_depend_on_its_batch():
    binaries = to_binaries(Prior(is_eccentric=True).draw(70, np.random.default_rng(1)))
    arrays = np.array([*vars(binaries).values(), np.linspace(0, 6, 70)])
    batch, single = (
        WaveformSurrogate.load().generate(*rows, 4) for rows in (arrays, arrays[:, [40]])
    )
    rows = slice(*batch.offsets[40:42])
    assert batch.times[rows] == pytest.approx(single.times, rel=1e-4, abs=1e-2)
    assert batch.amplitudes[rows] == pytest.approx(single.amplitudes, rel=1e-3)
