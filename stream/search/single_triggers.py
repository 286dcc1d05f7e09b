"""Matched filtering of the windows that passed the screen, each with its selected templates.

The detector whose window passed is the primary one: only it is searched with the bank.
"""

from dataclasses import dataclass, replace

import numpy as np

from chirpwatch.kernels.backend import Array, to_host
from chirpwatch.kernels.constants import SAMPLE_RATE, SAMPLES_PER_STEP, SNR_SAMPLE_RATE
from chirpwatch.kernels.matched_filter import SnrSeries
from chirpwatch.models.inference.model import Model
from chirpwatch.stream.conditioning.strain_buffer import NO_DATA_SLOT, WhitenedStrainBuffer
from chirpwatch.stream.core.geometry import (
    MAX_MERGER_AGE_SECONDS,
    MIN_MERGER_AGE_SECONDS,
    STEPS_PER_SECOND,
    TICKS_PER_SNR_SAMPLE,
    get_final_step,
    get_window_end,
)
from chirpwatch.stream.core.tables import Candidate, DetectorTrigger, Table, WindowTable
from chirpwatch.stream.search import ranking
from chirpwatch.stream.search.screen import Screen
from chirpwatch.stream.search.template_bank import TemplateBank

_FIRST_SAMPLE = -round(MAX_MERGER_AGE_SECONDS * SNR_SAMPLE_RATE)
_SAMPLE_COUNT = -round(MIN_MERGER_AGE_SECONDS * SNR_SAMPLE_RATE) - _FIRST_SAMPLE

_MAX_VIRGO_LAG = 30
"""SNR samples: light takes up to 27 ms from either LIGO site to Virgo."""


@dataclass(frozen=True)
class SingleTriggerTable(Table):
    """The peaks of k templates in each of n primary windows. All but the first three are (n, k).

    sigmas: (n,) the detector's sensitivity to the first template.
    samples: SNR samples, counted back from the window's end.
    snrs, chisqs: the complex SNR and the reduced chi-square.
    capped_snrs: the SNR, lowered by the chi-square and by a low score.
    log_weights: the template's log prior, plus the log odds of the window's score.
    """

    detector_indices: np.ndarray
    steps: np.ndarray
    sigmas: np.ndarray
    template_ids: np.ndarray
    samples: np.ndarray
    snrs: np.ndarray
    chisqs: np.ndarray
    capped_snrs: np.ndarray
    log_weights: np.ndarray

    @property
    def log_likelihoods(self) -> np.ndarray:
        """(n, k) each template's log likelihood ratio, with its weight."""
        return self.capped_snrs**2 / 2 + self.log_weights

    def get_times(self, templates: np.ndarray) -> np.ndarray:
        """Return the tick of each row's peak with one of its `templates` (n,), given by column."""
        samples = self.samples[np.arange(len(self)), templates]
        return get_window_end(self.steps) + samples * TICKS_PER_SNR_SAMPLE

    def get_detector_trigger(
        self, buffer: WhitenedStrainBuffer, row: int, template: int
    ) -> dict[str, DetectorTrigger]:
        """Return the peak of one `template` (its column) in one `row`, by detector name."""
        peak = self.samples[row, template], self.snrs[row, template], self.chisqs[row, template]
        return make_detector_trigger(buffer, self.detector_indices[row], self.steps[row], *peak)


def make_detector_trigger(
    buffer: WhitenedStrainBuffer,
    detector_index: int,
    step: int,
    sample: int,
    snr: complex,
    chisq: float,
) -> dict[str, DetectorTrigger]:
    """Return a peak at SNR `sample` of the window at `step`, by detector name."""
    slot = buffer.get_slots(detector_index, np.asarray(step))
    time = int(get_window_end(step) + sample * TICKS_PER_SNR_SAMPLE)
    score, flags = float(buffer.scores[slot]), buffer.flags[slot]
    bns_range = float(buffer.bns_ranges[slot])
    trigger = DetectorTrigger(time, complex(snr), float(chisq), score, flags, bns_range)
    return {buffer.detectors[detector_index]: trigger}


def expand_conjugate_templates(
    bank: TemplateBank, template_ids: np.ndarray, buffer: WhitenedStrainBuffer
) -> Array:
    """Return the conjugate spectra (n, k, bins) of `template_ids` (n, k), on `buffer`'s device."""
    templates = bank.compute_spectra(template_ids.ravel(), xp=buffer.xp)
    return buffer.xp.conjugate(templates, out=templates).reshape(*template_ids.shape, -1)


