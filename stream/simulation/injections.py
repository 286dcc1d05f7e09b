"""Simulated signals, their projection onto the detectors, and strain that contains them."""

from bisect import bisect
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np
import scipy.fft

from chirpwatch.kernels.td_waveforms import CompressedWaveforms, sample_waveforms
from chirpwatch.stream.core.detectors import SEARCH_DETECTORS
from chirpwatch.stream.core.gps_time import TICKS_PER_SECOND, to_seconds, to_ticks
from chirpwatch.stream.core.strain import Block, StrainBlock
from chirpwatch.stream.simulation.noise import (
    O3_DESIGN_PSD,
    compute_design_psd,
    generate_colored_noise,
)

MAX_INSPIRAL_SECONDS = 11.75
"""The duration before the merger that is simulated from a stored waveform."""

_MAX_SIGNAL_SECONDS = 256
_RINGDOWN_SECONDS = 0.25

Signals = dict[str, tuple[int, np.ndarray]]
"""By detector: the index of the first sample, counted from the GPS epoch, and the strain."""


@dataclass(frozen=True)
class Injection:
    """A binary that merges at the Earth's center at `gps`, with optimal network SNR `snr`.

    Masses are in solar masses in the detector frame, and angles in radians.
    """

    gps: float
    mass1: float
    mass2: float
    snr: float
    spin1: tuple[float, float, float] = (0, 0, 0)
    spin2: tuple[float, float, float] = (0, 0, 0)
    inclination: float = 0.5
    right_ascension: float = 1.0
    declination: float = 1.0
    polarization: float = 0.3
    phase: float = 0.0
    model: str = "IMRPhenomXPHM"
    detectors: tuple[str, ...] = SEARCH_DETECTORS

    def compute_polarizations(self, rate: int) -> tuple[Any, Any]:
        """Return plus and cross as LAL series at `rate` Hz, at 1 Gpc, with the merger at time 0."""
        import lal
        import lalsimulation

        return lalsimulation.SimInspiralChooseTDWaveform(
            *(self.mass1 * lal.MSUN_SI, self.mass2 * lal.MSUN_SI, *self.spin1, *self.spin2),
            *(1e9 * lal.PC_SI, self.inclination, self.phase, 0, 0, 0, 1 / rate, 18, 20, None),
            lalsimulation.GetApproximantFromString(self.model),
        )

    def project(self, rate: int) -> Signals:
        """Return each detector's response to the polarizations, not scaled to `snr`."""
        import lal
        import lalsimulation

        plus, cross = self.compute_polarizations(rate)
        plus.epoch += self.gps
        cross.epoch += self.gps
        sky = self.right_ascension, self.declination, self.polarization
        strains = {
            detector: lalsimulation.SimDetectorStrainREAL8TimeSeries(
                plus, cross, *sky, lal.cached_detector_by_prefix[detector]
            )
            for detector in self.detectors
        }
        return {
            detector: (round(float(series.epoch) * rate), series.data.data)
            for detector, series in strains.items()
        }


def compute_waveform_polarizations(
    injection: Injection, waveform: CompressedWaveforms, rate: int
) -> tuple[Any, Any]:
    """Return plus and cross as LAL series of arbitrary scale, from one stored (2,2) `waveform`."""
    import lal

    (series,) = sample_waveforms(
        waveform,
        np.zeros(1, int),
        np.array([injection.mass1 + injection.mass2], float),
        np.array([MAX_INSPIRAL_SECONDS]),
        MAX_INSPIRAL_SECONDS + _RINGDOWN_SECONDS,
        rate=rate,
    )
    first_sample = int(np.flatnonzero(series)[0])
    series = series[first_sample:] * np.exp(2j * injection.phase)
    start, cosine = first_sample / rate - MAX_INSPIRAL_SECONDS, np.cos(injection.inclination)
    plus, cross = (
        lal.CreateREAL8TimeSeries("", start, 0, 1 / rate, lal.StrainUnit, len(series))
        for _ in range(2)
    )
    plus.data.data, cross.data.data = series.real * (1 + cosine**2) / 2, series.imag * cosine
    return plus, cross


