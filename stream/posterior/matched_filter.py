"""The matched filter of an event's strain against batches of surrogate waveforms."""

import math
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Self

import numpy as np
import scipy.fft
from numpy.lib.stride_tricks import sliding_window_view

from chirpwatch.kernels import fft
from chirpwatch.kernels.constants import SAMPLE_RATE, STRAIN_SCALE
from chirpwatch.kernels.conversions import MEGAPARSEC_SECONDS, SOLAR_MASS_SECONDS
from chirpwatch.kernels.matched_filter import compute_band_spectrum
from chirpwatch.kernels.posterior import decimate_products, multiply_modes
from chirpwatch.models.features.heterodyne import HETERODYNE_DURATION, MERGER_TIME
from chirpwatch.models.features.inputs import HETERODYNE_SLICE
from chirpwatch.models.higher_modes import POST_MERGER_SECONDS, ModeSampling
from chirpwatch.models.surrogate import Orbits
from chirpwatch.stream.estimation.event_strain import EventStrain

FILTER_RATE, FINE_RATE = 1024, 8192
"""Hz. SNR series are computed at the first, and interpolated to the second."""

MAX_LAG = 70
"""Samples of FILTER_RATE between the event's time and a waveform's merger."""

FINE_HALF_WIDTH = 352
"""Samples of FINE_RATE: the light travel time to Virgo, and the uncertainty of a peak's time."""

_UPSAMPLING, _SINC_RADIUS, _BLOCK_LENGTH = FINE_RATE // FILTER_RATE, 8, 10
_TAP_COUNT = 2 * _SINC_RADIUS + 1
_MARGIN = FINE_HALF_WIDTH // _UPSAMPLING + _SINC_RADIUS
CENTER = MAX_LAG + _MARGIN
"""The index of the event's time in an SNR series."""

_SEGMENT_SECONDS = np.array([1, 1.5, 2, 3, 4, 6, HETERODYNE_DURATION])
_FULL_LENGTH, _LAGS = HETERODYNE_DURATION * FILTER_RATE, np.arange(-CENTER, CENTER + 1)
_COARSE_LENGTH = FILTER_RATE // 2

# From |h22| r / M to the analytic strain of a face-on binary of one solar mass at 1 Mpc.
_STRAIN_PER_MASS = 0.5 * math.sqrt(5 / (4 * math.pi)) * SOLAR_MASS_SECONDS / MEGAPARSEC_SECONDS


def compute_chirp_seconds(chirp_mass: float, frequency: float) -> float:
    """Return the leading-order time from `frequency` (Hz) to the merger of a circular binary."""
    mass = chirp_mass * SOLAR_MASS_SECONDS
    return 5 / 256 * mass * (math.pi * mass * frequency) ** (-8 / 3)


def _compute_kaiser_window(positions: np.ndarray) -> np.ndarray:
    """Return a window that is zero beyond `positions` of -1 and 1."""
    return np.i0(9 * np.sqrt(np.maximum(1 - positions**2, 0))) / np.i0(9) * (abs(positions) < 1)


