"""Decoding of one detector's Kafka records or frame files into frames in time order."""

from collections.abc import Iterable, Iterator

from chirpwatch.stream.core.gps_time import TICKS_PER_SECOND
from chirpwatch.stream.core.strain import Block, Gap
from chirpwatch.stream.sources import gap_causes
from chirpwatch.stream.sources.blocks import UnsupportedStrainError
from chirpwatch.stream.sources.channels import ChannelError
from chirpwatch.stream.sources.frame_checksum import CorruptFrameError
from chirpwatch.stream.sources.frame_codec import LongFrameError, decode_frame_with_channel
from chirpwatch.stream.sources.live.fragments import AssembledFrame, FrameFault, Reassembler
from chirpwatch.stream.sources.live.reorder_buffer import Frame, ReorderBuffer

_CAUSES = {
    CorruptFrameError: gap_causes.CORRUPT,
    LongFrameError: gap_causes.OVERSIZED,
    ChannelError: gap_causes.MISSING_CHANNEL,
    UnsupportedStrainError: gap_causes.UNSUPPORTED,
}


class FrameDecoder:
    """Reassembles, decodes and orders frames. A corrupt frame becomes a gap of one second.

    `channel` is the value of --channel, if any. `strain_channel` is the name in the last valid
    frame, and `last_fault` describes the last invalid one. Times and offsets are as in `Frame`.
    A frame that needs no decoding is pushed directly to `reorder_buffer`.
    """

    def __init__(self, detector: str, channel: str | None, faults: gap_causes.FaultCounter) -> None:
        self.strain_channel = self.last_fault = ""
        self._detector, self._channel, self._faults = detector, channel, faults
        self._reassembler, self.reorder_buffer = Reassembler(), ReorderBuffer(faults)
        self._produced_time, self._is_replay_start, self._is_replay = 0.0, False, False

    def push_record(
        self,
        record: bytes,
        produced_time: float,
        received_time: float,
        is_replay_start: bool = False,
        offset: int = 0,
        is_replay: bool = False,
    ) -> Iterator[Frame]:
        """Add a Kafka record, and yield the frames that are now ready."""
        if is_replay_start:
            yield from self.flush(received_time)
            self._reassembler, self._is_replay_start = Reassembler(), True
        self._produced_time, self._is_replay = produced_time, is_replay
        yield from self._decode_files(self._reassembler.push(record, offset), received_time)

    def push_file(
        self, file: AssembledFrame | FrameFault, produced_time: float, received_time: float
    ) -> Iterator[Frame]:
        """Add a frame file, and yield the frames that are now ready."""
        self._produced_time = produced_time
        yield from self._decode_files([file], received_time)

    def get_pending_offsets(self) -> list[int]:
        """Return the offsets of the frames that are incomplete or await confirmation."""
        return self._reassembler.get_pending_offsets() + self.reorder_buffer.get_pending_offsets()

    def flush(self, received_time: float) -> Iterator[Frame]:
        """Yield the pending frames, when no more records will arrive."""
        yield from self._decode_files(self._reassembler.flush(), received_time)
        yield from self.reorder_buffer.flush()

    def _decode_files(
        self, files: Iterable[AssembledFrame | FrameFault], received_time: float
    ) -> Iterator[Frame]:
        for file in files:
            result = self._decode_file(file) if isinstance(file, AssembledFrame) else file
            if blocks := self._report_fault(result) if isinstance(result, FrameFault) else result:
                times, is_corrupt = (self._produced_time, received_time), blocks is not result
                is_start, self._is_replay_start = self._is_replay_start, False
                frame = Frame(blocks, *times, is_start, is_corrupt, file.offset, self._is_replay)
                yield from self.reorder_buffer.push(frame)

    def _decode_file(self, file: AssembledFrame) -> list[Block] | FrameFault:
        try:
            blocks, name = decode_frame_with_channel(file.data, self._detector, self._channel)
        except tuple(_CAUSES) as error:
            return FrameFault(file.gps, _CAUSES[type(error)], str(error))
        self.strain_channel = name
        return blocks

    def _report_fault(self, fault: FrameFault) -> list[Block]:
        """Count `fault`, and return the gap that replaces the frame if its time is known."""
        self.last_fault = fault.detail if fault.gps is None else f"GPS {fault.gps}: {fault.detail}"
        self._faults.record_fault(self._detector, fault.cause, self.last_fault)
        if fault.gps is None:
            return []
        start = fault.gps * TICKS_PER_SECOND
        return [Gap(self._detector, start, start + TICKS_PER_SECOND, fault.cause)]
