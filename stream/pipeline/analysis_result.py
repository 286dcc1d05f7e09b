"""What the engine found in a part of an archive."""

from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Self

import numpy as np
from pydantic import TypeAdapter, with_config

from chirpwatch.kernels.storage import open_atomic
from chirpwatch.stream.core.segment_tracker import StateSegment
from chirpwatch.stream.core.tables import NO_PAYLOAD, Candidate, EventTable, LivetimeTable
from chirpwatch.stream.estimation.event_strain import EventStrain
from chirpwatch.stream.significance.far import FarEstimator, TrackedCandidate

_STRAIN_PREFIX = "event_strain."
_EVENT_COLUMNS = "steps", "slide_ids", "statistics", "times"


_STORED_KEYS = {
    "state_segments": "spans",
    "window_count": "windows",
    "passed_window_count": "passed_windows",
}


@with_config(alias_generator=lambda name: _STORED_KEYS.get(name, name), serialize_by_alias=True)
@dataclass
class SearchSummary:
    """`candidates` are in time order, each with its final step."""

    candidates: list[tuple[Candidate, int]] = field(default_factory=list)
    state_segments: list[StateSegment] = field(default_factory=list)
    window_count: int = 0
    passed_window_count: int = 0

    def extend(self, later: Self) -> None:
        """Append the results of a `later` interval."""
        self.candidates += later.candidates
        self.state_segments += later.state_segments
        self.window_count += later.window_count
        self.passed_window_count += later.passed_window_count


_SUMMARY_ADAPTER = TypeAdapter(SearchSummary)


@dataclass
class AnalysisResult:
    """The engine's output, with the signals still in `background`.

    `event_strains` are those of the loud candidates. Only `save` keeps them.
    """

    ranking_fingerprint: str
    livetime: LivetimeTable
    background: EventTable
    summary: SearchSummary = field(default_factory=SearchSummary)
    event_strains: list[EventStrain] = field(default_factory=list)

    def add_to(self, estimator: FarEstimator) -> list[TrackedCandidate]:
        """Add this to the backgrounds of `estimator`, less its signals. Call it in time order."""
        tracked = estimator.add_results([self.livetime], [self.background], self.summary.candidates)
        estimator.remove_signals(tracked)
        estimator.backgrounds.compact()
        return tracked

    def as_arrays(self) -> dict[str, np.ndarray]:
        """Return all but the event strains, by stored key."""
        arrays = {f"livetime.{key}": column for key, column in vars(self.livetime).items()}
        arrays |= {f"background.{key}": getattr(self.background, key) for key in _EVENT_COLUMNS}
        summary = np.array(_SUMMARY_ADAPTER.dump_json(self.summary))
        return arrays | {"ranking": np.array(self.ranking_fingerprint), "found": summary}

    @classmethod
    def from_arrays(cls, arrays: dict[str, np.ndarray]) -> Self:
        """Return the result that `as_arrays` gave `arrays` for."""
        livetime = {key.name: arrays[f"livetime.{key.name}"] for key in fields(LivetimeTable)}
        events = {key: arrays[f"background.{key}"] for key in _EVENT_COLUMNS}
        background = EventTable(**events, payload_indices=np.full_like(events["steps"], NO_PAYLOAD))
        summary = _SUMMARY_ADAPTER.validate_json(arrays["found"].item())
        return cls(str(arrays["ranking"]), LivetimeTable(**livetime), background, summary)

    def save(self, path: Path) -> None:
        """Write the result and its event strains to an npz file, atomically."""
        arrays = self.as_arrays()
        for event in self.event_strains:
            prefix = f"{_STRAIN_PREFIX}{event.time}."
            arrays |= {prefix + key: np.asarray(value) for key, value in vars(event).items()}
        # To compress the file would take longer than a GPU takes to search its strain.
        with open_atomic(path) as file:
            np.savez(file, allow_pickle=False, **arrays)

    @classmethod
    def load(cls, path: Path) -> Self:
        """Return the result at `path`, without its event strains."""
        with np.load(path) as file:
            return cls.from_arrays({key: file[key] for key in file if _STRAIN_PREFIX not in key})


def load_event_strains(path: Path, times: Iterable[int]) -> dict[int, EventStrain]:
    """Return the strains that a saved result holds of the candidates at ticks `times`."""
    events = {}
    with np.load(path) as file:
        for time in times:
            prefix = f"{_STRAIN_PREFIX}{time}."
            if arrays := {key[len(prefix) :]: file[key] for key in file if key.startswith(prefix)}:
                events[time] = EventStrain.from_arrays(arrays)
    return events
