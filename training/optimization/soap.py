"""SOAP: Adam in the eigenbasis of Shampoo's preconditioner (Vyas et al., arXiv:2409.11321).

A step costs more than Adam's and gains more from each example, which suits a CPU's small budget.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

_MOMENTUM_DECAY, _VARIANCE_DECAY, _EPSILON = 0.9, 0.99, 1e-8
_STEPS_PER_BASIS = 20
_MIN_SCALE = 0.1


def _update_bases(state: dict[str, Any], gradient: Tensor) -> None:
    """Accumulate the covariances of the rows and of the columns, and track their eigenvectors."""
    for axis, (side, matrix) in enumerate({"left": gradient, "right": gradient.T}.items()):
        if side not in state:
            state[f"{side}_covariance"] = covariance = matrix @ matrix.T
            state[side] = torch.linalg.eigh(covariance.double())[1].flip(1).float()
            continue
        covariance = state[f"{side}_covariance"].addmm_(matrix, matrix.T, beta=_VARIANCE_DECAY)
        if state["count"] % _STEPS_PER_BASIS == 0:
            # One power iteration. The variances follow their eigenvectors through the sort.
            product = covariance @ state[side]
            order = (state[side] * product).sum(dim=0).argsort(descending=True)
            state[side] = torch.linalg.qr(product[:, order])[0]
            state["variance"] = state["variance"].index_select(axis, order)


class Soap(torch.optim.Optimizer):
    """Treats each of `parameters` as a matrix, with a row for each output. Vectors get Adam.

    The learning rate is relative to each parameter's RMS, or to _MIN_SCALE if that is larger.
    """

    def __init__(self, parameters: Iterable[Tensor], learning_rate: float = 1e-3) -> None:
        super().__init__(parameters, {"lr": learning_rate})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        """Update the parameters from their gradients. The first call only sets the bases."""
        for group in self.param_groups:
            for parameter in group["params"]:
                state, gradient = self.state[parameter], parameter.grad.reshape(len(parameter), -1)
                if state:
                    direction = self._compute_direction(state, gradient)
                    scale = max(float(parameter.square().mean().sqrt()), _MIN_SCALE)
                    parameter.sub_(direction.view_as(parameter), alpha=scale * group["lr"])
                else:
                    state.update(count=0, momentum=0 * gradient, variance=0 * gradient)
                if parameter.ndim > 1:
                    _update_bases(state, gradient)

    @staticmethod
    def _compute_direction(state: dict[str, Any], gradient: Tensor) -> Tensor:
        state["count"] += 1
        momentum = state["momentum"].lerp_(gradient, 1 - _MOMENTUM_DECAY)
        if is_matrix := "left" in state:
            gradient, momentum = (
                state["left"].T @ part @ state["right"] for part in (gradient, momentum)
            )
        variance = state["variance"].lerp_(gradient**2, 1 - _VARIANCE_DECAY)
        deviation = (variance / (1 - _VARIANCE_DECAY ** state["count"])).sqrt() + _EPSILON
        direction = momentum / deviation / (1 - _MOMENTUM_DECAY ** state["count"])
        return state["left"] @ direction @ state["right"].T if is_matrix else direction
