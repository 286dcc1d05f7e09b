"""Time-domain waveforms, stored as knots at equal steps of the (2,2) mode's phase.

An eccentric orbit is smooth in its own phase, so a few knots a cycle hold it, and a waveform of
seconds takes about a kilobyte. Times are in units of the total mass, which lets one waveform
serve any mass.
"""

import math
from dataclasses import dataclass
from types import ModuleType
from typing import Annotated

import numpy as np

from chirpwatch.kernels.backend import (
    Array,
    Kernel,
    get_array_module,
    iterate_columns,
    iterate_rows,
)
from chirpwatch.kernels.constants import SAMPLE_RATE
from chirpwatch.kernels.conversions import SOLAR_MASS_SECONDS
from chirpwatch.kernels.scalar_math import make_phasor, multiply_complex

KNOTS_PER_CYCLE = 6
_PHASE_STEP = np.float32(2 * np.pi / KNOTS_PER_CYCLE)
_TAPER_KNOTS = 2 * KNOTS_PER_CYCLE
_TAPER_SECONDS = 0.25
_ZERO, _HALF, _ONE = np.float32(0), np.float32(0.5), np.float32(1)
_THIRD, _THREE_HALVES, _THREE = np.float32(1 / 3), np.float32(1.5), np.float32(3)
_LANES_PER_WAVEFORM = 512


@dataclass(frozen=True)
class CompressedWaveforms:
    """Waveform `i` has knots `offsets[i]:offsets[i + 1]`. Time 0 is the merger."""

    times: Array
    amplitudes: Array
    offsets: Array

    def to_device(self, xp: ModuleType) -> "CompressedWaveforms":
        """Return the waveforms on the device of `xp`."""
        return CompressedWaveforms(*map(xp.asarray, (self.times, self.amplitudes, self.offsets)))

    def pack(self) -> np.ndarray:
        """Return byte planes (2, 2, knots) to store: half precision suffices for the time steps."""
        ends = self.offsets[1:] - 1
        steps = np.diff(self.times, append=np.float32(0))
        steps[ends] = -self.times[ends]
        half_floats = np.stack([steps, self.amplitudes]).astype(np.float16)
        # The high bytes vary slowly, and compress well once they are apart from the low ones.
        return np.ascontiguousarray(half_floats[..., None].view(np.uint8).transpose(2, 0, 1))

    @classmethod
    def unpack(cls, byte_planes: np.ndarray, offsets: np.ndarray) -> "CompressedWaveforms":
        """Return the waveforms that `pack` gave `byte_planes` for."""
        bits = byte_planes[1].astype(np.uint16) << 8 | byte_planes[0]
        steps, amplitudes = bits.view(np.float16)
        elapsed = np.append(0, np.cumsum(steps, dtype=float))
        times = elapsed[:-1] - np.repeat(elapsed[offsets[1:]], np.diff(offsets))
        return cls(times.astype(np.float32), amplitudes.astype(np.float32), offsets)


@Kernel
def _sample_between_knots(
    times: Annotated[Array, "float32 (knot)"],
    amplitudes: Annotated[Array, "float32 (knot)"],
    offsets: Annotated[Array, "int64 (waveform)"],
    indices: Annotated[Array, "int64 (row)"],
    steps: Annotated[Array, "float32 (row)"],
    merger_samples: Annotated[Array, "float32 (row)"],
    mode_33_weights: Annotated[Array, "complex64 (row)"],
    taper_samples: np.float32,
    out: Annotated[Array, "complex64 (row, sample)"],
) -> None:
    """A lane takes the samples between two adjacent knots, so it never searches for them."""
    for row in iterate_rows(len(out)):
        first, last = offsets[indices[row]], offsets[indices[row] + 1] - 1
        step, merger, mode_33_weight = steps[row], merger_samples[row], mode_33_weights[row]
        for interval in iterate_columns(last - first):
            low = first + interval
            # On CUDA, `ceil` returns a float.
            start = max(int(math.ceil(times[low] / step + merger)), 0)  # noqa: RUF046
            stop = min(int(math.ceil(times[low + 1] / step + merger)), out.shape[1])  # noqa: RUF046
            if start >= stop:
                continue
            # A cubic through the four nearest knots gives the amplitude and the position.
            base = min(max(low - 1, first), last - 3)
            t0, t1, t2, t3 = times[base], times[base + 1], times[base + 2], times[base + 3]
            a0, a1 = amplitudes[base], amplitudes[base + 1]
            a2, a3 = amplitudes[base + 2], amplitudes[base + 3]
            c0 = _ONE / ((t0 - t1) * (t0 - t2) * (t0 - t3))
            c1 = _ONE / ((t1 - t0) * (t1 - t2) * (t1 - t3))
            c2 = _ONE / ((t2 - t0) * (t2 - t1) * (t2 - t3))
            c3 = _ONE / ((t3 - t0) * (t3 - t1) * (t3 - t2))
            # Whole orbits are dropped before the phase becomes a float32.
            base_phase = np.float32((base - first) % (2 * KNOTS_PER_CYCLE))
            for sample in range(start, stop):
                time = (np.float32(sample) - merger) * step
                d0, d1, d2, d3 = time - t0, time - t1, time - t2, time - t3
                w0, w1 = c0 * d1 * d2 * d3, c1 * d0 * d2 * d3
                w2, w3 = c2 * d0 * d1 * d3, c3 * d0 * d1 * d2
                position = w1 + w2 + w2 + _THREE * w3
                amplitude = w0 * a0 + w1 * a1 + w2 * a2 + w3 * a3
                # An abrupt start, of the waveform or the series, would spread over the whole band.
                if interval < _TAPER_KNOTS or np.float32(sample) < taper_samples:
                    taper = (np.float32(base - first) + position) / np.float32(_TAPER_KNOTS)
                    taper = min(taper, np.float32(sample) / taper_samples, _ONE)
                    amplitude *= taper * taper * (_THREE - taper - taper)
                phase = (base_phase + position) * _PHASE_STEP
                value = make_phasor(amplitude, phase)
                if mode_33_weight.real != _ZERO or mode_33_weight.imag != _ZERO:
                    amplitude *= (_HALF * _PHASE_STEP / (times[low + 1] - times[low])) ** _THIRD
                    phase *= _THREE_HALVES
                    mode = make_phasor(amplitude, phase)
                    value += multiply_complex(mode, mode_33_weight)
                out[row, sample] = value


