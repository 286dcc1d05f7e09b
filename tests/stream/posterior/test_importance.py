import numpy as np
import pytest
from scipy.special import logsumexp

from chirpwatch.kernels.importance_weights import (
    draw_columns,
    normalize_weights,
    resample,
    select_without_replacement,
)
from chirpwatch.stream.posterior.importance import ImportanceSampler
from chirpwatch.stream.posterior.proposal import (
    CHI_EFF,
    ECCENTRICITY,
    LOG_MASS,
    PHASE,
    RATIO,
    MixtureProposal,
    Prior,
)


def compute_ridge_likelihood(points):
    """A thin, curved ridge, on which the phase matters for a large eccentricity."""
    ridge = 3 + 0.2 * points[:, CHI_EFF] - 0.3 * points[:, ECCENTRICITY] ** 2
    log_likelihoods = -(((points[:, LOG_MASS] - ridge) / 0.01) ** 2) / 2
    log_likelihoods -= ((points[:, CHI_EFF] - 0.3 * points[:, RATIO] ** 2) / 0.1) ** 2 / 2
    return log_likelihoods + 10 * points[:, ECCENTRICITY] * np.cos(points[:, PHASE] - 3)


@pytest.mark.parametrize("is_eccentric", [True, False])
def test_evidence_and_means_agree_with_plain_monte_carlo(is_eccentric):
    rng = np.random.default_rng(0)
    # The start misses the upper part of the posterior.
    sampler = ImportanceSampler(is_eccentric, rng)
    sampler.add_points(Prior(is_eccentric, (2.8, 3.0)), 2000, compute_ridge_likelihood)
    sampler.explore_posterior(compute_ridge_likelihood, 3000, 11_000)
    log_weights = sampler.compute_log_weights()

    points = Prior(is_eccentric, (2.75, 3.25)).draw(2_000_000, rng)
    expected = compute_ridge_likelihood(points) + np.log(0.5 / np.log(140 / 5.5) / len(points))
    assert logsumexp(log_weights) == pytest.approx(logsumexp(expected), abs=0.08)
    means = normalize_weights(log_weights) @ sampler.points[:, :PHASE]
    assert means == pytest.approx(normalize_weights(expected) @ points[:, :PHASE], abs=0.03)


@pytest.mark.parametrize("seed", range(4))
def test_peak_search_finds_a_narrow_peak_in_the_tail_of_the_eccentricity(seed):
    center, widths = np.array([0.6, 0, 0.45, 0.1, 3]), np.array([0.1, 0.5, 0.01, 0.03, 0.01])

    def compute_terms(points):
        broad = -((points[:, ECCENTRICITY] / 0.15) ** 2 + ((points[:, LOG_MASS] - 3) / 0.05) ** 2)
        narrow = -(((points[:, :PHASE] - center) / widths) ** 2).sum(axis=1)
        return broad / 2, narrow / 2 + 8 + 4 * (np.cos(points[:, PHASE]) - 1)

    def compute_likelihood(points):
        return np.logaddexp(*compute_terms(points))

    rng = np.random.default_rng(seed)
    sampler = ImportanceSampler(True, rng)
    sampler.add_points(Prior(True, (2.8, 3.2)), 1000, compute_likelihood)
    sampler.search_peaks(compute_likelihood, 8000)
    sampler.explore_posterior(compute_likelihood, 600, 15_000)
    broad, narrow = map(logsumexp, compute_terms(Prior(True, (2.8, 3.2)).draw(2_000_000, rng)))
    fraction = np.mean(sampler.draw_points(2000)[:, ECCENTRICITY] > 0.4)
    assert fraction == pytest.approx(1 / (1 + np.exp(broad - narrow)), abs=0.1)


@pytest.mark.parametrize("is_eccentric", [True, False])
def test_draws_and_densities_of_a_mixture_agree_with_those_of_the_prior(is_eccentric):
    rng, prior = np.random.default_rng(1), Prior(is_eccentric, (2.0, 4.0))
    mixture = MixtureProposal.fit(prior.draw(1000, rng), np.full(1000, 1e-3), rng)
    mixture = mixture.add_components(prior.draw(2, rng), np.array([0.1, 0.2]))
    points = mixture.draw(50_000, rng)
    ratios = np.exp(prior.compute_log_densities(points) - mixture.compute_log_densities(points))
    assert ratios.mean() == pytest.approx(1, abs=0.03)


def test_selection_without_replacement_is_unbiased():
    log_weights, totals = np.log([20, 1, 2, 0.5, 0.5]), np.zeros(5)
    for offset in np.arange(0.005, 1, 0.01):
        indices, log_probabilities = select_without_replacement(log_weights, 3, offset)
        assert len(indices) == 3
        totals[indices] += np.exp(-log_probabilities) / 100
    assert totals == pytest.approx(1)
    assert select_without_replacement(log_weights, 9)[0].tolist() == [0, 1, 2, 3, 4]


def test_resampling_is_proportional_to_the_weights():
    rng, weights = np.random.default_rng(2), np.array([0.5, 1e-300, 0.125, 0.375])
    assert np.bincount(resample(np.log(weights), 80, rng)).tolist() == [40, 0, 10, 30]
    first, second = draw_columns(np.array([weights, 3 * weights[::-1]]), 10_000, rng)
    assert np.bincount(first) / 10_000 == pytest.approx(weights, abs=0.02)
    assert np.bincount(second) / 10_000 == pytest.approx(weights[::-1], abs=0.02)
