"""gwpy time series in memory, read as the channels of a file are."""

from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path

from gwpy.timeseries import TimeSeriesBase

from chirpwatch.stream.core.errors import InputError
from chirpwatch.stream.core.strain import Block, StrainBlock
from chirpwatch.stream.sources.archive.file_segment import FileMetadata, FileSegment
from chirpwatch.stream.sources.blocks import get_strain_sample_rate, round_to_sample
from chirpwatch.stream.sources.channels import Channels, find_detector
from chirpwatch.stream.sources.state_bits import BitNames, build_definition
from chirpwatch.stream.sources.state_vector import StateVector, apply_state_vectors

SOURCE_NAME = Path("the time series")

type Series = TimeSeriesBase | Iterable[TimeSeriesBase]


def read_metadata(strain: Mapping[str, Series] | Series) -> FileMetadata:
    """Return the metadata of `strain`. Channel names are a mapping's keys or the series' names."""
    series_by_name: dict[str, list[TimeSeriesBase]] = {}
    if isinstance(strain, Mapping):
        series_by_name = {str(name): _list_series(series) for name, series in strain.items()}
    else:
        for series in _list_series(strain):
            series_by_name.setdefault(_get_channel_name(series), []).append(series)

    def list_segments(detector: str, channels: Channels) -> Iterator[FileSegment]:
        state_vectors = [
            StateVector(build_definition(name, _get_bit_names(item)), *_get_axis(item), item.value)
            for name in channels.state_vectors
            for item in series_by_name[name]
        ]
        for series in series_by_name[channels.strain]:
            start, spacing = _get_axis(series)
            rate = get_strain_sample_rate(channels.strain, spacing, series.dtype)
            samples = series.value.astype(series.dtype.newbyteorder("="), copy=False)
            block = StrainBlock(detector, round_to_sample(start, rate), rate, samples)
            read = partial(_read_blocks, block, state_vectors)
            yield FileSegment(SOURCE_NAME, detector, block.start, block.end, rate, read)

    return FileMetadata(series_by_name, None, list_segments)


def _list_series(series: Series) -> list[TimeSeriesBase]:
    items = [series] if hasattr(series, "dtype") else list(series)
    for item in items:
        if not isinstance(item, TimeSeriesBase):
            type_name = f"{type(item).__module__}.{type(item).__name__}"
            raise InputError(f"strain must be a gwpy TimeSeries, not {type_name}")
    return items


def _get_channel_name(series: TimeSeriesBase) -> str:
    for name in map(str, (series.channel, series.name)):
        if find_detector(name):
            return name
    raise InputError(
        f"cannot determine which detector the series {series.name!r} is from; pass {{'H1': series}}"
    )


def _get_bit_names(series: TimeSeriesBase) -> BitNames:
    names = getattr(series, "bits", None) or ()
    # gwpy names an undefined bit `Bit 0`.
    return tuple((bit, name) for bit, name in enumerate(names) if name and name != f"Bit {bit}")


def _get_axis(series: TimeSeriesBase) -> tuple[float, float]:
    try:
        return series.x0.to_value("s"), series.dx.to_value("s")
    except (AttributeError, ValueError) as error:
        raise InputError(f"the series {series.name!r} is not evenly sampled in time") from error


def _read_blocks(block: StrainBlock, vectors: list[StateVector], *_: object) -> Iterator[Block]:
    return apply_state_vectors(block, vectors)
