"""The likelihood of sky directions, marginalized over all other parameters.

The model is BAYESTAR's (Singer & Price 2016, arXiv:1508.03634). The phase and the distance are
integrated in a table of one variable, and the orientation on a lattice. See docs/localization.md.
"""

import math
from dataclasses import dataclass
from functools import cache
from types import ModuleType
from typing import Annotated, Any

import numpy as np
import scipy.special

from chirpwatch.kernels.backend import (
    Array,
    ReductionKernel,
    device_function,
    get_array_module,
    iterate_columns,
    iterate_rows,
    sum_lanes,
)
from chirpwatch.kernels.scalar_math import compute_power, exponentiate

MIN_SOURCE_SNR = 4.0
"""The prior is uniform in volume, out to the distance at which the network SNR is this."""

MAX_COHERENT_SNR = 64
"""The end of the distance table. `SnrSamples.series` must be scaled to stay below it."""

ORIENTATION_COUNT, LATTICE_COUNT = 64, 8
"""Successive samples use different shifts of the lattice, so that its errors average out."""

_LATTICE_STEP = 0.2955
"""In turns. It spaces the points evenly in one lattice, and in the union of 2, 4 or 8 shifts."""

_TABLE_ROWS_PER_SNR = 128
_ZERO, _HALF, _ONE, _TWO = np.float32(0), np.float32(0.5), np.float32(1), np.float32(2)
_SIXTH, _TABLE_SCALE = np.float32(1 / 6), np.float32(_TABLE_ROWS_PER_SNR)
_MIN_RESPONSE_POWER, _MIN_EXPONENT = np.float32(1e-4), np.float32(-50)
"""With these floors, no term is subnormal or divides by zero."""

_SLOPE_SCALE, _SLOPE_OFFSET = np.float32(3.5), np.float32(4)
_DISTANCE_SLOPE_RATIO = np.float32(0.15)
"""Approximations to the table's slopes, which only reduce the error of reading it once."""

_NEGLIGIBLE_LOG_RATIO = np.float32(5)
"""A sample is skipped if its upper bound is so far below a term of the same direction."""


@dataclass(frozen=True)
class SnrSamples:
    """Samples of the template and the arrival time, the most probable first, on one device.

    series: (samples, detectors, lags) complex64, each detector's SNR around the arrival time.
    sensitivities: (samples, detectors) float32, in proportion to the template's norms, of norm 1.
    log_weights: (samples,) float32, the log of the prior over the probability of being sampled.
    horizons: (samples,) float32, the root sum square over the detectors of the distance at which
        an optimally oriented source has an SNR of 1, in any unit.
    min_log_bound: a sample after the first is skipped where its log weight plus half the sum of
        the squared SNRs is lower.
    """

    series: Array
    sensitivities: Array
    log_weights: Array
    horizons: Array
    min_log_bound: float


@cache
def _get_orientation_lattices(xp: ModuleType) -> Array:
    """(LATTICE_COUNT, 5, ORIENTATION_COUNT): the products of the plus and cross amplitudes.

    The rows are |plus|^2, |cross|^2, the two parts of 2 plus conj(cross), and the weight. Points
    are densest for edge-on orbits, where the polarization changes fastest.
    """
    shifts, points = np.indices((LATTICE_COUNT, ORIENTATION_COUNT))
    nodes = (2 * points + 1) / ORIENTATION_COUNT - 1
    cosines, weights = (nodes + nodes**3) / 2, (1 + 3 * nodes**2) / (2 * ORIENTATION_COUNT)
    # A polarization angle of pi / 2 only changes the phase, so twice the angle spans pi.
    angles = np.pi * (points * _LATTICE_STEP + 3 * shifts / LATTICE_COUNT)
    plus = (1 + cosines**2) / 2 * np.cos(angles) - 1j * cosines * np.sin(angles)
    cross = (1 + cosines**2) / 2 * np.sin(angles) + 1j * cosines * np.cos(angles)
    product = 2 * plus * cross.conj()
    rows = abs(plus) ** 2, abs(cross) ** 2, product.real, product.imag, weights
    return xp.asarray(np.stack(rows, axis=1, dtype=np.float32))


