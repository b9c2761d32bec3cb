"""Show versions, devices and loss back ends, with the result of each back end's self-check.

The exit status is 1 if a back end is installed but fails its self-check.
"""

import argparse
import platform
from importlib import metadata

import torch

from icefall_stable import __version__
from icefall_stable.console import format_table
from icefall_stable.losses import backends
from icefall_stable.native import build, library

PACKAGES = ("torch", "lhotse", "k2", "numpy", "sentencepiece", "soundfile", "onnx", "onnxruntime", "espeakng-loader")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The command has no flags."""


def run(args: argparse.Namespace) -> int:
    versions = [("icefall_stable", __version__), ("Python", f"{platform.python_version()} on {platform.platform()}")]
    versions += [(name, _version(name)) for name in PACKAGES]
    versions += [("C++ compiler", " ".join(build.find_compiler() or ["not found"]))]
    versions += [("nvcc", build.find_nvcc() or "not found")]
    print(format_table(["Software", "Version"], versions), end="\n\n")
    print(format_table(["Native part", "CPU library"], [(part, _library(part)) for part in build.parts()]))

    failed = False
    for device, description in _devices():
        results = {name: backends.try_backend(name, device) for name in backends.BACKENDS}
        working = [name for name, result in results.items() if not isinstance(result, backends.BackendError)]
        print(f"\nLoss back ends on {device} ({description}); auto uses {working[0]}")
        for name, result in results.items():
            verdict = "works; it is the reference" if name == "torch" else "works; self-check passed"
            print(f"  {name}: {verdict if name in working else f'unavailable: {result}'}")
            failed |= isinstance(result, backends.SelfCheckError)
    if not torch.cuda.is_available():
        print(
            "\nNo GPU: "
            + ("torch finds no CUDA device." if torch.version.cuda else "this torch was built without CUDA.")
        )
    return int(failed)


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _library(part: str) -> str:
    try:
        opened = library.cpu_library(part)
    except library.LibraryError as error:
        return f"unavailable: {error}"
    return f"{opened.level}, " + ("OpenMP" if opened.handle.has_openmp() else "one thread (built without OpenMP)")


def _devices() -> list[tuple[torch.device, str]]:
    devices = [(torch.device("cpu"), f"{platform.machine()}, threads: {torch.get_num_threads()}")]
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        gpu = torch.cuda.get_device_properties(index)
        description = f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.total_memory / 2**30:.0f} GiB"
        devices.append((torch.device("cuda", index), description))
    return devices
