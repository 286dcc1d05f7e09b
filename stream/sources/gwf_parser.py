"""Direct reads of the common GWF layout, for which gwframe's cost per call dominates.

That layout is version 8, little-endian, with a table of contents, and raw or gzip vectors of
FrProcData or FrAdcData. Any other content, valid or not, raises UnsupportedLayoutError, and the
caller passes it to gwframe. The parser skips the checksums of individual structures, so it accepts
only files that have a file checksum, which the caller must have verified.
"""

import struct
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

type ReadBytes = Callable[[int, int], memoryview]
"""(offset, size) to that many bytes, or fewer at the end of the file."""

type ReadSamples = Callable[[str, int], np.ndarray]
"""(channel, frame index) to the decompressed samples."""

type _Positions = dict[str, np.ndarray]
"""For each channel, the byte offsets (frame count,) of its structures."""

_FILE_HEADER_BYTES = 40
_STRUCTURE_HEADER = struct.Struct("<QBBI")  # length, chkType, class, instance
_END_OF_FILE = struct.Struct("<QBBIIQQ12x")  # Then nFrames, nBytes, seekTOC.
_UINT16, _UINT32, _FLOAT64 = struct.Struct("<H"), struct.Struct("<I"), struct.Struct("<d")
_POINTER = struct.Struct("<HI")  # class, instance
_PROC_FIELDS = struct.Struct("<4xd36xH")  # timeOffset, nAuxParam
_ADC_FIELDS = struct.Struct("<8xd12xH")  # timeOffset, dataValid
_VECTOR_FIELDS = struct.Struct("<HHQQ")  # compress, type, nData, nBytes
_VECTOR_AXIS = struct.Struct("<IQdd")  # nDim, nx, dx, startX

_DICTIONARY_CLASSES = (1, 2)  # FrSH and FrSE, which precede the first structure of each class.
_RAW, _GZIP = 256, 257
_DTYPES = {
    0: "i1", 1: "<i2", 2: "<f8", 3: "<f4", 4: "<i4", 5: "<i8",
    9: "<u2", 10: "<u4", 11: "<u8", 12: "u1",
}  # fmt: skip
_MAX_GZIP_BYTES = 16 << 20
"""gwframe reads longer vectors, since its cost per call is negligible at that size."""

_PARSE_ERRORS = (struct.error, zlib.error, ValueError, OverflowError, IndexError)


class UnsupportedLayoutError(Exception):
    """The file or vector needs gwframe."""


class Vector(NamedTuple):
    """One channel of one frame: samples (n,) from GPS `start`, `dt` seconds apart.

    `invalid` (m,) divides the samples into m equal intervals, and is true for those that
    `dataValid` marks. It is None if none is marked.
    """

    name: str
    start: float
    dt: float
    array: np.ndarray
    unit: str
    invalid: np.ndarray | None


class _Cursor:
    """Reads consecutive fields of a structure."""

    def __init__(self, data: memoryview) -> None:
        self._data, self._offset = data, _STRUCTURE_HEADER.size

    def skip(self, byte_count: int) -> None:
        self._offset += byte_count

    def unpack(self, fields: struct.Struct) -> tuple:
        values = fields.unpack_from(self._data, self._offset)
        self._offset += fields.size
        return values

    def read_bytes(self, byte_count: int) -> memoryview:
        first = self._offset
        self._offset += byte_count
        if self._offset > len(self._data):
            raise ValueError("a field extends past its structure")
        return self._data[first : self._offset]

    def read_count(self) -> int:
        (count,) = self.unpack(_UINT32)
        # Some writers mark an absent list with all ones.
        return 0 if count == 0xFFFFFFFF else count

    def read_string(self) -> str:
        return str(self.read_bytes(self.unpack(_UINT16)[0])[:-1], "utf-8")

    def read_strings(self, count: int) -> list[str]:
        return [self.read_string() for _ in range(count)]

    def read_array(self, dtype: str, count: int) -> np.ndarray:
        return np.frombuffer(self.read_bytes(np.dtype(dtype).itemsize * count), dtype)


def unwrap_gps_seconds(seconds: Any) -> Any:
    """Return the signed GPS times for a frame's unsigned `seconds`, a number or an array.

    LAL writes a negative time as its 32-bit complement, which is in the range's last two years.
    """
    return seconds - 2**32 * (seconds >= 2**32 - 2**26)


