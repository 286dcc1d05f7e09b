"""Following up primary triggers in the secondary detector, at zero lag and in every time slide.

Zero lag is slide 0, and is ranked by the same code as the others.
"""

from dataclasses import dataclass
from functools import cache
from types import ModuleType

import numpy as np

from chirpwatch.kernels.backend import Array, to_host
from chirpwatch.kernels.coincidence import (
    LAG_COUNT,
    MAX_LAG,
    compute_coherent_coefficients,
    compute_coherent_statistics,
    compute_incoherent_statistics,
    log_sum_exp,
)
from chirpwatch.kernels.constants import SNR_SAMPLE_RATE
from chirpwatch.stream.conditioning.strain_buffer import NO_DATA_SLOT, WhitenedStrainBuffer
from chirpwatch.stream.core.geometry import (
    STEPS_PER_SECOND,
    TICKS_PER_SNR_SAMPLE,
    TICKS_PER_STEP,
    TIME_SLIDE_OFFSETS,
    get_final_step,
    get_window_end,
)
from chirpwatch.stream.core.tables import Candidate, EventTable, Table, WindowTable
from chirpwatch.stream.search import ranking
from chirpwatch.stream.search.ranking import RANKING
from chirpwatch.stream.search.screen import Screen
from chirpwatch.stream.search.single_triggers import (
    SingleTriggerTable,
    filter_windows,
    make_detector_trigger,
)
from chirpwatch.stream.search.template_bank import TemplateBank

_SLIDE_AGES = TIME_SLIDE_OFFSETS * STEPS_PER_SECOND // SNR_SAMPLE_RATE
"""The steps by which each slide looks back. Its window straddles that step and two before it."""

_SLIDE_COUNTS_BY_AGE = np.bincount(_SLIDE_AGES[1:]).astype(np.float32)
_SLIDE_TICKS = (TIME_SLIDE_OFFSETS * TICKS_PER_SNR_SAMPLE).astype(np.int32)
_SCORE_AGES = np.arange(-1, _SLIDE_AGES[-1] + 4)


def _find_complete_steps(
    buffer: WhitenedStrainBuffer, steps: np.ndarray, now: np.ndarray | int
) -> np.ndarray:
    """Return whether both detectors have each three consecutive `steps` (..., n): (..., n - 2)."""
    first, second = (buffer.find_slots(index, steps, now) for index in range(2))
    has_data = (first != NO_DATA_SLOT) & (second != NO_DATA_SLOT)
    return has_data[..., :-2] & has_data[..., 1:-1] & has_data[..., 2:]


def count_usable_slides(buffer: WhitenedStrainBuffer, steps: np.ndarray) -> np.ndarray:
    """Return how many time slides have data, at ascending `steps` with both detectors' windows."""
    # If a detector has a window at a step, all of its data up to that step is available.
    history = np.arange(steps[-1], steps[0] - _SLIDE_AGES[-1] - 3, -1)
    is_complete = _find_complete_steps(buffer, history, steps[-1]).astype(np.float32)
    return np.correlate(is_complete, _SLIDE_COUNTS_BY_AGE)[steps[-1] - steps].astype(int)


@cache
def _get_slide_offsets(xp: ModuleType) -> Array:
    return xp.asarray(TIME_SLIDE_OFFSETS, np.int32)


@dataclass(frozen=True)
class _CoincTable(Table):
    """A primary's row, a slide and the best template's column, then the secondary's peak."""

    rows: np.ndarray
    slide_ids: np.ndarray
    templates: np.ndarray
    samples: np.ndarray
    snrs: np.ndarray
    chisqs: np.ndarray
    capped_snrs: np.ndarray
    statistics: np.ndarray


