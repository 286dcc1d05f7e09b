"""Text files: GWOSC's, with a header and one sample a line, and columns of time and strain."""

import gzip
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import TextIO

import numpy as np

from chirpwatch.stream.core.errors import InputError
from chirpwatch.stream.core.gps_time import TICKS_PER_SECOND
from chirpwatch.stream.core.strain import SAMPLE_RATES, Block, StrainBlock
from chirpwatch.stream.sources.archive.file_discovery import strip_copy_number
from chirpwatch.stream.sources.archive.file_segment import FileMetadata, FileSegment
from chirpwatch.stream.sources.blocks import (
    count_samples,
    get_sample_interval,
    get_strain_sample_rate,
    round_to_sample,
    split_sample_range,
)
from chirpwatch.stream.sources.channels import Channels, NoStrainError, find_detector

EXPECTED_COLUMNS = (
    f"two columns of GPS time and strain at one of {', '.join(map(str, SAMPLE_RATES))} Hz"
)

_READ_TICKS = 16 * TICKS_PER_SECOND
_MAX_HEADER_LINE_COUNT = 100
_DELIMITERS = (None, ",", ";")
"""None is any whitespace."""

_SAMPLE_VALUE_PATTERN = re.compile(
    r"(^|[\s,;\"])-?\d[.,]\d+[eE]-\d\d|^\"?\d{9,10}([.,]\d+)?\"?([\s,;]|$)"
)
"""A strain value or a leading GPS time, which distinguishes a malformed sample from a header."""
_SAMPLE_RATE_PATTERN = re.compile(r"([1-9]\d*)\s+samples\s+per\s+second", re.IGNORECASE)
_TIMES_PATTERN = re.compile(r"starting\s+GPS\s+(\d+\.?\d*)\s+duration\s+(\d+\.?\d*)", re.IGNORECASE)
_SPREADSHEET_ERROR_PATTERN = re.compile(r"#(N/A|(VALUE|REF|NUM|NULL|DIV/0)!|NAME\?)")


@dataclass(frozen=True)
class _Layout:
    """The columns of a table. The default is GWOSC's single column of strain."""

    delimiter: str | None = None
    column_count: int = 1
    time_column: int | None = None
    strain_column: int = 0

    def parse_rows(self, rows: list[str]) -> np.ndarray:
        """Return an array (row count, `column_count`). Unused columns may contain any text."""
        if self.delimiter == ";":  # Spreadsheets use it where the comma is the decimal separator.
            rows = [row.replace(",", ".") for row in rows]
        unused = set(range(self.column_count)) - {self.time_column, self.strain_column}
        converters: dict = {} if self.time_column is None else dict.fromkeys(unused, lambda _: 0.0)
        table = np.loadtxt(
            rows, delimiter=self.delimiter, converters=converters, quotechar='"', ndmin=2
        )
        if table.shape[1] != self.column_count:
            raise ValueError(f"it has {table.shape[1]} columns, not {self.column_count}")
        return table


@dataclass(frozen=True)
class _Table:
    """`row_count` samples from GPS `start` at `rate` Hz, after `header_row_count` other rows."""

    path: Path
    start: float
    rate: int
    row_count: int
    layout: _Layout
    header_row_count: int = 0

    def list_segments(self, detector: str, _channels: Channels) -> Iterator[FileSegment]:
        rate = get_strain_sample_rate("its strain", 1 / self.rate, np.dtype(float))
        start, end = get_sample_interval(self.start, rate, self.row_count)
        yield FileSegment(self.path, detector, start, end, rate, self._read_blocks)

    def _read_blocks(self, part: FileSegment, *_: object) -> Iterator[Block]:
        rate = self.rate
        first_sample = count_samples(part.start - round_to_sample(self.start, rate), rate)
        ranges = split_sample_range(self.start, rate, part.start, part.end, _READ_TICKS)
        with _open_text(self.path) as file:
            rows = islice(_iterate_rows(file), self.header_row_count + first_sample, None)
            for tick, first, last in ranges:
                yield StrainBlock(part.detector, tick, rate, self._parse_strain(rows, first, last))

    def _parse_strain(self, rows: Iterator[str], first: int, last: int) -> np.ndarray:
        # One extra row at the end detects a file that is longer than its header states.
        lines = list(islice(rows, last - first + (last == self.row_count)))
        if len(lines) != last - first:
            comparison = "fewer" if len(lines) < last - first else "more"
            raise InputError(f"its header states {self.row_count} samples, but it has {comparison}")
        try:
            table = self.layout.parse_rows(lines)
        except ValueError as error:
            raise InputError(f"counting from sample {first}: {error}") from error
        if (time_column := self.layout.time_column) is not None:
            check_times(table[:, time_column], self.start, self.rate, first)
        return table[:, self.layout.strain_column]


