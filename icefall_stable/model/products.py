"""Linear layers for large published encoders, whose products are nearly all of their time."""

import functools
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any, TypeVar, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from icefall_stable.model.fast_paths import can_run_natively

# torch gives float32 products to MKL, which uses AVX-512 only on Intel's processors. oneDNN uses it on AMD's too.
ONE_DNN_HELPS = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
# Without these instructions, bfloat16 products are slower than float32 ones.
HAS_BFLOAT16 = ONE_DNN_HELPS and torch.cpu._is_avx512_bf16_supported()

_Forward = TypeVar("_Forward", bound=Callable[..., Any])
_switching = threading.RLock()  # the setting is the process's, and a server has several threads


def with_tf32(forward: _Forward) -> _Forward:
    """For a method whose first argument is the input: inference on a GPU uses tensor cores, as training does."""

    @functools.wraps(forward)
    def run(self: Any, x: Tensor, *arguments: Any, **options: Any) -> Any:
        if not x.is_cuda or torch.is_grad_enabled():
            return forward(self, x, *arguments, **options)
        with _switching, ExitStack() as undo:
            with suppress(RuntimeError):  # torch's answer once the program has chosen by its newer switch
                if not (matmul := torch.backends.cuda.matmul).allow_tf32:
                    matmul.allow_tf32 = True
                    undo.callback(setattr, matmul, "allow_tf32", False)
            return forward(self, x, *arguments, **options)

    return cast(_Forward, run)


class Product(nn.Linear):
    """torch's layer, left uninitialised. With `kernel_axes`, its weight has the shape of a pointwise convolution's."""

    def __init__(self, in_features: int, out_features: int, bias: bool = True, kernel_axes: int = 0) -> None:
        super().__init__(in_features, out_features, bias)
        self.weight = nn.Parameter(torch.empty(out_features, in_features, *[1] * kernel_axes))

    def reset_parameters(self) -> None:
        """The published weights take their place, so the memory is never touched."""

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight.flatten(1), self.bias)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, by the fastest library in both passes. The arithmetic stays float32."""
    if not (ONE_DNN_HELPS and can_run_natively(x)):
        return F.linear(x, weight, bias)
    product = _OneDnnLinear.apply if torch.is_grad_enabled() else _product
    return product(x.reshape(-1, x.size(-1)), weight, bias).unflatten(0, x.shape[:-1])


def _product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


class _OneDnnLinear(torch.autograd.Function):
    """Under a frozen weight it keeps nothing of its input for the backward pass."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(x if context.needs_input_grad[1] else None, weight)
        return _product(x, weight, bias)

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (for_x, for_weight, for_bias) = context.saved_tensors, context.needs_input_grad
        return (
            _product(grad, weight.T) if for_x else None,
            _product(grad.T, x.T) if for_weight else None,
            grad.sum(dim=0) if for_bias else None,
        )
