"""The estimator: an external-attention transformer on heterodyned strain."""

from typing import Self

import torch
from torch import Tensor, nn

from chirpwatch.models.features.heterodyne import CHANNEL_COUNT, CONTEXT_SIZE, PHASE_BIN_COUNT
from chirpwatch.models.networks.layers import (
    ExternalAttention,
    Residual,
    build_convolution,
    build_feed_forward,
)
from chirpwatch.models.posterior import BASE_LAYOUT, FULL_LAYOUT

_WIDTH, _HEAD_COUNT, _MEMORY_SIZE, _CONTEXT_WIDTH, _HEAD_WIDTH = 160, 8, 32, 64, 384
_TOKEN_COUNT = PHASE_BIN_COUNT // 24
_COMPONENT_COUNT, _DEGREES_OF_FREEDOM = 3, 15


class _Modulation(nn.Module):
    """Feature-wise linear modulation by the context (Perez et al., arXiv:1709.07871)."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.linear = nn.Linear(_CONTEXT_WIDTH, 2 * channels)
        nn.init.zeros_(self.linear.weight)

    def forward(self, series: Tensor, context: Tensor) -> Tensor:
        """Scale and shift `series` (n, channels, length) by `context` (n, _CONTEXT_WIDTH)."""
        scale, shift = self.linear(context)[..., None].chunk(2, dim=1)
        return series * (1 + scale) + shift


class _DownsamplingStage(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, stride: int) -> None:
        super().__init__()
        self.shrink = nn.Conv1d(in_channels, out_channels, 2 * stride, stride, stride // 2)
        self.modulate = _Modulation(out_channels)
        convolution = build_convolution(out_channels, out_channels, 3)
        self.refine = Residual(convolution, nn.Conv1d(out_channels, out_channels, 3, 1, 1))

    def forward(self, series: Tensor, context: Tensor) -> Tensor:
        """Map `series` (n, in_channels, length) to (n, out_channels, length / stride)."""
        return self.refine(self.modulate(self.shrink(series), context))


class _EanetBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.modulate = _Modulation(_WIDTH)
        # An overtone adds up coherently along the inspiral; attention alone ignores token order.
        self.mix = Residual(nn.Linear(_TOKEN_COUNT, _TOKEN_COUNT))
        attention = ExternalAttention(_WIDTH, _HEAD_COUNT, _WIDTH // _HEAD_COUNT, _MEMORY_SIZE)
        self.attention = Residual(nn.LayerNorm(_WIDTH), attention)
        self.feed_forward = Residual(nn.LayerNorm(_WIDTH), build_feed_forward(_WIDTH, 2 * _WIDTH))

    def forward(self, series: Tensor, context: Tensor) -> Tensor:
        """Map `series` (n, _WIDTH, _TOKEN_COUNT) to the same shape."""
        tokens = self.mix(self.modulate(series, context)).transpose(1, 2)
        return self.feed_forward(self.attention(tokens)).transpose(1, 2)


def _build_head(output_count: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(80 * _TOKEN_COUNT // 4 + _CONTEXT_WIDTH, _HEAD_WIDTH),
        Residual(nn.LayerNorm(_HEAD_WIDTH), build_feed_forward(_HEAD_WIDTH, _HEAD_WIDTH // 2)),
        nn.ReLU(),
        nn.Linear(_HEAD_WIDTH, output_count),
    )


def _compute_mixture_logits(parameters: Tensor, bin_count: int) -> Tensor:
    """Return the logits (n, bin_count) of a mixture of Student's t distributions from -1 to 1.

    `parameters` is (n, 3 * _COMPONENT_COUNT). A few parameters take far fewer examples to learn
    than a logit for each bin.
    """
    log_weights, means, log_widths = parameters.float()[..., None].chunk(3, dim=1)
    centers = (2 * torch.arange(bin_count, device=parameters.device) + 1) / bin_count - 1
    widths = 1 / bin_count + torch.exp(log_widths - 1)
    squares = ((centers - means) / widths) ** 2 / _DEGREES_OF_FREEDOM
    log_densities = -(_DEGREES_OF_FREEDOM + 1) / 2 * torch.log1p(squares) - widths.log()
    return torch.logsumexp(log_weights + log_densities, dim=1)


class Eanet(nn.Module):
    """Maps a `HeterodynedStrain` to the logits that `Posterior.from_logits` reads.

    They have FULL_LAYOUT if `has_full_prior`, and otherwise BASE_LAYOUT.
    """

    def __init__(self, has_full_prior: bool = False) -> None:
        super().__init__()
        self.embed = nn.Sequential(
            nn.Linear(CONTEXT_SIZE, 128), nn.ReLU(), nn.Linear(128, _CONTEXT_WIDTH), nn.ReLU()
        )
        stages = (CHANNEL_COUNT, 80, 6), (80, 112, 2), (112, _WIDTH, 2)
        self.stem = nn.ModuleList(_DownsamplingStage(*stage) for stage in stages)
        self.positions = nn.Parameter(0.1 * torch.randn(_WIDTH, _TOKEN_COUNT))
        self.blocks = nn.ModuleList([_EanetBlock(), _EanetBlock(), _EanetBlock()])
        self.convolutions = nn.Sequential(
            build_convolution(_WIDTH, 128, 4, 2), build_convolution(128, 80, 4, 2), nn.Flatten()
        )
        self.layout = FULL_LAYOUT if has_full_prior else BASE_LAYOUT
        self.head = _build_head(self.layout.noise_column + 1)
        self.mixture_head = _build_head(6 * _COMPONENT_COUNT) if has_full_prior else None

    def half(self) -> Self:
        """Convert all but the mixture head, whose narrow components amplify rounding errors."""
        super().half()
        if self.mixture_head is not None:
            self.mixture_head.float()
        return self

    @torch.no_grad()
    def load_base_network(self, base: "Eanet") -> None:
        """Initialize a network of FULL_LAYOUT from `base`, which has BASE_LAYOUT."""
        state, old_state = self.state_dict(), base.state_dict()
        # The last two of its eccentricity bins are beyond the prior that `base` was trained on.
        old_stop, stop = (
            layout.columns["eccentricity"].stop for layout in (base.layout, self.layout)
        )
        rows = [min(row, old_stop - 4) for row in range(stop)]
        rows += range(old_stop, base.layout.noise_column + 1)
        for name, values in old_state.items():
            if name.startswith("head.3."):
                state[name].copy_(values[rows])
                continue
            state[name].copy_(values)
            if name.startswith("head."):
                state[f"mixture_{name}"].copy_(values)
        state["mixture_head.3.weight"].zero_()
        biases = state["mixture_head.3.bias"].zero_().view(2, 3, _COMPONENT_COUNT)
        # The means start as wide as the priors of mass ratio and effective spin.
        biases[:, 1] = torch.tensor([[0.75], [0.1]]) * torch.linspace(-1, 1, _COMPONENT_COUNT)

    def forward(self, series: Tensor, context: Tensor) -> Tensor:
        """Return logits (n, layout.logit_count).

        `series` is (n, CHANNEL_COUNT, PHASE_BIN_COUNT) and `context` is (n, CONTEXT_SIZE).
        """
        context = self.embed(context)
        for stage in self.stem:
            series = stage(series, context)
        series = series + self.positions.to(series.dtype)
        for block in self.blocks:
            series = block(series, context)
        features = torch.cat([self.convolutions(series), context], dim=1)
        logits = self.head(features).float()
        if self.mixture_head is None:
            return logits
        bin_counts = (len(self.layout.edges[name]) - 1 for name in ("mass_ratio", "chi_eff"))
        parameters = self.mixture_head(features.float()).chunk(2, dim=1)
        return torch.cat([logits, *map(_compute_mixture_logits, parameters, bin_counts)], dim=1)
