"""Minimum-phase whitening filters.

Whitened noise has, within the band, the density of white noise of unit variance at SAMPLE_RATE.
"""

from functools import cache
from types import ModuleType, SimpleNamespace

import numpy as np

from chirpwatch.kernels import fft
from chirpwatch.kernels.backend import Array, get_array_module
from chirpwatch.kernels.constants import (
    HIGH_FREQUENCY_CUTOFF,
    SAMPLE_RATE,
    SEGMENT_DURATION,
    STRAIN_SCALE,
)
from chirpwatch.kernels.conversions import SOLAR_MASS_SECONDS, compute_chirp_mass
from chirpwatch.kernels.fir import compute_frequency_response, design_high_pass

WHITENING_TAP_COUNT = 2 * SAMPLE_RATE
RESPONSE_BIN_COUNT = SEGMENT_DURATION * HIGH_FREQUENCY_CUTOFF

NOISE_VARIANCE = 0.45
"""Of whitened noise: the band's fraction of the spectrum."""

_LIGHT_MPC_PER_SECOND = 9.715612e-15
_THRESHOLD_SNR, _HORIZON_OVER_RANGE = 8, 2.2648
_OVERSAMPLING = 4
_DESIGN_LENGTH = _OVERSAMPLING * WHITENING_TAP_COUNT


def compute_passband(frequencies: np.ndarray) -> np.ndarray:
    """The amplitude that whitened noise keeps. It never reaches zero, which has no logarithm."""
    power = 1 / ((1 + (17 / np.maximum(frequencies, 1)) ** 16) * (1 + (frequencies / 480) ** 64))
    return np.sqrt(power + 1e-6)


@cache
def _get_constants(xp: ModuleType) -> SimpleNamespace:
    frequencies, middle = np.fft.rfftfreq(_DESIGN_LENGTH, 1 / SAMPLE_RATE), _DESIGN_LENGTH // 2
    # Folding the cepstrum onto positive times keeps the gain and makes the phase minimal.
    fold = np.concatenate([[1], np.full(middle - 1, 2), [1], np.zeros(middle - 1)])
    half = WHITENING_TAP_COUNT // 2
    taper = np.append(np.ones(half), np.hanning(WHITENING_TAP_COUNT)[half:])
    high_pass = np.fft.rfft(design_high_pass(), SEGMENT_DURATION * SAMPLE_RATE)
    chirp_seconds = compute_chirp_mass(1.4, 1.4) * SOLAR_MASS_SECONDS
    amplitude = np.sqrt(5 / 6) * np.pi ** (-2 / 3) * chirp_seconds ** (5 / 6) * STRAIN_SCALE
    range_scale = _LIGHT_MPC_PER_SECOND * amplitude / _THRESHOLD_SNR / _HORIZON_OVER_RANGE
    range_frequencies = np.maximum(np.arange(2 * HIGH_FREQUENCY_CUTOFF) / 2, 1)
    real_constants = {
        # Whitened noise has the density 2 / SAMPLE_RATE, and the bins are 0.5 Hz wide.
        "range_weights": range_scale**2 * SAMPLE_RATE / 4 * range_frequencies ** (-7 / 3),
        "log_passband": np.log(compute_passband(frequencies) * np.sqrt(2 / SAMPLE_RATE)),
        "bin_fractions": np.arange(_OVERSAMPLING) / _OVERSAMPLING,
        "fold": fold / _DESIGN_LENGTH,
        "taper": taper / _DESIGN_LENGTH,
    }
    return SimpleNamespace(
        high_pass_response=xp.asarray(high_pass[:RESPONSE_BIN_COUNT], np.complex64),
        **{name: xp.asarray(values, np.float32) for name, values in real_constants.items()},
    )


def design_whitening_filters(psds: Array) -> Array:
    """Return the taps (n, WHITENING_TAP_COUNT) that whiten high-passed strain.

    `psds` (n, bins) are float32 one-sided densities at `psd.FREQUENCIES`.
    """
    xp = get_array_module(psds)
    constants, log_asds = _get_constants(xp), xp.log(psds) / 2
    slopes = log_asds[:, 1:, None] - log_asds[:, :-1, None]
    oversampled = log_asds[:, :-1, None] + slopes * constants.bin_fractions
    interpolated = oversampled.reshape(len(psds), -1)
    log_gains = constants.log_passband - xp.concatenate([interpolated, log_asds[:, -1:]], axis=1)
    log_transfers = fft.rfft(fft.irfft(log_gains) * constants.fold)
    transfers = make_complex(xp.exp(log_transfers.real), log_transfers.imag.copy())
    return fft.irfft(transfers)[:, :WHITENING_TAP_COUNT] * constants.taper


def make_complex(amplitudes: Array, phases: Array) -> Array:
    """Return amplitudes * exp(i phases). NumPy's complex exponential takes eight times as long."""
    xp = get_array_module(phases)
    values = xp.empty(phases.shape, np.complex64)
    xp.multiply(amplitudes, xp.cos(phases), out=values.real)
    xp.multiply(amplitudes, xp.sin(phases), out=values.imag)
    return values


def compute_responses(taps: Array) -> Array:
    """Return what the high-pass and whitening `taps` (n, taps) do to a signal.

    The result is (n, RESPONSE_BIN_COUNT), in steps of 1 / SEGMENT_DURATION Hz. Templates must be
    multiplied by it, phase included.
    """
    spectra = compute_frequency_response(taps, SEGMENT_DURATION * SAMPLE_RATE)
    high_pass_response = _get_constants(get_array_module(taps)).high_pass_response
    return spectra[:, :RESPONSE_BIN_COUNT] * high_pass_response


def compute_bns_ranges(responses: Array) -> Array:
    """Return the binary neutron star ranges (n,) in Mpc, for `responses` from `compute_responses`.

    That is the usual mean distance at SNR 8 (arXiv:1709.08079), over the analyzed band alone.
    """
    xp = get_array_module(responses)
    gains = xp.abs(responses[:, :: SEGMENT_DURATION // 2]) ** 2
    return xp.sqrt((gains * _get_constants(xp).range_weights).sum(axis=1))
