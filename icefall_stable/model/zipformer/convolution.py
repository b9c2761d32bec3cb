"""A layer's convolution module, whole or chunk-causal."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from icefall_stable.model.depthwise import (
    depthwise,
    depthwise_forward,
    depthwise_input_gradient,
    depthwise_weight_gradients,
)
from icefall_stable.model.fast_paths import can_run_natively
from icefall_stable.model.zipformer import native
from icefall_stable.model.zipformer.blocks import Context, Linear, Past, starting_at
from icefall_stable.model.zipformer.config import StackSizes
from icefall_stable.model.zipformer.regularisers import Balancer, Whiten, ramp
from icefall_stable.model.zipformer.swoosh import SWOOSH_R
from icefall_stable.model.zipformer.tape import Stream, Tape

_BALANCE_GATE = Balancer((ramp(0.05, 0.025, 8000), 1.0), (1.5, ramp(5.0, 10.0, 8000)))
_BALANCE_CONVOLVED = Balancer((ramp(0.1, 0.05, 8000), 1.0), (ramp(0.2, 0.5), 10.0))
_WHITEN_CONVOLVED = Whiten(ramp(7.5, 15.0))


class Depthwise(nn.Conv1d):
    """A convolution over time of each channel by itself, on (N, T, C)."""

    def __init__(self, channels: int, kernel: int) -> None:
        super().__init__(channels, channels, kernel, groups=channels)

    def forward(self, x: Tensor, zeros: tuple[int, int] | None = None) -> Tensor:
        """`zeros` are the frames of padding before and after. By default the kernel is centred."""
        before, behind = zeros or (self.kernel_size[0] // 2,) * 2
        if can_run_natively(x):
            weight = self.weight.transpose(1, 2)
            return native.Depthwise.apply(x.unsqueeze(2), weight, self.bias, (before, behind)).squeeze(2)
        if x.is_cuda:
            return depthwise(x, self.weight, self.bias, (before, behind))
        x = x.transpose(1, 2)
        x = x if before == behind else F.pad(x, (before - behind, 0))
        return F.conv1d(x, self.weight, self.bias, padding=behind, groups=self.groups).transpose(1, 2)

    def record(self, tape: Tape, x: Tensor) -> Tensor:
        """(N, T, C) to a matrix."""
        zeros = (self.kernel_size[0] // 2,) * 2
        tape.note(lambda grad: self.backward(tape, x, grad[: tape.rows].view(x.shape), zeros))
        return depthwise_forward(x, self.weight, self.bias, zeros).view(tape.rows, -1)

    def backward(self, tape: Tape, x: Tensor, grad: Tensor, zeros: tuple[int, int]) -> Tensor:
        weight, kept = self.weight, tape.gradients
        kept[id(weight)], kept[id(self.bias)] = depthwise_weight_gradients(grad, x, weight, zeros)
        return depthwise_input_gradient(grad, weight, x.shape, zeros)


class ChunkCausalDepthwise(nn.Module):
    """A causal half kernel, plus a whole kernel inside each chunk whose output has learned factors near the edges."""

    def __init__(self, channels: int, kernel: int) -> None:
        super().__init__()
        self.kernel = kernel
        self.chunkwise_conv_scale = nn.Parameter(torch.zeros(2, channels, kernel))
        self.causal_conv = starting_at(1.0, Depthwise(channels, (kernel + 1) // 2))
        self.chunkwise_conv = Depthwise(channels, kernel)

    def forward(
        self, x: Tensor, chunk: int | None = None, past: Past | None = None, lengths: Tensor | None = None
    ) -> Tensor:
        """Without `chunk` all frames are one chunk. With `lengths` (N,), a chunk is no longer than its utterance."""
        batch, frames, channels = x.shape
        causal = self.causal_conv(past.joined(x), (0, 0)) if past else self.causal_conv(x, (self.kernel // 2, 0))
        size = frames if chunk is None else chunk
        if chunk is not None:
            x = F.pad(x, (0, 0, 0, (frames + chunk - 1) // chunk * chunk - frames))
        inside = self.chunkwise_conv(x.reshape(-1, size, channels)).reshape(batch, -1, size, channels)
        return causal + (inside * self._edge_factors(size, lengths)).flatten(1, 2)[:, :frames]

    def record(self, tape: Tape, x: Tensor, chunk: int) -> Tensor:
        """(N, T, C) with zeros up to the end of a chunk, to a matrix without them."""
        (_, padded, channels), half, scales = x.shape, self.kernel // 2, self.chunkwise_conv_scale
        causal, chunkwise, chunks = self.causal_conv, self.chunkwise_conv, x.view(-1, chunk, channels)
        inside = depthwise_forward(chunks, chunkwise.weight, chunkwise.bias, (half, half))
        factors, sizes = scales.new_empty(chunk, channels), (tape.frames, padded, chunk)
        tape.run("zipformer_edge_factors", chunk, channels, self.kernel, scales, factors)

        def back(grad: Tensor) -> Tensor:
            grads = torch.empty_like(x), torch.empty_like(inside)
            fields = self.kernel, inside, grad, factors, *grads, torch.empty_like(factors), tape.sums(scales)
            tape.run("zipformer_join_chunks_gradient", chunks.size(0), chunk * channels, *sizes, *fields)
            x_grad = causal.backward(tape, x, grads[0], (half, 0))
            return x_grad.add_(chunkwise.backward(tape, chunks, grads[1], (half, half)).view(x.shape))

        tape.note(back)
        behind, y = depthwise_forward(x, causal.weight, causal.bias, (half, 0)), x.new_empty(tape.rows, channels)
        tape.run("zipformer_join_chunks", tape.rows, channels, *sizes, behind, inside, factors, y)
        return y

    def _edge_factors(self, size: int, lengths: Tensor | None) -> Tensor:
        """(size, C), or (N, 1, size, C). One table counts from the chunk's start, and the other ends at its end."""
        left, right = self.chunkwise_conv_scale.transpose(1, 2).unbind()
        left, right = F.pad(left, (0, 0, 0, size))[:size], F.pad(right, (0, 0, size, 0))[self.kernel :]
        if lengths is not None:
            shifted = torch.arange(size, device=lengths.device) + (size - lengths).clamp(min=0)[:, None, None]
            right = right[shifted % size]  # what wraps around is padding
        return 1 + left + right


