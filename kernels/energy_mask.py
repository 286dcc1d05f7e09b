"""EDAT's energy vector: Q-transform and wavelet energies, fused (the paper's equations 15-17).

The attention mask is this vector's outer product with itself, and is never built.
"""

from functools import cache
from types import ModuleType
from typing import Annotated

import numpy as np

from chirpwatch.kernels.backend import (
    Array,
    Kernel,
    ReductionKernel,
    get_array_module,
    iterate_columns,
    iterate_rows,
    iterate_tiles,
    max_lanes,
)
from chirpwatch.kernels.constants import SAMPLE_RATE
from chirpwatch.kernels.qtransform import build_tiling, compute_q_transform
from chirpwatch.kernels.scalar_math import compute_power
from chirpwatch.kernels.wavelet import LEVEL_COUNT, compute_dwt, get_band_edges

MASK_LENGTH = 224
ALPHA = 0.5
"""The Q-transform's weight in the fused energy."""

_TINY = np.float32(1e-30)
_WAVELET_BAND_COUNT = LEVEL_COUNT + 1
_Q_EDGES = tuple(np.cumsum([0, *(group.length for group in build_tiling().groups)]).tolist())
_WAVELET_EDGES = tuple(get_band_edges(SAMPLE_RATE).tolist())
_CPU_TILE_WINDOWS = 16


@cache
def _get_resize_tables(xp: ModuleType, edges: tuple[int, ...]) -> tuple[Array, Array, Array]:
    """Linear interpolation of each band between `edges` onto MASK_LENGTH points.

    Returns the edges, and for (bands, points) the index to the left and the next one's weight.
    """
    last = np.diff(edges)[:, None] - 1
    positions = np.linspace(0, 1, MASK_LENGTH) * last
    lefts = np.minimum(positions.astype(int), last - 1)
    weights = xp.asarray(positions - lefts, np.float32)
    return xp.asarray(edges), xp.asarray(lefts, np.uint32), weights


@Kernel
def _add_tile_energies(
    tiles: Annotated[Array, "complex64 (window, row, tile)"],
    start: int,
    out: Annotated[Array, "float32 (window, tile)"],
) -> None:
    for window in iterate_rows(len(tiles)):
        totals = out[window, start:]
        for row in range(tiles.shape[1]):
            for column in iterate_columns(tiles.shape[2]):
                totals[column] += compute_power(tiles[window, row, column])


@ReductionKernel
def _add_resized_bands(
    energies: Annotated[Array, "float32 (window, index)"],
    edges: Annotated[Array, "int64 (edge)"],
    lefts: Annotated[Array, "uint32 (band, point)"],
    weights: Annotated[Array, "float32 (band, point)"],
    is_scaled: int,
    out: Annotated[Array, "float32 (window, point)"],
) -> None:
    for window in iterate_rows(len(energies)):
        for band in range(len(lefts)):
            values, minimum, gain = energies[window, edges[band] :], np.float32(0), np.float32(1)
            if is_scaled:
                # Energies have the order of their bits, and only integer extremes vectorize.
                min_bits, max_bits = np.int32(0x7FFFFFFF), np.int32(0)
                for index in iterate_columns(edges[band + 1] - edges[band]):
                    bits = np.float32(values[index]).view(np.int32)
                    min_bits, max_bits = min(min_bits, bits), max(max_bits, bits)
                minimum = np.int32(-max_lanes(-min_bits)).view(np.float32)
                gain /= np.int32(max_lanes(max_bits)).view(np.float32) - minimum + _TINY
            for point in iterate_columns(MASK_LENGTH):
                left = values[lefts[band, point]]
                slope = values[np.uint32(lefts[band, point] + 1)] - left
                out[window, point] += (left - minimum + weights[band, point] * slope) * gain


def _sum_resized_bands(energies: Array, edges: tuple[int, ...], is_scaled: bool) -> Array:
    """The sum (n, MASK_LENGTH) of the bands of `energies`, each in [0, 1] if `is_scaled`."""
    xp = get_array_module(energies)
    out = xp.zeros((len(energies), MASK_LENGTH), np.float32)
    _add_resized_bands((len(out),), energies, *_get_resize_tables(xp, edges), int(is_scaled), out)
    return out


def compute_energy_mask(windows: Array, alpha: float = ALPHA) -> Array:
    """Return the fused energy (n, MASK_LENGTH) of whitened float32 `windows` (n, SAMPLE_RATE)."""
    xp = get_array_module(windows)
    masks = xp.empty((len(windows), MASK_LENGTH), np.float32)
    for tile in iterate_tiles(xp, len(windows), _CPU_TILE_WINDOWS):
        # Rows of one length are resized alike, so they are summed first.
        sums = xp.zeros((tile.stop - tile.start, _Q_EDGES[-1]), np.float32)
        for start, tiles in zip(_Q_EDGES, compute_q_transform(windows[tile]), strict=False):
            _add_tile_energies((len(tiles), tiles.shape[2]), tiles, start, sums)
        q = _sum_resized_bands(_sum_resized_bands(sums, _Q_EDGES, False), (0, MASK_LENGTH), True)
        wavelets = _sum_resized_bands(xp.square(compute_dwt(windows[tile])), _WAVELET_EDGES, True)
        masks[tile] = (alpha * q + (1 - alpha) * wavelets) / (_WAVELET_BAND_COUNT + 1)
    return masks
