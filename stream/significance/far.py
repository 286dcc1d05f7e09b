"""False-alarm rates, from a background that is kept free of signals. See docs/significance.md."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from chirpwatch.stream.core.geometry import TIME_SLIDE_COUNT
from chirpwatch.stream.core.tables import LOUD_STATISTIC, Candidate, EventTable, LivetimeTable
from chirpwatch.stream.search.ranking import RANKING
from chirpwatch.stream.significance.background import (
    COINCIDENT_COMBINATION,
    SIGNAL_REMOVAL_TICKS,
    BackgroundSet,
)
from chirpwatch.stream.significance.noise_model import (
    MIN_COINCIDENT_RATE,
    MIN_SINGLE_RATE,
    NoiseModel,
)

SIGNIFICANT_FAR = 1 / (210 * 86400)

COINCIDENT_WEIGHT, SINGLE_WEIGHT = 0.9, 0.05
"""While both detectors are analyzed, each kind of candidate gets this part of the false alarms."""

_SCALE_STATISTICS, _SCALE_PRIOR_COUNT = (13.0, 19.0), 5
"""The run's triggers in this range scale the reference, which weighs as so many of them."""

_RECENT_STEPS = 4
_NO_TIMES = np.empty(0, np.int64)

type FarMethod = Literal["counted", "extrapolated"]


@dataclass(frozen=True)
class FarEstimate:
    """`far` is in Hz, and includes the trials factor. `background_seconds` is the run's own."""

    far: float
    method: FarMethod
    is_upper_limit: bool
    background_seconds: float


@dataclass(frozen=True)
class TrackedCandidate:
    """A candidate that became final at `step`.

    louder_slide_times: the secondary's tick in each of its own time slides that is as loud.
    """

    candidate: Candidate
    step: int
    louder_slide_times: np.ndarray


