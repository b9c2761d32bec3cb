"""Adam for models with scaled layers: weights are held near a fixed size, and log-scales inside a range."""

import math
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from icefall_stable.native.library import Library, load_library
from icefall_stable.optim.lists import TensorTable, addresses, suit_table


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
                elif suit_table(list(chain.from_iterable(tensors))) and _sizes_agree(tensors):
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
    is_plain = all(tensor.is_contiguous() and tensor.dtype == torch.float32 for entry in tensors for tensor in entry)
    return is_plain and _sizes_agree(tensors)


def _sizes_agree(tensors: list[tuple[Tensor, ...]]) -> bool:
    """A loaded state may have any shapes, and a kernel sees only addresses."""
    return all(param.shape == mean.shape == square.shape for param, _, mean, square in tensors)


def _native_update(library: Library, tensors: list[tuple[Tensor, ...]], step: int, group: dict[str, Any]) -> None:
    table = array("q")
    for entry in tensors:
        table.extend([*map(Tensor.data_ptr, entry), entry[0].numel()])
    library.call("eve_step", torch.frombuffer(table, dtype=torch.int64), len(tensors), *_kernel_settings(step, group))


def _gpu_update(tensors: list[tuple[Tensor, ...]], step: int, group: dict[str, Any]) -> None:
    params, *others = zip(*tensors, strict=True)
    table = TensorTable(params, *map(addresses, others))
    table.run("eve_step", table.sums(), *_kernel_settings(step, group))


def _kernel_settings(step: int, group: dict[str, Any]) -> list[float]:
    decay, bounds = (group["weight_decay"], group["target_rms"]), _bounds(group["scalar_min"], group["scalar_max"])
    return [*map(float, (*group["betas"], *_step_size_and_eps(step, group), *decay, *bounds))]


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
