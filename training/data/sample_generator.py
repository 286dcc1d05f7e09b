"""Random noise, signals and glitches for training, drawn from the prepared arrays."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from types import ModuleType

import numpy as np
from pydantic import BaseModel, Field

from chirpwatch.kernels.backend import Array, get_fft_module
from chirpwatch.kernels.constants import HIGH_FREQUENCY_CUTOFF, SAMPLE_RATE
from chirpwatch.kernels.matched_filter import compute_band_spectrum, normalize
from chirpwatch.kernels.td_waveforms import sample_waveforms
from chirpwatch.kernels.whitening import compute_passband
from chirpwatch.models.features.heterodyne import HETERODYNE_DURATION
from chirpwatch.models.prior import (
    compute_chi_eff,
    compute_chirp_mass_fraction,
    evolve_eccentricity,
)
from chirpwatch.training.data import precession
from chirpwatch.training.data.distributions import draw_phasors
from chirpwatch.training.data.noise import NoiseSegments
from chirpwatch.training.data.waveforms import Waveforms

MASS_JITTER = 0.04
"""Training rescales a waveform's mass by up to this fraction, to prevent memorization."""

_RINGDOWN_SCATTER = 0.01
"""The relative error that is assumed for a precessing binary's ringdown frequency."""


class SignalRecipe(BaseModel, extra="forbid"):
    """Leading-order additions to the (2,2) mode: the (3,3) mode, and a precessing fraction.

    With `has_ringdown_shift`, in-plane spin also raises the remnant's spin and frequency.
    """

    has_octupole: bool = False
    precessing_share: float = Field(default=0, ge=0, le=1)
    has_ringdown_shift: bool = Field(default=False, exclude_if=lambda value: not value)


@dataclass(frozen=True)
class PreparedData:
    """One split of the data. `glitches` (n, samples) are whitened."""

    populations: Mapping[str, Waveforms]
    simulated_noise: NoiseSegments
    real_noise: NoiseSegments
    glitches: np.ndarray


@dataclass(frozen=True)
class Binaries:
    """The waveform `indices` (n,) of n binaries, and their rescaled parameters (n,).

    `spins` (n, 2) are the aligned spins of the primary and the secondary.
    """

    indices: np.ndarray
    total_masses: np.ndarray
    mass_ratios: np.ndarray
    eccentricities: np.ndarray
    spins: np.ndarray

    @property
    def chirp_masses(self) -> np.ndarray:
        """In solar masses, (n,)."""
        return self.total_masses * compute_chirp_mass_fraction(self.mass_ratios)

    @property
    def parameters(self) -> dict[str, np.ndarray]:
        """The values (n,) that the estimator infers, by the names of its histograms."""
        return {
            "chirp_mass": self.chirp_masses,
            "eccentricity": self.eccentricities,
            "mass_ratio": self.mass_ratios,
            "chi_eff": compute_chi_eff(self.mass_ratios, *self.spins.T),
        }


