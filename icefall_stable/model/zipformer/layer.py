"""A Zipformer layer, and the stack that runs several at its own frame rate and draws their random masks."""

import copy
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from icefall_stable.model.depthwise import suits_depthwise_kernels
from icefall_stable.model.fast_paths import can_run_on_gpu
from icefall_stable.model.zipformer.attention import (
    GPU_POSITION_DIM,
    AttentionWeights,
    NonlinearAttention,
    PaddedHeads,
    SelfAttention,
)
from icefall_stable.model.zipformer.blocks import (
    DROPOUT,
    BiasNorm,
    Bypass,
    Context,
    Downsample,
    Linear,
    Past,
    add_branch,
    keep_mask,
    starting_at,
)
from icefall_stable.model.zipformer.config import StackSizes, ZipformerSettings
from icefall_stable.model.zipformer.convolution import Convolution
from icefall_stable.model.zipformer.pieces import with_compiled_pieces
from icefall_stable.model.zipformer.regularisers import Balancer, Schedule, Whiten, ramp
from icefall_stable.model.zipformer.swoosh import SWOOSH_L
from icefall_stable.model.zipformer.tape import Stream, Tape, parameters_of, run_recorded

BALANCE_HIDDEN = Balancer((0.3, 1.0), (0.75, 5.0))
_WHITEN_FEED_FORWARD = Whiten(ramp(7.5, 15.0))
_BALANCE_NONLINEAR = Balancer((0.3, 0.7), (ramp(0.004, 0.02, 4000), 100.0), probability=0.05)
_BALANCE_SECOND = Balancer((0.3, 0.7), (ramp(0.0, 0.1, 4000), 2.0), probability=0.05)
_BALANCE_THIRD = Balancer((0.3, 0.7), (ramp(0.0, 0.2, 4000), 4.0), probability=0.05)
_BALANCE_BEFORE_NORM = Balancer((0.45, 0.55), (0.2, 4.0))
_BALANCE_OUTPUT = Balancer((0.45, 0.55), (0.1, 4.0))
_WHITEN_OUTPUT = Whiten(ramp(4.0, 12.0))
_SKIP_MIXING = Schedule((0, 0.2), (4000, 0.05), (16000, 0.0))  # attention and convolution
_SKIP_FEED_FORWARD = Schedule((0, 0.1), (4000, 0.01), (50000, 0.0))
_LAYER_WARMUP = 4000


@dataclass(frozen=True)
class Masks:
    """The dropout masks are (N, 1, hidden). The others are (N, 1, 1), and zero for utterances that skip a part."""

    dropout: Sequence[Tensor | None] = (None, None, None)
    attention: Tensor | None = None
    convolution: Sequence[Tensor | None] = (None, None)
    feed_forward: Sequence[Tensor | None] = (None, None)
    layer: Tensor | None = None


class FeedForward(nn.Module):
    def __init__(self, dim: int, hidden_dim: int) -> None:
        super().__init__()
        self.in_proj = Linear(dim, hidden_dim)
        self.out_proj = starting_at(0.1, Linear(hidden_dim, dim))

    def forward(self, x: Tensor, count: float | None = None, dropout: Tensor | None = None) -> Tensor:
        hidden = BALANCE_HIDDEN(self.in_proj(x), count)
        output = SWOOSH_L.then_linear(hidden, self.out_proj.weight, self.out_proj.bias, dropout)
        return _WHITEN_FEED_FORWARD(output, count)

    def record(self, tape: Tape, x: Stream, dropout: Tensor | None) -> Tensor:
        hidden, bias = tape.branch_off(self.in_proj, x), self.in_proj.bias
        tape.balance(BALANCE_HIDDEN, hidden, bias)
        output = SWOOSH_L.record(tape, hidden, self.out_proj, dropout, bias)
        tape.whiten(_WHITEN_FEED_FORWARD, output)
        return output


