"""Fit the ratios of `models.higher_modes` to circular waveforms of SEOBNRv5HM."""

import numpy as np
from scipy.interpolate import CubicSpline

from chirpwatch.models.higher_modes import HIGHER_MODES, MAX_KNOT_COUNT, compute_mode_features
from chirpwatch.models.prior import MASS_RATIO_RANGE, MAX_SPIN, compute_chirp_mass_fraction
from chirpwatch.models.surrogate import CYCLES, SPLINE_MATRIX, BinaryParameters, WaveformSurrogate
from chirpwatch.stream.posterior.eob_waveforms import MODES, Binary, generate_modes

_TOTAL_MASS = 32.0
"""In solar masses: light enough for MAX_KNOT_COUNT. The ratios do not depend on it."""

_MAX_MASS_RATIO = 0.9
"""Below this, the sign of the (3,3) mode is clear."""

_LAST_CYCLE = 4
"""The ratios are held constant later, where the ringdown has faded."""


def _simulate_ratios(
    surrogate: WaveformSurrogate, mass_ratio: float, spin1: float, spin2: float
) -> np.ndarray:
    """Return the ratios (modes, MAX_KNOT_COUNT) of one binary."""
    chirp_mass = _TOTAL_MASS * float(compute_chirp_mass_fraction(mass_ratio))
    times, modes = generate_modes(Binary(chirp_mass, mass_ratio, spin1, spin2, 0.0, 0.0))
    mask = (times < 0) | (abs(modes[0]) > 1e-3 * abs(modes[0]).max())
    times, modes, phases = times[mask], modes[:, mask], -np.unwrap(np.angle(modes[0, mask]))
    orders = np.array([[order] for _, order in HIGHER_MODES])
    ratios = modes[[MODES.index(mode) for mode in HIGHER_MODES]] / abs(modes[0])
    ratios *= np.exp(0.5j * orders * phases)
    # A cycle of the (2,2) mode is half an orbit, which flips the odd modes. One sign is chosen.
    reference = ratios[HIGHER_MODES.index((3, 3)), 0]
    ratios *= np.sign(reference.real + reference.imag) ** orders
    # The surrogate's time 0 is the (2,2) mode's own peak, which is not exactly at its cycle 0.
    peaks = CubicSpline(phases, abs(modes[0])).derivative().roots()
    peak_phase = peaks[abs(peaks - phases[abs(modes[0]).argmax()]).argmin()]
    binaries = BinaryParameters(*np.c_[[_TOTAL_MASS, mass_ratio, spin1, spin2, 0]])
    knots = surrogate.compute_orbits(binaries).compute_knots(np.zeros(1), seconds=1)
    cycles = (phases - peak_phase) / (2 * np.pi) + np.interp(
        0, knots.times, CYCLES[-len(knots.times) :]
    )
    return CubicSpline(cycles, ratios, axis=1)(
        CYCLES[-MAX_KNOT_COUNT:].clip(cycles[0], _LAST_CYCLE)
    )


def fit_mode_coefficients(
    surrogate: WaveformSurrogate, rng: np.random.Generator, count: int = 400
) -> np.ndarray:
    """Return the coefficients (modes, terms, nodes) that fit `count` random binaries."""
    ratios = rng.uniform(MASS_RATIO_RANGE[0], _MAX_MASS_RATIO, count)
    spins = rng.uniform(-MAX_SPIN, MAX_SPIN, (2, count))
    targets = np.stack(
        [_simulate_ratios(surrogate, *row) for row in zip(ratios, *spins, strict=True)], axis=1
    )
    binaries = BinaryParameters(
        np.full(count, _TOTAL_MASS), ratios, spins[0], spins[1], np.zeros(count)
    )
    controls = targets @ np.linalg.pinv(SPLINE_MATRIX[-MAX_KNOT_COUNT:].astype(float), 1e-3).T
    return (np.linalg.pinv(compute_mode_features(binaries)) @ controls).astype(np.complex64)
