"""What can be known about the CUDA kernels without a GPU. The other files also run them, as the `emulated` back end."""

import math
import re
import struct

import pytest
import torch

from icefall_stable.losses.kernels.reference import Kernels
from icefall_stable.native import build, library, nvcc
from tests.losses.conftest import ASCENDING, DESCENDING, SHUFFLED, EmulatedKernels, OnDevice, require
from tests.losses.oracle import assert_close, every_kernel, make_problem
from tools import build_native

CSRC = build.PACKAGE / "losses" / "csrc"
BARRIERS = [
    pytest.param(f"{path}:{number}", id=f"{path.name}:{number}")
    for path in sorted(CSRC.glob("cuda/*.h"))
    for number, line in enumerate(path.read_text().splitlines(), start=1)
    if "__syncthreads" in line
]
CPU = torch.device("cpu")


class InBoundsKernels(EmulatedKernels):
    """Integer memory starts as 0, so that a kernel broken on purpose gives wrong answers and does not crash."""

    def empty(self, shape, like, dtype=None):
        tensor = super().empty(shape, like, dtype)
        return tensor if tensor.is_floating_point() else tensor.zero_()


@pytest.fixture(scope="module")
def check():
    """Compares a back end with the reference, on more positions, frames and tokens than a warp, tile or slice holds."""
    # Flat logits, so that no two bands keep the same mass to within rounding.
    problems = [make_problem([(33, 69)], vocab_size=34, std=0.2), make_problem([(3, 40), (2, 38)], "modified", std=0.2)]
    problems[1].am[1, 35, 0] = math.nan
    problems = [p.cast(torch.float64) for p in problems]
    expected = [every_kernel(OnDevice(Kernels(), CPU), p) for p in problems]

    def compare(kernels):
        for p, results in zip(problems, expected, strict=True):
            assert_close(every_kernel(OnDevice(kernels, CPU), p), results, 1e-10, equal_nan=True)

    return compare


@pytest.mark.parametrize(("order", "most_blocks"), [(ASCENDING, 1 << 20), (DESCENDING, 1), (SHUFFLED, 3)])
def test_results_do_not_depend_on_the_schedule(emulated_library, check, order, most_blocks):
    emulated_library.call("set_schedule", order, 1, most_blocks)
    check(EmulatedKernels(emulated_library, poison=True))


@pytest.mark.parametrize("barrier", BARRIERS)
def test_a_missing_barrier_is_noticed(emulated_library, check, barrier):
    emulated_library.handle.ignore_barrier(barrier.encode())
    try:
        with pytest.raises((AssertionError, RuntimeError), match=r"not close|different barriers"):
            for order in (ASCENDING, DESCENDING, SHUFFLED):
                emulated_library.call("set_schedule", order, 0, 1 << 20)
                check(InBoundsKernels(emulated_library, poison=True))
    finally:
        emulated_library.handle.ignore_barrier(b"")


def test_nvcc_builds_a_library_with_every_entry_point(tmp_path, monkeypatch):
    require(nvcc.find(), "nvcc")
    monkeypatch.setenv("ICEFALL_STABLE_CUDA", "8.0")
    build_native.compile_cuda(build.sources("losses", build.CUDA), tmp_path / "cuda.so")
    assert b"-arch sm_80" in (tmp_path / "cuda.so").read_bytes()
    assert re.fullmatch(r"nvcc \d+\.\d+ for sm_80, compute_7\d", build.built_by(tmp_path / "cuda.so"))

    compiled = library.Library(tmp_path / "cuda.so", build.CUDA)
    on_cpu = re.findall(r"^ENTRY_POINT\((\w+)", "".join(x.read_text() for x in CSRC.glob("*.cpp")), re.MULTILINE)
    assert len(on_cpu) == 12
    for name in on_cpu:
        with pytest.raises(RuntimeError, match="wrong arguments"):
            compiled.call_packed(name, b"")
    with pytest.raises(RuntimeError, match=r"ctc: (?!wrong)"):  # the runtime's own error, with or without a driver
        compiled.call_packed("ctc", struct.pack("12q", 0, 10**6, *[0] * 10))
