"""The estimator's output: a histogram for each parameter, and a noise probability.

Chirp mass is binned by its ratio to that of the reference waveform, finely near 1, since low masses
are measured to better than 1%.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from scipy.special import expit, log_softmax, logsumexp, ndtr, ndtri, softmax

from chirpwatch.models.prior import MASS_RATIO_RANGE, MAX_ECCENTRICITY, MAX_SPIN

LOG_RATIO_EDGES = 0.01 * np.sinh(np.linspace(-5.8, 5.8, 129))
_ECCENTRICITY_BIN_WIDTH = 0.01

QUANTILE_LEVELS = (0.05, 0.5, 0.95)
MAX_NOISE_PROBABILITY = 0.5
"""Above this probability of noise or a glitch, the estimate is rejected."""

ECCENTRIC_ODDS = 19
"""At or above these odds against a circular orbit, the eccentricity interval excludes zero."""

_SUBBINS_PER_BIN, _EPSILON = 8, 1e-9
_MIN_VARIANCE_RATIO = 0.25


class LogitLayout:
    """The order of the logits: a circular orbit, eccentricity, chirp mass, noise, `other_edges`.

    `edges` and `columns` have each histogram's bin edges and logits, by the parameter's name.
    """

    def __init__(self, max_eccentricity: float, **other_edges: np.ndarray) -> None:
        bin_count = round(max_eccentricity / _ECCENTRICITY_BIN_WIDTH)
        eccentricities = np.linspace(0, max_eccentricity, bin_count + 1)
        self.edges = {"eccentricity": eccentricities, "chirp_mass": LOG_RATIO_EDGES} | other_edges
        self.columns, stop = dict[str, slice](), 1
        for name, edges in self.edges.items():
            self.columns[name] = slice(stop, stop := stop + len(edges) - 1)
            stop += name == "chirp_mass"
        self.noise_column, self.logit_count = self.columns["chirp_mass"].stop, stop


BASE_LAYOUT = LogitLayout(0.42)
FULL_LAYOUT = LogitLayout(
    MAX_ECCENTRICITY,
    mass_ratio=np.linspace(*MASS_RATIO_RANGE, 33),
    chi_eff=np.linspace(-MAX_SPIN, MAX_SPIN, 91),
)


def get_layout(logit_count: int) -> LogitLayout:
    """Return the layout of a network with `logit_count` outputs."""
    return {layout.logit_count: layout for layout in (BASE_LAYOUT, FULL_LAYOUT)}[logit_count]


@dataclass(frozen=True)
class Posterior:
    """Posterior summaries for n events. Masses are in solar masses.

    chirp_mass, eccentricity: (n, 3) the lower bound, median and upper bound of 90% intervals.
    log_odds_eccentric: (n,) against a circular orbit, for equal prior odds. NaN if unknown.
    noise_probability: (n,) the probability that the data contain only noise or a glitch.
    mass_ratio, chi_eff: (n, 3) like `chirp_mass`, or None if the model does not estimate them.
    """

    chirp_mass: np.ndarray
    eccentricity: np.ndarray
    log_odds_eccentric: np.ndarray
    noise_probability: np.ndarray
    mass_ratio: np.ndarray | None = None
    chi_eff: np.ndarray | None = None

    @classmethod
    def from_logits(cls, logits: np.ndarray, reference_masses: np.ndarray) -> "Posterior":
        """Summarize `logits` (n, logit_count), given the reference chirp masses (n,).

        The eccentricity posterior is conditional on an eccentric orbit, with a flat prior. Below
        ECCENTRIC_ODDS, its interval runs from zero to the 90% quantile, so it still contains 90%.
        """
        layout = get_layout(logits.shape[1])
        intervals = {
            name: _compute_quantiles(logits, name, QUANTILE_LEVELS) for name in layout.edges
        }
        intervals["chirp_mass"] = reference_masses[:, None] * np.exp(intervals["chirp_mass"])
        log_odds = logsumexp(logits[:, layout.columns["eccentricity"]], axis=1) - logits[:, 0]
        is_limit = log_odds < np.log(ECCENTRIC_ODDS)
        limits = _compute_quantiles(logits, "eccentricity", (0, 0.5, 0.9)) * [0, 1, 1]
        intervals["eccentricity"][is_limit] = limits[is_limit]
        noise_probability = expit(logits[:, layout.noise_column])
        return cls(log_odds_eccentric=log_odds, noise_probability=noise_probability, **intervals)

    @classmethod
    def from_points(
        cls, points: np.ndarray, snrs: np.ndarray, error_quantiles: Mapping[str, list]
    ) -> "Posterior":
        """Add intervals to a regression's chirp masses and eccentricities, `points` (n, 2).

        `error_quantiles` has the quantiles of truth minus prediction, at QUANTILE_LEVELS, for each
        bin between its "snr_edges". `snrs` (n,) select the bins.
        """
        bins = np.digitize(snrs, error_quantiles["snr_edges"][1:-1])
        chirp_mass, eccentricity = (
            np.maximum(point[:, None] + np.array(error_quantiles[name])[bins], 0)
            for name, point in zip(("chirp_mass", "eccentricity"), points.T, strict=True)
        )
        return cls(chirp_mass, eccentricity, np.full(len(snrs), np.nan), np.zeros(len(snrs)))


@dataclass(frozen=True)
class Histogram:
    """A posterior as bin `edges` (n + 1,) and `probabilities` (n,) that sum to 1."""

    edges: np.ndarray
    probabilities: np.ndarray


def remove_excess_variance(logits: np.ndarray, excess_deviation: float) -> np.ndarray:
    """Return `logits` (n, logit_count) with `excess_deviation`^2 less eccentricity variance.

    Signals loud enough for a posterior of one or two bins are rare in training, so the network
    overestimates their width. Wide posteriors barely change, and the eccentric odds are preserved.
    """
    layout = get_layout(logits.shape[1])
    columns, edges = layout.columns["eccentricity"], layout.edges["eccentricity"]
    eccentric = logits[:, columns].astype(float)
    probabilities = softmax(eccentric, axis=1)
    centers = (edges[:-1] + edges[1:]) / 2
    variances = probabilities @ centers**2 - (probabilities @ centers) ** 2
    excess_fractions = excess_deviation**2 / np.maximum(variances, _EPSILON)
    variance_ratios = np.maximum(1 - excess_fractions, _MIN_VARIANCE_RATIO)
    result = logits.astype(float)
    result[:, columns] = log_softmax(eccentric / variance_ratios[:, None], axis=1)
    result[:, columns] += logsumexp(eccentric, axis=1, keepdims=True)
    return result


def fit_excess_deviation(logits: np.ndarray, eccentricities: np.ndarray) -> float:
    """Return the maximum-likelihood excess deviation, up to one bin, for true values (n,)."""
    layout = get_layout(logits.shape[1])
    bins = np.digitize(eccentricities, layout.edges["eccentricity"][1:-1])

    def compute_log_likelihood(excess_deviation: float) -> float:
        eccentric = remove_excess_variance(logits, excess_deviation)[
            :, layout.columns["eccentricity"]
        ]
        return float(log_softmax(eccentric, axis=1)[np.arange(len(bins)), bins].sum())

    deviations = np.linspace(0, _ECCENTRICITY_BIN_WIDTH, 21).round(4).tolist()
    return max(deviations, key=compute_log_likelihood)


def compute_histograms(logits: np.ndarray, reference_mass: float) -> dict[str, Histogram]:
    """Return one event's posteriors of chirp mass and eccentricity, from `logits` (logit_count,).

    That of eccentricity is conditional on an eccentric orbit.
    """
    log_ratios, (mass_cdf,) = _compute_cdf(logits[None], "chirp_mass")
    eccentricities, (eccentricity_cdf,) = _compute_cdf(logits[None], "eccentricity")
    return {
        "chirp_mass": Histogram(reference_mass * np.exp(log_ratios), np.diff(mass_cdf)),
        "eccentricity": Histogram(eccentricities, np.diff(eccentricity_cdf)),
    }


def compute_credible_levels(logits: np.ndarray, name: str, values: np.ndarray) -> np.ndarray:
    """Return the posterior CDFs (n,) of the parameter `name` at its true `values` (n,).

    They are uniform for calibrated posteriors (Cook, Gelman and Rubin 2006). A chirp mass is given
    as the log of its ratio to the reference's.
    """
    edges, cdfs = _compute_cdf(logits, name)
    return np.array([np.interp(value, edges, cdf) for value, cdf in zip(values, cdfs, strict=True)])


def _compute_cdf(logits: np.ndarray, name: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the subdivided bin edges (m,) of the parameter `name`, and its CDFs (n, m) there.

    A uniform density in each bin would widen a posterior that is narrower than a bin. So the CDF
    is interpolated with a normal CDF, except in the outer bins, where the prior is truncated.
    """
    layout = get_layout(logits.shape[1])
    edges = layout.edges[name]
    cdf = softmax(logits[:, layout.columns[name]].astype(float), axis=1).cumsum(axis=1)
    z_scores = ndtri(cdf.clip(_EPSILON, 1 - _EPSILON))
    steps = np.arange(1, _SUBBINS_PER_BIN + 1) / _SUBBINS_PER_BIN
    inner = ndtr(z_scores[:, :-2, None] + np.diff(z_scores[:, :-1])[..., None] * steps)
    first, last = cdf[:, :1] * steps, cdf[:, -2:-1] * (1 - steps) + steps
    fine_cdf = np.hstack([np.zeros((len(cdf), 1)), first, inner.reshape(len(cdf), -1), last])
    return np.append(edges[0], edges[:-1, None] + np.diff(edges)[:, None] * steps), fine_cdf


def _compute_quantiles(logits: np.ndarray, name: str, levels: tuple[float, ...]) -> np.ndarray:
    edges, cdfs = _compute_cdf(logits, name)
    return np.array([np.interp(levels, cdf, edges) for cdf in cdfs])
