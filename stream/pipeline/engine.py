"""The engine: chunks of strain in, candidates and their background out.

A live step and hours of archive differ only in the chunk's length. The engine knows nothing of
sources, clocks, false-alarm rates or records, and imports only NumPy, SciPy and Numba.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from chirpwatch.kernels.backend import get_device_module
from chirpwatch.models.inference.model import Model
from chirpwatch.stream.conditioning.chunks import Chunk
from chirpwatch.stream.conditioning.conditioner import StrainConditioner
from chirpwatch.stream.core.geometry import TIME_SLIDE_COUNT, get_final_step
from chirpwatch.stream.core.gps_time import to_ticks
from chirpwatch.stream.core.segment_tracker import StateSegment
from chirpwatch.stream.core.tables import NO_PAYLOAD, Candidate, EventTable, LivetimeTable
from chirpwatch.stream.estimation.event_strain import (
    EventStrain,
    extract_event_strains,
    get_due_step,
)
from chirpwatch.stream.pipeline.window_scorer import WindowScorer
from chirpwatch.stream.search.chunk_search import (
    MatchedFilterSearch,
    RankedEvents,
    measure_livetime,
)
from chirpwatch.stream.search.clustering import Clusterer
from chirpwatch.stream.search.hierarchical_search import HierarchicalBankSearch
from chirpwatch.stream.search.ranking import RANKING
from chirpwatch.stream.search.screen import Screen
from chirpwatch.stream.search.template_bank import TemplateBank

MAX_BATCH_STEPS = {"cpu": 256, "cuda": 2048}
"""A longer chunk is processed in parts of this length, which bounds the memory."""

_CLUSTERED_STEPS = 12
"""Events of this many earlier steps can affect how a step's own are clustered."""

_SINGLE_DELAY_TICKS = to_ticks(0.1)
"""A one-detector candidate waits so long for the same merger's coincidence, which may be later."""


@dataclass
class ChunkResult:
    """What became final during a chunk.

    candidates: each with the step at which it became final, in that order. While both detectors are
        analyzed, a merger can give a coincidence and a candidate in each detector.
    background, livetime: the clustered events of the slides and of single detectors, and the time
        that they were found in, in parts that follow each other.
    event_strains: those of this chunk's or earlier candidates whose data is now complete.
    state_segments: the time that was analyzed, or used to initialize the filters.
    """

    candidates: list[tuple[Candidate, int]] = field(default_factory=list)
    background: list[EventTable] = field(default_factory=list)
    livetime: list[LivetimeTable] = field(default_factory=list)
    event_strains: list[EventStrain] = field(default_factory=list)
    state_segments: list[StateSegment] = field(default_factory=list)
    window_count: int = 0
    passed_window_count: int = 0


@dataclass
class EngineState:
    """All that is carried from chunk to chunk.

    conditioner: the filters' histories, the PSDs and the recent whitened strain.
    last_finalized_step: candidates up to it were returned before a restart, and are not again.
    pending_candidates: those of `clusterer.pending`, by their payload index.
    final_candidates: those that are clustered, and whose step has not yet come.
    pending_times: the ticks of returned candidates whose strain is not yet complete.
    """

    conditioner: StrainConditioner
    last_finalized_step: int = 0
    step: int = 0
    clusterer: Clusterer = field(default_factory=Clusterer)
    pending_candidates: list[Candidate] = field(default_factory=list)
    final_candidates: list[tuple[Candidate, int]] = field(default_factory=list)
    pending_times: list[int] = field(default_factory=list)


