"""Fitting p_astro's signal model to injections from the GWTC-3 population of black-hole mergers.

    python -m chirpwatch.training.signal_model DATA CACHE_DIRECTORY

The masses follow Power Law + Peak, and the rate a power law in redshift, at the medians of Abbott
et al. 2023 (arXiv:2111.03634). Few such mergers can be detected, so injections are drawn by their
approximate SNR and weighted back to the merger rate.
"""

import logging
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import lal
import lalsimulation
import numpy as np
from astropy.cosmology import FlatLambdaCDM
from scipy.optimize import minimize_scalar
from scipy.special import expit
from scipy.stats import norm

from chirpwatch.kernels.storage import load_npz, open_atomic
from chirpwatch.stream.alerts.cosmology import HUBBLE_CONSTANT, MATTER_DENSITY
from chirpwatch.stream.core.detectors import SEARCH_DETECTORS
from chirpwatch.stream.core.gps_time import to_seconds
from chirpwatch.stream.core.strain import StrainBlock
from chirpwatch.stream.core.tables import Candidate
from chirpwatch.stream.pipeline.analysis_result import AnalysisResult
from chirpwatch.stream.pipeline.pipeline import Pipeline
from chirpwatch.stream.significance.p_astro import (
    SIGNAL_EXPONENT,
    SIGNAL_MODEL_PATH,
    SignalDensity,
    SignalModel,
    compute_range_ratio,
)
from chirpwatch.stream.simulation.injections import Injection, add_signal
from chirpwatch.stream.simulation.noise import O3_DESIGN_PSD, compute_design_psd
from chirpwatch.training.campaign.recipe import Run
from chirpwatch.training.campaign.segments import SegmentGenerator

YEAR_SECONDS = 365.25 * 86400
MERGER_RATE, RATE_REDSHIFT, RATE_EXPONENT = 28.3, 0.2, 2.9
"""Per cubic Gpc and year at that redshift, and the power of 1 + redshift that it follows."""

MASS_EXPONENT, MASS_RATIO_EXPONENT = -3.4, 1.1
MIN_MASS, MAX_MASS, TAPER_WIDTH = 5.1, 87.0, 4.8
PEAK_FRACTION, PEAK_MASS, PEAK_WIDTH = 0.04, 34.0, 3.6
SPIN_BETA_PARAMETERS = 1.6, 4.1
"""Of the spins' magnitudes. Their directions are isotropic."""

FIT_SEED, FIT_SEGMENT_COUNT = 20211105, 16
MIN_FIT_STATISTIC = 16.0
"""Below this, noise would be taken for injections, and p_astro is under 0.01."""

SEGMENT_SECONDS = 1024
NOISE_RUN = Run(
    hours=1,
    stretch_seconds=SEGMENT_SECONDS,
    spectra=Path("psd/o3a"),
    drift=0.2,
    glitches=Path("glitches/o3_whitened.npz"),
    glitches_per_minute=1,
)

_INJECTION_SECONDS = np.arange(80, SEGMENT_SECONDS - 16, 14)
_TIME_TOLERANCE_SECONDS = 0.15
_MAX_REDSHIFT, _POOL_SIZE, _ORIENTATION_COUNT = 2.0, 1_000_000, 20_000
_MIN_SNR, _FULL_WEIGHT_SNR = 4.0, 9.0
_MAX_NETWORK_GAIN, _MAX_DETECTOR_GAIN = 1.6, 1.25
"""A segment's ranges change by up to these factors either way: one for both, and one for each."""


@dataclass(frozen=True)
class Population:
    """Binaries (n,) that represent all mergers up to a redshift of 2.

    masses: (n, 2) in the detector frame. distances: luminosity distances in Mpc.
    angles: (n, 4) the inclination, Earth-fixed longitude, declination and polarization.
    snrs: (n, 2) approximate optimal SNRs in H1 and L1, at the O3 design sensitivity.
    rates: the mergers per second of detector time that each represents.
    """

    masses: np.ndarray
    distances: np.ndarray
    angles: np.ndarray
    snrs: np.ndarray
    rates: np.ndarray


