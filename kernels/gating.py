"""Gating loud glitches out of whitened strain."""

from typing import Annotated

import numpy as np

from chirpwatch.kernels.backend import (
    Array,
    Kernel,
    get_array_module,
    iterate_columns,
    iterate_rows,
    to_host,
)
from chirpwatch.kernels.constants import SAMPLE_RATE, SAMPLES_PER_STEP

GATE_THRESHOLD = 8.0
"""Whitened amplitude: 12 standard deviations of the band-limited noise."""

_ZEROED_SAMPLES, _TAPERED_SAMPLES = SAMPLE_RATE // 16, SAMPLE_RATE // 8
_HALF_WIDTH = _ZEROED_SAMPLES + _TAPERED_SAMPLES


@Kernel
def _measure_distances(
    is_loud: Annotated[Array, "bool (row, sample)"],
    step_indices: Annotated[Array, "int64 (step, 2)"],
    out: Annotated[Array, "int32 (step, column)"],
) -> None:
    """Each sample's distance to the nearest loud one, up to _HALF_WIDTH, in the given steps."""
    for index in iterate_rows(len(out)):
        row, start = step_indices[index, 0], step_indices[index, 1] * SAMPLES_PER_STEP
        distances, stop = out[index], start + SAMPLES_PER_STEP
        for other in range(max(start - _HALF_WIDTH, 0), min(stop + _HALF_WIDTH, is_loud.shape[1])):
            if is_loud[row, other]:
                for column in iterate_columns(SAMPLES_PER_STEP):
                    distance = np.int32(abs(start + column - other))
                    distances[column] = min(distances[column], distance)


def apply_gate(whitened: Array, excluded: slice = slice(0)) -> None:
    """Taper each row of `whitened` to zero around samples past GATE_THRESHOLD, in place.

    `whitened` (n, samples) is contiguous, and holds whole steps. The `excluded` samples of a row
    open no gate: a loud merger passes the threshold too.
    """
    xp = get_array_module(whitened)
    is_loud = xp.abs(whitened) > GATE_THRESHOLD
    is_loud[:, excluded] = False
    has_loud_sample = to_host(is_loud.reshape(len(whitened), -1, SAMPLES_PER_STEP).any(axis=2))
    if not has_loud_sample.any():
        return
    padded = np.pad(has_loud_sample, ((0, 0), (1, 1)))
    is_gated = padded[:, :-2] | padded[:, 1:-1] | padded[:, 2:]
    step_indices = xp.asarray(np.ascontiguousarray(np.argwhere(is_gated)))
    distances = xp.full((len(step_indices), SAMPLES_PER_STEP), _HALF_WIDTH, np.int32)
    _measure_distances(distances.shape, is_loud, step_indices, distances)
    ramps = xp.maximum(distances - _ZEROED_SAMPLES, 0).astype(np.float32)
    tapers = xp.sin(ramps * np.float32(np.pi / 2 / _TAPERED_SAMPLES)) ** 2
    whitened.reshape(-1, SAMPLES_PER_STEP)[xp.asarray(np.flatnonzero(is_gated))] *= tapers
