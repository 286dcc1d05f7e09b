"""Interleaving of the detectors' live frames, with a deadline for a late detector."""

import logging
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator

from chirpwatch.stream.core.detectors import SNR_ONLY_DETECTORS
from chirpwatch.stream.core.gps_time import TICKS_PER_SECOND
from chirpwatch.stream.core.strain import Block, Gap
from chirpwatch.stream.sources.blocks import clip_block
from chirpwatch.stream.sources.gap_causes import BAD_TIME, LATE, NO_DATA, FaultCounter
from chirpwatch.stream.sources.live.reorder_buffer import MAX_JUMP_TICKS, Frame

logger = logging.getLogger(__name__)


class FrameSynchronizer:
    """Emits frames so that no searched detector is more than one frame ahead of another.

    A detector with an empty queue times out when another's frame is `deadline` seconds old and
    `is_drained(detector)` confirms that it has no unread frames. From then on it gets gaps without
    a wait, until its next frame arrives. An SNR-only detector is never waited for.

    The watermark is the emitted frame that ends last. `on_watermark` is called with each frame that
    advances it, while that frame is still queued. `epoch` counts the backward jumps of GPS time,
    and `last_frame` is the last frame emitted for a searched detector.
    """

    def __init__(
        self,
        detectors: Collection[str],
        deadline: float,
        is_drained: Callable[[str], bool],
        faults: FaultCounter,
        on_watermark: Callable[[Frame], None] = lambda _: None,
    ) -> None:
        self.epoch = 0
        self.last_frame: Frame | None = None
        self._deadline, self._faults = deadline, faults
        self._is_drained, self._on_watermark = is_drained, on_watermark
        snr_only = [detector for detector in detectors if detector in SNR_ONLY_DETECTORS]
        self._snr_only_queues = {name: deque[Frame]() for name in snr_only}
        self._snr_only_end_ticks = dict.fromkeys(snr_only, 0)
        self._queues = {name: deque[Frame]() for name in detectors if name not in snr_only}
        self._end_ticks = dict.fromkeys(self._queues, 0)
        self._timed_out_detectors: set[str] = set()
        self._watermark: Frame | None = None

    def add_frames(self, frames: Iterable[Frame]) -> None:
        """Queue frames, which are in order for each detector."""
        for frame in frames:
            self.get_queue(frame.detector).append(frame)
            self._timed_out_detectors.discard(frame.detector)

    def get_queue(self, detector: str) -> deque[Frame]:
        """Return the frames of `detector` that have not been emitted."""
        return (self._snr_only_queues if detector in SNR_ONLY_DETECTORS else self._queues)[detector]

    def pop_blocks(self, now: float) -> Iterator[Block]:
        """Yield every block that is ready at time `now`, on the clock of `Frame.received_time`."""
        while True:
            self._drop_unusable_frames()
            yield from self._pop_snr_only_blocks()
            slowest = min(self._end_ticks, key=self._end_ticks.__getitem__)
            watermark = self._watermark
            if watermark and self._end_ticks[slowest] < watermark.end:
                wait_seconds = now - watermark.received_time
                if not self._queues[slowest] and not self._check_timeout(slowest, wait_seconds):
                    return
                yield from self._advance_detector(slowest, watermark.end)
            elif frame := self._select_next_frame(now):
                self._set_watermark(frame)
                self._on_watermark(frame)
                yield from self._pop_snr_only_blocks()
                yield from self._emit_frame(frame.detector)
            else:
                return

    def _pop_snr_only_blocks(self) -> Iterator[Block]:
        """Yield the blocks of the SNR-only frames that start before the end of the watermark."""
        for detector, queue in self._snr_only_queues.items():
            while queue and (watermark := self._watermark):
                frame = queue[0]
                if frame.start >= self._snr_only_end_ticks[detector] and _is_near(frame, watermark):
                    if frame.start >= watermark.end:
                        break
                    self._snr_only_end_ticks[detector] = queue.popleft().end
                    yield from frame.blocks
                elif watermark.produced_time - frame.produced_time > self._deadline:
                    cause = LATE if frame.start < watermark.start else BAD_TIME
                    detail = f"{queue.popleft()} is far from {watermark.detector}'s time"
                    self._faults.record_fault(detector, cause, detail)
                else:
                    break  # The searched detectors may be about to jump to the same time.

    def _advance_detector(self, detector: str, end: int) -> Iterator[Block]:
        """Yield the next frame of `detector`, or a gap up to that frame or to tick `end`."""
        queue, start = self._queues[detector], self._end_ticks[detector]
        if queue and self._is_in_segment(queue[0]):
            end = min(end, queue[0].start)
        if end <= start:
            yield from self._emit_frame(detector)
        else:
            self._end_ticks[detector] = end
            yield Gap(detector, start, end, NO_DATA if queue else LATE)

    def _select_next_frame(self, now: float) -> Frame | None:
        """Return the next frame when all detectors are at the watermark, or None to wait."""
        heads = [queue[0] for queue in self._queues.values() if queue]
        if not heads:
            return None
        in_segment = [frame for frame in heads if self._is_in_segment(frame)]
        if not in_segment:
            # Between segments, only the order of production determines which comes next.
            first = min(heads, key=lambda frame: frame.produced_time)
            heads = [frame for frame in heads if _is_near(frame, first)]
        frame = min(in_segment or heads, key=lambda frame: frame.start)
        if in_segment and frame.start <= self._end_ticks[frame.detector]:
            return frame
        # Time would be skipped, and a detector with an empty queue may have data in it.
        idle_detectors = [detector for detector, queue in self._queues.items() if not queue]
        wait_seconds = now - frame.received_time
        if not in_segment and wait_seconds < self._deadline:
            self._timed_out_detectors.clear()  # A new segment restarts every deadline.
        is_ready = all(self._check_timeout(detector, wait_seconds) for detector in idle_detectors)
        return frame if is_ready else None

    def _check_timeout(self, detector: str, wait_seconds: float) -> bool:
        """Mark `detector` as timed out if its deadline has passed, and return whether it is."""
        timed_out, is_overdue = self._timed_out_detectors, wait_seconds >= self._deadline
        if detector not in timed_out and is_overdue and self._is_drained(detector):
            logger.warning("%s missed the deadline; continuing without it", detector)
            timed_out.add(detector)
        return detector in timed_out

    def _is_in_segment(self, frame: Frame) -> bool:
        """Return whether `frame` belongs to the segment of data that is being emitted."""
        lead_ticks = frame.start - self._end_ticks[frame.detector]
        if self._watermark is None or (frame.is_replay_start and lead_ticks < 0):
            return False
        return abs(lead_ticks) <= MAX_JUMP_TICKS

    def _set_watermark(self, frame: Frame) -> None:
        end_tick = self._end_ticks[frame.detector]
        if frame.start < end_tick and not self._is_in_segment(frame):
            logger.info("Time steps back to GPS %d", frame.start // TICKS_PER_SECOND)
            self.epoch += 1
            self._snr_only_end_ticks = dict.fromkeys(self._snr_only_end_ticks, 0)
            end_tick = frame.start
        self._end_ticks = dict.fromkeys(self._end_ticks, max(end_tick, frame.start))
        self._watermark = frame

    def _emit_frame(self, detector: str) -> Iterator[Block]:
        frame, start = self._queues[detector].popleft(), self._end_ticks[detector]
        self._end_ticks[detector], self.last_frame = frame.end, frame
        if self._watermark is None or frame.end > self._watermark.end:
            self._watermark = frame
        for block in frame.blocks:
            yield from clip_block(block, start, frame.end)

    def _drop_unusable_frames(self) -> None:
        for detector, queue in self._queues.items():
            while queue and (fault := self._find_fault(queue[0])):
                queue.popleft()
                self._faults.record_fault(detector, *fault)

    def _find_fault(self, frame: Frame) -> tuple[str, str] | None:
        """Return the cause and detail if `frame` must be dropped."""
        watermark, end_tick = self._watermark, self._end_ticks[frame.detector]
        if self._is_in_segment(frame):
            return (LATE, f"{frame} arrived after its deadline") if frame.end <= end_tick else None
        # Waiting for the other detector to jump too could block this one indefinitely.
        is_old = watermark and watermark.produced_time - frame.produced_time > self._deadline
        if watermark and is_old and end_tick < watermark.end:
            return BAD_TIME, f"{frame} is far from {watermark.detector}'s time"
        return None


def _is_near(frame: Frame, other: Frame) -> bool:
    return abs(frame.start - other.start) <= MAX_JUMP_TICKS
