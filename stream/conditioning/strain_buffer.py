"""The recent whitened strain of all detectors, for long templates, time slides and estimates."""

from collections.abc import Sequence
from types import ModuleType

import numpy as np

from chirpwatch.kernels.backend import Array
from chirpwatch.kernels.constants import SAMPLE_RATE, SAMPLES_PER_STEP, SEGMENT_DURATION
from chirpwatch.kernels.gating import apply_gate
from chirpwatch.kernels.whitening import RESPONSE_BIN_COUNT
from chirpwatch.stream.core.geometry import HISTORY_STEPS

NO_DATA_SLOT = 0
"""It holds zeros, and the lowest score."""

_NEVER = np.iinfo(np.int64).max


class WhitenedStrainBuffer:
    """A ring with a slot for each detector and step: one chunk, and HISTORY_STEPS before it.

    On the device of `xp`
        samples: (slots, SAMPLES_PER_STEP) whitened strain.
        drift_gains: (slots,) the factor, near 1, that was applied after the whitening filter.
        responses: (filter slots, RESPONSE_BIN_COUNT), from `compute_responses`.
    On the host, (slots,)
        filter_slots: the row of `responses`.
        needs_gate: whether a sample is past the gate's threshold.
        bns_ranges: the detector's binary neutron star range, in Mpc.
        flags: the data-quality flags.
        scores: the screen's, for the window that ends with the step. NaN if there is none.
        has_passed: whether that window passed the screen.
    """

    def __init__(self, detectors: Sequence[str], xp: ModuleType, max_chunk_steps: int) -> None:
        self.detectors, self.xp = list(detectors), xp
        self.step_capacity = HISTORY_STEPS + max_chunk_steps
        # A filter is designed at most every four steps, and once more after a PSD's reset.
        self.filter_capacity = self.step_capacity // 3
        slot_count = 1 + len(detectors) * self.step_capacity
        self.samples = xp.zeros((slot_count, SAMPLES_PER_STEP), np.float32)
        self.drift_gains = xp.zeros(slot_count, np.float32)
        response_shape = len(detectors) * self.filter_capacity, RESPONSE_BIN_COUNT
        self.responses = xp.zeros(response_shape, np.complex64)
        self.filter_slots = np.zeros(slot_count, np.int32)
        self.needs_gate = np.zeros(slot_count, bool)
        self.bns_ranges = np.zeros(slot_count, np.float32)
        self.flags = np.full(slot_count, frozenset(), object)
        self.scores = np.full(slot_count, -np.inf, np.float32)
        self.has_passed = np.zeros(slot_count, bool)
        self._steps = np.full(slot_count, _NEVER)
        self._available_steps = np.full(slot_count, _NEVER)

    def clear(self) -> None:
        """Make every step unreadable."""
        self._steps.fill(_NEVER)

    def get_slots(self, detector_indices: np.ndarray | int, steps: np.ndarray) -> np.ndarray:
        """Return the slots (...) that `steps` are written to. The arguments broadcast together."""
        return 1 + detector_indices * self.step_capacity + steps % self.step_capacity

    def mark_available(self, detector_index: int, steps: np.ndarray, first_window: int) -> None:
        """Let `steps` (n,) be read, each from the later of itself and step `first_window`."""
        slots = self.get_slots(detector_index, steps)
        self._steps[slots], self._available_steps[slots] = steps, np.maximum(steps, first_window)
        self.scores[slots], self.has_passed[slots] = np.nan, False

    def mark_unavailable(self, slots: np.ndarray) -> None:
        """Let `slots` (n,) be read as gaps."""
        self._steps[slots] = _NEVER

    def find_slots(
        self, detector_indices: np.ndarray | int, steps: np.ndarray, now: np.ndarray | int
    ) -> np.ndarray:
        """Return the slots of `steps`, or NO_DATA_SLOT for those unavailable at step `now`.

        The buffer also has the chunk's steps after `now`. Every read uses this method, so that the
        chunk's length changes no result. The arguments broadcast to the result's shape.
        """
        slots = self.get_slots(detector_indices, steps)
        return slots * ((self._steps[slots] == steps) & (self._available_steps[slots] <= now))

    def gather_samples(self, slots: Array) -> Array:
        """Return the strain (n, k * SAMPLES_PER_STEP) of `slots` (n, k)."""
        return self.samples.take(self.xp.asarray(slots), axis=0).reshape(len(slots), -1)

    def get_gated_strain(
        self, detector_indices: np.ndarray, last_steps: np.ndarray, step_counts: np.ndarray | int
    ) -> Array:
        """Return the last `step_counts` steps up to each of `last_steps` (n,), as (n, samples).

        Shorter rows start with zeros, and gaps are zeros. Each row is gated on its own, everywhere
        but in its last second, which is the window under test.
        """
        ages, now = np.arange(np.max(step_counts))[::-1], last_steps[:, None]
        slots = self.find_slots(detector_indices[:, None], now - ages, now)
        slots *= ages < np.reshape(step_counts, (-1, 1))
        strain = self.gather_samples(slots)
        if self.needs_gate[slots[:, : -SAMPLE_RATE // SAMPLES_PER_STEP]].any():
            apply_gate(strain, slice(-SAMPLE_RATE, None))
        return strain

    def get_responses(self, slots: np.ndarray, seconds: int = SEGMENT_DURATION) -> Array:
        """Return the whitening responses (n, bins) of `slots`, in steps of 1/`seconds` Hz."""
        filter_slots, device_slots = self.xp.asarray(np.array([self.filter_slots[slots], slots]))
        responses = self.responses[:, :: SEGMENT_DURATION // seconds][filter_slots]
        return responses * self.drift_gains[device_slots][:, None]

    def find_latest_slot(self, detector_index: int, now: int) -> int:
        """Return the slot of the detector's last step available at `now`, or NO_DATA_SLOT."""
        slots = self.find_slots(detector_index, now - np.arange(HISTORY_STEPS), now)
        return int(slots[(slots != NO_DATA_SLOT).argmax()])