@dataclass(frozen=True)
class SegmentResult:
    """The search of one segment, and its injections' GPS `times` and `rates` in Hz."""

    result: AnalysisResult
    times: np.ndarray
    rates: np.ndarray

    def find_injection(self, candidate: Candidate) -> int | None:
        """Return the index of the injection at the time of `candidate`, if there is one."""
        offsets = np.abs(self.times - to_seconds(candidate.time))
        return int(offsets.argmin()) if (offsets < _TIME_TOLERANCE_SECONDS).any() else None


def draw_source_masses(rng: np.random.Generator, count: int) -> np.ndarray:
    """Return source-frame masses (count, 2), the heavier first."""
    grid = np.linspace(MIN_MASS, MAX_MASS, 4096)[1:]
    excess = np.minimum(grid - MIN_MASS, TAPER_WIDTH * (1 - 1e-9))
    taper = expit(-TAPER_WIDTH / excess - TAPER_WIDTH / (excess - TAPER_WIDTH))
    power_law = grid**MASS_EXPONENT / np.trapezoid(grid**MASS_EXPONENT, grid)
    peak = norm.pdf(grid, PEAK_MASS, PEAK_WIDTH)
    primary_cdf = np.cumsum(((1 - PEAK_FRACTION) * power_law + PEAK_FRACTION * peak) * taper)
    mass1 = np.interp(rng.random(count) * primary_cdf[-1], primary_cdf, grid)
    secondary_cdf = np.cumsum(grid**MASS_RATIO_EXPONENT * taper)
    levels = rng.random(count) * np.interp(mass1, grid, secondary_cdf)
    return np.stack([mass1, np.interp(levels, secondary_cdf, grid)], axis=1)


