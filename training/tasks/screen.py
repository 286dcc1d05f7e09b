"""The screen's task: classify whether a merger lies in the searched part of a window."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np
from torch import Tensor, nn
from torch.nn import functional

from chirpwatch.kernels.backend import Array
from chirpwatch.kernels.constants import SAMPLE_RATE
from chirpwatch.kernels.matched_filter import normalize
from chirpwatch.stream.core.geometry import CLUSTER_DELAY_SECONDS, MAX_MERGER_AGE_SECONDS
from chirpwatch.training.data.distributions import draw_log_uniform, draw_mixture
from chirpwatch.training.data.nonstationary_noise import generate_nonstationary_noise
from chirpwatch.training.data.sample_generator import (
    Binaries,
    SampleGenerator,
    decimate_responses,
    to_time_domain,
)
from chirpwatch.training.tasks.base import Arrays, Task, Tensors, to_tensors

_SEGMENT_SECONDS = 4
_PADDING_SECONDS = 1.25
_GLITCH_FRACTION = 0.08
_PREMERGER_FRACTION = 0.02
_SCORE_LOSS_WEIGHT = 0.02


def _to_unpadded_series(spectra: Array) -> Array:
    return to_time_domain(spectra)[:, : -int(_PADDING_SECONDS * SAMPLE_RATE)]


def draw_whitened_signals(
    generator: SampleGenerator,
    rng: np.random.Generator,
    binaries: Binaries,
    responses: Array,
    ages: np.ndarray,
    snrs: np.ndarray,
    seconds: int = _SEGMENT_SECONDS,
) -> Array:
    """Return whitened signals (n, samples) that merge `ages` (n,) seconds before their end.

    `snrs` (n,) are the optimal SNRs over all `seconds`. `responses` is (n, bins).
    """
    signals = generator.draw_signals(rng, binaries, seconds - _PADDING_SECONDS - ages, seconds)
    unit_signals = normalize(signals * decimate_responses(responses, seconds))[0]
    return _to_unpadded_series(unit_signals * generator.to_device(snrs)[:, None])


def draw_glitch_windows(
    generator: SampleGenerator, rng: np.random.Generator, responses: Array, snrs: np.ndarray
) -> Array:
    """Return windows (n, SAMPLE_RATE) with one glitch each, at `snrs` (n,)."""
    times = _SEGMENT_SECONDS - _PADDING_SECONDS - rng.uniform(0, 1.1, len(snrs))
    responses = decimate_responses(responses, _SEGMENT_SECONDS)
    glitches = generator.draw_glitches(rng, responses, times, snrs)
    return _to_unpadded_series(glitches)[:, -SAMPLE_RATE:]


class ScreenTask(Task):
    """Binary classification of one-second windows."""

    def draw_batch(self, rng: np.random.Generator, size: int) -> Arrays:
        """Return the inputs and the labels (size,), of which the first half are 1."""
        labels = self.generator.to_device(np.arange(size) < size // 2)
        inputs = self.recipe.config.compute_screen_inputs(self.draw_windows(rng, size))
        return inputs | {"labels": labels}

    def compute_losses(self, output: Tensor, batch: Tensors) -> dict[str, Tensor]:
        """Return the cross-entropy of the log odds `output` (n,)."""
        return {"merger": functional.binary_cross_entropy_with_logits(output, batch["labels"])}

    def draw_windows(self, rng: np.random.Generator, size: int) -> Array:
        """Return windows (size, SAMPLE_RATE), the first half with mergers. Some have glitches."""
        generator, signal_count = self.generator, size // 2
        premerger_count = int(_PREMERGER_FRACTION * size)
        glitch_count = max(int(_GLITCH_FRACTION * size), 1)
        windows, responses = generator.draw_noise(rng, size, 1, self.recipe.real_noise_share)
        snrs = draw_mixture(
            rng,
            (0.75, rng.uniform(5.5, 10, signal_count)),
            (0.19, draw_log_uniform(rng, 10, 40, signal_count)),
            (0.06, draw_log_uniform(rng, 40, 1000, signal_count)),
        )
        min_age, max_age = CLUSTER_DELAY_SECONDS - 0.04, MAX_MERGER_AGE_SECONDS + 0.02
        ages = rng.uniform(min_age, max_age, signal_count)
        # A loud merger is also positive earlier in the window, as in the EDAT paper.
        is_early = (snrs > 8) & (rng.random(signal_count) < 0.15)
        ages = np.where(is_early, rng.uniform(MAX_MERGER_AGE_SECONDS, 0.83, signal_count), ages)
        # A loud inspiral must not pass before its merger, or it would trigger the wrong template.
        snrs = np.append(snrs, draw_log_uniform(rng, 25, 1000, premerger_count))
        ages = np.append(ages, rng.uniform(-1, -0.05, premerger_count))
        binaries = generator.draw_binaries(rng, len(snrs), self.recipe.shares)
        rows = slice(len(snrs))
        signals = draw_whitened_signals(generator, rng, binaries, responses[rows], ages, snrs)
        windows[rows] += signals[:, -SAMPLE_RATE:]
        signal_rows = slice(signal_count - 1 - glitch_count // 5, signal_count)
        for rows, max_snr in ((signal_rows, 30), (slice(size - glitch_count, size), 1000)):
            snrs = 5 + draw_log_uniform(rng, 1, max_snr, rows.stop - rows.start)
            windows[rows] += draw_glitch_windows(generator, rng, responses[rows], snrs)
        return windows


class NonstationaryScreenTask(ScreenTask):
    """Distillation: the target is the score of the recipe's `start` without non-stationary noise.

    Its probability has the label's mean and far less variance, so few epochs suffice (Hinton et
    al., arXiv:1503.02531).
    """

    @cached_property
    def _teacher(self) -> nn.Module:
        return self.load_initial_network().requires_grad_(False)

    def draw_batch(self, rng: np.random.Generator, size: int) -> Arrays:
        """Return the inputs, the teacher's scores (size,) and the mask of unchanged windows."""
        windows, config, xp = self.draw_windows(rng, size), self.recipe.config, self.generator.xp
        scores = xp.from_dlpack(self._teacher(**to_tensors(config.compute_screen_inputs(windows))))
        is_nonstationary = rng.random(size) < self.recipe.restless_share
        extra_noise = generate_nonstationary_noise(rng, int(is_nonstationary.sum()))
        windows[xp.asarray(is_nonstationary)] += self.generator.to_device(extra_noise)
        targets = {"scores": scores, "is_stationary": self.generator.to_device(~is_nonstationary)}
        return config.compute_screen_inputs(windows) | targets

    def compute_losses(self, output: Tensor, batch: Tensors) -> dict[str, Tensor]:
        """Return the losses of the log odds `output` (n,) against the teacher's scores."""
        # The ranking uses large scores, where the cross-entropy saturates and has no gradient.
        errors = functional.huber_loss(output, batch["scores"], reduction="none")
        losses = super().compute_losses(output, {"labels": batch["scores"].sigmoid()})
        return losses | {"drift": _SCORE_LOSS_WEIGHT * (errors * batch["is_stationary"]).mean()}


