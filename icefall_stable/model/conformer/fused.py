"""The Conformer's fast path for float32 on the CPU: native kernels between the matrix products, and no padded frames.

Each function here mirrors one plain module, from the same parameters and with the same random draws.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from icefall_stable.model.conformer import gpu
from icefall_stable.model.conformer.attention import relative_positions
from icefall_stable.model.conformer.functions import AddDropout, Balance, Glu, NormAndMix, ScaledMap, Swish
from icefall_stable.model.conformer.layers import ActivationBalancer, Dropout
from icefall_stable.model.conformer.maps import Conv3x3, Dense, Depthwise, LinearMap
from icefall_stable.model.conformer.plain import PlainConformer
from icefall_stable.model.conformer.subsampling import Conv2dSubsampling
from icefall_stable.model.encoder import padding_mask
from icefall_stable.model.fast_paths import can_run_natively
from icefall_stable.model.row_kernels import Attention
from icefall_stable.model.scaled import Scaled

_DENSE = Dense()


class Conformer(PlainConformer):
    """The encoder, on its fast path wherever that applies."""

    def _encode(self, features: Tensor, lengths: Tensor, frames: Tensor, warmup: float) -> Tensor:
        size = self.output_frames(features.size(1))
        if applies(self, features, frames, size):
            return encode(self, features, lengths, frames, size, warmup)
        if gpu.applies(self, features) and not any(map(_has_hooks, self.children())):
            return gpu.encode(self, features, lengths, frames, warmup)
        return super()._encode(features, lengths, frames, warmup)


@dataclass
class Packing:
    """Where a batch's real frames are, when they lie end to end."""

    starts: Tensor  # (N + 1,): each utterance's first row
    row_ids: Tensor  # (M,): each row's place in the flattened (N, T) batch


def applies(encoder: PlainConformer, features: Tensor, frames: Tensor, size: int) -> bool:
    """Whether the fast path can run. Modules with hooks must really be called, so they get the plain one."""
    return (
        can_run_natively(features)
        and not features.requires_grad
        and can_run_natively(encoder.encoder_embed.out_norm.eps)
        and 0 < int(frames.max()) <= size
        and not any(map(_has_hooks, encoder.children()))
    )


def encode(
    encoder: PlainConformer, features: Tensor, lengths: Tensor, frames: Tensor, size: int, warmup: float
) -> Tensor:
    """(N, T0, feature_dim) to (N, size, D), for utterances of `lengths` feature frames and `frames` encoder frames."""
    packing = Packing(_starts(frames), _real_rows(frames, size))
    x = _subsample(encoder.encoder_embed, features, lengths, frames)
    x = AddDropout.apply(x, None, None, encoder.dropout.draw(packing.row_ids))
    positions = encoder.dropout(relative_positions(size, encoder.output_dim, x.device))
    stack, tapped = encoder.encoder, []
    for index, layer in enumerate(stack.layers):
        x = _layer(layer, x, positions, packing, stack.draw_layer_weight(warmup))
        if stack.training and index in stack.aux_layers:
            tapped.append(x)
    if tapped:
        x = stack.mix([*tapped, x], stack.draw_mixture(len(frames) * size, x.device)[packing.row_ids])
    if len(x) < len(frames) * size:
        x = x.new_zeros(len(frames) * size, encoder.output_dim).index_copy_(0, packing.row_ids, x)
    return x.view(len(frames), size, encoder.output_dim)


def _subsample(front: Conv2dSubsampling, features: Tensor, lengths: Tensor, frames: Tensor) -> Tensor:
    x = F.pad(features.masked_fill(padding_mask(lengths, features.size(1)).unsqueeze(2), 0.0), (1, 1, 1, 1))
    starts, x = torch.arange(len(x) + 1) * x.size(1), x.flatten(0, 1).contiguous()
    bias = swish = None
    for (conv, balancer, _), counts in zip(front.stages(), front.needed_frames(frames), strict=True):
        input_starts, starts = starts, _starts(counts)
        step, stride = conv.stride
        first = torch.arange(int(starts[-1])) * step + (input_starts - starts * step)[:-1].repeat_interleave(counts)
        x = _map(conv, x, Conv3x3(first, stride), bias, swish)
        bias, swish = conv.get_bias(), Swish(_draw(balancer))
    by_bin = front.out.weight.unflatten(1, (conv.weight.size(0), -1)).transpose(1, 2).flatten(1)
    x = ScaledMap.apply(x, bias, by_bin, front.out.weight_scale, _DENSE, swish) + front.out.get_bias()
    return front.out_balancer(NormAndMix.apply(x, front.out_norm.eps, None, 1.0, None))


def _layer(layer: Any, source: Tensor, positions: Tensor, packing: Packing, alpha: float) -> Tensor:
    def add(x: Tensor, branch: Tensor, last: Scaled) -> Tensor:
        return AddDropout.apply(branch, last.get_bias(), x, layer.dropout.draw(packing.row_ids))

    x = add(source, *_feed_forward(layer.feed_forward_macaron, source, packing))
    x = add(x, *_attention(layer.self_attn, x, positions, packing))
    x = add(x, *_convolution(layer.conv_module, x, packing))
    x = add(x, *_feed_forward(layer.feed_forward, x, packing))
    return NormAndMix.apply(x, layer.norm_final.eps, None if alpha == 1.0 else source, alpha, _draw(layer.balancer))


# Each branch returns its output without the last bias, and the layer that has that bias.


def _feed_forward(module: Any, x: Tensor, packing: Packing) -> tuple[Tensor, Scaled]:
    dropout: Dropout
    expand, balancer, _, dropout, contract = module
    swish = Swish(_draw(balancer), dropout.draw(packing.row_ids))
    return _map(contract, _map(expand, x), _DENSE, expand.get_bias(), swish), contract


def _attention(module: Any, x: Tensor, positions: Tensor, packing: Packing) -> tuple[Tensor, Scaled]:
    qkv, projected = _map(module.in_proj, x), _map(module.linear_pos, positions)
    heads = Attention.apply(qkv, module.in_proj.get_bias(), *module.position_biases(), projected, packing.starts)
    return _map(module.out_proj, heads), module.out_proj


def _convolution(module: Any, x: Tensor, packing: Packing) -> tuple[Tensor, Scaled]:
    expand, depthwise, contract = module.pointwise_conv1, module.depthwise_conv, module.pointwise_conv2
    x = _map(depthwise, _map(expand, x), Depthwise(packing.starts), expand.get_bias(), Glu(_draw(module.gate_balancer)))
    return _map(contract, x, _DENSE, depthwise.get_bias(), Swish(_draw(module.depthwise_balancer))), contract


def _map(
    layer: Scaled,
    x: Tensor,
    linear: LinearMap = _DENSE,
    earlier_bias: Tensor | None = None,
    activation: Swish | Glu | None = None,
) -> Tensor:
    return ScaledMap.apply(x, earlier_bias, layer.weight, layer.weight_scale, linear, activation)


def _draw(balancer: ActivationBalancer) -> Balance:
    return balancer.factors if balancer.draw() else None


def _starts(counts: Tensor) -> Tensor:
    return F.pad(counts.cumsum(0), (1, 0))


def _real_rows(frames: Tensor, size: int) -> Tensor:
    return (~padding_mask(frames, size)).flatten().nonzero().squeeze(1)


def _has_hooks(module: nn.Module | None) -> bool:
    if module is None:
        return False
    own = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks
    return bool(own) or any(map(_has_hooks, module._modules.values()))
