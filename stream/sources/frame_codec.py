"""Decoding of GWF frames into blocks, and encoding of blocks as the sites' frames."""

import io
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import cache, lru_cache
from pathlib import Path
from tempfile import NamedTemporaryFile

import gwframe
import numpy as np
from gwframe.types import Compression

from chirpwatch.stream.core.errors import InputError
from chirpwatch.stream.core.gps_time import TICKS_PER_SECOND
from chirpwatch.stream.core.strain import Block, Gap, StrainBlock
from chirpwatch.stream.sources import state_bits
from chirpwatch.stream.sources.blocks import (
    check_start_time,
    clip_block,
    count_samples,
    get_strain_sample_rate,
    get_ticks_per_sample,
    round_to_sample,
)
from chirpwatch.stream.sources.channels import (
    Channels,
    describe_unapplied_state_vectors,
    find_unapplied_state_vectors,
    select_channels,
)
from chirpwatch.stream.sources.frame_checksum import CorruptFrameError, verify_checksum
from chirpwatch.stream.sources.gap_causes import INVALID, NO_DATA
from chirpwatch.stream.sources.gwf_library import LibraryReader
from chirpwatch.stream.sources.gwf_parser import FrameParser, UnsupportedLayoutError, Vector
from chirpwatch.stream.sources.state_vector import apply_frame_state_vectors

logger = logging.getLogger(__name__)

MAX_FRAME_SECONDS = 512
"""This limits decompressed strain at 16384 Hz to 64 MiB."""

_STATE_VECTOR_SAMPLE_RATE = 16
_LIGO_CHANNELS = "GDS-CALIB_STRAIN", "GDS-CALIB_STATE_VECTOR", state_bits.LIGO_STATE_BITS
_VIRGO_CHANNELS = "Hrec_hoft_16384Hz", "DQ_ANALYSIS_STATE_VECTOR", state_bits.VIRGO_STATE_BITS
_FLAG_CHANNELS = {
    "DMT-DQ_VECTOR": state_bits.OVERFLOW_BITS,
    "GWOSC-DQMASK": state_bits.GWOSC_QUALITY_BITS,
}


class LongFrameError(InputError):
    """A live frame is longer than MAX_FRAME_SECONDS."""


class FrameFile:
    """An open GWF file, read by `parser` if there is one and it supports the layout.

    `open_library` is called at most once, when gwframe is first needed. `frame_times` and
    `channels` are those of FrameParser.
    """

    def __init__(
        self, parser: FrameParser | None, open_library: Callable[[], LibraryReader]
    ) -> None:
        self._parser, self._get_library = parser, cache(open_library)
        reader = parser or self._get_library()
        self.frame_times, self.channels = reader.frame_times, reader.channels

    def read_blocks(self, frame_index: int, detector: str, channels: Channels) -> list[Block]:
        """Return a detector's flagged strain blocks and gaps in one frame, in time order."""
        state_vectors = []
        for name in channels.state_vectors:
            vector = self._read_vector(name, frame_index)
            values = vector.array
            if vector.invalid is not None:
                values = values.astype(float)
                for first, last in _find_invalid_ranges(vector.invalid, len(values)):
                    values[first:last] = np.nan
            definition = state_bits.build_definition(name, state_bits.parse_bit_names(vector.unit))
            state_vectors.append((definition, vector.start, vector.dt, values))
        vector = self._read_vector(channels.strain, frame_index)
        rate = get_strain_sample_rate(vector.name, vector.dt, vector.array.dtype)
        strain = StrainBlock(detector, round_to_sample(vector.start, rate), rate, vector.array)
        blocks = list(apply_frame_state_vectors(strain, state_vectors))
        if vector.invalid is not None:
            for edges in _find_invalid_ranges(vector.invalid, len(vector.array)):
                start, end = (strain.start + index * get_ticks_per_sample(rate) for index in edges)
                blocks = [part for block in blocks for part in _insert_gap(block, start, end)]
        return blocks

    def _read_vector(self, channel: str, frame_index: int) -> Vector:
        if self._parser:
            try:  # `suppress` would add measurable time to each 1 s frame.
                return self._parser.read_vector(channel, frame_index)
            except UnsupportedLayoutError:
                pass
        return self._get_library().read_vector(channel, frame_index)


def decode_frame(data: bytes, detector: str, channel: str | None = None) -> list[Block]:
    """Return a detector's blocks, at least one, from the bytes of a GWF file.

    `channel` names the strain channel. Raise CorruptFrameError, LongFrameError, ChannelError or
    UnsupportedStrainError.
    """
    return decode_frame_with_channel(data, detector, channel)[0]


def decode_frame_with_channel(
    data: bytes, detector: str, channel: str | None
) -> tuple[list[Block], str]:
    """Return the result of `decode_frame`, and the name of the strain channel that it selected."""
    verify_checksum(io.BytesIO(data))
    blocks: list[Block] = []
    with wrap_frame_errors(), ExitStack() as resources:
        file = _open_bytes(data, resources)
        if (seconds := sum(duration for _, duration in file.frame_times)) > MAX_FRAME_SECONDS:
            raise LongFrameError(f"it spans {seconds:g} s; the limit is {MAX_FRAME_SECONDS} s")
        for index in range(len(file.frame_times)):
            channels = _select_live_channels(tuple(file.channels), detector, channel)
            blocks += file.read_blocks(index, detector, channels)
    if not blocks:
        raise CorruptFrameError("it contains no samples")
    check_start_time(detector, blocks[0].start)
    return blocks, channels.strain


