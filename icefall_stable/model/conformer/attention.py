"""Self-attention with relative positions, as in Transformer-XL."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from icefall_stable.model.encoder import relative_shift
from icefall_stable.model.scaled import ScaledLinear


def relative_positions(num_frames: int, dim: int, device: torch.device) -> Tensor:
    """(2T - 1, D): interleaved sines and cosines of the offsets T - 1, ..., -(T - 1)."""
    offsets = (num_frames - 1 - torch.arange(2 * num_frames - 1, device=device)).float()
    rates = torch.exp(torch.arange(0, dim, 2, device=device).float() * (-math.log(10000.0) / dim))
    angles = offsets.unsqueeze(1) * rates
    return torch.stack([angles.sin(), angles.cos()], dim=2).flatten(1)


class RelPositionMultiheadAttention(nn.Module):
    """score(i, j) = (q_i / √d + u) · k_j + (q_i / √d + v) · R(i - j), in each head of width d."""

    def __init__(self, dim: int, num_heads: int) -> None:
        super().__init__()
        self.num_heads = num_heads
        self.head_dim = dim // num_heads
        self.pos_bias_u = nn.Parameter(torch.randn(num_heads, self.head_dim) * 0.01)
        self.pos_bias_v = nn.Parameter(torch.randn(num_heads, self.head_dim) * 0.01)
        self.pos_bias_u_scale = nn.Parameter(torch.zeros(()))
        self.pos_bias_v_scale = nn.Parameter(torch.zeros(()))
        self.in_proj = ScaledLinear(dim, 3 * dim)
        self.out_proj = ScaledLinear(dim, dim, initial_scale=0.25)
        self.linear_pos = ScaledLinear(dim, dim, bias=False)

    def position_biases(self) -> tuple[Tensor, Tensor]:
        """u and v, each (H, d)."""
        return self.pos_bias_u * self.pos_bias_u_scale.exp(), self.pos_bias_v * self.pos_bias_v_scale.exp()

    def forward(self, x: Tensor, positions: Tensor, padding: Tensor) -> Tensor:
        """x is (N, T, D), positions (2T - 1, D), and padding (N, T, 1) is true on the keys to ignore."""
        q, k, v = (self._split_heads(part) for part in self.in_proj(x).chunk(3, dim=2))
        r = self._split_heads(F.pad(self.linear_pos(positions), (0, 0, 0, 1)).unsqueeze(0))
        q = q * self.head_dim**-0.5
        content_query, position_query = (q + bias.unsqueeze(1).to(q.dtype) for bias in self.position_biases())
        scores = content_query @ k.transpose(2, 3) + relative_shift(position_query @ r.transpose(2, 3))
        # Not minus infinity, which would give NaN for an utterance with no frames.
        weights = scores.masked_fill(padding.transpose(1, 2).unsqueeze(1), torch.finfo(scores.dtype).min).softmax(dim=3)
        return self.out_proj((weights @ v).transpose(1, 2).flatten(2))

    def _split_heads(self, x: Tensor) -> Tensor:
        """(N, T, D) to (N, H, T, d)."""
        return x.reshape(x.size(0), x.size(1), self.num_heads, self.head_dim).transpose(1, 2)
