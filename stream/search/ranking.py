"""The reweighting of an SNR by its chi-square and by the screen's score for its window.

A short glitch can fit a heavy template with a good chi-square. But `edat` was trained to tell
glitches from mergers, and gives a merger a score that rises with its SNR. So an SNR is capped at
what mergers with that score reach. Nothing is vetoed: a loud merger with a low score still counts
as a moderate one in each detector.

A score of NaN is not used in the ranking, and changes nothing.
"""

import hashlib
from dataclasses import dataclass

import numpy as np

from chirpwatch.kernels.chisq import compute_newsnr


class _Hashed:
    @property
    def digest(self) -> str:
        """A hash of the fields' names and values."""
        return hashlib.sha256(repr(sorted(vars(self).items())).encode()).hexdigest()[:16]


@dataclass(frozen=True)
class RankingConfig(_Hashed):
    """The constants that set the statistics. A stored background holds for one `digest` alone."""

    version: int = 4
    """Raise it when code, and no constant here, changes the statistics or the background."""

    highest_prior_count: int = 160
    light_chirp_mass: float = 10
    light_template_count: int = 96
    refined_neighborhood_count: int = 4
    refined_neighborhood_size: int = 16
    log_odds_per_margin: float = 0.4
    refining_log_odds: float = 5.2
    passing_log_odds: float = 8.85
    """The second-stage screen. One noise window in 20, and one in 70, reach the last two."""

    neighborhood_count: int = 12
    selected_template_count: int = 12
    primary_snr_threshold: float = 5.0
    """On the capped SNR. A coincidence of network SNR 8 has 5.7 or more in one detector."""

    chisq_offset_sigma: float = 2
    min_chisq_snr: float = 4.0
    reference_total_mass: float = 70.0
    min_snr_cap: float = 1.0
    max_cap_penalty: float = 0.8
    log_odds_per_score: float = 0.35
    min_score: float = -5
    max_score: float = 12

    min_incoherent_statistic: float = 13.0
    min_ranked_fraction: float = 0.15
    """A coincidence is ranked if it reaches the first, or is in that best fraction of its slides.

    Without the fraction, a short background of quiet triggers would hold too few events.
    """

    marginalized_statistic: float = 17.0
    marginalized_template_count: int = 3
    """The few coincidences that reach this with one template are ranked again with so many."""

    exceeding_statistic: float = 40.0
    max_louder_slide_fraction: float = 0.02
    """Above this statistic, a coincidence with so few louder slides ends its step's search."""

    same_event_seconds: float = 0.15
    cluster_window_seconds: float = 1.0
    duplicate_fraction: float = 0.25
    """See `clustering.Clusterer`."""

    signal_slide_fraction: float = 0.02
    """A coincidence leaves the background if at most this fraction of its slides is as loud."""

    max_signal_rate: float = 1 / 1800
    max_noise_excess: float = 2
    """A detector's trigger leaves it if the reference noise reaches it less often than the first
    (Hz), and the background would hold more than the second times as many as expected."""


RANKING = RankingConfig()


@dataclass(frozen=True)
class ScreenCalibration(_Hashed):
    """What one screen's scores mean. Training fits it, and the field names are keys of the card.

    reject_margin, accept_margin: a margin is a window's score less the threshold. Between these
        two the window gets the second stage.
    scores, snr_caps: ascending. Nineteen in twenty simulated mergers of `reference_total_mass`
        with such a score are no louder than its cap.
    """

    reject_margin: float
    accept_margin: float
    scores: tuple[float, ...]
    snr_caps: tuple[float, ...]

    def __post_init__(self) -> None:
        for name in ("scores", "snr_caps"):
            object.__setattr__(self, name, tuple(map(float, getattr(self, name))))
        if not self.reject_margin <= 0 <= self.accept_margin:
            raise ValueError("reject_margin must not be positive, nor accept_margin negative")
        if not 0 < len(self.scores) == len(self.snr_caps) or (np.diff(self.scores) <= 0).any():
            raise ValueError("scores must ascend, with one of snr_caps for each")

    def is_marginal(self, margins: np.ndarray) -> np.ndarray:
        """Return which `margins` (n,) need the second stage."""
        return (margins > self.reject_margin) & (margins < self.accept_margin)


def get_chisq_bin_counts(total_masses: np.ndarray) -> np.ndarray:
    """Return the chi-square's bin counts (...), by PyCBC's rule, for solar masses (...)."""
    return np.clip(0.4 * (17000 / total_masses) ** (2 / 3), 6, 24).astype(int)


def reweight_snr(snrs: np.ndarray, chisqs: np.ndarray, bin_counts: np.ndarray | int) -> np.ndarray:
    """Return `snrs`, reweighted only for reduced `chisqs` that Gaussian noise seldom gives.

    To reweight for their ordinary scatter as well would cost a twentieth of the mergers found.
    The arguments broadcast together.
    """
    offsets = RANKING.chisq_offset_sigma / np.sqrt(bin_counts - 1, dtype=np.float32)
    return compute_newsnr(snrs, chisqs - offsets)


def cap_snr_by_score(
    reweighted_snrs: np.ndarray,
    snrs: np.ndarray,
    scores: np.ndarray,
    total_masses: np.ndarray,
    calibration: ScreenCalibration,
) -> np.ndarray:
    """Return `reweighted_snrs`, limited to the caps that their windows' `scores` set.

    Glitches favor heavy templates, and a window holds only the end of a light one, so the cap falls
    with the mass. Plain `snrs` past it point to a glitch, and lower it further. A slight rise above
    it keeps the loudest events in order. The arrays are (n,), and the masses are in solar masses.
    """
    caps = np.interp(scores, calibration.scores, calibration.snr_caps)
    caps = np.where(np.isnan(scores), np.inf, caps)
    caps = caps - np.log(total_masses / RANKING.reference_total_mass)
    caps = np.maximum(caps - np.clip(snrs - caps, 0, RANKING.max_cap_penalty), RANKING.min_snr_cap)
    excess = np.log(np.maximum(reweighted_snrs / caps, 1))
    return np.sqrt(np.minimum(reweighted_snrs, caps) ** 2 + 2 * excess)


def compute_score_log_odds(scores: np.ndarray) -> np.ndarray:
    """Return the log odds (...) that `scores` (...) add to what the matched filter holds."""
    clipped = np.clip(scores, RANKING.min_score, RANKING.max_score)
    return RANKING.log_odds_per_score * np.where(np.isnan(scores), 0, clipped)
