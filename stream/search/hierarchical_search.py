"""A fast search of windows with the whole bank, to choose the templates to filter in full.

The coarse bank is searched first, and then the neighborhoods of its best templates. Short templates
take short transforms, and the longest lose their first seconds.
"""

from dataclasses import dataclass
from types import ModuleType

import numpy as np

from chirpwatch.kernels.backend import Array, get_array_module, iterate_tiles, to_host
from chirpwatch.kernels.constants import HIGH_FREQUENCY_CUTOFF, SAMPLE_RATE
from chirpwatch.kernels.matched_filter import compute_band_spectrum, compute_peak_snrs_squared
from chirpwatch.stream.conditioning.strain_buffer import WhitenedStrainBuffer
from chirpwatch.stream.core.geometry import (
    MAX_MERGER_AGE_SECONDS,
    MIN_MERGER_AGE_SECONDS,
    STEPS_PER_SECOND,
)
from chirpwatch.stream.core.tables import WindowTable
from chirpwatch.stream.search.ranking import RANKING
from chirpwatch.stream.search.template_bank import TemplateBank

SEARCHED_SECONDS = 4

COARSE_MAX_FREQUENCY = HIGH_FREQUENCY_CUTOFF // 2
"""Hz. The coarse bank only selects neighborhoods, and little of the SNR lies higher."""

_BIN_SECONDS = (1, 2, SEARCHED_SECONDS)
_IN_BAND_FRACTION = 0.45
"""The part of a template's duration that lies above 24 Hz, and holds nearly all its SNR."""

_TIME_SHIFT_SECONDS = 1 / 8
"""Segments are rotated earlier by this, so that the interpolation of a peak never wraps around."""


@dataclass(frozen=True)
class SegmentSpectra:
    """The strain before n windows, as `compute_peak_snrs_squared` takes it for each duration."""

    spectra: list[Array]
    response_powers: Array

    def __len__(self) -> int:
        return len(self.response_powers)


def _sum_by_hertz(spectra: Array, seconds: int) -> Array:
    """Return the power of `spectra` (n, bins) of segments of `seconds`, summed over each 1 Hz."""
    xp = get_array_module(spectra)
    squares = xp.square(xp.ascontiguousarray(spectra).view(np.float32))
    # A sum over so short an axis is slow on both devices.
    sums = squares.reshape(-1, 2 * seconds) @ xp.ones(2 * seconds, np.float32)
    return sums.reshape(len(spectra), -1)


class _DurationBin:
    """The `count` templates that share a segment length. Each is expanded when it is first needed.

    Rows are filled in that order, so a short search touches few pages of memory.
    """

    def __init__(self, bank: TemplateBank, count: int, seconds: int, xp: ModuleType) -> None:
        self._bank, self._xp, self.seconds = bank, xp, seconds
        bin_count = seconds * HIGH_FREQUENCY_CUTOFF
        self.conjugates = xp.empty((count, bin_count), np.complex64)
        self.powers = xp.empty((count, HIGH_FREQUENCY_CUTOFF), np.float32)
        self._rows, self._row_count = np.full(len(bank.durations), -1, np.int32), 0
        phases = 2 * np.pi * _TIME_SHIFT_SECONDS * np.arange(bin_count) / seconds
        self.time_shift = xp.asarray(np.exp(1j * phases), np.complex64)

    def expand(self, template_ids: np.ndarray) -> np.ndarray:
        """Return the rows of `template_ids` (n,), and expand those that have none."""
        if (rows := self._rows[template_ids]).min(initial=0) >= 0:
            return rows
        xp, max_duration = self._xp, self.seconds - MAX_MERGER_AGE_SECONDS
        new_ids = np.unique(template_ids[rows < 0])
        for tile in iterate_tiles(xp, len(new_ids), 32, 4096):
            templates = self._bank.compute_spectra(new_ids[tile], self.seconds, max_duration, xp)
            start, stop = self._row_count, self._row_count + len(templates)
            xp.conjugate(templates, out=self.conjugates[start:stop])
            self.powers[start:stop] = _sum_by_hertz(templates, self.seconds)
            self._rows[new_ids[tile]], self._row_count = np.arange(start, stop), stop
        return self._rows[template_ids]