class ZipformerLayer(nn.Module):
    """The modules are registered in icefall's order, by which its optimizer's state numbers the parameters."""

    def __init__(self, sizes: StackSizes, pos_dim: int, causal: bool) -> None:
        super().__init__()
        self.sizes = sizes
        # Nothing reads this, but icefall's code wants it in every checkpoint.
        self.bypass_scale = nn.Parameter(torch.full((sizes.dim,), 0.5), requires_grad=False)
        self.bypass, self.bypass_mid = Bypass(sizes.dim), Bypass(sizes.dim)
        self.self_attn_weights = AttentionWeights(sizes, pos_dim)
        self.self_attn1, self.self_attn2 = SelfAttention(sizes), SelfAttention(sizes)
        self.feed_forward1, self.feed_forward2, self.feed_forward3 = (
            FeedForward(sizes.dim, hidden_dim) for hidden_dim in sizes.hidden_dims
        )
        self.nonlin_attention = NonlinearAttention(sizes)
        self.conv_module1, self.conv_module2 = Convolution(sizes, causal), Convolution(sizes, causal)
        self.norm = BiasNorm(sizes.dim)

    def forward(self, start: Tensor, context: Context, masks: Masks, pasts: Sequence[Past] | None = None) -> Tensor:
        """(N, T, D) to the same. A stream has the `pasts` that `past_shapes` describes."""
        keys, gated, values1, values2, inputs1, inputs2 = pasts or (None,) * 6
        count = context.count
        weights = self.self_attn_weights(start, context, keys)

        x = start + self.feed_forward1(start, count, masks.dropout[0])
        x = add_branch(x, _BALANCE_NONLINEAR(self.nonlin_attention(x, weights, count, gated), count), masks.attention)
        x = add_branch(x, self.self_attn1(x, weights, count, values1), masks.attention)
        x = add_branch(x, self.conv_module1(x, context, inputs1), masks.convolution[0])
        x = add_branch(x, _BALANCE_SECOND(self.feed_forward2(x, count, masks.dropout[1]), count), masks.feed_forward[0])
        x = self.bypass_mid(start, x, count)

        x = add_branch(x, self.self_attn2(x, weights, count, values2), masks.attention)
        x = add_branch(x, self.conv_module2(x, context, inputs2), masks.convolution[1])
        x = add_branch(x, _BALANCE_THIRD(self.feed_forward3(x, count, masks.dropout[2]), count), masks.feed_forward[1])
        x = self.bypass(start, self.norm(_BALANCE_BEFORE_NORM(x, count), count), count, masks.layer)
        return _WHITEN_OUTPUT(_BALANCE_OUTPUT(x, count), count)

    def record(self, tape: Tape, start: Stream, context: Context, layout: PaddedHeads, masks: Masks) -> Tensor:
        def add(
            module: Any, x: Stream, given: Any, keep: Tensor | None, balancer: Balancer | None = None, read: bool = True
        ) -> Stream:
            branch, bias = module.record(tape, x, given), module.out_proj.bias
            if balancer:
                tape.balance(balancer, branch, bias)
            return tape.add_branch(x, branch, bias, keep, read)

        weights = self.self_attn_weights.record(tape, start, layout)

        x = add(self.feed_forward1, start, masks.dropout[0], None)
        x = add(self.nonlin_attention, x, weights, masks.attention, _BALANCE_NONLINEAR)
        x = add(self.self_attn1, x, weights, masks.attention)
        x = add(self.conv_module1, x, context, masks.convolution[0])
        x = add(self.feed_forward2, x, masks.dropout[1], masks.feed_forward[0], _BALANCE_SECOND, read=False)
        x = self.bypass_mid.record(tape, start, x.exact, None, read=True)

        x = add(self.self_attn2, x, weights, masks.attention)
        x = add(self.conv_module2, x, context, masks.convolution[1])
        x = add(self.feed_forward3, x, masks.dropout[2], masks.feed_forward[1], _BALANCE_THIRD, read=False)
        tape.balance(_BALANCE_BEFORE_NORM, x.exact)
        output = self.bypass.record(tape, start, self.norm.record(tape, x.exact), masks.layer, read=False).exact
        tape.balance(_BALANCE_OUTPUT, output)
        tape.whiten(_WHITEN_OUTPUT, output)
        return output

    def compile(self, *_: Any, **__: Any) -> None:
        self._compiled_call_impl = partial(with_compiled_pieces, self._call_impl)

    def past_shapes(self, left_context: int) -> list[tuple[int, int]]:
        """(frames, channels) of the keys, the gated values, both attentions' values and both convolutions' inputs."""
        sizes = self.sizes
        widths = sizes.heads * sizes.query_dim, sizes.gated_dim, *[sizes.heads * sizes.value_dim] * 2
        return [(left_context // sizes.factor, width) for width in widths] + [(sizes.kernel // 2, sizes.dim)] * 2


class Stack(nn.Module):
    def __init__(self, config: ZipformerSettings, index: int) -> None:
        super().__init__()
        self.sizes = sizes = config.stacks[index]
        first = ZipformerLayer(sizes, config.pos_dim, config.causal)
        self.layers = nn.ModuleList(copy.deepcopy(first) for _ in range(sizes.layers))  # all start alike
        self.causal = config.causal
        self._parts = [part for layer in self.layers for child in layer.children() for part in child.modules()]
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
        if pasts is None and self._can_record(x, context):
            return run_recorded(partial(self._record, context, channels), x, context.count, parameters_of(self._parts))
        x = x if channels is None else x * channels
        for layer, masks in zip(self.layers, self._draw_masks(x, context.count), strict=True):
            x = layer(x, context, masks, pasts and list(islice(pasts, 6)))
            x = x if channels is None else x * channels
        return x

    def _can_record(self, x: Tensor, context: Context) -> bool:
        sizes = self.sizes
        by_head = (sizes.heads * dim for dim in (sizes.query_dim, sizes.value_dim, sizes.position_dim))
        if not can_run_on_gpu(x, sizes.dim, sizes.gated_dim, *sizes.hidden_dims, *by_head):
            return False
        taps = next(part.weight for part in reversed(self._parts) if isinstance(part, nn.Conv1d))  # the longest
        has_kernels = sizes.position_dim == GPU_POSITION_DIM and suits_depthwise_kernels(x, taps)
        return (
            has_kernels and x.dtype == taps.dtype == torch.float32 and not (self.causal and context.lengths is not None)
        )

    def _record(self, context: Context, channels: Tensor | None, tape: Tape, x: Tensor) -> Tensor:
        layout = PaddedHeads(tape, context)
        layers: Any = self.layers
        for layer, masks in zip(layers, self._draw_masks(x, context.count), strict=True):
            x = layer.record(tape, tape.enter(x, channels), context, layout, masks)
        return tape.enter(x, channels, read=False).exact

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
        return self.out_combiner.upsampling(x, slow, self.sizes.factor, context.count)