def simulate_strain(
    start: int,
    seconds: int,
    injections: Iterable[Injection] = (),
    rate: int = 4096,
    seed: int = 0,
    curve: str = O3_DESIGN_PSD,
    detectors: Iterable[str] = SEARCH_DETECTORS,
) -> dict[str, np.ndarray]:
    """Return each detector's strain (seconds * rate,) from GPS `start`, with `injections` added.

    The noise is Gaussian, with the design PSD named `curve`.
    """
    rng, frequencies = np.random.default_rng(seed), np.arange(0, rate / 2 + 1, 0.25)
    psd = compute_design_psd(curve, frequencies)
    strains = {
        name: generate_colored_noise(frequencies, psd, seconds, rate, rng) for name in detectors
    }
    for injection in injections:
        signals = injection.project(rate)
        snr = compute_optimal_snr(signals, rate, frequencies, dict.fromkeys(signals, psd))
        for detector, (first_sample, signal) in signals.items():
            scaled = signal * (injection.snr / snr)
            add_signal(strains[detector], first_sample - start * rate, scaled)
    return strains


def add_signal(strain: np.ndarray, first_sample: int, signal: np.ndarray) -> None:
    """Add `signal` (m,) to `strain` (n,) in place, from `first_sample`, where they overlap."""
    start, stop = np.clip([first_sample, first_sample + len(signal)], 0, len(strain))
    if start < stop:
        strain[start:stop] += signal[start - first_sample : stop - first_sample]


def add_injections(blocks: Iterable[Block], injections: Sequence[Injection]) -> Iterator[Block]:
    """Yield `blocks` with the projected signals of `injections` added, whatever their `snr`.

    A signal is generated when the blocks come within _MAX_SIGNAL_SECONDS of its merger.
    """
    ordered = sorted(injections, key=lambda injection: injection.gps)
    times = [injection.gps for injection in ordered]

    @lru_cache(_MAX_SIGNAL_SECONDS)
    def project(index: int, detector: str, rate: int) -> tuple[int, np.ndarray]:
        return replace(ordered[index], detectors=(detector,)).project(rate)[detector]

    for block in blocks:
        first = bisect(times, to_seconds(block.start) - 2)
        stop = bisect(times, to_seconds(block.end) + _MAX_SIGNAL_SECONDS)
        if isinstance(block, StrainBlock) and first < stop:
            block = replace(block, strain=block.strain.astype(float))
            start = block.start * block.rate // TICKS_PER_SECOND
            for index in range(first, stop):
                first_sample, signal = project(index, block.detector, block.rate)
                add_signal(block.strain, first_sample - start, signal)
        yield block


def compute_optimal_snr(
    signals: Signals, rate: int, frequencies: np.ndarray, psds: Mapping[str, np.ndarray]
) -> float:
    """Return the optimal network SNR above 20 Hz. `psds` (n,) are in 1/Hz at `frequencies`."""
    power = 0.0
    for detector, (_, signal) in signals.items():
        length = scipy.fft.next_fast_len(len(signal) + 4 * rate)
        bin_frequencies = np.fft.rfftfreq(length, 1 / rate)
        psd = np.interp(bin_frequencies, frequencies, psds[detector])
        ratio = np.abs(scipy.fft.rfft(signal, length)) ** 2 / psd
        power += 4 * float(ratio[bin_frequencies >= 20].sum()) / (length * rate)
    return power**0.5


def split_into_blocks(
    strains: Mapping[str, np.ndarray], start: int, rate: int, seconds: float = 1
) -> Iterator[StrainBlock]:
    """Split `strains`, each (n,), from GPS `start` into blocks, interleaved by detector."""
    block_length = round(seconds * rate)
    for first_sample in range(0, len(next(iter(strains.values()))), block_length):
        tick = to_ticks(start) + first_sample * to_ticks(1 / rate)
        for detector, strain in strains.items():
            samples = strain[first_sample : first_sample + block_length]
            yield StrainBlock(detector, tick, rate, samples)