class FarEstimator:
    """Adds an engine's results to `backgrounds`, removes the signals, and assigns FARs.

    Without a `noise_model` nothing is extrapolated, and only coincidences are removed.
    """

    def __init__(self, backgrounds: BackgroundSet, noise_model: NoiseModel | None) -> None:
        self.backgrounds, self.noise_model = backgrounds, noise_model
        self._recent_slides = EventTable.make_empty()

    def add_results(
        self,
        livetime: Sequence[LivetimeTable],
        events: Sequence[EventTable],
        candidates: Sequence[tuple[Candidate, int]] = (),
    ) -> list[TrackedCandidate]:
        """Add the results of the next steps, and return their `candidates` for `compute_far`.

        Pass those to `remove_signals` before any more results are added.
        """
        self.backgrounds.add_results(livetime, events)
        slides = EventTable.concatenate([self._recent_slides, *events])
        if events and len(slides):
            # A candidate's own slides can become final shortly before it does.
            self._recent_slides = slides.select(slides.steps > slides.steps.max() - _RECENT_STEPS)
        if not candidates:
            return []
        rows = np.flatnonzero(slides.slide_ids <= TIME_SLIDE_COUNT)
        rows = rows[np.argsort(slides.times[rows, 0], kind="stable")]
        primary_times, tracked = slides.times[rows, 0], []
        for candidate, step in candidates:
            times = _NO_TIMES
            if len(candidate.peaks) > 1:
                time, window = candidate.time, SIGNAL_REMOVAL_TICKS
                first, last = primary_times.searchsorted([time - window + 1, time + window])
                nearby = rows[first:last]
                times = slides.times[nearby[slides.statistics[nearby] >= candidate.statistic], 1]
            tracked.append(TrackedCandidate(candidate, step, times))
        return tracked

    def reset(self) -> None:
        """Reset the state that depends on the time order. The backgrounds stay."""
        self._recent_slides = EventTable.make_empty()

    def remove_signals(self, tracked: Sequence[TrackedCandidate]) -> None:
        """Remove those of `tracked` that noise does not explain from the backgrounds."""
        loud = [
            item
            for item in tracked
            if item.candidate.statistic >= LOUD_STATISTIC
            and self.backgrounds[item.candidate.detectors].is_new(item.step)
        ]
        # For noise this fraction is uniform however loud the primary is, so the cut has no bias.
        coincident_times = [
            item.candidate.time
            for item in loud
            if len(item.candidate.peaks) > 1
            and self._get_louder_fraction(item) <= RANKING.signal_slide_fraction
        ]
        self.backgrounds.remove_signals(coincident_times)
        singles = [item.candidate for item in loud if len(item.candidate.peaks) == 1]
        for candidate in sorted(singles, key=lambda candidate: -candidate.statistic):
            if self._exceeds_noise_model(candidate):
                self.backgrounds.remove_signals([candidate.time])

    def compute_far(self, tracked: TrackedCandidate) -> FarEstimate:
        """Return the FAR from the backgrounds as they are. It is infinite if nothing bounds it."""
        candidate = tracked.candidate
        background, is_coincident = self.backgrounds[candidate.detectors], len(candidate.peaks) > 1
        scale = max(map(self.compute_scale, candidate.peaks))
        reference_rate = self._compute_reference_rate(candidate.statistic, scale, is_coincident)
        seconds = background.seconds
        count = background.count_louder(candidate.statistic, candidate.time)
        far = (count + 1) * _get_rate_per_event(seconds, reference_rate)
        louder_fraction = self._get_louder_fraction(tracked)
        if louder_fraction:
            # A primary that noise often gives counts in full: any less weight biases a short run.
            primary_rate = self._compute_reference_rate(candidate.primary_statistic, scale)
            if primary_rate > RANKING.max_signal_rate:
                primary_rate = math.inf
            far += louder_fraction * _get_rate_per_event(background.livetime, primary_rate)
        if is_coincident or candidate.is_other_analyzed:
            far /= COINCIDENT_WEIGHT if is_coincident else SINGLE_WEIGHT
        method: FarMethod = "extrapolated" if seconds < 1 / reference_rate else "counted"
        return FarEstimate(far, method, not (count or louder_fraction), seconds)

    def _get_louder_fraction(self, tracked: TrackedCandidate) -> float:
        """Return the fraction of a candidate's own time slides in which noise makes it as loud."""
        if not tracked.candidate.slide_count:
            return float(len(tracked.candidate.peaks) > 1)
        background = self.backgrounds[COINCIDENT_COMBINATION]
        is_signal = background.is_near_signal(tracked.louder_slide_times)
        return int(np.count_nonzero(~is_signal)) / tracked.candidate.slide_count

    def _exceeds_noise_model(self, single: Candidate) -> bool:
        """Return whether noise seldom reaches `single`, and more events do than it explains."""
        background = self.backgrounds[single.detectors]
        rate = self._compute_reference_rate(single.statistic, self.compute_scale(single.detectors))
        if rate > RANKING.max_signal_rate:
            return False
        count = background.count_louder(single.statistic, single.time) + 1
        return count > RANKING.max_noise_excess * rate * background.livetime

    def compute_scale(self, detector: str) -> float:
        """Return the ratio of the trigger rate in `detector` to the reference's, at least 1."""
        if self.noise_model is None:
            return 1.0
        background, compute_rate = self.backgrounds[detector], self.noise_model.single.compute_rate
        # Louder triggers may be signals that are not yet removed.
        low, high = _SCALE_STATISTICS
        count = background.count_louder(low) - background.count_louder(high)
        expected = background.seconds * (compute_rate(low) - compute_rate(high))
        return max((count + _SCALE_PRIOR_COUNT) / (expected + _SCALE_PRIOR_COUNT), 1)

    def _compute_reference_rate(
        self, statistic: float, scale: float, is_coincident: bool = False
    ) -> float:
        if (model := self.noise_model) is None:
            return math.inf
        if is_coincident:
            return max(scale * model.coincident.compute_rate(statistic), MIN_COINCIDENT_RATE)
        return max(scale * model.single.compute_rate(statistic), MIN_SINGLE_RATE)


def _get_rate_per_event(seconds: float, reference_rate: float) -> float:
    """Return the rate in Hz of one event in `seconds`, or `reference_rate` if that is lower."""
    return min(1 / seconds if seconds else math.inf, reference_rate)
