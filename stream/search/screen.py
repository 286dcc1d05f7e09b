"""Which windows pass the screen.

The network decides where its score is clear. But a window holds only the end of a light binary, and
the PSD is not an input of the network. So a marginal window gets a second stage, in which the
templates of highest prior decide together with the score.
"""

import logging

import numpy as np

from chirpwatch.kernels.backend import Array, get_array_module, iterate_tiles
from chirpwatch.kernels.coincidence import log_sum_exp
from chirpwatch.kernels.conversions import compute_chirp_mass
from chirpwatch.models.inference.model import Model
from chirpwatch.stream.conditioning.strain_buffer import WhitenedStrainBuffer
from chirpwatch.stream.core.geometry import CLUSTER_DELAY_SECONDS
from chirpwatch.stream.core.tables import WindowTable
from chirpwatch.stream.search.hierarchical_search import HierarchicalBankSearch, SegmentSpectra
from chirpwatch.stream.search.ranking import RANKING, ScreenCalibration

logger = logging.getLogger(__name__)

_UNFITTED_CALIBRATION = ScreenCalibration(
    reject_margin=-2.8,
    accept_margin=4.0,
    scores=(-8, -5, -3, 0, 4, 10, 11, 13),
    snr_caps=(2.5, 4.6, 5.6, 6.5, 7.2, 9, 11, 100),
)
"""What a card of format 1 without a calibration means: every screen then had these values."""

_MIN_MERGER_AGE_SECONDS = CLUSTER_DELAY_SECONDS - 0.005
"""A younger merger is tested in the next window. To test it twice would pass more noise."""

_CPU_SCORED_WINDOWS, _CPU_RESCORED_WINDOWS = 16, 16


def read_calibration(model: Model) -> ScreenCalibration:
    """Return the calibration on the card of `model`, and warn if there is none."""
    if values := model.card["metrics"].get("calibration"):
        return ScreenCalibration(**values)
    logger.warning(
        "The card of screen %s has no calibration, so it gets SNR caps and margins that were fitted"
        " to another screen; run `chirpwatch-train evaluate` and `export` again",
        model.digest,
    )
    return _UNFITTED_CALIBRATION


class SecondStageScreen:
    """Tests marginal windows with the coarse-bank templates of highest prior."""

    def __init__(self, bank_search: HierarchicalBankSearch) -> None:
        self._bank_search, bank = bank_search, bank_search.bank
        order = np.argsort(-bank.log_priors[bank.neighbor_template_ids[:, 0]], kind="stable")
        neighborhoods = bank.neighbor_template_ids[order]
        chirp_masses = compute_chirp_mass(*bank.parameters[neighborhoods[:, 0]].T[:2])
        is_light = chirp_masses < RANKING.light_chirp_mass
        is_selected = is_light & (np.cumsum(is_light) <= RANKING.light_template_count)
        is_selected[: RANKING.highest_prior_count] = True
        self._neighborhoods = neighborhoods[is_selected, : RANKING.refined_neighborhood_size]

    def test_segments(self, segments: SegmentSpectra, margins: np.ndarray) -> np.ndarray:
        """Return which of n marginal windows pass, given their `segments` and `margins` (n,)."""
        search, min_age = self._bank_search, _MIN_MERGER_AGE_SECONDS
        scores = search.score_coarse_templates(segments, self._neighborhoods[:, 0], min_age)
        margin_log_odds = RANKING.log_odds_per_margin * margins
        log_odds = log_sum_exp(scores, axis=1) + margin_log_odds
        is_marginal = (log_odds > RANKING.refining_log_odds) & (log_odds < RANKING.passing_log_odds)
        if len(rows := np.flatnonzero(is_marginal)):
            best = np.argsort(-scores[rows])[:, : RANKING.refined_neighborhood_count]
            neighborhoods = self._neighborhoods[best]
            _, scores = search.score_neighborhoods(segments, rows, neighborhoods, min_age)
            refined = log_sum_exp(scores, axis=1) + margin_log_odds[rows]
            log_odds[rows] = np.logaddexp(log_odds[rows], refined)
        return log_odds > RANKING.passing_log_odds


class Screen:
    """Both stages. Windows that end at one of `unscreened_steps` pass whatever they score."""

    def __init__(self, model: Model, bank_search: HierarchicalBankSearch, threshold: float) -> None:
        self.model, self.threshold = model, threshold
        self.calibration = read_calibration(model)
        self.unscreened_steps = np.empty(0, np.int64)
        self._bank_search, self._second_stage = bank_search, SecondStageScreen(bank_search)

    def score_windows(self, buffer: WhitenedStrainBuffer, window_slots: Array) -> Array:
        """Return the scores (n,) of the windows in `window_slots` (n, 2), on the device."""
        xp = get_array_module(window_slots)
        scores = xp.empty(len(window_slots), np.float32)
        for tile in iterate_tiles(xp, len(scores), _CPU_SCORED_WINDOWS):
            strain = buffer.gather_samples(window_slots[tile])
            scores[tile] = self.model.run_on_device(self.model.config.compute_screen_inputs(strain))
        return scores

    def select_windows(
        self, buffer: WhitenedStrainBuffer, windows: WindowTable, scores: np.ndarray
    ) -> np.ndarray:
        """Return which `windows` pass, and store that and their `scores` in `buffer`."""
        if len(rows := np.flatnonzero(~np.isfinite(scores))):
            # A very loud glitch overflows half precision, so the model's plain call rescores it.
            overflowed = windows.select(rows)
            strain = buffer.get_gated_strain(overflowed.detector_indices, overflowed.steps, 2)
            scores[rows] = self.model(**self.model.config.compute_screen_inputs(strain))
        margins = scores.astype(float) - self.threshold
        if len(self.unscreened_steps):
            margins[np.isin(windows.steps, self.unscreened_steps)] = np.inf
        has_passed = margins > 0
        marginal_rows = np.flatnonzero(self.calibration.is_marginal(margins))
        for tile in iterate_tiles(buffer.xp, len(marginal_rows), _CPU_RESCORED_WINDOWS):
            rows = marginal_rows[tile]
            segments = self._bank_search.transform_windows(buffer, windows.select(rows))
            has_passed[rows] = self._second_stage.test_segments(segments, margins[rows])
        slots = buffer.get_slots(windows.detector_indices, windows.steps)
        buffer.scores[slots], buffer.has_passed[slots] = scores, has_passed
        return has_passed

    def get_ranking_scores(self, buffer: WhitenedStrainBuffer, slots: np.ndarray) -> np.ndarray:
        """Return the scores in `slots` for `ranking`: minus infinity where there is no data."""
        scores = buffer.scores[slots]
        if self.model.config.is_glitch_trained_screen:
            return scores
        # The paper's screen was not trained on glitches, so its score cannot rank them.
        return np.where(scores == -np.inf, scores, np.nan)
