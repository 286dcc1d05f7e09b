"""The Python API: the commands' records and samples, from gwpy time series. See docs/python.md."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from astropy.table import MaskedColumn, Table
from gwpy.table import EventTable

from chirpwatch.stream.core.errors import InputError
from chirpwatch.stream.core.gps_time import Time, parse_gps_time
from chirpwatch.stream.offline.archive_search import OfflineConfig, analyze_event, search_archive
from chirpwatch.stream.offline.search_interval import SearchInterval
from chirpwatch.stream.outputs.record_file import Event, read_events
from chirpwatch.stream.posterior.event_sampling import check_exact_is_available, sample_event
from chirpwatch.stream.records import Estimate, Record
from chirpwatch.stream.settings import Settings
from chirpwatch.stream.sources.archive import timeseries_reader
from chirpwatch.stream.sources.archive.archive import Archive
from chirpwatch.stream.sources.archive.file_index import FileIndex, wrap_file_errors

__all__ = ["InputError", "estimate", "event_table", "sample_posterior", "search"]

type Strain = Mapping[str, timeseries_reader.Series] | timeseries_reader.Series


def _make_interval_columns(name: str) -> dict[str, tuple[type, str]]:
    fields = {name: "median", f"{name}_lower": "lower", f"{name}_upper": "upper"}
    return {column: (float, f"estimate.{name}.{field}") for column, field in fields.items()}


# Each column's type, and the attribute path from an Event to its value.
_COLUMNS = {
    "id": (str, "trigger.id"),
    "time": (float, "trigger.gpstime"),
    "ifos": (str, "trigger.ifos"),
    "snr": (float, "trigger.snr"),
    "reweighted_snr": (float, "trigger.reweighted_snr"),
    "detection_statistic": (float, "trigger.detection_statistic"),
    "far": (float, "trigger.far"),
    "far_is_upper_limit": (bool, "trigger.far_is_upper_limit"),
    "far_method": (str, "trigger.far_method"),
    "significant": (bool, "trigger.significant"),
    "p_astro": (float, "trigger.p_astro"),
    "utc": (str, "trigger.utc"),
    "supersedes": (str, "trigger.supersedes"),
    "flags": (str, "trigger.flags"),
    "template_mass1": (float, "trigger.template.mass1"),
    "template_mass2": (float, "trigger.template.mass2"),
    **_make_interval_columns("chirp_mass"),
    **_make_interval_columns("eccentricity"),
    "eccentricity_is_upper_limit": (bool, "estimate.eccentricity_is_upper_limit"),
    "log_odds_eccentric": (float, "estimate.log_odds_eccentric"),
    **_make_interval_columns("eccentricity_10hz"),
    "max_eccentricity": (float, "estimate.max_eccentricity"),
    **_make_interval_columns("mass_ratio"),
    **_make_interval_columns("chi_eff"),
    **_make_interval_columns("chirp_mass_source"),
    **_make_interval_columns("luminosity_distance"),
    "sky_area_90": (float, "estimate.sky_area_90"),
    "estimate_flags": (str, "estimate.flags"),
}
_FILL_VALUES = {float: np.nan, str: "", bool: False}


def search(
    strain: Strain,
    *,
    start: Time | None = None,
    end: Time | None = None,
    channels: Mapping[str, str] | None = None,
    **settings: Any,
) -> list[Record]:
    """Return each trigger in raw, calibrated `strain`, followed by its estimate.

    `start` and `end`, in GPS seconds or UTC, restrict the merger times. `channels` selects each
    detector's strain series by name. `settings` are the fields of `Settings`.
    """
    interval = SearchInterval.parse(start, end)
    archive = interval.crop_archive(_build_archive(strain, channels))
    return search_archive(archive, Settings(**settings), config=OfflineConfig(interval))


def estimate(
    strain: Strain, time: Time, *, channels: Mapping[str, str] | None = None, **settings: Any
) -> Estimate:
    """Return the estimate for the loudest merger within 0.2 s of `time`, in GPS seconds or UTC."""
    archive = _build_archive(strain, channels)
    return analyze_event(archive, parse_gps_time("time", time), Settings(**settings))[0]


def sample_posterior(
    strain: Strain,
    time: Time,
    *,
    circular: bool = False,
    exact: bool = False,
    jobs: int = 1,
    channels: Mapping[str, str] | None = None,
    **settings: Any,
) -> Table:
    """Return equally weighted posterior samples of the merger that `estimate` finds.

    They assume an eccentric orbit, unless `circular` is set. `exact` reweights them with
    SEOBNRv5EHM in `jobs` processes. The table's `meta` has the metadata of a samples file.
    """
    if exact:
        check_exact_is_available()
    archive = _build_archive(strain, channels)
    record, event = analyze_event(archive, parse_gps_time("time", time), Settings(**settings))
    samples = sample_event(event, record, exact, jobs)
    return Table(samples.circular if circular else samples.eccentric, meta=samples.metadata)


def event_table(records: Iterable[Record] | str | os.PathLike) -> EventTable:
    """Return a row for each trigger, from records or their file. Absent estimates are masked."""
    if isinstance(records, str | os.PathLike):
        events = read_events(Path(records))
    else:
        records = list(records)
        estimates = {record.id: record for record in records if isinstance(record, Estimate)}
        events = [Event(record, estimates.get(record.id)) for record in records]
    rows = [event for event in events if event.trigger]
    columns = {}
    for name, (dtype, path) in _COLUMNS.items():
        values = [_get_column_value(row, path) for row in rows]
        filled = [_FILL_VALUES[dtype] if value is None else value for value in values]
        data: np.ndarray = np.array(filled, dtype)
        mask = [value is None for value in values]
        columns[name] = MaskedColumn(data, mask=mask) if path.startswith("estimate") else data
    return EventTable(columns)


def _get_column_value(event: Event, path: str) -> Any:
    value: Any = event
    for field in path.split("."):
        value = None if value is None else getattr(value, field)
    return ",".join(value) if isinstance(value, list) else value


def _build_archive(strain: Strain, channels: Mapping[str, str] | None) -> Archive:
    index = FileIndex(channels, include_snr_only=True)
    with wrap_file_errors(timeseries_reader.SOURCE_NAME):
        index.add_metadata(timeseries_reader.read_metadata(strain), timeseries_reader.SOURCE_NAME)
    return Archive(file_segments=index.finalize())
