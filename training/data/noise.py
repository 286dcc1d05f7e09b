"""Whitened training noise, simulated or real, conditioned by the same code as in a search."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from chirpwatch.kernels.constants import HIGH_FREQUENCY_CUTOFF, SAMPLE_RATE
from chirpwatch.kernels.storage import load_npz, open_atomic
from chirpwatch.models.features.heterodyne import HETERODYNE_DURATION
from chirpwatch.stream.conditioning.conditioner import BlockWhitener
from chirpwatch.stream.core.geometry import STEPS_PER_SECOND, TICKS_PER_STEP
from chirpwatch.stream.core.strain import Gap, StrainBlock
from chirpwatch.stream.core.tables import Table
from chirpwatch.stream.simulation.noise import generate_colored_noise
from chirpwatch.training.data.psds import FREQUENCIES, perturb_psd

NOISE_SEGMENT_SECONDS = 16
_SEGMENT_STEPS = NOISE_SEGMENT_SECONDS * STEPS_PER_SECOND

GpsInterval = tuple[float, float]
"""Start and end, in GPS seconds."""


@dataclass(frozen=True)
class NoiseSegments(Table):
    """n segments of whitened noise.

    samples: (n, NOISE_SEGMENT_SECONDS * SAMPLE_RATE).
    responses: (n, bins) of the whitening filters. A signal's spectrum times this is whitened.
    end_times: (n,) in GPS seconds.
    """

    samples: np.ndarray
    responses: np.ndarray
    end_times: np.ndarray

    @classmethod
    def concatenate(cls, parts: Iterable["NoiseSegments"]) -> "NoiseSegments":
        """Return the segments of all `parts`, of which there may be none."""
        empty = cls(
            np.empty((0, NOISE_SEGMENT_SECONDS * SAMPLE_RATE), np.float32),
            np.empty((0, HETERODYNE_DURATION * HIGH_FREQUENCY_CUTOFF), np.complex64),
            np.empty(0),
        )
        return super().concatenate([empty, *parts])

    def drop_overlapping(self, other: "NoiseSegments") -> "NoiseSegments":
        """Return the segments that overlap none of `other` in GPS time, in any detector."""
        separations = np.abs(self.end_times[:, None] - other.end_times)
        return self.select((separations >= NOISE_SEGMENT_SECONDS).all(axis=1))

    def split_randomly(
        self, shares: Sequence[float], rng: np.random.Generator
    ) -> list["NoiseSegments"]:
        """Return disjoint random subsets whose sizes have the ratios `shares`."""
        edges = np.cumsum(shares[:-1]) / sum(shares) * len(self)
        subsets = np.split(rng.permutation(len(self)), edges.round().astype(int))
        return [self.select(indices) for indices in subsets]

    def save(self, path: Path) -> None:
        """Write an npz file, with the samples in half precision."""
        samples = self.samples.clip(-6e4, 6e4).astype(np.float16)
        with open_atomic(path) as file:
            np.savez(file, pieces=samples, responses=self.responses, ends=self.end_times)

    @classmethod
    def load(cls, path: Path) -> "NoiseSegments":
        """Read a file that `save` wrote."""
        arrays = load_npz(path)
        return cls(arrays["pieces"].astype(np.float32), arrays["responses"], arrays["ends"])


def iterate_whitened_segments(
    detector: str, blocks: Iterable[StrainBlock | Gap], vetoes: Sequence[GpsInterval] = ()
) -> Iterator[NoiseSegments]:
    """Yield the whitened segments of `detector` that overlap none of `vetoes`, one at a time.

    Each of the `blocks` of raw strain may last at most 100 s.
    """
    whitener, step_count, previous_step = BlockWhitener([detector], logging.DEBUG), 0, None
    for block in blocks:
        for step in (step for windows in whitener.add(block) for step in windows.steps.tolist()):
            end_time = step / STEPS_PER_SECOND
            is_vetoed = any(start < end_time and end_time - 1 < end for start, end in vetoes)
            step_count = step_count + 1 if previous_step == step - 1 else 1
            previous_step = None if is_vetoed else step
            if step_count == _SEGMENT_STEPS and not is_vetoed:
                slots = whitener.buffer.get_slots(0, np.arange(step - _SEGMENT_STEPS, step) + 1)
                responses = whitener.buffer.get_responses(slots[-1:], HETERODYNE_DURATION)
                samples = whitener.buffer.gather_samples(slots[None])
                yield NoiseSegments(samples, responses, np.array([end_time]))
                step_count = 0


def simulate_noise(
    psd_groups: Sequence[np.ndarray], is_varied: bool, seed: Sequence[int]
) -> NoiseSegments:
    """Return four segments of one random PSD, whitened with PSD estimates of increasing length.

    All `psd_groups`, each (n, bins), are equally likely. If `is_varied`, the PSD is perturbed.
    """
    rng = np.random.default_rng(seed)
    psd = rng.choice(psd_groups[int(rng.integers(len(psd_groups)))])
    psd = perturb_psd(psd, rng) if is_varied else psd
    strain = generate_colored_noise(FREQUENCIES, psd, 75, SAMPLE_RATE, rng)
    block = StrainBlock("H1", -TICKS_PER_STEP, SAMPLE_RATE, strain)
    return NoiseSegments.concatenate(iterate_whitened_segments("H1", [block]))
