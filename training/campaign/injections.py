"""Injections from the population of MLGWSC-1 data set 3 (arXiv:2209.11146), and eccentric ones.

Most of that population is undetectable, so it is importance sampled. The sum of `weight` over any
subset of the injections, divided by the sum of all `tries`, is that subset's fraction of the
population.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import lal
import numpy as np
import scipy.signal

from chirpwatch.kernels.conversions import compute_chirp_mass
from chirpwatch.kernels.td_waveforms import SOLAR_MASS_SECONDS
from chirpwatch.stream.core.detectors import SEARCH_DETECTORS
from chirpwatch.stream.simulation.injection_file import FileInjection
from chirpwatch.stream.simulation.injections import (
    MAX_INSPIRAL_SECONDS,
    Injection,
    Signals,
    compute_optimal_snr,
    compute_waveform_polarizations,
)
from chirpwatch.training.campaign.recipe import INJECTION_SPACING_SECONDS, Run
from chirpwatch.training.data.psds import FREQUENCIES, Psds
from chirpwatch.training.data.waveforms import Population, generate_knots, pack_knots

MASS_RANGE = (7.0, 50.0)
"""Of each component, in solar masses."""

CHIRP_DISTANCE_RANGE_MPC = (130.0, 350.0)
ECCENTRICITY_RANGE = (0.2, 0.35)

_BINARY_FIELDS = [(name, float) for name in ("gps", "mass1", "mass2", "chirp_mass")]
INJECTION_DTYPE = np.dtype([*_BINARY_FIELDS, ("snr", float), ("weight", float), ("tries", float)])
"""A row of an injection table, as cached results store it. `snr` is the optimal network SNR."""

FILE_INJECTION_DTYPE = np.dtype(
    [("row", int), *_BINARY_FIELDS, ("distance", float), ("snr", float)]
)
"""The same for an injection from a file. `row` is its index there, and `distance` is in Mpc."""

_LOW_PASS_TRANSITION_HZ, _LOW_PASS_ATTENUATION_DB = 20, 120
_MAX_SPIN = 0.99
_ALIGNED_SPIN_POPULATION = Population(count=1)
_MIN_DETECTABLE_SNR, _FULL_EFFICIENCY_SNR = 3.5, 8.0
_FULL_ACCEPTANCE_EFFICIENCY = 0.06
"""A binary whose mean detection efficiency is lower is injected proportionally less often."""


@dataclass(frozen=True)
class EccentricInjection(Injection):
    """The (2,2) mode of SEOBNRv5EHM. `anomaly` is the relativistic anomaly in radians."""

    eccentricity: float = 0.0
    anomaly: float = 0.0

    def compute_polarizations(self, rate: int) -> tuple[Any, Any]:
        """Return plus and cross at `rate` Hz as LAL time series, with an arbitrary amplitude."""
        total_mass, mass_ratio = self.mass1 + self.mass2, self.mass2 / self.mass1
        parameters = total_mass, mass_ratio, self.spin1[2], self.spin2[2], self.eccentricity
        start_time = -MAX_INSPIRAL_SECONDS / (total_mass * SOLAR_MASS_SECONDS)
        knots = generate_knots(parameters, self.anomaly, MAX_INSPIRAL_SECONDS, start_time)
        return compute_waveform_polarizations(self, pack_knots([knots]), rate)


def compute_distance_scale(mass1: float, mass2: float) -> float:
    """Return the ratio of a binary's luminosity distance to its chirp distance."""
    return (compute_chirp_mass(mass1, mass2) / compute_chirp_mass(1.4, 1.4)) ** (5 / 6)


def apply_low_pass(
    first_sample: int, strain: np.ndarray, sample_rate: int, frequency: float | None
) -> tuple[int, np.ndarray]:
    """Return the first sample's index and the strain, with no power above `frequency` Hz.

    The filter has zero phase, and lengthens the strain at both ends. None applies no filter.
    """
    if frequency is None or frequency >= sample_rate / 2:
        return first_sample, strain
    width = 2 * _LOW_PASS_TRANSITION_HZ / sample_rate
    tap_count, beta = scipy.signal.kaiserord(_LOW_PASS_ATTENUATION_DB, width)
    cutoff = frequency - _LOW_PASS_TRANSITION_HZ / 2
    taps = scipy.signal.firwin(tap_count | 1, cutoff, window=("kaiser", beta), fs=sample_rate)
    return first_sample - len(taps) // 2, np.convolve(strain, taps)


def _project_injection(run: Run, injection: Injection, sample_rate: int) -> Signals:
    return {
        detector: apply_low_pass(*signal, sample_rate, run.low_pass_frequency)
        for detector, signal in injection.project(sample_rate).items()
    }