class PaperScreenTask(ScreenTask):
    """The EDAT paper's task, which has no glitches."""

    snr_range: tuple[float, float] = 8, 30

    @cached_property
    def _real_seconds(self) -> Iterator[int]:
        return self.generator.iterate_real_seconds(self.workspace.make_rng(f"{self.split} seconds"))

    def draw_windows(self, rng: np.random.Generator, size: int) -> Array:
        """Return windows (size, SAMPLE_RATE), the first half with mergers as in the EDAT paper."""
        generator, count = self.generator, size // 2
        real_share = self.recipe.real_noise_share
        # The iterator has state, which a resumed run recreates only for a fixed set.
        if real_share == 1 and self.recipe.is_fixed and generator.real_noise_seconds:
            starts = np.fromiter(self._real_seconds, int, size)
            windows, responses = generator.gather_noise(rng, starts, 1)
        else:
            windows, responses = generator.draw_noise(rng, size, 1, real_share)
        binaries = generator.draw_binaries(rng, count, self.recipe.shares)
        ages, snrs = rng.uniform(0.2, 0.8, count), rng.uniform(*self.snr_range, count)
        signals = draw_whitened_signals(generator, rng, binaries, responses[:count], ages, snrs)
        windows[:count] += signals[:, -SAMPLE_RATE:]
        return windows
