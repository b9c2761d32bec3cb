"""Attention weights, which a layer computes once, and the two kinds of module that use them."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from icefall_stable.model.encoder import relative_shift
from icefall_stable.model.fast_paths import GPU_PACK, can_run_natively, column_sums
from icefall_stable.model.zipformer import native
from icefall_stable.model.zipformer.blocks import Context, Linear, Past, after, starting_at
from icefall_stable.model.zipformer.config import StackSizes
from icefall_stable.model.zipformer.pieces import piece
from icefall_stable.model.zipformer.regularisers import Balancer, Whiten, happens, penalise_beyond, ramp
from icefall_stable.model.zipformer.tape import Stream, Tape

HIDDEN_SCORE = -1000.0  # finite, so that a query which sees no key gets uniform weights
SCORE_LIMIT, SCORE_PENALTY = 25.0, 1e-4
GPU_POSITION_DIM = 4  # the only width of a head's position queries that csrc/cuda/attention.cu has

_NO_POSITIONS = ramp(0.5, 0.0, 4000)
_UNIFORM_WEIGHTS = ramp(0.25, 0.025, 4000)
_BALANCE_KEYS = Balancer((0.4, 0.6), (0.0, 100.0), probability=0.025)
_WHITEN_KEYS = Whiten(ramp(3.0, 6.0), strength=0.025)
_WHITEN_ATTENDED = Whiten(ramp(7.5, 22.5))
_BALANCE_GATE = Balancer((ramp(0.25, 0.05), ramp(0.75, 0.95)), (0.5, 5.0))
_WHITEN_VALUES = Whiten(ramp(5.0, 10.0))
_WHITEN_GATED = Whiten(ramp(5.0, 15.0))


def position_encodings(offsets: Tensor, dim: int) -> Tensor:
    """(..., dim) for offsets of key minus query. Far offsets are compressed, so that any length fits the same range."""
    offsets, root = offsets.float(), math.sqrt(dim)
    compressed = offsets.sign() * root * (1 + offsets.abs() / root).log()
    angles = (compressed * (2 * math.pi / dim)).atan().unsqueeze(1) * torch.arange(
        1, dim // 2 + 1, device=offsets.device
    )
    waves = torch.stack([angles.cos(), angles.sin()], dim=2).flatten(1)
    return torch.cat([waves[:, :-1], torch.ones_like(waves[:, :1])], dim=1)


def _by_head(x: Tensor, heads: int) -> Tensor:
    """(N, T, H * d) to (N, H, T, d)."""
    return x.reshape(x.size(0), x.size(1), heads, -1).transpose(1, 2)


def _aligned(size: int) -> int:
    return -(-size // GPU_PACK) * GPU_PACK


class PaddedHeads:
    """The layout of a stack's products on a tape: (H * N, T', d'), with zeros up to the aligned sizes T' and d'."""

    def __init__(self, tape: Tape, context: Context) -> None:
        self.padded = _aligned(tape.frames)
        self._sizes, extra = (tape.batch, tape.frames, self.padded), self.padded - tape.frames
        self.hidden = F.pad(context.hidden, (0, extra)).contiguous()
        self.positions = F.pad(context.positions.to(tape.dtype), (0, 0, 0, 2 * extra))

    def split(self, tape: Tape, x: Tensor, heads: int, dim: int) -> Tensor:
        """Of the first `heads * dim` columns of `x`."""
        y = x.new_empty(heads * tape.batch, self.padded, _aligned(dim))
        sizes = tape.batch * self.padded, heads * _aligned(dim), *self._sizes, dim, x.size(1)
        tape.run("zipformer_split_heads", *sizes, x, y)
        return y

    def merge(self, tape: Tape, y: Tensor, heads: int, dim: int, x: Tensor, sums: Tensor | None = None) -> Tensor:
        """The reverse, into `x`."""
        tape.run("zipformer_merge_heads", tape.rows, heads * dim, *self._sizes, dim, x.size(1), y, x, sums)
        return x


@dataclass
class RecordedWeights:
    """Attention weights (H * N, T', T') on a tape, and the gradient that their users add up."""

    layout: PaddedHeads
    values: Tensor
    grad: Tensor | None = None

    def add_gradient(self, attended_grad: Tensor, values: Tensor) -> None:
        """Of the first heads, or of all, which the last user has to be."""
        if self.grad is None:
            self.grad = torch.bmm(attended_grad, values.mT)
        else:
            self.grad[: values.size(0)].baddbmm_(attended_grad, values.mT)


