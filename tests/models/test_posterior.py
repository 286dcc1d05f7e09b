import numpy as np
import pytest
from scipy import stats

from chirpwatch.models import posterior
from chirpwatch.models.posterior import Posterior

ECCENTRICITY, LOG_MASS_RATIO = stats.norm(0.2, 0.04), stats.norm(0.1, 0.05)
ECCENTRICITY_EDGES = np.linspace(0, 0.42, 43)


def make_logits(odds):
    """Return logits of Gaussian posteriors, with `odds` against a circular orbit."""
    eccentric = np.diff(ECCENTRICITY.cdf(ECCENTRICITY_EDGES)) * odds
    return np.log(
        np.r_[1, eccentric, np.diff(LOG_MASS_RATIO.cdf(posterior.LOG_RATIO_EDGES)), 1] + 1e-30
    )[None]


def test_intervals_match_posterior_quantiles():
    result = Posterior.from_logits(make_logits(odds=100), np.array([30]))
    np.testing.assert_allclose(
        result.chirp_mass[0], 30 * np.exp(LOG_MASS_RATIO.ppf([0.05, 0.5, 0.95])), 2e-3
    )
    np.testing.assert_allclose(
        result.eccentricity[0], ECCENTRICITY.ppf([0.05, 0.5, 0.95]), atol=1e-3
    )
    assert result.log_odds_eccentric[0] == pytest.approx(np.log(100), abs=1e-3)


def test_eccentricity_interval_starts_at_zero_for_low_odds():
    result = Posterior.from_logits(make_logits(odds=10), np.array([30]))
    np.testing.assert_allclose(
        result.eccentricity[0], [0, *ECCENTRICITY.ppf([0.5, 0.9])], atol=1e-3
    )


def test_credible_levels_match_cdf_at_true_values():
    truths = {"chirp_mass": (LOG_MASS_RATIO, 0.15), "eccentricity": (ECCENTRICITY, 0.16)}
    for name, (distribution, value) in truths.items():
        levels = posterior.compute_credible_levels(make_logits(odds=3), name, np.array([value]))
        assert levels == pytest.approx([distribution.cdf(value)], abs=5e-3)


def test_full_layout_has_mass_ratio_and_spin_and_base_layout_has_neither():
    distributions = stats.norm(0.5, 0.02), stats.uniform(0.2, 0.8), stats.norm(-0.3, 0.05)
    edges = np.linspace(0, 0.6, 61), np.linspace(0.2, 1, 33), np.linspace(-0.9, 0.9, 91)
    eccentric, ratios, spins = (
        np.diff(d.cdf(e)) for d, e in zip(distributions, edges, strict=True)
    )
    masses = np.diff(LOG_MASS_RATIO.cdf(posterior.LOG_RATIO_EDGES))
    logits = np.log(np.r_[1, 50 * eccentric, masses, 1 / 3, ratios, spins] + 1e-30)
    result = Posterior.from_logits(logits[None], np.array([30]))
    intervals = result.eccentricity, result.mass_ratio, result.chi_eff
    for (interval,), distribution in zip(intervals, distributions, strict=True):
        np.testing.assert_allclose(interval, distribution.ppf([0.05, 0.5, 0.95]), atol=2e-3)
    assert result.noise_probability == pytest.approx([0.25])
    assert result.log_odds_eccentric == pytest.approx([np.log(50)])
    base = Posterior.from_logits(make_logits(odds=10), np.array([30]))
    assert base.mass_ratio is base.chi_eff is None


@pytest.mark.parametrize("center", [0.2, 0.203, 0.205])
def test_posterior_narrower_than_one_bin_keeps_its_width(center):
    narrow, values = stats.norm(center, 0.004), make_logits(odds=100)
    values[0, 1:43] = np.log(100 * np.diff(narrow.cdf(ECCENTRICITY_EDGES)) + 1e-30)
    result = Posterior.from_logits(values, np.array([30]))
    np.testing.assert_allclose(result.eccentricity[0], narrow.ppf([0.05, 0.5, 0.95]), atol=2e-4)


def make_eccentric_logits(means, deviation, odds=100):
    values = np.repeat(make_logits(odds), len(means), axis=0)
    probabilities = np.diff(stats.norm(means[:, None], deviation).cdf(ECCENTRICITY_EDGES))
    values[:, 1:43] = np.log(odds * probabilities + 1e-30)
    return values


@pytest.mark.parametrize(("deviation", "expected_deviation"), [(0.01, 0.008), (0.04, 0.0395)])
def test_excess_variance_removal_preserves_odds_and_chirp_mass(deviation, expected_deviation):
    wide_logits = make_eccentric_logits(np.array([0.203]), deviation)
    before, after = (
        Posterior.from_logits(
            posterior.remove_excess_variance(wide_logits, excess_deviation), np.array([30])
        )
        for excess_deviation in (0, 0.006)
    )
    expected = stats.norm(0.203, expected_deviation).ppf([0.05, 0.5, 0.95])
    np.testing.assert_allclose(after.eccentricity[0], expected, atol=5e-4)
    np.testing.assert_allclose(after.log_odds_eccentric, np.log(100), atol=1e-3)
    np.testing.assert_array_equal(after.chirp_mass, before.chirp_mass)


@pytest.mark.parametrize(("scatter", "excess_deviation"), [(0.008, 0.006), (0.013, 0)])
def test_fitted_excess_deviation_matches_scatter_of_true_values(scatter, excess_deviation):
    rng = np.random.default_rng(0)
    means = rng.uniform(0.1, 0.3, 4000)
    result = posterior.fit_excess_deviation(
        make_eccentric_logits(means, 0.01), rng.normal(means, scatter)
    )
    assert result == pytest.approx(excess_deviation, abs=6e-4)
