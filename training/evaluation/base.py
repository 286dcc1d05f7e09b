"""Functions that the evaluation protocols share."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure

from chirpwatch.kernels.backend import Array
from chirpwatch.models.networks.registry import TrainedModel
from chirpwatch.training.recipe import FitRecipe
from chirpwatch.training.tasks.base import Arrays, to_tensors
from chirpwatch.training.workspace import Workspace

_BATCH_SIZE = 100

Columns = dict[str, np.ndarray]


@dataclass
class EvaluationResult:
    """The keys of `metrics` are stored in model cards, and those of `figures` name the files."""

    metrics: dict[str, Any]
    figures: dict[str, Figure] = field(default_factory=dict)


def get_test_recipe(workspace: Workspace, model: TrainedModel) -> FitRecipe:
    """Return the recipe's first model with the role of `model`. Its data define the test."""
    role = model.config.role
    return next(recipe for recipe in workspace.recipe.models.values() if recipe.config.role == role)


@torch.no_grad()
def run_inference(function: Callable[..., torch.Tensor], inputs: Arrays) -> np.ndarray:
    """Return `function(**inputs)` on the host, computed without gradients."""
    return function(**to_tensors(inputs)).cpu().numpy()


def compute_screen_scores(model: TrainedModel, windows: Array) -> np.ndarray:
    """Return the scores (n,) of whitened `windows` (n, SAMPLE_RATE)."""
    return run_inference(model.network, model.config.compute_screen_inputs(windows))


def concatenate_columns(parts: list[Columns]) -> Columns:
    """Return the rows of all `parts`."""
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def collect_batches(draw: Callable[[int], Columns], count: int) -> Columns:
    """Return `count` rows, concatenated from calls of `draw(size)`."""
    batches = [draw(min(_BATCH_SIZE, count - start)) for start in range(0, count, _BATCH_SIZE)]
    return concatenate_columns(batches)


def compute_mean(values: np.ndarray) -> float | None:
    """Return the mean to four decimals, or None if `values` is empty."""
    return round(float(np.mean(values)), 4) if len(values) else None


def compute_rms(errors: np.ndarray) -> float | None:
    """Return the root mean square to four decimals, or None if `errors` is empty."""
    return round(float(np.sqrt(np.mean(errors**2))), 4) if len(errors) else None