@cache
def _get_distance_table(xp: ModuleType) -> Array:
    """(rows, 3): the log of an integral over the source's SNR rho, and its means of rho^-1, rho^-2.

    The rows are coherent SNRs x, and the integrand is rho^-4 exp(-(rho^2 + x^2) / 2) I0(rho x).
    """
    knots, step = np.arange(0, MAX_COHERENT_SNR + 0.1, 0.25)[:, None], 0.1
    snrs = np.arange(MIN_SOURCE_SNR + step / 2, MAX_COHERENT_SNR + 6, step)
    likelihoods = np.exp(-((snrs - knots) ** 2) / 2) * scipy.special.i0e(snrs * knots)
    log_integrals = np.log(likelihoods @ (step * snrs[:, None] ** -np.arange(4, 7)))
    centers = (np.arange(MAX_COHERENT_SNR * _TABLE_ROWS_PER_SNR) + 0.5) / _TABLE_ROWS_PER_SNR
    zeroth, *others = (np.interp(centers, knots[:, 0], column) for column in log_integrals.T)
    return xp.asarray(np.stack([zeroth, *np.exp(others - zeroth)], axis=1, dtype=np.float32))


@device_function
def _find_table_row(half_snr_squared: Any) -> Any:
    row = np.int32(math.sqrt(_TWO * abs(half_snr_squared)) * _TABLE_SCALE)
    return min(row, MAX_COHERENT_SNR * _TABLE_ROWS_PER_SNR - 1)


