"""The data quality that conditioning finds: loud samples, stopbands and changes of noise level."""

import logging
from dataclasses import replace

import numpy as np

from chirpwatch.kernels.gating import GATE_THRESHOLD
from chirpwatch.kernels.psd import FREQUENCIES, SEARCH_BINS
from chirpwatch.stream.conditioning.schedule import Schedule
from chirpwatch.stream.conditioning.strain_buffer import WhitenedStrainBuffer
from chirpwatch.stream.core.geometry import TICKS_PER_STEP
from chirpwatch.stream.core.segment_tracker import ANALYZED, StateSegment

logger = logging.getLogger(__name__)

BAND_LIMITED_FLAG, LEVEL_CHANGE_FLAG = "band_limited", "noise_level_change"
BAND_MISSING = "search band filtered out"
"""The cause of a gap in which less than _MIN_BANDWIDTH of 30 to 300 Hz is left."""

_MIN_BANDWIDTH = 40
_FREQUENCIES = FREQUENCIES[SEARCH_BINS]
_BIN_WIDTH = _FREQUENCIES[1] - _FREQUENCIES[0]
_IS_ESSENTIAL = (_FREQUENCIES >= 30) & (_FREQUENCIES <= 300)
_IS_EXPECTED = (_FREQUENCIES >= 26) & (_FREQUENCIES <= 400)
"""Unfiltered strain at every supported sample rate has these frequencies."""

_FULL_BAND, _LIMITED_BAND, _MISSING_BAND = range(3)
_OUTCOMES = {
    _LIMITED_BAND: f"the rest is analyzed, with the flag {BAND_LIMITED_FLAG}",
    _MISSING_BAND: "too little of the band is left to analyze",
}


class QualityMonitor:
    """Writes the device's summaries into the host's part of `buffer`, and logs at `log_level`."""

    def __init__(self, buffer: WhitenedStrainBuffer, log_level: int) -> None:
        self._buffer, self._log_level = buffer, log_level
        self._filter_ranges = np.zeros(len(buffer.responses), np.float32)
        self._band_states = np.full(len(buffer.responses), _FULL_BAND)
        self._logged_states: dict[str, int] = {}

    def reset(self) -> None:
        """Log the next stopband even if it has been logged before."""
        self._logged_states.clear()

    def store_summaries(
        self, schedule: Schedule, summaries: np.ndarray
    ) -> tuple[Schedule, np.ndarray | slice]:
        """Return `schedule` less the windows that cannot be analyzed, and the rows that remain.

        `summaries` are from `StrainConditioner.run`. Each new filter has its range and its stopband
        mask. Then follow the whitened steps' peak amplitudes, gains and level changes.
        """
        buffer, tables = self._buffer, schedule.tables
        if "new_filter_slots" in tables:
            slots = tables["new_filter_slots"]
            rows, summaries = np.split(summaries, [len(slots) * (1 + len(_FREQUENCIES))])
            self._store_filters(slots, rows.reshape(len(slots), -1))
        if "whitening_slots" not in tables:
            return schedule, slice(None)
        slots, filter_slots = tables["whitening_slots"][:, -1], tables["filter_slots"][:, 0]
        peaks, gains, has_changed = summaries.reshape(3, -1)
        buffer.needs_gate[slots] = peaks > GATE_THRESHOLD
        buffer.bns_ranges[slots] = gains * self._filter_ranges[filter_slots]
        band_states = self._band_states[filter_slots]
        if not (has_changed.any() or band_states.any()):
            return schedule, slice(None)
        buffer.flags[slots[has_changed > 0]] |= frozenset([LEVEL_CHANGE_FLAG])
        buffer.flags[slots[band_states != _FULL_BAND]] |= frozenset([BAND_LIMITED_FLAG])
        if not len(rejected_slots := slots[band_states == _MISSING_BAND]):
            return schedule, slice(None)
        return self._reject_steps(schedule, rejected_slots)

    def _store_filters(self, slots: np.ndarray, summaries: np.ndarray) -> None:
        self._filter_ranges[slots], is_stopband = summaries[:, 0], summaries[:, 1:] > 0
        bandwidths = _BIN_WIDTH * (~is_stopband & _IS_ESSENTIAL).sum(axis=1)
        is_limited = (is_stopband & _IS_EXPECTED).any(axis=1)
        self._band_states[slots] = np.where(bandwidths < _MIN_BANDWIDTH, _MISSING_BAND, is_limited)
        for row in np.flatnonzero(is_limited).tolist():
            detector = self._buffer.detectors[slots[row] // self._buffer.filter_capacity]
            state = self._band_states[slots[row]]
            if state > self._logged_states.get(detector, _FULL_BAND):
                self._logged_states[detector] = state
                message = "%s: the strain has no power at %s Hz, as if filtered or upsampled; %s"
                stopbands = _format_stopbands(is_stopband[row])
                logger.log(self._log_level, message, detector, stopbands, _OUTCOMES[state])

    def _reject_steps(self, schedule: Schedule, slots: np.ndarray) -> tuple[Schedule, np.ndarray]:
        buffer, windows = self._buffer, schedule.windows
        buffer.mark_unavailable(slots)
        is_valid = ~np.isin(buffer.get_slots(windows.detector_indices, windows.steps), slots)
        segments = [segment for segment in schedule.state_segments if segment.state != ANALYZED]
        for row, end in enumerate((windows.steps * TICKS_PER_STEP).tolist()):
            detector = buffer.detectors[windows.detector_indices[row]]
            state = ANALYZED if is_valid[row] else BAND_MISSING
            segments.append(StateSegment(detector, end - TICKS_PER_STEP, end, state))
        segments.sort(key=lambda segment: segment.start)
        schedule = replace(schedule, windows=windows.select(is_valid), state_segments=segments)
        return schedule, is_valid


def _format_stopbands(is_stopband: np.ndarray) -> str:
    """Return the frequency ranges in Hz, such as "20-44 and 262-480"."""
    edges = np.flatnonzero(np.diff(is_stopband, prepend=False, append=False)).reshape(-1, 2)
    return " and ".join(f"{low:g}-{high:g}" for low, high in _FREQUENCIES[edges - np.arange(2)])
