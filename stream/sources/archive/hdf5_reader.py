"""HDF5 files, as GWOSC, gwpy, PyCBC and the MLGWSC-1 challenge write them."""

import logging
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import h5py
import numpy as np

from chirpwatch.stream.core.errors import InputError
from chirpwatch.stream.core.strain import Block, StrainBlock
from chirpwatch.stream.sources.archive.block_joiner import BlockJoiner
from chirpwatch.stream.sources.archive.file_discovery import parse_name_times
from chirpwatch.stream.sources.archive.file_segment import FileMetadata, FileSegment, ReadCache
from chirpwatch.stream.sources.blocks import (
    get_sample_interval,
    get_strain_sample_rate,
    split_sample_range,
)
from chirpwatch.stream.sources.channels import Channels, NoStrainError, find_detector
from chirpwatch.stream.sources.state_bits import (
    BitDefinition,
    BitNames,
    build_definition,
    find_default_definition,
)
from chirpwatch.stream.sources.state_vector import StateVector, apply_state_vectors

logger = logging.getLogger(__name__)

# The attributes that give a series' GPS start and its spacing in seconds: GWOSC, gwpy, PyCBC.
_TIME_AXES = (("Xstart", "Xspacing"), ("x0", "dx"), ("start_time", "delta_t"))
_BIT_NAME_DATASETS = {"dqmask": "DQShortnames", "injmask": "InjShortnames"}


@dataclass(frozen=True)
class _Series:
    """The dataset `key`, with samples from GPS `start`, `spacing` seconds apart."""

    key: str
    label: str
    start: float
    spacing: float


type _StateSeries = list[tuple[BitDefinition, _Series]]


@contextmanager
def open_file(path: Path, _requested_channels: Mapping[str, str]) -> Iterator[FileMetadata]:
    """Yield the metadata of an HDF5 file."""

    def list_segments(detector: str, names: Channels) -> Iterator[FileSegment]:
        state_series = [
            (build_definition(name, _read_bit_names(series.key, text_datasets)), series)
            for name in names.state_vectors
            for series in channels[name]
        ]
        for series in channels[names.strain]:
            dataset = file[series.key]
            rate = get_strain_sample_rate(names.strain, series.spacing, dataset.dtype)
            start, end = get_sample_interval(series.start, rate, len(dataset))
            read_blocks = partial(_read_blocks, series, state_series)
            yield FileSegment(path, detector, start, end, rate, read_blocks)

    with h5py.File(path) as file:
        channels, untimed_keys, text_datasets = _list_channels(file, path)
        if untimed_keys and not channels:
            raise NoStrainError(_describe_untimed_datasets(file, untimed_keys))
        if "meta/Detector" in file:
            detector_text = file["meta/Detector"].asstr()[()]
        else:
            detector_text = " ".join(series[0].label for series in channels.values())
        detector = find_detector(detector_text) or find_detector(path.name)
        yield FileMetadata(channels, detector, list_segments, untimed_keys)


def _list_channels(
    file: h5py.File, path: Path
) -> tuple[dict[str, list[_Series]], list[str], dict[str, h5py.Dataset]]:
    """Return time series by channel, keys of numeric arrays with no times, and string arrays."""
    channels: dict[str, list[_Series]] = {}
    untimed_keys: list[str] = []
    text_datasets: dict[str, h5py.Dataset] = {}

    def add_dataset(key: str, item: h5py.HLObject) -> None:
        if not isinstance(item, h5py.Dataset) or not (dimension_count := item.ndim):
            return
        if key.endswith(("Shortnames", "Descriptions")):
            text_datasets[key] = item
        elif dimension_count == 1 and (axis := _read_time_axis(item, path)):
            series = _Series(key, _get_label(item), *axis)
            # Datasets such as H1/1238205077 are segments of one channel.
            name = re.sub(r"/\d+$", "", key)
            if not find_default_definition(name):
                name = next(filter(find_default_definition, series.label.split()), name)
            channels.setdefault(name, []).append(series)
        elif item.dtype.kind in "biuf" and item.attrs.get("xunit") != "Hz":
            untimed_keys.append(key)

    file.visititems(add_dataset)
    return channels, untimed_keys, text_datasets


def _describe_untimed_datasets(file: h5py.File, keys: list[str], limit: int = 6) -> str:
    descriptions = []
    for key in keys[:limit]:
        dataset = file[key]
        by_axis = [[name for name in axis if name not in dataset.attrs] for axis in _TIME_AXES]
        missing = next((names for names in by_axis if len(names) == 1), ["x0", "dx"])
        if dataset.ndim == 1:
            descriptions.append(f"{key} lacks {' and '.join(missing)}")
        else:
            descriptions.append(f"{key} has shape {dataset.shape}")
    if len(keys) > limit:
        descriptions.append(f"and {len(keys) - limit} more datasets")
    return (
        f"it contains no time series: {', '.join(descriptions)}; a dataset of strain has one "
        "dimension, and attributes for the GPS start and the sample spacing in seconds "
        f"({', or '.join(' and '.join(axis) for axis in _TIME_AXES)})"
    )


def _read_bit_names(key: str, text_datasets: Mapping[str, h5py.Dataset]) -> BitNames:
    """GWOSC lists the names in a dataset in the same group as the state vector `key`."""
    group, slash, name = key.rpartition("/")
    names = text_datasets.get(group + slash + _BIT_NAME_DATASETS.get(name.lower(), ""))
    return () if names is None else tuple(enumerate(names.asstr()[:]))


def _get_label(dataset: h5py.Dataset) -> str:
    """gwpy stores a series' name and channel as attributes, independently of its key."""
    return " ".join(str(dataset.attrs.get(key, "")) for key in ("name", "channel"))


def _read_time_axis(dataset: h5py.Dataset, path: Path) -> tuple[float, float] | None:
    attributes = dataset.attrs
    if attributes.get("xunit") == "Hz":
        return None
    for start, spacing in _TIME_AXES:
        if start in attributes and spacing in attributes:
            return float(attributes[start]), float(attributes[spacing])
    if "fs" not in attributes:
        return None
    if not (name_times := parse_name_times(path)):
        raise InputError(
            "it has no start time; use a file name such as H-H1_DATA-GPSSTART-SECONDS.hdf5"
        )
    logger.warning("%s has no start time; using GPS %.15g from its name", path, name_times[0])
    return name_times[0], 1 / float(attributes["fs"])


def _read_blocks(
    series: _Series, states: _StateSeries, part: FileSegment, joiner: BlockJoiner, cache: ReadCache
) -> Iterator[Block]:
    with h5py.File(part.path) as file:
        read_states = partial(_read_state_vectors, file, states)
        state_vectors = cache.get_or_compute((part.path, series), read_states)
        dataset, rate = file[series.key], part.rate
        dtype, sample_count = dataset.dtype.newbyteorder("="), len(dataset)
        ranges = split_sample_range(series.start, rate, part.start, part.end, joiner.read_ticks)
        for tick, first, last in ranges:
            if last > sample_count:
                raise InputError(
                    f"{series.key} was truncated to {sample_count} samples after it was indexed"
                )
            strain = joiner.reserve_samples(tick, rate, dtype, last - first)
            # This allocates nothing, and releases the GIL while it reads and decompresses.
            dataset.read_direct(strain, np.s_[first:last])
            block = StrainBlock(part.detector, tick, rate, strain)
            yield from apply_state_vectors(block, state_vectors)


def _read_state_vectors(file: h5py.File, states: _StateSeries) -> list[StateVector]:
    return [
        StateVector(definition, series.start, series.spacing, file[series.key][:])
        for definition, series in states
    ]
