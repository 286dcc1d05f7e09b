"""Fit the surrogate by alternating linear least squares with updates of each waveform's labels.

A waveform's labels are its eccentricity scale, the offset of its merger from the average one, and
its radial phase at the last knot. At the end they are regressed on the binary's parameters.
"""

import logging
from collections.abc import Sequence

import numpy as np
import scipy.linalg
from scipy.interpolate import CubicSpline
from scipy.ndimage import gaussian_filter1d

from chirpwatch.kernels.eccentric_knots import HARMONIC_COUNT, SERIES_LENGTH
from chirpwatch.kernels.td_waveforms import KNOTS_PER_CYCLE
from chirpwatch.models.surrogate import (
    CYCLES,
    FEATURE_POWERS,
    FIRST_NODES,
    LABEL_TERMS,
    NODE_CYCLES,
    NODE_WEIGHTS,
    SPLINE_MATRIX,
    BinaryParameters,
    WaveformSurrogate,
    compute_spline_features,
    convert_to_relativistic_anomaly,
)

logger = logging.getLogger(__name__)

# Harmonic k is proportional to the eccentricity to the power k, times an even function of it.
_HARMONICS = np.c_[(np.arange(SERIES_LENGTH) + 1) // 2]
_SERIES, _FEATURES = np.nonzero(
    (FEATURE_POWERS >= _HARMONICS) & ((FEATURE_POWERS - _HARMONICS) % 2 == 0)
)

_SCALE_CYCLE, _LAST_INSPIRAL_CYCLE = -10, -5
_NODE_ECCENTRICITIES = ((np.maximum(-NODE_CYCLES, 0) + 3) / (3 - _SCALE_CYCLE)) ** (19 / 30)
"""The eccentricity at each node for a scale of 1, to leading order (Peters 1964)."""

_TERM_SCALES = (np.c_[_NODE_ECCENTRICITIES / 0.4] ** FEATURE_POWERS[_FEATURES]).astype(np.float32)
"""(nodes, terms): they make the terms of order 1 at each node, for the ridge and for precision."""


def _compute_series(phases: np.ndarray) -> np.ndarray:
    """Return the Fourier basis (n, SERIES_LENGTH)."""
    angles = np.outer(phases, np.arange(HARMONIC_COUNT + 1)).astype(np.float32)
    return np.delete(np.stack([np.cos(angles), np.sin(angles)], 2).reshape(len(angles), -1), 1, 1)


class _Example:
    """One waveform with its labels. `radial_phases` (knots,) enter its Fourier series."""

    def __init__(self, track: np.ndarray, spin_features: np.ndarray) -> None:
        cycles, *values, eccentricities = track
        self._spline, self._spin_features = CubicSpline(cycles, values, axis=1), spin_features
        self.scale = float(np.interp(_SCALE_CYCLE, cycles, eccentricities))
        self.offset, self.final_phase, self.weight = 0.0, 0.0, 1.0
        self.cycle_count, self.first_knot = -cycles[0], int(CYCLES.searchsorted(cycles[0]))
        self.cycles = CYCLES[self.first_knot :]
        # The start is tapered in use, and the ringdown fades.
        self.weights = np.minimum((self.cycles - self.cycles[0]) / 2, 1) * (
            self.cycles < cycles[-2]
        )
        self.weights *= np.exp(-0.4 * np.maximum(self.cycles - 1, 0))
        anomalies = self.resample(0)[1]
        # The anomaly oscillates about the radial phase, which is smooth.
        wobbles = 0.4 * np.interp(self.cycles, cycles, eccentricities) * np.sin(anomalies)
        self.radial_phases = anomalies - wobbles

    def resample(self, offset: float) -> tuple[np.ndarray, np.ndarray]:
        """Return the targets (knots, 3) and the relativistic anomalies (knots,)."""
        cycles = np.append(self.cycles, self.cycles[-1] + 1 / KNOTS_PER_CYCLE) + offset
        times, log_amplitudes, anomalies = self._spline(cycles)
        log_durations = np.log(np.maximum(np.diff(times), 1e-3))
        return np.c_[log_durations, log_amplitudes[:-1], np.diff(anomalies)], anomalies[:-1]

    def compute_terms(self, scale: float) -> np.ndarray:
        """Return the terms (nodes, terms) that the coefficients multiply."""
        features = compute_spline_features(self._spin_features[:, None], np.array([scale]))
        return _TERM_SCALES * features[_FEATURES, 0]

    def predict(
        self, coefficients: np.ndarray, scale: float, radial_phases: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the first two targets (knots, 2), and the radial phases less the last one."""
        is_in_series = (np.c_[range(SERIES_LENGTH)] == _SERIES).astype(np.float32)
        controls = is_in_series @ (self.compute_terms(scale)[..., None] * coefficients)
        values = SPLINE_MATRIX[self.first_knot :] @ controls.reshape(len(controls), -1)
        values = values.reshape(-1, SERIES_LENGTH, 3)
        targets = np.einsum("ks,ksf->kf", _compute_series(radial_phases), values[..., :2])
        return targets, -np.cumsum(values[::-1, 0, 2], dtype=float)[::-1]

    def _compute_residuals(
        self, coefficients: np.ndarray, last_cycle: float, log_factor: float, shift: float
    ) -> np.ndarray:
        phases = self.radial_phases + shift * KNOTS_PER_CYCLE * np.gradient(self.radial_phases)
        predicted, advances = self.predict(coefficients, self.scale * np.exp(log_factor), phases)
        errors = (self.resample(self.offset + shift)[0][:, :2] - predicted) * self.weights[:, None]
        errors = errors[self.cycles < last_cycle]
        # The errors that accumulate, of the mode's phase and the radial phase, matter most.
        drifts = errors[:, 0].cumsum(), (phases - advances)[self.cycles < _LAST_INSPIRAL_CYCLE]
        return np.concatenate([errors.ravel(), *(0.03 * (row - row.mean()) for row in drifts)])

    def update_labels(self, coefficients: np.ndarray, last_cycle: float) -> None:
        """Take a Gauss-Newton step of the scale and the offset, for knots before `last_cycle`."""
        residuals, *shifted = (
            self._compute_residuals(coefficients, last_cycle, *steps)
            for steps in ((0, 0), (0.003, 0), (0, 0.003))
        )
        jacobian = (residuals - shifted) / 0.003
        steps = np.linalg.solve(jacobian @ jacobian.T + 1e-4 * np.eye(2), jacobian @ residuals)
        self.scale *= np.exp(steps[0].clip(-0.3, 0.3))
        self.offset += steps[1].clip(-0.3, 0.3)

    def update_radial_phases(self, coefficients: np.ndarray, is_final: bool) -> float:
        """Follow the waveform's anomaly or, if `is_final`, the model. Return the RMS error."""
        targets, anomalies = self.resample(self.offset)
        advances = self.predict(coefficients, self.scale, self.radial_phases)[1]
        differences = gaussian_filter1d(anomalies - advances, 2 * KNOTS_PER_CYCLE)
        self.final_phase = float(np.average(differences, weights=self.weights))
        self.radial_phases = advances + (self.final_phase if is_final else differences)
        errors, shifted = (
            (targets[:, :2] - self.predict(coefficients, self.scale, self.radial_phases + shift)[0])
            * self.weights[:, None]
            for shift in (0, 0.02)
        )
        if is_final:
            # The anomaly lags the true periastron by up to 0.2 rad.
            slopes = (errors - shifted) / 0.02
            step = np.vdot(slopes, errors) / (np.vdot(slopes, slopes) + 1e-3)
            self.final_phase += step
            self.radial_phases += step
            errors -= step * slopes
        # The worst waveforms, at the prior's edge, must not bias the others.
        self.weight = 1 / np.hypot(1, errors[:, 0].std() / 0.02)
        return float(errors[:, 0].std())


def _refine_coefficients(examples: Sequence[_Example], coefficients: np.ndarray) -> np.ndarray:
    """Return the least-squares `coefficients` (nodes, terms, 3), as a correction to these."""
    node_count, term_count, _ = coefficients.shape
    current = coefficients.reshape(-1, 3)
    ridge = np.tile(1e-7 + 1e-4 * (FEATURE_POWERS[_FEATURES] > 0), node_count)
    gram, gradient = np.diag(ridge), -ridge[:, None] * current
    for start in range(0, len(examples), 50):
        blocks: list[list[np.ndarray]] = [[] for _ in range(node_count - 3)]
        for index, example in enumerate(examples[start : start + 50]):
            # Adjacent knots are nearly redundant.
            rows = np.arange(index % 2, len(example.cycles), 2)
            knots, terms = example.first_knot + rows, example.compute_terms(example.scale)
            weights = (example.weight * example.weights[rows, None]).astype(np.float32)
            series = (weights * _compute_series(example.radial_phases[rows]))[:, None, _SERIES]
            design = (
                NODE_WEIGHTS[knots, :, None] * terms[FIRST_NODES[knots, None] + range(4)] * series
            )
            targets = (weights * example.resample(example.offset)[0][rows]).astype(np.float32)
            edges = FIRST_NODES[knots].searchsorted(range(1, len(blocks)))
            parts = np.split(np.hstack([design.reshape(len(rows), -1), targets]), edges)
            for block, part in zip(blocks, parts, strict=True):
                block.append(part)
        for node, block in enumerate(blocks):
            design, targets = np.hsplit(np.vstack(block), [-3])
            columns = slice(node * term_count, (node + 4) * term_count)
            gram[columns, columns] += design.T @ design
            gradient[columns] += design.T @ (targets - design @ current[columns])
    # This damps the directions that single precision does not resolve.
    gram[np.diag_indices_from(gram)] *= 1 + 3e-7
    step = scipy.linalg.solve(gram, gradient, assume_a="gen", overwrite_a=True)
    return (current + step).reshape(coefficients.shape).astype(np.float32)


def _regress_labels(
    examples: Sequence[_Example], binaries: BinaryParameters, relativistic_anomalies: np.ndarray
) -> np.ndarray:
    features, leading_orders = binaries.compute_label_features()
    features = binaries.spin_features[LABEL_TERMS[0]] * features[LABEL_TERMS[1]]
    labels = np.array([(row.scale, row.final_phase, row.cycle_count) for row in examples]).T
    grid = np.linspace(0, 2 * np.pi, 512, endpoint=False)
    eccentricities = binaries.start_eccentricities
    anomalies = convert_to_relativistic_anomaly(
        grid, np.c_[eccentricities], np.c_[binaries.total_masses]
    )
    pairs = zip(relativistic_anomalies, anomalies, strict=True)
    labels[1] -= [np.interp(value, [*row, 2 * np.pi], [*grid, 2 * np.pi]) for value, row in pairs]
    # A nearly circular orbit does not measure the first two labels, and a long one needs them most.
    precisions = np.minimum(10 * eccentricities, 1)
    weights = precisions * leading_orders[2] / 100 / labels[0], precisions, 1 / labels[2]
    coefficients = []
    for targets, leading_order, row_weights in zip(labels, leading_orders, weights, strict=True):
        design = features * leading_order * row_weights
        gram = design @ design.T + 1e-4 * np.eye(len(design))
        coefficients.append(np.linalg.solve(gram, design @ (targets * row_weights)))
    return np.array(coefficients)


def fit_surrogate(
    binaries: BinaryParameters, relativistic_anomalies: np.ndarray, tracks: Sequence[np.ndarray]
) -> WaveformSurrogate:
    """Return the surrogate of `tracks`, which are the results of `simulate_track`."""
    examples = [_Example(*pair) for pair in zip(tracks, binaries.spin_features.T, strict=True)]
    coefficients = np.zeros((*_TERM_SCALES.shape, 3), np.float32)
    # The offsets converge quickly only while the merger, which pins them, is left out.
    last_cycles = None, _LAST_INSPIRAL_CYCLE, _LAST_INSPIRAL_CYCLE, np.inf, np.inf
    for iteration, last_cycle in enumerate(last_cycles, start=1):
        coefficients, errors = _refine_coefficients(examples, coefficients), []
        for example in examples:
            if last_cycle is not None:
                example.update_labels(coefficients, last_cycle)
            errors.append(example.update_radial_phases(coefficients, iteration == len(last_cycles)))
        logger.info("iteration %d: median RMS error %.4f", iteration, np.median(errors))
    coefficients = _refine_coefficients(examples, coefficients) * _TERM_SCALES[..., None]
    dense = np.zeros((len(NODE_CYCLES), 3, SERIES_LENGTH, len(FEATURE_POWERS)), np.float32)
    dense[:, :, _SERIES, _FEATURES] = coefficients.swapaxes(1, 2)
    functions = dense.reshape(len(dense), 3 * SERIES_LENGTH, -1)[:, : 2 * SERIES_LENGTH + 1].copy()
    return WaveformSurrogate(functions, _regress_labels(examples, binaries, relativistic_anomalies))
