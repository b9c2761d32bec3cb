"""icefall's reworked Conformer: no LayerNorm or BatchNorm, one BasicNorm per layer, and layers that fade in."""

import copy
import math
import random

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from icefall_stable.model.attention import RelPositionMultiheadAttention, relative_positions
from icefall_stable.model.config import ModelConfig, encoder_frames
from icefall_stable.model.layers import (
    ActivationBalancer,
    BasicNorm,
    DoubleSwish,
    ScaledDepthwiseConv,
    ScaledLinear,
    ScaledPointwiseConv,
    padding_mask,
)
from icefall_stable.model.subsampling import Conv2dSubsampling

_MIN_LAYER_WEIGHT = 0.1  # of a layer at the start of warm-up, or when it is dropped


class FeedForward(nn.Sequential):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__(
            ScaledLinear(config.encoder_dim, config.dim_feedforward),
            ActivationBalancer(),
            DoubleSwish(),
            nn.Dropout(config.dropout),
            ScaledLinear(config.dim_feedforward, config.encoder_dim, initial_scale=0.25),
        )


class ConvolutionModule(nn.Module):
    def __init__(self, dim: int, kernel_size: int) -> None:
        super().__init__()
        self.pointwise_conv1 = ScaledPointwiseConv(dim, 2 * dim)
        self.gate_balancer = ActivationBalancer(max_positive=1.0, max_abs=10.0)
        self.depthwise_conv = ScaledDepthwiseConv(dim, kernel_size, padding=kernel_size // 2)
        self.depthwise_balancer = ActivationBalancer(max_positive=1.0)
        self.activation = DoubleSwish()
        self.pointwise_conv2 = ScaledPointwiseConv(dim, dim, initial_scale=0.25)

    def forward(self, x: Tensor, padding: Tensor) -> Tensor:
        x = F.glu(self.gate_balancer(self.pointwise_conv1(x)), dim=2)
        x = self.depthwise_conv(x.masked_fill(padding.unsqueeze(2), 0.0))
        return self.pointwise_conv2(self.activation(self.depthwise_balancer(x)))


class ConformerLayer(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.self_attn = RelPositionMultiheadAttention(config.encoder_dim, config.nhead)
        self.feed_forward = FeedForward(config)
        self.feed_forward_macaron = FeedForward(config)
        self.conv_module = ConvolutionModule(config.encoder_dim, config.cnn_module_kernel)
        self.norm_final = BasicNorm()
        self.balancer = ActivationBalancer(min_positive=0.45, max_positive=0.55, max_abs=6.0)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, source: Tensor, positions: Tensor, padding: Tensor, alpha: float = 1.0) -> Tensor:
        """(N, T, D) to the same. The result is `alpha` parts this layer's output and `1 - alpha` parts its input."""
        x = source + self.dropout(self.feed_forward_macaron(source))
        x = x + self.dropout(self.self_attn(x, positions, padding))
        x = x + self.dropout(self.conv_module(x, padding))
        x = x + self.dropout(self.feed_forward(x))
        x = self.norm_final(self.balancer(x))
        return x if alpha == 1.0 else torch.lerp(source, x, alpha)


def random_combine(outputs: list[Tensor]) -> Tensor:
    """Mix several layers' (N, T, D) outputs with random weights per frame. The last one gets about half."""
    last, count = outputs[-1], len(outputs)
    frames, device = last.shape[:2], last.device
    logits = torch.randn(*frames, count, device=device) * 2.0
    logits[..., -1] += math.log(count - 1)
    chosen = torch.randint(count - 1, frames, device=device)
    chosen.masked_fill_(torch.rand(frames, device=device) < 0.5, count - 1)
    one_hot = (chosen.unsqueeze(2) == torch.arange(count, device=device)).float()
    weights = torch.where(torch.rand(*frames, 1, device=device) < 0.333, one_hot, logits.softmax(dim=2))
    mixed = last * weights[..., -1:]
    for index, output in enumerate(outputs[:-1]):
        mixed = torch.addcmul(mixed, output, weights[..., index : index + 1])
    return mixed


class LayerStack(nn.Module):
    """The Conformer layers, with their warm-up, layer dropout and RandomCombine."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        count, period = config.num_encoder_layers, config.aux_layer_period
        first = ConformerLayer(config)
        self.layers = nn.ModuleList(copy.deepcopy(first) for _ in range(count))
        self.aux_layers = range(count // 3, count - 1, period) if period else range(0)
        self.layer_dropout = config.layer_dropout

    def forward(self, x: Tensor, positions: Tensor, padding: Tensor, warmup: float) -> Tensor:
        tapped = []
        for index, layer in enumerate(self.layers):
            x = layer(x, positions, padding, self._layer_weight(warmup))
            if self.training and index in self.aux_layers:
                tapped.append(x)
        return random_combine([*tapped, x]) if tapped else x

    def _layer_weight(self, warmup: float) -> float:
        if not self.training:
            return 1.0
        return _MIN_LAYER_WEIGHT if random.random() < self.layer_dropout else min(1.0, _MIN_LAYER_WEIGHT + warmup)


class Conformer(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.dim = config.encoder_dim
        self.subsampling_factor = config.subsampling_factor
        self.encoder_embed = Conv2dSubsampling(config)
        self.dropout = nn.Dropout(config.dropout)
        self.encoder = LayerStack(config)

    def forward(self, features: Tensor, lengths: Tensor, warmup: float = 1.0) -> tuple[Tensor, Tensor]:
        """(N, T0, feature_dim) and (N,) to (N, T, D) and (N,). `warmup` is the share of the warm-up that is done.

        What the padding holds does not matter. An utterance too short for one frame gets length 0.
        """
        lengths = lengths.to(features.device)
        x = self.dropout(self.encoder_embed(features, lengths))
        positions = self.dropout(relative_positions(x.size(1), self.dim, x.device).to(x.dtype))
        lengths = encoder_frames(lengths, self.subsampling_factor)
        padding = padding_mask(lengths.clamp(min=1), x.size(1))  # a softmax needs at least one key
        return self.encoder(x, positions, padding, warmup), lengths