def _open_bytes(data: bytes, resources: ExitStack) -> FrameFile:
    def read_samples(channel: str, frame_index: int) -> np.ndarray:
        return gwframe.read_bytes(data, channel, frame_index).array

    def open_library() -> LibraryReader:
        # gwframe provides a vector's startX only from a file.
        file = resources.enter_context(NamedTemporaryFile(suffix=".gwf"))  # noqa: SIM115
        file.write(data)
        file.flush()
        return resources.enter_context(closing(LibraryReader(Path(file.name))))

    parser, view = None, memoryview(data)
    with suppress(UnsupportedLayoutError):
        parser = FrameParser(lambda start, size: view[start:][:size], len(data), read_samples)
    return FrameFile(parser, open_library)


@lru_cache(maxsize=32)
def _select_live_channels(names: tuple[str, ...], detector: str, requested: str | None) -> Channels:
    """The cache also prevents a repeat of the warning for every frame."""
    channels = select_channels(names, detector, requested)
    if unapplied := find_unapplied_state_vectors(names, {detector: channels}):
        logger.warning("%s frames: %s", detector, describe_unapplied_state_vectors(unapplied))
    return channels


@contextmanager
def wrap_frame_errors() -> Iterator[None]:
    """Convert any exception that gwframe raises for invalid bytes to CorruptFrameError."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # Its errors have no narrower base class, and include MemoryError.
        raise CorruptFrameError(f"it cannot be decoded ({' '.join(str(error).split())})") from error


def _find_invalid_ranges(invalid: np.ndarray, sample_count: int) -> list[tuple[int, int]]:
    """Return the index ranges of the samples that the intervals of `Vector.invalid` overlap."""
    edges = np.flatnonzero(np.diff(invalid, prepend=False, append=False)).reshape(-1, 2)
    return [
        (first * sample_count // len(invalid), -(-last * sample_count // len(invalid)))
        for first, last in edges.tolist()
    ]


def _insert_gap(block: Block, start: int, end: int) -> Iterator[Block]:
    """An existing gap retains its cause, since a loss of lock resets the PSD."""
    if isinstance(block, Gap):
        yield block
        return
    yield from clip_block(block, block.start, start)
    yield from clip_block(Gap(block.detector, start, end, INVALID), block.start, block.end)
    yield from clip_block(block, end, block.end)


def encode_frame(blocks: Sequence[Block], rate: int) -> bytes:
    """Return a site's frame, with strain at `rate` Hz, from a detector's blocks of one GPS second.

    Time without strain at that rate is filled with zeros, and the state vector vetoes it.
    """
    detector, gps = blocks[0].detector, blocks[0].start // TICKS_PER_SECOND
    strain_blocks = [item for item in blocks if isinstance(item, StrainBlock) and item.rate == rate]
    gaps = [block for block in blocks if isinstance(block, Gap)]
    vetoes = [gap for gap in gaps if gap.cause not in (NO_DATA, INVALID)]

    def get_sample_slice(block: Block) -> slice:
        origin = gps * TICKS_PER_SECOND
        return slice(*(count_samples(tick - origin, rate) for tick in (block.start, block.end)))

    def encode_states(definition: state_bits.BitDefinition, valid: Sequence[Block]) -> np.ndarray:
        values = np.zeros(rate, np.uint32)
        for block in valid:
            flags = block.flags if isinstance(block, StrainBlock) else frozenset()
            values[get_sample_slice(block)] = definition.encode_flags(flags)
        return values

    dtype = np.result_type(*(block.strain for block in strain_blocks)) if strain_blocks else float
    strain = np.zeros(rate, dtype)
    for block in strain_blocks:
        strain[get_sample_slice(block)] = block.strain
    strain_name, state_name, site_bits = _VIRGO_CHANNELS if detector == "V1" else _LIGO_CHANNELS
    state_vectors = {state_name: encode_states(site_bits, strain_blocks)}
    # Flags that the site's state vector lacks go in extra channels, only in frames that need them.
    raised_flags = frozenset().union(*(block.flags for block in strain_blocks))
    for name, definition in _FLAG_CHANNELS.items():
        if raised_flags & definition.flag_bits.keys():
            state_vectors[name] = encode_states(definition, strain_blocks)
    is_present = encode_states(state_bits.DATA_PRESENT_BITS, [*strain_blocks, *vetoes])
    if not is_present.all():
        state_vectors[state_bits.DATA_PRESENT_BITS.suffix] = is_present

    # Data that starts between two samples of a 16 Hz vector would lose its first strain samples.
    step = get_ticks_per_sample(_STATE_VECTOR_SAMPLE_RATE)
    is_aligned = all(block.start % step == block.end % step == 0 for block in blocks)
    state_rate = _STATE_VECTOR_SAMPLE_RATE if is_aligned else rate
    frame = gwframe.Frame(start=gps, duration=1, name=detector)
    frame.add_channel(f"{detector}:{strain_name}", strain, rate, unit="strain")
    for name, values in state_vectors.items():
        frame.add_channel(f"{detector}:{name}", values[:: rate // state_rate].copy(), state_rate)
    return frame.write_bytes(Compression.RAW)  # Noise does not compress.
