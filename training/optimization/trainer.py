"""The training loop. An interrupted run resumes from the checkpoint of its last epoch."""

import copy
import math
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from chirpwatch.kernels.storage import open_atomic
from chirpwatch.models.networks.registry import TrainedModel, build_network
from chirpwatch.stream.core.errors import InputError
from chirpwatch.training.optimization.data_loaders import FixedDataLoader, generate_epoch
from chirpwatch.training.optimization.distributed import ProcessGroup
from chirpwatch.training.optimization.train_step import TrainStep
from chirpwatch.training.recipe import FitRecipe
from chirpwatch.training.tasks.base import Task
from chirpwatch.training.tasks.estimator import EstimatorTask
from chirpwatch.training.tasks.paper_estimator import PaperEstimatorTask
from chirpwatch.training.tasks.screen import NonstationaryScreenTask, PaperScreenTask, ScreenTask
from chirpwatch.training.workspace import Workspace

_WARM_UP_FRACTION = 0.02
_PLATEAU_EPOCHS = 10
_SINGLE_PROCESS = ProcessGroup()


def _get_task_class(recipe: FitRecipe) -> type[Task]:
    if recipe.config.role == "estimator":
        return PaperEstimatorTask if recipe.config.uses_spectrograms else EstimatorTask
    if recipe.restless_share:
        return NonstationaryScreenTask
    return ScreenTask if recipe.config.is_glitch_trained_screen else PaperScreenTask


def sum_validation_losses(history: list[dict[str, Any]]) -> list[float]:
    """Return the total validation loss of each epoch in `history`."""
    return [sum(row["validation"].values()) for row in history]


def _count_epochs_since_best(losses: list[float]) -> np.ndarray:
    """Return for each epoch the number of epochs since the lowest loss so far."""
    epochs = np.arange(len(losses))
    return epochs - np.maximum.accumulate(epochs * (losses == np.minimum.accumulate(losses)))


def compute_learning_rate(recipe: FitRecipe, progress: float, losses: list[float]) -> float:
    """Return the rate at `progress`, from 0 to 1, after epochs with these validation `losses`."""
    if recipe.schedule == "cosine":
        decay = (1 + math.cos(math.pi * progress)) / 2
        return recipe.learning_rate * min(progress / _WARM_UP_FRACTION, decay)
    if isinstance(recipe.schedule, list):
        knots = np.linspace(0, 1, len(recipe.schedule))
        return recipe.learning_rate * float(np.interp(progress, knots, recipe.schedule))
    if recipe.schedule == "plateau" and losses:
        counts = _count_epochs_since_best(losses)
        halving_count = int(np.sum((counts > 0) & (counts % _PLATEAU_EPOCHS == 0)))
        return recipe.learning_rate / 2**halving_count
    return recipe.learning_rate


