"""The noise events that false-alarm rates are counted from, for each combination of detectors."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from chirpwatch.stream.core.detectors import SEARCH_DETECTORS
from chirpwatch.stream.core.geometry import (
    SINGLE_SLIDE_IDS,
    STEPS_PER_SECOND,
    TICKS_PER_STEP,
    TIME_SLIDE_COUNT,
)
from chirpwatch.stream.core.gps_time import TICKS_PER_SECOND
from chirpwatch.stream.core.tables import EventTable, LivetimeTable

COINCIDENT_COMBINATION = "".join(SEARCH_DETECTORS)
DETECTOR_COMBINATIONS = (*SEARCH_DETECTORS, COINCIDENT_COMBINATION)

MAX_LISTED_EVENTS = 100_000
"""Events stored individually. Past this the quietest are only counted, in a histogram."""

SIGNAL_REMOVAL_TICKS = TICKS_PER_SECOND // 2
"""Events nearer than this to a merger belong to it."""

_BINS_PER_UNIT, _BIN_COUNT = 128, 8192
_LAST_TICK = 2**62


@dataclass
class Background:
    """Events have `statistics` (n,) and the primary and secondary detectors' `times` (n, 2).

    livetime: the seconds that were analyzed. `slide_livetime` is their sum over the time slides.
    signal_times: the ascending ticks of the removed mergers. `signal_count` are in counted time.
    segments: (m, 2), the first and last step of each unbroken interval that has been counted.
    """

    livetime: float = 0.0
    slide_livetime: float = 0.0
    signal_count: int = 0
    signal_times: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    statistics: np.ndarray = field(default_factory=lambda: np.empty(0))
    times: np.ndarray = field(default_factory=lambda: np.empty((0, 2), np.int64))
    histogram: np.ndarray = field(default_factory=lambda: np.zeros(_BIN_COUNT, np.int64))
    segments: np.ndarray = field(default_factory=lambda: np.empty((0, 2), np.int64))

    def __post_init__(self) -> None:
        self._added_steps, self._is_new = np.empty(0, np.int64), np.ones(1, bool)

    @property
    def seconds(self) -> float:
        """The background's length, less the fraction that was removed from its detectors."""
        if not self.slide_livetime:
            return 0.0
        removed = self.signal_count * 2 * SIGNAL_REMOVAL_TICKS / TICKS_PER_SECOND
        # Only a one-detector background has no more time than was analyzed.
        detector_count = 1 if self.slide_livetime == self.livetime else 2
        return self.slide_livetime * max(1 - removed / self.livetime, 0) ** detector_count

    @property
    def event_count(self) -> int:
        """The number of events, with those in the histogram."""
        return len(self.statistics) + int(self.histogram.sum())

    def add_steps(self, steps: np.ndarray, slide_counts: np.ndarray) -> None:
        """Add the time of ascending `steps` (n,), unless it has been counted before."""
        is_new = ~self._contains(steps)
        self._added_steps, self._is_new = steps, np.append(self._is_new[-1], is_new)
        if len(new_steps := steps[is_new]):
            self.livetime += len(new_steps) / STEPS_PER_SECOND
            self.slide_livetime += int(slide_counts[is_new].sum()) / STEPS_PER_SECOND
            is_live_step = len(new_steps) == 1 and len(self.segments) > 0
            if is_live_step and new_steps[0] == self.segments[-1, 1] + 1:
                self.segments[-1, 1] += 1  # This avoids a sort of all segments.
            else:
                self._add_segments(new_steps[:, None].repeat(2, axis=1))

    def is_new(self, final_steps: np.ndarray | int) -> np.ndarray:
        """Return whether events that became final during the last `add_steps` are of new data.

        They are if the last step that was searched up to then was.
        """
        return self._is_new[self._added_steps.searchsorted(final_steps, "right")]

    def add_events(self, statistics: np.ndarray, times: np.ndarray) -> None:
        """Add events of `statistics` (n,) and `times` (n, 2), less those near a removed signal."""
        if len(self.signal_times):
            keep_mask = ~_has_signal(times, self.signal_times)
            statistics, times = statistics[keep_mask], times.compress(keep_mask, axis=0)
        self.statistics = np.concatenate([self.statistics, statistics])
        self.times = np.concatenate([self.times, times])

    def merge(self, other: Self) -> None:
        """Add `other`, unless some of its time has been counted before."""
        if self._contains(other.segments[:, 0]).any() or other._contains(self.segments[:, 0]).any():
            return
        self.add_events(other.statistics, other.times)
        self.livetime += other.livetime
        self.slide_livetime += other.slide_livetime
        self.signal_count += other.signal_count
        self.signal_times = np.union1d(self.signal_times, other.signal_times)
        self.histogram = self.histogram + other.histogram
        if len(other.segments):
            self._add_segments(other.segments)

    def compact(self) -> None:
        """Bound the size. A signal cannot be taken out of the histogram, so remove those first."""
        if len(self.statistics) > 1.5 * MAX_LISTED_EVENTS:
            threshold = np.partition(self.statistics, -MAX_LISTED_EVENTS)[-MAX_LISTED_EVENTS]
            keep_mask = self.statistics > threshold
            bins = _get_bins(self.statistics.compress(~keep_mask))
            self.histogram = self.histogram + np.bincount(bins, minlength=_BIN_COUNT)
            self._keep_events(keep_mask)

    def is_near_signal(self, times: np.ndarray) -> np.ndarray:
        """Return which ticks in `times` belong to a merger that was removed."""
        return _is_near(times, self.signal_times)

    def remove_signals(self, times: Sequence[int]) -> None:
        """Remove the mergers at ticks `times`, now and from later time slides.

        One that was removed before changes nothing. One outside the counted time costs none.
        """
        new_times: list[int] = []
        for time in sorted(times):
            is_repeated = new_times and time - new_times[-1] < SIGNAL_REMOVAL_TICKS
            if not (is_repeated or self.is_near_signal(np.array(time))):
                new_times.append(time)
                window_steps = time // TICKS_PER_STEP + np.arange(1, 3)
                self.signal_count += bool(self._contains(window_steps).any())
        if new_times:
            self.signal_times = np.union1d(self.signal_times, new_times)
            self._keep_events(~_has_signal(self.times, np.array(new_times)))

    def count_louder(self, statistic: float, excluded_time: int | None = None) -> int:
        """Return how many events reach `statistic`, less those whose primary is at a given tick."""
        is_louder = self.statistics >= statistic
        count = np.count_nonzero(is_louder)
        if count and excluded_time is not None:
            offsets = self.times.take(2 * np.flatnonzero(is_louder)) - excluded_time
            count -= np.count_nonzero(np.abs(offsets) < SIGNAL_REMOVAL_TICKS)
        return int(count + self.histogram[_get_bins(np.array(statistic)) :].sum())

    def _keep_events(self, keep_mask: np.ndarray) -> None:
        self.statistics = self.statistics.compress(keep_mask)
        self.times = self.times.compress(keep_mask, 0)

    def _contains(self, steps: np.ndarray) -> np.ndarray:
        if not len(self.segments):
            return np.zeros(len(steps), bool)
        rows = self.segments[:, 0].searchsorted(steps, "right") - 1
        return (rows >= 0) & (steps <= self.segments[rows, 1])

    def _add_segments(self, segments: np.ndarray) -> None:
        """Add `segments` (n, 2), which overlap none of `self.segments`, and join adjacent ones."""
        firsts, lasts = np.sort(np.concatenate([self.segments, segments]), axis=0).T
        is_gap = firsts[1:] > lasts[:-1] + 1
        starts, ends = firsts[np.append(True, is_gap)], lasts[np.append(is_gap, True)]
        self.segments = np.stack([starts, ends], axis=1)


