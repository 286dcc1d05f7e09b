"""Live strain from Arrakis, the collaboration's Kafka and Arrow Flight service."""

import logging
import math
import re
import subprocess
import sys
import time
from contextlib import ExitStack
from dataclasses import replace
from importlib.util import find_spec
from multiprocessing.connection import Pipe, wait

from chirpwatch.stream.core.detectors import SEARCH_DETECTORS
from chirpwatch.stream.core.errors import InputError
from chirpwatch.stream.core.gps_time import TICKS_PER_SECOND, to_seconds, to_ticks
from chirpwatch.stream.sources.channels import Channels, check_detectors
from chirpwatch.stream.sources.live import arrakis_reader
from chirpwatch.stream.sources.live.arrakis_reader import (
    ReaderMessage,
    ReadError,
    ReadRequest,
    StrideData,
)
from chirpwatch.stream.sources.live.frame_source import (
    NO_FRAMES_SECONDS,
    FrameSource,
    ResumeOffsets,
    SourceConfig,
)
from chirpwatch.stream.sources.live.reorder_buffer import MAX_JUMP_TICKS, Frame

logger = logging.getLogger(__name__)

STALL_TIMEOUT_SECONDS = 60.0
"""A reader that sends nothing for this long is replaced, since its connection may be dead."""

_OUTAGE_SECONDS = 2.0
"""If no searched detector delivers data for this long, the service is assumed to be stalled."""

_POLL_TIMEOUT_SECONDS = 0.1
_READER_CODE = f"from {arrakis_reader.__name__} import run_reader; run_reader({{}})"


def check_arrakis_options(url: str, config: SourceConfig) -> None:
    """Raise InputError unless --arrakis `url` and --channel are valid, and the client installed."""
    if not re.fullmatch(r"grpc(\+tcp|\+tls)?://([\w.-]+|\[[\da-fA-F:]+\])(:\d{1,5})?", url):
        shown = "a user or password" if "@" in url else repr(url)
        raise InputError(f"--arrakis takes grpc://HOST:PORT, not {shown}")
    check_detectors("--channel", config.channels)
    if not all(map(find_spec, ("arrakis", "tzdata"))):
        raise InputError("--arrakis needs the Arrakis client: pip install 'chirpwatch[arrakis]'")


def get_arrakis_detectors(config: SourceConfig) -> list[str]:
    """Return the detectors that --channel names, or else all the searched detectors."""
    return sorted(config.channels or SEARCH_DETECTORS)


class _ReaderProcess:
    """A subprocess that serves `request`. `last_message_time` is on `time.monotonic()`."""

    def __init__(self, request: ReadRequest) -> None:
        self.request, self.last_message_time = request, time.monotonic()
        self.connection, child_connection = Pipe()
        with child_connection:
            descriptor = child_connection.fileno()
            self._process = subprocess.Popen(
                # -P keeps the working directory off sys.path.
                [sys.executable, "-P", "-c", _READER_CODE.format(descriptor)],
                pass_fds=[descriptor],
                stdin=subprocess.DEVNULL,
                start_new_session=True,  # Ctrl-C reaches only the parent.
            )
        self.connection.send(request)

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self.connection.close()