def filter_windows(
    buffer: WhitenedStrainBuffer,
    windows: WindowTable,
    bank: TemplateBank,
    template_ids: np.ndarray,
    conjugate_templates: Array,
    durations: np.ndarray,
) -> SnrSeries:
    """Return the SNRs of `template_ids` (n, k) over `durations` (n,) seconds up to `windows`.

    All of that time is filtered with the response of the window's own step.
    """
    template_durations = np.maximum(bank.durations[template_ids].max(axis=1), 1).astype(float)
    step_counts = np.ceil((durations + template_durations) * STEPS_PER_SECOND).astype(int)
    whitened = buffer.get_gated_strain(windows.detector_indices, windows.steps, step_counts)
    responses = buffer.get_responses(buffer.get_slots(windows.detector_indices, windows.steps))
    filters = conjugate_templates * responses.conj()[:, None]
    bin_counts = ranking.get_chisq_bin_counts(bank.total_masses[template_ids[:, 0]])
    return SnrSeries(whitened, filters, template_durations, durations, bin_counts)


def find_single_triggers(
    buffer: WhitenedStrainBuffer,
    screen: Screen,
    bank: TemplateBank,
    windows: WindowTable,
    template_ids: np.ndarray,
    log_priors: np.ndarray,
    conjugate_templates: Array,
) -> SingleTriggerTable:
    """Return the peak of each of `template_ids` (n, k) in the searched part of its window."""
    shape, rows = template_ids.shape, np.arange(len(windows))
    durations = np.full(len(windows), MAX_MERGER_AGE_SECONDS)
    series = filter_windows(buffer, windows, bank, template_ids, conjugate_templates, durations)
    starts = np.full(template_ids.size, _FIRST_SAMPLE)
    _, peaks = series.interpolate(np.arange(template_ids.size), starts, _SAMPLE_COUNT, 0)
    results = to_host(buffer.xp.concatenate([peaks, series.sigmas.reshape(1, -1)]))
    offsets, real_parts, imaginary_parts, chisqs, sigmas = results.reshape(-1, *shape)
    snrs = real_parts + np.complex64(1j) * imaginary_parts

    slots = buffer.get_slots(windows.detector_indices, windows.steps)
    scores, total_masses = screen.get_ranking_scores(buffer, slots), bank.total_masses[template_ids]
    log_weights = log_priors + ranking.compute_score_log_odds(scores)[:, None]
    bin_counts = ranking.get_chisq_bin_counts(total_masses[:, :1])
    reweighted = ranking.reweight_snr(np.abs(snrs), chisqs, bin_counts)
    best = rows, (reweighted**2 / 2 + log_weights).argmax(axis=1)
    capped = ranking.cap_snr_by_score(
        reweighted[best], np.abs(snrs[best]), scores, total_masses[best], screen.calibration
    )
    # Every template loses what the best one does, which keeps their order.
    losses = (reweighted[best] ** 2 - capped**2)[:, None]
    capped_snrs = np.sqrt(np.maximum(reweighted**2 - losses, 0))
    window_columns = windows.detector_indices, windows.steps, sigmas[:, 0]
    peak_columns = _FIRST_SAMPLE + offsets.astype(int), snrs, chisqs, capped_snrs, log_weights
    return SingleTriggerTable(*window_columns, template_ids, *peak_columns)


def compute_followup_triggers(
    buffer: WhitenedStrainBuffer, candidate: Candidate, bank: TemplateBank, screen: Model
) -> dict[str, DetectorTrigger]:
    """Return the peak of the candidate's template in each detector of `buffer` that has its time.

    `buffer` is on the host.
    """
    step, triggers = get_final_step(candidate.time), {}
    template_ids, first_row = np.array([[candidate.template]]), np.zeros(1, int)
    start = (candidate.time - get_window_end(step)) // TICKS_PER_SNR_SAMPLE - _MAX_VIRGO_LAG
    for index, detector in enumerate(buffer.detectors):
        slots = buffer.find_slots(index, step + np.arange(-2, 1), step)
        if NO_DATA_SLOT in slots:
            continue
        window = WindowTable(np.array([index]), np.array([step]))
        templates = expand_conjugate_templates(bank, template_ids, buffer)
        series = filter_windows(buffer, window, bank, template_ids, templates, np.ones(1))
        _, peaks = series.interpolate(first_row, first_row + start, 2 * _MAX_VIRGO_LAG + 1, 0)
        offset, real_part, imaginary_part, chisq = peaks[:, 0].tolist()
        peak = start + int(offset), complex(real_part, imaginary_part), chisq
        strain = buffer.gather_samples(slots[None, -SAMPLE_RATE // SAMPLES_PER_STEP :])
        score = float(screen(**screen.config.compute_screen_inputs(strain))[0])
        trigger = make_detector_trigger(buffer, index, step, *peak)[detector]
        triggers[detector] = replace(trigger, score=score)
    return triggers
