"""Matched filtering of whitened strain.

Templates are spectra below HIGH_FREQUENCY_CUTOFF with the merger at time 0. The complex SNR has
variance 1 in each of its real and imaginary parts.
"""

import math
from collections.abc import Iterator
from functools import cache
from types import ModuleType
from typing import Annotated

import numpy as np

from chirpwatch.kernels import fft
from chirpwatch.kernels.backend import (
    Array,
    Kernel,
    ReductionKernel,
    get_array_module,
    iterate_columns,
    iterate_rows,
    max_lanes,
    sum_lanes,
)
from chirpwatch.kernels.chisq import POWER_BLOCK_SIZE, compute_peak_chisqs
from chirpwatch.kernels.constants import (
    HIGH_FREQUENCY_CUTOFF,
    SAMPLE_RATE,
    SEGMENT_DURATION,
    SNR_SAMPLE_RATE,
)
from chirpwatch.kernels.scalar_math import compute_power, multiply_complex

PEAK_MARGIN = 18
"""Samples that `compute_peak_snrs_squared` reads on either side of its time_range."""

_SEGMENT_SAMPLES = SEGMENT_DURATION * SNR_SAMPLE_RATE
_RINGDOWN_SAMPLES = SNR_SAMPLE_RATE // 4
_STRAIN_SAMPLES_PER_SNR_SAMPLE = SAMPLE_RATE // SNR_SAMPLE_RATE
_HALF_WIDTH = 14
_CENTER_FREQUENCY = 245 / HIGH_FREQUENCY_CUTOFF
"""The middle of the whitened band, in cycles per sample. Series are interpolated around it."""

_INDEX_MASK = 0xFFFF
"""A peak's power and index share one integer, so that a single vectorized maximum finds both."""


def _design_interpolator(offsets: list[float], tap_count: int) -> tuple[np.ndarray, np.ndarray]:
    """The distances and windowed sincs (offsets, taps) for values `offsets` after a sample."""
    distances = np.array(offsets)[:, None] + _HALF_WIDTH - np.arange(tap_count)
    sincs = np.sinc(distances) * np.sinc(distances / (_HALF_WIDTH + 0.5))
    return distances, sincs * (np.arange(tap_count) <= 2 * _HALF_WIDTH)


@cache
def _get_peak_interpolator(xp: ModuleType) -> Array:
    """(6, 32): a demodulating cosine and sine, then the real taps of four offsets."""
    _, sincs = _design_interpolator([-0.5, -0.25, 0.25, 0.5], 32)
    angles = -2 * np.pi * _CENTER_FREQUENCY * np.arange(32)
    return xp.asarray(np.vstack([np.cos(angles), np.sin(angles), sincs]), np.float32)


@cache
def _get_midpoint_interpolator(xp: ModuleType) -> Array:
    distances, sincs = _design_interpolator([0.5], 2 * _HALF_WIDTH + 1)
    return xp.asarray((sincs * np.exp(2j * np.pi * _CENTER_FREQUENCY * distances))[0], np.complex64)


def compute_band_spectrum(whitened: Array) -> Array:
    """Return the spectrum below HIGH_FREQUENCY_CUTOFF of whole seconds (..., n).

    Its correlation with a template of unit norm is the complex SNR.
    """
    length = whitened.shape[-1]
    bin_count = length * HIGH_FREQUENCY_CUTOFF // SAMPLE_RATE
    return fft.rfft(whitened)[..., :bin_count] * np.float32(math.sqrt(2 / length))


def normalize(templates: Array) -> tuple[Array, Array]:
    """Return whitened `templates` (..., bins) scaled to unit norm, and the norms they had."""
    norms = get_array_module(templates).sqrt((templates.real**2 + templates.imag**2).sum(axis=-1))
    return templates * (1 / norms[..., None]), norms


@Kernel
def _multiply_pairs(
    filters: Annotated[Array, "complex64 (filter, bin)"],
    spectra: Annotated[Array, "complex64 (segment, bin)"],
    pairs: Annotated[Array, "int32 (pair, 2)"],
    out: Annotated[Array, "complex64 (pair, bin)"],
) -> None:
    for pair in iterate_rows(len(out)):
        template, spectrum = filters[pairs[pair, 0]], spectra[pairs[pair, 1]]
        for column in iterate_columns(out.shape[1]):
            out[pair, column] = multiply_complex(template[column], spectrum[column])


