"""A training run's directory: the prepared arrays in three splits, and the trained models.

No waveform, second of strain or real glitch of the test split is in the other splits. A prepared
file's name has a hash of the recipe keys that determine it, so a changed recipe cannot load a stale
file.
"""

import json
import os
import zlib
from functools import cached_property, partial
from multiprocessing import get_context
from pathlib import Path
from types import ModuleType
from typing import Literal

import numpy as np

from chirpwatch.kernels.backend import get_device_module
from chirpwatch.kernels.storage import load_npz, open_atomic
from chirpwatch.models.features.heterodyne import Heterodyner
from chirpwatch.stream.core.errors import InputError
from chirpwatch.training.data.glitches import generate_glitches
from chirpwatch.training.data.noise import NoiseSegments, simulate_noise
from chirpwatch.training.data.sample_generator import PreparedData, SampleGenerator
from chirpwatch.training.data.waveforms import Waveforms
from chirpwatch.training.recipe import Recipe

Split = Literal["training", "validation", "test"]

_SPLIT_PERIOD = 16
_SPLIT_EDGES, _RETEST_SPLIT_EDGES = (1, 2), (4, _SPLIT_PERIOD)
"""The waveform indices, modulo _SPLIT_PERIOD, at which the test and the training split start."""

_TRAINING_PSDS_PER_HELD_OUT_PSD = 8
_MIN_PSDS_PER_PROCESS = 16
_GLITCHES_PER_PSD = 4


def _compute_digest(*values: object) -> str:
    return f"{zlib.crc32(json.dumps(values).encode()):08x}"


class Workspace:
    """The files of `recipe` in `directory`. `device` is "cpu" or "cuda"."""

    def __init__(self, directory: Path, recipe: Recipe, device: str = "cpu") -> None:
        self.directory, self.recipe, self.device = directory, recipe, device
        self.populations = recipe.populations | recipe.injections
        self._generators: dict[Split, SampleGenerator] = {}

    @property
    def xp(self) -> ModuleType:
        """The device's array module."""
        return get_device_module(self.device)

    @cached_property
    def heterodyner(self) -> Heterodyner:
        """The heterodyner on the device."""
        return Heterodyner(self.xp)

    def make_seed(self, name: str, *indices: int) -> list[int]:
        """Return the seed of the random stream `name`. A different `name` changes the results."""
        return [self.recipe.seed, zlib.crc32(name.encode()), *indices]

    def make_rng(self, name: str, *indices: int) -> np.random.Generator:
        """Return a new generator, seeded by `make_seed`."""
        return np.random.default_rng(self.make_seed(name, *indices))

    def list_shards(self, name: str) -> dict[Path, int]:
        """Return each waveform file of the population `name`, with its number of draws."""
        population, shards = self.populations[name], {}
        parameters = population.model_dump(exclude={"count"})
        for start, count in population.shards.items():
            digest = _compute_digest(self.recipe.seed, count, parameters)
            shards[self.directory / "waveforms" / f"{name}-{start:06d}-{digest}.npz"] = count
        return shards

    def get_noise_path(self, kind: Split | Literal["spectra", "glitches"]) -> Path:
        """Return the file of the PSDs, of the real glitches, or of a split's real noise."""
        sources = self.recipe.noise.model_dump(mode="json", exclude={"simulated_spectra"})
        return self.directory / "noise" / f"{kind}-{_compute_digest(sources)}.npz"

    def get_weights_path(self, name: str, repeat: int = 0) -> Path:
        """Return the weight file of one `repeat` of the model `name`."""
        stem = f"{name}.{repeat}" if repeat else name
        return self.directory / f"{stem}.safetensors"

    def get_metrics_path(self, name: str) -> Path:
        """Return the file that `evaluate` writes for the model `name`."""
        return self.directory / f"{name}.metrics.json"

    def get_generator(self, split: Split) -> SampleGenerator:
        """Return the sample generator of `split`. The first call loads its data."""
        if split not in self._generators:
            data, signals = self.load_split(split), self.recipe.signals
            self._generators[split] = SampleGenerator(data, signals, split == "training", self.xp)
        return self._generators[split]

    def load_split(self, split: Split) -> PreparedData:
        """Return the waveforms, noise and glitches of `split`."""
        names = self.populations if split == "test" else self.recipe.populations
        waveforms = {name: self._load_waveforms(name, split) for name in names}
        psd_count = self.recipe.noise.simulated_spectra
        if split != "training":
            psd_count = -(-psd_count // _TRAINING_PSDS_PER_HELD_OUT_PSD)
        real_glitches = load_npz(require_file(self.get_noise_path("glitches")))["whitened"]
        # There are too few real glitches for three splits.
        real_glitches = real_glitches[int(split == "test") :: 2]
        rng = self.make_rng(f"{split} glitches")
        glitches = generate_glitches(real_glitches, _GLITCHES_PER_PSD * psd_count, rng)
        real_noise = NoiseSegments.load(require_file(self.get_noise_path(split)))
        return PreparedData(waveforms, self._simulate_noise(split, psd_count), real_noise, glitches)

    def _simulate_noise(self, split: Split, psd_count: int) -> NoiseSegments:
        """Return the simulated noise, which is too large to store, from its PSDs and seeds."""
        psd_groups = list(load_npz(require_file(self.get_noise_path("spectra"))).values())
        simulate = partial(simulate_noise, psd_groups, self.recipe.noise.is_varied)
        seeds = [self.make_seed(split, index) for index in range(psd_count)]
        process_count = min(os.cpu_count() or 1, psd_count // _MIN_PSDS_PER_PROCESS)
        if process_count < 2:
            return NoiseSegments.concatenate(map(simulate, seeds))
        with get_context("spawn").Pool(process_count) as pool:
            return NoiseSegments.concatenate(pool.map(simulate, seeds))

    def _load_waveforms(self, name: str, split: Split) -> Waveforms:
        shards = [Waveforms.load(require_file(path)) for path in self.list_shards(name)]
        waveforms = Waveforms.concatenate(shards)
        if name not in self.recipe.populations:
            return waveforms
        # Injections that replace a population are never trained on.
        edges = _RETEST_SPLIT_EDGES if name in self.recipe.injections else _SPLIT_EDGES
        split_indices = np.digitize(np.arange(len(waveforms.binaries)) % _SPLIT_PERIOD, edges)
        indices = np.flatnonzero(split_indices == ("validation", "test", "training").index(split))
        if not len(indices):
            raise InputError(f"populations.{name} has too few waveforms for a {split} split")
        return waveforms.take(indices)


def require_file(path: Path, command: str = "simulate") -> Path:
    """Return `path`. If it is missing, raise an InputError naming the `command` that writes it."""
    if not path.exists():
        raise InputError(f"{path} is missing: run `chirpwatch-train {command}` with this recipe")
    return path


def write_json(path: Path, values: object) -> None:
    """Write `values` to `path` atomically, as indented JSON."""
    with open_atomic(path) as file:
        file.write(json.dumps(values, indent=1).encode() + b"\n")