class Convolution(nn.Module):
    def __init__(self, sizes: StackSizes, causal: bool) -> None:
        super().__init__()
        self.dim, self.causal = sizes.dim, causal
        self.in_proj = Linear(sizes.dim, 2 * sizes.dim)
        self.depthwise_conv = (ChunkCausalDepthwise if causal else Depthwise)(sizes.dim, sizes.kernel)
        self.out_proj = starting_at(0.05, Linear(sizes.dim, sizes.dim))

    def forward(self, x: Tensor, context: Context, past: Past | None = None) -> Tensor:
        count = context.count
        x, gate = self.in_proj(x).split(self.dim, dim=2)
        x = x * _BALANCE_GATE(gate, count).sigmoid()
        if context.padding is not None:
            x = x.masked_fill(context.padding, 0.0)
        x = self.depthwise_conv(x, context.chunk, past, context.own_lengths) if self.causal else self.depthwise_conv(x)
        x = _WHITEN_CONVOLVED(_BALANCE_CONVOLVED(x, count), count)
        return SWOOSH_R.then_linear(x, self.out_proj.weight, self.out_proj.bias)

    def record(self, tape: Tape, x: Stream, context: Context) -> Tensor:
        chunk, dim, bias = context.chunk or tape.frames, self.dim, self.in_proj.bias
        projected, padded = tape.branch_off(self.in_proj, x), -(-tape.frames // chunk) * chunk
        tape.balance(_BALANCE_GATE, projected, bias, slice(dim, None))
        inputs = dim, tape.frames, padded, False, projected, context.padding

        def back(grad: Tensor) -> Tensor:
            projected_grad = torch.empty_like(projected)
            tape.run("zipformer_gate_gradient", tape.rows, *inputs, grad, projected_grad, tape.spare, tape.sums(bias))
            return projected_grad

        tape.note(back)
        gated, conv = projected.new_empty(tape.batch, padded, dim), self.depthwise_conv
        tape.run("zipformer_gate", tape.batch * padded, *inputs, gated)
        y = conv.record(tape, gated) if isinstance(conv, Depthwise) else conv.record(tape, gated, chunk)
        tape.balance(_BALANCE_CONVOLVED, y)
        tape.whiten(_WHITEN_CONVOLVED, y)
        return SWOOSH_R.record(tape, y, self.out_proj)
