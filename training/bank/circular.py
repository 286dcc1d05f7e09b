"""Circular templates: IMRPhenomXAS (arXiv:2001.11412).

`parameters` (4,) are mass1 and mass2 in solar masses, spin1z and spin2z.
"""

from collections.abc import Iterator

import lal
import lalsimulation
import numpy as np
import scipy.fft

from chirpwatch.kernels.constants import HIGH_FREQUENCY_CUTOFF
from chirpwatch.kernels.fd_waveforms import KNOT_FREQUENCIES
from chirpwatch.training.bank.placement import DURATION_FREQUENCY, FREQUENCIES, TemplateWaveform
from chirpwatch.training.data.waveforms import Population
from chirpwatch.training.recipe import BankRecipe


def _compute_spectrum(parameters: np.ndarray, frequencies: np.ndarray) -> np.ndarray:
    """Return the waveform at `frequencies` in Hz, in arbitrary units of order 1."""
    sequence = lal.CreateREAL8Sequence(len(frequencies))
    sequence.data = frequencies.astype(float)
    mass1, mass2, spin1, spin2 = map(float, parameters)
    series = lalsimulation.SimIMRPhenomXASFrequencySequence(
        *(sequence, mass1 * lal.MSUN_SI, mass2 * lal.MSUN_SI, spin1, spin2),
        *(1e6 * lal.PC_SI, 0.0, float(FREQUENCIES[0]), None),
    )
    return series.data.data * 1e20


def draw_parameters(
    recipe: BankRecipe, populations: list[Population], seed: list[int]
) -> Iterator[np.ndarray]:
    """Yield the parameters of each draw from `populations` that is within the bank's mass range."""
    for index, population in enumerate(populations):
        rng = np.random.default_rng([*seed, index])
        for _ in range(population.count):
            total_mass, mass_ratio, spin1, spin2, _ = population.draw(rng).item()
            mass2 = total_mass * mass_ratio / (1 + mass_ratio)
            if mass2 >= recipe.lightest_mass and total_mass <= recipe.heaviest_total_mass:
                yield np.array([total_mass - mass2, mass2, spin1, spin2], np.float32)


def compute_waveform(parameters: np.ndarray) -> TemplateWaveform:
    """Return the waveform for placement. Its duration is the group delay at DURATION_FREQUENCY."""
    frequency_step = 0.01
    lower, upper = _compute_spectrum(parameters, DURATION_FREQUENCY + np.array([0, frequency_step]))
    duration = np.angle(upper / lower) / (2 * np.pi * frequency_step)
    return TemplateWaveform(_compute_spectrum(parameters, FREQUENCIES), duration)


def compute_knots(parameters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return amplitudes and phases (knots,) at KNOT_FREQUENCIES, with the peak at time 0."""
    duration = 64
    first_bin = int(KNOT_FREQUENCIES[0]) * duration
    frequencies = np.arange(first_bin, 2 * HIGH_FREQUENCY_CUTOFF * duration) / duration
    spectrum = _compute_spectrum(parameters, frequencies)
    taper = np.sin(np.pi / 2 * np.clip(frequencies / 4 - 4, 0, 1)) ** 2
    envelope = np.abs(scipy.fft.ifft(spectrum * taper, 4096 * duration))
    peak_time = np.fft.fftfreq(len(envelope), 1 / duration)[envelope.argmax()]
    phase = np.unwrap(np.angle(spectrum * np.exp(2j * np.pi * frequencies * peak_time)))
    has_power = np.abs(spectrum) > 1e-5 * np.abs(spectrum).max()
    phases = np.interp(KNOT_FREQUENCIES, frequencies[has_power], phase[has_power])
    amplitudes = np.interp(KNOT_FREQUENCIES, frequencies, np.abs(spectrum) * taper)
    return amplitudes / amplitudes.max(), phases - phases[-1]
