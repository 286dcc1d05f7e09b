"""The subprocess that reads one detector from Arrakis, and the messages that it sends.

The client's streams block and cannot be cancelled, so a thread could be neither stopped at shutdown
nor replaced when its connection hangs. The parent passes the file descriptor of a connection, sends
a ReadRequest, and then receives ReaderMessages. The subprocess exits when that connection closes.
"""

import logging
import math
import os
import re
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING
from urllib.parse import urlparse

import numpy as np

from chirpwatch.stream.core.gps_time import to_seconds
from chirpwatch.stream.core.strain import Block, StrainBlock
from chirpwatch.stream.sources.blocks import get_strain_sample_rate, round_to_sample
from chirpwatch.stream.sources.channels import (
    Channels,
    describe_unapplied_state_vectors,
    find_unapplied_state_vectors,
    select_channels,
)
from chirpwatch.stream.sources.live.leap_seconds import import_gpstime_offline
from chirpwatch.stream.sources.live.reorder_buffer import MAX_JUMP_TICKS
from chirpwatch.stream.sources.state_bits import (
    DATA_PRESENT_BITS,
    DEFAULT_DEFINITIONS,
    build_definition,
)
from chirpwatch.stream.sources.state_vector import apply_frame_state_vectors

if TYPE_CHECKING:
    from arrakis import Client
    from arrakis.block import Series

RETRY_INTERVAL_SECONDS = 1.0

MIN_STRIDE_NS = 500_000_000
"""The engine's step. Shorter blocks would cost CPU time, and make no trigger earlier."""

MAX_REQUEST_SECONDS = 64
"""A backlog is requested in parts, because the client buffers a whole response in memory."""

_MAX_JUMP_SECONDS = to_seconds(MAX_JUMP_TICKS)
_LOOPBACK_HOSTS = ("127.0.0.1", "localhost", "::1")
_OUT_OF_RETENTION_TEXT = "Could not serve request"


@dataclass(frozen=True)
class ReadRequest:
    """Read `detector` from GPS `start`, or if that is None from `rewind` s before its newest data.

    `channel` is the value of --channel, if any.
    """

    url: str
    detector: str
    channel: str | None
    start: float | None
    rewind: float


@dataclass(frozen=True)
class StrideData:
    """The blocks of one stride. `is_backlog` is set if the server already had later data."""

    blocks: list[Block]
    produced_time: float
    is_backlog: bool


@dataclass(frozen=True)
class ReadError:
    """A failure, after which the reader reconnects. `is_outage` means that the server is down."""

    message: str
    is_outage: bool


type ReaderMessage = Channels | StrideData | ReadError | str
"""Channels is sent after each connection, and a string is a warning."""


