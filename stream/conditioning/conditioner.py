"""Validated strain to whitened strain: resampling, high-pass, PSDs, whitening and drift."""

import logging
from collections.abc import Sequence
from types import ModuleType

import numpy as np

from chirpwatch.kernels import drift, psd, whitening
from chirpwatch.kernels.backend import Array, iterate_tiles
from chirpwatch.kernels.constants import SAMPLES_PER_STEP
from chirpwatch.kernels.fir import compute_transfer, design_high_pass, filter_steps, resample
from chirpwatch.stream.conditioning.chunks import ChunkAssembler
from chirpwatch.stream.conditioning.quality_monitor import QualityMonitor
from chirpwatch.stream.conditioning.schedule import (
    HIGH_PASS_STEPS,
    PERIODOGRAM_STEPS,
    WHITENING_STEPS,
    Scheduler,
)
from chirpwatch.stream.conditioning.strain_buffer import NO_DATA_SLOT, WhitenedStrainBuffer
from chirpwatch.stream.core.geometry import TICKS_PER_STEP
from chirpwatch.stream.core.segment_tracker import SegmentTracker
from chirpwatch.stream.core.strain import Gap, StrainBlock
from chirpwatch.stream.core.tables import WindowTable

INITIAL_PSD_BIAS = 1.09
"""The first PSD leaves this much more power in later noise than in the data that estimated it."""

_CPU_TILE_STEPS = 16

Tables = dict[str, Array]
"""A `Schedule`'s tables, on the device."""


class StrainConditioner:
    """Fills `buffer`, for chunks whose data spans at most `max_chunk_steps`.

    For each chunk, `scheduler.schedule` runs on the host, `run` on the device of `xp`, and
    `monitor.store_summaries` on the host again. The device's arrays are allocated once.
    """

    def __init__(
        self,
        detectors: Sequence[str],
        xp: ModuleType,
        max_chunk_steps: int,
        log_level: int = logging.WARNING,
    ) -> None:
        self.buffer = buffer = WhitenedStrainBuffer(detectors, xp, max_chunk_steps)
        self.scheduler, self._xp = Scheduler(buffer), xp
        self.monitor = QualityMonitor(buffer, log_level)
        slot_count, filter_count = len(buffer.samples), len(buffer.responses)
        self._high_pass = compute_transfer(xp.asarray(design_high_pass()[None]))
        self._resampled, self._high_passed = xp.zeros((2, slot_count, SAMPLES_PER_STEP), np.float32)
        tile_count, tile_size = psd.TILE_SHAPE
        self._periodograms = xp.zeros((tile_count, slot_count, tile_size), np.float32)
        self._periodograms[:, NO_DATA_SLOT] = np.inf
        transfer_length = WHITENING_STEPS * SAMPLES_PER_STEP // 2 + 1
        self._transfers = xp.zeros((filter_count, transfer_length), np.complex64)
        drift_shape = 2, filter_count, drift.DRIFT_BIN_COUNT
        self._drift_weights, self._log_gains = xp.zeros(drift_shape, np.float32)
        power_shape = 3, self.scheduler.power_slot_count
        self._powers, self._levels, self._power_ratios = xp.ones(power_shape, np.float32)
        power_offsets = len(detectors) * np.arange(drift.DRIFT_STEP_COUNT)
        self._power_offsets = xp.asarray(power_offsets, np.int32)
        self._power_biases = xp.asarray([1, INITIAL_PSD_BIAS], np.float32)

    def commit_memory(self) -> None:
        """Write to every page of the rings, which a live run would take 20 minutes to fill."""
        buffer_rings = self.buffer.samples, self.buffer.responses
        stage_rings = self._resampled, self._high_passed, self._periodograms, self._transfers
        for ring in buffer_rings + stage_rings:
            ring *= 1

    def reset(self) -> None:
        """Discard all data, so that the next chunk may be of any time."""
        self.buffer.clear()
        self.monitor.reset()
        self.scheduler = Scheduler(self.buffer)

    def run(self, samples: Sequence[Array], sample_rates: Sequence[int], tables: Tables) -> Array:
        """Condition the segments' `samples`, and return the summaries for `monitor`.

        It never waits for the device, and a second call with the same arguments changes nothing.
        """
        self._resample_and_high_pass(samples, sample_rates, tables["input_slots"])
        xp = self._xp
        filter_summaries = self._design_filters(tables) if "new_filter_slots" in tables else []
        if "whitening_slots" not in tables:
            return xp.concatenate(filter_summaries or [xp.empty(0, np.float32)])
        whitened, slots = self._whiten_steps(tables), tables["whitening_slots"][:, -1]
        history = (tables["gain_power_slots"][:, None] - self._power_offsets) % len(self._powers)
        recent = self._powers[history], self._levels[history], self._power_ratios[history]
        gains, has_changed = drift.compute_drift_gains(*recent, tables["gain_power_counts"])
        whitened *= gains[:, None]
        self.buffer.samples[slots], self.buffer.drift_gains[slots] = whitened, gains
        peaks = xp.abs(whitened, out=whitened).max(axis=1)
        return xp.concatenate([*filter_summaries, peaks, gains, has_changed.astype(np.float32)])

    def _resample_and_high_pass(
        self, samples: Sequence[Array], sample_rates: Sequence[int], input_slots: Array
    ) -> None:
        """Store the steps and their periodograms. Those too near a gap are never read."""
        start = 0
        for segment_samples, sample_rate in zip(samples, sample_rates, strict=True):
            steps = resample(segment_samples, sample_rate).reshape(-1, SAMPLES_PER_STEP)
            self._resampled[input_slots[start : (start := start + len(steps)), -1]] = steps
        for tile in iterate_tiles(self._xp, len(input_slots), _CPU_TILE_STEPS):
            slots = input_slots[tile]
            segments = _gather_steps(self._resampled, slots[:, -HIGH_PASS_STEPS:])
            self._high_passed[slots[:, -1]] = filter_steps(segments, self._high_pass)
            segments = _gather_steps(self._high_passed, slots[:, -PERIODOGRAM_STEPS:])
            self._periodograms[:, slots[:, -1]] = psd.compute_periodograms(segments)

    def _design_filters(self, tables: Tables) -> list[Array]:
        """Store the new filters, and return each one's range and stopband mask, flattened."""
        xp, summaries = self._xp, []
        for tile in iterate_tiles(xp, len(tables["new_filter_slots"]), 1):
            slots, counts = tables["periodogram_slots"][tile], tables["periodogram_counts"][tile]
            medians = psd.compute_median_psds(self._periodograms, slots, counts)
            psds = psd.smooth_psds(medians)
            taps, slots = whitening.design_whitening_filters(psds), tables["new_filter_slots"][tile]
            self._transfers[slots] = compute_transfer(taps)
            self.buffer.responses[slots] = responses = whitening.compute_responses(taps)
            self._drift_weights[slots], self._log_gains[slots] = drift.compute_drift_weights(taps)
            ranges = whitening.compute_bns_ranges(responses)[:, None]
            is_stopband = psd.find_stopbands(medians, psds).astype(np.float32)
            summaries.append(xp.concatenate([ranges, is_stopband], axis=1).ravel())
        return summaries

    def _whiten_steps(self, tables: Tables) -> Array:
        """Return the whitened steps before their drift gain, and store their powers."""
        xp, filter_slots, power_slots = self._xp, tables["filter_slots"], tables["power_slots"]
        whitened = xp.empty((len(filter_slots), SAMPLES_PER_STEP), np.float32)
        weights = self._drift_weights[filter_slots]
        powers, levels = xp.empty((2, len(whitened)), np.float32)
        for tile in iterate_tiles(xp, len(whitened), _CPU_TILE_STEPS):
            segments = _gather_steps(self._high_passed, tables["whitening_slots"][tile])
            whitened[tile] = filter_steps(segments, self._transfers[filter_slots[tile, 0]])
            powers[tile], levels[tile] = drift.compute_step_powers(whitened[tile], weights[tile, 0])
        biases = self._power_biases[tables["is_initial"]]
        self._powers[power_slots], self._levels[power_slots] = powers * biases, levels * biases
        log_gains = self._log_gains[filter_slots]
        self._power_ratios[power_slots] = drift.compute_power_ratios(weights, log_gains)
        return whitened