class CoincidenceSearch:
    """The follow-up of a batch of `primary` triggers, whose windows the other detector has too."""

    def __init__(
        self,
        buffer: WhitenedStrainBuffer,
        screen: Screen,
        bank: TemplateBank,
        antenna_terms: Array,
        primary: SingleTriggerTable,
        conjugate_templates: Array,
    ) -> None:
        """`antenna_terms` are from `compute_antenna_terms`, with each detector as the primary."""
        self._buffer, self._bank, self._primary, xp = buffer, bank, primary, buffer.xp
        self._calibration = screen.calibration
        self._secondary = WindowTable(1 - primary.detector_indices, primary.steps)
        now, log_likelihoods = primary.steps[:, None], primary.log_likelihoods
        history = now - np.arange(_SLIDE_AGES[-1] + 3)
        is_usable = _find_complete_steps(buffer, history, now).take(_SLIDE_AGES, axis=1)
        is_usable[:, 0] = True
        self._slide_counts = np.count_nonzero(is_usable, axis=1)
        durations = 1 + TIME_SLIDE_OFFSETS[-1 - is_usable[:, ::-1].argmax(axis=1)] / SNR_SAMPLE_RATE
        self._series = filter_windows(
            buffer, self._secondary, bank, primary.template_ids, conjugate_templates, durations
        )
        self._template_statistics, best = compute_incoherent_statistics(
            self._series.samples, primary.samples, log_likelihoods, _get_slide_offsets(xp)
        )
        results = xp.concatenate([self._series.sigmas[:, 0], best.reshape(-1)])

        # Each time is in two windows. The later one may lie in the future, and then has no score.
        slots = buffer.find_slots(self._secondary.detector_indices[:, None], now - _SCORE_AGES, now)
        scores = screen.get_ranking_scores(buffer, slots)
        self._scores = np.maximum(scores[:, :-1], scores[:, 1:])
        rows = np.arange(len(primary))
        ticks = primary.samples[rows, log_likelihoods.argmax(axis=1)] * TICKS_PER_SNR_SAMPLE
        first_indices = (1 + rows * self._scores.shape[1]) * TICKS_PER_STEP
        peak_ticks = (get_window_end(0) + ticks - first_indices).astype(np.int32)
        self._score_indices = -get_final_step(peak_ticks[:, None] - _SLIDE_TICKS)
        score_log_odds = ranking.compute_score_log_odds(self._scores).take(self._score_indices)

        secondary_sigmas, best = np.split(to_host(results), [len(primary)])
        statistics, self._best_templates = best.reshape(2, len(primary), -1)
        self._incoherent = np.where(is_usable, statistics + score_log_odds, np.float32(-np.inf))
        sigmas = np.stack([primary.sigmas, secondary_sigmas], axis=1)
        terms = antenna_terms[xp.asarray(primary.detector_indices)]
        self._coefficients = compute_coherent_coefficients(terms, sigmas)

    def find_events(self) -> tuple[dict[int, Candidate], EventTable, np.ndarray]:
        """Return the zero-lag candidates by row, the slides' events, and which exceed those.

        A candidate exceeds its background if no slide can reach it, which noise does about once in
        as many triggers as there are slides, or if it is loud and few can, as after another merger.
        Only those few are then ranked, for its own FAR.
        """
        incoherent, slide_counts = self._incoherent, self._slide_counts
        ranks = np.ceil((slide_counts - 1) * (1 - RANKING.min_ranked_fraction)).astype(int)
        quantiles = np.sort(incoherent)[np.arange(len(ranks)), ranks - slide_counts]
        thresholds = np.minimum(quantiles, np.float32(RANKING.min_incoherent_statistic))
        exceeds_background, candidates = np.zeros(len(thresholds), bool), {}
        if len(rows := np.flatnonzero(incoherent[:, 0] >= thresholds)):
            zero_lag = self._rank_slides(rows, np.zeros_like(rows), min_snr=0)
            candidates = {int(row): self._make_candidate(zero_lag, i) for i, row in enumerate(rows)}
            statistics = zero_lag.statistics
            louder_counts = np.count_nonzero(incoherent[rows, 1:] >= statistics[:, None], axis=1)
            is_loud = statistics > RANKING.exceeding_statistic
            max_counts = RANKING.max_louder_slide_fraction * slide_counts[rows] * is_loud
            exceeds_background[rows] = louder_counts <= max_counts
            thresholds[rows] = np.where(exceeds_background[rows], statistics, thresholds[rows])
        is_ranked = incoherent >= thresholds[:, None]
        is_ranked[:, 0] = False
        if not len(indices := np.flatnonzero(is_ranked)):
            return candidates, EventTable.make_empty(), exceeds_background
        slides = self._rank_slides(*np.divmod(indices, is_ranked.shape[1]), RANKING.min_chisq_snr)
        return candidates, self._make_events(slides), exceeds_background

    def _make_candidate(self, coincs: _CoincTable, index: int) -> Candidate:
        primary, row, template = self._primary, coincs.rows[index], coincs.templates[index]
        window = self._secondary.detector_indices[row], primary.steps[row]
        peak = coincs.samples[index], coincs.snrs[index], coincs.chisqs[index]
        peaks = primary.get_detector_trigger(self._buffer, row, template)
        peaks |= make_detector_trigger(self._buffer, *window, *peak)
        template_id = int(primary.template_ids[row, template])
        return Candidate(float(coincs.statistics[index]), template_id, peaks)

    def _make_events(self, coincs: _CoincTable) -> EventTable:
        primary, steps = self._primary, self._primary.steps[coincs.rows]
        peaks = coincs.rows * primary.samples.shape[1] + coincs.templates
        times, ends = np.empty((len(coincs), 2), np.int64), get_window_end(steps)
        times[:, 0] = ends + primary.samples.take(peaks) * TICKS_PER_SNR_SAMPLE
        times[:, 1] = ends + coincs.samples * TICKS_PER_SNR_SAMPLE
        events = EventTable(steps, coincs.slide_ids, coincs.statistics, times, np.zeros_like(steps))
        # A louder secondary that passed the screen has slides of its own: count the event once.
        louder = np.flatnonzero(coincs.capped_snrs > primary.capped_snrs.take(peaks))
        detector_indices = self._secondary.detector_indices[coincs.rows[louder]]
        final_steps = get_final_step(times[louder, 1])
        slots = self._buffer.find_slots(detector_indices, final_steps, steps[louder])
        is_counted = np.ones(len(events), bool)
        is_counted[louder] = ~self._buffer.has_passed[slots]
        return events.select(is_counted)

    def _rank_slides(self, rows: np.ndarray, slide_ids: np.ndarray, min_snr: float) -> _CoincTable:
        """Return the coincidences of the primary triggers of `rows` in `slide_ids`.

        The chi-square is computed only for a secondary SNR above `min_snr`.
        """
        primary, xp = self._primary, self._buffer.xp
        indices = rows * len(TIME_SLIDE_OFFSETS) + slide_ids
        templates = self._best_templates.take(indices).astype(int)
        peak_indices, starts = self._locate_peaks(rows, slide_ids, templates)
        nearby_snrs, peaks = self._series.interpolate(peak_indices, starts, LAG_COUNT, min_snr)
        by_template = self._template_statistics.reshape(-1, primary.samples.shape[1])
        results = to_host(xp.concatenate([peaks, by_template.take(xp.asarray(indices), axis=0).T]))
        (offsets, real_parts, imaginary_parts, chisqs), incoherent = results[:4], results[4:]

        snrs = real_parts + np.complex64(1j) * imaginary_parts
        magnitudes, total_masses = np.abs(snrs), self._bank.total_masses[primary.template_ids]
        bin_counts = ranking.get_chisq_bin_counts(total_masses[:, 0])[rows]
        tested_chisqs = np.where(magnitudes > RANKING.min_chisq_snr, chisqs, np.float32(1))
        reweighted = ranking.reweight_snr(magnitudes, tested_chisqs, bin_counts)
        scores = self._scores.take(self._score_indices.take(indices))
        capped = ranking.cap_snr_by_score(
            reweighted, magnitudes, scores, total_masses.take(peak_indices), self._calibration
        )
        scales = capped / (magnitudes + 1e-9)

        # The templates that are not summed coherently add their incoherent odds.
        coherent = self._compute_coherent(peak_indices, nearby_snrs, scales)
        log_odds = log_sum_exp(incoherent) + ranking.compute_score_log_odds(scores)
        statistics = coherent + (log_odds - incoherent.max(axis=0))
        if len(loud := np.flatnonzero(statistics >= RANKING.marginalized_statistic)):
            best = np.argsort(-incoherent[:, loud], axis=0)[: RANKING.marginalized_template_count]
            loud_peaks, loud_starts = self._locate_peaks(rows[loud], slide_ids[loud], best)
            loud_snrs, _ = self._series.interpolate(loud_peaks, loud_starts, LAG_COUNT)
            loud_scales = np.tile(scales[loud], len(best))
            coherent = self._compute_coherent(loud_peaks, loud_snrs, loud_scales)
            others = log_odds[loud] - log_sum_exp(incoherent[best, loud])
            statistics[loud] = log_sum_exp(coherent.reshape(best.shape)) + others
        samples = starts + offsets.astype(int)
        return _CoincTable(rows, slide_ids, templates, samples, snrs, chisqs, capped, statistics)

    def _locate_peaks(
        self, rows: np.ndarray, slide_ids: np.ndarray, templates: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return primary peaks' flat indices, and the first secondary sample of their windows."""
        peak_indices = rows * self._primary.samples.shape[1] + templates
        starts = self._primary.samples.take(peak_indices) - TIME_SLIDE_OFFSETS[slide_ids] - MAX_LAG
        return peak_indices.ravel(), starts.ravel()

    def _compute_coherent(
        self, peak_indices: np.ndarray, secondary_snrs: Array, secondary_scales: np.ndarray
    ) -> np.ndarray:
        """Return the weighted coherent statistics of primary peaks and `secondary_snrs`."""
        primary = self._primary
        primary_scales = (primary.capped_snrs / np.abs(primary.snrs)).astype(np.float32)
        primary_snrs = (primary.snrs * primary_scales).take(peak_indices)
        rows = peak_indices // primary.samples.shape[1]
        statistics = compute_coherent_statistics(
            self._coefficients, rows, primary_snrs, secondary_snrs, secondary_scales
        )
        return to_host(statistics).astype(float) + primary.log_weights.take(peak_indices)
