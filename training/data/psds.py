"""Training PSDs: reading measured ones, and random perturbations."""

from pathlib import Path

import h5py
import numpy as np

from chirpwatch.stream.simulation.noise import MIN_PSD_FREQUENCY
from chirpwatch.training.data.distributions import draw_log_uniform

FREQUENCIES = np.arange(0, 1024.5, 0.5)

Psds = dict[str, np.ndarray]
"""Each detector's one-sided PSD in 1/Hz, at FREQUENCIES."""


def read_psd(path: Path) -> np.ndarray:
    """Return the PSD (bins,) in a PyCBC HDF5 file, interpolated to FREQUENCIES."""
    with h5py.File(path) as file:
        psd = file["data"][:]
        file_frequencies = np.arange(len(psd)) * file["data"].attrs["delta_f"]
    return np.interp(np.maximum(FREQUENCIES, MIN_PSD_FREQUENCY), file_frequencies, psd)


def perturb_psd(psd: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return `psd` (bins,) with random broadband gains, low-frequency noise and lines."""
    knots = np.geomspace(15, 600, 7)
    log_gains = np.interp(FREQUENCIES, knots, rng.normal(0, 0.35, len(knots)))
    seismic_wall = 1 + (rng.uniform(8, 24) / np.maximum(FREQUENCIES, MIN_PSD_FREQUENCY)) ** 8
    perturbed = psd * np.exp(log_gains) * seismic_wall
    for line in draw_log_uniform(rng, 20, 500, int(rng.integers(6))):
        perturbed *= 1 + 10 ** rng.uniform(0.5, 3) * np.exp(-(((FREQUENCIES - line) / 0.4) ** 2))
    return perturbed