def _iterate_correlations(
    filters: Array, spectra: Array, pairs: Array, bin_count: int
) -> Iterator[tuple[slice, Array]]:
    """Tiles of `pairs` (n, 2) of a filter's row and a spectrum's, with their correlations.

    Those are (rows, bin_count), and each tile overwrites the one before.
    """
    buffer = fft.get_ifft_buffer(get_array_module(spectra), bin_count)
    for start in range(0, len(pairs), buffer.max_row_count):
        tile = slice(start, min(start + buffer.max_row_count, len(pairs)))
        products, series, transform = buffer.get_batch(tile.stop - start)
        _multiply_pairs((len(products), bin_count // 4), filters, spectra, pairs[tile], products)
        transform()
        yield tile, series


@ReductionKernel
def _find_peak_snrs_squared(
    series: Annotated[Array, "complex64 (pair, sample)"],
    start: int,
    stop: int,
    taps: Annotated[Array, "float32 (6, tap)"],
    template_powers: Annotated[Array, "float32 (template, band)"],
    response_powers: Annotated[Array, "float32 (segment, band)"],
    band_count: int,
    pairs: Annotated[Array, "int32 (pair, 2)"],
    out: Annotated[Array, "float32 (pair)"],
) -> None:
    for pair in iterate_rows(len(out)):
        searched, key = series[pair, start:], np.int64(_INDEX_MASK)
        for index in iterate_columns(stop - start):
            bits = np.float32(compute_power(searched[index])).view(np.int32)
            key = max(key, np.int64(bits) << 16 | _INDEX_MASK - index)
        peak = start + _INDEX_MASK - (max_lanes(key) & _INDEX_MASK)
        # At this low sample rate a peak can fall well between two samples.
        nearby = series[pair, peak - _HALF_WIDTH :]
        x0 = y0 = x1 = y1 = x2 = y2 = x3 = y3 = np.float32(0)
        for tap in iterate_columns(taps.shape[1]):
            value = multiply_complex(nearby[tap], complex(taps[0, tap], taps[1, tap]))
            x0, y0 = x0 + taps[2, tap] * value.real, y0 + taps[2, tap] * value.imag
            x1, y1 = x1 + taps[3, tap] * value.real, y1 + taps[3, tap] * value.imag
            x2, y2 = x2 + taps[4, tap] * value.real, y2 + taps[4, tap] * value.imag
            x3, y3 = x3 + taps[5, tap] * value.real, y3 + taps[5, tap] * value.imag
        power = compute_power(nearby[_HALF_WIDTH])
        for x, y in ((x0, y0), (x1, y1), (x2, y2), (x3, y3)):
            power = max(power, compute_power(complex(sum_lanes(x), sum_lanes(y))))
        template, spectrum, sigma_squared = pairs[pair, 0], pairs[pair, 1], np.float32(0)
        for band in iterate_columns(band_count):
            sigma_squared += template_powers[template, band] * response_powers[spectrum, band]
        out[pair] = power / sum_lanes(sigma_squared)


def compute_peak_snrs_squared(
    conjugate_templates: Array,
    template_powers: Array,
    spectra: Array,
    response_powers: Array,
    pairs: Array,
    max_frequency: int,
    time_range: tuple[float, float],
    out: Array,
) -> None:
    """Set `out` (n,) to the greatest squared SNR of each of `pairs`, below `max_frequency` Hz.

    conjugate_templates: (templates, bins), not whitened, so that one copy serves every PSD.
    template_powers: (templates, HIGH_FREQUENCY_CUTOFF), their power summed over each 1 Hz.
    spectra: (segments, bins) of whitened strain, times the conjugate of its filter's response.
    response_powers: (segments, HIGH_FREQUENCY_CUTOFF), that response's mean power in each 1 Hz.
    pairs: (n, 2) int32, a template's row and a segment's.
    time_range: the times that are searched, in seconds from a segment's start. They must lie at
        least PEAK_MARGIN / max_frequency from both of its ends.
    """
    taps = _get_peak_interpolator(get_array_module(spectra))
    bin_count = spectra.shape[1] * max_frequency // HIGH_FREQUENCY_CUTOFF
    start, stop = (round(seconds * max_frequency) for seconds in time_range)
    arguments = start, stop, taps, template_powers, response_powers, max_frequency
    for tile, series in _iterate_correlations(conjugate_templates, spectra, pairs, bin_count):
        _find_peak_snrs_squared((len(series),), series, *arguments, pairs[tile], out[tile])


@Kernel
def _copy_ranges(
    source: Annotated[Array, "float32 (sample)"],
    ranges: Annotated[Array, "int32 (range, 4)"],
    out: Annotated[Array, "float32 (row, column)"],
) -> None:
    """`ranges` (n, 4) are a source column, a destination row and column, and a length."""
    for index in iterate_rows(len(ranges)):
        origin = source[ranges[index, 0] :]
        destination = out[ranges[index, 1], ranges[index, 2] :]
        for column in iterate_columns(ranges[index, 3]):
            destination[column] = origin[column]


@ReductionKernel
def _interpolate_snrs(
    series: Annotated[Array, "complex64 (row, sample)"],
    taps: Annotated[Array, "complex64 (tap)"],
    points: Annotated[Array, "int32 (2, point)"],
    out: Annotated[Array, "complex64 (point, sample)"],
    peaks: Annotated[Array, "float32 (4, point)"],
) -> None:
    for point in iterate_rows(len(out)):
        row, start, key = points[0, point], 2 * series.shape[1] + points[1, point], np.int64(-1)
        for index in iterate_columns(out.shape[1]):
            nearby = series[row, (start + index >> 1) - _HALF_WIDTH :]
            value = nearby[_HALF_WIDTH]
            if start + index & 1:
                value = np.complex64(0)
                for tap in range(len(taps)):
                    value += multiply_complex(taps[tap], nearby[tap])
            out[point, index] = value
            bits = np.float32(compute_power(value)).view(np.int32) & 0x7FFFFFFF
            key = max(key, np.int64(bits) << 16 | _INDEX_MASK - index)
        # Only the lane that wrote the peak may read it back.
        if key == max_lanes(key):
            peak = _INDEX_MASK - (key & _INDEX_MASK)
            peaks[0, point] = peak
            peaks[1, point], peaks[2, point] = out[point, peak].real, out[point, peak].imag


def _stack_columns(*columns: np.ndarray | int) -> np.ndarray:
    """An int32 table (n, len(columns)) of columns that broadcast together."""
    table = np.empty((*np.broadcast(*columns).shape, len(columns)), np.int32)
    for index, column in enumerate(columns):
        table[..., index] = column
    return table.reshape(-1, len(columns))


class SnrSeries:
    """The SNRs of k templates over the end of each of n whitened series, by overlap-save.

    Row `i * k + j` is template j in series i. Sample `-s` belongs to a merger
    `s / SNR_SAMPLE_RATE` seconds before the series ends. `samples` (n * k, length) holds the even
    ones, and `sigmas` (n, k) measures the detector's sensitivity to each template.
    """

    def __init__(
        self,
        whitened: Array,
        conjugate_filters: Array,
        template_durations: np.ndarray,
        durations: np.ndarray,
        chisq_bin_counts: np.ndarray,
    ) -> None:
        """Filter the last `durations` (n,) seconds of `whitened` (n, samples).

        `conjugate_filters` (n, k, bins) are the conjugates of whitened templates, on the frequency
        grid of SEGMENT_DURATION. They last at most `template_durations` (n,) seconds, and are
        overwritten.
        """
        xp = get_array_module(whitened)
        series_count, template_count, bin_count = conjugate_filters.shape
        self._filters = conjugate_filters.reshape(-1, bin_count)
        parts = self._filters.view(np.float32)
        block_powers = xp.square(parts).reshape(len(parts), -1, 2 * POWER_BLOCK_SIZE).sum(axis=2)
        cumulative_powers = block_powers.cumsum(axis=1)
        self._cumulative_powers = cumulative_powers / cumulative_powers[:, -1:]
        sigmas = xp.sqrt(cumulative_powers[:, -1:])
        parts /= sigmas
        self.sigmas = sigmas.reshape(series_count, template_count)

        leads = 2 * np.ceil(template_durations * HIGH_FREQUENCY_CUTOFF).astype(int)
        hops = _SEGMENT_SAMPLES - _RINGDOWN_SAMPLES - leads
        sample_counts = durations * SNR_SAMPLE_RATE + 2 * _HALF_WIDTH
        segment_counts = np.ceil(sample_counts / hops).astype(int)
        end_segments = segment_counts.cumsum()
        layouts = _stack_columns(end_segments, hops, leads, chisq_bin_counts)
        self._layouts = xp.asarray(layouts.repeat(template_count, axis=0))

        series_indices = np.arange(series_count).repeat(segment_counts)
        hops, leads = hops[series_indices], leads[series_indices]
        # Each segment's first valid sample, counted back from the end.
        starts = (np.arange(len(series_indices)) - end_segments[series_indices]) * hops
        segments = _extract_segments(whitened, series_indices, starts - leads)
        self._spectra = compute_band_spectrum(segments)

        length = math.ceil(sample_counts.max() / 2) + 1
        self.samples = xp.empty((len(parts), length), np.complex64)
        rows = template_count * series_indices[:, None] + np.arange(template_count)
        pairs = xp.asarray(_stack_columns(rows, np.arange(len(series_indices))[:, None]))
        # The ranges count floats, two for each even sample: that is one for each sample.
        columns = (2 * length + starts)[:, None]
        skipped = np.maximum(-columns, 0)
        tile_rows = np.arange(rows.size) % fft.get_ifft_buffer(xp, bin_count).max_row_count
        tile_rows = tile_rows.reshape(rows.shape)
        sources = 2 * bin_count * tile_rows + leads[:, None] + skipped
        ranges = _stack_columns(sources, rows, columns + skipped, hops[:, None] - skipped)
        ranges = xp.asarray(ranges)
        for tile, series in _iterate_correlations(self._filters, self._spectra, pairs, bin_count):
            source = series.view(np.float32).reshape(-1)
            _copy_ranges((len(series), 1024), source, ranges[tile], self.samples.view(np.float32))

    def interpolate(
        self, rows: np.ndarray, starts: np.ndarray, count: int, min_chisq_snr: float | None = None
    ) -> tuple[Array, Array]:
        """Return the SNRs (m, count) of `rows` (m,) from samples `starts` (m,), and their peaks.

        The peaks are float32 (4, m): the offset from the start, the SNR's real and imaginary
        parts, and the reduced chi-square. That is computed for SNRs above `min_chisq_snr`, is 1
        for the others, and is undefined without it. The last 28 samples cannot be interpolated.
        """
        xp = get_array_module(self.samples)
        points = xp.asarray(np.array([rows, starts], np.int32))
        snrs, peaks = xp.empty((len(rows), count), np.complex64), xp.empty((4, len(rows)), "f4")
        taps = _get_midpoint_interpolator(xp)
        _interpolate_snrs((len(rows),), self.samples, taps, points, snrs, peaks)
        if min_chisq_snr is not None:
            arguments = self._filters, self._cumulative_powers, self._spectra, self._layouts
            compute_peak_chisqs(*arguments, points, min_chisq_snr, peaks)
        return snrs, peaks


def _extract_segments(whitened: Array, rows: np.ndarray, starts: np.ndarray) -> Array:
    """Segments of `rows`, from SNR samples `starts` before the end, padded with zeros."""
    xp, width = get_array_module(whitened), whitened.shape[1]
    segments = xp.zeros((len(rows), SEGMENT_DURATION * SAMPLE_RATE), np.float32)
    columns = width + _STRAIN_SAMPLES_PER_SNR_SAMPLE * starts
    first, last = np.maximum(columns, 0), np.minimum(columns + segments.shape[1], width)
    sources = rows * width + first
    ranges = _stack_columns(sources, np.arange(len(rows)), first - columns, last - first)
    _copy_ranges((len(rows), 1024), whitened.reshape(-1), xp.asarray(ranges), segments)
    return segments
