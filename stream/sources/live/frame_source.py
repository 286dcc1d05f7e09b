"""The base class of live sources: the poll loop, and the offsets to resume from."""

import logging
import math
import time
from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from itertools import groupby

from chirpwatch.stream.core.detectors import SEARCH_DETECTORS
from chirpwatch.stream.core.errors import InputError
from chirpwatch.stream.core.gps_time import TICKS_PER_SECOND, parse_gps_time, to_ticks
from chirpwatch.stream.core.strain import Block
from chirpwatch.stream.settings import DEFAULT_DEADLINE_SECONDS, DEFAULT_REWIND_SECONDS
from chirpwatch.stream.sources.channels import check_supported_detectors
from chirpwatch.stream.sources.gap_causes import MISSING_CHANNEL, FaultCounter
from chirpwatch.stream.sources.live.frame_decoder import FrameDecoder
from chirpwatch.stream.sources.live.reorder_buffer import Frame
from chirpwatch.stream.sources.live.synchronizer import FrameSynchronizer

logger = logging.getLogger(__name__)

MAX_LIVE_AGE_SECONDS, MAX_CLOCK_ERROR_SECONDS = 7 * 86400, 86400
"""Kafka keeps records for a week by default, so no backlog of live data is older."""

_MAX_REPLAYED_FRAMES = 64
"""The emitted frames whose times `is_replay` retains. A trigger lags its frame by a few."""

MAX_QUEUED_FRAMES = 16
MAX_MISSING_CHANNEL_FRAMES = 3
NO_FRAMES_SECONDS = 10.0
"""A source that delivers no frame for this long is reported."""


@dataclass(frozen=True)
class SourceConfig:
    """The options of the same names. Durations are in seconds.

    channels: the strain channel by detector.
    rewind: a first run starts at the frames that were produced this long ago.
    deadline: a detector that is further than this behind another gets gaps.
    idle_timeout: reading ends when no frame has arrived for this long.
    """

    channels: Mapping[str, str] = field(default_factory=dict)
    rewind: float = DEFAULT_REWIND_SECONDS
    deadline: float = DEFAULT_DEADLINE_SECONDS
    idle_timeout: float = math.inf

    def __post_init__(self) -> None:
        check_supported_detectors("--channel", self.channels)
        for name in ("rewind", "deadline", "idle_timeout"):
            if not (seconds := getattr(self, name)) >= 0:
                raise InputError(f"--{name.replace('_', '-')} must be 0 or more, not {seconds:g}")


@dataclass
class SourceOffset:
    """Where to resume one detector's input. Checkpoints store the fields in this order.

    offset: a Kafka offset, or a GPS second.
    last_read_time, last_emitted_time: the `produced_time` of the last frame that was read, and of
        the last that advanced the watermark. They distinguish a recreated topic from the old one.
    channel: the value of --channel.
    """

    offset: int
    last_read_time: float
    last_emitted_time: float
    channel: str | None


type ResumeOffsets = dict[str, SourceOffset]
"""By source name."""


