"""One step of the optimizer. On a single GPU it is replayed as a CUDA graph.

The networks are so small that launching their kernels one by one takes longer than running them.
"""

from typing import Any

import torch
from torch import nn

from chirpwatch.training.optimization.distributed import ProcessGroup
from chirpwatch.training.optimization.soap import Soap
from chirpwatch.training.tasks.base import Task, Tensors

_STEPS_BEFORE_CAPTURE = 3


class TrainStep:
    """Optimizes `network`. The scalar `total_loss` accumulates the losses on the device."""

    def __init__(self, network: nn.Module, task: Task, process_group: ProcessGroup) -> None:
        device = task.workspace.device
        matrices = [tensor for tensor in network.parameters() if tensor.ndim > 1]
        vectors = [tensor for tensor in network.parameters() if tensor.ndim == 1]
        groups: list[dict[str, Any]] = [
            {"params": matrices},
            {"params": vectors, "weight_decay": 0.0},
        ]
        uses_soap = task.recipe.optimizer == "soap"
        self._uses_cuda_graph = device == "cuda" and process_group.size == 1 and not uses_soap
        self.optimizer = (
            Soap(network.parameters())
            if uses_soap
            else torch.optim.AdamW(
                groups,
                betas=(0.9, 0.999) if task.recipe.is_fixed else (0.9, 0.98),
                weight_decay=task.recipe.weight_decay,
                fused=True,
                capturable=self._uses_cuda_graph,
            )
        )
        self.total_loss = torch.zeros((), device=device)
        self._learning_rate = torch.zeros((), device=device)
        self._network, self._task = process_group.wrap_network(network), task
        self._step_count, self._inputs = 0, Tensors()
        self._graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, batch: Tensors, learning_rate: float) -> None:
        """Update the weights once. Every `batch` must have the same shapes."""
        self._learning_rate.fill_(learning_rate)
        for group in self.optimizer.param_groups:
            group["lr"] = self._learning_rate if self._uses_cuda_graph else learning_rate
        self._step_count += 1
        if not self._uses_cuda_graph:
            self._run_step(batch)
        elif self._step_count <= _STEPS_BEFORE_CAPTURE:
            self._warm_up(batch)
        else:
            self._replay(batch)

    def _run_step(self, batch: Tensors) -> None:
        self.optimizer.zero_grad()
        loss = torch.stack(list(self._task.run_network(self._network, batch).values())).sum()
        loss.backward()
        # The papers, which use fixed training sets, do not clip gradients.
        if not self._task.recipe.is_fixed:
            nn.utils.clip_grad_norm_(self._network.parameters(), 1.0)
        self.optimizer.step()
        self.total_loss += loss.detach()

    def _warm_up(self, batch: Tensors) -> None:
        """Run a step on a side stream, as CUDA graph capture requires beforehand."""
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            self._run_step(batch)
        torch.cuda.synchronize()

    def _replay(self, batch: Tensors) -> None:
        if self._graph is None:
            self._inputs = {name: values.clone() for name, values in batch.items()}
            self._graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self._graph):
                self._run_step(self._inputs)
        for name, values in batch.items():
            self._inputs[name].copy_(values)
        self._graph.replay()
