"""Which steps get a new PSD, which are whitened with which filter, and which end a window.

All of that follows from the times of the data alone. So the host computes it first, as tables of
slots, and the device then runs every stage without waiting for a result.

Nothing older than two minutes is stored, so after that long a restart changes no sample.
"""

from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from chirpwatch.kernels.constants import SAMPLE_RATE, SAMPLES_PER_STEP
from chirpwatch.kernels.drift import DRIFT_STEP_COUNT
from chirpwatch.kernels.fir import HIGH_PASS_TAP_COUNT
from chirpwatch.kernels.psd import MAX_PERIODOGRAM_COUNT, PERIODOGRAM_LENGTH
from chirpwatch.kernels.whitening import WHITENING_TAP_COUNT
from chirpwatch.stream.conditioning.strain_buffer import NO_DATA_SLOT, WhitenedStrainBuffer
from chirpwatch.stream.conditioning.validation import StrainSegment
from chirpwatch.stream.core.geometry import TICKS_PER_STEP
from chirpwatch.stream.core.segment_tracker import ANALYZED, WARMING_UP, StateSegment
from chirpwatch.stream.core.tables import WindowTable

MIN_PERIODOGRAM_COUNT = 13
"""Overlapping periodograms in 8 s. A PSD from fewer costs too much SNR."""

MAX_GAP_STEPS_WITHOUT_PSD_RESET = 16
"""Across a gap no longer than this, such as a lost frame, the PSD is kept."""

PSD_UPDATE_STEPS, EARLY_PSD_UPDATE_STEPS, EARLY_PERIODOGRAM_COUNT = 16, 4, 32
"""A PSD of fewer than EARLY_PERIODOGRAM_COUNT improves quickly, so it is updated more often."""

WHITENING_MEMORY_STEPS = MAX_PERIODOGRAM_COUNT + DRIFT_STEP_COUNT + 3 * PSD_UPDATE_STEPS
"""No older step affects the whitened strain: the drift's oldest power, its PSD, and a margin."""

HIGH_PASS_STEPS = HIGH_PASS_TAP_COUNT // SAMPLES_PER_STEP + 1
PERIODOGRAM_STEPS = PERIODOGRAM_LENGTH // SAMPLES_PER_STEP
WHITENING_STEPS = WHITENING_TAP_COUNT // SAMPLES_PER_STEP + 1
WINDOW_STEPS = SAMPLE_RATE // SAMPLES_PER_STEP
"""The consecutive steps that each stage reads, for one step of its output."""

# Steps from the start of contiguous data to each stage's first output.
_FIRST_PERIODOGRAM = HIGH_PASS_STEPS + PERIODOGRAM_STEPS - 2
_FIRST_WHITENED = HIGH_PASS_STEPS + WHITENING_STEPS - 2
_FIRST_WINDOW = _FIRST_WHITENED + WINDOW_STEPS - 1
_INPUT_AGES = np.arange(WHITENING_STEPS)[::-1]


@dataclass(frozen=True)
class Schedule:
    """The work of one chunk. `tables` are int32, and a stage with no work has none.

    For each new step
        input_slots: (n, WHITENING_STEPS) the steps up to it.
    For each new PSD
        periodogram_slots: (p, MAX_PERIODOGRAM_COUNT), of which `periodogram_counts` (p,) are data.
        new_filter_slots: (p,) where its filter goes.
    For each step to whiten, which after the first PSD includes steps of earlier chunks
        whitening_slots: (w, WHITENING_STEPS) the steps up to it.
        filter_slots: (w, 2) its filter, and that of the step that was whitened before it.
        power_slots: (w,) where its inspiral power goes.
        is_initial: (w,) whether it is data that the first PSD was made from.
        gain_power_slots, gain_power_counts: (w,) the newest power in its gain, and their number.
    For each of `windows`
        window_slots: (v, WINDOW_STEPS).
    """

    tables: dict[str, np.ndarray]
    windows: WindowTable
    state_segments: list[StateSegment]


