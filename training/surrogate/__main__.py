"""Fit the waveform surrogate, which takes about 25 minutes on one core.

python -m chirpwatch.training.surrogate WORKING_DIRECTORY

The directory gets the simulated waveforms, from which an interrupted run resumes, and the result.
"""

import logging
from pathlib import Path

import numpy as np
import typer
from scipy.interpolate import CubicSpline

from chirpwatch.kernels.storage import load_npz, open_atomic
from chirpwatch.models.higher_modes import HIGHER_MODES_PATH
from chirpwatch.models.prior import CHIRP_MASS_RANGE, MAX_ECCENTRICITY
from chirpwatch.models.surrogate import SURROGATE_PATH, BinaryParameters
from chirpwatch.training.data.waveforms import Population, run_eccentric_model
from chirpwatch.training.surrogate.fit import fit_surrogate
from chirpwatch.training.surrogate.higher_modes import fit_mode_coefficients

_SEED, _SHARD_COUNT = 2027, 26
_SHARD = Population(
    count=100,
    chirp_mass=CHIRP_MASS_RANGE,
    eccentricity=(0, MAX_ECCENTRICITY),
    is_within_prior=True,
    # Large spins are more common than in the prior, so that the fit holds at its edges.
    spin_shape=1.5,
)


def simulate_track(binary: np.ndarray, anomaly: float) -> np.ndarray:
    """Return the (2,2) mode and the orbit of `binary`, (5, points).

    The rows are the mode's cycles since its peak, the time in units of the total mass, the log
    amplitude, the relativistic anomaly, which starts at `anomaly`, and the eccentricity.
    """
    times, mode, dynamics = run_eccentric_model(binary, anomaly)
    orbit_times = dynamics[:, 0] - dynamics[0, 0] + times[0]
    mask = (times < 0) | (abs(mode) > 1e-3 * abs(mode).max())
    times, mode = times[mask], mode[mask]
    phases = -np.unwrap(np.angle(mode))
    rows = np.unique(phases.searchsorted(np.arange(phases[0], phases[-1], 0.25)))
    times, phases = times[rows], phases[rows]
    orbit = CubicSpline(orbit_times, dynamics[:, [6, 5]])(np.minimum(times, orbit_times[-1])).T
    # A backward integration wraps the anomaly. The orbital phase is 0 at the start frequency.
    turns = (np.interp(0, dynamics[:, 2], dynamics[:, 6]) - anomaly) / (2 * np.pi)
    orbit[0] -= 2 * np.pi * np.round(turns)
    cycles = (phases - np.interp(0, times, phases)) / (2 * np.pi)
    return np.array([cycles, times, np.log(abs(mode[rows])), *orbit])


def _load_shard(directory: Path, index: int) -> dict[str, np.ndarray]:
    path = directory / f"shard-{index}.npz"
    if not path.exists():
        rng = np.random.default_rng([_SEED, index])
        draws = [(_SHARD.draw(rng), rng.uniform(0, 2 * np.pi)) for _ in range(_SHARD.count)]
        binaries, anomalies = zip(*draws, strict=True)
        with open_atomic(path) as file:
            np.savez(
                file,
                *map(simulate_track, binaries, anomalies),
                binaries=binaries,
                anomalies=anomalies,
            )
    return load_npz(path)


def write_surrogate(working_directory: Path) -> None:
    """Simulate the waveforms, and write the surrogate that fits them."""
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    working_directory.mkdir(parents=True, exist_ok=True)
    shards = [_load_shard(working_directory, index) for index in range(_SHARD_COUNT)]
    binaries, anomalies = (
        np.concatenate([shard.pop(key) for shard in shards]) for key in ("binaries", "anomalies")
    )
    tracks = [track for shard in shards for track in shard.values()]
    surrogate = fit_surrogate(BinaryParameters(*np.array(binaries.tolist()).T), anomalies, tracks)
    with open_atomic(working_directory / SURROGATE_PATH.name) as file:
        np.savez_compressed(file, **vars(surrogate))
    coefficients = fit_mode_coefficients(surrogate, np.random.default_rng(_SEED))
    with open_atomic(working_directory / HIGHER_MODES_PATH.name) as file:
        np.savez_compressed(file, coefficients=coefficients)


if __name__ == "__main__":
    typer.run(write_surrogate)