@ReductionKernel
def _marginalize_directions(
    patterns: Annotated[Array, "complex64 (direction, detector)"],
    lags: Annotated[Array, "float32 (direction, detector)"],
    series: Annotated[Array, "complex64 (sample, detector, lag)"],
    sensitivities: Annotated[Array, "float32 (sample, detector)"],
    log_weights: Annotated[Array, "float32 (sample)"],
    horizons: Annotated[Array, "float32 (sample)"],
    min_log_bound: np.float32,
    lattices: Annotated[Array, "float32 (shift, 5, point)"],
    table: Annotated[Array, "float32 (row, 3)"],
    out: Annotated[Array, "float32 (3, direction)"],
) -> None:
    for direction in iterate_rows(len(patterns)):
        top, total, first_moment, second_moment = _ZERO, _ZERO, _ZERO, _ZERO
        for sample in range(len(series)):
            # The data and the network's response, projected on the two polarizations.
            plus_real = plus_imag = cross_real = cross_imag = bound = _ZERO
            plus_plus = cross_cross = plus_cross = _ZERO
            for detector in range(series.shape[1]):
                lag = np.int32(lags[direction, detector])
                x = lags[direction, detector] - np.float32(lag)
                w0, w1 = -_SIXTH * x * (x - _ONE) * (x - _TWO), _HALF * (x * x - _ONE) * (x - _TWO)
                w2, w3 = -_HALF * x * (x + _ONE) * (x - _TWO), _SIXTH * x * (x * x - _ONE)
                z0, z1 = series[sample, detector, lag - 1], series[sample, detector, lag]
                z2, z3 = series[sample, detector, lag + 1], series[sample, detector, lag + 2]
                real = w0 * z0.real + w1 * z1.real + w2 * z2.real + w3 * z3.real
                imag = w0 * z0.imag + w1 * z1.imag + w2 * z2.imag + w3 * z3.imag
                plus = sensitivities[sample, detector] * patterns[direction, detector].real
                cross = sensitivities[sample, detector] * patterns[direction, detector].imag
                plus_real, plus_imag = plus_real + plus * real, plus_imag + plus * imag
                cross_real, cross_imag = cross_real + cross * real, cross_imag + cross * imag
                plus_plus, cross_cross = plus_plus + plus * plus, cross_cross + cross * cross
                plus_cross += plus * cross
                bound += _HALF * (real * real + imag * imag)
            log_bound = bound + log_weights[sample]
            max_log_term = log_bound + table[_find_table_row(bound), 0]
            is_negligible = log_bound < min_log_bound or max_log_term < top - _NEGLIGIBLE_LOG_RATIO
            if sample > 0 and is_negligible:
                continue
            s0 = _HALF * compute_power(complex(plus_real, plus_imag))
            s1 = _HALF * compute_power(complex(cross_real, cross_imag))
            s2 = _HALF * (plus_real * cross_real + plus_imag * cross_imag)
            s3 = _HALF * (plus_imag * cross_real - plus_real * cross_imag)
            # The log of the table is nearly linear in the exponent. The sum includes that slope,
            # and the rest is read once, at the mean exponent.
            slope, shift = _SLOPE_SCALE / (bound + _SLOPE_OFFSET), sample % LATTICE_COUNT
            sum0 = sum1 = sum2 = sum_exponents = _ZERO
            for point in iterate_columns(lattices.shape[2]):
                c0, c1 = lattices[shift, 0, point], lattices[shift, 1, point]
                c2, c3 = lattices[shift, 2, point], lattices[shift, 3, point]
                power = c0 * plus_plus + c1 * cross_cross + c2 * plus_cross
                power = power if power > _MIN_RESPONSE_POWER else _MIN_RESPONSE_POWER
                exponent = (c0 * s0 + c1 * s1 + c2 * s2 + c3 * s3) / power - bound
                exponent = exponent if exponent > _MIN_EXPONENT else _MIN_EXPONENT
                response, likelihood = math.sqrt(power), exponentiate((_ONE - slope) * exponent)
                term = lattices[shift, 4, point] * power * response * likelihood
                distance = response * (_ONE - _DISTANCE_SLOPE_RATIO * slope * exponent)
                sum0, sum_exponents = sum0 + term, sum_exponents + term * exponent
                sum1, sum2 = sum1 + term * distance, sum2 + term * distance * distance
            sum0, sum1, sum2 = sum_lanes(sum0), sum_lanes(sum1), sum_lanes(sum2)
            mean_exponent = sum_lanes(sum_exponents) / sum0
            row = _find_table_row(bound + mean_exponent)
            horizon = horizons[sample] / (_ONE - _DISTANCE_SLOPE_RATIO * slope * mean_exponent)
            log_term = log_bound + math.log(sum0) + slope * mean_exponent + table[row, 0]
            new_top = log_term if sample == 0 or log_term > top else top
            rescale, weight = exponentiate(top - new_top), exponentiate(log_term - new_top)
            top, total = new_top, total * rescale + weight
            first_moment = first_moment * rescale + weight * table[row, 1] * horizon * (sum1 / sum0)
            second_moment *= rescale
            second_moment += weight * table[row, 2] * horizon * horizon * (sum2 / sum0)
        out[0, direction] = top + math.log(total)
        out[1, direction], out[2, direction] = first_moment / total, second_moment / total


def marginalize_directions(samples: SnrSamples, patterns: np.ndarray, lags: np.ndarray) -> Array:
    """Return (3, n): the log likelihood of n directions, and their mean distance and its square.

    patterns: (n, detectors) the antenna patterns, as F_plus + i F_cross.
    lags: (n, detectors) the fractional index of each arrival time in `samples.series`. Cubic
        interpolation reads from one lag before it to two lags after it.
    """
    xp = get_array_module(samples.series)
    out = xp.empty((3, len(patterns)), np.float32)
    _marginalize_directions(
        (len(patterns),),
        xp.asarray(np.ascontiguousarray(patterns, np.complex64)),
        xp.asarray(np.ascontiguousarray(lags, np.float32)),
        samples.series,
        samples.sensitivities,
        samples.log_weights,
        samples.horizons,
        np.float32(samples.min_log_bound),
        _get_orientation_lattices(xp),
        _get_distance_table(xp),
        out,
    )
    return out
