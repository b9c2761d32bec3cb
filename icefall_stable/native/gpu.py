"""Queueing our CUDA kernels. A step makes a thousand such calls and the GPU waits for them, so each does little."""

import struct
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from icefall_stable.native import build, library

Field = Tensor | int | float | None

DTYPE_CODES = {torch.int64: 0, torch.float32: 0, torch.float64: 1, torch.float16: 2, torch.bfloat16: 3}


def launch(part: str, name: str, like: Tensor, *fields: Field) -> None:
    """Fill the struct of entry point `name` with `fields`, and queue it for the dtype, device and stream of `like`.

    Each field has eight bytes: a float is a double, None is a null pointer, and a tensor is its address. That tensor
    must be contiguous. For a kernel that is told the strides, give `data_ptr()`.
    """
    device, layout = like.get_device(), "qqQ"
    values: list[int | float] = [DTYPE_CODES[like.dtype], device, torch._C._cuda_getCurrentRawStream(device)]
    for field in fields:
        if isinstance(field, (int, float)):
            values.append(field)
        elif field is None:
            values.append(0)
        elif field.is_cuda and field.is_contiguous():
            values.append(field.data_ptr())
        else:
            raise TypeError(f"{name} needs contiguous tensors on the GPU, not {field.stride()} on {field.device}")
        layout += "d" if isinstance(field, float) else "q"
    library.open_library(part, build.CUDA).call_packed(name, struct.pack(layout, *values))


def works(part: str, check: Callable[[], bool]) -> bool:
    """Whether the CUDA library of `part` loads and passes `check`. If it does not, the user is told why."""
    try:
        with ThreadPoolExecutor(1) as pool:  # a thread of its own is outside the caller's autocast and dispatch modes
            if pool.submit(check).result():
                return True
        problem = f"the CUDA library of icefall_stable.{part} gives wrong results; {library.REBUILD}"
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        problem = str(error)
    library.notice_once(problem)
    return False
