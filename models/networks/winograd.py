"""The screen's convolutions by Winograd's minimal filtering (Lavin and Gray, arXiv:1509.09308).

The outputs are the same to 1e-4, for a third of the multiplications. That pays on a CPU, whose
time goes into arithmetic, and not in half precision, where the transforms lose too many digits.
"""

from copy import deepcopy
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import fuse_conv_bn_eval

from chirpwatch.kernels.constants import SAMPLE_RATE
from chirpwatch.models.networks.edat import Edat
from chirpwatch.models.networks.layers import MaskedAttention, Residual

_TILE_LENGTH = 8
_POINTS = 0, 1, -1, 2, -2, 1 / 2, -1 / 2, 4 / 3, -3 / 4, 3 / 4, -4 / 3
"""Where the polynomials are evaluated, with infinity. Points near 1 keep the rounding small."""


def _build_vandermonde(point_count: int, term_count: int) -> np.ndarray:
    """The matrix (point_count, term_count) from a polynomial's coefficients to its values."""
    finite = np.vander(_POINTS[: point_count - 1], term_count, increasing=True)
    return np.vstack([finite, np.eye(term_count)[-1]])


class _WinogradStage(nn.Module):
    """A stage of `build_convolution`, on series (time, n * channels).

    `times` gives the time of each input row, and the attribute that of each output row.
    """

    def __init__(self, stage: Any, times: np.ndarray) -> None:
        super().__init__()
        self._is_residual = isinstance(stage, Residual)
        convolution, norm, _ = stage[0] if self._is_residual else stage
        (stride,), (padding,) = convolution.stride, convolution.padding
        # A strided convolution is a sum over the input's phases, each with a part of the taps.
        taps = convolution.weight.detach().unflatten(2, (-1, stride)).permute(2, 3, 1, 0)
        self.taps, self.width = taps.contiguous(), taps.shape[3]
        point_count = _TILE_LENGTH + len(taps) - 1
        starts = np.arange(0, len(times) // stride, _TILE_LENGTH)
        self.times = (np.arange(_TILE_LENGTH)[:, None] + starts).ravel()
        # A time outside the series reads the row of zeros that `forward` appends.
        rows = np.pad(np.argsort(times), padding, constant_values=len(times))
        self.rows = torch.tensor(rows[np.arange(point_count * stride)[:, None] + stride * starts])
        self.input_transform, self.tap_transform, self.output_transform = (
            torch.tensor(matrix, dtype=torch.float32)
            for matrix in (
                np.linalg.inv(_build_vandermonde(point_count, point_count)).T,
                _build_vandermonde(point_count, len(taps)),
                _build_vandermonde(point_count, _TILE_LENGTH).T.repeat(stride, axis=1),
            )
        )
        self.gains = norm.weight.detach() / (norm.running_var + norm.eps).sqrt()
        # ONNX Runtime adds one long row faster than many short ones.
        self.biases = (norm.bias.detach() - self.gains * norm.running_mean).repeat(len(starts))

    def forward(self, series: Tensor) -> Tensor:
        """Return the output (time / stride, n * channels)."""
        # The file keeps the taps in half precision, and ONNX Runtime folds these constants.
        weights = self.tap_transform @ self.taps.flatten(1)
        weights = weights.reshape(-1, *self.taps.shape[2:]) * self.gains
        tiles = functional.pad(series, (0, 0, 0, 1)).index_select(0, self.rows.ravel())
        values = self.input_transform @ tiles.reshape(len(self.input_transform), -1)
        products = values.reshape(len(weights), -1, weights.shape[1]) @ weights
        sums = self.output_transform @ products.reshape(len(weights), -1)
        output = (sums.reshape(-1, len(self.biases)) + self.biases).relu()
        output = output.reshape(len(self.times), -1)
        return series + output if self._is_residual else output


class _WinogradStem(nn.Module):
    """`Edat.stem`. Its first stage has one input channel, and gains nothing."""

    def __init__(self, stem: Any) -> None:
        super().__init__()
        self.first, self.stages = fuse_conv_bn_eval(*stem[0][:2]), nn.Sequential()
        times = np.arange(SAMPLE_RATE // self.first.stride[0])
        for stage in stem[1:]:
            self.stages.append(winograd_stage := _WinogradStage(stage, times))
            times = winograd_stage.times
        self.rows, self._width = torch.tensor(np.argsort(times)), winograd_stage.width

    def forward(self, rows: Tensor) -> Tensor:
        """Map `rows` (n, 1, 1, SAMPLE_RATE) to (n, channels, time)."""
        first, columns = self.first, rows.flatten(1).T.reshape(1, 1, SAMPLE_RATE, -1)
        geometry = (*first.stride, 1), (*first.padding, 0)
        series = functional.conv2d(columns, first.weight[..., None], first.bias, *geometry).relu()
        series = self.stages(series.permute(0, 2, 3, 1).reshape(series.shape[2], -1))
        series = series.index_select(0, self.rows)
        return series.reshape(len(self.rows), -1, self._width).permute(1, 2, 0)


class _FusedAttention(nn.Module):
    """`MaskedAttention` in the few operators that ONNX Runtime has fused kernels for."""

    def __init__(self, attention: MaskedAttention) -> None:
        super().__init__()
        self.attention = attention

    def forward(self, tokens: Tensor, energies: Tensor) -> Tensor:
        """Map `tokens` (n, length, width), masked by `energies` (n, length), to the same shape."""
        attention, shape = self.attention, (-1, *tokens.shape[1:])
        rows, scales = tokens.reshape(-1, shape[2]), energies.reshape(-1, 1).expand(-1, shape[2])
        key, value = attention.keys_and_values(rows).chunk(2, dim=1)
        query, key, value = attention.queries(rows) * scales, key * scales, value
        attended, *_ = torch.onnx.ops.attention(
            *(matrix.reshape(shape) for matrix in (query, key, value)),
            q_num_heads=attention.heads,
            kv_num_heads=attention.heads,
        )
        return attention.merge(attended.reshape(-1, shape[2])).reshape(shape)


class _RowWise(nn.Sequential):
    """Layers on all tokens as one matrix: only then does ONNX Runtime fuse their biases."""

    def forward(self, tokens: Tensor) -> Tensor:
        """Map `tokens` (n, length, width) to (n, length, output width)."""
        rows = super().forward(tokens.reshape(-1, tokens.shape[2]))
        return rows.reshape(-1, tokens.shape[1], rows.shape[1])


def convert_to_winograd(network: Edat) -> Edat:
    """Return a copy of `network`, in evaluation mode, that ONNX Runtime runs faster on a CPU."""
    converted: Any = deepcopy(network)
    converted.stem = _WinogradStem(converted.stem)
    for block in converted.blocks:
        block.attention = _FusedAttention(block.attention)
        block.feed_forward = _RowWise(block.feed_forward)
    return converted.eval()
