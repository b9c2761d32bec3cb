"""The CTC loss."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from icefall_stable.losses.backends import kernels_for
from icefall_stable.losses.inputs import (
    HOST,
    as_floats,
    check_integer,
    check_shape,
    move_together,
    reduce_losses,
    to_device,
    without_autocast,
)
from icefall_stable.losses.kernels.layout import take

Lengths = Tensor | Sequence[int] | int


class _LogSumOfAlignments(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, emissions: Tensor, labels: Tensor, boundary: Tensor) -> Tensor:
        ctx.kernels = kernels_for(emissions.device)
        total, occupancy = ctx.kernels.ctc(emissions, labels, boundary)
        ctx.save_for_backward(occupancy)
        return total.to(emissions.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, total_grad: Tensor) -> Any:
        return ctx.kernels.weigh(ctx.saved_tensors[0], total_grad), None, None


@without_autocast
def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Lengths,
    target_lengths: Lengths,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Tensor:
    """`torch.nn.functional.ctc_loss`, with the true derivative whether or not the input comes from a log-softmax.

    Args:
        log_probs: (T, B, V), or (T, V) for one utterance.
        targets: (B, S) with any padding, or all the transcripts end to end. They must not contain `blank`.
        reduction: "none", "sum", or "mean", which first divides each loss by its target length.
        zero_infinity: count an utterance with no alignment as 0 and not as infinite. Its gradient is 0 either way.

    With `targets` and the lengths on the host, the loss never waits for a GPU.
    """
    if isinstance(log_probs, Tensor) and log_probs.ndim == 2:
        loss = ctc_loss(log_probs[:, None], targets, input_lengths, target_lengths, blank, reduction, zero_infinity)
        return loss.reshape(())
    T, B, V = check_shape("log_probs", log_probs, T=None, B=None, V=None)
    (log_probs,) = as_floats(log_probs=log_probs.transpose(0, 1))
    blank = check_integer("blank", blank, 0, V - 1)
    frames = _read_lengths("input_lengths", input_lengths, B, T)
    tokens = _read_lengths("target_lengths", target_lengths, B, math.inf)
    boundary = to_device([[0, 0, *sizes] for sizes in zip(tokens, frames, strict=True)], HOST).view(B, 4)
    labels = _state_labels(targets, tokens, boundary[:, 2], blank, V)
    boundary, labels = move_together(log_probs.device, boundary=boundary, labels=labels)

    emissions = log_probs.gather(2, labels[:, None].expand(B, T, -1))
    # A NaN at a token that the transcript does not use must not go unnoticed.
    broken = ~(log_probs.detach().amax(2, keepdim=True) < math.inf)
    emissions = emissions + torch.zeros_like(broken, dtype=emissions.dtype).masked_fill_(broken, math.nan)
    losses = -_LogSumOfAlignments.apply(emissions, labels, boundary)
    if zero_infinity:
        losses = losses.masked_fill(losses == math.inf, 0.0)
    return reduce_losses(losses / boundary[:, 2].clamp(min=1) if reduction == "mean" else losses, reduction)


def _read_lengths(name: str, lengths: Lengths, count: int, most: float) -> list[int]:
    values = torch.as_tensor(lengths, device=HOST).flatten().tolist()
    if len(values) != count:
        raise ValueError(f"{name} must have one length for each of the {count} utterances, not {len(values)}")
    return [check_integer(f"{name}[{b}]", value, 0, most) for b, value in enumerate(values)]


def _state_labels(targets: Tensor, host_lengths: list[int], lengths: Tensor, blank: int, vocab_size: int) -> Tensor:
    """(B, 2 S + 1), on the host: blank, token, blank, ..., blank, with blank for padding too."""
    B, S = len(host_lengths), max(host_lengths, default=0)
    flat = isinstance(targets, Tensor) and targets.ndim == 1
    if flat and len(targets) != sum(host_lengths):
        raise ValueError(f"targets has {len(targets)} tokens, but target_lengths add up to {sum(host_lengths)}")
    if not flat and check_shape("targets", targets, B=B, S=None)[1] < S:
        raise ValueError(f"target_lengths go up to {S}, but targets has only {targets.shape[1]} columns")
    (targets,) = move_together(HOST, targets=targets)
    positions = torch.arange(S, device=HOST)
    if flat:
        targets = take(targets, 0, ((lengths.cumsum(0) - lengths)[:, None] + positions).flatten(), blank).view(B, S)
    targets, real = targets[:, :S], positions < lengths[:, None]
    if (real & ((targets < 0) | (targets >= vocab_size) | (targets == blank))).any():
        raise ValueError(f"targets must hold tokens from 0 to {vocab_size - 1} other than blank, which is {blank}")
    labels = lengths.new_full((B, 2 * S + 1), blank)
    labels[:, 1::2] = targets.masked_fill(~real, blank)
    return labels
