"""The prior of the estimator and of the posterior samples. See docs/posterior.md.

Masses are in the detector frame, in solar masses. The chirp mass is log-uniform, the mass ratio is
uniform, and each aligned spin has a symmetric beta distribution. Given those, an eccentric orbit
has a uniform eccentricity up to `compute_max_eccentricity`, where SEOBNRv5EHM is still valid.
"""

import numpy as np
from numpy.typing import ArrayLike

CHIRP_MASS_RANGE = 5.5, 140.0
MASS_RATIO_RANGE = 0.2, 1.0
MIN_MEDIAN_MASS_RATIO = 0.25
"""A posterior with a lower median is cut off by the prior."""

MAX_SPIN, SPIN_SHAPE = 0.9, 3.0
MAX_ECCENTRICITY = 0.6

REFERENCE_FREQUENCY = 15.0
"""Hz. Eccentricity is defined where the orbit-averaged (2,2) frequency has this value."""

MAX_REFERENCE_MASS = 200.0
"""A heavier binary is about to merge at REFERENCE_FREQUENCY. Its eccentricity is defined at the
same stage of the inspiral as at this total mass, and extrapolated with `evolve_eccentricity`."""

_ECCENTRICITIES = np.append(0, np.geomspace(1e-4, 0.95, 4096))
_INVERSE_FREQUENCIES = (
    _ECCENTRICITIES
    * (1 + 121 / 304 * _ECCENTRICITIES**2) ** (145 / 242)
    / (1 - _ECCENTRICITIES**2) ** (19 / 12)
)
"""Proportional to the frequency to the power -19/18, along any inspiral."""


def evolve_eccentricity(eccentricity: ArrayLike, frequency_ratio: ArrayLike) -> np.ndarray:
    """Return the eccentricity at `frequency_ratio` times the orbital frequency (Peters 1964)."""
    values = np.interp(np.asarray(eccentricity), _ECCENTRICITIES, _INVERSE_FREQUENCIES)
    values = values * np.power(frequency_ratio, -19 / 18)
    return np.interp(values, _INVERSE_FREQUENCIES, _ECCENTRICITIES)


def compute_frequency_ratio(eccentricity: ArrayLike, final_eccentricity: float) -> np.ndarray:
    """Return the `frequency_ratio` for which `evolve_eccentricity` gives `final_eccentricity`."""
    initial, final = (
        np.interp(np.asarray(value), _ECCENTRICITIES, _INVERSE_FREQUENCIES)
        for value in (eccentricity, final_eccentricity)
    )
    return (initial / final) ** (18 / 19)


def compute_start_frequency(total_mass: ArrayLike) -> np.ndarray:
    """Return the (2,2) frequency in Hz at which SEOBNRv5EHM is given its eccentricity."""
    return REFERENCE_FREQUENCY * np.minimum(1, np.divide(MAX_REFERENCE_MASS, total_mass))


def compute_max_eccentricity(total_mass: ArrayLike, chi_eff: ArrayLike) -> np.ndarray:
    """Return the prior's largest eccentricity at REFERENCE_FREQUENCY.

    Above it, the orbit is so close to the last stable one that SEOBNRv5EHM starts to fail.
    """
    mass_scale = 145 * (1 + 0.5 * np.minimum(chi_eff, 0.2))
    limit = 0.72 * np.exp(-np.minimum(total_mass, MAX_REFERENCE_MASS) / mass_scale)
    frequency_ratio = REFERENCE_FREQUENCY / compute_start_frequency(total_mass)
    return evolve_eccentricity(np.minimum(limit, MAX_ECCENTRICITY), frequency_ratio)


def compute_chirp_mass_fraction(mass_ratio: ArrayLike) -> np.ndarray:
    """Return the chirp mass divided by the total mass."""
    return np.divide(mass_ratio, np.add(1, mass_ratio) ** 2) ** 0.6


def compute_chi_eff(mass_ratio: ArrayLike, spin1: ArrayLike, spin2: ArrayLike) -> np.ndarray:
    """Return the mass-weighted mean of the aligned spins. `spin1` is the heavier body's."""
    return np.add(spin1, np.multiply(mass_ratio, spin2)) / np.add(1, mass_ratio)
