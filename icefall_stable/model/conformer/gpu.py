"""The Conformer's fast path on a GPU: the front end with its channels last, and then the fused layers."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from icefall_stable.features.frames import MIN_FEATURE_FRAMES
from icefall_stable.model.conformer.gpu_kernels import BiasedSwish, RealRows
from icefall_stable.model.conformer.gpu_layer import Context, run_layer
from icefall_stable.model.conformer.plain import PlainConformer
from icefall_stable.model.conformer.subsampling import Conv2dSubsampling
from icefall_stable.model.depthwise import suits_depthwise_kernels
from icefall_stable.model.encoder import padding_mask
from icefall_stable.model.fast_paths import can_run_on_gpu
from icefall_stable.model.first_convolution import FirstConvolution, suits_first_convolution


def applies(encoder: PlainConformer, features: Tensor) -> bool:
    layer: Any = encoder.encoder.layers[0]
    taps = layer.conv_module.depthwise_conv.weight
    return (
        can_run_on_gpu(features, encoder.config.encoder_dim, encoder.config.dim_feedforward)
        and features.size(1) >= MIN_FEATURE_FRAMES
        and suits_first_convolution(features)
        and taps.dtype == torch.float32
        and suits_depthwise_kernels(taps.transpose(0, 2), taps)
    )


def encode(encoder: PlainConformer, features: Tensor, lengths: Tensor, frames: Tensor, warmup: float) -> Tensor:
    dtype = torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else torch.float32
    x = _subsample(encoder.encoder_embed, features, lengths, frames, dtype)

    def run_layers(x: Tensor, positions: Tensor, _padding: Tensor) -> Tensor:
        context = Context(F.pad(positions, (0, 0, 0, 1)).to(dtype), RealRows(frames, x.size(1)))
        with torch.autocast("cuda", enabled=False):
            return encoder.encoder.through(x, warmup, lambda layer, x, alpha: run_layer(layer, x, context, alpha))

    return encoder.encode_embedded(x, frames, run_layers)


def _subsample(
    front: Conv2dSubsampling, features: Tensor, lengths: Tensor, frames: Tensor, dtype: torch.dtype
) -> Tensor:
    x = F.pad(features.masked_fill(padding_mask(lengths, features.size(1)).unsqueeze(2), 0.0), (1, 1, 1, 1))
    for (conv, balancer, _), counts in zip(front.stages(), front.needed_frames(frames), strict=True):
        if x.dim() == 3:
            x = FirstConvolution.apply(x, conv.get_weight(), dtype)
        else:
            weight = conv.get_weight().to(dtype, memory_format=torch.channels_last)
            x = F.conv2d(x.permute(0, 3, 1, 2), weight, None, conv.stride).permute(0, 2, 3, 1).contiguous()
        real = RealRows(counts * x.size(2), x.size(1) * x.size(2))
        x = BiasedSwish.apply(x, conv.get_bias(), balancer.draw_limits(), real)
    by_bin = front.out.get_weight().unflatten(1, (x.size(3), -1)).transpose(1, 2).flatten(1)
    x = front.out_norm(F.linear(x.flatten(2), by_bin, front.out.get_bias()))
    return front.out_balancer(x, padding_mask(frames, x.size(1)).unsqueeze(2))
