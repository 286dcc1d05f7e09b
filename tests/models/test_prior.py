import numpy as np
import pytest
from scipy.integrate import solve_ivp

from chirpwatch.models import prior


@pytest.mark.parametrize("eccentricity", [0.01, 0.3, 0.6])
@pytest.mark.parametrize("frequency_ratio", [2 / 3, 4])
def test_eccentricity_follows_the_differential_equation_of_peters(eccentricity, frequency_ratio):
    def compute_slope(_, e):
        """de / d ln f, from equations 5.6 and 5.7 of Peters 1964."""
        decay = 1 + 73 / 24 * e**2 + 37 / 96 * e**4
        return -19 / 18 * e * (1 - e**2) * (1 + 121 / 304 * e**2) / decay

    solution = solve_ivp(compute_slope, (0, np.log(frequency_ratio)), [eccentricity], rtol=1e-8)
    result = prior.evolve_eccentricity(eccentricity, frequency_ratio)
    assert result == pytest.approx(solution.y[0, -1], rel=1e-3)


def test_max_eccentricity_falls_continuously_with_mass_and_with_opposed_spin():
    masses = np.geomspace(12, 460, 2000)
    aligned, opposed = (prior.compute_max_eccentricity(masses, chi_eff) for chi_eff in (0, -0.8))
    assert aligned[0] == pytest.approx(prior.MAX_ECCENTRICITY)
    assert -0.002 < np.diff(aligned).min() < np.diff(aligned).max() < 1e-9
    assert (opposed < aligned + 1e-9).all()
    assert opposed[-1] > 0