class FrameSource(AbstractContextManager):
    """The blocks in the detectors' live frames. It can be read once.

    `source_names` gives each detector's key in the offsets. `_positions` has each detector's next
    offset to read: a subclass's constructor seeks to the start, and sets it.

    faults: counts of the frames and records that could not be used.
    has_ended: whether reading has ended. If `should_stop` ended it, `is_stopped` is also set.
    is_rereading: whether this epoch began with a frame that was emitted before the checkpoint.
    """

    def __init__(
        self, source_names: Mapping[str, str], config: SourceConfig, resume_offsets: ResumeOffsets
    ) -> None:
        self.detectors = tuple(sorted(source_names))
        self.faults = FaultCounter()
        self.has_ended = self.is_stopped = self.is_rereading = self._is_idle = False
        self._replayed_ticks: deque[range] = deque(maxlen=_MAX_REPLAYED_FRAMES)
        self._source_names, self._config = source_names, config
        self._search_detectors = [name for name in self.detectors if name in SEARCH_DETECTORS]
        self._decoders = {
            detector: FrameDecoder(detector, config.channels.get(detector), self.faults)
            for detector in self.detectors
        }
        self.synchronizer = FrameSynchronizer(
            self.detectors, config.deadline, self._is_drained, self.faults, self._record_watermark
        )
        stored = {detector: resume_offsets.get(name) for detector, name in source_names.items()}
        self._resumed = {detector: offset for detector, offset in stored.items() if offset}
        new = SourceOffset(0, max(0.0, time.time() - config.rewind), 0.0, None)
        self._positions = {
            detector: replace(offset or new, channel=config.channels.get(detector))
            for detector, offset in stored.items()
        }
        # The offsets of each recent second of this epoch, as far back as a restart must reread.
        self._replay_offsets = deque[dict[str, int]](maxlen=round(DEFAULT_REWIND_SECONDS) + 2)
        self._watermark_epoch, self._watermark_second = -1, 0

    @abstractmethod
    def _poll_frames(self, detectors: list[str]) -> bool:
        """Queue the new frames of `detectors`, or wait briefly. Return whether input arrived."""

    @abstractmethod
    def _is_drained(self, detector: str) -> bool:
        """Return whether the next frames of `detector` are missing, and not merely unread."""

    @abstractmethod
    def _has_backlog(self, detector: str) -> bool:
        """Return whether the source is known to have unread frames of `detector`."""

    def close(self) -> None:
        """Close the connections, if the source has any."""

    def __exit__(self, *_: object) -> None:
        self.close()

    def iterate_epochs(
        self, should_stop: Callable[[], bool] = lambda: False
    ) -> Iterator[Iterator[Block]]:
        """Yield an iterator of blocks for each epoch, within which GPS time only increases.

        `should_stop` is called between blocks, and several times a second while none arrives.
        """
        blocks = self._iterate_blocks(should_stop)
        for _, epoch_blocks in groupby(blocks, key=lambda _: self.synchronizer.epoch):
            yield epoch_blocks

    def get_resume_offsets(self) -> ResumeOffsets:
        """Return offsets from which enough of this epoch is reread to restore the filters."""
        offsets = next(iter(self._replay_offsets), None) or self._find_unemitted_offsets()
        return {
            name: replace(self._positions[detector], offset=offsets[detector])
            for detector, name in self._source_names.items()
        }

    def get_strain_channels(self) -> dict[str, str]:
        """Return the name of the strain channel of each detector that has had a valid frame."""
        names = {name: decoder.strain_channel for name, decoder in self._decoders.items()}
        return {detector: channel for detector, channel in names.items() if channel}

    def is_replay(self, gpstime: float) -> bool:
        """Return whether the data at `gpstime` is replayed or simulated, and not live.

        `chirpwatch replay` marks its records. The collaboration's replays are shifted to the
        present, and have the word in their topics and channels. Other replays are old.
        """
        names = [*self._source_names.values(), *self._config.channels.values()]
        names += self.get_strain_channels().values()
        age = parse_gps_time("now", datetime.now(UTC)) - gpstime
        return (
            any(to_ticks(gpstime) in ticks for ticks in self._replayed_ticks)
            or any("replay" in name.lower() for name in names)
            or not -MAX_CLOCK_ERROR_SECONDS < age < MAX_LIVE_AGE_SECONDS
        )

    def _was_emitted(self, frame: Frame) -> bool:
        """Return whether the run that wrote the checkpoint had already emitted `frame`."""
        resumed = self._resumed.get(frame.detector)
        return bool(resumed and frame.produced_time <= resumed.last_emitted_time)

    def _record_watermark(self, frame: Frame) -> None:
        epoch, second = self.synchronizer.epoch, frame.start // TICKS_PER_SECOND
        if epoch != self._watermark_epoch:
            self._replay_offsets.clear()
            self.is_rereading = self._was_emitted(frame)
        if (epoch, second) != (self._watermark_epoch, self._watermark_second):
            self._replay_offsets.append(self._find_unemitted_offsets())
        self._watermark_epoch, self._watermark_second = epoch, second
        self._positions[frame.detector].last_emitted_time = frame.produced_time
        if frame.is_replay:
            self._replayed_ticks.append(range(frame.start, frame.end))

    def _find_unemitted_offsets(self) -> dict[str, int]:
        """Return the offset of each detector's first frame that has not been emitted."""
        offsets = {}
        for detector, decoder in self._decoders.items():
            queued = [frame.offset for frame in self.synchronizer.get_queue(detector)]
            pending = decoder.get_pending_offsets()
            offsets[detector] = min([self._positions[detector].offset, *queued, *pending])
        return offsets

    def _iterate_blocks(self, should_stop: Callable[[], bool]) -> Iterator[Block]:
        with self:
            for block in self._read_until_idle():
                if block:
                    yield block
                if should_stop():
                    self.is_stopped = True
                    break
        self.has_ended = True

    def _read_until_idle(self) -> Iterator[Block | None]:
        """Yield blocks, and None before each poll."""
        synchronizer, last_input_time, has_warned = self.synchronizer, time.monotonic(), True
        while True:
            yield None
            # A backlog stays in the source while its detector waits for another.
            lengths = {name: len(synchronizer.get_queue(name)) for name in self.detectors}
            unpaused = [name for name, length in lengths.items() if length < MAX_QUEUED_FRAMES]
            has_input = self._poll_frames(unpaused)
            self._check_channels()
            yield from synchronizer.pop_blocks(time.monotonic())
            # Time spent in the engine, or with a paused backlog, is not idle time.
            if has_input or not set(unpaused).issuperset(self._search_detectors):
                last_input_time, has_warned = time.monotonic(), False
            idle_seconds = time.monotonic() - last_input_time
            has_timed_out = idle_seconds > self._config.idle_timeout
            if has_timed_out and not any(map(self._has_backlog, self._search_detectors)):
                break
            if idle_seconds > NO_FRAMES_SECONDS and not has_warned:
                logger.warning("No frames for %.0f s; waiting for the source", idle_seconds)
                has_warned = True
        self._is_idle = True
        for decoder in self._decoders.values():
            synchronizer.add_frames(decoder.flush(time.monotonic()))
        yield from synchronizer.pop_blocks(math.inf)

    def _was_channel_valid(self, detector: str) -> bool:
        """Return whether an earlier run emitted frames with the same --channel."""
        resumed = self._resumed.get(detector)
        is_same = resumed and resumed.channel == self._config.channels.get(detector)
        return bool(is_same and any(other.last_emitted_time for other in self._resumed.values()))

    def _check_channels(self) -> None:
        """Raise InputError if no detector's frames have ever contained its strain channel."""
        if all(
            not (self._decoders[detector].strain_channel or self._was_channel_valid(detector))
            and self.faults[detector, MISSING_CHANNEL] >= MAX_MISSING_CHANNEL_FRAMES
            for detector in self._search_detectors
        ):
            first = self._search_detectors[0]
            raise InputError(f"{self._source_names[first]}: {self._decoders[first].last_fault}")
