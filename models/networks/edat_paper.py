"""EDAT-BBH as published. The defaults are the paper's table 1, and give 216,321 parameters."""

from typing import cast

from torch import Tensor, nn

from chirpwatch.kernels.energy_mask import MASK_LENGTH
from chirpwatch.models.networks.layers import MaskedAttention, build_feed_forward

_PATCH_SIZE, _WIDTH = 9, 128


class _EdatPaperBlock(nn.Module):
    def __init__(self, heads: int, head_width: int, hidden: int, dropout: float) -> None:
        super().__init__()
        self.attention = MaskedAttention(_WIDTH, heads, head_width)
        self.feed_forward = build_feed_forward(_WIDTH, hidden)
        self.norms = nn.ModuleList([nn.LayerNorm(_WIDTH), nn.LayerNorm(_WIDTH)])
        self.dropout = nn.Dropout(dropout)

    def forward(self, tokens: Tensor, energies: Tensor, query_count: int | None) -> Tensor:
        """Map `tokens` (n, length, _WIDTH) to (n, query_count or length, _WIDTH)."""
        attended = self.attention(tokens, energies, query_count)
        tokens = self.norms[0](tokens[:, :query_count] + self.dropout(attended))
        return self.norms[1](tokens + self.dropout(self.feed_forward(tokens)))


class EdatPaper(nn.Module):
    """Takes band-passed `windows` (n, SAMPLE_RATE) and their `energies` (n, MASK_LENGTH).

    `input_scale` multiplies the windows. The paper does not state their normalization.
    """

    def __init__(
        self,
        heads: int = 4,
        head_width: int = 32,
        hidden: int = 128,
        blocks: int = 2,
        convolutions: int = 1,
        filters: int = 128,
        dropout: float = 0.2,
        input_scale: float = 1.0,
    ) -> None:
        super().__init__()
        self._input_scale = input_scale
        self.stem = nn.Sequential()
        # One row for each patch: a convolution along the rows treats the patches independently.
        for in_channels in [1, *[filters] * (convolutions - 1)]:
            self.stem.extend([nn.Conv2d(in_channels, filters, (1, 3), padding=(0, 1)), nn.ReLU()])
        self.embed = nn.Linear(filters, _WIDTH)
        self.blocks = nn.ModuleList(
            _EdatPaperBlock(heads, head_width, hidden, dropout) for _ in range(blocks)
        )
        self.head = nn.Linear(_WIDTH, 1)

    def forward(self, windows: Tensor, energies: Tensor) -> Tensor:
        """Return the log odds (n,) of a merger."""
        return self.head(self.compute_embedding(windows, energies))[:, 0].float()

    def compute_embedding(self, windows: Tensor, energies: Tensor) -> Tensor:
        """Return the first token (n, _WIDTH), for which the last block needs only one query."""
        tokens = self._tokenize(windows)
        for block in self.blocks:
            tokens = block(tokens, energies, 1 if block is self.blocks[-1] else None)
        return tokens[:, 0]

    def compute_attention_maps(self, windows: Tensor, energies: Tensor) -> Tensor:
        """Return the first block's attention weights (n, heads, MASK_LENGTH, MASK_LENGTH)."""
        attention = cast(_EdatPaperBlock, self.blocks[0]).attention
        return attention.compute_weights(self._tokenize(windows), energies)

    def _tokenize(self, windows: Tensor) -> Tensor:
        patches = windows[:, : MASK_LENGTH * _PATCH_SIZE].unflatten(1, (MASK_LENGTH, _PATCH_SIZE))
        features = self.stem(self._input_scale * patches[:, None])
        return self.embed(features.mean(dim=3).transpose(1, 2))
