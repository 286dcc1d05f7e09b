"""One trigger for each merger, among the candidates whose FAR is low enough."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from chirpwatch.stream.core.geometry import get_final_step
from chirpwatch.stream.core.gps_time import TICKS_PER_SECOND, to_ticks
from chirpwatch.stream.core.tables import Candidate
from chirpwatch.stream.search.ranking import RANKING
from chirpwatch.stream.search.template_bank import MAX_ECCENTRIC_TEMPLATE_SECONDS
from chirpwatch.stream.significance.far import FarEstimate, FarEstimator, TrackedCandidate

TENTATIVE_STATISTIC = 45.0
"""A quieter trigger may be a burst from the orbit of an eccentric binary that merges later."""

_DUPLICATE_TICKS = to_ticks(MAX_ECCENTRIC_TEMPLATE_SECONDS)


@dataclass(frozen=True)
class Selection:
    """A candidate to publish. `superseded_time` is the tick of the earlier one that it replaces."""

    candidate: Candidate
    step: int
    far: FarEstimate
    superseded_time: int | None = None

    @property
    def is_tentative(self) -> bool:
        """Whether a louder trigger within seconds would supersede it."""
        return self.candidate.statistic < TENTATIVE_STATISTIC

    @property
    def last_duplicate_step(self) -> int:
        """No candidate that becomes final after this step can belong to the same merger."""
        return get_final_step(self.candidate.time + _DUPLICATE_TICKS) + 1


class TriggerSelector:
    """Selects in time order and with no delay. `max_far` is in Hz."""

    def __init__(self, estimator: FarEstimator, max_far: float) -> None:
        self._estimator, self._max_far = estimator, max_far
        self.previous: Selection | None = None

    def select_step(self, tracked: Sequence[TrackedCandidate]) -> Selection | None:
        """Return the most significant of one step's candidates, unless it is a duplicate."""
        options = (
            Selection(item.candidate, item.step, self._estimator.compute_far(item))
            for item in tracked
        )
        best = min(options, key=lambda option: (option.far.far, -option.candidate.statistic))
        if best.far.far > self._max_far:
            return None
        previous = self.previous
        if previous and best.candidate.time - previous.candidate.time < _DUPLICATE_TICKS:
            seconds = (best.candidate.time - previous.candidate.time) / TICKS_PER_SECOND
            if seconds < RANKING.same_event_seconds or _is_duplicate(best, previous, seconds):
                return None
            if _is_duplicate(previous, best, seconds):
                best = replace(best, superseded_time=previous.candidate.time)
        self.previous = best
        return best


def _is_duplicate(selection: Selection, other: Selection, seconds: float) -> bool:
    """Return whether `selection` is a part of the signal of `other`, which is `seconds` away."""
    statistic, other_statistic = selection.candidate.statistic, other.candidate.statistic
    return statistic <= other_statistic and (
        selection.is_tentative
        or seconds < RANKING.cluster_window_seconds
        or statistic <= RANKING.duplicate_fraction * other_statistic
    )


def select_offline(
    estimator: FarEstimator, tracked: Iterable[TrackedCandidate], max_far: float
) -> list[Selection]:
    """Return the triggers among `tracked`, which are in time order, without the superseded ones."""
    selector, selections = TriggerSelector(estimator, max_far), list[Selection]()
    for _, group in groupby(tracked, key=lambda item: item.step):
        if selection := selector.select_step(list(group)):
            if selection.superseded_time is not None:
                selections.pop()
            selections.append(replace(selection, superseded_time=None))
    return selections
