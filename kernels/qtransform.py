"""The constant-Q transform of whole seconds, on the tiling of Omega and gwpy."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from types import ModuleType
from typing import Annotated

import numpy as np

from chirpwatch.kernels import fft
from chirpwatch.kernels.backend import (
    Array,
    Kernel,
    get_array_module,
    iterate_columns,
    iterate_rows,
)
from chirpwatch.kernels.constants import SAMPLE_RATE

Q = 8.0
BAND = (20.0, 480.0)
MISMATCH = 0.2


@dataclass(frozen=True)
class TileGroup:
    """Rows of `length` tiles each, which divide the window evenly.

    A row is the inverse FFT of the frequency bins from `first_bins[row]` on, times `weights[row]`.
    """

    length: int
    first_bins: Array
    weights: Array


@dataclass(frozen=True)
class Tiling:
    """The rows' `frequencies`, and their `groups` in the same order."""

    frequencies: np.ndarray
    groups: list[TileGroup]


def _build_group(
    xp: ModuleType, centers: np.ndarray, length: int, seconds: int, q: float
) -> TileGroup:
    half_widths = centers[:, None] * np.sqrt(11) / q
    half_bin_counts = half_widths.astype(int)
    offsets = np.arange(2 * half_bin_counts.max() + 1) - half_bin_counts
    bisquares = np.maximum(1 - (offsets / half_widths) ** 2, 0) ** 2
    powers = np.sum(bisquares**2, axis=1, keepdims=True)
    weights = bisquares / np.sqrt(seconds * SAMPLE_RATE * powers)
    # As in gwpy, a row is centered one bin above its nominal frequency.
    first_bins = centers + 1 + offsets[:, 0]
    return TileGroup(length, xp.asarray(first_bins, np.int32), xp.asarray(weights, np.float32))


@cache
def build_tiling(xp: ModuleType = np, seconds: int = 1, q: float = Q) -> Tiling:
    """Return the tiling of `seconds` at quality factor `q` (Chatterji et al., gr-qc/0412119)."""
    step = 2 * np.sqrt(MISMATCH / 3)
    log_span = np.log(BAND[1] / BAND[0])
    row_count = int(np.ceil(log_span * np.sqrt(2 + q**2) / (2 * step)))
    frequencies = BAND[0] * np.exp(log_span * (np.arange(row_count) + 0.5) / row_count)
    centers = np.unique(np.floor(frequencies * seconds))
    lengths = 2 ** np.ceil(np.log2(2 * np.pi * centers / (q * step))).astype(int)
    groups = [
        _build_group(xp, centers[lengths == length], length, seconds, q)
        for length in np.unique(lengths).tolist()
    ]
    return Tiling(centers / seconds, groups)


@Kernel
def _apply_row_windows(
    spectra: Annotated[Array, "complex64 (window, bin)"],
    first_bins: Annotated[Array, "int32 (row)"],
    weights: Annotated[Array, "float32 (row, column)"],
    out: Annotated[Array, "complex64 (window, row, tile)"],
) -> None:
    for window in iterate_rows(len(out)):
        for row in range(len(weights)):
            spectrum = spectra[window, first_bins[row] :]
            for column in iterate_columns(weights.shape[1]):
                value, weight = spectrum[column], weights[row, column]
                # Numba would make the weight complex, and that product does not vectorize.
                out[window, row, column] = complex(value.real * weight, value.imag * weight)


def compute_q_transform(windows: Array, q: float = Q) -> Iterator[Array]:
    """Yield each group's complex tiles (n, rows, length), of float32 windows (n, samples).

    Unit white noise has energy 1. A group at a time stays in the processor's cache.
    """
    xp, spectra = get_array_module(windows), fft.rfft(windows)
    for group in build_tiling(xp, windows.shape[1] // SAMPLE_RATE, q).groups:
        padded = xp.zeros((len(windows), len(group.weights), group.length), np.complex64)
        grid = len(windows), group.weights.shape[1]
        _apply_row_windows(grid, spectra, group.first_bins, group.weights, padded)
        yield fft.ifft(padded)


@cache
def _build_resize_matrix(xp: ModuleType, length: int, size: int) -> Array:
    """A matrix (length, size) that interpolates when it enlarges and averages when it shrinks."""
    distances = np.arange(length)[:, None] - np.arange(size) * length / size
    weights = np.maximum(1 - np.abs(distances) / max(length / size, 1), 0)
    return xp.asarray(weights / weights.sum(axis=0), np.float32)


def compute_q_image(windows: Array, size: int, q: float = Q) -> Array:
    """Return energy spectrograms (n, size, size): log frequency by row, and time by column."""
    xp, rows = get_array_module(windows), []
    for tiles in compute_q_transform(windows, q):
        energies = (tiles.real**2 + tiles.imag**2).reshape(-1, tiles.shape[2])
        resized = energies @ _build_resize_matrix(xp, tiles.shape[2], size)
        rows.append(resized.reshape(len(windows), -1, size))
    stacked = xp.concatenate(rows, axis=1)
    return _build_resize_matrix(xp, stacked.shape[1], size).T @ stacked
