"""The encoder's front end: three convolutions that cut the frame rate by 4, or by 2."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from icefall_stable.features.frames import MIN_FEATURE_FRAMES, encoder_frames
from icefall_stable.model.conformer.config import ConformerSettings
from icefall_stable.model.conformer.layers import ActivationBalancer, BasicNorm, DoubleSwish
from icefall_stable.model.encoder import padding_mask
from icefall_stable.model.scaled import ScaledConv2d, ScaledLinear

_FEATURE_MEAN, _FEATURE_STD = -9.0, 3.0  # roughly, for speech in [-1, 1]
_GENTLE_SPEED = 0.15


class Conv2dSubsampling(nn.Module):
    def __init__(self, config: ConformerSettings) -> None:
        super().__init__()
        self.factor = config.subsampling_factor
        self.conv = nn.ModuleList()
        for conv in (
            ScaledConv2d(1, 8, stride=(1, 1), padding=1),
            ScaledConv2d(8, 32, stride=(2, 2)),
            ScaledConv2d(32, 128, stride=(config.subsampling_factor // 2, 2)),
        ):
            self.conv.extend([conv, ActivationBalancer(channel_dim=1), DoubleSwish()])
        self.out = ScaledLinear(128 * ((config.feature_dim - 3) // 4), config.encoder_dim)
        self.out_norm = BasicNorm(learn_eps=False)
        self.out_balancer = ActivationBalancer(min_positive=0.45, max_positive=0.55)

    def stages(self) -> list[tuple[Any, ...]]:
        """Each convolution with its balancer and activation."""
        modules = list(self.conv)
        return [tuple(modules[index : index + 3]) for index in range(0, len(modules), 3)]

    @torch.no_grad()
    def start_gently(self) -> None:
        """Change a fresh front end's initial values so that the first steps do not drown the speech.

        Log-mel features lie far from zero, so a step that moves all of a kernel's weights one way shifts its output by
        about as much as the speech does. The first bias cancels that mean. Larger weights under smaller scales compute
        the same and move relatively less, until Eve's decay has brought them back, some 2,000 steps later.
        """
        convolutions = [conv for conv, *_ in self.stages()]
        first = convolutions[0]
        first.weight_scale -= math.log(_FEATURE_STD)
        first.bias_scale += 2.0
        first.bias.copy_(-_FEATURE_MEAN * first.get_weight().sum(dim=(1, 2, 3)) / first.bias_scale.exp())
        for layer in (*convolutions, self.out):
            layer.weight /= _GENTLE_SPEED
            layer.weight_scale += math.log(_GENTLE_SPEED)

    def needed_frames(self, frames: Tensor) -> list[Tensor]:
        """How many of each convolution's frames lead to an utterance's `frames` real outputs."""
        counts = [frames]
        for conv, *_ in reversed(self.stages()[1:]):
            counts.insert(0, ((counts[0] - 1) * conv.stride[0] + 3) * (frames > 0))
        return counts

    def forward(self, features: Tensor, lengths: Tensor) -> Tensor:
        """(N, T0, feature_dim) to (N, T, D)."""
        # The last output frame can see one frame past the end. Zero is what it sees there without a batch.
        x = features.masked_fill(padding_mask(lengths, features.size(1)).unsqueeze(2), 0.0)
        if x.size(1) < MIN_FEATURE_FRAMES:
            x = F.pad(x, (0, 0, 0, MIN_FEATURE_FRAMES - x.size(1)))
        x, frames = x.unsqueeze(1), encoder_frames(lengths, self.factor)
        for (conv, balancer, activation), counts in zip(self.stages(), self.needed_frames(frames), strict=True):
            x = conv(x)
            x = activation(balancer(x, padding_mask(counts, x.size(2))[:, None, :, None]))
        x = self.out_norm(self.out(x.transpose(1, 2).flatten(2)))
        return self.out_balancer(x, padding_mask(frames, x.size(1)).unsqueeze(2))
