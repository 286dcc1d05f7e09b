"""Frequency-domain templates, with the merger at time 0.

A circular one is stored as amplitude and phase at knots evenly spaced in log f. An eccentric one,
whose overtones interfere, is smooth only in time, and is stored as in `td_waveforms`.
"""

from functools import cache
from types import ModuleType

import numpy as np

from chirpwatch.kernels import fft
from chirpwatch.kernels.backend import Array, get_array_module
from chirpwatch.kernels.constants import HIGH_FREQUENCY_CUTOFF
from chirpwatch.kernels.td_waveforms import CompressedWaveforms, sample_waveforms
from chirpwatch.kernels.whitening import make_complex

KNOT_FREQUENCIES = np.geomspace(16, HIGH_FREQUENCY_CUTOFF, 64)

_WAVEFORM_RATE = 2 * HIGH_FREQUENCY_CUTOFF
_RINGDOWN_SAMPLES = _WAVEFORM_RATE // 16


@cache
def _get_interpolation_matrix(xp: ModuleType, seconds: int) -> Array:
    """The cubic Lagrange weights (knots, bins) of each frequency bin's four nearest knots."""
    frequencies = np.maximum(np.arange(HIGH_FREQUENCY_CUTOFF * seconds) / seconds, 1)
    knot_indices = np.arange(len(KNOT_FREQUENCIES))
    position = np.interp(np.log(frequencies), np.log(KNOT_FREQUENCIES), knot_indices)
    first = np.clip(position.astype(int) - 1, 0, len(KNOT_FREQUENCIES) - 4)
    weights = np.vander(position - first, 4) @ np.linalg.inv(np.vander(np.arange(4)))
    weights[frequencies < KNOT_FREQUENCIES[0]] = 0
    matrix = np.zeros((len(KNOT_FREQUENCIES), len(frequencies)), np.float32)
    np.put_along_axis(matrix, first + np.arange(4)[:, None], weights.T, axis=0)
    return xp.asarray(matrix)


def expand_templates(knots: Array, seconds: int) -> Array:
    """Return spectra (n, HIGH_FREQUENCY_CUTOFF * seconds), in steps of 1 / `seconds` Hz.

    `knots` (2, n, knots) are float32 amplitudes and phases at KNOT_FREQUENCIES.
    """
    matrix = _get_interpolation_matrix(get_array_module(knots), seconds)
    amplitudes, phases = (knots.reshape(-1, len(matrix)) @ matrix).reshape(2, -1, matrix.shape[1])
    return make_complex(amplitudes, phases)


def transform_waveforms(
    waveforms: CompressedWaveforms,
    indices: np.ndarray,
    total_masses: np.ndarray,
    seconds: int,
    max_duration: float,
) -> Array:
    """Return spectra as `expand_templates` does, of the last `max_duration` seconds."""
    xp, lead = get_array_module(waveforms.times), round(max_duration * _WAVEFORM_RATE)
    merger_times, length = np.full(len(indices), lead / _WAVEFORM_RATE), lead + _RINGDOWN_SAMPLES
    series = sample_waveforms(
        waveforms, indices, total_masses, merger_times, length / _WAVEFORM_RATE, rate=_WAVEFORM_RATE
    )
    wrapped = xp.zeros((len(indices), seconds * _WAVEFORM_RATE), np.complex64)
    wrapped[:, -lead:], wrapped[:, :_RINGDOWN_SAMPLES] = series[:, :lead], series[:, lead:]
    return fft.fft(wrapped)[:, : seconds * HIGH_FREQUENCY_CUTOFF] * np.float32(1 / _WAVEFORM_RATE)


def compute_lead_times(phases: np.ndarray) -> np.ndarray:
    """Return the seconds before the merger at each knot of `phases`, by stationary phase."""
    slope = np.gradient(phases, np.log(KNOT_FREQUENCIES), axis=-1, edge_order=2)
    return slope / (2 * np.pi * KNOT_FREQUENCIES)


def taper_amplitudes(
    amplitudes: np.ndarray, knot_lead_times: np.ndarray, seconds: float
) -> np.ndarray:
    """Return `amplitudes`, tapered to start `seconds` before the merger."""
    taper = np.clip((1 - knot_lead_times / seconds) / 0.2, 0, 1)
    return (amplitudes * taper).astype(np.float32)
