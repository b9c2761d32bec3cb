"""Process-wide settings that make training faster, and the opt-in compilation of the encoder's layers."""

import ctypes
import platform

import torch

from icefall_stable.model.transducer import Transducer

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from glibc's malloc.h


def tune_process() -> None:
    """Flush denormals to zero, and keep freed memory for the next step instead of faulting it in again."""
    torch.set_flush_denormal(True)
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
        libc.mallopt(_M_MMAP_MAX, 0)


def compile_layers(model: Transducer) -> None:
    """Compile the Conformer layers in place, once for all batch shapes. State-dict keys do not change."""
    for layer in model.encoder.encoder.layers:
        layer.compile(dynamic=True)
