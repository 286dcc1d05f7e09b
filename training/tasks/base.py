"""The interface between a model and the training loop: its batches and its losses."""

from abc import ABC, abstractmethod

import numpy as np
import torch
from torch import Tensor, nn

from chirpwatch.kernels.backend import Array
from chirpwatch.models.inference.model import get_model_path
from chirpwatch.models.networks.registry import TrainedModel
from chirpwatch.stream.core.errors import InputError
from chirpwatch.training.recipe import FitRecipe
from chirpwatch.training.workspace import Split, Workspace

Arrays = dict[str, Array]
Tensors = dict[str, Tensor]


class Task(ABC):
    """The training problem of the model `recipe`, on one `split` of the data."""

    def __init__(self, workspace: Workspace, recipe: FitRecipe, split: Split) -> None:
        self.workspace, self.recipe, self.split = workspace, recipe, split
        self.generator = workspace.get_generator(split)

    @abstractmethod
    def draw_batch(self, rng: np.random.Generator, size: int) -> Arrays:
        """Return the network's inputs and the targets by name, each (size, ...)."""

    @abstractmethod
    def compute_losses(self, output: Tensor, batch: Tensors) -> Tensors:
        """Return scalar losses for `output` (n, ...). Their names are stored in the weight file."""

    def load_initial_network(self) -> nn.Module:
        """Return the recipe's `start` in evaluation mode, which freezes its batch statistics."""
        path = get_model_path(str(self.recipe.start)).with_suffix(".safetensors")
        if not path.is_file():
            raise InputError(f"start: {self.recipe.start} is neither a shipped nor a trained model")
        return self.convert_initial_model(TrainedModel.load(path, self.workspace.device))

    def convert_initial_model(self, model: TrainedModel) -> nn.Module:
        """Return the network of `model`, which must have the recipe's architecture."""
        if model.config != self.recipe.config:
            raise InputError(
                f"start: {self.recipe.start} has {model.config}, expected {self.recipe.config}"
            )
        return model.network

    def initialize_network(self, network: nn.Module) -> None:  # noqa: B027
        """Set the buffers of a new `network` that are computed from the data."""

    def run_network(self, network: nn.Module, batch: Tensors) -> Tensors:
        """Return the scalar losses of `network` on `batch`, in mixed precision on a GPU."""
        inputs = [batch[name].float() for name in self.recipe.config.input_shapes]
        with torch.autocast("cuda", torch.bfloat16, inputs[0].is_cuda, cache_enabled=False):
            output = network(*inputs)
        return self.compute_losses(output, batch)


def to_tensors(batch: Arrays) -> Tensors:
    """Return tensors that share memory with the NumPy or CuPy arrays of `batch`."""
    return {name: torch.from_dlpack(array) for name, array in batch.items()}