class AttentionWeights(nn.Module):
    """softmax over j of q_i . k_j + p_i . R(j - i), for each head."""

    def __init__(self, sizes: StackSizes, pos_dim: int) -> None:
        super().__init__()
        self.heads = sizes.heads
        self.widths = [sizes.heads * dim for dim in (sizes.query_dim, sizes.query_dim, sizes.position_dim)]
        self.in_proj = starting_at(sizes.query_dim**-0.25, Linear(sizes.dim, sum(self.widths)))
        self.linear_pos = starting_at(0.05, Linear(pos_dim, self.widths[2], bias=False))

    def forward(self, x: Tensor, context: Context, past: Past | None = None) -> Tensor:
        """(N, T, D) to (N, H, T, S)."""
        count = context.count
        queries, keys, position_queries = self.in_proj(x).split(self.widths, dim=2)
        keys = after(past, _WHITEN_KEYS(_BALANCE_KEYS(keys, count), count, groups=self.heads))
        positions = None if happens(_NO_POSITIONS, count) else self.linear_pos(context.positions)
        return self._weights(queries, keys, position_queries, positions, context.hidden, happens(0.1, count))

    def _weights(
        self, queries: Tensor, keys: Tensor, askers: Tensor, positions: Tensor | None, hidden: Tensor, penalise: bool
    ) -> Tensor:
        scores = _by_head(queries, self.heads) @ _by_head(keys, self.heads).transpose(2, 3)
        if can_run_natively(scores):
            penalty = (SCORE_LIMIT, SCORE_PENALTY) if penalise else None
            return native.AttentionWeights.apply(scores, askers, positions, hidden, HIDDEN_SCORE, penalty)
        by_offset = None
        if positions is not None:
            by_offset = _by_head(askers, self.heads) @ _by_head(positions.unsqueeze(0), self.heads).transpose(2, 3)
        if penalise:
            return _softmax(penalise_beyond(_added(scores, by_offset), SCORE_LIMIT, SCORE_PENALTY), None, hidden)
        return piece(_softmax)(scores, by_offset, hidden)

    def record(self, tape: Tape, x: Stream, layout: PaddedHeads) -> RecordedWeights:
        projected, heads, width = tape.branch_off(self.in_proj, x), self.heads, self.widths[0]
        tape.balance(_BALANCE_KEYS, projected, self.in_proj.bias, slice(width, 2 * width))
        tape.whiten(_WHITEN_KEYS, projected, slice(width, 2 * width), heads)
        positions = None if happens(_NO_POSITIONS, tape.count) else layout.positions
        table = None if positions is None else F.linear(tape.cast(self.linear_pos.weight), positions)
        queries, keys = layout.split(tape, projected, 2 * heads, width // heads).chunk(2)
        scores, penalise = torch.bmm(queries, keys.mT), happens(0.1, tape.count)
        weights = RecordedWeights(layout, torch.empty_like(scores) if penalise else scores)
        sizes = heads, tape.batch, tape.frames, layout.padded, projected.size(1), layout.hidden.size(2)
        rows = *sizes, projected, table, layout.hidden
        tape.run("zipformer_softmax", *rows, HIDDEN_SCORE, scores, weights.values)

        def gradient() -> Tensor:
            grad, projected_grad = weights.grad, torch.empty_like(projected)
            assert grad is not None
            projected_grad[tape.rows :].zero_()
            table_grad = grad.new_empty(GPU_POSITION_DIM, heads, 2 * layout.padded, dtype=torch.float32)
            fields = weights.values, scores if penalise else None, SCORE_LIMIT, SCORE_PENALTY, grad, projected_grad
            tape.run("zipformer_softmax_gradient", *rows, *fields, table_grad)
            if positions is not None:
                by_head = table_grad.transpose(0, 1).to(tape.dtype, memory_format=torch.contiguous_format)
                tape.learn(self.linear_pos, by_head.flatten(0, 1).t(), positions)
            both = keys.new_empty(2, *keys.shape)
            torch.bmm(grad, keys, out=both[0])
            torch.bmm(grad.mT, queries, out=both[1])
            layout.merge(tape, both, 2 * heads, width // heads, projected_grad)
            tape.gradients[id(self.in_proj.bias)] = column_sums(projected_grad)
            return projected_grad

        tape.leave_branch(gradient)
        return weights


def _softmax(scores: Tensor, by_offset: Tensor | None, hidden: Tensor) -> Tensor:
    return _added(scores, by_offset).masked_fill(hidden, HIDDEN_SCORE).softmax(-1, dtype=scores.dtype)


def _added(scores: Tensor, by_offset: Tensor | None) -> Tensor:
    return scores if by_offset is None else scores + relative_shift(by_offset)


class SelfAttention(nn.Module):
    def __init__(self, sizes: StackSizes) -> None:
        super().__init__()
        self.heads = sizes.heads
        self.in_proj = Linear(sizes.dim, sizes.heads * sizes.value_dim)
        self.out_proj = starting_at(0.05, Linear(sizes.heads * sizes.value_dim, sizes.dim))

    def forward(self, x: Tensor, weights: Tensor, count: float | None = None, past: Past | None = None) -> Tensor:
        attended = weights @ _by_head(after(past, self.in_proj(x)), self.heads)
        return _WHITEN_ATTENDED(self.out_proj(attended.transpose(1, 2).flatten(2)), count)

    def record(self, tape: Tape, x: Stream, weights: RecordedWeights) -> Tensor:
        projected, layout = tape.branch_off(self.in_proj, x), weights.layout
        sizes = self.heads, projected.size(1) // self.heads
        values = layout.split(tape, projected, *sizes)

        def back(grad: Tensor) -> Tensor:
            attended_grad = layout.split(tape, grad, *sizes)
            weights.add_gradient(attended_grad, values)
            values_grad = torch.bmm(weights.values.mT, attended_grad)
            return layout.merge(tape, values_grad, *sizes, grad, tape.sums(self.in_proj.bias))

        tape.note(back)
        y = tape.linear(self.out_proj, layout.merge(tape, torch.bmm(weights.values, values), *sizes, projected))
        tape.whiten(_WHITEN_ATTENDED, y)
        return y


class NonlinearAttention(nn.Module):
    """The first head's weights average wide, gated values, and the result gates a third projection."""

    def __init__(self, sizes: StackSizes) -> None:
        super().__init__()
        self.width = sizes.gated_dim
        self.in_proj = Linear(sizes.dim, 3 * self.width)
        self.out_proj = starting_at(0.05, Linear(self.width, sizes.dim))

    def forward(self, x: Tensor, weights: Tensor, count: float | None = None, past: Past | None = None) -> Tensor:
        first_head = weights[:, 0]
        if happens(_UNIFORM_WEIGHTS, count):
            seen = (first_head > 0).to(weights.dtype)
            first_head = seen / seen.sum(-1, keepdim=True)
        gate, values, output_gate = self.in_proj(x).split(self.width, dim=2)
        values = _WHITEN_VALUES(values, count) * _BALANCE_GATE(gate, count).tanh()
        return _WHITEN_GATED(self.out_proj(first_head @ after(past, values) * output_gate), count)

    def record(self, tape: Tape, x: Stream, weights: RecordedWeights) -> Tensor:
        first_head, is_uniform = weights.values[: tape.batch], happens(_UNIFORM_WEIGHTS, tape.count)
        if is_uniform:
            seen = (first_head > 0).to(tape.dtype)
            first_head = seen.div_(seen.sum(-1, keepdim=True).clamp_(min=1))  # the padding sees nothing
        projected, width, bias = tape.branch_off(self.in_proj, x), self.width, self.in_proj.bias
        tape.whiten(_WHITEN_VALUES, projected, slice(width, 2 * width))
        tape.balance(_BALANCE_GATE, projected, bias, slice(width))
        padded = weights.layout.padded
        sizes, padded_rows = (width, tape.frames, padded), tape.batch * padded
        values, gated = projected.new_empty(tape.batch, padded, width), tape.matrix(width)
        tape.run("zipformer_gate", padded_rows, *sizes, True, projected, None, values)
        attended = torch.bmm(first_head, values)
        tape.run("zipformer_output_gate", tape.rows, *sizes, projected, attended, gated, tape.spare)

        def back(grad: Tensor) -> Tensor:
            x_grad, attended_grad, sums = torch.empty_like(projected), torch.empty_like(attended), tape.sums(bias)
            fields = projected, attended, grad, x_grad, attended_grad, sums[2 * width :]
            tape.run("zipformer_output_gate_gradient", padded_rows, *sizes, *fields)
            if not is_uniform:
                weights.add_gradient(attended_grad, values)
            grads = torch.bmm(first_head.mT, attended_grad), x_grad
            tape.run("zipformer_gate_gradient", tape.rows, *sizes, True, projected, None, *grads, tape.spare, sums)
            return x_grad

        tape.note(back)
        y = tape.linear(self.out_proj, gated)
        tape.whiten(_WHITEN_GATED, y)
        return y
