"""Conversions between samples and ticks, and slicing of strain blocks and gaps."""

import math
from collections.abc import Iterator

import numpy as np

from chirpwatch.stream.core.errors import InputError
from chirpwatch.stream.core.gps_time import TICKS_PER_SECOND, to_seconds
from chirpwatch.stream.core.strain import SAMPLE_RATES, Block, Gap


class UnsupportedStrainError(InputError):
    """A strain channel has an unsupported sample rate, data type or start time."""


def get_strain_sample_rate(channel: str, spacing: float, dtype: np.dtype) -> int:
    """Return the sample rate in Hz for a `spacing` in seconds, or raise UnsupportedStrainError."""
    if dtype.kind != "f":
        raise UnsupportedStrainError(f"{channel} has type {dtype}; strain must be floating point")
    for rate in SAMPLE_RATES:
        if math.isclose(spacing * rate, 1, rel_tol=1e-6):
            return rate
    raise UnsupportedStrainError(
        f"{channel} is sampled at {1 / spacing if spacing else 0:g} Hz; "
        f"resample it to one of {', '.join(map(str, SAMPLE_RATES))} Hz"
    )


def check_start_time(detector: str, start: int) -> None:
    """Reject a tick before the GPS epoch, which records and GraceDB files cannot represent."""
    if start < 0:
        raise UnsupportedStrainError(
            f"its {detector} strain has a negative start time, GPS {to_seconds(start):.15g};"
            " shift it to start at 0 or later (in gwpy, series.t0 = 0)"
        )


def get_ticks_per_sample(rate: int) -> int:
    """Return the sample spacing in ticks at `rate` Hz."""
    return TICKS_PER_SECOND // rate


def round_to_sample(gps: float, rate: int) -> int:
    """Return the tick of the sample at `rate` Hz that is nearest to a GPS time in seconds."""
    return round(gps * rate) * get_ticks_per_sample(rate)


def get_sample_interval(gps: float, rate: int, sample_count: int) -> tuple[int, int]:
    """Return the start and end ticks of samples at `rate` Hz that begin at a GPS time."""
    start = round_to_sample(gps, rate)
    return start, start + sample_count * get_ticks_per_sample(rate)


def count_samples(tick_count: int, rate: int) -> int:
    """Return the number of samples in the first `tick_count` ticks of a series at `rate` Hz."""
    return -(-tick_count // get_ticks_per_sample(rate))


def clip_block(block: Block, start: int, end: int) -> Iterator[Block]:
    """Yield the part of `block` from tick `start` to `end`, unless it is empty."""
    start, end = max(start, block.start), min(end, block.end)
    if start >= end:
        return
    if isinstance(block, Gap):
        yield Gap(block.detector, start, end, block.cause)
    elif len((part := block.clip(start, end)).strain):
        yield part


def split_on_grid(start: int, end: int, step: int) -> Iterator[tuple[int, int]]:
    """Yield the intervals from tick `start` to `end`, split at every multiple of `step`."""
    for edge in range(start - start % step, end, step):
        yield max(edge, start), min(edge + step, end)


def split_sample_range(
    gps: float, rate: int, start: int, end: int, step: int
) -> Iterator[tuple[int, int, int]]:
    """Yield (first tick, first index, end index) of the samples in each `split_on_grid` interval.

    Sample 0 is at time `gps`, and `rate` is in Hz. Intervals without samples are omitted.
    """
    origin = round_to_sample(gps, rate)
    for interval in split_on_grid(start, end, step):
        first, last = (count_samples(tick - origin, rate) for tick in interval)
        if first < last:
            yield origin + first * get_ticks_per_sample(rate), first, last
