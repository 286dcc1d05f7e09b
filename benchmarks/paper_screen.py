"""Measure what limits `edat-paper`'s accuracy on its paper's task.

DIRECTORY is that of `chirpwatch-train simulate --recipe edat-paper-pool`.
"""

from pathlib import Path

import numpy as np
import torch
import typer
from timing import print_table
from torch import nn
from torch.nn import functional

from chirpwatch.kernels.energy_mask import MASK_LENGTH
from chirpwatch.models.inference.model import get_model_path
from chirpwatch.models.networks.registry import TrainedModel
from chirpwatch.training.evaluation.paper_screen import find_most_accurate_threshold
from chirpwatch.training.optimization.data_loaders import FixedDataLoader
from chirpwatch.training.optimization.distributed import ProcessGroup
from chirpwatch.training.recipe import Recipe
from chirpwatch.training.tasks.screen import PaperScreenTask
from chirpwatch.training.workspace import Workspace

SNR_FACTORS = 1, 1.1, 1.2, 1.4
PATCH_STRIDE, PROBE_WIDTH, PROBE_EPOCHS = 9, 32, 6


class PatchProbe(nn.Module):
    """A perceptron on each patch, pooled over the patches. Like EDAT, it ignores their order."""

    def __init__(self, patch_size, uses_energies):
        super().__init__()
        self.patch_size, self.energy_scale, width = patch_size, 10 * uses_energies, PROBE_WIDTH
        self.encoder = nn.Sequential(
            nn.Linear(patch_size + 1, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()
        )
        self.head = nn.Sequential(
            nn.Linear(2 * width, 2 * width), nn.ReLU(), nn.Linear(2 * width, 1)
        )

    def forward(self, windows, energies):
        padded = functional.pad(windows, [(self.patch_size - PATCH_STRIDE) // 2] * 2)
        patches = padded.unfold(1, self.patch_size, PATCH_STRIDE)[:, :MASK_LENGTH]
        features = self.encoder(torch.cat([patches, self.energy_scale * energies[..., None]], 2))
        return self.head(torch.cat([4 * features.mean(dim=1), features.amax(dim=1)], 1))[:, 0]


def load_splits(workspace, splits, snr_factor=1):
    """Return a loader of the paper's windows for each of `splits`, with scaled SNRs."""
    recipe, loaders = workspace.recipe.models["edat-paper"], []
    counts = {"training": recipe.examples, "validation": recipe.validation_examples}
    for split in splits:
        task = PaperScreenTask(workspace, recipe, split)
        task.snr_range = np.multiply(task.snr_range, snr_factor)
        count = counts.get(split, workspace.recipe.test_examples)
        loaders.append(FixedDataLoader(task, ProcessGroup(), count))
    return loaders


@torch.no_grad()
def score_windows(network, loader):
    """Return the labels and the scores (2, n) of all windows of `loader`."""
    batches = loader.iterate_in_order()
    return np.hstack([[row["labels"], network(row["windows"], row["energies"])] for row in batches])


def measure_accuracy(network, validation, test):
    """Return the percentage of `test` that is right at the best threshold for `validation`."""
    threshold = find_most_accurate_threshold(*score_windows(network, validation))
    labels, scores = score_windows(network, test)
    return f"{np.mean((scores > threshold) == labels):.2%}"


def train_probe(probe, loader, step_count):
    """Fit `probe` for PROBE_EPOCHS of `step_count` batches, and return it."""
    optimizer = torch.optim.AdamW(probe.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, PROBE_EPOCHS * step_count)
    for epoch in range(PROBE_EPOCHS):
        for batch in loader.iterate_epoch(epoch, 0):
            optimizer.zero_grad()
            scores = probe(batch["windows"], batch["energies"])
            functional.binary_cross_entropy_with_logits(scores, batch["labels"]).backward()
            optimizer.step()
            schedule.step()
    return probe


def main(directory: Path, model: str = "edat-paper") -> None:
    torch.manual_seed(0)
    workspace = Workspace(directory, Recipe.load("edat-paper-pool"))
    recipe, rows = workspace.recipe.models["edat-paper"], []
    network = TrainedModel.load(get_model_path(model).with_suffix(".safetensors"), "cpu").network
    for factor in SNR_FACTORS:
        loaders = load_splits(workspace, ("validation", "test"), factor)
        rows.append({"factor": factor, "accuracy": measure_accuracy(network, *loaders)})
    print_table(f"{model} with scaled SNRs", rows)

    (training, *loaders), rows = load_splits(workspace, ("training", "validation", "test")), []
    for patch_size, uses_energies in ((9, False), (9, True), (45, False)):
        probe = PatchProbe(patch_size, uses_energies)
        train_probe(probe, training, recipe.examples // recipe.batch)
        accuracy = measure_accuracy(probe, *loaders)
        rows.append({"patch size": patch_size, "energies": uses_energies, "accuracy": accuracy})
    print_table("Probes", rows)


if __name__ == "__main__":
    typer.run(main)