class Engine:
    """Searches H1, L1 or both, on the device of `screen_model`.

    `threshold` replaces the one on the screen's card. An event's strain ends `post_merger_steps`
    after the step at which it is final. `ranking_fingerprint` names all that sets the statistics: a
    stored background holds for that alone.
    """

    def __init__(
        self,
        detectors: Sequence[str],
        screen_model: Model,
        bank: TemplateBank,
        threshold: float | None = None,
        post_merger_steps: int = 1,
    ) -> None:
        self.detectors = list(detectors)
        self.bank = bank
        self._post_merger_steps = post_merger_steps
        self.xp = xp = get_device_module(screen_model.device)
        self.max_batch_steps = MAX_BATCH_STEPS[screen_model.device]
        threshold = screen_model.card["metrics"]["threshold"] if threshold is None else threshold
        self.bank_search = HierarchicalBankSearch(bank, xp)
        if xp is not np:
            self.bank_search.expand_all()
        self.screen = Screen(screen_model, self.bank_search, threshold)
        self.ranking_fingerprint = (
            f"screen {screen_model.digest}, screen threshold {threshold:.6g},"
            f" screen calibration {self.screen.calibration.digest}, bank {bank.digest},"
            f" ranking {RANKING.digest}"
        )
        conditioner = StrainConditioner(detectors, xp, self.max_batch_steps)
        self.buffer, self.state = conditioner.buffer, EngineState(conditioner)
        self._scorer = WindowScorer(conditioner, self.screen)
        self._search = MatchedFilterSearch(self.buffer, self.screen, self.bank_search, xp)

    def reset(self, last_finalized_step: int = 0) -> None:
        """Reset all state. Steps up to `last_finalized_step` only initialize the state."""
        self.state.conditioner.reset()
        self.state = EngineState(self.state.conditioner, last_finalized_step)

    def process_chunk(self, chunk: Chunk) -> ChunkResult:
        """Search `chunk`, which follows the previous one. Its length changes no result."""
        result = ChunkResult()
        for batch in chunk.split(self.state.step, self.max_batch_steps):
            events = self._search_batch(batch, result) if batch.segments else RankedEvents()
            self.state.step = batch.last_step
            self._cluster_events(events, result)
            if self.state.final_candidates:
                self._release_candidates(result)
            self._extract_due_strains(result)
        return result

    def _search_batch(self, batch: Chunk, result: ChunkResult) -> RankedEvents:
        schedule, scores = self._scorer.score_segments(batch.segments)
        result.state_segments += schedule.state_segments
        windows = schedule.windows
        has_passed = self.screen.select_windows(self.buffer, windows, scores)
        is_searched = windows.steps > self.state.last_finalized_step - _CLUSTERED_STEPS
        if not is_searched.any():
            return RankedEvents()
        livetime = measure_livetime(self.buffer, windows.select(is_searched))
        result.livetime.append(livetime)
        passed = windows.select(is_searched & has_passed)
        result.window_count += int(is_searched.sum())
        result.passed_window_count += len(passed)
        return self._search.search_windows(passed, livetime) if len(passed) else RankedEvents()

    def _cluster_events(self, events: RankedEvents, result: ChunkResult) -> None:
        state = self.state
        if not (events.background or len(state.clusterer.pending)):
            return
        candidates = events.singles + state.pending_candidates
        pending = state.clusterer.pending
        pending.payload_indices[_find_candidate_rows(pending)] += len(events.singles)
        zero_lag = _tabulate_candidates(events.candidates, len(candidates))
        candidates += [candidate for candidate, _ in events.candidates]
        table = EventTable.concatenate([zero_lag, *events.background])
        table = table.select(np.argsort(table.steps, kind="stable"))
        final = state.clusterer.add_events(table, state.step)
        for row in _find_candidate_rows(final).tolist():
            candidate, step = candidates[final.payload_indices[row]], int(final.steps[row])
            if final.slide_ids[row]:
                step = max(step, get_final_step(candidate.time + _SINGLE_DELAY_TICKS))
                candidate = replace(candidate, is_other_analyzed=True)
            if step > state.last_finalized_step:
                state.final_candidates.append((candidate, step))
        result.background.append(final.select(final.slide_ids != 0))
        pending = state.clusterer.pending
        rows = _find_candidate_rows(pending)
        state.pending_candidates = [candidates[index] for index in pending.payload_indices[rows]]
        pending.payload_indices[rows] = np.arange(len(rows))

    def _release_candidates(self, result: ChunkResult) -> None:
        state = self.state
        ordered = sorted(state.final_candidates, key=lambda item: (item[1], item[0].time))
        released = [item for item in ordered if item[1] <= state.step]
        state.final_candidates = ordered[len(released) :]
        result.candidates += released
        times = {candidate.time for candidate, _ in released}
        state.pending_times = sorted(times.union(state.pending_times))

    def _extract_due_strains(self, result: ChunkResult) -> None:
        state, steps = self.state, self._post_merger_steps
        if times := [
            time for time in state.pending_times if get_due_step(time, steps) <= state.step
        ]:
            result.event_strains += extract_event_strains(self.buffer, times, steps)
            state.pending_times = state.pending_times[len(times) :]


def _find_candidate_rows(events: EventTable) -> np.ndarray:
    """The rows of `events` whose payload is a `Candidate`."""
    is_single = (events.slide_ids > TIME_SLIDE_COUNT) & (events.payload_indices != NO_PAYLOAD)
    return np.flatnonzero(is_single | (events.slide_ids == 0))


def _tabulate_candidates(candidates: list[tuple[Candidate, int]], first_index: int) -> EventTable:
    """Zero lag's events, whose payload indices count from `first_index`."""
    steps = np.array([step for _, step in candidates], np.int64)
    statistics = np.array([candidate.statistic for candidate, _ in candidates], float)
    times = np.array([[candidate.time] * 2 for candidate, _ in candidates], np.int64).reshape(-1, 2)
    return EventTable(steps, 0 * steps, statistics, times, first_index + np.arange(len(steps)))
