"""The CPU kernels of the posterior sampler: trial waveforms, and sums over extrinsic parameters."""

import math
from typing import Annotated

import numpy as np

from chirpwatch.kernels.backend import Array, compile_for_cpu
from chirpwatch.kernels.scalar_math import (
    compute_power,
    exponentiate,
    make_phasor,
    multiply_complex,
)
from chirpwatch.kernels.td_waveforms import KNOTS_PER_CYCLE

SNR_TABLE_STEP = 0.02
_SNR_TABLE_RATE = np.float32(1 / SNR_TABLE_STEP)

_PHASE_STEP = np.float32(2 * np.pi / KNOTS_PER_CYCLE)
_ZERO, _HALF, _ONE, _THREE = (np.float32(value) for value in (0, 0.5, 1, 3))
_TAPER_STEP = np.float32(1 / (2 * KNOTS_PER_CYCLE))
_MIN_SPACING, _TAPER_SPACING = np.float32(1 / KNOTS_PER_CYCLE), np.float32(0.25 / KNOTS_PER_CYCLE)
"""Samples between knots. A waveform fades out before it would alias, at one cycle a sample."""

_MIN_POWER, _MIN_LOG_WEIGHT = np.float32(1e-8), np.float32(-50)
"""Above these, an extrinsic sample's weight is a normal number. Subnormal ones are slow."""


@compile_for_cpu
def interpolate_knots(
    times: Annotated[Array, "float32 (knot)"],
    amplitudes: Annotated[Array, "float32 (knot)"],
    offsets: Annotated[Array, "int64 (row + 1)"],
    samples_per_time: Annotated[Array, "float32 (row)"],
    merger_sample: np.float32,
    table: Annotated[Array, "float32 (5, knot)"],
    phases: Annotated[Array, "float32 (row, sample)"],
    magnitudes: Annotated[Array, "float32 (row, sample)"],
) -> None:
    """Write each sample's magnitude, and its phase in knots since the waveform's second knot.

    `phases` and `magnitudes` start as zeros, and `table` is scratch memory. Unlike in
    `sample_waveforms`, no branch depends on the knots' spacing, which makes this quicker.
    """
    t, slopes, curvatures, cubics, tapered = table[0], table[1], table[2], table[3], table[4]
    for row in range(len(phases)):
        first, count = np.uint64(offsets[row]), offsets[row + 1] - offsets[row]
        for k in range(count):
            t[k] = times[first + np.uint64(k)] * samples_per_time[row] + merger_sample
        # Newton's divided differences give the cubic through the knots k to k + 3.
        for k in range(count - 1):
            slopes[k] = _ONE / (t[k + 1] - t[k])
            taper = min(np.float32(k) * _TAPER_STEP, _ONE)
            taper = max(min(taper, (t[k + 1] - t[k] - _MIN_SPACING) / _TAPER_SPACING), _ZERO)
            tapered[k] = amplitudes[first + np.uint64(k + 1)] * taper**2 * (_THREE - taper - taper)
        for k in range(count - 2):
            curvatures[k] = (slopes[k + 1] - slopes[k]) / (t[k + 2] - t[k])
        for k in range(count - 3):
            cubics[k] = (curvatures[k + 1] - curvatures[k]) / (t[k + 3] - t[k])
        # Each cubic marks its first sample with k, so a running maximum gives every sample's.
        marks, last_sample, mark = phases[row].view(np.uint32), phases.shape[1] - 1, np.uint32(0)
        for k in range(count - 3):
            marks[np.uint64(min(max(int(t[k + 1]) + 1, 0), last_sample))] = k
        for sample in range(max(int(t[1]) + 1, 0), min(int(t[count - 2]) + 1, last_sample)):
            mark, time = max(mark, marks[sample]), np.float32(sample)
            k1, k2 = mark + np.uint64(1), mark + np.uint64(2)
            rate = slopes[k1] + (time - t[k2]) * (
                curvatures[mark] + (time - t[mark]) * cubics[mark]
            )
            fraction = (time - t[k1]) * rate
            phases[row, sample] = np.float32(mark) + fraction
            magnitudes[row, sample] = tapered[mark] + fraction * (tapered[k1] - tapered[mark])


@compile_for_cpu
def synthesize_modes(
    phases: Annotated[Array, "float32 (row, sample)"],
    magnitudes: Annotated[Array, "float32 (row, sample)"],
    knot_counts: Annotated[Array, "int64 (row)"],
    orders: Annotated[Array, "float32 (mode)"],
    ratios: Annotated[Array, "complex64 (row, mode - 1, last knot)"],
    out: Annotated[Array, "complex64 (row, mode, sample)"],
) -> None:
    """Write the modes for the results of `interpolate_knots`, with higher modes' `ratios`."""
    for row in range(len(out)):
        # The ratios end at the waveform's last knot.
        shift = np.float32(ratios.shape[2] - knot_counts[row] + 1)
        for mode in range(len(orders)):
            step = -_HALF * _PHASE_STEP * orders[mode]
            for sample in range(out.shape[2]):
                phase = step * phases[row, sample]
                out[row, mode, sample] = make_phasor(magnitudes[row, sample], phase)
        for sample in range(out.shape[2] * (len(orders) > 1)):
            if magnitudes[row, sample] == _ZERO:
                continue
            position = max(phases[row, sample] + shift, _ZERO)
            index = np.uint64(min(int(position), ratios.shape[2] - 2))
            fraction = position - np.float32(index)
            for mode in range(len(orders) - 1):
                before = ratios[row, mode, index]
                change = ratios[row, mode, index + np.uint64(1)] - before
                ratio = before + complex(fraction * change.real, fraction * change.imag)
                out[row, mode + 1, sample] = multiply_complex(out[row, mode + 1, sample], ratio)


