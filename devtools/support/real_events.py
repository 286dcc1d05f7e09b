"""The real events of a data directory, which has `events.csv` and `events/NAME/`."""

import csv
from dataclasses import dataclass
from pathlib import Path

from chirpwatch.stream.offline.archive_search import search_archive
from chirpwatch.stream.records import Estimate, Trigger
from chirpwatch.stream.settings import DEFAULTS, Settings
from chirpwatch.stream.sources.archive.archive import Archive

TIME_TOLERANCE_SECONDS = 0.15


@dataclass(frozen=True)
class EventResult:
    """The records at the catalog's time, and the `unmatched_triggers` at other times."""

    trigger: Trigger | None
    estimate: Estimate | None
    unmatched_triggers: list[Trigger]


def read_catalog(data_directory: Path) -> dict[str, dict[str, str]]:
    """Return the rows of events.csv by event name."""
    with (data_directory / "events.csv").open(newline="") as file:
        return {row["event"]: row for row in csv.DictReader(file)}


def search_event(
    data_directory: Path, row: dict[str, str], settings: Settings = DEFAULTS
) -> EventResult:
    """Search the files of the catalog's `row`."""
    records = search_archive(Archive([data_directory / "events" / row["event"]]), settings)
    gps = float(row["gps"])
    matched = [record for record in records if abs(record.gpstime - gps) <= TIME_TOLERANCE_SECONDS]
    triggers = [record for record in records if isinstance(record, Trigger)]
    return EventResult(
        *(matched or (None, None)), [item for item in triggers if item not in matched]
    )