def sample_waveforms(
    waveforms: CompressedWaveforms,
    indices: Array,
    total_masses: Array,
    merger_times: Array,
    seconds: float,
    mode_33_weights: Array | None = None,
    rate: int = SAMPLE_RATE,
) -> Array:
    """Return the analytic waveforms (n, seconds * rate) of `indices` (n,), in arbitrary units.

    `total_masses` are in solar masses and `merger_times` in seconds from the first sample.
    `mode_33_weights` (complex) adds a leading-order (3,3) mode, whose amplitude relative to the
    (2,2) mode is that number times the orbital speed.
    """
    xp = get_array_module(waveforms.times)
    out = xp.zeros((len(indices), round(seconds * rate)), np.complex64)
    _sample_between_knots(
        (len(out), _LANES_PER_WAVEFORM),
        waveforms.times,
        waveforms.amplitudes,
        waveforms.offsets,
        xp.ascontiguousarray(xp.asarray(indices, np.int64)),
        xp.asarray((1 / (rate * SOLAR_MASS_SECONDS * total_masses)).astype(np.float32)),
        xp.asarray((merger_times * rate).astype(np.float32)),
        xp.asarray(xp.zeros(len(out)) if mode_33_weights is None else mode_33_weights, "c8"),
        np.float32(_TAPER_SECONDS * rate),
        out,
    )
    return out


@Kernel
def _sum_between_knots(
    series: Annotated[Array, "complex64 (row, sample)"],
    edges: Annotated[Array, "float32 (row, edge)"],
    first_knots: Annotated[Array, "int64 (row)"],
    out: Annotated[Array, "complex64 (row, column)"],
) -> None:
    for row in iterate_rows(len(out)):
        for column in iterate_columns(out.shape[1]):
            start, stop = edges[row, column], edges[row, column + 1]
            total = np.complex64(0)
            if start >= _ZERO and stop < np.float32(series.shape[1] - 1):
                knot = np.float32((first_knots[row] + column) % KNOTS_PER_CYCLE)
                for sample in range(int(start + _HALF), int(stop + _HALF) + 1):
                    time = np.float32(sample)
                    overlap = min(time + _HALF, stop) - max(time - _HALF, start)
                    phase = (knot + (time - start) / (stop - start)) * _PHASE_STEP
                    total += multiply_complex(series[row, sample], make_phasor(overlap, -phase))
            norm = math.sqrt(stop - start)
            out[row, column] = complex(total.real / norm, total.imag / norm)


def resample_by_phase(series: Array, edges: Array, first_knots: Array) -> Array:
    """Demodulate a waveform's phase from complex `series` (n, samples) and sum between its knots.

    `edges` (n, bins + 1) are the knots' positions in samples, and `first_knots` (n,) count the
    knots before them. White noise keeps its variance. Bins outside the series are zero.
    """
    out = get_array_module(series).empty((len(series), edges.shape[1] - 1), np.complex64)
    _sum_between_knots(out.shape, series, edges, first_knots, out)
    return out