class SampleGenerator:
    """Draws arrays on the device of `xp`. Spectra have the scale of `compute_band_spectrum`."""

    def __init__(
        self, data: PreparedData, signals: SignalRecipe, is_jittered: bool, xp: ModuleType = np
    ) -> None:
        self.xp, self._recipe, self._jitter = xp, signals, MASS_JITTER * is_jittered
        self.real_noise_seconds = data.real_noise.samples.size // SAMPLE_RATE
        self.noise_kinds = {"gaussian": 0.0} | ({"real": 1.0} if self.real_noise_seconds else {})
        """The available kinds of noise, each with its `real_fraction`."""
        waveforms = Waveforms.concatenate(list(data.populations.values()))
        self._binaries, self._waveforms = waveforms.binaries, waveforms.compressed.to_device(xp)
        sizes = [len(population.binaries) for population in data.populations.values()]
        ranges = np.c_[np.cumsum(sizes) - sizes, sizes]
        self._population_ranges = dict(zip(data.populations, ranges, strict=True))
        noise = NoiseSegments.concatenate([data.simulated_noise, data.real_noise])
        self._simulated_count = len(data.simulated_noise.samples)
        self._noise_samples = xp.asarray(noise.samples)
        self._responses = xp.asarray(noise.responses)
        self._glitches = xp.asarray(data.glitches)

    def to_device(self, values: np.ndarray) -> Array:
        """Return `values` on the device, in single precision."""
        dtype = np.complex64 if np.iscomplexobj(values) else np.float32
        return self.xp.asarray(values.astype(dtype))

    def draw_noise(
        self, rng: np.random.Generator, count: int, seconds: int, real_fraction: float
    ) -> tuple[Array, Array]:
        """Return whitened noise (count, seconds * SAMPLE_RATE) and its responses (count, bins).

        A row is real noise with probability `real_fraction`. The responses are on the frequency
        grid of HETERODYNE_DURATION.
        """
        total, length = self._noise_samples.shape
        indices = rng.integers(self._simulated_count, size=count)
        if total > self._simulated_count:
            real_indices = rng.integers(self._simulated_count, total, count)
            indices = np.where(rng.random(count) < real_fraction, real_indices, indices)
        starts = indices * length + rng.integers(length - seconds * SAMPLE_RATE + 1, size=count)
        return self.gather_noise(rng, starts, seconds)

    def gather_noise(
        self, rng: np.random.Generator, starts: np.ndarray, seconds: int
    ) -> tuple[Array, Array]:
        """Return `draw_noise`'s arrays, with random signs, from the sample indices `starts`."""
        indices = self.xp.asarray(starts // self._noise_samples.shape[1])
        offsets = self.xp.asarray(starts)[:, None] + self.xp.arange(seconds * SAMPLE_RATE)
        signs = self.to_device(rng.choice([-1, 1], (len(starts), 1)))
        return self._noise_samples.ravel()[offsets] * signs, self._responses[indices]

    def iterate_real_seconds(self, rng: np.random.Generator) -> Iterator[int]:
        """Yield the `starts` of one-second windows of real noise, shuffled and without end.

        No sample recurs until all are used. Each later pass shifts the windows by a random offset.
        """
        total, length = self._noise_samples.shape
        segment_starts, offset = np.arange(self._simulated_count, total)[:, None] * length, 0
        while segment_starts.size:
            starts = segment_starts + np.arange(offset, length - SAMPLE_RATE + 1, SAMPLE_RATE)
            yield from rng.permutation(starts.ravel()).tolist()
            offset = int(rng.integers(SAMPLE_RATE))

    def draw_binaries(
        self, rng: np.random.Generator, count: int, weights: Mapping[str, float]
    ) -> Binaries:
        """Return `count` binaries, from populations with the relative `weights`, by name."""
        probabilities = np.array(list(weights.values()), float)
        probabilities /= probabilities.sum()
        ranges = np.array([self._population_ranges[name] for name in weights])
        starts, sizes = ranges[rng.choice(len(ranges), count, p=probabilities)].T
        indices = starts + rng.integers(sizes)
        parameters = self._binaries[indices]
        scale = np.exp(self._jitter * rng.uniform(-1, 1, count))
        eccentricities = evolve_eccentricity(parameters["eccentricity"], scale)
        masses = parameters["total_mass"] * scale
        spins = np.c_[parameters["spin1"], parameters["spin2"]]
        return Binaries(indices, masses, parameters["mass_ratio"], eccentricities, spins)

    def draw_signals(
        self, rng: np.random.Generator, binaries: Binaries, merger_times: np.ndarray, seconds: int
    ) -> Array:
        """Return unwhitened, unnormalized spectra (n, bins) with `merger_times` (n,) in seconds."""
        count = len(merger_times)
        # Detection favors face-on orbits, which show little of the (3,3) mode.
        inclinations = np.arccos(rng.power(2.3, count))
        asymmetry = (1 - binaries.mass_ratios) / (1 + binaries.mass_ratios)
        mode_33_factors = 1.12 * asymmetry * np.sin(inclinations) * draw_phasors(rng, count)
        waveforms = sample_waveforms(
            self._waveforms,
            self.xp.asarray(binaries.indices),
            self.to_device(binaries.total_masses),
            self.to_device(merger_times),
            seconds,
            self.to_device(mode_33_factors * self._recipe.has_octupole),
        )
        spectra = get_fft_module(waveforms).fft(waveforms, norm="ortho")
        spectra = spectra[:, : seconds * HIGH_FREQUENCY_CUTOFF]
        spectra = spectra * self.to_device(draw_phasors(rng, count))[:, None]
        if len(indices := np.flatnonzero(rng.random(count) < self._recipe.precessing_share)):
            ratios, (spin1, spin2) = binaries.mass_ratios, binaries.spins.T
            aligned_spins = (spin1 + ratios**2 * spin2) / (1 + ratios) ** 2
            in_plane_spins = rng.uniform(0, 0.95, count) * np.sqrt(1 - spin1**2) / (1 + ratios) ** 2
            angles = inclinations, *rng.uniform(0, 2 * np.pi, (2, count))
            columns = [binaries.total_masses, ratios, aligned_spins, in_plane_spins, *angles]
            parameters = self.to_device(np.array(columns)[:, indices, None])
            factors = precession.compute_precession_factors(self.xp, seconds, *parameters)
            rows = self.xp.asarray(indices)
            if self._recipe.has_ringdown_shift:
                shifts = precession.compute_ringdown_shifts(ratios, aligned_spins, in_plane_spins)
                shifts = self.to_device(rng.normal(shifts, _RINGDOWN_SCATTER)[indices, None])
                delays = self.compute_delay_factors(merger_times[indices], seconds)
                centered = spectra[rows] * delays.conj()
                shifted = precession.shift_ringdown(centered, seconds, parameters[0], shifts)
                spectra[rows] = shifted * delays
            spectra[rows] *= factors
        return spectra

    def compute_delay_factors(self, delays: np.ndarray, seconds: int) -> Array:
        """Return factors (..., bins) that delay spectra of length `seconds` by `delays` (...)."""
        frequencies = self.xp.arange(seconds * HIGH_FREQUENCY_CUTOFF, dtype=np.float32) / seconds
        angles = self.to_device(-2 * np.pi * delays)[..., None] * frequencies
        return precession.compute_phasors(angles)

    def draw_glitches(
        self, rng: np.random.Generator, responses: Array, times: np.ndarray, snrs: np.ndarray
    ) -> Array:
        """Return glitch spectra (n, bins) with `times` (n,), `snrs` (n,) and `responses`' phase."""
        xp, seconds = self.xp, responses.shape[1] // HIGH_FREQUENCY_CUTOFF
        shapes = self._glitches[xp.asarray(rng.integers(len(self._glitches), size=len(times)))]
        padded = xp.pad(shapes, ((0, 0), (0, seconds * SAMPLE_RATE - shapes.shape[1])))
        spectra = compute_band_spectrum(padded)
        spectra *= self.compute_delay_factors(times - shapes.shape[1] / (2 * SAMPLE_RATE), seconds)
        spectra *= responses / (xp.abs(responses) + 1e-20)
        spectra *= self.to_device(compute_passband(np.arange(responses.shape[1]) / seconds))
        return normalize(spectra)[0] * self.to_device(snrs * draw_phasors(rng, len(times)))[:, None]


def decimate_responses(responses: Array, seconds: int) -> Array:
    """Return `responses` (..., bins) on the frequency grid of a segment of `seconds`."""
    return responses[..., :: HETERODYNE_DURATION // seconds]


def to_time_domain(spectra: Array) -> Array:
    """Return the series (..., samples) of `spectra` (..., bins): invert `compute_band_spectrum`."""
    length = spectra.shape[-1] * SAMPLE_RATE // HIGH_FREQUENCY_CUTOFF
    return get_fft_module(spectra).irfft(spectra, length, norm="ortho") * 0.5**0.5
