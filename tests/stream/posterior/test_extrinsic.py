import numpy as np
import pytest
from scipy.special import logsumexp

from chirpwatch.stream.posterior.extrinsic import draw_extrinsic_samples
from chirpwatch.stream.posterior.matched_filter import FINE_HALF_WIDTH, FINE_RATE


def test_samples_cover_waveforms_with_different_delays():
    """Swapping the detectors reverses the delay, so both waveforms have about the same evidence."""
    times = np.arange(-FINE_HALF_WIDTH, FINE_HALF_WIDTH + 1) / FINE_RATE
    offsets = times - np.array([[0, 0.005], [0, -0.005]])[..., None]
    snrs = np.c_[[8, -8]] * np.exp(-((offsets / 0.003) ** 2) + 2j * np.pi * 100 * offsets)
    snrs, horizons, rng = snrs.astype(np.complex64), np.ones((2, 2)), np.random.default_rng(0)
    samples = draw_extrinsic_samples(snrs, horizons, ["H1", "L1"], 0, 1.4e9, rng)
    draws = samples.marginalize(snrs.repeat(50, axis=0), horizons.repeat(50, axis=0), rng)
    first, second = logsumexp(draws.log_weights.reshape(2, -1), axis=1)
    assert second == pytest.approx(first, abs=0.3)