class BackgroundSet(dict[str, Background]):
    """Keyed by DETECTOR_COMBINATIONS, and valid for one `Engine.ranking_fingerprint`."""

    def __init__(self, ranking_fingerprint: str) -> None:
        super().__init__({name: Background() for name in DETECTOR_COMBINATIONS})
        self.ranking_fingerprint = ranking_fingerprint

    def add_results(self, livetime: Sequence[LivetimeTable], events: Sequence[EventTable]) -> None:
        """Add an engine's results, less those of the time that has been counted before."""
        table = LivetimeTable.concatenate(livetime) if livetime else LivetimeTable.make_empty()
        for index, name in enumerate(SEARCH_DETECTORS):
            steps = table.steps[table.has_window[:, index]]
            self[name].add_steps(steps, np.ones(len(steps), int))
        is_coincident = table.has_window[:, 0] & table.has_window[:, 1]
        steps, slide_counts = table.steps[is_coincident], table.slide_counts[is_coincident]
        self[COINCIDENT_COMBINATION].add_steps(steps, slide_counts)
        if events and len(rows := EventTable.concatenate(events)):
            masks = {name: rows.slide_ids == SINGLE_SLIDE_IDS[name] for name in SEARCH_DETECTORS}
            masks[COINCIDENT_COMBINATION] = rows.slide_ids <= TIME_SLIDE_COUNT
            for name, mask in masks.items():
                if len(indices := np.flatnonzero(mask)):
                    indices = indices[self[name].is_new(rows.steps[indices])]
                    self[name].add_events(rows.statistics[indices], rows.times.take(indices, 0))

    def merge(self, other: Self) -> None:
        """Add each background of `other`, as `Background.merge` does."""
        for name, background in other.items():
            self[name].merge(background)

    def remove_signals(self, times: Sequence[int]) -> None:
        """Remove the mergers at ticks `times` from every background."""
        for background in self.values():
            background.remove_signals(times)

    def compact(self) -> None:
        """Bound the size of every background."""
        for background in self.values():
            background.compact()


def _get_bins(statistics: np.ndarray) -> np.ndarray:
    return (statistics * _BINS_PER_UNIT).clip(0, _BIN_COUNT - 1).astype(int)


def _is_near(times: np.ndarray, signal_times: np.ndarray) -> np.ndarray:
    """Return which `times` are within SIGNAL_REMOVAL_TICKS of the ascending `signal_times`."""
    indices = signal_times.searchsorted(times - SIGNAL_REMOVAL_TICKS, "right")
    return np.append(signal_times, _LAST_TICK)[indices] < times + SIGNAL_REMOVAL_TICKS


def _has_signal(times: np.ndarray, signal_times: np.ndarray) -> np.ndarray:
    """Return whether either of each pair of `times` (n, 2) is near one of `signal_times`."""
    # Most events are of other times than the signals, and comparing is quicker than searching.
    start, end = signal_times[0] - SIGNAL_REMOVAL_TICKS, signal_times[-1] + SIGNAL_REMOVAL_TICKS
    is_near = (times > start) & (times < end)
    indices = np.flatnonzero(is_near)
    is_near.put(indices, _is_near(times.take(indices), signal_times))
    return is_near[:, 0] | is_near[:, 1]