class ArrakisReader:
    """Reads the detector of `request` indefinitely, and passes each message to `send`."""

    def __init__(
        self, client: "Client", request: ReadRequest, send: Callable[[ReaderMessage], None]
    ) -> None:
        self._client, self._request, self._send = client, request, send
        self._next_gps = request.start
        self._unapplied_names: list[str] = []

    def run(self) -> None:
        """Read, and after any failure reconnect and continue from the last stride."""
        while True:
            try:
                self._read_stream()
                message = "the server ended the stream"
            except Exception as error:  # Flight, Kafka and the client share no narrower base class.
                message = str(error).partition(" gRPC client debug")[0] or repr(error)
            self._send(ReadError(message, is_outage=not self._is_server_reachable()))
            time.sleep(RETRY_INTERVAL_SECONDS)

    def _is_server_reachable(self) -> bool:
        with suppress(Exception):
            self._client.server_info()
            return True
        return False

    def _read_stream(self) -> None:
        channels, stride = self._find_channels()
        self._send(channels)
        with closing(self._client.stream([channels.strain], on_gap="fill")) as live_blocks:
            newest_gps = next(live_blocks).end_ns / 10**9
        clock_offset = time.time() - newest_gps
        start = self._next_gps
        if start is None or start > newest_gps + _MAX_JUMP_SECONDS:
            start = max(0.0, newest_gps - self._request.rewind)
        for strain, states in self._iterate_range(channels, stride, start, newest_gps):
            blocks = convert_series(self._request.detector, strain, states)
            self._next_gps = end = to_seconds(blocks[-1].end)
            produced_time = min(time.time(), end + clock_offset)
            self._send(StrideData(blocks, produced_time, is_backlog=end + stride <= newest_gps))

    def _find_channels(self) -> tuple[Channels, float]:
        """Return the detector's channels, and the seconds of a stride that suits them all."""
        detector, requested = self._request.detector, self._request.channel
        keywords = ["STRAIN", "Hrec_hoft", *(bits.suffix for bits in DEFAULT_DEFINITIONS)]
        keywords += [re.escape(requested.rpartition(":")[2])] if requested else []
        pattern = f"{detector}:.*({'|'.join(keywords)}).*"
        metadata = {channel.name: channel for channel in self._client.find(pattern)}
        channels = select_channels(metadata, detector, requested)
        strain = metadata[channels.strain]
        get_strain_sample_rate(strain.name, 1 / strain.sample_rate, np.dtype(strain.data_type))
        unapplied = find_unapplied_state_vectors(metadata, {detector: channels})
        if unapplied and unapplied != self._unapplied_names:
            self._unapplied_names = unapplied
            self._send(describe_unapplied_state_vectors(unapplied))
        strides = (metadata[name].stride or 1 for name in (strain.name, *channels.state_vectors))
        return channels, math.lcm(MIN_STRIDE_NS, *strides) / 1e9

    def _iterate_range(
        self, channels: Channels, stride: float, start: float, newest_gps: float
    ) -> Iterator[tuple["Series", list["Series"]]]:
        """Yield the strides from GPS `start` on, except those that the server no longer has."""
        from pyarrow.flight import FlightError

        start, skipped_seconds = start - start % stride, 0.0
        while True:
            part_end = start + math.ceil(MAX_REQUEST_SECONDS / stride) * stride
            end = next_start = part_end if part_end < newest_gps else None
            try:
                for strain, states in self._iterate_strides(channels, stride, start, end):
                    if skipped_seconds:
                        self._send(f"skipped {skipped_seconds:g} s that the server no longer has")
                        skipped_seconds = 0
                    yield strain, states
                    # A server that shuts down ends a response early, without an error.
                    next_start = strain.time + stride
            except FlightError as error:
                is_too_old = _OUT_OF_RETENTION_TEXT in str(error)
                if not is_too_old or start > newest_gps + _MAX_JUMP_SECONDS:
                    raise
                # The error does not say where the retention begins, so search for that time.
                seconds = max(1, (newest_gps - start) / 16 // stride) * stride
                start, skipped_seconds = start + seconds, skipped_seconds + seconds
                continue
            if end is None or next_start is None:
                return
            start = next_start

    def _iterate_strides(
        self, channels: Channels, stride: float, start: float, end: float | None
    ) -> Iterator[tuple["Series", list["Series"]]]:
        """Yield the strain and state vectors of each stride in which all of them are present.

        Each channel has its own stream. In a joint stream, the client discards the data of a
        channel that is 1,000 blocks ahead of another, as a state vector can be in a backlog.
        """
        with ExitStack() as stack:

            def open_stream(name: str) -> Iterator["Series"]:
                blocks = self._client.stream([name], start, end, stride=stride, on_gap="skip")
                stack.enter_context(closing(blocks))
                # Only the last block of a response can be short, and it is requested again.
                return (block[name] for block in blocks if block.duration == stride)

            streams = [open_stream(name) for name in (channels.strain, *channels.state_vectors)]
            for strain, *states in _join_by_time(streams):
                yield strain, states


def _join_by_time(streams: Sequence[Iterator["Series"]]) -> Iterator[list["Series"]]:
    """Yield the series of each time that is in all `streams`, until one of them ends."""
    with suppress(StopIteration):
        while True:
            heads = [next(stream) for stream in streams]
            while len(times := {series.time_ns for series in heads}) > 1:
                heads = [
                    series if series.time_ns == max(times) else next(stream)
                    for series, stream in zip(heads, streams, strict=True)
                ]
            yield heads


def convert_series(detector: str, strain: "Series", states: Sequence["Series"]) -> list[Block]:
    """Return the flagged strain blocks and the gaps of one stride.

    Time at which the strain or any of `states` is masked becomes a `no data` gap.
    """
    rate = get_strain_sample_rate(strain.name, strain.dt, strain.dtype)
    block = StrainBlock(detector, round_to_sample(strain.time, rate), rate, strain.array)
    vectors = [(build_definition(item.name), item.time, item.dt, item.array) for item in states]
    for series in (strain, *states):
        if (mask := series.mask) is not None:
            vectors.append((DATA_PRESENT_BITS, series.time, series.dt, ~mask))
    return list(apply_frame_state_vectors(block, vectors))


def run_reader(file_descriptor: int) -> None:
    """Serve the ReadRequest that arrives on the connection `file_descriptor`."""
    # systemd signals every process, but the parent still needs data to finish an estimate.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    connection = Connection(file_descriptor)
    request: ReadRequest = connection.recv()

    def exit_with_parent() -> None:
        connection.poll(None)
        os._exit(0)

    threading.Thread(target=exit_with_parent, daemon=True).start()
    import_gpstime_offline()
    from arrakis import Client

    def forward_warning(record: logging.LogRecord) -> bool:
        connection.send(record.getMessage())
        return False

    logging.getLogger("arrakis").addFilter(forward_warning)  # Such as of a dropped block.
    # No SciToken has a loopback address as its audience, so none is looked for.
    token = False if urlparse(request.url).hostname in _LOOPBACK_HOSTS else None
    with suppress(ConnectionError):
        ArrakisReader(Client(request.url, token=token), request, connection.send).run()
