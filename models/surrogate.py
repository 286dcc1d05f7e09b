"""A fast surrogate of the (2,2) mode of SEOBNRv5EHM (Gamboa et al., arXiv:2412.12823).

Against the mode's own phase, the logs of its period and its amplitude are short Fourier series in
the orbit's radial phase. Their coefficients, and the rate of the radial phase, are splines in the
number of cycles before the merger. The splines' control points are polynomials in the mass ratio,
the spins and an eccentricity scale. `training.surrogate` fits them over the whole prior.
"""

from dataclasses import dataclass
from functools import cache, cached_property, partial
from itertools import accumulate
from typing import Self

import numpy as np

from chirpwatch.kernels.backend import iterate_tiles
from chirpwatch.kernels.conversions import SOLAR_MASS_SECONDS
from chirpwatch.kernels.eccentric_knots import SERIES_LENGTH, evaluate_knots, pack_knots_backward
from chirpwatch.kernels.storage import load_npz
from chirpwatch.kernels.td_waveforms import KNOTS_PER_CYCLE, CompressedWaveforms
from chirpwatch.models.model_card import WEIGHTS_DIRECTORY
from chirpwatch.models.prior import (
    REFERENCE_FREQUENCY,
    compute_chi_eff,
    compute_chirp_mass_fraction,
    compute_start_frequency,
    evolve_eccentricity,
)

SURROGATE_PATH = WEIGHTS_DIRECTORY / "surrogate.npz"

RINGDOWN_CYCLES = 7
CYCLES = np.arange(-320 * KNOTS_PER_CYCLE, RINGDOWN_CYCLES * KNOTS_PER_CYCLE) / KNOTS_PER_CYCLE
"""Each knot's phase in cycles. It is 0 where the merger is on average over the radial phase."""

_NODE_SPACING, _MERGER_CYCLES = 0.3, 1.5
_POSITIONS = np.arcsinh(CYCLES / _MERGER_CYCLES) / _NODE_SPACING
FIRST_NODES, _FRACTIONS = (_POSITIONS - _POSITIONS[0]).astype(int), (_POSITIONS - _POSITIONS[0]) % 1
_CUBIC_BASIS = np.array([[1, 4, 1, 0], [-3, 0, 3, 0], [3, -6, 3, 0], [-1, 3, -3, 1]]) / 6
NODE_WEIGHTS = (np.vander(_FRACTIONS, 4, increasing=True) @ _CUBIC_BASIS).astype(np.float32)
"""(knots, 4): the weights of a cubic B-spline's four nodes from FIRST_NODES on."""

NODE_CYCLES = _MERGER_CYCLES * np.sinh(
    _NODE_SPACING * (_POSITIONS[0] + np.arange(-1, FIRST_NODES[-1] + 3))
)
SPLINE_MATRIX = np.zeros((len(CYCLES), len(NODE_CYCLES)), np.float32)
np.put_along_axis(SPLINE_MATRIX, FIRST_NODES[:, None] + range(4), NODE_WEIGHTS, axis=1)

# A monomial's order is a weighted sum of its exponents: those of the log symmetric mass ratio, of
# chi_eff, and of two measures of the spins' difference. The stored coefficients follow this order.
_compute_order = partial(np.dot, b=(12, 10, 21, 30))
_EXPONENTS: np.ndarray = np.array(sorted(np.ndindex(5, 6, 3, 2), key=_compute_order)[:32])
_ORDERS = _compute_order(_EXPONENTS)
FEATURE_POWERS, _FEATURE_INDICES = np.nonzero(np.c_[[52, 36, 40, 24, 30, 12, 12]] >= _ORDERS)
"""The power of the eccentricity scale in each feature. Higher powers have fewer spin terms."""

_ORBIT_EXPONENTS = np.indices((8, 5)).reshape(2, -1)
"""The powers of the start's speed and of its squared eccentricity."""

LABEL_TERMS = np.nonzero(np.add.outer(_ORDERS, 10 * _ORBIT_EXPONENTS.sum(axis=0)) <= 66)
"""A label's term is the product of the spin feature and the orbit's feature at these indices."""

_TILE_WAVEFORMS = 32