def _draw_orientations(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return isotropic `Population.angles` (n, 4), and the detectors' responses (n, 2), up to 1."""
    cosines, sines = rng.uniform(-1, 1, (2, _ORIENTATION_COUNT))
    longitudes, polarizations = rng.uniform(0, 2 * np.pi, (2, _ORIENTATION_COUNT))
    angles = np.stack([np.arccos(cosines), longitudes, np.arcsin(sines), polarizations], axis=1)
    tensors = [lal.cached_detector_by_prefix[detector].response for detector in SEARCH_DETECTORS]
    patterns = np.array(
        [[lal.ComputeDetAMResponse(tensor, *row[1:], 0) for tensor in tensors] for row in angles]
    )
    amplitudes = np.stack([(1 + cosines**2) / 2, cosines], axis=1)
    return angles, np.linalg.norm(patterns * amplitudes[:, None], axis=2)


def _compute_equal_mass_snr(total_mass: float) -> float:
    """Return the SNR of a face-on, overhead binary at 1 Mpc, at the O3 design sensitivity."""
    mass = total_mass / 2 * lal.MSUN_SI
    spectrum = lalsimulation.SimIMRPhenomDGenerateFD(
        *(0, 0, 1, mass, mass, 0, 0, 15, 512, 1e6 * lal.PC_SI, None, lalsimulation.NoNRT_V)
    ).data.data[15:]
    psd = compute_design_psd(O3_DESIGN_PSD, 15.0 + np.arange(len(spectrum)))
    return float(2 * np.sqrt(np.sum(np.abs(spectrum) ** 2 / psd)))


@cache
def draw_population(seed: int) -> Population:
    """Return a million binaries, uniform in redshift and weighted by the merger rate."""
    rng, cosmology = np.random.default_rng(seed), FlatLambdaCDM(HUBBLE_CONSTANT, MATTER_DENSITY)
    redshifts = rng.uniform(0, _MAX_REDSHIFT, _POOL_SIZE)
    grid = np.linspace(0, _MAX_REDSHIFT, 4096)
    distances = np.interp(redshifts, grid, cosmology.luminosity_distance(grid).value)
    volumes = 4 * np.pi * cosmology.differential_comoving_volume(grid).to_value("Gpc3/sr")
    source_rates = MERGER_RATE * ((1 + grid) / (1 + RATE_REDSHIFT)) ** RATE_EXPONENT
    rates = np.interp(redshifts, grid, source_rates * volumes / (1 + grid)) / YEAR_SECONDS
    masses = draw_source_masses(rng, _POOL_SIZE) * (1 + redshifts[:, None])
    totals, mass_grid = masses.sum(axis=1), np.geomspace(10, 530, 64)
    snrs = np.interp(totals, mass_grid, [_compute_equal_mass_snr(mass) for mass in mass_grid])
    snrs *= 2 * np.sqrt(masses.prod(axis=1)) / totals / distances
    angles, responses = _draw_orientations(rng)
    rows = rng.integers(_ORIENTATION_COUNT, size=_POOL_SIZE)
    rates *= _MAX_REDSHIFT / _POOL_SIZE
    return Population(masses, distances, angles[rows], snrs[:, None] * responses[rows], rates)


def _add_signals(
    blocks: Sequence[StrainBlock], population: Population, gains: np.ndarray, seed: list[int]
) -> tuple[np.ndarray, np.ndarray]:
    """Add binaries to `blocks`, whose ranges have `gains`. Return their GPS times and rates."""
    rng, count = np.random.default_rng(seed), len(_INJECTION_SECONDS)
    snrs = np.linalg.norm(population.snrs * gains, axis=1)
    # The rate of signals per unit of log SNR peaks at the threshold, which this keeps.
    importance = np.minimum(snrs / _FULL_WEIGHT_SNR, 1) ** 6 * (snrs > _MIN_SNR)
    proposal = population.rates * importance
    rows = rng.choice(len(snrs), count, p=proposal / proposal.sum())
    start = round(to_seconds(blocks[0].start))
    times = start + _INJECTION_SECONDS + rng.random(count)
    for row, time in zip(rows, times.tolist(), strict=True):
        spins = rng.normal(size=(2, 3))
        spins *= rng.beta(*SPIN_BETA_PARAMETERS, (2, 1)) / np.linalg.norm(spins, axis=1)[:, None]
        spin1, spin2 = map(tuple, spins.tolist())
        mass1, mass2 = population.masses[row].tolist()
        inclination, longitude, declination, polarization = population.angles[row].tolist()
        right_ascension = (longitude + lal.GreenwichMeanSiderealTime(time)) % (2 * np.pi)
        angles = inclination, right_ascension, declination, polarization, rng.uniform(0, 2 * np.pi)
        signals = Injection(time, mass1, mass2, 0, spin1, spin2, *angles).project(blocks[0].rate)
        for block in blocks:
            first, signal = signals[block.detector]
            scale = 1000 / population.distances[row]
            add_signal(block.strain, first - start * block.rate, scale * signal)
    return times, proposal.sum() / (count * importance[rows])


@cache
def _get_pipeline(detectors: tuple[str, ...]) -> Pipeline:
    return Pipeline(detectors)


def search_blocks(blocks: Sequence[StrainBlock]) -> AnalysisResult:
    """Return the offline search of `blocks`, each of which is a detector's contiguous strain."""
    pipeline = _get_pipeline(tuple(sorted({block.detector for block in blocks})))
    pipeline.restart(log_level=logging.DEBUG)
    return pipeline.analyze(sorted(blocks, key=lambda block: block.start))


def simulate_segment(
    data: Path, cache_directory: Path, seed: int, index: int, has_injections: bool
) -> list[SegmentResult]:
    """Return the search of a segment with both detectors, and with injections also with one.

    The noise is that of NOISE_RUN, scaled to other ranges where it has injections. The results are
    read from `cache_directory` if they are there.
    """
    names = ["coincident", "single"] if has_injections else ["noise"]
    paths = [cache_directory / f"{seed}-{index}-{name}.npz" for name in names]
    if not all(path.exists() for path in paths):
        run = NOISE_RUN.model_copy(update={"hours": (index + 1) * SEGMENT_SECONDS / 3600})
        blocks = SegmentGenerator(names[0], run, seed, data).generate_segment(index).blocks
        times = rates = np.empty(0)
        if has_injections:
            rng = np.random.default_rng([seed, index, 3])
            gains = _MAX_NETWORK_GAIN ** rng.uniform(-1, 1)
            gains = gains * _MAX_DETECTOR_GAIN ** rng.uniform(-1, 1, 2)
            for block, gain in zip(blocks, gains, strict=True):
                block.strain[:] /= gain
            times, rates = _add_signals(blocks, draw_population(seed), gains, [seed, index, 2])
        cache_directory.mkdir(parents=True, exist_ok=True)
        for path, searched in zip(paths, [blocks, [blocks[index % 2]]], strict=False):
            arrays = search_blocks(searched).as_arrays() | {"times": times, "rates": rates}
            with open_atomic(path) as file:
                np.savez(file, allow_pickle=False, **arrays)
    return [
        SegmentResult(AnalysisResult.from_arrays(arrays), arrays["times"], arrays["rates"])
        for arrays in map(load_npz, paths)
    ]


def fit_range_exponent(population: Population) -> float:
    """Return the power of the range that the rate of network SNRs above 8 follows."""
    snrs, gains = np.linalg.norm(population.snrs, axis=1), np.geomspace(0.5, 1.6, 8)
    rates = [population.rates[snrs * gain > 8].sum() for gain in gains]
    return float(np.polyfit(np.log(gains), np.log(rates), 1)[0])


def fit_signal_density(statistics: np.ndarray, rates: np.ndarray) -> SignalDensity:
    """Return the maximum-likelihood density of `statistics` (n,), weighted by `rates` in Hz."""
    is_used = statistics >= MIN_FIT_STATISTIC
    statistics, rates, power = statistics[is_used], rates[is_used], SIGNAL_EXPONENT - 1

    def compute_loss(offset: float) -> float:
        mean_log = np.average(np.log(statistics + offset), weights=rates)
        return SIGNAL_EXPONENT * mean_log - power * np.log(MIN_FIT_STATISTIC + offset)

    offset = minimize_scalar(compute_loss, bounds=(-10, 100)).x
    amplitude = rates.sum() * power * (MIN_FIT_STATISTIC + offset) ** power
    return SignalDensity(amplitude=float(f"{amplitude:.3g}"), offset=round(offset, 1))


def fit_signal_model(data: Path, cache_directory: Path) -> SignalModel:
    """Return the model of FIT_SEGMENT_COUNT segments with injections."""
    exponent = round(fit_range_exponent(draw_population(FIT_SEED)), 2)
    samples: dict[int, list[tuple[float, float]]] = {1: [], 2: []}
    for index in range(FIT_SEGMENT_COUNT):
        for segment in simulate_segment(data, cache_directory, FIT_SEED, index, True):
            for candidate, _ in segment.result.summary.candidates:
                row = segment.find_injection(candidate)
                if row is not None and not candidate.is_other_analyzed:
                    ranges = [peak.bns_range for peak in candidate.peaks.values()]
                    rate = segment.rates[row] / compute_range_ratio(ranges) ** exponent
                    samples[len(ranges)].append((candidate.statistic, rate / FIT_SEGMENT_COUNT))
    single, coincident = (fit_signal_density(*np.transpose(rows)) for rows in samples.values())
    return SignalModel(range_exponent=exponent, single=single, coincident=coincident)


if __name__ == "__main__":
    model = fit_signal_model(Path(sys.argv[1]), Path(sys.argv[2]))
    SIGNAL_MODEL_PATH.write_text(model.model_dump_json(indent=2) + "\n")
