"""The back ends under test. These tests need only torch and pytest."""

import importlib
import os
import struct
from pathlib import Path

import pytest
import torch

from icefall_stable import losses
from icefall_stable.losses.kernels.cuda import CudaKernels
from icefall_stable.losses.kernels.k2_recursion import K2Kernels
from icefall_stable.losses.kernels.native import NativeKernels
from icefall_stable.losses.kernels.reference import Kernels
from icefall_stable.native import build, library
from icefall_stable.native.gpu import DTYPE_CODES
from tools import build_native

EMULATION_FLAGS = [f"-I{Path(__file__).parent / 'emulation'}", "-U_FORTIFY_SOURCE", "-fno-openmp", "-x", "c++"]
# A folder with cpu.so and cuda.so, to test in place of the usual builds.
OTHER_BUILDS = os.environ.get("LOSS_TEST_BUILDS")

ASCENDING, DESCENDING, SHUFFLED = range(3)  # the order in which the emulation runs threads and blocks

NATIVE = ["native", "emulated", pytest.param("cuda", marks=pytest.mark.gpu)]
ALL = ["torch", *NATIVE, pytest.param("k2", marks=pytest.mark.k2)]


def pytest_collection_modifyitems(config, items):
    """Without a GPU, test_gpu.py's skips say so, and the hundreds of cases of the `cuda` back end are deselected."""
    if torch.cuda.is_available():
        return
    cases = {item for item in items if item.get_closest_marker("gpu") and "api" in item.fixturenames}
    config.hook.pytest_deselected(items=list(cases))
    items[:] = [item for item in items if item not in cases]


def require(available, what):
    """CI has everything but a GPU, so there a missing tool is a failure."""
    if not available:
        (pytest.fail if os.environ.get("CI", "").lower() in ("1", "true") else pytest.skip)(f"needs {what}")


@pytest.fixture
def k2():
    require(importlib.util.find_spec("k2"), "k2: run tools/install_k2.sh --second-env, and use .venv-k2")
    yield importlib.import_module("k2")
    losses.unpatch_k2()


@pytest.fixture
def gpu():
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return torch.device("cuda", torch.cuda.current_device())


@pytest.fixture(scope="session")
def cpu_library():
    require(build.find_compiler(), "a C++ compiler")
    if OTHER_BUILDS:
        return library.Library(Path(OTHER_BUILDS, "cpu.so"), "other")
    return library.cpu_library("losses")


@pytest.fixture(scope="session")
def emulated_library(tmp_path_factory):
    require(build.find_compiler(), "a C++ compiler")
    path = Path(OTHER_BUILDS or tmp_path_factory.mktemp("emulation"), "cuda.so")
    if not OTHER_BUILDS:
        build_native.compile_cpu(build.sources("losses", build.CUDA), path, ["-O1", *EMULATION_FLAGS])
    return library.Library(path, build.CUDA)


class EmulatedKernels(CudaKernels):
    """The CUDA source, compiled for the host, on the host's tensors."""

    def launch(self, name, like, *fields):
        assert all(x.is_contiguous() for x in fields if isinstance(x, torch.Tensor))
        values = [x.data_ptr() if isinstance(x, torch.Tensor) else 0 if x is None else x for x in fields]
        layout = "".join("d" if isinstance(x, float) else "q" for x in values)
        self.library.call_packed(name, struct.pack("qqQ" + layout, DTYPE_CODES[like.dtype], 0, 0, *values))


class OnDevice:
    """The package's functions, run on `device`, with arguments and results on the CPU."""

    def __init__(self, kernels, device):
        self.kernels, self.device = kernels, device

    def __getattr__(self, name):
        def call(*args, **kwargs):
            with losses.use_backend(self.kernels):
                return _move(getattr(losses, name)(*_move(args, self.device), **_move(kwargs, self.device)), "cpu")

        return call


def _move(value, device):
    if isinstance(value, losses.TransducerLosses):
        return losses.TransducerLosses(**_move(vars(value), device))
    if isinstance(value, dict):
        return {key: _move(item, device) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return tuple(_move(item, device) for item in value)
    return value.to(device) if isinstance(value, torch.Tensor) else value


@pytest.fixture(params=ALL)
def api(request):
    """Each back end in turn, in the test mode that fills scratch and output memory with NaN."""
    device = request.getfixturevalue("gpu") if request.param == "cuda" else torch.device("cpu")
    if request.param == "torch":
        return OnDevice(Kernels(poison=True), device)
    if request.param == "k2":
        request.getfixturevalue("k2")
        return OnDevice(K2Kernels(poison=True), device)
    if request.param == "cuda":
        return OnDevice(CudaKernels(library.open_library("losses", build.CUDA), poison=True), device)
    if request.param == "native":
        return OnDevice(NativeKernels(request.getfixturevalue("cpu_library"), poison=True), device)
    opened = request.getfixturevalue("emulated_library")
    opened.call("set_schedule", SHUFFLED, 0, 1 << 20)
    return OnDevice(EmulatedKernels(opened, poison=True), device)


@pytest.fixture
def reference():
    return OnDevice(Kernels(), torch.device("cpu"))


@pytest.fixture(autouse=True)
def one_thread():
    """Tensors here are tiny, and tests run side by side. test_native.py covers threads."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)