@dataclass(frozen=True)
class BinaryParameters:
    """Arrays (n,) within `models.prior`. Masses are in solar masses, and spins are aligned."""

    total_masses: np.ndarray
    mass_ratios: np.ndarray
    spins1: np.ndarray
    spins2: np.ndarray
    eccentricities: np.ndarray

    @property
    def start_eccentricities(self) -> np.ndarray:
        """The eccentricities at `compute_start_frequency`."""
        ratios = compute_start_frequency(self.total_masses) / REFERENCE_FREQUENCY
        return evolve_eccentricity(self.eccentricities, ratios)

    @cached_property
    def spin_features(self) -> np.ndarray:
        """Monomials (terms, n) of the mass ratio and the spins, in order of importance."""
        ratios, difference = self.mass_ratios, (self.spins1 - self.spins2) / 1.5
        variables = [
            np.log(ratios / (1 + ratios) ** 2 / 0.186) / 0.3,
            compute_chi_eff(ratios, self.spins1, self.spins2) / 0.7,
            2 * difference * (1 - ratios) / (1 + ratios),
            difference**2,
        ]
        return _multiply_powers(variables, _EXPONENTS.T)

    def compute_label_features(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the orbit's features (terms, n) for the labels, and their leading orders (3, n).

        The labels are the eccentricity scale, the radial phase from the start frequency to the last
        knot, and the number of cycles before the merger that SEOBNRv5EHM generates.
        """
        speeds = _compute_start_speeds(self.total_masses)
        eccentricities, ratios = self.start_eccentricities, self.mass_ratios
        variables = [(speeds - 0.25) / 0.11, eccentricities**2 / 0.18 - 1]
        features = _multiply_powers(variables, _ORBIT_EXPONENTS)
        phases = (1 + ratios) ** 2 / (32 * ratios * speeds**5)
        scales = eccentricities * ((phases + 15) / 60) ** (-19 / 30)
        return features, np.array([scales, phases * (1 - eccentricities**2) ** 2, phases + 30])


def _multiply_powers(variables: list[np.ndarray], exponents: np.ndarray) -> np.ndarray:
    """Return the monomials (terms, n) of `variables` for `exponents` (variables, terms)."""
    result = np.ones((exponents.shape[1], len(variables[0])), variables[0].dtype)
    for values, powers in zip(variables, exponents, strict=True):
        table = list(accumulate([np.ones_like(values)] + [values] * powers.max(), np.multiply))
        result *= np.array(table)[powers]
    return result


def compute_spline_features(spin_features: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """Return the control points' features (terms, n), for eccentricity `scales` (n,)."""
    powers = _multiply_powers([scales.astype(np.float32)], FEATURE_POWERS[None])
    return spin_features.astype(np.float32)[_FEATURE_INDICES] * powers


def _compute_start_speeds(total_masses: np.ndarray) -> np.ndarray:
    """Return the orbital speeds at `compute_start_frequency`, in units of the speed of light."""
    frequencies = compute_start_frequency(total_masses)
    return np.cbrt(np.pi * SOLAR_MASS_SECONDS * total_masses * frequencies)


def convert_to_relativistic_anomaly(
    mean_anomaly: np.ndarray, eccentricity: np.ndarray, total_mass: np.ndarray
) -> np.ndarray:
    """Return the angle from periastron, in [0, 2 pi), for `BinaryParameters.start_eccentricities`.

    This is Kepler's equation, with the first post-Newtonian correction to its eccentricity.
    """
    eccentricity = eccentricity * (1 - 3 * _compute_start_speeds(total_mass) ** 2)
    eccentric_anomaly = np.asarray(mean_anomaly, float)
    for _ in range(40):
        eccentric_anomaly = mean_anomaly + eccentricity * np.sin(eccentric_anomaly)
    sine = np.sqrt(1 - np.square(eccentricity)) * np.sin(eccentric_anomaly)
    return np.arctan2(sine, np.cos(eccentric_anomaly) - eccentricity) % (2 * np.pi)


@dataclass(frozen=True)
class Orbits:
    """All of n waveforms but their radial phases.

    controls: (nodes, functions, n), as `evaluate_knots` reads them.
    phase_advances: (n,) the radial phase at the last knot, minus the mean anomaly at the start.
    knot_counts: (n,) how many of the last knots are valid.
    """

    binaries: BinaryParameters
    controls: np.ndarray
    phase_advances: np.ndarray
    knot_counts: np.ndarray

    def compute_knots(self, mean_anomalies: np.ndarray, seconds: float) -> CompressedWaveforms:
        """Return the last `seconds` before the merger, with amplitudes |h22| r / M."""
        binaries, count = self.binaries, len(self.knot_counts)
        max_durations = seconds / (SOLAR_MASS_SECONDS * binaries.total_masses)
        chirp_durations = max_durations / compute_chirp_mass_fraction(binaries.mass_ratios)
        # The leading-order number of cycles, with a margin.
        max_cycles = 1.25 / np.pi * (chirp_durations / 5) ** (5 / 8) + RINGDOWN_CYCLES + 5
        knot_counts = np.minimum(self.knot_counts, (KNOTS_PER_CYCLE * max_cycles).astype(int))
        phases = ((mean_anomalies + self.phase_advances) % (2 * np.pi)).astype(np.float32)
        packed, offsets = np.empty((2, knot_counts.sum()), np.float32), np.empty(count + 1, int)
        offsets[-1] = packed.shape[1]
        for tile in reversed(list(iterate_tiles(np, count, _TILE_WAVEFORMS))):
            controls, length = self.controls[..., tile].copy(), knot_counts[tile].max()
            durations, amplitudes = np.empty((2, length, controls.shape[2]), np.float32)
            spline = controls, FIRST_NODES[-length:], NODE_WEIGHTS[-length:]
            evaluate_knots(*spline, phases[tile], controls[0].copy(), durations, amplitudes)
            pack_knots_backward(
                *(durations, amplitudes, knot_counts[tile], max_durations[tile]),
                *((RINGDOWN_CYCLES + 2) * KNOTS_PER_CYCLE, packed),
                offsets[tile.start : tile.stop + 1],
            )
        return CompressedWaveforms(
            packed[0, offsets[0] :], packed[1, offsets[0] :], offsets - offsets[0]
        )

    def compute_phase_advances(self, seconds: float) -> np.ndarray:
        """Return roughly the radial phase (n,) `seconds` before merger, less the mean anomaly."""
        knots = _get_coarse_knots(int(self.knot_counts.max()))
        weights = SPLINE_MATRIX[knots]
        mean, cosine, rates = (weights @ self.controls[:, row] for row in (0, 1, 2 * SERIES_LENGTH))
        # The mean of exp(cosine * cos(phase)), to second order.
        durations = np.exp(mean.clip(-8, 8)) * (1 + cosine.clip(-2, 2) ** 2 / 4)
        steps = np.gradient(-knots).astype(np.float32)[:, None]
        durations *= steps * (CYCLES[knots, None] < 0)
        remaining = seconds / (SOLAR_MASS_SECONDS * self.binaries.total_masses) - durations.cumsum(
            0
        )
        fractions = (1 + remaining / (durations + 1e-9)).clip(0, 1)
        return self.phase_advances - (fractions * steps * rates).sum(axis=0)


def _get_coarse_knots(knot_count: int) -> np.ndarray:
    """Return indices of the last `knot_count` knots, backward, in steps that grow."""
    ages = np.arange(64) ** 2 // 3 + 6 * np.arange(64)
    return len(CYCLES) - 1 - ages[ages < min(knot_count, len(CYCLES))]


@dataclass(frozen=True)
class WaveformSurrogate:
    """The fitted coefficients. The field names are stored keys.

    spline_coefficients: (nodes, functions, terms), for `compute_spline_features`.
    label_coefficients: (3, terms), for LABEL_TERMS.
    """

    spline_coefficients: np.ndarray
    label_coefficients: np.ndarray

    @classmethod
    @cache
    def load(cls) -> Self:
        """Return the shipped surrogate."""
        return cls(**load_npz(SURROGATE_PATH))

    def compute_orbits(self, binaries: BinaryParameters) -> Orbits:
        """Return the splines of `binaries`."""
        features, leading_orders = binaries.compute_label_features()
        matrices = np.zeros((3, len(_ORDERS), len(features)))
        matrices[:, *LABEL_TERMS] = self.label_coefficients
        labels = np.einsum("lsn,sn->ln", matrices @ features, binaries.spin_features)
        scales, phase_advances, cycles = labels * leading_orders
        features = compute_spline_features(binaries.spin_features, scales)
        node_count, function_count, _ = self.spline_coefficients.shape
        controls = self.spline_coefficients.reshape(node_count * function_count, -1) @ features
        knot_counts = (KNOTS_PER_CYCLE * (np.maximum(cycles, 4) + RINGDOWN_CYCLES)).astype(int)
        controls = controls.reshape(node_count, function_count, -1)
        return Orbits(binaries, controls, phase_advances, np.minimum(knot_counts, len(CYCLES)))

    def generate(
        self,
        total_masses: np.ndarray,
        mass_ratios: np.ndarray,
        spins1: np.ndarray,
        spins2: np.ndarray,
        eccentricities: np.ndarray,
        mean_anomalies: np.ndarray,
        seconds: float,
    ) -> CompressedWaveforms:
        """Return the last `seconds` of each binary (n,), with amplitudes |h22| r / M.

        `eccentricities` are at REFERENCE_FREQUENCY, and `mean_anomalies` (radians) at
        `compute_start_frequency`. The other arguments are the fields of `BinaryParameters`.
        """
        arrays = total_masses, mass_ratios, spins1, spins2, eccentricities
        binaries = BinaryParameters(*(np.asarray(array, float) for array in arrays))
        return self.compute_orbits(binaries).compute_knots(mean_anomalies, seconds)
