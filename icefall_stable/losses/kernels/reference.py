"""Every kernel in plain torch: the back end that runs anywhere, and the definition of the others."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from icefall_stable.losses.kernels import reference_bounds, reference_durations, reference_recursions
from icefall_stable.losses.kernels.layout import (
    HALF_DTYPES,
    NEVER,
    PADDING,
    NodeBand,
    NodeOutput,
    Output,
    constrain,
    from_band,
    negligible,
    penalize_delay,
    real_arcs,
    real_frames,
    to_band,
    widest_dtype,
)


class SimpleJoiner(NamedTuple):
    """Arcs `scale * log_softmax(am[t] + lm[s])`, for am (B, T, V), lm (B, S + 1, V) and tokens (B, S + 1)."""

    am: Tensor
    lm: Tensor
    tokens: Tensor
    boundary: Tensor
    blank: int
    regular: bool
    scale: float


class Kernels:
    """With `poison`, the test mode, all scratch and output memory starts as NaN; results must not change."""

    name = "torch"
    reads_half = False  # whether am and lm may come in half precision, which saves their copies in float32

    def __init__(self, poison: bool = False) -> None:
        self.poison = poison

    def runs_ahead(self, device: torch.device) -> bool:
        """Whether the host runs ahead of the kernels, as with a GPU, so that reading a result means waiting."""
        return device.type != "cpu"

    def empty(self, shape: Sequence[int], like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        tensor = like.new_empty(shape, dtype=dtype)
        return tensor.fill_(math.nan if tensor.is_floating_point() else -(2**30)) if self.poison else tensor

    def lattice(
        self, px: Tensor, py: Tensor, begin: Tensor | None, boundary: Tensor, S: int, regular: bool, output: Output
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The log-sum of all paths (B,) in the widest dtype, and `output` shaped like px and py.

        The arcs are a band when `begin` is given. NaN or +inf on a real arc makes all of that utterance's results NaN.
        """
        if begin is not None:
            whole_px, whole_py = from_band(px, py, begin, boundary, S, regular)
            total, px_out, py_out = self.lattice(whole_px, whole_py, None, boundary, S, regular, output)
            return total, to_band(px_out, begin, px.shape[1], 0.0), to_band(py_out, begin, py.shape[1], 0.0)
        masks = real_arcs(px, py, boundary)
        arcs = [x.to(widest_dtype(x.device)).masked_fill(~real, NEVER) for x, real in zip((px, py), masks, strict=True)]
        broken = ~((arcs[0] < math.inf).flatten(1).all(1) & (arcs[1] < math.inf).flatten(1).all(1))[:, None, None]
        token, blank = (x.masked_fill(broken, NEVER) for x in arcs)
        total, *outputs = self.sweep(token, blank, boundary, output)
        least = torch.finfo(px.dtype).tiny
        no_path = (total == NEVER)[:, None, None]
        px_out, py_out = (
            x.masked_fill((x < least) | no_path | ~real, 0.0).masked_fill(broken & real, math.nan).to(px.dtype)
            for x, real in zip(outputs, masks, strict=True)
        )
        return total.masked_fill(broken.flatten(), math.nan), px_out, py_out

    def sweep(self, px: Tensor, py: Tensor, boundary: Tensor, output: Output) -> tuple[Tensor, Tensor, Tensor]:
        """The recursion proper, on a whole lattice with no NaN and with -inf in its padding."""
        return reference_recursions.sweep_lattice(px, py, boundary, output)

    def node_lattice(
        self, token_arcs: Tensor, blank_arcs: Tensor, band: NodeBand, with_gradients: bool
    ) -> tuple[Tensor, Tensor]:
        """The losses (B,) of arcs (N,), and their gradients (2, N), or (2, 0) without."""
        (B, T), boundary, regular = band.begin.shape, band.boundary, band.rnnt_type == "regular"
        arcs = token_arcs.new_full((2, B, band.rows, T), NEVER)
        for plane, values in zip(arcs, (token_arcs, blank_arcs), strict=True):
            plane.view(-1)[band.slots] = values
        px = penalize_delay(constrain(arcs[0], arcs[1], band.rnnt_type), boundary, band.delay_penalty)
        output = Output.OCCUPANCY if with_gradients else Output.TOTAL
        total, px_grad, py_grad = self.lattice(px, arcs[1], band.begin, boundary, band.S, regular, output)
        losses = (-total.to(arcs.dtype)).masked_fill_(boundary[:, 1] == boundary[:, 3], math.inf)
        if not with_gradients:
            return losses, arcs.new_empty(2, 0)
        if band.rnnt_type == "constrained":
            py_grad[:, 1:] += px_grad
            px_grad = F.pad(px_grad, (0, 0, 0, 1))
        occupancy = torch.stack([px_grad, py_grad]).flatten(1).index_select(1, band.slots)
        return losses, torch.threshold_(occupancy, negligible(arcs.dtype), 0.0).neg_()

    def weigh(self, occupancy: Tensor, weights: Tensor, sign: float = 1.0) -> Tensor:
        """occupancy (B, ., .) times sign * weights (B,). A weight of 0 leaves its utterance out: 0 even for NaN."""
        weights, result = sign * weights[:, None, None], self.empty(occupancy.shape, occupancy)
        torch.threshold(occupancy, negligible(occupancy.dtype), 0.0, out=result).mul_(weights)
        if self.runs_ahead(weights.device) or not weights.all():
            result.masked_fill_(weights == 0, 0.0)
        return result

    def weigh_nodes(
        self, arc_grads: Tensor, weights: Tensor, utterances: Tensor, am_rows: Tensor
    ) -> tuple[Tensor, Tensor]:
        """As `weigh`, for gradients (2 + D, N) at nodes; and `am_rows`, with -1 where neither arc has a gradient."""
        weights = weights[utterances]
        arc_grads = (arc_grads * weights).masked_fill_(weights == 0, 0.0)
        return arc_grads, am_rows.masked_fill(~torch.logical_or(*arc_grads[:2]), -1)

    def duration_lattice(
        self, scores: Tensor, boundary: Tensor, durations: Sequence[int], sigma: float, output: NodeOutput
    ) -> tuple[Tensor, Tensor]:
        """The log-sum of all paths (B,) in the widest dtype, and `output`, for scores (B, T, S + 1, 2 + D).

        NaN or +inf at a real node makes that utterance's total and gradient NaN.
        """
        return reference_durations.sweep_durations(scores, boundary, durations, sigma, output)

    def smoothed_arcs(self, joiner: SimpleJoiner, lm_scale: float) -> tuple[Tensor, ...]:
        """px and py, plus `lm_scale * log_softmax(lm[s])`, and then what `smoothed_arcs_grad` needs."""
        if lm_scale == 0:
            return self.simple_arcs(joiner, *[joiner.am.new_zeros(joiner.tokens.shape)] * 2)
        *lm_arcs, lm_normalizer = self.row_arcs(joiner.lm.flatten(0, 1), joiner.tokens.flatten(), joiner.blank)
        return *self.simple_arcs(joiner, *(lm_scale * x.view(joiner.tokens.shape) for x in lm_arcs)), lm_normalizer

    def smoothed_arcs_grad(
        self, joiner: SimpleJoiner, lm_scale: float, saved: Sequence[Tensor], px_grad: Tensor, py_grad: Tensor
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """The gradient of am, and that of lm in one or two terms."""
        am_grad, lm_grad, *offset_grads = self.simple_arcs_grad(joiner, saved[0], px_grad, py_grad)
        if lm_scale == 0:
            return am_grad, lm_grad, None
        lm, tokens = joiner.lm.flatten(0, 1), joiner.tokens.flatten()
        (token_grad, blank_grad), out = (lm_scale * x.flatten() for x in offset_grads), self.empty(lm.shape, lm)
        self.row_arcs_grad(lm, saved[1], None, tokens, joiner.blank, token_grad, blank_grad, out)
        return am_grad, lm_grad, out.view(lm_grad.shape)

    def simple_arcs(
        self, joiner: SimpleJoiner, token_offset: Tensor, blank_offset: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """px and py, plus the offsets (B, S + 1) and -inf in the padding, and what `simple_arcs_grad` needs."""
        am, lm, real = _clean_logits(joiner)
        normalizer = torch.bmm(lm.exp(), am.exp().transpose(1, 2)).log()
        for b, s, t in _underflowed(normalizer, am.shape[2]):
            normalizer[b, s, t] = (am[b, t] + lm[b, s]).logsumexp(1)

        def arcs(tokens: Tensor, offset: Tensor) -> Tensor:
            index = tokens.clamp(min=0)[:, :, None]
            logits = am.transpose(1, 2).gather(1, index.expand_as(normalizer)) + lm.gather(2, index)
            scores = joiner.scale * (logits - normalizer) + offset[:, :, None]
            return scores.masked_fill(~real | (tokens < 0)[:, :, None], NEVER).to(offset.dtype)

        px = arcs(joiner.tokens, token_offset)[:, :-1]
        px = torch.cat([px, px.new_full((*px.shape[:2], int(joiner.regular)), NEVER)], dim=2)
        return px, arcs(torch.full_like(joiner.tokens, joiner.blank), blank_offset), normalizer

    def simple_arcs_grad(
        self, joiner: SimpleJoiner, normalizer: Tensor, px_grad: Tensor, py_grad: Tensor
    ) -> tuple[Tensor, ...]:
        """The gradients of am, lm and the two offsets."""
        am, lm, real = _clean_logits(joiner)
        blank_grad = py_grad.to(am.dtype).masked_fill(~real, 0.0)
        token_grad = torch.zeros_like(blank_grad)
        token_grad[:, :-1] = px_grad[:, :, : am.shape[1]]
        token_grad.masked_fill_(~real | (joiner.tokens < 0)[:, :, None], 0.0)
        node_grad = token_grad + blank_grad

        # d log_softmax(x)[k] / dx = onehot(k) - softmax(x), and softmax = exp(am) exp(lm) / exp(normalizer).
        weights = (node_grad * (-normalizer).exp()).masked_fill(normalizer < _least_log_sum(am.dtype), 0.0)
        am_grad = -am.exp() * torch.bmm(weights.transpose(1, 2), lm.exp())
        lm_grad = -lm.exp() * torch.bmm(weights, am.exp())
        for b, s, t in _underflowed(normalizer, am.shape[2]):
            grad = -node_grad[b, s, t, None] * (am[b, t] + lm[b, s]).softmax(1)
            am_grad.index_put_((b, t), grad, accumulate=True)
            lm_grad.index_put_((b, s), grad, accumulate=True)
        for tokens, grad in ((joiner.tokens, token_grad), (torch.full_like(joiner.tokens, joiner.blank), blank_grad)):
            index = tokens.clamp(min=0)[:, :, None]
            am_grad.transpose(1, 2).scatter_add_(1, index.expand_as(grad), grad)
            lm_grad.scatter_add_(2, index, grad.sum(2, keepdim=True))

        # An utterance that is left out of the loss keeps a zero gradient, even if it holds NaN.
        used = real & ((token_grad != 0) | (blank_grad != 0))
        am_grad = joiner.scale * am_grad.masked_fill(~used.any(1)[:, :, None], 0.0)
        lm_grad = joiner.scale * lm_grad.masked_fill(~used.any(2)[:, :, None], 0.0)
        return tuple(x.to(py_grad.dtype) for x in (am_grad, lm_grad, token_grad.sum(2), blank_grad.sum(2)))

    def band_nodes(
        self, begin: Tensor, tokens: Tensor, boundary: Tensor, starts: Tensor, widths: Tensor, max_width: int, N: int
    ) -> tuple[Tensor, ...]:
        """The tensors (N,) of `joiner.Nodes`. Utterance b has `widths[b]` nodes a frame, from node `starts[b]` on."""
        T, nodes = begin.shape[1], torch.arange(N, device=begin.device)
        b = torch.searchsorted(starts, nodes, right=True) - 1
        index, width = nodes - starts[b], widths[b]
        rows, frames = index % width, torch.div(index, width, rounding_mode="floor") + boundary[b, 1]
        am_rows = b * T + frames
        lm_rows = b * tokens.shape[1] + begin.flatten()[am_rows] + rows
        tokens = tokens.flatten()[lm_rows]
        return b, am_rows.masked_fill(tokens == PADDING, -1), lm_rows, tokens, (b * max_width + rows) * T + frames

    # The next five kernels surround the joiner's matrix products, whose operands and results may be in half precision.

    def output_layer(self, weight: Tensor, bias: Tensor, rows: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """weight (V, J) and bias (V,) in `dtype`, padded to `rows` tokens with impossible ones."""
        weight, bias, extra = weight.to(dtype), bias.to(dtype), rows - len(bias)
        return (F.pad(weight, (0, 0, 0, extra)), F.pad(bias, (0, extra), value=NEVER)) if extra else (weight, bias)

    def row_arcs(self, logits: Tensor, tokens: Tensor, blank: int) -> tuple[Tensor, Tensor, Tensor]:
        """log_softmax(logits (N, V)) at `tokens` (N,) and at blank, and each row's (largest logit, 1 / sum of exp)."""
        logits = _widen(logits)
        peak = logits.amax(1)
        sums = (logits - peak[:, None]).exp_().sum(1)
        token_arcs = logits.gather(1, tokens.clamp(min=0)[:, None]).squeeze(1) - peak - sums.log()
        blank_arcs = logits[:, blank] - peak - sums.log()
        normalizer = torch.stack([peak, 1 / sums], dim=1)
        return token_arcs.masked_fill(tokens < 0, NEVER), blank_arcs.masked_fill(tokens == PADDING, NEVER), normalizer

    def row_arcs_grad(
        self,
        logits: Tensor,
        normalizer: Tensor,
        source: Tensor | None,
        tokens: Tensor,
        blank: int,
        token_grad: Tensor,
        blank_grad: Tensor,
        out: Tensor,
        sums: Tensor | None = None,
    ) -> None:
        """Write the gradient of the rows `source` of `logits` (None for all) to `out`, which may be `logits`.

        Its rows are also added to `sums` (V,).
        """
        if source is not None:
            logits, normalizer = logits[source], normalizer[source]
        token_grad, blank_grad = token_grad.masked_fill(tokens < 0, 0.0), blank_grad.masked_fill(tokens == PADDING, 0.0)
        grad = torch.sub(_widen(logits), normalizer[:, :1], out=None if out.dtype in HALF_DTYPES else out).exp_()
        grad.masked_fill_(grad < negligible(grad.dtype) ** 2, 0.0)  # denormal numbers would slow the next product
        grad.mul_(-(token_grad + blank_grad)[:, None] * normalizer[:, 1:])
        grad.scatter_add_(1, tokens.clamp(min=0)[:, None], token_grad[:, None])
        grad[:, blank] += blank_grad
        out.copy_(grad.masked_fill_(((token_grad == 0) & (blank_grad == 0))[:, None], 0.0))
        if sums is not None:
            sums += out.sum(0, dtype=sums.dtype)

    def joiner_hidden(
        self, am: Tensor, lm: Tensor, am_rows: Tensor, lm_rows: Tensor, out: Tensor, activation: str
    ) -> None:
        """out[n] = activation(am[am_rows[n]] + lm[lm_rows[n]]), or 0 where am_rows[n] is negative."""
        sums = torch.index_select(am, 0, am_rows.clamp(min=0), out=None if out.dtype in HALF_DTYPES else out)
        sums.add_(lm.index_select(0, lm_rows)).masked_fill_((am_rows < 0)[:, None], 0.0)
        out.copy_(sums.tanh_() if activation == "tanh" else sums.relu_())

    def joiner_hidden_grad(
        self,
        hidden: Tensor,
        hidden_grad: Tensor,
        am_rows: Tensor,
        lm_rows: Tensor,
        am_grad: Tensor,
        lm_grad: Tensor,
        activation: str,
    ) -> None:
        """Add the gradient of `joiner_hidden` to `am_grad` and `lm_grad`."""
        hidden, grad = _widen(hidden), _widen(hidden_grad)
        grad = grad * (1 - hidden * hidden) if activation == "tanh" else grad.masked_fill(hidden <= 0, 0.0)
        grad.masked_fill_((am_rows < 0)[:, None], 0.0)
        am_grad.index_add_(0, am_rows.clamp(min=0), grad)
        lm_grad.index_add_(0, lm_rows, grad)

    def window_bounds(
        self, px_grad: Tensor, py_grad: Tensor, boundary: Tensor, widths: Tensor, max_width: int, legacy: bool
    ) -> Tensor:
        """`begin` (B, T) from each frame's best window of occupancy, for bands of `widths` (B,)."""
        return reference_bounds.best_windows(px_grad, py_grad, boundary, widths, max_width, legacy)

    def search_bounds(
        self, token_share: Tensor, blank_share: Tensor, boundary: Tensor, widths: Tensor, max_width: int, rnnt_type: str
    ) -> Tensor:
        """`begin` (B, T) chosen over all frames jointly, from the recursion's SHARES."""
        return reference_bounds.search(token_share, blank_share, boundary, widths, max_width, rnnt_type)

    def ctc(self, emissions: Tensor, labels: Tensor, boundary: Tensor) -> tuple[Tensor, Tensor]:
        """The log-sum of all paths (B,) and the occupancy of `emissions` (B, T, L), for states with `labels` (B, L)."""
        return reference_recursions.sweep_ctc(emissions, labels, boundary)


def _widen(values: Tensor) -> Tensor:
    return values.float() if values.dtype in HALF_DTYPES else values


def _clean_logits(joiner: SimpleJoiner) -> tuple[Tensor, Tensor, Tensor]:
    """The log-softmax of am and of lm, in the widest dtype and with clean padding; and the real nodes (B, S + 1, T)."""
    frames, positions = real_frames(joiner.boundary, joiner.am.shape[1]), joiner.tokens != PADDING
    am, lm = (
        F.log_softmax(x.to(widest_dtype(x.device)).masked_fill(~real[:, :, None], 0.0), dim=2)
        for x, real in ((joiner.am, frames), (joiner.lm, positions))
    )
    return am, lm, positions[:, :, None] & frames[:, None]


def _least_log_sum(dtype: torch.dtype) -> float:
    return math.log(torch.finfo(dtype).tiny) / 2


def _underflowed(normalizer: Tensor, vocab_size: int) -> Iterator[tuple[Tensor, ...]]:
    """Indices (b, s, t), a few at a time, of nodes where am and lm disagree too much for a product of exponentials."""
    for nodes in (normalizer < _least_log_sum(normalizer.dtype)).nonzero().split(2**22 // vocab_size + 1):
        yield nodes.unbind(1)
