"""NumPy files with columns of GPS time and strain, as PyCBC writes them."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np

from chirpwatch.stream.core.errors import InputError
from chirpwatch.stream.core.strain import Block, StrainBlock
from chirpwatch.stream.sources.archive.block_joiner import BlockJoiner
from chirpwatch.stream.sources.archive.file_segment import FileMetadata, FileSegment, ReadCache
from chirpwatch.stream.sources.archive.text_reader import (
    EXPECTED_COLUMNS,
    check_times,
    infer_sample_rate,
)
from chirpwatch.stream.sources.blocks import get_sample_interval, split_sample_range
from chirpwatch.stream.sources.channels import Channels, NoStrainError, find_detector

_SAMPLE_RATE_ROW_COUNT = 20


@contextmanager
def open_file(path: Path, requested_channels: Mapping[str, str]) -> Iterator[FileMetadata]:
    """Yield the metadata of a .npy file with an array of shape (sample count, 2)."""
    try:
        table = np.lib.format.open_memmap(path, "r")
    except ValueError as error:
        if "Python objects" not in str(error):
            raise
        raise NoStrainError(f"it contains Python objects, not {EXPECTED_COLUMNS}") from error
    has_columns = table.shape[1:] == (2,) and table.dtype.kind == "f"
    if not (rate := has_columns and infer_sample_rate(table[:_SAMPLE_RATE_ROW_COUNT, 0])):
        raise NoStrainError(
            f"its {table.dtype} array of shape {table.shape} is not {EXPECTED_COLUMNS}"
        )
    gps = float(table[0, 0])

    def list_segments(detector: str, _channels: Channels) -> Iterator[FileSegment]:
        start, end = get_sample_interval(gps, rate, len(table))
        yield FileSegment(path, detector, start, end, rate, partial(_read_blocks, gps))

    detector = find_detector(path.name)
    # The strain has no name, so it matches any channel that was requested for its detector.
    yield FileMetadata([requested_channels.get(detector or "", "strain")], detector, list_segments)


def _read_blocks(
    gps: float, part: FileSegment, joiner: BlockJoiner, _: ReadCache
) -> Iterator[Block]:
    table, rate = np.lib.format.open_memmap(part.path, "r"), part.rate
    for tick, first, last in split_sample_range(gps, rate, part.start, part.end, joiner.read_ticks):
        if last > len(table):
            raise InputError(f"it was truncated to {len(table)} rows after it was indexed")
        check_times(table[first:last, 0], gps, rate, first)
        strain = np.array(table[first:last, 1], table.dtype.newbyteorder("="))
        yield StrainBlock(part.detector, tick, rate, strain)
