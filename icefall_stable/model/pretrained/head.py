"""The small network that is trained on top of a pretrained encoder."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from icefall_stable.features.frames import Frames
from icefall_stable.model.encoder import padding_mask
from icefall_stable.model.pretrained.backbones import divide_up
from icefall_stable.model.scaled import ScaledDepthwiseConv, ScaledLinear

FRAMES_PER_SECOND = 25  # as in icefall, which is what `prepare` checks a vocabulary against

_KERNEL = 7
_HIDDEN_FRAME_SHARE = 0.08


class Head(nn.Module):
    """Mixes some layers' outputs, brings them to about 25 frames a second, and applies convolutional blocks."""

    def __init__(
        self, inputs: int, input_dim: int, input_rate: float, width: int, num_blocks: int, dropout: float
    ) -> None:
        super().__init__()
        self.width, self.dropout = width, dropout
        self.joined = max(1, round(input_rate / FRAMES_PER_SECOND))
        self.split = max(1, round(FRAMES_PER_SECOND / input_rate))
        self.mix = nn.Parameter(torch.zeros(inputs)) if inputs > 1 else None
        self.input = ScaledLinear(input_dim * self.joined, width * self.split)
        self.blocks = nn.ModuleList(_Block(width, dropout) for _ in range(num_blocks))

    def frames(self, input_frames: Frames) -> Frames:
        return divide_up(input_frames, self.joined) * self.split

    def forward(self, inputs: list[Tensor], lengths: Tensor) -> Tensor:
        """Tensors (N, T1, input_dim) with `lengths` (N,), to (N, T, width)."""
        x, *others = map(_normalised, inputs)
        if self.mix is not None:
            shares = self.mix.softmax(dim=0)
            x = x * shares[0]
            for index, other in enumerate(others, start=1):
                x = torch.addcmul(x, other, shares[index])
        kept = ~padding_mask(lengths, x.size(1))[..., None]
        if self.training and self.dropout:
            # Cached outputs cannot be augmented as audio is, so whole frames and channels are hidden instead.
            kept = kept & (torch.rand(kept.shape, device=x.device) >= _HIDDEN_FRAME_SHARE)
            x = x * F.dropout(torch.ones_like(x[:, :1]), self.dropout)
        x = F.pad(x * kept, (0, 0, 0, self.joined - 1))
        x = x[:, : x.size(1) // self.joined * self.joined].reshape(x.size(0), -1, self.input.weight.size(1))
        x = self.input(x).reshape(x.size(0), -1, self.width)
        padding = padding_mask(self.frames(lengths), x.size(1))[..., None]
        for block in self.blocks:
            x = block(x, padding)
        return _normalised(x)


class _Block(nn.Module):
    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.conv = ScaledDepthwiseConv(width, _KERNEL, padding=_KERNEL // 2)
        self.expand, self.reduce = ScaledLinear(width, 3 * width), ScaledLinear(3 * width, width, initial_scale=0.5)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor, padding: Tensor) -> Tensor:
        y = self.conv(_normalised(x).masked_fill(padding, 0.0))
        return x + self.dropout(self.reduce(F.silu(self.expand(y))))


def _normalised(x: Tensor) -> Tensor:
    return F.layer_norm(x, [int(x.size(-1))])
