"""The estimator's task: the marginal posterior of each parameter under the recipe's prior.

Cross-entropy against the true bin, on draws from the prior, is minimized by the true posterior.
"""

import numpy as np
from torch import Tensor, nn
from torch.nn import functional

from chirpwatch.kernels.backend import Array
from chirpwatch.kernels.constants import SAMPLE_RATE
from chirpwatch.kernels.matched_filter import compute_band_spectrum, normalize
from chirpwatch.models.features.heterodyne import (
    HETERODYNE_DURATION,
    MERGER_TIME,
    HeterodynedStrain,
)
from chirpwatch.models.networks.eanet import Eanet
from chirpwatch.models.networks.registry import TrainedModel
from chirpwatch.models.posterior import FULL_LAYOUT, get_layout
from chirpwatch.models.prior import MASS_RATIO_RANGE
from chirpwatch.training.data.distributions import draw_log_uniform, draw_mixture
from chirpwatch.training.data.sample_generator import Binaries, SampleGenerator, to_time_domain
from chirpwatch.training.tasks.base import Arrays, Task, Tensors

_SINGLE_DETECTOR_FRACTION = 0.2
_NEARBY_GLITCH_FRACTION, _GLITCH_ONLY_FRACTION, _GAP_FRACTION = 0.06, 0.04, 0.06
_NO_TARGET = -100
"""The default `ignore_index` of `cross_entropy`."""


def draw_signal_spectra(
    generator: SampleGenerator, rng: np.random.Generator, binaries: Binaries
) -> Array:
    """Return spectra (n, bins) that merge at MERGER_TIME, with a trigger's timing error."""
    merger_times = MERGER_TIME + rng.normal(0, 0.008, len(binaries.indices)).clip(-0.025, 0.025)
    return generator.draw_signals(rng, binaries, merger_times, HETERODYNE_DURATION)


def project_to_detectors(
    generator: SampleGenerator,
    rng: np.random.Generator,
    signals: Array,
    responses: Array,
    snrs: np.ndarray,
) -> Array:
    """Return `signals` (n, bins) times `responses` (n, 2, bins), at network `snrs` (n,)."""
    count = len(snrs)
    # The heterodyner fits the second detector's delay and factor, so only their range matters.
    factors = np.exp(rng.normal(0, 0.35, (count, 2)) + 2j * np.pi * rng.random((count, 2)))
    signals = signals[:, None] * responses * generator.to_device(factors)[..., None]
    delays = rng.uniform(-0.005, 0.005, (count, 1)) * [1, -1]
    signals *= generator.compute_delay_factors(delays, HETERODYNE_DURATION)
    signals = normalize(signals.reshape(count, -1))[0] * generator.to_device(snrs)[:, None]
    return signals.reshape(count, 2, -1)


def inject_into_noise(
    generator: SampleGenerator,
    rng: np.random.Generator,
    signals: Array,
    snrs: np.ndarray,
    real_fraction: float,
) -> tuple[Array, Array]:
    """Return spectra and responses (n, 2, bins) of `signals` (n, bins) in noise, at `snrs` (n,).

    Some rows lack the second detector.
    """
    count = len(snrs)
    noise, responses = generator.draw_noise(rng, 2 * count, HETERODYNE_DURATION, real_fraction)
    is_present = np.c_[np.ones(count), rng.random(count) >= _SINGLE_DETECTOR_FRACTION]
    responses = responses.reshape(count, 2, -1) * generator.to_device(is_present)[..., None]
    spectra = compute_band_spectrum(noise).reshape(count, 2, -1)
    return spectra + project_to_detectors(generator, rng, signals, responses, snrs), responses


def draw_nearby_glitches(
    generator: SampleGenerator, rng: np.random.Generator, responses: Array
) -> Array:
    """Return spectra (n, bins) of glitches from 2.5 s before the merger to 0.3 s after it."""
    count = len(responses)
    times, snrs = MERGER_TIME + rng.uniform(-2.5, 0.3, count), draw_log_uniform(rng, 5, 50, count)
    return generator.draw_glitches(rng, responses, times, snrs)


