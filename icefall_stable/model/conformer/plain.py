"""icefall's reworked Conformer: no LayerNorm or BatchNorm, one BasicNorm per layer, and layers that fade in.

`padding` is (N, T, 1) everywhere, and true on the frames past an utterance's end.
"""

import copy
import math
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_compiling

from icefall_stable.common.transfer import to_device
from icefall_stable.features.frames import Frames, encoder_frames
from icefall_stable.model.conformer.attention import RelPositionMultiheadAttention, relative_positions
from icefall_stable.model.conformer.config import ConformerSettings
from icefall_stable.model.conformer.layers import ActivationBalancer, BasicNorm, DoubleSwish, Dropout
from icefall_stable.model.conformer.subsampling import Conv2dSubsampling
from icefall_stable.model.encoder import Encoder, padding_mask
from icefall_stable.model.scaled import ScaledDepthwiseConv, ScaledLinear, ScaledPointwiseConv

_GPU_ALIGNMENT = 8  # tensor cores need rows of whole 16 bytes
_MIN_LAYER_WEIGHT = 0.1  # of a layer at the start of warm-up, or when it is dropped


class FeedForward(nn.Sequential):
    def __init__(self, config: ConformerSettings) -> None:
        super().__init__(
            ScaledLinear(config.encoder_dim, config.dim_feedforward),
            ActivationBalancer(),
            DoubleSwish(),
            Dropout(config.dropout),
            ScaledLinear(config.dim_feedforward, config.encoder_dim, initial_scale=0.25),
        )

    def forward(self, x: Tensor, padding: Tensor | None = None) -> Tensor:
        expand, balancer, activation, dropout, contract = self
        return contract(dropout(activation(balancer(expand(x), padding))))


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
        x = F.glu(self.gate_balancer(self.pointwise_conv1(x), padding), dim=2)
        x = self.depthwise_conv(x.masked_fill(padding, 0.0))
        return self.pointwise_conv2(self.activation(self.depthwise_balancer(x, padding)))


class ConformerLayer(nn.Module):
    def __init__(self, config: ConformerSettings) -> None:
        super().__init__()
        self.self_attn = RelPositionMultiheadAttention(config.encoder_dim, config.nhead)
        self.feed_forward = FeedForward(config)
        self.feed_forward_macaron = FeedForward(config)
        self.conv_module = ConvolutionModule(config.encoder_dim, config.cnn_module_kernel)
        self.norm_final = BasicNorm()
        self.balancer = ActivationBalancer(min_positive=0.45, max_positive=0.55, max_abs=6.0)
        self.dropout = Dropout(config.dropout)

    def forward(self, x: Tensor, positions: Tensor, padding: Tensor) -> Tensor:
        x = x + self.dropout(self.feed_forward_macaron(x, padding))
        x = x + self.dropout(self.self_attn(x, positions, padding))
        x = x + self.dropout(self.conv_module(x, padding))
        x = x + self.dropout(self.feed_forward(x, padding))
        return self.norm_final(self.balancer(x, padding))


