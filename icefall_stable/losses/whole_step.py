"""`transducer_losses` for a usual training step on a GPU, with the least work for the host.

With a few hundred tokens, Python needs twice the kernels' time to check the arguments, allocate each result and queue
the kernels one by one. Here the CUDA library does all that lies between two matrix products in one call
(csrc/cuda/whole_step.h), with the same kernels. Any other step, and any with a wrong argument, goes the general way.
"""

import ctypes
import struct
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from icefall_stable.losses import joiner
from icefall_stable.losses.backends import kernels_for
from icefall_stable.losses.inputs import HOST
from icefall_stable.losses.kernels.cuda import CudaKernels
from icefall_stable.losses.kernels.layout import ACTIVATIONS, HALF_DTYPES, negligible, rounding_noise
from icefall_stable.losses.simple import LEAST_SCALE
from icefall_stable.native.precision import write_exact_products

_STEP = struct.Struct("11q4d9q")
_StepMemory = ctypes.c_int64 * (_STEP.size // 8)


class Settings(NamedTuple):
    """Arguments of `transducer_losses`, not yet checked."""

    blank: int
    s_range: int
    bounds: str
    rnnt_type: str
    lm_only_scale: float
    activation: str
    product_dtype: torch.dtype | None


class _Plan(NamedTuple):
    kernels: CudaKernels
    settings: Settings
    sizes: tuple[int, ...]  # a StepSizes
    table: Tensor  # a StepTable
    work_bytes: int


class _State(NamedTuple):
    """What the forward pass leaves to the backward pass, which overwrites it."""

    memory: Any  # a Step, which has the addresses of the next eight
    simple_am: Tensor
    simple_lm: Tensor
    work: Tensor
    am_exp: Tensor
    lm_exp: Tensor
    py: Tensor
    hidden: Tensor
    logits: Tensor
    padded_weight: Tensor


def _is_usual(inputs: tuple[Any, ...], symbols: Any, boundary: Any, settings: Settings) -> bool:
    """Whether all inputs are trained, the integers are on the host, and all shapes, dtypes and settings are right."""
    if not all(isinstance(x, Tensor) for x in (*inputs, symbols, boundary)) or not torch.is_grad_enabled():
        return False
    am, weight = inputs[2], inputs[4]
    if (am.ndim, symbols.ndim, weight.ndim) != (3, 2, 2):
        return False
    (B, T, J), S, V, dtype, device = am.shape, symbols.shape[1], weight.shape[0], am.dtype, am.device
    wide = torch.float64 if dtype == torch.float64 else torch.float32
    shapes = [(B, T, V), (B, S + 1, V), (B, T, J), (B, S + 1, J), (V, J), (V,)]
    blank, s_range, bounds, rnnt_type, lm_only_scale, activation, product_dtype = settings
    return (
        [x.shape for x in inputs] == shapes
        and [x.dtype for x in inputs] == [dtype] * 4 + [wide] * 2
        and all(x.requires_grad and x.device == device for x in inputs)
        and (symbols.shape[0], boundary.shape) == (B, (B, 4))
        and all((x.dtype, x.device) == (torch.int64, HOST) for x in (symbols, boundary))
        and min(B, T, J, S) > 0
        and dtype in (wide, *HALF_DTYPES)
        and dtype == (product_dtype or wide)
        and (type(blank), type(s_range)) == (int, int)
        and 0 <= blank < V
        and s_range > 0
        and 0 <= lm_only_scale <= 1
        and bounds in ("paper", "legacy")
        and rnnt_type in ("regular", "modified")
        and activation in ACTIVATIONS
    )


def _plan(
    kernels: CudaKernels, am: Tensor, V: int, symbols: Tensor, boundary: Tensor, settings: Settings
) -> _Plan | None:
    """None if an integer is out of range, or the nodes' logits do not fit in the working memory."""
    (B, T, J), S, padded = am.shape, symbols.shape[1], V + -V % joiner.ROW_MULTIPLE
    sizes = (B, S, T, V, J, padded, settings.rnnt_type == "regular")
    table = torch.empty(B * (S + 8) + 1, dtype=torch.int64, device=HOST, pin_memory=am.is_cuda)
    results = (ctypes.c_int64 * 3)()
    fields = (boundary.data_ptr(), symbols.data_ptr(), *sizes, min(settings.s_range, S + 1), am.dtype == torch.float64)
    kernels.library.call_packed("step_plan", struct.pack("13q", *fields, table.data_ptr(), ctypes.addressof(results)))
    N, max_width, work_bytes = results
    if not 0 < N <= joiner.chunk_nodes(padded + 2 * J, am.dtype, am.device):
        return None
    return _Plan(kernels, settings, (*sizes, N, max_width), table.to(am.device, non_blocking=True), work_bytes)


def _allocator(kernels: CudaKernels, like: Tensor) -> Callable[..., Tensor]:
    """`kernels.empty` for the device and dtype of `like`, from sizes. Outside the test mode it costs no Python."""
    if kernels.poison:
        return lambda *sizes: kernels.empty(sizes, like)
    return partial(torch.empty, dtype=like.dtype, device=like.device)


def _forward(plan: _Plan, *inputs: Tensor) -> tuple[_State, tuple[Tensor, ...]]:
    (simple_am, simple_lm, am, lm, weight, bias), (kernels, settings, sizes, table, work_bytes) = inputs, plan
    (B, S, T, V, J, padded, regular, N, _), dtype = sizes, weight.dtype
    wide, stored = _allocator(kernels, weight), _allocator(kernels, am)
    work, am_exp, lm_exp = wide(work_bytes // weight.element_size()), wide(B, T, V), wide(B, S + 1, V)
    py, hidden, logits = wide(B, S + 1, T), stored(N, J), stored(N, padded)
    padded_weight, padded_bias = stored(padded, J), stored(padded)
    lm_scale = float(settings.lm_only_scale)
    numbers = (max(1 - lm_scale, LEAST_SCALE), lm_scale, torch.finfo(dtype).tiny, negligible(dtype))
    addresses = [x.data_ptr() for x in (simple_am, simple_lm, table, work, am_exp, lm_exp, py, hidden, logits)]
    packed = _STEP.pack(*sizes, settings.blank, ACTIVATIONS.index(settings.activation), *numbers, *addresses)
    memory = _StepMemory.from_buffer_copy(packed)
    step = ctypes.addressof(memory)

    kernels.launch("step_factors", am, step, weight, bias, padded_weight, padded_bias)
    write_exact_products((lm_exp, am_exp.mT, py))
    simple, pruned, px_grad, py_grad = wide(B), wide(B), wide(B, S, T + regular), wide(B, S + 1, T)
    begin = kernels.empty((B, T), table)
    bounds = (settings.bounds == "legacy", rounding_noise(dtype))
    kernels.launch("step_band", am, step, am, lm, *bounds, simple, px_grad, py_grad, begin)
    torch.addmm(padded_bias, hidden, padded_weight.t(), out=logits)
    kernels.launch("step_pruned", am, step, begin, pruned)
    state = _State(memory, simple_am, simple_lm, work, am_exp, lm_exp, py, hidden, logits, padded_weight)
    return state, (simple, pruned, px_grad, py_grad, begin)


def _backward(ctx: Any, *loss_grads: Tensor | None) -> tuple[Tensor | None, ...]:
    (px_grad, py_grad, *inputs), kernels, (B, S, T, V, J, _, _, N, _) = (
        ctx.saved_tensors,
        ctx.plan.kernels,
        ctx.plan.sizes,
    )
    state, ctx.state = ctx.state or _forward(ctx.plan, *inputs)[0], None  # a second pass computes its own
    memory, *held, am_exp, lm_exp, weights, hidden, logits_grad, padded_weight = state
    step, given = ctypes.addressof(memory), [py_grad.new_zeros(B) if x is None else x for x in loss_grads]
    strided = [x.data_ptr() for x in given] + [x.stride(0) for x in given]
    kernels.launch("step_weights", hidden, step, px_grad, py_grad, *strided)

    wide, stored = _allocator(kernels, am_exp), _allocator(kernels, hidden)
    hidden_grad = torch.mm(logits_grad, padded_weight, out=stored(N, J))
    weight_product = torch.mm(logits_grad.t(), hidden, out=padded_weight)
    del state, logits_grad  # the next products may have its memory
    products = wide(B, T, V), wide(B, S + 1, V)
    write_exact_products((weights.mT, lm_exp, products[0]), (weights, am_exp, products[1]))
    simple_grads = products if hidden.dtype == am_exp.dtype else (stored(B, T, V), stored(B, S + 1, V))
    gradients = (*simple_grads, stored(B, T, J), stored(B, S + 1, J), wide(V, J), wide(V))
    kernels.launch("step_gradients", hidden, step, *products, hidden_grad, weight_product, *gradients)
    del held  # which the kernels read by address
    return None, *gradients


class _WholeStep(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: _Plan, *inputs: Tensor) -> Any:
        ctx.plan, (ctx.state, outputs) = plan, _forward(plan, *inputs)
        ctx.save_for_backward(*outputs[2:4], *inputs)
        ctx.mark_non_differentiable(*outputs[2:])
        ctx.set_materialize_grads(False)
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        return (once_differentiable(_backward) if torch.is_grad_enabled() else _backward)(ctx, *grads[:2])


def whole_step(inputs: tuple[Any, ...], symbols: Any, boundary: Any, settings: Settings) -> tuple[Tensor, ...] | None:
    """The fields of `TransducerLosses`, from its six floating-point inputs, or None if this is no usual step."""
    am = inputs[2]
    kernels = kernels_for(am.device) if isinstance(am, Tensor) else None
    if not isinstance(kernels, CudaKernels) or torch.are_deterministic_algorithms_enabled():
        return None
    if not _is_usual(inputs, symbols, boundary, settings):
        return None
    plan = _plan(kernels, am, inputs[4].shape[0], symbols.contiguous(), boundary.contiguous(), settings)
    if plan is None:
        return None
    return *_WholeStep.apply(plan, *[x.contiguous() for x in inputs]), plan.table[: plan.sizes[0]]
