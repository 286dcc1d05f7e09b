"""The call to pyseobnr, for SEOBNRv5HM and SEOBNRv5EHM (Gamboa et al., arXiv:2412.12823)."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np


def run_seobnr(
    parameters: Sequence[float],
    orbital_frequency: float,
    modes: Sequence[tuple[int, int]],
    settings: dict[str, Any],
    orbit: tuple[float, float] | None = None,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the times (n,), h r / M of `modes` (modes, n), and pyseobnr's table of the dynamics.

    `parameters` are the total mass in solar masses, the mass ratio up to 1, and both aligned spins.
    `orbit` is the eccentricity and the relativistic anomaly at the start, or None for SEOBNRv5HM.
    The times and the start's `orbital_frequency` are in units of the total mass.
    """
    from pyseobnr.generate_waveform import generate_modes_opt

    logging.getLogger("pyseobnr").setLevel(logging.CRITICAL)
    total_mass, mass_ratio, spin1, spin2 = parameters
    options: dict[str, Any] = {}
    if orbit:
        options = {"approximant": "SEOBNRv5EHM", "eccentricity": orbit[0], "rel_anomaly": orbit[1]}
    settings = settings | {"M": total_mass, "return_modes": list(modes), "lmax_nyquist": 1}
    times, values, model = generate_modes_opt(
        1 / mass_ratio, spin1, spin2, orbital_frequency, settings=settings, debug=True, **options
    )
    return times, np.array([values[f"{degree},{order}"] for degree, order in modes]), model.dynamics