class Trainer:
    """Trains one `repeat` of a model. `history` has a row for each finished epoch."""

    def __init__(
        self,
        workspace: Workspace,
        name: str,
        recipe: FitRecipe,
        repeat: int = 0,
        group: ProcessGroup = _SINGLE_PROCESS,
    ) -> None:
        if recipe.batch % group.size:
            raise InputError(
                f"{name}: batch {recipe.batch} is not divisible by {group.size} processes"
            )
        self._workspace, self._recipe, self._repeat = workspace, recipe, repeat
        self._group, self._weights_path = group, workspace.get_weights_path(name, repeat)
        self._checkpoint_path = self._weights_path.with_suffix(".checkpoint")
        # Checkpoints from before these keys existed must still match.
        unused_keys = set() if recipe.start else {"start", "restless_share"}
        fit_settings = recipe.model_dump(exclude={"repeats", "domain"} | unused_keys)
        self._recipe_settings = workspace.recipe.data_settings, fit_settings
        self.history: list[dict[str, Any]] = []
        self._best_weights: dict[str, Any] = {}

    @property
    def validation_losses(self) -> list[float]:
        """The total validation loss of each finished epoch."""
        return sum_validation_losses(self.history)

    def run(self) -> Iterator[float]:
        """Train and yield the progress, from 0 to 1, after each step. Then write the weights."""
        workspace, recipe = self._workspace, self._recipe
        state = self._load_checkpoint()
        self._seed_torch(0, rank=0)
        torch.backends.cudnn.benchmark = True
        task = _get_task_class(recipe)(workspace, recipe, "training")
        validation = _get_task_class(recipe)(workspace, recipe, "validation")
        network = task.load_initial_network() if recipe.start else self._build_network(task)
        train_step = TrainStep(network, task, self._group)
        if state:
            network.load_state_dict(state["network"])
            train_step.optimizer.load_state_dict(state["optimiser"])
            self.history, self._best_weights = state["history"], state["best"]
        if recipe.is_fixed:
            iterate_epoch = FixedDataLoader(task, self._group, recipe.examples).iterate_epoch
        else:
            iterate_epoch = partial(generate_epoch, task, self._group)
        validation_loader = FixedDataLoader(validation, self._group, recipe.validation_examples)
        step_count = recipe.examples // recipe.batch
        while not self._is_finished():
            epoch, start_time = len(self.history), time.monotonic()
            self._seed_torch(epoch + 1, self._group.rank)
            train_step.total_loss.zero_()
            losses = self.validation_losses
            for step, batch in enumerate(iterate_epoch(epoch, self._repeat)):
                progress = (epoch + (step + 0.5) / step_count) / recipe.epochs
                train_step(batch, compute_learning_rate(recipe, progress, losses))
                yield progress
            row = {
                "training": self._group.all_reduce_mean(train_step.total_loss / step_count).item(),
                "validation": self._validate(network, task, validation_loader),
                "seconds": round(time.monotonic() - start_time, 2),
            }
            self._end_epoch(row, network, train_step)
        network.load_state_dict(self._best_weights)
        hardware = torch.cuda.get_device_name() if workspace.device == "cuda" else "CPU"
        if self._group.rank == 0:
            training_log = {"hardware": hardware, "epochs": self.history}
            TrainedModel(recipe.config, network, training_log).save(self._weights_path)

    def _build_network(self, task: Task) -> nn.Module:
        try:
            network = build_network(self._recipe.config).to(self._workspace.device)
        except TypeError as error:
            raise InputError(f"{self._weights_path.stem}: invalid options: {error}") from error
        task.initialize_network(network)
        return network

    def _seed_torch(self, epoch: int, rank: int) -> None:
        rng = self._workspace.make_rng("torch", self._repeat, epoch, rank)
        torch.manual_seed(rng.integers(2**31))

    def _load_checkpoint(self) -> dict[str, Any] | None:
        if not self._checkpoint_path.exists():
            return None
        state = torch.load(self._checkpoint_path, self._workspace.device, weights_only=True)
        if state["recipe"] != self._recipe_settings:
            raise InputError(
                f"{self._checkpoint_path} is from another recipe: remove it to restart training"
            )
        return state

    def _is_finished(self) -> bool:
        patience, losses = self._recipe.patience, self.validation_losses
        has_stalled = patience and losses and _count_epochs_since_best(losses)[-1] >= patience
        return bool(has_stalled) or len(losses) == self._recipe.epochs

    @torch.no_grad()
    def _validate(
        self, network: nn.Module, task: Task, loader: FixedDataLoader
    ) -> dict[str, float]:
        was_training = network.training
        network.eval()
        total, count = torch.zeros(()), self._recipe.validation_examples
        for batch in loader.iterate_in_order():
            losses, size = task.run_network(network, batch), len(next(iter(batch.values())))
            total = total + torch.stack(list(losses.values())) * (size / count)
        network.train(was_training)
        return dict(zip(losses, self._group.all_reduce_mean(total).tolist(), strict=True))

    def _end_epoch(self, row: dict[str, Any], network: nn.Module, train_step: TrainStep) -> None:
        if not math.isfinite(row["training"]):
            raise InputError(f"{self._weights_path.stem} diverged: lower its learning_rate")
        self.history.append(row)
        if not self._recipe.patience or _count_epochs_since_best(self.validation_losses)[-1] == 0:
            self._best_weights = copy.deepcopy(network.state_dict())
        if self._group.rank == 0:
            state = {
                "recipe": self._recipe_settings,
                "network": network.state_dict(),
                "optimiser": train_step.optimizer.state_dict(),
                "history": self.history,
                "best": self._best_weights,
            }
            with open_atomic(self._checkpoint_path) as file:
                torch.save(state, file)
