from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
from scipy import stats


@pytest.fixture
def measurements(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return import_module("posterior_measurements")


def test_sky_levels_match_those_of_a_fisher_distribution(measurements):
    concentration, center = 50, np.array([1.0, 0, 0])
    vectors = stats.vonmises_fisher(center, concentration, seed=0).rvs(2500)
    angles = {
        "ra": np.arctan2(vectors[:, 1], vectors[:, 0]) % (2 * np.pi),
        "dec": np.arcsin(vectors[:, 2]),
    }
    # Resampling repeats rows.
    columns = {name: np.repeat(values[:2000], 2) for name, values in angles.items()}
    targets = {name: values[2000:] for name, values in angles.items()}
    levels = measurements.compute_sky_levels(columns, targets)
    expected = 1 - np.exp(concentration * (vectors[2000:] @ center - 1))
    assert stats.kstest(levels, "uniform").pvalue > 0.01
    assert np.mean((levels <= 0.9) == (expected <= 0.9)) > 0.95
