"""Process-wide settings that make training faster, and the opt-in compilation of the encoder's layers."""

import ctypes
import gc
import logging
import os
import platform
from contextlib import ExitStack

import torch

from icefall_stable.model.fast_paths import can_run_on_gpu
from icefall_stable.model.transducer import Transducer
from icefall_stable.native.library import load_library

logger = logging.getLogger(__name__)

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from glibc's malloc.h


def tune_process() -> ExitStack:
    """Keep freed memory for the next step instead of faulting it in again, and flush denormal numbers to zero.

    Both start at once, as does `tune_gpu`. The end of a `with` block undoes all but what concerns memory.
    """
    keep_few_plans()
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)
        libc.mallopt(_M_MMAP_MAX, 0)
    undo = ExitStack()
    undo.callback(_flush_denormals, bool(torch.tensor(1e-30) * 1e-10 == 0))
    _flush_denormals(True)
    undo.enter_context(tune_gpu())
    return undo


def release_freed_memory() -> None:
    """Hand back what the allocator has kept so far, such as the checkpoint that a run was restored from."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def keep_few_plans() -> None:
    """oneDNN, and torch around it, would keep their code for 1,024 shapes, strewn between the gaps that tensors leave.

    That takes gigabytes over a run, and a batch's layers share far fewer. Both read their limit when they first run.
    """
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, "64")


def one_thread() -> ExitStack:
    """For a host that feeds a GPU. torch's other threads would spin between operators, on the readers' cores."""
    undo = ExitStack()
    undo.callback(torch.set_num_threads, torch.get_num_threads())
    torch.set_num_threads(1)
    return undo


def tune_gpu() -> ExitStack:
    """Let float32 products use tensor cores (TF32), and spare the host, which a fast GPU waits for."""
    undo, backend = ExitStack(), torch.backends.cuda
    if torch.cuda.is_available():
        # cuBLAS takes half a millisecond to choose a kernel for a new shape, and by default remembers only 8,192.
        os.environ.setdefault("CUBLASLT_HEURISTICS_CACHE_CAPACITY", str(1 << 17))
        undo.callback(setattr, backend.matmul, "allow_tf32", backend.matmul.allow_tf32)
        backend.matmul.allow_tf32 = True
        undo.callback(backend.enable_cudnn_sdp, backend.cudnn_sdp_enabled())
        backend.enable_cudnn_sdp(False)  # which plans anew for each shape
        # Every twenty steps or so, Python would take as long as a step to look for garbage among torch's own objects.
        gc.collect()
        gc.freeze()
        undo.callback(gc.unfreeze)
        # A rank has one GPU, so a thread for its backward passes would only cost the host up to a tenth of a step.
        undo.enter_context(torch.autograd.set_multithreading_enabled(False))
    return undo


def compile_layers(model: Transducer) -> None:
    """Compile the encoder's layers in place, once for all batch shapes. State-dict keys do not change."""
    layers = model.encoder.layers_to_compile()
    first = next(model.parameters())
    if can_run_on_gpu(first) or (first.is_cpu and load_library("model")):
        logger.info("--compile has no effect on layers that run in our own kernels, which are faster.")
    for layer in layers:
        layer.compile(dynamic=True)


def uncompile_layers(model: Transducer) -> bool:
    """Go back to the layers as they were. Returns whether any had been compiled."""
    compiled = [layer for layer in model.encoder.repeated_layers() if getattr(layer, "_compiled_call_impl", None)]
    for layer in compiled:
        layer._compiled_call_impl = None
    return bool(compiled)


def is_compiler_failure(error: BaseException) -> bool:
    return type(error).__module__.startswith(("torch._dynamo", "torch._inductor", "triton"))


def _flush_denormals(enabled: bool) -> None:
    torch.set_flush_denormal(enabled)
    if library := load_library("model"):
        library.call("flush_denormals", enabled)