@contextmanager
def open_file(path: Path, requested_channels: Mapping[str, str]) -> Iterator[FileMetadata]:
    """Yield the metadata of a text file, which may be gzip-compressed."""
    with _open_text(path) as file:
        lines = list(islice(file, _MAX_HEADER_LINE_COUNT))
    header, leading_rows = "".join(lines), list(_iterate_rows(lines))
    rate_match, times = _SAMPLE_RATE_PATTERN.search(header), _TIMES_PATTERN.search(header)
    if rate_match and times:
        rate = int(rate_match[1])
        table = _Table(path, float(times[1]), rate, round(float(times[2]) * rate), _Layout())
    else:
        table = _parse_timed_table(path, leading_rows)
    detector = find_detector(header) or find_detector(path.name)
    unused_names = []
    if table.layout.column_count > 2:
        unused_names = leading_rows[table.header_row_count - 1].split(table.layout.delimiter)
    # The strain has no name, so it matches any channel that was requested for its detector.
    name = requested_channels.get(detector or "", "strain")
    yield FileMetadata([name], detector, table.list_segments, unused_names)


def infer_sample_rate(times: np.ndarray) -> int | None:
    """Return the sample rate in Hz of the first GPS `times` (n,), or None if it is unsupported."""
    # A spreadsheet stores 15 digits, which is too few for one interval to determine the rate.
    for index in range(len(times) - 1, 0, -1):
        for rate in SAMPLE_RATES:
            if abs((times[index] - times[0]) * rate - index) < min(0.02 * index, 0.25):
                return rate
    return None


def check_times(times: np.ndarray, start: float, rate: int, first_index: int) -> None:
    """Check that GPS `times` (n,) are the samples from `first_index`. Sample 0 is at `start`."""
    indices = np.rint((times - start) * rate)
    if (is_uneven := indices != np.arange(first_index, first_index + len(times))).any():
        raise InputError(f"its times are not evenly spaced at {times[is_uneven][0]:.5f}")


def _parse_timed_table(path: Path, rows: list[str]) -> _Table:
    """Return the layout of a table with a time column, given its first `rows`."""
    detail = "it has no row of numbers"
    if result := _find_first_numeric_row(rows):
        index, layout = result
        times = []
        timed_rows = [] if layout.time_column is None else rows[index:]
        # A malformed row is reported when it is read.
        with suppress(ValueError):
            for row in timed_rows:
                times.append(layout.parse_rows([row])[0, layout.time_column])
        if rate := infer_sample_rate(np.array(times)):
            if index and _SAMPLE_VALUE_PATTERN.search(previous_row := rows[index - 1]):
                raise InputError(f"its row {previous_row!r} is not {layout.column_count} numbers")
            with _open_text(path) as file:
                row_count = sum(1 for _ in _iterate_rows(file)) - index
            return _Table(path, float(times[0]), rate, row_count, layout, index)
        detail = f"its numbers begin {' / '.join(rows[index : index + 2])[:200]!r}"
    raise NoStrainError(
        "it is not UTF-8 text with GWOSC's header lines ('# This file has N samples per second'"
        f" and '# starting GPS N duration N'), nor {EXPECTED_COLUMNS}: {detail}"
    )


def _find_first_numeric_row(rows: list[str]) -> tuple[int, _Layout] | None:
    """Return the row's index and layout. A single number may be a title, so it ranks last."""
    single_column = None
    for index, row in enumerate(rows):
        for delimiter in _DELIMITERS:
            with suppress(ValueError):
                cells = np.loadtxt([row], str, delimiter=delimiter, quotechar='"', ndmin=1)
                layout = _infer_layout(rows[index - 1] if index else "", delimiter, len(cells))
                layout.parse_rows([row])
                if len(cells) > 1:
                    return index, layout
                single_column = single_column or (index, layout)
    return single_column


def _infer_layout(header: str, delimiter: str | None, column_count: int) -> _Layout:
    names = header.lower().split(delimiter)
    # The header may lack the first column, since pandas does not name its index.
    if (offset := column_count - len(names)) in (0, 1):
        columns = list(enumerate(names, offset))
        times = [index for index, name in columns if "time" in name or "gps" in name]
        strains = [index for index, name in columns if "strain" in name]
        if len(times) == len(strains) == 1 and times != strains:
            return _Layout(delimiter, column_count, times[0], strains[0])
    return _Layout(delimiter, 2, 0, 1) if column_count == 2 else _Layout(delimiter, column_count)


def _iterate_rows(lines: Iterable[str]) -> Iterator[str]:
    """Skip comments, and the delimiters that a spreadsheet writes for empty rows and columns."""
    for line in lines:
        if (row := line.strip(" \t\n\f\v\xa0,;")) and row[0] != "#":
            yield row
        elif _SPREADSHEET_ERROR_PATTERN.match(row):
            yield row[1:]  # NumPy would skip it as a comment, where it must fail to parse.


def _open_text(path: Path) -> TextIO:
    # An undecodable byte is ignored in a comment, and causes a parse error in a number.
    opener = gzip.open if strip_copy_number(path).suffix.lower() == ".gz" else open
    return opener(path, "rt", encoding="utf-8-sig", errors="replace")
