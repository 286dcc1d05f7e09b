"""One binary's modes, from SEOBNRv5EHM (Gamboa et al., arXiv:2412.12823) or from its surrogate."""

import math
from dataclasses import astuple, dataclass

import numpy as np

from chirpwatch.kernels.constants import SAMPLE_RATE
from chirpwatch.kernels.conversions import SOLAR_MASS_SECONDS
from chirpwatch.models.features.heterodyne import HETERODYNE_DURATION, MERGER_TIME
from chirpwatch.models.higher_modes import SURROGATE_MODES, ModeSampling
from chirpwatch.models.prior import (
    REFERENCE_FREQUENCY,
    compute_chirp_mass_fraction,
    compute_start_frequency,
    evolve_eccentricity,
)
from chirpwatch.models.seobnr import run_seobnr
from chirpwatch.models.surrogate import (
    BinaryParameters,
    WaveformSurrogate,
    convert_to_relativistic_anomaly,
)
from chirpwatch.stream.posterior.matched_filter import compute_chirp_seconds

MODES = *SURROGATE_MODES, (4, 3)
"""The degree and the order of each mode of SEOBNRv5EHM."""

WAVEFORM_SECONDS = MERGER_TIME - 0.1
"""Before the merger. This fits in an event's segment at every possible arrival time."""

_MIN_MASS_AT_SAMPLE_RATE = 30.0
"""The higher modes of a lighter binary would alias into the band, so its rate is doubled."""

_TOLERANCES = {"rtol": 1e-8, "atol": 1e-9}
"""Of the integrator: twice as fast as the defaults, at a mismatch of about 1e-5."""

_MAX_BACKWARD_ECCENTRICITY = 0.8
"""The backward integration stops here. By pyseobnr's default of 0.9, the modes can diverge."""

_MAX_CIRCULAR_START_FREQUENCY = 0.015
"""The orbital frequency, in units of the total mass, at a separation of about 16 total masses."""


@dataclass(frozen=True)
class Binary:
    """The intrinsic parameters, with the names and units of `SAMPLED_PARAMETERS`."""

    chirp_mass: float
    mass_ratio: float
    spin_1z: float
    spin_2z: float
    eccentricity: float
    mean_anomaly: float

    @property
    def total_mass(self) -> float:
        """In solar masses, in the detector frame."""
        return self.chirp_mass / float(compute_chirp_mass_fraction(self.mass_ratio))


def generate_modes(binary: Binary) -> tuple[np.ndarray, np.ndarray]:
    """Return the seconds from the merger (n,), evenly spaced, and h r / M (modes, n) of MODES.

    A circular `binary` uses SEOBNRv5HM, which is the same model at zero eccentricity and is faster.
    Raise ValueError if the model fails.
    """
    time_unit, orbit = binary.total_mass * SOLAR_MASS_SECONDS, None
    settings = {"dt": (1 if binary.total_mass >= _MIN_MASS_AT_SAMPLE_RATE else 0.5) / SAMPLE_RATE}
    frequency = float(compute_start_frequency(binary.total_mass))
    orbital_frequency = math.pi * frequency * time_unit
    duration = compute_chirp_seconds(binary.chirp_mass, frequency) / time_unit
    required_duration = WAVEFORM_SECONDS / time_unit
    if binary.eccentricity > 0:
        ratio = frequency / REFERENCE_FREQUENCY
        eccentricity = evolve_eccentricity(binary.eccentricity, ratio)
        anomaly = convert_to_relativistic_anomaly(
            np.array(binary.mean_anomaly), eccentricity, np.array(binary.total_mass)
        )
        orbit = float(eccentricity), float(anomaly)
        # Overtones and higher modes are in the band long before the start frequency.
        duration *= 0.8 * float(1 - eccentricity**2) ** 3.5
        settings |= _TOLERANCES | {"t_backwards": max(required_duration - duration, 0)}
        settings["e_stop"] = _MAX_BACKWARD_ECCENTRICITY
    else:
        orbital_frequency *= (0.8 * duration / required_duration) ** (3 / 8)
        orbital_frequency = min(orbital_frequency, _MAX_CIRCULAR_START_FREQUENCY)
    parameters = binary.total_mass, binary.mass_ratio, binary.spin_1z, binary.spin_2z
    times, modes, _ = run_seobnr(parameters, orbital_frequency, MODES, settings, orbit)
    mask = times >= -required_duration
    # This is the sign of the modes in LAL's convention for the polarization angle.
    values = -modes[:, mask]
    if not np.isfinite(values).all():
        raise ValueError(f"the waveform of {binary} is not finite")
    return times[mask] * time_unit, values


def generate_surrogate_modes(
    binary: Binary, seconds: float, has_higher_modes: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Like `generate_modes`, for the last `seconds` of the surrogate. It has the first MODES."""
    *arrays, anomalies = np.array([binary.total_mass, *astuple(binary)[1:]])[:, None]
    orbits = WaveformSurrogate.load().compute_orbits(BinaryParameters(*arrays))
    sampling = ModeSampling(HETERODYNE_DURATION, SAMPLE_RATE, seconds, has_higher_modes)
    ((_, (modes,)),) = sampling.iterate_modes(orbits, anomalies)
    return (np.arange(modes.shape[1]) - sampling.merger_sample) / SAMPLE_RATE, modes
