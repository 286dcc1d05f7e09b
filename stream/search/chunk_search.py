"""The matched-filter stages in order: from the windows that passed the screen to ranked events."""

from dataclasses import dataclass, field, replace
from types import ModuleType

import numpy as np

from chirpwatch.kernels.backend import iterate_tiles
from chirpwatch.kernels.coincidence import compute_antenna_terms, log_sum_exp
from chirpwatch.stream.conditioning.strain_buffer import WhitenedStrainBuffer
from chirpwatch.stream.core.detectors import SEARCH_DETECTORS
from chirpwatch.stream.core.geometry import SINGLE_SLIDE_IDS
from chirpwatch.stream.core.tables import (
    LOUD_STATISTIC,
    NO_PAYLOAD,
    Candidate,
    EventTable,
    LivetimeTable,
    WindowTable,
)
from chirpwatch.stream.search.coincidence import CoincidenceSearch, count_usable_slides
from chirpwatch.stream.search.hierarchical_search import HierarchicalBankSearch
from chirpwatch.stream.search.ranking import RANKING
from chirpwatch.stream.search.screen import Screen
from chirpwatch.stream.search.single_triggers import (
    SingleTriggerTable,
    expand_conjugate_templates,
    find_single_triggers,
)

_SELECTION_TILE_SIZES = 32, 1024
_FILTER_TILE_SIZES = 1, 128
"""Windows at a time on a CPU and on a GPU. The time slides of one take about 10 MB."""


@dataclass
class RankedEvents:
    """Unclustered events: zero lag's `candidates` with their steps, and the `background`.

    singles: the one-detector candidates of steps at which both detectors were analyzed. Their rows
        in `background` have indices into this list as payload.
    """

    candidates: list[tuple[Candidate, int]] = field(default_factory=list)
    background: list[EventTable] = field(default_factory=list)
    singles: list[Candidate] = field(default_factory=list)


def measure_livetime(buffer: WhitenedStrainBuffer, windows: WindowTable) -> LivetimeTable:
    """Return the searched time that `windows` add to the backgrounds."""
    steps, rows = np.unique(windows.steps, return_inverse=True)
    columns = np.array([SEARCH_DETECTORS.index(detector) for detector in buffer.detectors])
    has_window = np.zeros((len(steps), len(SEARCH_DETECTORS)), bool)
    has_window[rows, columns[windows.detector_indices]] = True
    slide_counts = np.zeros(len(steps), int)
    if (is_coincident := has_window[:, 0] & has_window[:, 1]).any():
        slide_counts[is_coincident] = count_usable_slides(buffer, steps[is_coincident])
    return LivetimeTable(steps, has_window, slide_counts)


