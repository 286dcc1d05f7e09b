"""Design PSDs and Gaussian noise."""

import numpy as np
import scipy.fft

from chirpwatch.stream.core.errors import InputError

O3_DESIGN_PSD = "aLIGO140MpcT1800545"
MIN_PSD_FREQUENCY = 12.0
"""Hz. PSDs are constant below this frequency, where the noise models end."""


def compute_design_psd(curve: str, frequencies: np.ndarray) -> np.ndarray:
    """Return the LALSimulation PSD `curve` in 1/Hz, at `frequencies` (n,) in Hz.

    `curve` is a name such as "aLIGO175MpcT1800545".
    """
    import lal
    import lalsimulation

    if not hasattr(lalsimulation, f"SimNoisePSD{curve}"):
        raise InputError(f"LALSimulation has no noise curve named {curve}")
    series = lal.CreateREAL8FrequencySeries("", 0, 0, 0.25, lal.DimensionlessUnit, 8192)
    getattr(lalsimulation, f"SimNoisePSD{curve}")(series, MIN_PSD_FREQUENCY - 1)
    # LALSimulation leaves the last bin at zero.
    grid, psd = np.arange(8191) / 4, series.data.data[:-1]
    return np.interp(np.maximum(frequencies, MIN_PSD_FREQUENCY), grid, psd)


def generate_colored_noise(
    frequencies: np.ndarray, psd: np.ndarray, seconds: int, rate: int, rng: np.random.Generator
) -> np.ndarray:
    """Return Gaussian noise (seconds * rate,) with the one-sided `psd`, 1/Hz at `frequencies`."""
    bin_frequencies = np.fft.rfftfreq(seconds * rate, 1 / rate)
    gain = np.sqrt(np.interp(bin_frequencies, frequencies, psd) * rate / 2)
    return scipy.fft.irfft(scipy.fft.rfft(rng.normal(size=seconds * rate)) * gain)
