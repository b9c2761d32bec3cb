"""Compiling the native libraries. setup.py imports this before anything is installed, so it needs no other package.

The installed package never compiles. `icefall_stable.native.build` says which sources make which library.
"""

import functools
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from icefall_stable.native import nvcc
from icefall_stable.native.build import (
    CUDA,
    INCLUDE,
    PACKAGE,
    VECTOR_FLAGS,
    built_by,
    find_compiler,
    library_path,
    sources,
)

# Code from CUDA 13.0 runs under every driver for CUDA 13.
WHEELS = "cuda-toolkit[nvcc,cccl]==13.0.*"

_COMMON_FLAGS = ["-std=c++17", "-O3", "-shared", f"-I{INCLUDE}"]
_HOST_FLAGS = ["-fPIC", "-fvisibility=hidden", "-fno-math-errno", "-ffp-contract=fast", "-Wno-psabi"]
_OLDEST_BY_DEFAULT = 70


class BuildError(Exception):
    """A compiler is missing or failed."""


def build_library(part: str, level: str, package: Path = PACKAGE) -> None:
    """Bring one library up to date in `package`, a copy of the package's folder, and remove its older builds."""
    output = package / library_path(part, level).relative_to(PACKAGE)
    if level == CUDA:
        if not _is_current(built_by(output)):
            compile_cuda(sources(part, level), output)
    elif not output.exists():
        compile_cpu(sources(part, level), output, VECTOR_FLAGS[level])
    for old in set(output.parent.glob(f"{level}-*.so")) - {output}:
        old.unlink(missing_ok=True)


def compile_cpu(files: Sequence[Path], output: Path, flags: Sequence[str] = ()) -> None:
    compiler = find_compiler()
    if compiler is None:
        raise BuildError("no C++ compiler was found")
    _compile([*compiler, *_COMMON_FLAGS, *_HOST_FLAGS, *_openmp_flags(*compiler), *flags], files, output)


def compile_cuda(files: Sequence[Path], output: Path) -> None:
    compiler = nvcc.find()
    if compiler is None:
        raise BuildError(f"no nvcc was found whose code would run here; {nvcc.remedy()}")
    with tempfile.TemporaryDirectory() as folder:
        label = Path(folder, "label.cpp")
        label.write_text(f'extern const char built_by[] __attribute__((used)) = "built by {describe(compiler)}";\n')
        command = [*_nvcc_command(compiler), *_COMMON_FLAGS, "-Xcompiler=-fPIC,-fvisibility=hidden"]
        _compile(command, [*files, label], output)


def mistake_in_setting() -> str | None:
    if re.fullmatch(r"auto|yes|no|all|\d+\.\d([,; ]+\d+\.\d)*", nvcc.setting()):
        return None
    return f"{nvcc.VARIABLE} must be yes, no, all, or compute capabilities such as 8.0,9.0, not {nvcc.setting()!r}."


def cuda_is_required() -> bool:
    """Whether an install must fail rather than go without the CUDA library."""
    return nvcc.setting() not in ("auto", "no")


def requirements() -> list[str]:
    """What pip must fetch before the build: NVIDIA's compiler, if the CUDA library is wanted and no other will do."""
    wanted = cuda_is_required() or (nvcc.setting() == "auto" and nvcc.wanted_architectures())
    return [WHEELS] if wanted and sys.platform == "linux" and nvcc.wheels_would_run() and not nvcc.find() else []


def describe(compiler: nvcc.Nvcc) -> str:
    return "nvcc {}.{} for {}".format(*compiler.version, ", ".join(_targets(compiler)))


def _targets(compiler: nvcc.Nvcc) -> list[str]:
    """Machine code for the wanted GPUs, else for all, and last the PTX from which a driver compiles for others."""
    usual = [number for number in compiler.architectures if number >= _OLDEST_BY_DEFAULT]
    numbers = [number for number in nvcc.wanted_architectures() or usual if number in compiler.architectures]
    return [*(f"sm_{number}" for number in numbers), f"compute_{min(numbers + usual)}"]


def _nvcc_command(compiler: nvcc.Nvcc) -> list[str]:
    targets = _targets(compiler)
    return [
        compiler.path,
        # The kernels use no feature of a later GPU, so one pass to PTX serves all the machine code.
        f"-gencode=arch={targets[-1]},code=[{','.join(targets)}]",
        "--threads=0",
        f"-L{Path(compiler.path).parents[1] / 'lib'}",  # where the wheels keep the runtime; nvcc looks in lib64
        "-allow-unsupported-compiler",  # a GCC newer than nvcc mostly works, and the self-check has the last word
        *("-U_GNU_SOURCE", "-D_DEFAULT_SOURCE"),  # hides glibc's newer rsqrt and sinpi, which clash with CUDA's
    ]


def _is_current(description: str | None) -> bool:
    """Whether a library with this description is what a build would give now, or with no compiler, whether it runs."""
    if compiler := nvcc.find():
        return description == describe(compiler)
    built = re.fullmatch(r"nvcc (\d+)\..*compute_(\d+)", description or "")
    return built is not None and nvcc.would_run(int(built[1]), int(built[2]))


@functools.cache
def _openmp_flags(*compiler: str) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        probe = Path(folder, "probe.cpp")
        probe.write_text("#include <omp.h>\nint main() { return omp_get_thread_num(); }\n")
        try:
            _run([*compiler, "-fopenmp", str(probe), "-o", str(probe.with_suffix(""))])
        except BuildError:
            return []
    return ["-fopenmp"]


def _compile(command: list[str], files: Sequence[Path], output: Path) -> None:
    output.parent.mkdir(parents=True, exist_ok=True)
    partial = output.with_name(f".partial-{os.getpid()}-{output.name}")
    try:
        _run([*command, *map(str, files), "-o", str(partial)])
        partial.replace(output)
    finally:
        partial.unlink(missing_ok=True)


def _run(command: list[str]) -> str:
    try:
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise BuildError(f"{command[0]} could not start: {error}") from error
    if result.returncode:
        raise BuildError(f"{command[0]} failed:\n{result.stdout}{result.stderr}")
    return result.stdout
