"""The weights that a layer's products read on a GPU: rounded, stacked and with their adapters added, in one launch.

An adapted layer then costs the three products of a trained one. Kept apart, its low-rank factors take nine, whose
launches and passes over the activations cost more than the full gradient that they avoid.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._utils import _unflatten_dense_tensors
from torch.autograd.function import once_differentiable

from icefall_stable.model.fast_paths import run_on_gpu

_MATRICES = 10  # in a launch, as in csrc/cuda/working_weights.cu


class _Part(NamedTuple):
    """Some rows of a result. Its weight is input `first`, and an adapter's `up` and `down` are the next two."""

    first: int
    rows: int
    width: int
    rank: int = 0
    scale: float = 0.0


def working_dtype() -> torch.dtype:
    return torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled() else torch.float32


def working_weights(groups: Sequence[Sequence[Any]], dtype: torch.dtype) -> list[tuple[Tensor, Tensor | None]]:
    """For each group of float32 linear layers that read the same input, the weight and bias of one that does them all.

    Their sizes are multiples of 8.
    """
    inputs: list[Tensor | None] = []
    plan: list[tuple[tuple[int, ...], list[_Part]]] = []
    chosen: list[Tensor | int | None] = []  # a number stands for that result of the plan
    for group in groups:
        layers = [(layer.weight, layer.bias, vars(layer).get("change")) for layer in group]
        if len(layers) == 1 and dtype == torch.float32 and layers[0][2] is None:
            chosen += layers[0][0].flatten(1), layers[0][1]
            continue
        parts = []
        for weight, _, change in layers:
            rows, width = weight.shape[:2]
            factors = () if change is None else (change.up, change.down)
            parts.append(_Part(len(inputs), rows, width, *((factors[0].size(1), change.scale) if factors else ())))
            inputs += weight, *factors
        rows, has_bias = sum(part.rows for part in parts), any(bias is not None for _, bias, _ in layers)
        chosen += len(plan), len(plan) + 1 if has_bias else None
        plan.append(((rows, width), parts))
        if has_bias:
            plan.append(((rows,), [_Part(len(inputs) + index, 1, part.rows) for index, part in enumerate(parts)]))
            inputs += (bias for _, bias, _ in layers)
    made = _Merge.apply(dtype, plan, *inputs) if plan else ()
    found: list[Any] = [made[one] if isinstance(one, int) else one for one in chosen]
    return list(zip(found[::2], found[1::2], strict=True))


class _Merge(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, dtype: torch.dtype, plan: Any, *inputs: Any) -> tuple[Tensor, ...]:
        results, frozen, table, needs = [], [], [], ctx.needs_input_grad[2:]
        for shape, parts in plan:
            results.append(result := inputs[0].new_empty(shape, dtype=dtype))
            address = result.data_ptr()
            for first, rows, width, rank, scale in parts:
                factors = inputs[first + 1 : first + 3] if rank else (None, None)
                table.append((rows, width, rank, scale, *factors, inputs[first], address))
                address += rows * width * dtype.itemsize
            if not any(needs[parts[0].first : first + (3 if rank else 1)]):
                frozen.append(result)
        _run_table("merge_weights", result, table)
        ctx.plan = plan
        ctx.save_for_backward(*inputs)
        ctx.mark_non_differentiable(*frozen)
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        inputs, needs, adapted = ctx.saved_tensors, ctx.needs_input_grad[2:], []
        results: list[Tensor | None] = [None] * len(inputs)
        for (_, parts), grad in zip(ctx.plan, grads, strict=True):
            if grad is None:
                continue
            grad, start = grad.contiguous(), 0
            for part in parts:
                first, size = part.first, part.rows * part.width
                if needs[first]:
                    results[first] = grad.view(-1)[start : start + size].view_as(inputs[first])
                if part.rank and (needs[first + 1] or needs[first + 2]):
                    adapted.append((part, grad, start))
                start += size
        if adapted:
            factors = [inputs[part.first + which] for part, _, _ in adapted for which in (1, 2)]
            sums, table = _unflatten_dense_tensors(factors[0].new_zeros(sum(map(torch.numel, factors))), factors), []
            for index, ((first, *sizes), grad, start) in enumerate(adapted):
                results[first + 1 : first + 3] = own = sums[2 * index : 2 * index + 2]
                table.append((*sizes, *inputs[first + 1 : first + 3], grad.data_ptr() + start * grad.itemsize, *own))
            _run_table("adapter_gradients", adapted[0][1], table)
        return None, None, *results


def _run_table(name: str, like: Tensor, table: Sequence[tuple[Any, ...]]) -> None:
    for start in range(0, len(table), _MATRICES):
        fields = [field for row in table[start : start + _MATRICES] for field in row]
        run_on_gpu(name, like, *fields, *[0] * (_MATRICES * len(table[0]) - len(fields)))