class ArrakisSource(FrameSource):
    """Reads the server at `url`. A frame is one stride of 0.5 s, and an offset is a GPS second."""

    def __init__(self, url: str, config: SourceConfig, resume_offsets: ResumeOffsets) -> None:
        check_arrakis_options(url, config)
        # The names omit `url`, since the offsets are valid on any server.
        names = {detector: f"{detector} on Arrakis" for detector in get_arrakis_detectors(config)}
        super().__init__(names, config, resume_offsets)
        self._url = url
        self._readers: dict[str, _ReaderProcess] = {}
        self._channels: dict[str, Channels] = {}
        self._errors: dict[str, ReadError] = {}
        self._backlog_detectors = set(self._search_detectors)
        self._last_data_time, self._last_outage_time = -math.inf, time.monotonic()
        # An offset of 0 means that the detector had delivered nothing.
        offsets = {name: row.offset for name, row in self._resumed.items() if row.offset}
        self._resumed_gps = min(offsets.values(), default=None)
        with ExitStack() as cleanup:
            cleanup.callback(self.close)
            for detector in self.detectors:
                start = offsets.get(detector, self._resumed_gps)
                self._positions[detector].offset = start or 0
                channel = config.channels.get(detector)
                request = ReadRequest(url, detector, channel, start, config.rewind)
                self._readers[detector] = _ReaderProcess(request)
            self._wait_for_connections()
            cleanup.pop_all()

    def close(self) -> None:
        """Stop the subprocesses."""
        for reader in self._readers.values():
            reader.close()

    def get_strain_channels(self) -> dict[str, str]:
        """Return the name of the strain channel of each detector that has connected."""
        return {detector: channels.strain for detector, channels in dict(self._channels).items()}

    def _wait_for_connections(self) -> None:
        """Raise InputError if the first attempt of every searched detector fails."""
        searched = self._search_detectors
        while pending := [name for name in searched if name not in self._channels | self._errors]:
            self._poll_frames(pending)
        if self._channels.keys().isdisjoint(searched):
            detector, error = searched[0], self._errors[searched[0]]
            problem = "no Arrakis server answers" if error.is_outage else f"cannot read {detector}"
            raise InputError(f"{problem} at {self._url}: {error.message}")

    def _poll_frames(self, detectors: list[str]) -> bool:
        connections = [self._readers[detector].connection for detector in detectors]
        ready, has_input = wait(connections, _POLL_TIMEOUT_SECONDS), False
        now = time.monotonic()
        # A detector that is paused has a backlog, so the service has been delivering.
        is_delivering = now - self._last_data_time < _OUTAGE_SECONDS
        is_delivering |= not set(detectors).issuperset(self._search_detectors)
        if not is_delivering or any(error.is_outage for error in self._errors.values()):
            self._last_outage_time = now
        for detector, reader in self._readers.items():
            if detector not in detectors:
                reader.last_message_time = now
            elif reader.connection in ready:
                reader.last_message_time = now
                try:
                    message = reader.connection.recv()
                except (EOFError, OSError):
                    time.sleep(arrakis_reader.RETRY_INTERVAL_SECONDS)
                    self._replace_reader(detector, "the reader process exited")
                else:
                    self._handle_message(detector, message)
                    has_input |= isinstance(message, StrideData)
            elif now - reader.last_message_time > STALL_TIMEOUT_SECONDS:
                self._replace_reader(detector, f"no data for {STALL_TIMEOUT_SECONDS:g} s")
        return has_input

    def _replace_reader(self, detector: str, reason: str) -> None:
        self._handle_message(detector, ReadError(reason, is_outage=False))
        self._readers[detector].close()
        self._readers[detector] = _ReaderProcess(self._readers[detector].request)

    def _handle_message(self, detector: str, message: ReaderMessage) -> None:
        match message:
            case StrideData():
                if self._errors.pop(detector, None):
                    logger.info("%s on Arrakis: reading again", detector)
                self._queue_stride(detector, message)
            case Channels():
                if error := self._errors.get(detector):
                    self._errors[detector] = replace(error, is_outage=False)
                if message != self._channels.get(detector):
                    states = ", ".join(message.state_vectors) or "no state vector"
                    logger.info("Reading %s with %s from %s", message.strain, states, self._url)
                self._channels[detector] = message
            case ReadError():
                if detector not in self._errors:
                    logger.warning("%s on Arrakis: %s", detector, message.message)
                self._errors[detector] = message
                self._backlog_detectors.discard(detector)
            case str():
                logger.warning("%s on Arrakis: %s", detector, message)

    def _queue_stride(self, detector: str, data: StrideData) -> None:
        now, start, end = time.monotonic(), data.blocks[0].start, data.blocks[-1].end
        frame = Frame(data.blocks, data.produced_time, now, offset=start // TICKS_PER_SECOND)
        self.synchronizer.add_frames(self._decoders[detector].reorder_buffer.push(frame))
        self._positions[detector].offset, reader = end // TICKS_PER_SECOND, self._readers[detector]
        reader.request = replace(reader.request, start=to_seconds(end))
        if detector in self._search_detectors:
            self._last_data_time = now
            backlog = self._backlog_detectors
            (backlog.add if data.is_backlog else backlog.discard)(detector)

    def _was_emitted(self, frame: Frame) -> bool:
        # An earlier frame means that the server's time has stepped back since the checkpoint.
        gps = self._resumed_gps
        return gps is not None and frame.start >= to_ticks(gps) - MAX_JUMP_TICKS

    def _has_backlog(self, detector: str) -> bool:
        reader = self._readers[detector]
        is_responsive = time.monotonic() - reader.last_message_time < NO_FRAMES_SECONDS
        return detector in self._backlog_detectors and (is_responsive or reader.connection.poll())

    def _is_drained(self, detector: str) -> bool:
        if self._is_idle:
            return True
        # After an outage, each detector gets a full deadline to reconnect.
        has_recovered = time.monotonic() - self._last_outage_time >= self._config.deadline
        return has_recovered and not self._readers[detector].connection.poll()