class HierarchicalBankSearch:
    """Scores are log posteriors: half the peak's squared SNR, plus the template's log prior."""

    def __init__(self, bank: TemplateBank, xp: ModuleType = np) -> None:
        self.bank, self._xp = bank, xp
        max_durations = np.array(_BIN_SECONDS[:-1]) - MAX_MERGER_AGE_SECONDS
        bin_indices = np.searchsorted(max_durations, _IN_BAND_FRACTION * bank.durations)
        self._bin_indices = bin_indices.astype(np.int8)
        self._bins = [
            _DurationBin(bank, int(np.count_nonzero(bin_indices == index)), seconds, xp)
            for index, seconds in enumerate(_BIN_SECONDS)
        ]

    def expand_all(self) -> None:
        """Expand every template now. A short search on a CPU needs only a few neighborhoods."""
        self._group_by_bin(np.arange(len(self.bank.durations)))

    def transform_segments(self, whitened: Array, responses: Array) -> SegmentSpectra:
        """Prepare SEARCHED_SECONDS of gated strain (n, samples), and its responses on that grid."""
        spectra, conjugates = [], responses.conj()
        for duration_bin in self._bins:
            spectrum = compute_band_spectrum(whitened[:, -duration_bin.seconds * SAMPLE_RATE :])
            spectrum *= conjugates[:, :: SEARCHED_SECONDS // duration_bin.seconds]
            spectrum *= duration_bin.time_shift
            spectra.append(spectrum)
        response_powers = _sum_by_hertz(responses, SEARCHED_SECONDS) / SEARCHED_SECONDS
        return SegmentSpectra(spectra, response_powers)

    def transform_windows(
        self, buffer: WhitenedStrainBuffer, windows: WindowTable
    ) -> SegmentSpectra:
        """Return the spectra of the gated strain before `windows`."""
        step_count = SEARCHED_SECONDS * STEPS_PER_SECOND
        whitened = buffer.get_gated_strain(windows.detector_indices, windows.steps, step_count)
        slots = buffer.get_slots(windows.detector_indices, windows.steps)
        return self.transform_segments(whitened, buffer.get_responses(slots, SEARCHED_SECONDS))

    def score_coarse_templates(
        self, segments: SegmentSpectra, template_ids: np.ndarray, min_age_seconds: float
    ) -> np.ndarray:
        """Return the scores (n, k) of the same `template_ids` (k,) in each of the n `segments`."""
        (columns, rows_by_bin), pairs = self._group_by_bin(template_ids), []
        for rows in rows_by_bin:
            # A template filters all segments in turn, while it is in the cache.
            bin_pairs = np.empty((len(rows), len(segments), 2), np.int32)
            bin_pairs[..., 0] = rows[:, None]
            bin_pairs[..., 1] = np.arange(len(segments))
            pairs.append(bin_pairs.reshape(-1, 2))
        snrs_squared = self._filter_pairs(segments, pairs, COARSE_MAX_FREQUENCY, min_age_seconds)
        scores = np.empty((len(template_ids), len(segments)), np.float32)
        scores[columns] = snrs_squared.reshape(scores.shape) / 2
        return (scores + self.bank.log_priors[template_ids, None]).T

    def score_neighborhoods(
        self,
        segments: SegmentSpectra,
        segment_indices: np.ndarray,
        neighborhoods: np.ndarray,
        min_age_seconds: float,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return template ids and scores (m, k), for `neighborhoods` (m, ...) of m segments.

        A template that occurs more than once in a row scores minus infinity at its repetitions.
        """
        template_ids = np.sort(neighborhoods.reshape(len(neighborhoods), -1))
        flat_indices = np.flatnonzero(np.diff(template_ids, prepend=-1))
        order, rows_by_bin = self._group_by_bin(template_ids.take(flat_indices))
        flat_indices, pairs = flat_indices[order], np.empty((len(order), 2), np.int32)
        pairs[:, 0] = np.concatenate(rows_by_bin)
        pairs[:, 1] = segment_indices[flat_indices // template_ids.shape[1]]
        by_bin = np.split(pairs, np.cumsum([len(rows) for rows in rows_by_bin[:-1]]))
        snrs_squared = self._filter_pairs(segments, by_bin, HIGH_FREQUENCY_CUTOFF, min_age_seconds)
        scores = np.full(template_ids.shape, -np.inf, np.float32)
        scores.put(flat_indices, snrs_squared / 2)
        return template_ids, scores + self.bank.log_priors[template_ids]

    def select_templates(self, segments: SegmentSpectra) -> tuple[np.ndarray, np.ndarray]:
        """Return each segment's best template ids (n, k), and log priors.

        The best comes first. Where a bank has too few, repetitions have a prior of zero.
        """
        neighborhoods, min_age = self.bank.neighbor_template_ids, MIN_MERGER_AGE_SECONDS
        coarse_scores = self.score_coarse_templates(segments, neighborhoods[:, 0], min_age)
        best = neighborhoods[np.argsort(-coarse_scores)[:, : RANKING.neighborhood_count]]
        rows = np.arange(len(segments))
        template_ids, scores = self.score_neighborhoods(segments, rows, best, min_age)
        selected = rows[:, None], np.argsort(-scores)[:, : RANKING.selected_template_count]
        log_priors = self.bank.log_priors[template_ids[selected]]
        return template_ids[selected], np.where(scores[selected] == -np.inf, -np.inf, log_priors)

    def _group_by_bin(self, template_ids: np.ndarray) -> tuple[np.ndarray, list[np.ndarray]]:
        """Return the order (n,) that sorts `template_ids` by duration bin, and each bin's rows."""
        bin_indices = self._bin_indices[template_ids]
        return bin_indices.argsort(kind="stable"), [
            duration_bin.expand(template_ids[bin_indices == index])
            for index, duration_bin in enumerate(self._bins)
        ]

    def _filter_pairs(
        self,
        segments: SegmentSpectra,
        pairs_by_bin: list[np.ndarray],
        max_frequency: int,
        min_age_seconds: float,
    ) -> np.ndarray:
        """Return the peak squared SNRs of each bin's (template row, segment) pairs, in order."""
        all_pairs = self._xp.asarray(np.concatenate(pairs_by_bin))
        out, start = self._xp.empty(len(all_pairs), np.float32), 0
        by_bin = zip(self._bins, segments.spectra, pairs_by_bin, strict=True)
        for duration_bin, spectra, pairs in by_bin:
            rows = slice(start, start := start + len(pairs))
            end = duration_bin.seconds - _TIME_SHIFT_SECONDS
            compute_peak_snrs_squared(
                duration_bin.conjugates,
                duration_bin.powers,
                spectra,
                segments.response_powers,
                all_pairs[rows],
                max_frequency,
                (end - MAX_MERGER_AGE_SECONDS, end - min_age_seconds),
                out[rows],
            )
        return to_host(out)
