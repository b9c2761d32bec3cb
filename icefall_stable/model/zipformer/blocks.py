"""The small parts of a Zipformer, and what its layers share and remember. Channels are always the last axis."""

from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor, nn

from icefall_stable.model.fast_paths import can_run_natively
from icefall_stable.model.scaled import UnscaledLinear
from icefall_stable.model.zipformer import gpu, native
from icefall_stable.model.zipformer.pieces import piece
from icefall_stable.model.zipformer.regularisers import keep_within, ramp
from icefall_stable.model.zipformer.tape import Stream, Tape

Linear = UnscaledLinear
Layer = TypeVar("Layer", bound=nn.Linear | nn.Conv1d | nn.Conv2d)

DROPOUT = ramp(0.3, 0.1)
LOG_SCALE_LIMITS = (-1.5, 1.5)
_LEAST_BYPASS = ramp(0.9, 0.2)


@dataclass(frozen=True)
class Context:
    """One pass of a stack, over T frames at its own rate and S keys, which include a stream's remembered ones."""

    positions: Tensor  # (T + S, P): the encodings of the offsets from 1 - S to T
    hidden: Tensor  # (N, 1, T or 1, S): true for the keys that a query must not see
    padding: Tensor | None  # (N, T, 1): true past an utterance's end
    chunk: int | None  # frames in a chunk, where the frames are more than one chunk
    count: float | None  # the clock of the schedules; None outside training
    lengths: Tensor | None = None  # (N,) at 50 frames a second, if each utterance must come out as it does alone
    own_lengths: Tensor | None = None  # the same at the stack's rate


class Past:
    """The latest frames (N, frames, C) of one sequence inside a stream."""

    def __init__(self, frames: Tensor) -> None:
        self.frames = frames

    def joined(self, x: Tensor) -> Tensor:
        """The remembered frames followed by `x`. The end of that is remembered in their place."""
        joined = torch.cat([self.frames, x], dim=1)
        self.frames = joined[:, x.size(1) :]
        return joined


def after(past: Past | None, x: Tensor) -> Tensor:
    return x if past is None else past.joined(x)


@torch.no_grad()
def starting_at(scale: float, layer: Layer) -> Layer:
    """`layer` with its initial weights multiplied by `scale`, and a bias to match."""
    layer.weight.mul_(scale)
    if layer.bias is not None:
        layer.bias.uniform_(-0.1 * scale, 0.1 * scale)
    return layer


def keep_mask(like: Tensor, shape: tuple[int, ...], rate: float, rescale: bool = False) -> Tensor:
    """Zeros at `rate`, drawn on the device. The others are ones, or with `rescale` have a mean of one overall."""
    mask = like.new_empty(shape).bernoulli_(1 - rate)
    return mask.div_(1 - rate) if rescale else mask


def add_branch(x: Tensor, branch: Tensor, keep: Tensor | None) -> Tensor:
    return x + branch if keep is None else torch.addcmul(x, branch, keep)


class BiasNorm(nn.Module):
    """x * exp(log_scale) / rms(x - bias)."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.log_scale = nn.Parameter(torch.tensor(1.0))
        self.bias = nn.Parameter(torch.randn(dim) * 1e-4)

    def forward(self, x: Tensor, count: float | None = None) -> Tensor:
        log_scale = keep_within(self.log_scale, *LOG_SCALE_LIMITS, count)
        if can_run_natively(x):
            return native.BiasNorm.apply(x, self.bias, log_scale)
        if gpu.suits(x, self.bias):
            return gpu.BiasNorm.apply(x, self.bias, log_scale)
        return piece(_normalised)(x, x - self.bias, log_scale.exp())  # a parameter would fix the compiled width

    def record(self, tape: Tape, x: Tensor) -> Tensor:
        bias, log_scale = self.bias, self.log_scale
        tape.keep_within(log_scale, *LOG_SCALE_LIMITS)
        tape.note(lambda grad: gpu.bias_norm_backward(x, bias, log_scale, grad, tape.sums(bias), tape.sums(log_scale)))
        return gpu.bias_norm(x, bias, log_scale)


def _normalised(x: Tensor, centred: Tensor, gain: Tensor) -> Tensor:
    return x * (centred.square().mean(-1, keepdim=True).rsqrt() * gain)


class Bypass(nn.Module):
    """A learned mix, for each channel, of a module's input and its output."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.bypass_scale = nn.Parameter(torch.full((dim,), 0.5))

    def forward(self, before: Tensor, after: Tensor, count: float | None = None, keep: Tensor | None = None) -> Tensor:
        """Utterances whose `keep` (N, 1, 1) is zero get `before`."""
        share = keep_within(self.bypass_scale, _LEAST_BYPASS, 1.0, count)
        return torch.lerp(before, after, share if keep is None else share * keep)

    def upsampling(self, before: Tensor, slow: Tensor, factor: int, count: float | None) -> Tensor:
        """With each frame of `slow` repeated `factor` times."""
        if gpu.suits(before, before, slow, self.bypass_scale):
            share = keep_within(self.bypass_scale, _LEAST_BYPASS, 1.0, count)
            return gpu.UpsampledBypass.apply(before, slow, share, factor)
        repeated = slow.unsqueeze(2).expand(-1, -1, factor, -1).flatten(1, 2)
        return self(before, repeated[:, : before.size(1)], count)

    def record(self, tape: Tape, before: Stream, after: Tensor, keep: Tensor | None, read: bool) -> Stream:
        tape.keep_within(self.bypass_scale, _LEAST_BYPASS, 1.0)
        return tape.bypass(before, after, self.bypass_scale, keep, read)


class Downsample(nn.Module):
    """A learned weighted mean of each `factor` frames. The last frame of the batch fills up the last group."""

    def __init__(self, factor: int) -> None:
        super().__init__()
        self.factor = factor
        self.bias = nn.Parameter(torch.zeros(factor))

    def forward(self, x: Tensor, lengths: Tensor | None = None) -> Tensor:
        """With `lengths` (N,), each utterance's own last frame does."""
        batch, frames, dim = x.shape
        if lengths is not None:
            sources = torch.minimum(torch.arange(frames, device=x.device), lengths.unsqueeze(1) - 1)
            x = x.gather(1, sources.unsqueeze(2).expand(-1, -1, dim))
        if gpu.suits(x, x, self.bias):
            return gpu.Downsample.apply(x, self.bias.softmax(0))
        groups = (frames + self.factor - 1) // self.factor
        x = torch.cat([x, x[:, -1:].expand(-1, groups * self.factor - frames, -1)], dim=1)
        return (x.reshape(batch, groups, self.factor, dim) * self.bias.softmax(0).unsqueeze(1)).sum(2)