class MatchedFilterSearch:
    """Template selection, single-detector triggers and coincidences, for strain in `buffer`."""

    def __init__(
        self,
        buffer: WhitenedStrainBuffer,
        screen: Screen,
        bank_search: HierarchicalBankSearch,
        xp: ModuleType,
    ) -> None:
        self._buffer, self._screen, self._bank_search, self._xp = buffer, screen, bank_search, xp
        sky_samples = bank_search.bank.sky_samples
        by_primary = {"H1": sky_samples, "L1": sky_samples[::-1, :, ::-1]}
        terms = [compute_antenna_terms(by_primary[detector]) for detector in buffer.detectors]
        self._antenna_terms = xp.asarray(np.array(terms))
        self._single_slide_ids = np.array([SINGLE_SLIDE_IDS[name] for name in buffer.detectors])

    def search_windows(self, windows: WindowTable, livetime: LivetimeTable) -> RankedEvents:
        """Return the events of the `windows` that passed the screen.

        Where both detectors passed, the one with the higher score is the primary first. If its
        candidate exceeds its background, the other is not searched, which halves the latency.
        """
        events, buffer = RankedEvents(), self._buffer
        scores = buffer.scores[buffer.get_slots(windows.detector_indices, windows.steps)]
        windows = windows.select(np.lexsort((windows.detector_indices, -scores, windows.steps)))
        is_first = np.diff(windows.steps, prepend=-1) != 0
        finished_steps = self._search_primaries(windows.select(is_first), livetime, events)
        if not is_first.all():
            is_remaining = ~is_first & ~np.isin(windows.steps, finished_steps)
            self._search_primaries(windows.select(is_remaining), livetime, events)
        return events

    def _search_primaries(
        self, windows: WindowTable, livetime: LivetimeTable, events: RankedEvents
    ) -> list[int]:
        """Add to `events`, and return the steps whose candidate exceeds its background."""
        finished_steps = []
        for batch in iterate_tiles(self._xp, len(windows), *_SELECTION_TILE_SIZES):
            selected = windows.select(batch)
            segments = self._bank_search.transform_windows(self._buffer, selected)
            template_ids, log_priors = self._bank_search.select_templates(segments)
            for tile in iterate_tiles(self._xp, len(selected), *_FILTER_TILE_SIZES):
                finished_steps += self._filter_primaries(
                    selected.select(tile), template_ids[tile], log_priors[tile], livetime, events
                )
        return finished_steps

    def _filter_primaries(
        self,
        windows: WindowTable,
        template_ids: np.ndarray,
        log_priors: np.ndarray,
        livetime: LivetimeTable,
        events: RankedEvents,
    ) -> list[int]:
        buffer, screen, bank = self._buffer, self._screen, self._bank_search.bank
        templates = expand_conjugate_templates(bank, template_ids, buffer)
        triggers = find_single_triggers(
            buffer, screen, bank, windows, template_ids, log_priors, templates
        )
        is_loud = triggers.capped_snrs.max(axis=1) >= RANKING.primary_snr_threshold
        livetime = livetime.select(livetime.steps.searchsorted(windows.steps))
        is_coincident = livetime.has_window.all(axis=1)
        statistics = self._add_singles(triggers.select(is_loud), is_coincident[is_loud], events)
        if not len(rows := np.flatnonzero(is_loud & is_coincident)):
            return []
        primary = triggers.select(rows)
        if len(rows) < len(triggers):
            templates = templates[self._xp.asarray(rows)]
        search = CoincidenceSearch(buffer, screen, bank, self._antenna_terms, primary, templates)
        candidates, slides, exceeds_background = search.find_events()
        statistics, slide_counts = statistics[is_coincident[is_loud]], livetime.slide_counts[rows]
        for row, candidate in candidates.items():
            statistic, slide_count = float(statistics[row]), int(slide_counts[row])
            candidate = replace(candidate, primary_statistic=statistic, slide_count=slide_count)
            events.candidates.append((candidate, int(primary.steps[row])))
        events.background.append(slides)
        return primary.steps[exceeds_background].tolist()

    def _add_singles(
        self, singles: SingleTriggerTable, is_coincident: np.ndarray, events: RankedEvents
    ) -> np.ndarray:
        """Add the one-detector events of `singles` to `events`, and return their statistics."""
        log_likelihoods, steps = singles.log_likelihoods, singles.steps
        statistics, best = log_sum_exp(log_likelihoods, axis=1), log_likelihoods.argmax(axis=1)
        payload_indices = np.full(len(singles), NO_PAYLOAD)
        for row in np.flatnonzero(~is_coincident | (statistics >= LOUD_STATISTIC)).tolist():
            peaks = singles.get_detector_trigger(self._buffer, row, best[row])
            template_id = int(singles.template_ids[row, best[row]])
            candidate = Candidate(float(statistics[row]), template_id, peaks)
            if is_coincident[row]:
                payload_indices[row] = len(events.singles)
                events.singles.append(candidate)
            else:
                events.candidates.append((candidate, int(steps[row])))
        slide_ids = self._single_slide_ids[singles.detector_indices]
        times = singles.get_times(best)[:, None].repeat(2, axis=1)
        events.background.append(EventTable(steps, slide_ids, statistics, times, payload_indices))
        return statistics
