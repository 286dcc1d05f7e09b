"""Application of state vectors, which include GWOSC's data-quality bitmasks, to strain."""

from bisect import bisect, bisect_left
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import groupby, pairwise

import numpy as np

from chirpwatch.stream.core.gps_time import to_seconds, to_ticks
from chirpwatch.stream.core.strain import Block, Gap, StrainBlock
from chirpwatch.stream.sources.blocks import clip_block
from chirpwatch.stream.sources.state_bits import DEFAULT_DEFINITIONS, BitDefinition

type StateSamples = tuple[BitDefinition, float, float, np.ndarray]
"""The arguments of StateVector."""

type _DqState = str | frozenset[str]
"""The cause of a veto, or else the raised flags."""

type _DqSegment = tuple[int, int, _DqState]
"""The start tick, the end tick, and the state between them."""

_MAX_CACHED_VECTOR_BYTES = 4096
_PRIORITIES = {definition.suffix: index for index, definition in enumerate(DEFAULT_DEFINITIONS)}


class StateVector:
    """The `values` (n,) of a channel of bits, from GPS `start`, `spacing` seconds apart."""

    def __init__(
        self, definition: BitDefinition, start: float, spacing: float, values: np.ndarray
    ) -> None:
        self.definition = definition
        self._start, self._step = to_ticks(start), max(1, to_ticks(spacing))
        # All bits count as unset outside the vector, and at a NaN in a vector of floats.
        inverted_bits = np.int64(definition.inverted_bits)
        integers = np.where(np.isfinite(values), values, inverted_bits).astype(np.int64)
        self._values = np.pad(integers ^ inverted_bits, 1)
        self._changes = (self._start + self._step * np.flatnonzero(np.diff(self._values))).tolist()

    def find_changes(self, start: int, end: int) -> list[int]:
        """Return the ticks strictly between `start` and `end` at which the value changes."""
        return self._changes[bisect(self._changes, start) : bisect_left(self._changes, end)]

    def has_unset_bits(self, bits: int, tick: int) -> bool:
        """Return whether any bit of the bitmask `bits` is unset at `tick`."""
        index = min(max((tick - self._start) // self._step + 1, 0), len(self._values) - 1)
        return int(self._values[index]) & bits != bits


def apply_state_vectors(block: StrainBlock, vectors: Iterable[StateVector]) -> Iterator[Block]:
    """Split `block` into flagged blocks, and gaps where one of `vectors` vetoes it."""
    return _split_block(block, _find_segments(vectors, block.start, block.end), 0)


def apply_frame_state_vectors(
    block: StrainBlock, vectors: Sequence[StateSamples]
) -> Iterator[Block]:
    """Run `apply_state_vectors` with a cache, since consecutive frames rarely differ in state."""
    if any(values.nbytes > _MAX_CACHED_VECTOR_BYTES for *_, values in vectors):
        return apply_state_vectors(block, [StateVector(*samples) for samples in vectors])
    key = tuple(
        (definition, to_ticks(gps) - block.start, spacing, values.dtype, values.tobytes())
        for definition, gps, spacing, values in vectors
    )
    return _split_block(block, _find_frame_segments(key, block.end - block.start), block.start)


@lru_cache(maxsize=64)
def _find_frame_segments(
    key: tuple[tuple[BitDefinition, int, float, np.dtype, bytes], ...], tick_count: int
) -> list[_DqSegment]:
    """All ticks, in `key` and in the result, are relative to the start of the block."""
    vectors = [
        StateVector(definition, to_seconds(tick), spacing, np.frombuffer(data, dtype))
        for definition, tick, spacing, dtype, data in key
    ]
    return _find_segments(vectors, 0, tick_count)


def _find_segments(vectors: Iterable[StateVector], start: int, end: int) -> list[_DqSegment]:
    ordered = sorted(vectors, key=lambda vector: _PRIORITIES[vector.definition.suffix])
    changes = {tick for vector in ordered for tick in vector.find_changes(start, end)}
    intervals, segments = pairwise([start, *sorted(changes), end]), []
    for state, group in groupby(intervals, key=lambda edges: _get_dq_state(ordered, edges[0])):
        members = list(group)
        segments.append((members[0][0], members[-1][1], state))
    return segments


def _split_block(block: StrainBlock, segments: list[_DqSegment], origin: int) -> Iterator[Block]:
    for start, end, state in segments:
        for part in clip_block(block, origin + start, origin + end):
            if isinstance(state, str):
                yield Gap(part.detector, part.start, part.end, state)
            elif isinstance(part, StrainBlock):
                yield StrainBlock(part.detector, part.start, part.rate, part.strain, state)


def _get_dq_state(vectors: Sequence[StateVector], tick: int) -> _DqState:
    for vector in vectors:
        if vector.has_unset_bits(vector.definition.required_bits, tick):
            return vector.definition.veto_cause
    return frozenset(
        flag
        for vector in vectors
        for flag, bits in vector.definition.flag_bits.items()
        if vector.has_unset_bits(bits, tick)
    )