@compile_for_cpu
def decimate_products(
    spectra: Annotated[Array, "complex64 (row, mode, bin)"],
    data: Annotated[Array, "complex64 (detector, stride, coarse bin)"],
    taps: Annotated[Array, "float32 (4, stride)"],
    scales: Annotated[Array, "float32 (row, detector)"],
    scratch: Annotated[Array, "complex64 (2, coarse bin)"],
    out: Annotated[Array, "float32 (row, mode, detector, 2 * coarse bin)"],
) -> None:
    """Add to the interleaved `out` the products of `spectra` and `data`, filtered and decimated.

    Bin `stride * column + offset` of the data is at `[:, offset, column]`. A column of `out` has
    the four coarse bins from its own on.
    """
    stride, values, products = data.shape[1], scratch[0], scratch[1]
    parts = products.view(np.float32)
    for row in range(len(spectra)):
        for mode in range(spectra.shape[1]):
            for offset in range(stride):
                for column in range(len(values)):
                    values[column] = spectra[row, mode, np.uint64(stride * column + offset)]
                for detector in range(len(data)):
                    for column in range(len(values)):
                        factor = data[detector, offset, column]
                        products[column] = multiply_complex(values[column], factor)
                    a, b, c, d = taps[0, offset], taps[1, offset], taps[2, offset], taps[3, offset]
                    scale, totals = scales[row, detector], out[row, mode, detector]
                    for i in range(len(parts) - 6):
                        total = a * parts[i] + b * parts[i + 2] + c * parts[i + 4]
                        totals[i] += scale * (total + d * parts[i + 6])


@compile_for_cpu
def multiply_modes(
    conjugates: Annotated[Array, "float32 (row, mode, 2 * bin)"],
    gains: Annotated[Array, "float32 (detector, 2 * bin)"],
    out: Annotated[Array, "complex64 (row, detector, mode, mode)"],
) -> None:
    """Write the sums of gain * a * conj(b) for all modes a and b, given their `conjugates`."""
    for row in range(len(out)):
        for detector in range(len(gains)):
            gain = gains[detector]
            for first in range(out.shape[2]):
                for second in range(first + 1):
                    a, b, real, imaginary = (
                        conjugates[row, first],
                        conjugates[row, second],
                        _ZERO,
                        _ZERO,
                    )
                    for i in range(len(gain)):
                        real += gain[i] * a[i] * b[i]
                    for i in range(len(gain) // 2 * (first != second)):
                        imaginary += gain[2 * i] * (
                            a[2 * i] * b[2 * i + 1] - a[2 * i + 1] * b[2 * i]
                        )
                    out[row, detector, first, second] = complex(real, imaginary)
                    out[row, detector, second, first] = complex(real, -imaginary)


@compile_for_cpu
def sum_extrinsic_samples(
    snrs: Annotated[Array, "complex64 (row, detector, time)"],
    sensitivities: Annotated[Array, "float32 (row, detector)"],
    first_samples: Annotated[Array, "int64 (row)"],
    time_indices: Annotated[Array, "uint32 (detector, sample)"],
    responses: Annotated[Array, "complex64 (detector, sample)"],
    log_weights: Annotated[Array, "float32 (sample)"],
    log_table: Annotated[Array, "float32 (snr)"],
    totals: Annotated[Array, "complex64 (column)"],
    powers: Annotated[Array, "float32 (column)"],
    coherent_snrs: Annotated[Array, "float32 (row, column)"],
    weights: Annotated[Array, "float32 (row, column)"],
    log_scales: Annotated[Array, "float32 (row)"],
) -> None:
    """Write the weights of each row's extrinsic samples, which start at `first_samples`.

    A weight times exp(`log_scales`) is the likelihood, marginalized over distance and phase with
    `log_table`, times the sample's own weight and its relative volume. `totals` and `powers` are
    scratch memory.
    """
    for row in range(len(weights)):
        first, maximum = np.uint64(first_samples[row]), np.float32(-np.inf)
        for column in range(len(totals)):
            totals[column], powers[column] = 0, _MIN_POWER
        for detector in range(len(responses)):
            sensitivity, series = sensitivities[row, detector], snrs[row, detector]
            for column in range(len(totals)):
                response = responses[detector, first + np.uint64(column)]
                response = complex(response.real * sensitivity, -response.imag * sensitivity)
                snr = series[time_indices[detector, first + np.uint64(column)]]
                totals[column] += multiply_complex(response, snr)
                powers[column] += compute_power(response)
        for column in range(len(totals)):
            coherent_snrs[row, column] = math.sqrt(compute_power(totals[column]) / powers[column])
        for column in range(len(totals)):
            snr = coherent_snrs[row, column]
            index = np.uint64(min(int(snr * _SNR_TABLE_RATE), len(log_table) - 1))
            value = _HALF * snr * snr + log_table[index] + log_weights[first + np.uint64(column)]
            weights[row, column], maximum = value, max(maximum, value)
        for column in range(len(totals)):
            weight = exponentiate(max(weights[row, column] - maximum, _MIN_LOG_WEIGHT))
            weights[row, column] = weight * powers[column] * math.sqrt(powers[column])
        log_scales[row] = maximum