class FrameParser:
    """A GWF file of `size` bytes.

    `frame_times` has each frame's GPS start and duration in seconds. `channels` lists all channels.
    `read_samples` supplies the samples of FrProcData in another compression scheme, such as the
    zero suppression of a state vector.
    """

    def __init__(
        self, read_bytes: ReadBytes, size: int, read_samples: ReadSamples | None = None
    ) -> None:
        self._read_bytes, self._size, self._read_samples = read_bytes, size, read_samples
        header = read_bytes(0, _FILE_HEADER_BYTES)
        if len(header) < _FILE_HEADER_BYTES or (header[5], header[12], header[39]) != (8, 0x34, 1):
            raise UnsupportedLayoutError("not little-endian version 8 with a file checksum")
        try:
            contents = self._read_table_of_contents()
        except _PARSE_ERRORS as error:
            raise UnsupportedLayoutError(f"table of contents: {error}") from error
        self.frame_times, self._proc_positions, self._adc_positions, simulated_names = contents
        self.channels = [*self._proc_positions, *self._adc_positions, *simulated_names]

    def read_vector(self, channel: str, frame_index: int) -> Vector:
        """Return one channel of one frame. Its array is an aligned, writable copy."""
        try:
            return self._read_vector(channel, frame_index)
        except _PARSE_ERRORS as error:
            raise UnsupportedLayoutError(f"{channel}: {error}") from error

    def _read_structure(self, offset: int) -> tuple[_Cursor, tuple[int, int], int]:
        """Return a structure's fields, its (class, instance), and the offset after it."""
        header_bytes = _STRUCTURE_HEADER.size
        while True:
            if not _FILE_HEADER_BYTES <= offset < self._size:
                raise ValueError(f"offset {offset} is outside the file")
            header = self._read_bytes(offset, header_bytes)
            length, _, class_id, instance = _STRUCTURE_HEADER.unpack(header)
            if not header_bytes <= length <= self._size - offset:
                raise ValueError(f"the structure at offset {offset} has length {length}")
            if class_id not in _DICTIONARY_CLASSES:
                cursor = _Cursor(self._read_bytes(offset, length))
                return cursor, (class_id, instance), offset + length
            offset += length

    def _read_table_of_contents(
        self,
    ) -> tuple[list[tuple[float, float]], _Positions, _Positions, list[str]]:
        """Return frame times, FrProcData positions, FrAdcData positions and FrSimData names."""
        trailer = self._read_bytes(max(self._size - _END_OF_FILE.size, 0), _END_OF_FILE.size)
        length, *_, expected_frame_count, _, table_distance = _END_OF_FILE.unpack(trailer)
        table, _, _ = self._read_structure(self._size - table_distance)
        table.skip(2)
        frame_count = table.read_count()
        if length != _END_OF_FILE.size or frame_count != expected_frame_count:
            raise ValueError("it disagrees with the end-of-file structure")
        table.skip(4 * frame_count)
        seconds, nanoseconds = (table.read_array("<u4", frame_count) for _ in range(2))
        seconds = unwrap_gps_seconds(seconds.astype(np.int64))
        starts, durations = seconds + nanoseconds * 1e-9, table.read_array("<f8", frame_count)
        frame_times = list(zip(starts.tolist(), durations.tolist(), strict=True))
        table.skip(48 * frame_count)  # Run and frame numbers, and five lists of positions.
        table.skip(2 * (class_count := table.read_count()))
        table.read_strings(class_count)
        table.skip(8 * len(table.read_strings(table.read_count())))  # Detectors.
        table.read_strings(2 * (static_type_count := table.read_count()))
        table.skip(4 * static_type_count)
        table.skip(20 * table.read_count())

        def read_positions(names: list[str]) -> _Positions:
            positions = table.read_array("<u8", len(names) * frame_count)
            return dict(zip(names, positions.reshape(len(names), frame_count), strict=True))

        adc_names = table.read_strings(table.read_count())
        table.skip(8 * len(adc_names))
        adc_positions = read_positions(adc_names)
        proc_positions = read_positions(table.read_strings(table.read_count()))
        return frame_times, proc_positions, adc_positions, table.read_strings(table.read_count())

    def _read_vector(self, channel: str, frame_index: int) -> Vector:
        is_processed = channel in self._proc_positions
        positions = (self._proc_positions if is_processed else self._adc_positions).get(channel)
        if positions is None:
            raise ValueError("it is neither FrProcData nor FrAdcData")
        fields, _, next_offset = self._read_structure(int(positions[frame_index]))
        if fields.read_string() != channel:
            raise ValueError("the table of contents points to another channel")
        fields.skip(fields.unpack(_UINT16)[0])  # The comment.
        invalid_flag = 0
        if is_processed:
            time_offset, parameter_count = fields.unpack(_PROC_FIELDS)
            fields.skip(_FLOAT64.size * parameter_count)
            fields.read_strings(parameter_count)
        else:
            fields.skip(20)  # Channel group and number, bit count, bias and slope.
            fields.skip(fields.unpack(_UINT16)[0])  # The units.
            time_offset, invalid_flag = fields.unpack(_ADC_FIELDS)
        vector, vector_id, _ = self._read_structure(next_offset)
        if vector_id != fields.unpack(_POINTER):
            raise ValueError("its vector does not follow it")
        if not is_processed and any(fields.unpack(_POINTER)):
            raise ValueError("it has an auxiliary vector, which may mark invalid samples")
        name = vector.read_string()
        compression, type_code, sample_count, byte_count = vector.unpack(_VECTOR_FIELDS)
        data = vector.read_bytes(byte_count)
        dimension_count, _, spacing, start_x = vector.unpack(_VECTOR_AXIS)
        if dimension_count != 1 or type_code not in _DTYPES:
            raise ValueError(f"it has type {type_code} and {dimension_count} dimensions")
        vector.skip(vector.unpack(_UINT16)[0])  # unitX.
        unit = vector.read_string()
        if self._read_samples and is_processed and compression not in (_RAW, _GZIP):
            array = self._read_samples(channel, frame_index)
        else:
            array = _decode_samples(data, compression, np.dtype(_DTYPES[type_code]), sample_count)
        start = self.frame_times[frame_index][0] + (time_offset + start_x)
        return Vector(name, start, spacing, array, unit, np.ones(1, bool) if invalid_flag else None)


def _decode_samples(
    data: bytes | memoryview, compression: int, dtype: np.dtype, sample_count: int
) -> np.ndarray:
    byte_count = sample_count * dtype.itemsize
    if compression == _GZIP and byte_count <= _MAX_GZIP_BYTES:
        decompressor = zlib.decompressobj()
        data = decompressor.decompress(data, byte_count + 1)
        if not decompressor.eof:
            raise ValueError(f"its gzip stream does not end after {byte_count} bytes")
    elif compression != _RAW:
        raise ValueError(f"it has {byte_count} bytes in compression scheme {compression}")
    if len(data) != byte_count:
        raise ValueError(f"it has {len(data)} bytes, not {byte_count}")
    return np.frombuffer(data, dtype).copy()
