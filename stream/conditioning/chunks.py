"""Chunks: the validated strain of all detectors, up to a step that all of them have reached."""

from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from types import ModuleType

from chirpwatch.stream.conditioning.validation import StrainSegment, StrainValidator
from chirpwatch.stream.core.geometry import TICKS_PER_STEP
from chirpwatch.stream.core.segment_tracker import StateSegment
from chirpwatch.stream.core.strain import Gap, StrainBlock

END_OF_TIME = 2**40
"""The last step of a chunk after which no data follows."""

_MAX_LIVE_STEPS = 4
"""Summed over the detectors: a frame of one second from each of two."""


@dataclass(frozen=True)
class Chunk:
    """All strain after the previous chunk's, up to `last_step`, and the `gaps` found meanwhile.

    Each detector's `segments` are in time order.
    """

    segments: list[StrainSegment]
    last_step: int
    gaps: list[StateSegment] = field(default_factory=list)

    def split(self, previous_step: int, max_step_count: int) -> Iterator["Chunk"]:
        """Yield parts whose data spans at most `max_step_count` steps. They carry no gaps.

        Time without data before a part, from `previous_step` on, is a part of its own.
        """
        segments = self.segments
        while segments:
            first_step = min(segment.first_step for segment in segments)
            if first_step > previous_step + 1:
                yield Chunk([], first_step - 1)
            previous_step = min(first_step + max_step_count - 1, self.last_step)
            head, segments = _split_segments(segments, previous_step)
            yield Chunk(head, previous_step)
        if previous_step < self.last_step:
            yield Chunk([], self.last_step)

    def split_for_latency(self, previous_step: int) -> Iterable["Chunk"]:
        """Return a live frame step by step, so that no trigger waits, and a backlog whole."""
        step_count = sum(part.last_step - part.first_step + 1 for part in self.segments)
        return self.split(previous_step, 1) if step_count <= _MAX_LIVE_STEPS else [self]

    def upload(self, xp: ModuleType) -> "Chunk":
        """Return the chunk with its samples on the device of `xp`."""
        segments = [replace(part, samples=xp.asarray(part.samples)) for part in self.segments]
        return replace(self, segments=segments)


def _split_segments(
    segments: list[StrainSegment], step: int
) -> tuple[list[StrainSegment], list[StrainSegment]]:
    """Return the parts of `segments` up to `step`, and those after it."""
    head = [part.clip(part.first_step, step) for part in segments if part.first_step <= step]
    tail = [part.clip(step + 1, part.last_step) for part in segments if part.last_step > step]
    return head, tail


class ChunkAssembler:
    """Validates blocks of any length, and queues each detector's until all reach a step."""

    def __init__(self, detectors: Sequence[str]) -> None:
        self._segments: list[StrainSegment] = []
        self._gaps: list[StateSegment] = []
        self._validators = {name: StrainValidator(name, self._gaps.append) for name in detectors}

    @property
    def watermark_step(self) -> int:
        """The last step that every detector has covered, with data or with a gap."""
        end_ticks = (validator.end_tick or 0 for validator in self._validators.values())
        return min(end_ticks) // TICKS_PER_STEP

    def add(self, block: StrainBlock | Gap) -> None:
        """Validate and queue `block`. It is ignored if its detector is not in `detectors`."""
        if validator := self._validators.get(block.detector):
            self._segments += validator.add(block)

    def pop_chunk(self, last_step: int | None = None) -> Chunk:
        """Remove and return the strain up to `last_step`, by default the watermark."""
        last_step = self.watermark_step if last_step is None else last_step
        head, self._segments = _split_segments(self._segments, last_step)
        gaps = self._gaps.copy()
        self._gaps.clear()
        return Chunk(head, last_step, gaps)

    def iterate_chunks(
        self, blocks: Iterable[StrainBlock | Gap], min_step_count: int, last_step: int = END_OF_TIME
    ) -> Iterator[Chunk]:
        """Yield chunks of at least `min_step_count` steps, and a last one up to `last_step`."""
        for block in blocks:
            self.add(block)
            if self._segments:
                step_count = self.watermark_step - self._segments[0].first_step + 1
                if step_count >= min_step_count:
                    yield self.pop_chunk()
        yield self.pop_chunk(last_step)


def prefetch[Item](items: Iterator[Item]) -> Generator[Item]:
    """Yield `items`, none of which is None, and meanwhile compute each next one in a thread."""
    with ThreadPoolExecutor(1, "prefetch") as executor:
        future = executor.submit(next, items, None)
        while (item := future.result()) is not None:
            future = executor.submit(next, items, None)
            yield item
