"""Reweighting extrinsic draws of the (2,2) mode's posterior for the higher modes."""

from functools import cache
from itertools import combinations_with_replacement

import numpy as np
from numpy.polynomial.polynomial import polyval

from chirpwatch.kernels.whitening import make_complex
from chirpwatch.models.higher_modes import SURROGATE_MODES
from chirpwatch.stream.posterior.extrinsic import MIN_SNR, ExtrinsicDraws, ExtrinsicSamples
from chirpwatch.stream.posterior.matched_filter import (
    FINE_HALF_WIDTH,
    compute_horizons,
    interpolate_mode_snrs,
)

_ORDERS = np.array([order for _, order in SURROGATE_MODES])
_OVERLAP_MATRIX = (np.c_[:5] == _ORDERS).astype(np.complex64)
_INCLINATIONS = np.linspace(0, np.pi, 1025)

_PHASE_OFFSETS = np.linspace(-4.5, 4.5, 7, dtype=np.float32)[:, None, None]
"""Around each of the (2,2) mode's two best orbital phases, in standard deviations."""


@cache
def _tabulate_harmonics() -> np.ndarray:
    """Return the spherical harmonics (modes, inclinations), relative to a face-on (2,2) mode."""
    from lal import SpinWeightedSphericalHarmonic

    values = np.array(
        [
            [SpinWeightedSphericalHarmonic(angle, 0, -2, *mode) for mode in SURROGATE_MODES]
            for angle in _INCLINATIONS
        ]
    )
    return (values.real / values[0, 0].real).T.astype(np.float32)


def _project_modes(samples: ExtrinsicSamples, indices: np.ndarray) -> np.ndarray:
    """Return the responses (modes, detectors, n, draws) of the samples at `indices` (n, draws)."""
    rows = (samples.columns["theta_jn"][indices] / _INCLINATIONS[1]).round().astype(int)
    harmonics, mirrored = (_tabulate_harmonics().take(row, 1)[:, None] for row in (rows, -1 - rows))
    patterns = samples.patterns.take(indices, axis=1)
    responses = patterns * harmonics + patterns.conj() * mirrored
    responses[0] = samples.responses.take(indices, axis=1)
    return responses


def _weigh_phases(
    overlaps: np.ndarray, products: np.ndarray, phasors: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the log likelihood summed over the phases, and the mean squared SNR and horizon.

    The waveform's overlap with the data and its squared norm are the real parts of polynomials in
    `phasors` (phases, n, draws). `overlaps` and `products` (powers, n, draws) are the coefficients.
    """
    horizons = np.sqrt(np.maximum(polyval(phasors, products, tensor=False).real, 1e-6))
    powers = np.maximum(polyval(phasors, overlaps, tensor=False).real / horizons, MIN_SNR) ** 2
    log_weights = powers / 2 + 3 * np.log(horizons) - 2 * np.log(powers)
    maxima = log_weights.max(axis=0)
    weights = np.exp(np.maximum(log_weights - maxima, -50))
    totals = weights.sum(axis=0)
    mean_powers, mean_horizons = ((weights * x).sum(axis=0) / totals for x in (powers, horizons))
    return maxima + np.log(totals), mean_powers, mean_horizons


def weigh_higher_modes(
    draws: ExtrinsicDraws,
    samples: ExtrinsicSamples,
    snrs: np.ndarray,
    grams: np.ndarray,
    lags: np.ndarray,
) -> ExtrinsicDraws:
    """Return `draws` for all modes, marginalized over the orbital phase and the distance.

    `snrs` and `grams` are from `MatchedFilter.compute_snrs`. The times of `samples` count from
    `lags` (n,).
    """
    responses = _project_modes(samples, draws.indices)
    arrivals = lags[:, None] + samples.time_indices.take(draws.indices, axis=1) - FINE_HALF_WIDTH
    overlaps = interpolate_mode_snrs(snrs, arrivals) * compute_horizons(grams).T[..., None]
    overlaps = (responses.conj() * overlaps).sum(axis=1)
    products = np.zeros((np.ptp(_ORDERS) + 1, *draws.indices.shape), np.complex64)
    for first, second in combinations_with_replacement(np.argsort(_ORDERS), 2):
        factors = (1 if first == second else 2) * grams[:, :, first, second].T[..., None]
        terms = responses[first] * factors * responses[second].conj()
        products[_ORDERS[second] - _ORDERS[first]] += terms.sum(axis=0)

    phases = _PHASE_OFFSETS * (0.5 / np.maximum(draws.snrs, MIN_SNR)) - np.angle(overlaps[0]) / 2
    phasors = make_complex(np.float32(1), phases)
    log_sums, powers, horizons = _weigh_phases(
        np.tensordot(_OVERLAP_MATRIX, overlaps, 1), products, np.r_[phasors, -phasors]
    )
    # The sum for the (2,2) mode alone, on the same phases, normalizes each draw.
    dominant = np.tensordot(_OVERLAP_MATRIX[:3, :1], overlaps[:1], 1), draws.horizons[None] ** 2
    log_weights = draws.log_weights + log_sums - _weigh_phases(*dominant, phasors)[0] - np.log(2)
    # The mean over the phase lowers the squared SNR by 1.
    return ExtrinsicDraws(draws.indices, np.sqrt(powers + 1), horizons, log_weights)
