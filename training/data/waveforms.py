"""Populations of binaries, and their effective-one-body waveforms as knots."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Literal, Self

import numpy as np
from pydantic import BaseModel, Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator
from scipy.interpolate import CubicSpline

from chirpwatch.kernels.storage import load_npz, open_atomic
from chirpwatch.kernels.td_waveforms import KNOTS_PER_CYCLE, SOLAR_MASS_SECONDS, CompressedWaveforms
from chirpwatch.models.prior import (
    CHIRP_MASS_RANGE,
    MASS_RATIO_RANGE,
    MAX_SPIN,
    REFERENCE_FREQUENCY,
    compute_chi_eff,
    compute_chirp_mass_fraction,
    compute_max_eccentricity,
    compute_start_frequency,
    evolve_eccentricity,
)
from chirpwatch.models.seobnr import run_seobnr
from chirpwatch.models.surrogate import WaveformSurrogate

logger = logging.getLogger(__name__)

MIN_FREQUENCY = 10.0
"""Hz. The overtones of an eccentric orbit reach the detectors' band from about here."""

SHARD_SIZE = 250
"""The number of waveforms that are drawn from one seed."""

BINARY_DTYPE = np.dtype(
    [(name, np.float32) for name in ("total_mass", "mass_ratio", "spin1", "spin2", "eccentricity")]
)


Knots = tuple[np.ndarray, ...]
"""A waveform's times and amplitudes at equal phase steps."""


def _is_within(values: tuple[float, float], low: float, high: float) -> bool:
    return all(low <= value <= high for value in values)


class Population(BaseModel, extra="forbid"):
    """Binaries, uniform in mass ratio, eccentricity and relativistic anomaly.

    The chirp mass is log-uniform unless `is_uniform`. `masses` draws both component masses
    uniformly instead. Each aligned spin follows a symmetric beta distribution of `spin_shape` (1 is
    uniform) over `spins`. If `is_within_prior`, each binary's range of eccentricity ends at
    `compute_max_eccentricity`. A waveform is stored from `seconds` before its merger. The
    `model` "surrogate" is `WaveformSurrogate`, which is uniform in mean anomaly.
    """

    count: PositiveInt
    chirp_mass: tuple[PositiveFloat, PositiveFloat] = (10.0, 80.0)
    is_uniform: bool = False
    mass_ratio: tuple[PositiveFloat, PositiveFloat] = (0.2, 1.0)
    masses: tuple[PositiveFloat, PositiveFloat] | None = None
    eccentricity: tuple[NonNegativeFloat, NonNegativeFloat] = (0.0, 0.0)
    # Stored files are keyed by the dump, so a key that is newer than they are omits its default.
    is_within_prior: bool = Field(default=False, exclude_if=lambda value: not value)
    spins: tuple[float, float] = (-0.9, 0.9)
    spin_shape: PositiveFloat = 3.0
    seconds: PositiveFloat = 7.0
    model: Literal["SEOBNRv5EHM", "SEOBNRv4_opt", "surrogate"] = "SEOBNRv5EHM"

    @model_validator(mode="after")
    def _check_surrogate_range(self) -> Self:
        is_in_range = (
            _is_within(self.chirp_mass, *CHIRP_MASS_RANGE)
            and _is_within(self.mass_ratio, *MASS_RATIO_RANGE)
            and _is_within(self.spins, -MAX_SPIN, MAX_SPIN)
            and (self.is_within_prior or not self.eccentricity[1])
        )
        if self.model == "surrogate" and (self.masses or not is_in_range):
            raise ValueError(
                f"the model surrogate needs chirp_mass within {CHIRP_MASS_RANGE}, mass_ratio within"
                f" {MASS_RATIO_RANGE}, spins up to {MAX_SPIN}, no masses, and is_within_prior"
            )
        return self

    @property
    def shards(self) -> dict[int, int]:
        """The first draw of each shard, and its number of draws."""
        starts = range(0, self.count, SHARD_SIZE)
        return {start: min(self.count - start, SHARD_SIZE) for start in starts}

    def draw(self, rng: np.random.Generator) -> np.ndarray:
        """Return the parameters of one binary, with dtype BINARY_DTYPE."""
        if self.masses:
            mass2, mass1 = np.sort(rng.uniform(*self.masses, 2))
            total_mass, ratio = mass2 + mass1, mass2 / mass1
        else:
            low, high = self.chirp_mass
            quantile, ratio = rng.random(), rng.uniform(*self.mass_ratio)
            uniform, log_uniform = low + (high - low) * quantile, low * (high / low) ** quantile
            mass = uniform if self.is_uniform else log_uniform
            total_mass = mass / compute_chirp_mass_fraction(ratio)
        spins = np.interp(rng.beta(self.spin_shape, self.spin_shape, 2), (0, 1), self.spins)
        eccentricities = np.array(self.eccentricity)
        if self.is_within_prior:
            limit = compute_max_eccentricity(total_mass, compute_chi_eff(ratio, *spins))
            eccentricities = np.minimum(eccentricities, limit)
        return np.array((total_mass, ratio, *spins, rng.uniform(*eccentricities)), BINARY_DTYPE)