@dataclass
class _PsdState:
    """What is reset at a lock loss or a long gap. Filters are counted from the start."""

    periodogram_steps: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    has_filter: bool = False
    last_used_filter: int | None = None
    power_count: int = 0


@dataclass
class _DetectorState:
    """`start_step` begins the contiguous data that ends with `last_step`."""

    start_step: int = 0
    last_step: int = 0
    sample_rate: int = 0
    has_window: bool = False
    newest_filter: int = 0
    newest_power: int = 0
    psd: _PsdState = field(default_factory=_PsdState)


class Scheduler:
    """Makes each chunk's `Schedule`, and keeps the host's part of `buffer` up to date."""

    def __init__(self, buffer: WhitenedStrainBuffer) -> None:
        self._buffer = buffer
        self._states = [_DetectorState() for _ in buffer.detectors]
        self.power_slot_count = len(buffer.detectors) * buffer.step_capacity
        """The detectors' powers alternate in one ring."""

    def schedule(self, segments: list[StrainSegment]) -> Schedule:
        """Return the work for `segments`, which follow those of the previous call."""
        parts: dict[str, list[np.ndarray]] = defaultdict(list)
        windows, state_segments = [], []
        for segment in segments:
            detector_index = self._buffer.detectors.index(segment.detector)
            tables, steps = self._schedule_segment(detector_index, segment)
            for name, table in tables.items():
                parts[name].append(table)
            windows.append(WindowTable(np.full(len(steps), detector_index), steps))
            start = (segment.first_step - 1) * TICKS_PER_STEP
            end = segment.last_step * TICKS_PER_STEP
            ready = end - len(steps) * TICKS_PER_STEP
            for first, last, state in ((start, ready, WARMING_UP), (ready, end, ANALYZED)):
                if first < last:
                    state_segments.append(StateSegment(segment.detector, first, last, state))
        tables = {name: np.concatenate(parts[name], dtype=np.int32) for name in sorted(parts)}
        return Schedule(tables, WindowTable.concatenate(windows), state_segments)

    def _schedule_segment(
        self, detector_index: int, segment: StrainSegment
    ) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """Return the segment's rows of the tables, and the steps of its windows."""
        state, buffer = self._states[detector_index], self._buffer
        gap_steps = segment.first_step - state.last_step - 1
        if segment.follows_lock_loss or gap_steps > MAX_GAP_STEPS_WITHOUT_PSD_RESET:
            state.psd = _PsdState()
        if gap_steps or segment.follows_lock_loss or segment.sample_rate != state.sample_rate:
            state.start_step, state.has_window = segment.first_step, False
        state.last_step, state.sample_rate = segment.last_step, segment.sample_rate

        steps = np.arange(segment.first_step, segment.last_step + 1)
        tables = {"input_slots": buffer.get_slots(detector_index, steps[:, None] - _INPUT_AGES)}
        buffer.flags[tables["input_slots"][:, -1]] = segment.flags
        had_filter, previous_filter = state.psd.has_filter, state.newest_filter
        update_steps = self._schedule_psds(detector_index, steps, tables)
        first_whitened = state.start_step + _FIRST_WHITENED
        if not state.psd.has_filter or segment.last_step < first_whitened:
            return tables, steps[:0]

        # The first PSD also whitens the data that it was made from, all with one gain.
        ready_step = max(first_whitened, segment.first_step if had_filter else update_steps[0])
        steps = np.arange(ready_step if had_filter else first_whitened, segment.last_step + 1)
        update_counts = update_steps.searchsorted(np.maximum(steps, ready_step), "right")
        filters = previous_filter + update_counts
        self._schedule_whitening(detector_index, steps, ready_step, filters, tables)

        first_window = max(ready_step, state.start_step + _FIRST_WINDOW)
        if first_window > segment.last_step:
            return tables, steps[:0]
        new_steps = steps if state.has_window else np.arange(first_whitened, steps[-1] + 1)
        buffer.mark_available(detector_index, new_steps, first_window)
        state.has_window, first_row = True, first_window - steps[0]
        tables["window_slots"] = tables["whitening_slots"][first_row:, -WINDOW_STEPS:]
        return tables, steps[first_row:]

    def _schedule_psds(
        self, detector_index: int, steps: np.ndarray, tables: dict[str, np.ndarray]
    ) -> np.ndarray:
        """Add the PSD tables for `steps`, and return the steps at which the PSD is updated."""
        state = self._states[detector_index]
        steps = steps[steps >= state.start_step + _FIRST_PERIODOGRAM]
        periodogram_steps = np.concatenate([state.psd.periodogram_steps, steps])
        state.psd.periodogram_steps = periodogram_steps[-MAX_PERIODOGRAM_COUNT:]
        stops = np.arange(len(periodogram_steps) - len(steps), len(periodogram_steps)) + 1
        counts = stops - periodogram_steps.searchsorted(steps - MAX_PERIODOGRAM_COUNT, "right")
        is_early = counts < EARLY_PERIODOGRAM_COUNT
        periods = np.where(is_early, EARLY_PSD_UPDATE_STEPS, PSD_UPDATE_STEPS)
        is_possible = counts >= MIN_PERIODOGRAM_COUNT
        is_due = is_possible & (steps % periods == 0)
        if not state.psd.has_filter and is_possible.any():
            is_due[is_possible.argmax()] = state.psd.has_filter = True
        if is_due.any():
            ages = np.arange(MAX_PERIODOGRAM_COUNT)
            periodogram_slots = self._buffer.get_slots(detector_index, periodogram_steps)
            slots = periodogram_slots.take(stops[is_due, None] - 1 - ages, mode="clip")
            filters = state.newest_filter + 1 + np.arange(len(slots))
            state.newest_filter += len(slots)
            tables["periodogram_slots"] = np.where(ages < counts[is_due, None], slots, NO_DATA_SLOT)
            tables["periodogram_counts"] = counts[is_due]
            tables["new_filter_slots"] = self._get_filter_slots(detector_index, filters)
        return steps[is_due]

    def _schedule_whitening(
        self,
        detector_index: int,
        steps: np.ndarray,
        ready_step: int,
        filters: np.ndarray,
        tables: dict[str, np.ndarray],
    ) -> None:
        """Add the whitening tables. The steps up to `ready_step` share that step's gain."""
        state, buffer = self._states[detector_index], self._buffer
        psd, rows = state.psd, np.arange(len(steps))
        filter_pairs = np.empty((len(steps), 2), int)
        filter_pairs[:, 0], filter_pairs[1:, 1] = filters, filters[:-1]
        filter_pairs[0, 1] = filters[0] if psd.last_used_filter is None else psd.last_used_filter
        gain_rows = np.maximum(rows, ready_step - steps[0])
        powers = (state.newest_power + 1 + rows) * len(buffer.detectors) + detector_index
        tables |= {
            "whitening_slots": buffer.get_slots(detector_index, steps[:, None] - _INPUT_AGES),
            "filter_slots": self._get_filter_slots(detector_index, filter_pairs),
            "power_slots": powers % self.power_slot_count,
            "is_initial": (steps <= ready_step) & (psd.last_used_filter is None),
            "gain_power_slots": powers[gain_rows] % self.power_slot_count,
            "gain_power_counts": np.minimum(psd.power_count + 1 + gain_rows, DRIFT_STEP_COUNT),
        }
        buffer.filter_slots[tables["whitening_slots"][:, -1]] = tables["filter_slots"][:, 0]
        state.newest_power += len(steps)
        psd.power_count += len(steps)
        psd.last_used_filter = int(filters[-1])

    def _get_filter_slots(self, detector_index: int, filters: np.ndarray) -> np.ndarray:
        capacity = self._buffer.filter_capacity
        return detector_index * capacity + filters % capacity