@dataclass(frozen=True)
class MatchedFilter:
    """An event's data, ready to be filtered.

    spectra: (detectors, bins) the strain, whitened twice, on the grid of HETERODYNE_DURATION.
    gains: (detectors, bins) the squared whitening responses.
    """

    spectra: np.ndarray
    gains: np.ndarray
    sampling: ModeSampling

    @classmethod
    def from_event(
        cls,
        event: EventStrain,
        min_seconds: float,
        max_seconds: float,
        rate: int,
        has_higher_modes: bool = False,
    ) -> Self:
        """Return the filter of each detector, for waveforms that are sampled at `rate` Hz.

        They fill the shortest segment that holds `min_seconds` before the merger, but last no
        longer than `max_seconds` or the data.
        """
        margin = POST_MERGER_SECONDS + CENTER / FILTER_RATE
        index = _SEGMENT_SECONDS[:-1].searchsorted(min(min_seconds, max_seconds) + margin)
        seconds = _SEGMENT_SECONDS[index]
        strains = event.strains[:, HETERODYNE_SLICE]
        # A waveform must not reach into the time before the data starts.
        data_seconds = MERGER_TIME - np.argmax((strains != 0).any(axis=0)) / SAMPLE_RATE
        waveform_seconds = min(
            seconds - margin, max_seconds, max(data_seconds - CENTER / FILTER_RATE, 0.5)
        )
        spectra = compute_band_spectrum(strains.copy()) * event.responses.conj()
        sampling = ModeSampling(float(seconds), rate, float(waveform_seconds), has_higher_modes)
        return cls(spectra, abs(event.responses) ** 2, sampling)

    @cached_property
    def _segment_gains(self) -> np.ndarray:
        """The gains (detectors, 2 * bins) of a segment's interleaved spectrum."""
        length = round(self.sampling.seconds * FILTER_RATE)
        lags = np.fft.fftfreq(length, 1 / length).round().astype(int)
        # Truncating the autocorrelation averages over spectral lines, where decimation would not.
        autocorrelations = scipy.fft.ifft(self.gains, _FULL_LENGTH)[:, lags] * _FULL_LENGTH / length
        return scipy.fft.fft(autocorrelations).real[:, : length // 2].repeat(2, 1).astype("f4")

    @cached_property
    def _decimation(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The data and the taps of `decimate_products`, and the factors (lags,) that undo the taps.

        Only a few lags are needed, so a short inverse FFT of a decimated spectrum suffices.
        """
        length = round(self.sampling.seconds * FILTER_RATE)
        stride = length // _COARSE_LENGTH
        stop = round((MERGER_TIME + POST_MERGER_SECONDS) * FILTER_RATE)
        series = scipy.fft.ifft(self.spectra, _FULL_LENGTH) * _FULL_LENGTH / length
        spectra = scipy.fft.fft(series.take(range(stop - length, stop), axis=1, mode="wrap"))
        data = spectra[:, : length // 2].reshape(len(spectra), -1, stride).mT
        taps = _compute_kaiser_window((np.arange(4 * stride) + 0.5) / (2 * stride) - 1)
        window = np.exp(-2j * np.pi / length * np.outer(_LAGS, range(4 * stride))) @ taps / stride
        return (
            data.astype("c8", order="C"),
            taps.reshape(4, -1).astype("f4"),
            1 / window.astype("c8"),
        )

    def compute_snrs(
        self, orbits: Orbits, mean_anomalies: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the complex SNRs, and the inner products of the modes at 1 Mpc.

        The SNRs (n, modes, detectors, 2 * CENTER + 1) are all normalized by the (2,2) mode. The
        inner products are (n, detectors, modes, modes), and see `compute_horizons`.
        """
        (data, taps, corrections), sampling = self._decimation, self.sampling
        masses, mode_count = orbits.binaries.total_masses, len(sampling.modes)
        snrs = np.empty((len(masses), mode_count, len(data), len(_LAGS)), np.complex64)
        grams = np.empty((len(masses), len(data), mode_count, mode_count), np.complex64)
        scratch = np.empty((2, data.shape[2]), np.complex64)
        for tile, modes in sampling.iterate_modes(orbits, mean_anomalies):
            conjugates = fft.ifft(modes)
            multiply_modes(conjugates.view(np.float32), self._segment_gains, grams[tile])
            coarse = np.zeros((*snrs[tile].shape[:3], _COARSE_LENGTH), np.complex64)
            scales = 1 / compute_horizons(grams[tile])
            decimate_products(conjugates, data, taps, scales, scratch, coarse.view(np.float32))
            np.multiply(fft.ifft(coarse).take(_LAGS, axis=3), corrections, out=snrs[tile])
        scale = STRAIN_SCALE * _STRAIN_PER_MASS * math.sqrt(2 * SAMPLE_RATE / HETERODYNE_DURATION)
        factors = np.square(scale / sampling.rate * masses, dtype=np.float32)
        grams *= factors[:, None, None, None]
        return snrs, grams


def compute_horizons(grams: np.ndarray) -> np.ndarray:
    """Return the distances (n, detectors) at which a face-on, overhead (2,2) mode has SNR 1."""
    return np.sqrt(np.maximum(grams[..., 0, 0].real, 1e-20))


@cache
def _get_interpolation_matrix(start: int, stop: int, tap_count: int) -> np.ndarray:
    """Return a windowed sinc (taps, fine) for the band from 0 to half of FILTER_RATE.

    It gives the samples of FINE_RATE from `start` to `stop`, where tap _SINC_RADIUS is at 0.
    """
    offsets = np.arange(start, stop) / _UPSAMPLING - np.c_[:tap_count] + _SINC_RADIUS
    window = _compute_kaiser_window(offsets / _SINC_RADIUS)
    return (np.sinc(offsets) * window * np.exp(0.5j * np.pi * offsets)).astype(np.complex64)


def interpolate_snrs(snrs: np.ndarray, lags: np.ndarray) -> np.ndarray:
    """Return `snrs` (n, detectors, lags) at FINE_RATE, within FINE_HALF_WIDTH of `lags` (n,).

    The lags are in samples of FINE_RATE.
    """
    coarse_lags, shifts = np.divmod(lags, _UPSAMPLING)
    # Short blocks skip most of the zeros of the whole series' matrix.
    tap_count, rows = _BLOCK_LENGTH + 2 * _SINC_RADIUS, np.arange(len(snrs))[:, None]
    starts = (
        coarse_lags[:, None] + MAX_LAG + np.r_[: 2 * (_MARGIN - _SINC_RADIUS) + 1 : _BLOCK_LENGTH]
    )
    windows = sliding_window_view(snrs, tap_count, axis=2)[
        rows[..., None], np.c_[: snrs.shape[1]], starts[:, None]
    ]
    matrix = _get_interpolation_matrix(0, _BLOCK_LENGTH * _UPSAMPLING, tap_count)
    fine = (windows.reshape(-1, tap_count) @ matrix).reshape(*snrs.shape[:2], -1)
    return sliding_window_view(fine, 2 * FINE_HALF_WIDTH + 1, axis=2)[rows[:, 0], :, shifts]


def interpolate_mode_snrs(snrs: np.ndarray, lags: np.ndarray) -> np.ndarray:
    """Return `snrs` (n, modes, detectors, lags) as (modes, detectors, n, draws), at single times.

    The `lags` (detectors, n, draws) are in samples of FINE_RATE.
    """
    coarse_lags, shifts = np.divmod(lags, _UPSAMPLING)
    windows = sliding_window_view(snrs, _TAP_COUNT, axis=3)
    rows, detectors = np.c_[: len(snrs)], np.arange(len(lags))[:, None, None]
    windows = windows[rows, :, detectors, CENTER - _SINC_RADIUS + coarse_lags]
    taps = _get_interpolation_matrix(0, _UPSAMPLING, _TAP_COUNT).T[shifts]
    return np.moveaxis(np.matvec(windows, taps), 3, 0)


def find_coincident_peaks(snrs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the peaks' squared SNRs and their lags at FINE_RATE, both (n, detectors).

    `snrs` (n, detectors, lags) are those of H1, L1 or both.
    """
    powers = np.square(abs(snrs[..., _MARGIN:-_MARGIN]))
    # A running maximum, by doubling, over the 13 lags that span the light travel time.
    maxima, shifts = powers, (1, 2, 4, 5)
    for shift in shifts:
        maxima = np.maximum(maxima[..., shift:], maxima[..., :-shift])
    indices = maxima.sum(axis=1).argmax(axis=1)[:, None, None] + np.arange(sum(shifts) + 1)
    peaks = _MARGIN + indices[..., 0] + np.take_along_axis(powers, indices, axis=2).argmax(axis=2)
    windows = np.take_along_axis(
        snrs, peaks[..., None] + np.r_[-_SINC_RADIUS : _SINC_RADIUS + 1], 2
    )
    matrix = _get_interpolation_matrix(-6, 7, _TAP_COUNT)
    fine = np.square(abs(windows.reshape(peaks.size, -1) @ matrix))
    offsets = fine[:, 1:-1].argmax(axis=1) + 1
    before, peak, after = np.take_along_axis(fine, offsets[:, None] + [-1, 0, 1], axis=1).T
    curvatures = np.maximum(2 * peak - before - after, abs(after - before) + 1e-9)
    lags = (peaks - CENTER) * _UPSAMPLING + offsets.reshape(peaks.shape) - 6
    maxima = (peak + (after - before) ** 2 / (8 * curvatures)).reshape(peaks.shape)
    return maxima, lags.clip(-MAX_LAG * _UPSAMPLING, MAX_LAG * _UPSAMPLING - 1)
