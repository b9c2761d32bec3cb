#!/usr/bin/env python3
"""Build fast_rnnt, the k2 authors' stand-alone transducer loss, as a peer for benchmarks/loss.py.

Its own build fetches pybind11 from GitHub. This one needs only its source package and torch's headers, and includes
the CUDA part when torch has CUDA. Put the output folder on PYTHONPATH.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import setuptools
import torch
from torch.utils import cpp_extension

VERSION = "1.3"


def download(folder: Path) -> Path:
    options = ["--quiet", "--no-deps", "--no-build-isolation", "--no-binary", "fast_rnnt", "--dest", str(folder)]
    if subprocess.run([sys.executable, "-m", "pip", "download", *options, f"fast_rnnt=={VERSION}"]).returncode:
        sys.exit(f"error: could not download fast_rnnt {VERSION}. Pass its source package with --source.")
    return next(folder.glob("fast?rnnt-*.tar.gz"))


def build(root: Path, out_dir: Path) -> None:
    # All but one of its .cu files are plain C++. As one unit, they parse torch's headers only once.
    cuda_source = root / "fast_rnnt/csrc/mutual_information_cuda.cu"
    plain = [path for path in sorted(root.glob("fast_rnnt/**/csrc/*.cu")) if path != cuda_source]
    unit = root / "all.cpp"
    with_cuda = torch.version.cuda is not None and cpp_extension.CUDA_HOME is not None
    implied = ["cuda_runtime.h"] if with_cuda else []  # nvcc would include it
    unit.write_text("".join(f'#include "{path}"\n' for path in [*implied, *(x.relative_to(root) for x in plain)]))
    extension = (cpp_extension.CUDAExtension if with_cuda else cpp_extension.CppExtension)(
        "_fast_rnnt",
        [str(unit), *([str(cuda_source)] if with_cuda else [])],
        include_dirs=[str(root)],
        define_macros=[("FT_WITH_CUDA", None)] if with_cuda else [],
        extra_compile_args={"cxx": ["-O3", "-g0"], "nvcc": ["-O3"]},
    )
    distribution = setuptools.Distribution({"ext_modules": [extension]})
    command = cpp_extension.BuildExtension(distribution)
    command.build_lib, command.build_temp = str(out_dir), str(root / "objects")
    command.ensure_finalized()
    command.run()
    shutil.copytree(root / "fast_rnnt/python/fast_rnnt", out_dir / "fast_rnnt", dirs_exist_ok=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out-dir", type=Path, default=Path("build/peers"), help="default: %(default)s")
    parser.add_argument("--source", type=Path, help=f"fast_rnnt-{VERSION}.tar.gz; by default pip downloads it")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if subprocess.run(["tar", "-xf", args.source or download(Path(folder)), "-C", folder]).returncode:
            sys.exit(f"error: --source must be fast_rnnt-{VERSION}.tar.gz.")
        build(Path(folder, f"fast_rnnt-{VERSION}"), args.out_dir.resolve())
    print(f"Built. Run the benchmark with PYTHONPATH={args.out_dir}")


if __name__ == "__main__":
    main()
