"""Choosing the back end for a device. Each is checked against the reference before its first use there."""

import functools
import logging
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar

import torch

from icefall_stable.losses.kernels.cuda import CudaKernels
from icefall_stable.losses.kernels.k2_recursion import K2Kernels
from icefall_stable.losses.kernels.native import NativeKernels
from icefall_stable.losses.kernels.reference import Kernels
from icefall_stable.losses.self_check import find_mismatch
from icefall_stable.native import build, library, nvcc

logger = logging.getLogger(__name__)

BACKENDS = ("native", "k2", "torch")  # in the order that `auto` tries them
K2_REMEDY = "install k2's wheel for your torch, from https://k2-fsa.github.io/k2/installation/from_wheels.html"

_chosen: ContextVar[str | Kernels] = ContextVar("loss_backend", default="auto")


class BackendError(RuntimeError):
    """The chosen back end does not work on this device. The message has the cause and the remedy."""


class SelfCheckError(BackendError):
    """A back end is installed, but fails or gives wrong results."""


@contextmanager
def use_backend(name: str | Kernels) -> Iterator[None]:
    """Run the losses that this thread calls inside the block on "auto", "native", "k2" or "torch"."""
    if not isinstance(name, Kernels) and name not in ("auto", *BACKENDS):
        raise ValueError(f"the back end must be auto, {', '.join(BACKENDS)}, not {name!r}")
    token = _chosen.set(name)
    try:
        yield
    finally:
        _chosen.reset(token)


def backend_name(device: torch.device | str) -> str:
    """The back end that the losses use on `device`. Raises BackendError if the chosen one does not work there."""
    return kernels_for(torch.device(device)).name


def kernels_for(device: torch.device) -> Kernels:
    choice = _chosen.get()
    if isinstance(choice, Kernels):
        return choice
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())
    result = _first_working(device) if choice == "auto" else try_backend(choice, device)
    if isinstance(result, BackendError):
        raise BackendError(f"The {choice} loss back end does not work on {device}: {result}; or choose auto.")
    return result


@functools.cache
def try_backend(name: str, device: torch.device) -> Kernels | BackendError:
    """The checked kernels, or why there are none."""
    if name == "torch":
        return Kernels()
    try:
        kernels = _open_native(device) if name == "native" else _open_k2()
    except BackendError as error:
        return error
    try:
        # A thread of its own is outside the caller's autocast and dispatch modes.
        with ThreadPoolExecutor(1) as pool:
            mismatch = pool.submit(find_mismatch, kernels, device).result()
    except (RuntimeError, AssertionError) as error:
        mismatch = str(error)
    if not mismatch:
        return kernels
    remedy = K2_REMEDY if name == "k2" else nvcc.remedy() if device.type == "cuda" else library.REBUILD
    return SelfCheckError(f"its self-check failed ({mismatch}); {remedy}")


@functools.cache
def _first_working(device: torch.device) -> Kernels:
    for name in BACKENDS:
        result = try_backend(name, device)
        if isinstance(result, Kernels):
            break
        if isinstance(result, SelfCheckError):
            logger.error("NOT USING the %s loss back end on %s: %s. Trying the next.", name, device, result)
        elif name == "native":
            library.notice_once(str(result))
    assert isinstance(result, Kernels)
    return result


def _open_native(device: torch.device) -> Kernels:
    if device.type not in ("cpu", "cuda"):
        raise BackendError(f"it has no kernels for {device.type} devices")
    try:
        if device.type == "cuda":
            return CudaKernels(library.open_library("losses", build.CUDA))
        return NativeKernels(library.cpu_library("losses"))
    except library.LibraryError as error:
        raise BackendError(str(error)) from error


def _open_k2() -> Kernels:
    try:
        return K2Kernels()
    except Exception as error:  # a k2 built for another torch fails in many ways
        raise BackendError(f"k2 cannot be imported ({error}); {K2_REMEDY}") from error
