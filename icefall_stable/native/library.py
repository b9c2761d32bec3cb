"""Loading and calling the native libraries, which the install has compiled."""

import ctypes
import functools
import logging
import os
from pathlib import Path
from typing import Any

import torch

from icefall_stable.native import build, nvcc

logger = logging.getLogger(__name__)

REBUILD = "install icefall_stable again (in a checkout: `python setup.py build_ext --inplace`)"
LEVEL_VARIABLE = "ICEFALL_STABLE_VECTOR_LEVEL"


class LibraryError(RuntimeError):
    """A native library is missing or cannot be loaded."""


class Library:
    """A C library whose functions take pointers, `int64_t` and `double`, and return 0 for success."""

    def __init__(self, path: Path, level: str) -> None:
        self.level = level
        try:
            # torch is already loaded, so the library binds to torch's OpenMP runtime and shares its threads.
            self.handle = ctypes.CDLL(str(path))
        except OSError as error:
            raise LibraryError(f"{error}; {REBUILD}") from error
        self.handle.describe_status.restype = ctypes.c_char_p

    def call(self, name: str, *args: torch.Tensor | int | float | None) -> None:
        """Call `name`. A tensor becomes its data pointer, so the caller answers for its dtype and strides."""
        if self.level != build.CUDA:
            self.handle.set_thread_count(torch.get_num_threads())
        self._check(name, getattr(self.handle, name)(*map(_to_c, args)))

    def call_packed(self, name: str, struct: bytes) -> None:
        """Call an entry point that takes a struct and its size, at a fraction of the cost of `call`."""
        self._check(name, getattr(self.handle, name)(struct, ctypes.c_int64(len(struct))))

    def _check(self, name: str, status: int) -> None:
        if status:
            raise RuntimeError(f"native function {name}: {self.handle.describe_status(status).decode()}")


def _to_c(value: torch.Tensor | int | float | None) -> Any:
    if isinstance(value, torch.Tensor):
        return ctypes.c_void_p(value.data_ptr())
    if isinstance(value, float):
        return ctypes.c_double(value)
    return None if value is None else ctypes.c_int64(value)


@functools.cache
def open_library(part: str, level: str) -> Library:
    path = build.library_path(part, level)
    if not path.exists():
        stale = any(path.parent.glob(f"{level}-*.so"))
        state = "is older than its sources" if stale else "was not built"
        if level == build.CUDA:
            raise LibraryError(f"the CUDA library of icefall_stable.{part} {state}; {nvcc.remedy()}")
        raise LibraryError(f"the C++ library of icefall_stable.{part} {state}; with a C++ compiler, {REBUILD}")
    return Library(path, level)


def usable_levels(part: str) -> list[str]:
    """The vector levels that this processor can run, widest last."""
    return build.vector_levels()[: open_library(part, "generic").handle.vector_level() + 1]


def cpu_library(part: str) -> Library:
    """The widest build of `part` that runs here, up to the level that the environment names. Raises LibraryError."""
    levels = usable_levels(part)
    if (limit := os.environ.get(LEVEL_VARIABLE)) in levels:
        levels = levels[: levels.index(limit) + 1]
    return open_library(part, next(level for level in reversed(levels) if build.library_path(part, level).exists()))


@functools.cache
def load_library(part: str) -> Library | None:
    """`cpu_library`, or None when there is none. The caller then takes its plain-torch path."""
    try:
        return cpu_library(part)
    except LibraryError as error:
        notice_once(str(error))
        return None


_noticed = False


def notice_once(reason: str) -> None:
    """Say that slower code is running. The parts are built together, so the first notice speaks for all."""
    global _noticed
    if not _noticed:
        _noticed = True
        logger.warning("Running slower code without the native extension: %s.", reason)
