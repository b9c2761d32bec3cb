"""Adam for models with scaled layers: weights are held near a fixed size, and log-scales inside a range."""

import math
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from icefall_stable.native.library import Library, load_library
from icefall_stable.optim.rows import layout_of

_TENSORS_PER_FLAT_COPY = 128  # which bounds the extra memory


class Eve(Optimizer):
    """Adam, with two differences.

    A tensor whose RMS is above `target_rms` first shrinks by `weight_decay` (not multiplied by the learning rate).
    A one-element tensor never shrinks, and is clamped to [`scalar_min`, `scalar_max`]; None turns a bound off.
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.98),
        eps: float = 1e-8,
        weight_decay: float = 1e-3,
        target_rms: float = 0.1,
        scalar_min: float | None = -10.0,
        scalar_max: float | None = 2.0,
    ) -> None:
        low, high = _bounds(scalar_min, scalar_max)
        for holds, rule in (
            (0 <= lr < math.inf, f"lr must be finite and at least 0, not {lr}"),
            (all(0 <= beta < 1 for beta in betas), f"betas must be at least 0 and less than 1, not {betas}"),
            (eps >= 0, f"eps must be at least 0, not {eps}"),
            (0 <= weight_decay <= 0.1, f"weight_decay must be between 0 and 0.1, not {weight_decay}"),
            (0 < target_rms <= 10, f"target_rms must be above 0 and at most 10, not {target_rms}"),
            (low <= high, f"scalar_min ({scalar_min}) must not be above scalar_max ({scalar_max})"),
        ):
            if not holds:
                raise ValueError(rule)
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "target_rms": target_rms}
        super().__init__(params, {**defaults, "scalar_min": scalar_min, "scalar_max": scalar_max})

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load our state or icefall's. The clamp stays as this optimizer was built, whatever the state says."""
        clamps = [{key: group[key] for key in ("scalar_min", "scalar_max")} for group in self.param_groups]
        super().load_state_dict(state_dict)
        for group, clamp in zip(self.param_groups, clamps, strict=True):
            group.update(clamp)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            for (step, *_), tensors in self._count_step(group["params"]).items():
                if _suits_kernel(tensors) and (library := load_library("optim")):
                    _native_update(library, tensors, step, group)
                elif _suits_fused_adam(tensors):
                    _gpu_update(tensors, step, group)
                else:
                    _batched_update(tensors, step, group)
        return loss

    def _count_step(self, params: list[Tensor]) -> dict[tuple[Any, ...], list[tuple[Tensor, ...]]]:
        """(parameter, gradient, first moment, second moment), in batches of one step count, device and type."""
        batches: dict[tuple[Any, ...], list[tuple[Tensor, ...]]] = defaultdict(list)
        for param in params:
            if (grad := param.grad) is None:
                continue
            if grad.is_sparse:
                raise RuntimeError("Eve does not support sparse gradients")
            state = self.state[param]
            if not state:
                state.update(step=0, exp_avg=torch.zeros_like(param), exp_avg_sq=torch.zeros_like(param))
            state["step"] = step = int(state["step"]) + 1
            batches[step, param.device, param.dtype].append((param, grad, state["exp_avg"], state["exp_avg_sq"]))
        return batches


def _bounds(scalar_min: float | None, scalar_max: float | None) -> tuple[float, float]:
    return -math.inf if scalar_min is None else scalar_min, math.inf if scalar_max is None else scalar_max


def _step_size_and_eps(step: int, group: dict[str, Any]) -> tuple[float, float]:
    """With Adam's bias corrections folded in, so that the update is step_size * m / (√v + eps)."""
    beta1, beta2 = group["betas"]
    correction = math.sqrt(1 - beta2**step)
    return group["lr"] * correction / (1 - beta1**step), group["eps"] * correction


def _suits_kernel(tensors: list[tuple[Tensor, ...]]) -> bool:
    first = tensors[0][0]
    if not first.is_cpu or first.dtype != torch.float32:
        return False
    return all(
        tensor.is_contiguous() and tensor.dtype == torch.float32 and tensor.shape == entry[0].shape
        for entry in tensors
        for tensor in entry
    )