class EstimatorTask(Task):
    """Classification into the bins of `Posterior`, with a separate noise class."""

    def convert_initial_model(self, model: TrainedModel) -> nn.Module:
        """Return the network of `model`, with the outputs of `has_full_prior` if it lacks them."""
        if not (isinstance(model.network, Eanet) and self.recipe.options.get("has_full_prior")):
            return super().convert_initial_model(model)
        if model.network.layout is FULL_LAYOUT:
            return model.network
        network = Eanet(has_full_prior=True).to(self.workspace.device).eval()
        network.load_base_network(model.network)
        return network

    def draw_batch(self, rng: np.random.Generator, size: int) -> Arrays:
        """Return a batch. Its first rows have only a glitch, and the next a glitch and a signal."""
        generator, real_fraction = self.generator, self.recipe.real_noise_share
        glitch_only_count = max(int(_GLITCH_ONLY_FRACTION * size), 1)
        nearby_count = max(int(_NEARBY_GLITCH_FRACTION * size), 1)
        binaries = generator.draw_binaries(rng, size, self.recipe.shares)
        typical, loud = draw_log_uniform(rng, 6.5, 35, size), draw_log_uniform(rng, 20, 130, size)
        snrs = draw_mixture(rng, (0.8, typical), (0.2, loud))
        snrs[:glitch_only_count] = 0
        signals = draw_signal_spectra(generator, rng, binaries)
        spectra, responses = inject_into_noise(generator, rng, signals, snrs, real_fraction)
        rows = slice(glitch_only_count)
        times = MERGER_TIME + rng.normal(0, 0.01, glitch_only_count)
        glitch_snrs = draw_log_uniform(rng, 4, 130, glitch_only_count)
        spectra[rows, 0] += generator.draw_glitches(rng, responses[rows, 0], times, glitch_snrs)
        nearby = slice(glitch_only_count, glitch_only_count + nearby_count)
        spectra[nearby, 0] += draw_nearby_glitches(generator, rng, responses[nearby, 0])
        self._add_gaps(rng, spectra)
        heterodyned = self.workspace.heterodyner(spectra, responses)
        return self._add_targets(heterodyned, binaries, snrs == 0)

    def _add_gaps(self, rng: np.random.Generator, spectra: Array) -> None:
        """Zero the start of some segments in place, as after a data gap."""
        generator, count = self.generator, max(int(_GAP_FRACTION * len(spectra)), 1)
        starts = rng.uniform(0, (MERGER_TIME - 0.3) * SAMPLE_RATE, (count, 1, 1))
        sample_indices = generator.xp.arange(HETERODYNE_DURATION * SAMPLE_RATE)
        keep_mask = sample_indices > generator.to_device(starts)
        keep_mask = keep_mask | generator.xp.asarray(rng.random((count, 2, 1)) < 0.3)
        spectra[-count:] = compute_band_spectrum(to_time_domain(spectra[-count:]) * keep_mask)

    def _add_targets(
        self, heterodyned: HeterodynedStrain, binaries: Binaries, is_noise: np.ndarray
    ) -> Arrays:
        xp, to_device = self.generator.xp, self.generator.to_device
        values = {name: to_device(column) for name, column in binaries.parameters.items()}
        values["chirp_mass"] = xp.log(values["chirp_mass"] / heterodyned.chirp_masses)
        targets = {
            name: xp.searchsorted(to_device(FULL_LAYOUT.edges[name][1:-1]), values[name])
            for name in values
        }
        # A circular orbit has a logit of its own, before the first bin's.
        targets["eccentricity"] += xp.asarray(binaries.eccentricities > 0)
        # Binaries beyond the prior's mass ratios would pile up in the first bin.
        targets["mass_ratio"][values["mass_ratio"] < MASS_RATIO_RANGE[0]] = _NO_TARGET
        for bins in targets.values():
            bins[xp.asarray(is_noise)] = _NO_TARGET
        return heterodyned.inputs | targets | {"is_noise": to_device(is_noise)}

    def compute_losses(self, output: Tensor, batch: Tensors) -> dict[str, Tensor]:
        """Return the cross-entropies of the logits `output` (n, logit_count)."""
        layout, losses = get_layout(output.shape[1]), {}
        for name, columns in layout.columns.items():
            logits = output[:, 0 if name == "eccentricity" else columns.start : columns.stop]
            bins = batch[name].clamp(max=logits.shape[1] - 1)
            losses[name] = functional.cross_entropy(logits, bins, reduction="none").mean()
        noise_logits = output[:, layout.noise_column]
        noise_loss = functional.binary_cross_entropy_with_logits(noise_logits, batch["is_noise"])
        return losses | {"misfit": noise_loss}
