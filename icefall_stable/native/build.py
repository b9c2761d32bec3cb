"""The native libraries, their sources and their paths. The build imports this first, so it needs no other package.

All `csrc/*.cpp` under a part's folder become one plain C library per vector level, and `csrc/cuda/*.cu` one for CUDA.
A library's name holds a digest of its sources, so a stale one is never loaded and a fresh one is never rebuilt.
"""

import hashlib
import os
import platform
import re
import shlex
import shutil
from pathlib import Path

PACKAGE = Path(__file__).resolve().parents[1]
INCLUDE = PACKAGE / "native" / "include"
CUDA = "cuda"

# In the order of runtime.h's `vector_level`.
VECTOR_FLAGS = {"generic": [], "avx2": ["-mavx2", "-mfma"], "avx512": ["-mavx512f", "-mavx512dq", "-mavx2", "-mfma"]}


def parts() -> list[str]:
    return sorted({source.parents[1].name for source in PACKAGE.glob("*/csrc/*.cpp")})


def vector_levels() -> list[str]:
    return list(VECTOR_FLAGS) if platform.machine().lower() in ("x86_64", "amd64") else ["generic"]


def sources(part: str, level: str) -> list[Path]:
    return sorted((PACKAGE / part).rglob("csrc/cuda/*.cu" if level == CUDA else "csrc/*.cpp"))


def library_path(part: str, level: str) -> Path:
    """Where the library built from today's sources belongs."""
    folder = PACKAGE / part / "csrc"
    shared = ("anywhere.h", "launch.h") if level == CUDA else ("anywhere.h", "simd.h", "runtime.h")
    headers = [*folder.parent.rglob("csrc/*.h"), *(INCLUDE / name for name in shared)]
    headers += folder.parent.rglob("csrc/cuda/*.h") if level == CUDA else []
    digest = hashlib.sha256()
    for path in sources(part, level) + sorted(set(headers)):
        digest.update(path.read_bytes())
    return folder / f"{level}-{digest.hexdigest()[:12]}.so"


def find_compiler() -> list[str] | None:
    named = shlex.split(os.environ.get("CXX", ""))
    candidates = [named] if named else [["c++"], ["g++"], ["clang++"]]
    return next((command for command in candidates if shutil.which(command[0])), None)


def built_by(path: Path) -> str | None:
    """The compiler and architectures of the CUDA library at `path`, as the build labelled it."""
    label = re.search(rb"built by (nvcc [^\0]+)", path.read_bytes()) if path.exists() else None
    return label[1].decode() if label else None