def _native_update(library: Library, tensors: list[tuple[Tensor, ...]], step: int, group: dict[str, Any]) -> None:
    table = array("q")
    for entry in tensors:
        table.extend([*map(Tensor.data_ptr, entry), entry[0].numel()])
    settings = (
        *group["betas"],
        *_step_size_and_eps(step, group),
        group["weight_decay"],
        group["target_rms"],
        *_bounds(group["scalar_min"], group["scalar_max"]),
    )
    library.call("eve_step", torch.frombuffer(table, dtype=torch.int64), len(tensors), *map(float, settings))


def _suits_fused_adam(tensors: list[tuple[Tensor, ...]]) -> bool:
    first = tensors[0][0]
    if not first.is_cuda or first.dtype != torch.float32 or torch.__version__ < "2.4":
        return False
    return all(tensor.is_contiguous() for entry in tensors for tensor in entry)


def _gpu_update(tensors: list[tuple[Tensor, ...]], step: int, group: dict[str, Any]) -> None:
    """The decay on flat copies, then torch's fused Adam, which reads and writes each tensor once."""
    params, grads, means, squares = map(list, zip(*tensors, strict=True))
    scalars, large = ([param for param in params if (param.numel() == 1) == single] for single in (True, False))
    for start in range(0, len(large) if group["weight_decay"] else 0, _TENSORS_PER_FLAT_COPY):
        some = large[start : start + _TENSORS_PER_FLAT_COPY]
        layout = layout_of(tuple(param.shape for param in some), some[0].device)
        rows = layout.pack(some)
        rows.mul_(layout.spread(layout.sums(rows.square()) > layout.sizes * group["target_rms"] ** 2))
        torch._foreach_add_(some, layout.unpack(rows), alpha=-group["weight_decay"])

    steps = [torch.full((), float(step), device=params[0].device)] * len(params)
    settings = dict(zip(("beta1", "beta2"), group["betas"], strict=True), lr=group["lr"], eps=group["eps"])
    torch._fused_adam_(
        params, grads, means, squares, [], steps, **settings, weight_decay=0.0, amsgrad=False, maximize=False
    )
    if scalars and group["scalar_min"] is not None:
        torch._foreach_clamp_min_(scalars, group["scalar_min"])
    if scalars and group["scalar_max"] is not None:
        torch._foreach_clamp_max_(scalars, group["scalar_max"])


def _batched_update(tensors: list[tuple[Tensor, ...]], step: int, group: dict[str, Any]) -> None:
    """One step in tensor code. The number of kernels depends on the number of shapes, and nothing waits for them."""
    params, grads, means, squares = map(list, zip(*tensors, strict=True))
    beta1, beta2 = group["betas"]
    torch._foreach_mul_(means, beta1)
    torch._foreach_add_(means, grads, alpha=1 - beta1)
    torch._foreach_mul_(squares, beta2)
    torch._foreach_addcmul_(squares, grads, grads, value=1 - beta2)

    by_shape = defaultdict(list)
    for param in params:
        by_shape[param.shape].append(param)
    for shape, alike in by_shape.items():
        if shape.numel() > 1:
            _shrink_large(alike, group["weight_decay"], group["target_rms"])

    step_size, eps = _step_size_and_eps(step, group)
    denominators = torch._foreach_sqrt(squares)
    torch._foreach_add_(denominators, eps)
    torch._foreach_addcdiv_(params, means, denominators, value=-step_size)

    for shape, alike in by_shape.items():
        if shape.numel() == 1:
            clamped = torch.stack(alike).clamp_(*_bounds(group["scalar_min"], group["scalar_max"]))
            torch._foreach_zero_(alike)  # old versions of torch have no batched copy or clamp
            torch._foreach_add_(alike, clamped.unbind())


def _shrink_large(alike: list[Tensor], weight_decay: float, target_rms: float) -> None:
    stacked = torch.stack(alike)
    rows = stacked.view(len(alike), -1)
    rows.mul_(rows.norm(dim=1, keepdim=True) > target_rms * math.sqrt(rows.size(1)))
    torch._foreach_add_(alike, stacked.unbind(), alpha=-weight_decay)