def _draw_binary(rng: np.random.Generator, run: Run, gps: float) -> tuple[Injection, float]:
    """Return a binary of the population and its acceptance probability."""
    mass2, mass1 = np.sort(rng.uniform(*MASS_RANGE, 2)).tolist()
    inclination, colatitude = np.arccos(rng.uniform(-1, 1, 2)).tolist()
    right_ascension, polarization, phase = rng.uniform(0, 2 * np.pi, 3).tolist()
    angles = right_ascension, np.pi / 2 - colatitude, polarization
    if run.signals == "challenge":
        spins = rng.normal(size=(2, 3))
        spins *= rng.uniform(0, _MAX_SPIN, (2, 1)) / np.linalg.norm(spins, axis=1)[:, None]
    else:
        spins = np.outer(_ALIGNED_SPIN_POPULATION.draw(rng).item()[2:4], [0, 0, 1])
    # Like the eccentric waveforms, their circular controls have only the (2,2) mode.
    approximant = "IMRPhenomXPHM" if run.signals == "challenge" else "IMRPhenomXAS"
    spin1, spin2 = map(tuple, spins.tolist())
    binary = Injection(gps, mass1, mass2, 0, spin1, spin2, inclination, *angles, phase, approximant)
    gmst, cos_inclination = lal.GreenwichMeanSiderealTime(gps), np.cos(inclination)
    tensors = (lal.cached_detector_by_prefix[detector].response for detector in SEARCH_DETECTORS)
    patterns = np.array([lal.ComputeDetAMResponse(tensor, *angles, gmst) for tensor in tensors])
    response = np.linalg.norm(patterns * [(1 + cos_inclination**2) / 2, cos_inclination]) / 2
    likeliest_mass = MASS_RANGE[run.mass_power > 0]
    likeliest_chirp_mass = compute_chirp_mass(likeliest_mass, likeliest_mass)
    mass_factor = (compute_chirp_mass(mass1, mass2) / likeliest_chirp_mass) ** run.mass_power
    return replace(binary, detectors=run.detectors), float(response**3 * mass_factor)


def _draw_snr(
    rng: np.random.Generator, binary: Injection, snr_at_1_gpc: float
) -> tuple[float, float]:
    """Return an optimal SNR and its weight, which is 0 if the binary is rejected as too faint."""
    min_distance, max_distance = CHIRP_DISTANCE_RANGE_MPC
    chirp_distances = np.cbrt(rng.uniform(min_distance**3, max_distance**3, 4096))
    distances = compute_distance_scale(binary.mass1, binary.mass2) * chirp_distances
    snrs = snr_at_1_gpc * 1000 / distances
    efficiencies = np.minimum(snrs / _FULL_EFFICIENCY_SNR, 1) ** 6 * (snrs > _MIN_DETECTABLE_SNR)
    acceptance = min(efficiencies.mean() / _FULL_ACCEPTANCE_EFFICIENCY, 1)
    if rng.random() >= acceptance:
        return 0, 0
    index = rng.choice(len(snrs), p=efficiencies / efficiencies.sum())
    return float(snrs[index]), float(efficiencies.mean() / (acceptance * efficiencies[index]))


def draw_injections(
    run: Run, start: int, end: int, sample_rate: int, psds: Psds, seed: list[int], repeat: int = 0
) -> Iterator[tuple[np.ndarray, Signals]]:
    """Yield the INJECTION_DTYPE row and the strain of each injection from GPS `start` to `end`.

    `psds` are each detector's, at FREQUENCIES. An eccentric injection has the masses, spins,
    orientation and optimal SNR of the circular one with the same `seed`. If its waveform cannot be
    generated, its weight is NaN and it has no strain. Each `repeat` has other binaries, which
    merge one second later than those of the previous one.
    """

    def compute_snr(signals: Signals) -> float:
        return compute_optimal_snr(signals, sample_rate, FREQUENCIES, psds)

    spacing = INJECTION_SPACING_SECONDS
    for second in range(start + (repeat - start) % spacing, end, spacing):
        rng, trial_count, weight = np.random.default_rng([*seed, second]), 0, 0.0
        gps = second + rng.uniform(0.2, 1.2)
        while not weight:
            binary, acceptance = _draw_binary(rng, run, gps)
            trial_count += 1
            if rng.random() < acceptance:
                signals = _project_injection(run, binary, sample_rate)
                snr, weight = _draw_snr(rng, binary, compute_snr(signals))
        if run.signals == "eccentric":
            eccentric_binary = EccentricInjection(
                **vars(binary),
                eccentricity=rng.uniform(*ECCENTRICITY_RANGE),
                anomaly=rng.uniform(0, 2 * np.pi),
            )
            try:
                signals = _project_injection(run, eccentric_binary, sample_rate)
            except ValueError:
                signals, weight = {}, np.nan
        gain = snr / compute_snr(signals) if signals else 0
        masses = binary.mass1, binary.mass2
        row = gps, *masses, compute_chirp_mass(*masses), snr, weight / acceptance, trial_count
        signals = {name: (offset, gain * strain) for name, (offset, strain) in signals.items()}
        yield np.array(row, INJECTION_DTYPE), signals


def project_file_injections(
    run: Run, injections: Iterable[tuple[int, FileInjection]], sample_rate: int, psds: Psds
) -> Iterator[tuple[np.ndarray, Signals]]:
    """Yield the FILE_INJECTION_DTYPE row and the strain of each (index, injection).

    `psds` are those of the detectors to project onto, at FREQUENCIES.
    """
    for index, injection in injections:
        signals = _project_injection(run, replace(injection, detectors=tuple(psds)), sample_rate)
        snr = compute_optimal_snr(signals, sample_rate, FREQUENCIES, psds)
        masses = injection.mass1, injection.mass2
        row = index, injection.gps, *masses, compute_chirp_mass(*masses), injection.distance, snr
        yield np.array(row, FILE_INJECTION_DTYPE), signals
