"""When the encoders' native kernels run, and how they are called."""

import functools
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from icefall_stable.native import gpu
from icefall_stable.native.library import load_library

GPU_PACK = 8  # the values that a thread of our CUDA kernels reads at once
GPU_ALIGNMENT = 16  # bytes

_GPU_TYPES = (torch.float32, torch.float16, torch.bfloat16)
_KERNEL_TYPES = (torch.float32, torch.int64, torch.bool)
_fused = ContextVar("fused", default=True)


@contextmanager
def holding(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def plain_layers() -> AbstractContextManager[None]:
    """Run models as the plain tensor code in their modules.

    A seed still gives the dropout masks that it gives outside the block, so a training step can be replayed.
    """
    return holding(_fused, False)


def can_rewrite(x: Tensor) -> bool:
    """Whether a layer may use a backward pass of its own. A compiler or an exporter does better with the plain code."""
    return not (is_compiling() or torch.jit.is_tracing()) and _fused.get() and x.numel() > 0


def can_run_natively(x: Tensor) -> bool:
    return suits_kernels(x) and _fused.get() and not torch.is_autocast_enabled("cpu")


def can_run_on_gpu(x: Tensor, *widths: int) -> bool:
    """Whether our CUDA kernels can take `x`, in rows of these widths. They sum in no fixed order."""
    return suits_gpu_kernels(x, *widths) and _fused.get()  # in this order, as a compiler cannot trace the second


def suits_gpu_kernels(x: Tensor, *widths: int) -> bool:
    """The same, but also inside `plain_layers`."""
    return (
        x.is_cuda
        and x.dtype in _GPU_TYPES
        and not (is_compiling() or torch.jit.is_tracing())
        and x.numel() > 0
        and not any(width % GPU_PACK for width in widths)
        and not torch.are_deterministic_algorithms_enabled()
        and _gpu_kernels_work(x.get_device())
    )


def run_on_gpu(name: str, like: Tensor, *fields: gpu.Field) -> None:
    """Queue a kernel of csrc/cuda for the dtype and device of `like`. See `native.gpu.launch`."""
    gpu.launch("model", name, like, *fields)


def aligned(grad: Tensor) -> Tensor:
    """Contiguous, and at an address where the CUDA kernels can load, as a gradient of `torch.cat` may not be."""
    grad = grad.contiguous()
    return grad.clone() if grad.data_ptr() % GPU_ALIGNMENT else grad


def column_sums(x: Tensor) -> Tensor:
    """(..., width) to float32 (width,), where `can_run_on_gpu`. It is a bias's gradient, and torch's is slow."""
    sums = x.new_empty(x.size(-1), dtype=torch.float32)
    run_on_gpu("column_sums", x, x.numel() // x.size(-1), x.size(-1), x, sums)
    return sums


@functools.cache
def _gpu_kernels_work(device: int) -> bool:
    def adds_up() -> bool:
        return column_sums(torch.ones(3, GPU_PACK, device=torch.device("cuda", device))).tolist() == [3] * GPU_PACK

    return gpu.works("model", adds_up)


def suits_kernels(x: Tensor) -> bool:
    if is_compiling() or torch.jit.is_tracing():
        return False
    ordinary = type(x) is Tensor and x.is_cpu and x.dtype == torch.float32 and x.numel() > 0
    return ordinary and load_library("model") is not None


def run_kernel(name: str, *args: Tensor | int | float | None) -> None:
    """Kernels see only addresses, so anything they would misread is refused here."""
    for arg in args:
        if isinstance(arg, Tensor) and not (arg.is_contiguous() and arg.is_cpu and arg.dtype in _KERNEL_TYPES):
            raise TypeError(f"{name} needs contiguous float32 on the CPU, not {arg.dtype} on {arg.device}")
    library = load_library("model")
    assert library is not None
    library.call(name, *args)
