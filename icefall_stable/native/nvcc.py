"""Choosing a CUDA compiler that suits the driver and the GPUs, and the architectures that it builds for."""

import functools
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from icefall_stable.native import driver

VARIABLE = "ICEFALL_STABLE_CUDA"
INSTALL = f"`{VARIABLE}=yes pip install .`"
# Code from CUDA 13.0 runs under every driver for CUDA 13. The wheels for CUDA 12 have no nvcc, only its assembler.
WHEELS = "cuda-toolkit[nvcc,cccl]==13.0.*"
_WHEELS_CUDA, _WHEELS_OLDEST_ARCHITECTURE, _WHEELS_FOLDER = 13, 75, "nvidia/cu13"
_OLDEST_BY_DEFAULT = 70


class Nvcc(NamedTuple):
    path: str
    version: tuple[int, int]
    architectures: tuple[int, ...]  # all that it knows, in order

    def targets(self) -> list[str]:
        """Machine code for the wanted GPUs, else for all, and last the PTX from which a driver compiles for others."""
        usual = [number for number in self.architectures if number >= _OLDEST_BY_DEFAULT]
        numbers = [number for number in wanted_architectures() or usual if number in self.architectures]
        return [*(f"sm_{number}" for number in numbers), f"compute_{min(numbers + usual)}"]

    def describe(self) -> str:
        return "nvcc {}.{} for {}".format(*self.version, ", ".join(self.targets()))

    def command(self) -> list[str]:
        targets = self.targets()
        return [
            self.path,
            # The kernels use no feature of a later GPU, so one pass to PTX serves all the machine code.
            f"-gencode=arch={targets[-1]},code=[{','.join(targets)}]",
            "--threads=0",
            f"-L{Path(self.path).parents[1] / 'lib'}",  # where the wheels keep the runtime; nvcc looks in lib64
            "-allow-unsupported-compiler",  # a GCC newer than nvcc mostly works, and the self-check has the last word
            *("-U_GNU_SOURCE", "-D_DEFAULT_SOURCE"),  # hides glibc's newer rsqrt and sinpi, which clash with CUDA's
        ]


def setting() -> str:
    """The environment's choice: "auto", "yes", "no", "all", or compute capabilities such as "8.0,9.0"."""
    return os.environ.get(VARIABLE, "").strip().lower() or "auto"


def mistake_in_setting() -> str | None:
    if re.fullmatch(r"auto|yes|no|all|\d+\.\d([,; ]+\d+\.\d)*", setting()):
        return None
    return f"{VARIABLE} must be yes, no, all, or compute capabilities such as 8.0,9.0, not {setting()!r}."


def is_required() -> bool:
    """Whether an install must fail rather than go without the CUDA library."""
    return setting() not in ("auto", "no")


def wanted_architectures() -> tuple[int, ...]:
    """Those that the environment names, else those of the GPUs present. Empty stands for all."""
    if setting() in ("auto", "yes") and (found := driver.find_driver()):
        return found.architectures
    return tuple(sorted({int(major + minor) for major, minor in re.findall(r"(\d+)\.(\d)", setting())}))


def find() -> Nvcc | None:
    """The first nvcc whose code would run: in CUDA_HOME, on the PATH, in the usual place, or from NVIDIA's wheels."""
    homes = [os.environ[name] for name in ("CUDA_HOME", "CUDA_PATH") if name in os.environ]
    others = ["/usr/local/cuda", *(Path(folder, _WHEELS_FOLDER) for folder in sys.path)]
    names = [*(f"{home}/bin/nvcc" for home in homes), "nvcc", *(f"{home}/bin/nvcc" for home in others)]
    for path in filter(None, map(shutil.which, names)):
        if (found := _examine(path)) and _would_run(found.version[0], found.architectures[0]):
            return found
    return None


def is_current(description: str | None) -> bool:
    """Whether a library with this description is what a build would give now, or with no compiler, whether it runs."""
    if compiler := find():
        return description == compiler.describe()
    built = re.fullmatch(r"nvcc (\d+)\..*compute_(\d+)", description or "")
    return built is not None and _would_run(int(built[1]), int(built[2]))


def requirements() -> list[str]:
    """What pip must fetch before the build: NVIDIA's compiler, if the CUDA library is wanted and no other will do."""
    wanted = is_required() or (setting() == "auto" and wanted_architectures())
    return [WHEELS] if wanted and sys.platform == "linux" and _wheels_would_run() and not find() else []


def remedy() -> str:
    """How to get a CUDA library that runs on this machine."""
    if _wheels_would_run():
        return f"install icefall_stable again with {INSTALL}, which fetches NVIDIA's compiler"
    found = driver.find_driver()
    major, minor = min(found.cuda, (12, 9)) if found else (12, 9)
    source = f", such as from `conda install -c conda-forge cuda-nvcc={major}.{minor}`" if major == 12 else ""
    return (
        f"this driver or GPU needs an nvcc of CUDA {major}, which NVIDIA's wheels lack, so put one on the "
        f"PATH{source}, and install icefall_stable again with {INSTALL}"
    )


def _wheels_would_run() -> bool:
    return _would_run(_WHEELS_CUDA, _WHEELS_OLDEST_ARCHITECTURE)


def _would_run(cuda: int, oldest_architecture: int) -> bool:
    found = driver.find_driver()
    return (not found or cuda <= found.cuda[0]) and all(oldest_architecture <= x for x in wanted_architectures())


@functools.cache
def _examine(path: str) -> Nvcc | None:
    """None for one that does not start, or is too old to list its architectures."""
    try:
        about, listing = (subprocess.check_output([path, flag], text=True) for flag in ("--version", "--list-gpu-code"))
    except (OSError, subprocess.CalledProcessError):
        return None
    version = re.search(r"release (\d+)\.(\d+)", about)
    # Before sm_60 there is no atomic addition of doubles.
    architectures = sorted(number for number in map(int, re.findall(r"sm_(\d+)\b", listing)) if number >= 60)
    return Nvcc(path, (int(version[1]), int(version[2])), tuple(architectures)) if version and architectures else None
