"""A stack of layers, which runs at its own frame rate."""

import copy
import math
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from icefall_stable.model.zipformer.blocks import DROPOUT, Bypass, Downsample, keep_mask
from icefall_stable.model.zipformer.config import ZipformerSettings
from icefall_stable.model.zipformer.context import Context, Past
from icefall_stable.model.zipformer.gpu import cast_together
from icefall_stable.model.zipformer.layer import Masks, ZipformerLayer
from icefall_stable.model.zipformer.regularisers import Schedule

_SKIP_MIXING = Schedule((0, 0.2), (4000, 0.05), (16000, 0.0))  # attention and convolution
_SKIP_FEED_FORWARD = Schedule((0, 0.1), (4000, 0.01), (50000, 0.0))
_LAYER_WARMUP = 4000


class Stack(nn.Module):
    def __init__(self, config: ZipformerSettings, index: int) -> None:
        super().__init__()
        self.sizes = sizes = config.stacks[index]
        first = ZipformerLayer(sizes, config.pos_dim, config.causal)
        self.layers = nn.ModuleList(copy.deepcopy(first) for _ in range(sizes.layers))  # all start alike
        self._products = [module for module in self.modules() if isinstance(module, nn.Linear | nn.Conv1d)]
        # The layers stop being skipped half of the time one after the other, from the input upwards.
        span = _LAYER_WARMUP / (len(config.stacks) + 1)
        starts = [span * (index + 1 + layer / sizes.layers) for layer in range(sizes.layers)]
        lasting = min(0.5, 0.035 * math.sqrt(sizes.factor))
        self.skip_rates = [Schedule((start, 0.5), (start + span / sizes.layers, lasting)) for start in starts]

    def forward(
        self, x: Tensor, context: Context, channel_draws: Tensor | None, pasts: Iterator[Past] | None
    ) -> Tensor:
        """`channel_draws` (2, N, 1, 1) are zero for utterances that lose their upper channels, or the uppermost."""
        channels = self._channel_mask(channel_draws)
        x = x if channels is None else x * channels
        with cast_together(self._products, x):
            for layer, masks in zip(self.layers, self._draw_masks(x, context.count), strict=True):
                x = layer(x, context, masks, pasts and list(islice(pasts, 6)))
                x = x if channels is None else x * channels
        return x

    def _channel_mask(self, draws: Tensor | None) -> Tensor | None:
        kept, rest = self.sizes.unmasked_dim, self.sizes.dim - self.sizes.unmasked_dim
        if draws is None or rest == 0:
            return None
        parts = (torch.ones_like(draws[0]), kept), (draws[0], rest // 2), (draws[0] * draws[1], rest - rest // 2)
        return torch.cat([part.expand(-1, 1, width) for part, width in parts], dim=2)

    def _draw_masks(self, x: Tensor, count: float | None) -> list[Masks]:
        """For all layers at once, which takes fewer kernels."""
        layers, batch = self.sizes.layers, x.size(0)
        if count is None:
            return [Masks()] * layers

        def skips(schedule: Schedule, each: int) -> Sequence[Any]:
            rate = schedule.at(count)
            return keep_mask(x, (layers, each, batch, 1, 1), rate).unbind() if rate else [[None] * each] * layers

        widths = self.sizes.hidden_dims
        dropout = keep_mask(x, (layers, batch * sum(widths)), DROPOUT.at(count), rescale=True)
        return [
            Masks(
                [mask.view(batch, 1, -1) for mask in dropped.split([batch * width for width in widths])],
                mixing[0],
                mixing[1:],
                feed_forward,
                keep_mask(x, (batch, 1, 1), skip_rate.at(count)),
            )
            for dropped, mixing, feed_forward, skip_rate in zip(
                dropout, skips(_SKIP_MIXING, 3), skips(_SKIP_FEED_FORWARD, 2), self.skip_rates, strict=True
            )
        ]


class DownsampledStack(nn.Module):
    def __init__(self, config: ZipformerSettings, index: int) -> None:
        super().__init__()
        self.sizes = config.stacks[index]
        self.downsample = Downsample(self.sizes.factor)
        self.encoder = Stack(config, index)
        self.out_combiner = Bypass(self.sizes.dim)

    def forward(
        self, x: Tensor, context: Context, channel_draws: Tensor | None, pasts: Iterator[Past] | None
    ) -> Tensor:
        slow = self.encoder(self.downsample(x, context.lengths), context, channel_draws, pasts)
        repeated = slow.unsqueeze(2).expand(-1, -1, self.sizes.factor, -1).flatten(1, 2)
        return self.out_combiner(x, repeated[:, : x.size(1)], context.count)