class LayerStack(nn.Module):
    """The Conformer layers, with their warm-up, layer dropout and RandomCombine."""

    def __init__(self, config: ConformerSettings) -> None:
        super().__init__()
        count, period = config.num_encoder_layers, config.aux_layer_period
        first = ConformerLayer(config)
        self.layers = nn.ModuleList(copy.deepcopy(first) for _ in range(count))
        self.aux_layers = range(count // 3, count - 1, period) if period else range(0)
        self.layer_dropout = config.layer_dropout

    def forward(self, x: Tensor, positions: Tensor, padding: Tensor, warmup: float) -> Tensor:
        def run(layer: nn.Module, x: Tensor, alpha: float) -> Tensor:
            output = layer(x, positions, padding)
            return output if alpha == 1.0 else torch.lerp(x, output, alpha)

        return self.through(x, warmup, run)

    def through(self, x: Tensor, warmup: float, run: Callable[[nn.Module, Tensor, float], Tensor]) -> Tensor:
        """`run(layer, x, alpha)` is alpha * layer(x) + (1 - alpha) * x."""
        tapped = []
        for index, layer in enumerate(self.layers):
            x = run(layer, x, self.draw_layer_weight(warmup))
            if self.training and index in self.aux_layers:
                tapped.append(x)
        if not tapped:
            return x
        return self.mix([*tapped, x], self.draw_mixture(x.size(0) * x.size(1), x.device).unflatten(0, x.shape[:2]))

    def draw_layer_weight(self, warmup: float) -> float:
        """How much of a layer's output is used; the rest is its input."""
        if not self.training:
            return 1.0
        dropped = torch.rand(()).item() < self.layer_dropout
        return _MIN_LAYER_WEIGHT if dropped else min(1.0, _MIN_LAYER_WEIGHT + warmup)

    def draw_mixture(self, frames: int, device: torch.device) -> Tensor:
        """RandomCombine's (frames, K) weights for the tapped layers and the last one, which gets about half."""
        last = len(self.aux_layers)
        logits = torch.randn(frames, last + 1, device=device) * 2.0
        logits[:, last] += math.log(last)
        chosen = torch.randint(2 * last, (frames, 1), device=device).clamp(max=last)
        one_hot = (chosen == torch.arange(last + 1, device=device)).float()
        return torch.where(torch.rand(frames, 1, device=device) < 0.333, one_hot, logits.softmax(dim=1))

    @staticmethod
    def mix(outputs: list[Tensor], weights: Tensor) -> Tensor:
        """The sum of K outputs (..., D) under weights (..., K)."""
        shares = weights.to(outputs[0].dtype).split(1, dim=-1)
        mixed = outputs[0] * shares[0]
        for output, share in zip(outputs[1:], shares[1:], strict=True):
            mixed = torch.addcmul(mixed, output, share)
        return mixed


class PlainConformer(Encoder):
    """The encoder in plain tensor code, which defines what the fused path must compute."""

    subsampling_factor: int

    def __init__(self, config: ConformerSettings) -> None:
        super().__init__()
        self.config = config
        self.output_dim = config.encoder_dim
        self.subsampling_factor = config.subsampling_factor
        self.encoder_embed = Conv2dSubsampling(config)
        self.dropout = Dropout(config.dropout)
        self.encoder = LayerStack(config)

    def output_frames(self, feature_frames: Frames) -> Frames:
        return encoder_frames(feature_frames, self.subsampling_factor)

    def repeated_layers(self) -> list[nn.Module]:
        return list(self.encoder.layers)

    def start_gently(self) -> None:
        self.encoder_embed.start_gently()

    def forward(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Padded output frames are zero. An utterance too short for one frame gets length 0."""
        if not (torch.jit.is_tracing() or is_compiling()):
            self._check(features, lengths)
        lengths = to_device(lengths.long(), features.device)
        frames = self.output_frames(lengths)
        return self._encode(features, lengths, frames, self.progress.warmup), frames

    def _encode(self, features: Tensor, lengths: Tensor, frames: Tensor, warmup: float) -> Tensor:
        return self.encode_embedded(self.encoder_embed(features, lengths), frames, partial(self.encoder, warmup=warmup))

    def encode_embedded(
        self, x: Tensor, frames: Tensor, run_layers: Callable[[Tensor, Tensor, Tensor], Tensor]
    ) -> Tensor:
        """From the front end's output. `run_layers` takes that, the positions and the padding."""
        x, size = self.dropout(x), x.size(1)
        if x.is_cuda and not torch.jit.is_tracing():
            x = F.pad(x, (0, 0, 0, -size % _GPU_ALIGNMENT))
        positions = self.dropout(relative_positions(x.size(1), self.output_dim, x.device).to(x.dtype))
        padding = padding_mask(frames, x.size(1)).unsqueeze(2)
        return run_layers(x, positions, padding)[:, :size].masked_fill(padding[:, :size], 0.0)

    def _check(self, features: Tensor, lengths: Tensor) -> None:
        if features.ndim != 3 or features.size(2) != self.config.feature_dim or lengths.shape != features.shape[:1]:
            raise ValueError(
                f"expected features (N, T, {self.config.feature_dim}) and lengths (N,), "
                f"not {tuple(features.shape)} and {tuple(lengths.shape)}"
            )
        if lengths.is_cpu and (lengths > features.size(1)).any():  # on a GPU this check would stall the queue
            raise ValueError(f"a length is {int(lengths.max())}, but the features have {features.size(1)} frames")