def generate_dominant_mode(
    binary: np.ndarray, anomaly: float, seconds: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the times (n,), in units of the total mass, and values (n,) of the (2,2) mode.

    An eccentric `binary` uses SEOBNRv5EHM, with the relativistic `anomaly` in radians. A circular
    one uses SEOBNRv5HM, and starts at least `seconds` before the merger or below the band.
    """
    if binary["eccentricity"] > 0:
        return run_eccentric_model(binary, anomaly)[:2]
    return _run_model(binary, _compute_start_frequency(binary, seconds), {})[:2]


def run_eccentric_model(
    binary: np.ndarray, anomaly: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Like `generate_dominant_mode` for SEOBNRv5EHM, followed by its table of the dynamics."""
    total_mass, *_, eccentricity = binary.item()
    time_unit = total_mass * SOLAR_MASS_SECONDS
    frequency = float(compute_start_frequency(total_mass))
    return _run_model(
        binary,
        np.pi * frequency * time_unit,
        {"t_backwards": min(1.5 / time_unit, 4000.0), "warning_bwd_int": False},
        (float(evolve_eccentricity(eccentricity, frequency / REFERENCE_FREQUENCY)), anomaly),
    )


def _run_model(
    binary: np.ndarray,
    start_frequency: float,
    settings: dict,
    orbit: tuple[float, float] | None = None,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    parameters = binary.item()[:4]
    settings |= {"dt": 2 * parameters[0] * SOLAR_MASS_SECONDS}
    times, (mode,), dynamics = run_seobnr(parameters, start_frequency, [(2, 2)], settings, orbit)
    return times, mode, dynamics


def _generate_seobnr_v4_mode(binary: np.ndarray, seconds: float) -> tuple[np.ndarray, np.ndarray]:
    """Like `generate_dominant_mode`, for SEOBNRv4_opt, which has only the (2,2) mode."""
    import lal
    import lalsimulation

    total_mass, ratio, spin1, spin2, _ = binary.item()
    time_unit, mass1 = total_mass * SOLAR_MASS_SECONDS, lal.MSUN_SI * total_mass / (1 + ratio)
    plus, cross = lalsimulation.SimInspiralChooseTDWaveform(
        *(mass1, mass1 * ratio, 0, 0, spin1, 0, 0, spin2, 1e6 * lal.PC_SI, 0, 0, 0, 0, 0),
        *(time_unit, _compute_start_frequency(binary, seconds) / (np.pi * time_unit), 0, None),
        lalsimulation.SEOBNRv4_opt,
    )
    mode = plus.data.data - 1j * cross.data.data
    return np.arange(len(mode), dtype=float) - np.abs(mode).argmax(), mode


def _compute_start_frequency(binary: np.ndarray, seconds: float) -> float:
    """Return the orbital frequency, in units of the total mass, `seconds` before the merger."""
    total_mass, ratio, *_ = binary.item()
    time_unit, symmetric_ratio = total_mass * SOLAR_MASS_SECONDS, ratio / (1 + ratio) ** 2
    newtonian = (5 * time_unit / (256 * symmetric_ratio * 1.2 * seconds)) ** (3 / 8)
    return min(max(newtonian, np.pi * MIN_FREQUENCY * time_unit), 0.015)


def compress_to_knots(times: np.ndarray, mode: np.ndarray, earliest: float) -> Knots:
    """Return times and amplitudes at equal phase steps, from the time `earliest` to ringdown.

    `times` and `mode` are (n,), as `generate_dominant_mode` returns them.
    Raise a ValueError if the phase or the time does not increase, or a value is not finite.
    """
    if not (np.isfinite(times).all() and np.isfinite(mode).all()):
        raise ValueError("the waveform is not finite")
    amplitude = np.abs(mode) / np.abs(mode).max()
    keep_mask = (times >= earliest) & ((times < 0) | (amplitude > 1e-3))
    cycles = -np.unwrap(np.angle(mode[keep_mask])) / (2 * np.pi)
    knots = np.arange(cycles[0], cycles[-1], 1 / KNOTS_PER_CYCLE)
    spline = CubicSpline(cycles, np.stack([times[keep_mask], amplitude[keep_mask]]), axis=1)
    values = spline(knots)
    if len(knots) < 2 * KNOTS_PER_CYCLE or not (np.diff(values[0]) > 0).all():
        raise ValueError(f"the waveform's {len(knots)} knots are too few or not in time order")
    return tuple(values)


def pack_knots(knots: Sequence[Knots]) -> CompressedWaveforms:
    """Pack the result of `compress_to_knots` for each waveform, in single precision."""
    columns = zip((np.empty(0), np.empty(0)), *knots, strict=True)
    times, amplitudes = (np.concatenate(column, dtype="f4") for column in columns)
    return CompressedWaveforms(times, amplitudes, np.cumsum([0, *(len(part) for part, _ in knots)]))


@dataclass(frozen=True)
class Waveforms:
    """n waveforms, with their parameters `binaries` (n,) of dtype BINARY_DTYPE."""

    binaries: np.ndarray
    compressed: CompressedWaveforms

    @classmethod
    def concatenate(cls, parts: Sequence["Waveforms"]) -> "Waveforms":
        """Concatenate `parts`."""
        compressed = pack_knots([knots for part in parts for knots in part.split_knots()])
        return cls(np.concatenate([part.binaries for part in parts]), compressed)

    def split_knots(self) -> list[Knots]:
        """Return the times and amplitudes of each waveform."""
        times, amplitudes = self.compressed.times, self.compressed.amplitudes
        bounds = pairwise(self.compressed.offsets)
        return [(times[start:end], amplitudes[start:end]) for start, end in bounds]

    def take(self, indices: np.ndarray) -> "Waveforms":
        """Return the waveforms at `indices` (m,)."""
        knots = self.split_knots()
        return Waveforms(self.binaries[indices], pack_knots([knots[index] for index in indices]))

    def save(self, path: Path) -> None:
        """Write an npz file, with the knots in half precision."""
        offsets, planes = self.compressed.offsets, self.compressed.pack()
        with open_atomic(path) as file:
            np.savez_compressed(file, binaries=self.binaries, offsets=offsets, planes=planes)

    @classmethod
    def load(cls, path: Path) -> "Waveforms":
        """Read a file that `save` wrote."""
        arrays = load_npz(path)
        waveforms = CompressedWaveforms.unpack(arrays["planes"], arrays["offsets"])
        return cls(arrays["binaries"], waveforms)


def generate_knots(
    parameters: tuple[float, ...], anomaly: float, seconds: float, earliest: float = -np.inf
) -> Knots:
    """Return `compress_to_knots` of `generate_dominant_mode`, for the fields of BINARY_DTYPE."""
    times, mode = generate_dominant_mode(np.array(parameters, BINARY_DTYPE), anomaly, seconds)
    return compress_to_knots(times, mode, earliest)


def generate_waveforms(population: Population, seed: Sequence[int], count: int) -> Waveforms:
    """Return the waveforms of `count` draws, omitting those that fail or are invalid."""
    rng = np.random.default_rng(seed)
    if population.model == "surrogate":
        rows = np.array([population.draw(rng) for _ in range(count)])
        masses, ratios, spins1, spins2, eccentricities = np.array(rows.tolist()).T
        anomalies = rng.uniform(0, 2 * np.pi, count)
        compressed = WaveformSurrogate.load().generate(
            masses, ratios, spins1, spins2, eccentricities, anomalies, population.seconds
        )
        return Waveforms(rows, compressed)
    binaries, knots = [], []
    for _ in range(count):
        binary, anomaly = population.draw(rng), rng.uniform(0, 2 * np.pi)
        earliest = -population.seconds / (float(binary["total_mass"]) * SOLAR_MASS_SECONDS)
        try:
            if population.model == "SEOBNRv4_opt":
                times, mode = _generate_seobnr_v4_mode(binary, population.seconds)
            else:
                times, mode = generate_dominant_mode(binary, anomaly, population.seconds)
            knots.append(compress_to_knots(times, mode, earliest))
        except ValueError as error:
            logger.debug("No waveform for %s: %s", binary, error)
            continue
        binaries.append(binary)
    if len(binaries) < count:
        logger.info("%s failed for %d of %d draws", population.model, count - len(binaries), count)
    return Waveforms(np.array(binaries, BINARY_DTYPE), pack_knots(knots))
