"""Validation of one detector's blocks, into segments of half-second steps and gaps."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from chirpwatch.kernels.backend import Array, iterate_tiles
from chirpwatch.kernels.constants import STRAIN_SCALE
from chirpwatch.kernels.fir import get_resampler_history
from chirpwatch.stream.core.errors import InputError
from chirpwatch.stream.core.geometry import STEPS_PER_SECOND, TICKS_PER_STEP
from chirpwatch.stream.core.segment_tracker import MISSING, StateSegment
from chirpwatch.stream.core.strain import NOT_OBSERVING, SAMPLE_RATES, Gap, StrainBlock

MIN_STRAIN, MAX_STRAIN = 1e-27, 1e-12
"""A step that peaks outside these is not calibrated strain, which lies near 1e-19."""

_TILE_SAMPLES = 2**17


@dataclass(frozen=True)
class StrainSegment:
    """Consecutive valid steps of one detector. Step `s` ends at tick `s * TICKS_PER_STEP`.

    `samples` are float32 strain times STRAIN_SCALE, on either device. They begin with the history
    that the resampler needs, which is zeros after a gap.
    """

    detector: str
    first_step: int
    last_step: int
    sample_rate: int
    samples: Array
    flags: frozenset[str] = frozenset()
    follows_lock_loss: bool = False

    def clip(self, first_step: int, last_step: int) -> Self:
        """Return the part from `first_step` to `last_step`, which must overlap the segment."""
        first_step, last_step = max(first_step, self.first_step), min(last_step, self.last_step)
        if (first_step, last_step) == (self.first_step, self.last_step):
            return self
        step_length = self.sample_rate // STEPS_PER_SECOND
        start = (first_step - self.first_step) * step_length
        stop = len(self.samples) - (self.last_step - last_step) * step_length
        return replace(
            self,
            first_step=first_step,
            last_step=last_step,
            samples=self.samples[start:stop],
            follows_lock_loss=self.follows_lock_loss and not start,
        )


def find_invalid_reason(strain: np.ndarray) -> str | None:
    """Return why these samples cannot be analyzed, or None if they can."""
    minimum, maximum = float(strain.min()), float(strain.max())
    if not np.isfinite([minimum, maximum]).all():
        return "NaN or infinity"
    if len(strain) - np.count_nonzero(strain) > 1:
        return "zeros"
    if minimum == maximum:
        return "constant strain"
    if not MIN_STRAIN < max(-minimum, maximum) < MAX_STRAIN:
        return "values that are not calibrated strain"
    return None


def _scale_steps(strain: np.ndarray, out: np.ndarray) -> np.ndarray:
    """Scale `strain` (steps, samples) into `out`, and return the steps that may be invalid."""
    is_valid = np.empty(len(strain), bool)
    min_peak, max_peak = MIN_STRAIN * STRAIN_SCALE, MAX_STRAIN * STRAIN_SCALE
    for tile in iterate_tiles(np, len(strain), _TILE_SAMPLES // strain.shape[1]):
        scaled = out[tile]
        with np.errstate(over="ignore", invalid="ignore"):
            np.multiply(strain[tile], STRAIN_SCALE, scaled, dtype=float, casting="same_kind")
        minimum, maximum = scaled.min(axis=1), scaled.max(axis=1)
        peaks = np.maximum(-minimum, maximum)
        # The margins leave every step near a limit to the exact test.
        is_calibrated = (peaks > 2 * min_peak) & (peaks < max_peak / 2)
        is_valid[tile] = is_calibrated & (minimum < maximum) & ~(scaled == 0).any(axis=1)
    return np.flatnonzero(~is_valid)


class StrainValidator:
    """Passes all time that it cannot use to `add_gap`. `end_tick` is the end of its input."""

    def __init__(self, detector: str, add_gap: Callable[[StateSegment], None]) -> None:
        self.detector, self._add_gap = detector, add_gap
        self.end_tick: int | None = None
        self._partial_blocks: list[StrainBlock] = []
        self._has_lost_lock = False
        self._history = np.empty(0, np.float32)
        self._history_end = 0, 0
        """The step that ends with `_history`, and its sample rate."""

    def add(self, block: StrainBlock | Gap) -> Iterator[StrainSegment]:
        """Yield the steps that `block` completes. Data before `end_tick` is dropped."""
        start = block.start if self.end_tick is None else self.end_tick
        if block.end <= start:
            return
        if block.start > start:
            self._report_gap(start, block.start, MISSING)
        start, self.end_tick = max(start, block.start), block.end
        if isinstance(block, Gap):
            self._report_gap(start, block.end, block.cause)
            return
        if block.rate not in SAMPLE_RATES:
            raise InputError(f"{self.detector}: {block.rate} Hz is not one of {SAMPLE_RATES}")
        if self._partial_blocks and self._partial_blocks[0].rate != block.rate:
            self._partial_blocks.clear()
        body_start = min(start + -start % TICKS_PER_STEP, block.end)
        body_end = max(block.end - block.end % TICKS_PER_STEP, body_start)
        if start < body_start:
            yield from self._add_partial_step(block.clip(start, body_start))
        if body_start < body_end:
            yield from self._validate_steps(block.clip(body_start, body_end))
        if body_end < block.end:
            yield from self._add_partial_step(block.clip(body_end, block.end))

    def _add_partial_step(self, block: StrainBlock) -> Iterator[StrainSegment]:
        # A copy, since the caller may reuse its buffer before the step is complete.
        self._partial_blocks.append(replace(block, strain=block.strain.copy()))
        if block.end % TICKS_PER_STEP:
            return
        parts, self._partial_blocks = self._partial_blocks, []
        if parts[0].start == block.end - TICKS_PER_STEP:
            strain = np.concatenate([part.strain for part in parts])
            flags = frozenset().union(*(part.flags for part in parts))
            yield from self._validate_steps(replace(parts[0], strain=strain, flags=flags))

    def _validate_steps(self, block: StrainBlock) -> Iterator[StrainSegment]:
        """Yield the valid segments of `block`, which consists of whole steps."""
        strain = block.strain.reshape(-1, block.rate // STEPS_PER_SECOND)
        history_length = get_resampler_history(block.rate)
        first_step = block.start // TICKS_PER_STEP + 1
        samples = np.empty(history_length + strain.size, np.float32)
        suspect_rows = _scale_steps(strain, samples[history_length:].reshape(strain.shape))
        detector, last_step = self.detector, first_step + len(strain) - 1
        segment = StrainSegment(detector, first_step, last_step, block.rate, samples, block.flags)
        for row in suspect_rows.tolist():
            if reason := find_invalid_reason(strain[row]):
                step = segment.first_step + row
                if first_step < step:
                    yield self._attach_history(segment.clip(first_step, step - 1))
                self._report_gap((step - 1) * TICKS_PER_STEP, step * TICKS_PER_STEP, reason)
                first_step = step + 1
        if first_step <= last_step:
            yield self._attach_history(segment.clip(first_step, last_step))

    def _attach_history(self, segment: StrainSegment) -> StrainSegment:
        length = get_resampler_history(segment.sample_rate)
        is_contiguous = self._history_end == (segment.first_step - 1, segment.sample_rate)
        segment.samples[:length] = self._history if is_contiguous else 0
        self._history = segment.samples[-length:].copy()
        self._history_end = segment.last_step, segment.sample_rate
        has_lost_lock, self._has_lost_lock = self._has_lost_lock, False
        return replace(segment, follows_lock_loss=True) if has_lost_lock else segment

    def _report_gap(self, start: int, end: int, cause: str) -> None:
        self._add_gap(StateSegment(self.detector, start, end, cause))
        self._has_lost_lock |= cause == NOT_OBSERVING
        self._partial_blocks.clear()
