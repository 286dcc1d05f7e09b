"""GWF files. A frame is the smallest unit that can be read, so one at a time is in memory."""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import BinaryIO

from igwn_segments import segment, segmentlist

from chirpwatch.stream.core.strain import Block, Gap
from chirpwatch.stream.sources.archive.file_segment import FileMetadata, FileSegment, ReadCache
from chirpwatch.stream.sources.blocks import (
    clip_block,
    count_samples,
    get_sample_interval,
    get_strain_sample_rate,
    get_ticks_per_sample,
    round_to_sample,
)
from chirpwatch.stream.sources.channels import Channels, find_detector
from chirpwatch.stream.sources.frame_checksum import verify_checksum
from chirpwatch.stream.sources.frame_codec import FrameFile, wrap_frame_errors
from chirpwatch.stream.sources.gap_causes import NO_DATA
from chirpwatch.stream.sources.gwf_library import LibraryReader
from chirpwatch.stream.sources.gwf_parser import FrameParser, UnsupportedLayoutError

_READ_AHEAD_BYTES = 1 << 19

type _FileVersion = tuple[int, int]
"""The size in bytes, and the modification time in nanoseconds."""


class _ReadAheadFile:
    """Reads several short frames with one system call, and returns them without a copy."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._buffer, self._buffer_offset = file, memoryview(b""), 0

    def read_bytes(self, offset: int, size: int) -> memoryview:
        first = offset - self._buffer_offset
        if first >= 0 and first + size <= len(self._buffer):
            return self._buffer[first : first + size]
        self._file.seek(offset)
        data = memoryview(self._file.read(max(size, _READ_AHEAD_BYTES)))
        if size <= _READ_AHEAD_BYTES:  # A long vector is not retained.
            self._buffer, self._buffer_offset = data, offset
        return data[:size]


def _get_version(file: BinaryIO) -> _FileVersion:
    status = os.fstat(file.fileno())
    return status.st_size, status.st_mtime_ns


@dataclass(frozen=True, eq=False)
class _StrainChannel:
    """One detector's strain in one file, whose checksum was verified at `version`.

    `vector_segments` has the ticks of each frame's strain, or is None if that fills the frames.
    """

    version: _FileVersion
    channels: Channels
    vector_segments: list[tuple[int, int]] | None

    def read_blocks(self, part: FileSegment, _: object, read_cache: ReadCache) -> Iterator[Block]:
        detector, position = part.detector, part.start
        with wrap_frame_errors(), ExitStack() as resources:
            file = self._open_file(part.path, resources)
            for index in self._find_frames(file, part):
                read_frame = partial(file.read_blocks, index, detector, self.channels)
                for block in read_cache.get_or_compute((self, index), read_frame):
                    if position < block.start:
                        yield Gap(detector, position, block.start, NO_DATA)
                    yield from clip_block(block, position, block.end)
                    position = max(position, block.end)
        if position < part.end:
            yield Gap(detector, position, part.end, NO_DATA)

    def _open_file(self, path: Path, resources: ExitStack) -> FrameFile:
        parser, file = None, resources.enter_context(path.open("rb"))
        # The parser relies on the checksum, which does not cover a file that has since changed.
        if _get_version(file) == self.version:
            with suppress(UnsupportedLayoutError):
                parser = FrameParser(_ReadAheadFile(file).read_bytes, self.version[0])
        return FrameFile(parser, lambda: resources.enter_context(closing(LibraryReader(path))))

    def _find_frames(self, file: FrameFile, part: FileSegment) -> list[int]:
        """Return the indices, in time order, of the frames with strain in `part`."""
        start, end, rate = part.start, part.end, part.rate
        if segments := self.vector_segments:
            indices = [i for i, item in enumerate(segments) if item[0] < end and item[1] > start]
            return sorted(indices, key=segments.__getitem__)
        # A frame's edges are rounded to samples, so it must extend half a sample into the range.
        first_gps = (start // get_ticks_per_sample(rate) + 0.5) / rate
        last_gps = (count_samples(end, rate) - 0.5) / rate
        overlapping = [
            (gps, index)
            for index, (gps, duration) in enumerate(file.frame_times)
            if gps <= last_gps and gps + duration >= first_gps
        ]
        return [index for _, index in sorted(overlapping)]


@contextmanager
def open_file(path: Path, _requested_channels: Mapping[str, str]) -> Iterator[FileMetadata]:
    """Verify the checksum of a GWF file, and yield its metadata."""
    with path.open("rb") as file:
        version = _get_version(file)
        verify_checksum(file)
    with wrap_frame_errors(), closing(LibraryReader(path)) as reader:
        list_segments = partial(_list_segments, path, version, reader)
        yield FileMetadata(reader.channels, find_detector(path.name), list_segments)


def _list_segments(
    path: Path, version: _FileVersion, reader: LibraryReader, detector: str, channels: Channels
) -> Iterator[FileSegment]:
    @cache
    def read_segment(frame_index: int) -> tuple[int, tuple[int, int]]:
        """Return the sample rate, and the strain's start and end in ticks."""
        header = reader.read_header(channels.strain, frame_index)
        rate = get_strain_sample_rate(channels.strain, header.dt, header.dtype)
        return rate, get_sample_interval(header.start, rate, header.sample_count)

    with wrap_frame_errors():
        rate, _ = read_segment(0)
        segments = [
            (round_to_sample(gps, rate), round_to_sample(gps + duration, rate))
            for gps, duration in reader.frame_times
        ]
        vector_segments, indices = None, range(len(segments))
        # Reading every header would take longer than reading the strain, so two are sampled.
        if any(read_segment(index)[1] != segments[index] for index in (0, indices[-1])):
            segments = vector_segments = [read_segment(index)[1] for index in indices]
    channel = _StrainChannel(version, channels, vector_segments)
    for start, end in segmentlist(map(segment, segments)).coalesce():
        yield FileSegment(path, detector, start, end, rate, channel.read_blocks)
