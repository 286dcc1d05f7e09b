"""The knots of eccentric waveforms, from the splines of `models.surrogate`. It runs on the CPU."""

from typing import Annotated

import numpy as np

from chirpwatch.kernels.backend import Array, compile_for_cpu, device_function
from chirpwatch.kernels.scalar_math import exponentiate, make_phasor, multiply_complex

HARMONIC_COUNT = 3
SERIES_LENGTH = 1 + 2 * HARMONIC_COUNT
"""A Fourier series in the radial phase has a mean, then the cosine and sine of each harmonic."""

_ONE, _MAX_LOG = np.float32(1), np.float32(8)
_MAX_VALUE = np.float32(np.exp(8))


@device_function
def _exponentiate_series(values: Array, first: int, column: int, phasor: complex) -> np.float32:
    harmonic, total = phasor, values[first, column]
    for order in range(HARMONIC_COUNT):
        total += values[first + 1 + 2 * order, column] * harmonic.real
        total += values[first + 2 + 2 * order, column] * harmonic.imag
        harmonic = multiply_complex(harmonic, phasor)
    return _MAX_VALUE * exponentiate(total - _MAX_LOG)


@compile_for_cpu
def evaluate_knots(
    controls: Annotated[Array, "float32 (node, function, waveform)"],
    first_nodes: Annotated[Array, "int64 (knot)"],
    weights: Annotated[Array, "float32 (knot, 4)"],
    radial_phases: Annotated[Array, "float32 (waveform)"],
    values: Annotated[Array, "float32 (function, waveform)"],
    durations: Annotated[Array, "float32 (knot, waveform)"],
    amplitudes: Annotated[Array, "float32 (knot, waveform)"],
) -> None:
    """Write each knot's amplitude and its time to the next, from the last knot backward.

    The functions are the series of the log duration, that of the log amplitude, and the step of the
    radial phase. `radial_phases` starts at the last knot and is overwritten, like `values`.
    """
    flat_controls, flat_values = controls.reshape(len(controls), -1), values.reshape(-1)
    for knot in range(len(weights) - 1, -1, -1):
        node, (w0, w1, w2, w3) = first_nodes[knot], weights[knot]
        c0, c1 = flat_controls[node], flat_controls[node + 1]
        c2, c3 = flat_controls[node + 2], flat_controls[node + 3]
        for i in range(len(flat_values)):
            flat_values[i] = w0 * c0[i] + w1 * c1[i] + w2 * c2[i] + w3 * c3[i]
        for i in range(len(radial_phases)):
            radial_phases[i] -= values[2 * SERIES_LENGTH, i]
        for i in range(len(radial_phases)):
            phasor = make_phasor(_ONE, radial_phases[i])
            durations[knot, i] = _exponentiate_series(values, 0, i, phasor)
            amplitudes[knot, i] = _exponentiate_series(values, SERIES_LENGTH, i, phasor)


@compile_for_cpu
def pack_knots_backward(
    durations: Annotated[Array, "float32 (knot, waveform)"],
    amplitudes: Annotated[Array, "float32 (knot, waveform)"],
    knot_counts: Annotated[Array, "int64 (waveform)"],
    max_durations: Annotated[Array, "float64 (waveform)"],
    merger_knot_count: int,
    packed: Annotated[Array, "float32 (2, index)"],
    offsets: Annotated[Array, "int64 (waveform + 1)"],
) -> None:
    """Write the times and amplitudes of each waveform to `packed`, before the last of `offsets`.

    Time 0 is the peak amplitude among the last `merger_knot_count` knots. A waveform starts
    `max_durations` before it, or at its last `knot_counts` knots.
    """
    last = len(durations) - 1
    for i in range(len(knot_counts) - 1, -1, -1):
        peak, time, peak_time = last - 1, durations[last - 1, i], durations[last - 1, i]
        for knot in range(last - 2, last - merger_knot_count, -1):
            time += durations[knot, i]
            if amplitudes[knot, i] > amplitudes[peak, i]:
                peak, peak_time = knot, time
        before, after = amplitudes[peak - 1, i], amplitudes[peak + 1, i]
        curvature = max(2 * amplitudes[peak, i] - before - after, abs(after - before), 1e-9)
        index, elapsed = offsets[i + 1], float(peak_time + durations[last, i])
        elapsed -= durations[peak, i] * (after - before) / (2 * curvature)
        for knot in range(last, last - knot_counts[i], -1):
            elapsed -= durations[knot, i]
            index -= 1
            packed[0, index], packed[1, index] = elapsed, amplitudes[knot, i]
            if elapsed < -max_durations[i]:
                break
        offsets[i] = index
