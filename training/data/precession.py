"""Spin precession to leading order, which the networks must distinguish from eccentricity.

The orbital angular momentum precesses about the total one. That splits the (2,2) mode into five
harmonics, one precession frequency apart (Fairhurst et al., arXiv:1908.05707).
"""

from types import ModuleType

import numpy as np

from chirpwatch.kernels.backend import Array, get_array_module
from chirpwatch.kernels.constants import HIGH_FREQUENCY_CUTOFF
from chirpwatch.kernels.td_waveforms import SOLAR_MASS_SECONDS

_MIN_FREQUENCY = 10.0
_MAX_ORBITAL_SPEED = 0.5
_PLUNGE_FREQUENCY, _RINGDOWN_FREQUENCY = 0.045, 0.088
"""Typical (2,2) frequencies, times the total mass."""


def compute_phasors(angles: Array) -> Array:
    """Return exp(i `angles`). NumPy vectorizes the real functions, and not the complex one."""
    xp = get_array_module(angles)
    return xp.cos(angles) + np.complex64(1j) * xp.sin(angles)


def compute_ringdown_shifts(
    mass_ratios: np.ndarray, aligned_spins: np.ndarray, in_plane_spins: np.ndarray
) -> np.ndarray:
    """Return the relative increase (n,) of the ringdown frequency that in-plane spin causes.

    The spins (n,) are those of `compute_precession_factors`. The fits are from arXiv:0712.3541 for
    the remnant's spin, and from arXiv:gr-qc/0512160 for its frequency.
    """
    eta = mass_ratios / (1 + mass_ratios) ** 2
    spins = aligned_spins / (1 - 2 * eta)
    axial = spins * (1 - eta * (0.129 * spins + 0.384 * eta + 2.686))
    axial = np.abs(axial + eta * (12**0.5 - 3.454 * eta + 2.353 * eta**2))
    final_spins = np.minimum([axial, np.hypot(axial, in_plane_spins)], 0.98)
    aligned, precessing = 1.5251 - 1.1568 * (1 - final_spins) ** 0.1292
    return precessing / aligned - 1


def shift_ringdown(spectra: Array, duration: int, total_masses: Array, shifts: Array) -> Array:
    """Return `spectra` (n, bins) that merge at time 0, stretched above the plunge's frequency.

    `total_masses` and the ringdown's relative `shifts` are (n, 1).
    """
    xp = get_array_module(spectra)
    bins = xp.arange(spectra.shape[1], dtype=np.float32)
    plunge_bins = _PLUNGE_FREQUENCY * duration / (SOLAR_MASS_SECONDS * total_masses)
    stretches = 1 + shifts / (1 - _PLUNGE_FREQUENCY / _RINGDOWN_FREQUENCY)
    sources = bins + xp.maximum(bins - plunge_bins, 0) * (1 / stretches - 1)
    indices = xp.rint(xp.minimum(sources, len(bins) - 1)).astype(np.int64)
    return xp.take_along_axis(spectra, indices, axis=1)


def compute_precession_factors(
    xp: ModuleType,
    duration: int,
    total_masses: Array,
    mass_ratios: Array,
    aligned_spins: Array,
    in_plane_spins: Array,
    inclinations: Array,
    phases: Array,
    polarizations: Array,
) -> Array:
    """Return factors (n, bins) for the spectra of aligned-spin waveforms of length `duration`.

    The arrays are (n, 1). `aligned_spins` and `in_plane_spins` are the total spin's
    components, in units of the total mass squared. `inclinations` are those of the total angular
    momentum, and `phases` are the precession phases at merger. Angles are in radians.
    """
    frequencies = xp.arange(duration * HIGH_FREQUENCY_CUTOFF + 1, dtype=np.float32) / duration
    speeds = np.pi * SOLAR_MASS_SECONDS * total_masses * xp.maximum(frequencies, _MIN_FREQUENCY)
    speeds = xp.minimum(xp.cbrt(speeds), _MAX_ORBITAL_SPEED)
    speed_steps, speeds = xp.diff(speeds), speeds[:, :-1]
    symmetric_ratios = mass_ratios / (1 + mass_ratios) ** 2
    axial_momenta = symmetric_ratios / speeds + aligned_spins
    momenta = xp.hypot(axial_momenta, in_plane_spins) + 1e-6
    coefficients = (2 + 1.5 * mass_ratios) * 5 / (32 * symmetric_ratios)
    angle_steps = coefficients * momenta * speed_steps / speeds**3
    cosines = axial_momenta / momenta
    # Without in-plane spin nothing precesses, even if the spin exceeds the orbital momentum.
    cosines = xp.where(in_plane_spins > 0, cosines, np.float32(1))

    def accumulate_to_merger(steps: Array) -> Array:
        total = xp.cumsum(steps, axis=1)
        return total - total[:, -1:]

    precession_phasors = compute_phasors(-phases - accumulate_to_merger(angle_steps))
    opening_sines = xp.sqrt((1 - cosines) / 2) * precession_phasors
    opening_cosines = xp.sqrt((1 + cosines) / 2)
    view_cosines, view_sines = xp.cos(inclinations / 2), xp.sin(inclinations / 2)
    # The square roots of the contributions of the modes m = 2 and m = -2.
    positive = xp.square(view_cosines * opening_cosines + view_sines * opening_sines)
    negative = xp.square(view_sines * opening_cosines - view_cosines * opening_sines)
    harmonics = positive * positive + compute_phasors(4 * polarizations) * negative * negative
    return harmonics * compute_phasors(2 * accumulate_to_merger(angle_steps * (1 - cosines)))