def _gather_steps(ring: Array, slots: Array) -> Array:
    return ring.take(slots, axis=0).reshape(len(slots), -1)


class BlockWhitener:
    """Whitens blocks into `buffer` on the CPU, outside a search: for Virgo, or for one estimate."""

    MAX_CHUNK_STEPS = 64

    def __init__(self, detectors: Sequence[str], log_level: int = logging.WARNING) -> None:
        self.segment_tracker = SegmentTracker(log_level)
        self._assembler = ChunkAssembler(detectors)
        self._conditioner = StrainConditioner(detectors, np, self.MAX_CHUNK_STEPS, log_level)
        self.buffer = self._conditioner.buffer

    def add(self, block: StrainBlock | Gap) -> list[WindowTable]:
        """Whiten all that `block` completes, whatever the other detectors have reached.

        Return the new windows. Those of a block no longer than MAX_CHUNK_STEPS are all buffered.
        """
        self._assembler.add(block)
        chunk, windows = self._assembler.pop_chunk(block.end // TICKS_PER_STEP), []
        self.segment_tracker.add_segments(chunk.gaps)
        for part in chunk.split(chunk.last_step, self.MAX_CHUNK_STEPS):
            if segments := part.segments:
                schedule = self._conditioner.scheduler.schedule(segments)
                samples = [segment.samples for segment in segments]
                sample_rates = [segment.sample_rate for segment in segments]
                summaries = self._conditioner.run(samples, sample_rates, schedule.tables)
                schedule, _ = self._conditioner.monitor.store_summaries(schedule, summaries)
                self.segment_tracker.add_segments(schedule.state_segments)
                windows.append(schedule.windows)
        return windows
