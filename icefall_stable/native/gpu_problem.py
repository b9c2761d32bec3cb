"""Why torch cannot use a GPU that the machine has, and how to mend that."""

import os
import re

import torch

from icefall_stable.native import driver

_TORCH_PAGE = "https://pytorch.org/get-started/locally/"


def find_gpu_problem(index: int = 0) -> str | None:
    """The cause and remedy in full sentences, or None if GPU `index` works or the machine has no NVIDIA GPU."""
    if torch.cuda.is_available():
        return _missing_architecture(index)
    found = driver.find_driver()
    if found is None:
        if not driver.has_nvidia_card():
            return None
        return (
            f"This machine has an NVIDIA GPU, but its driver's library {driver.LIBRARY} is missing. "
            "Install the driver, or start a container with `--gpus all`."
        )
    if not found.architectures:
        return _no_device(found)
    cuda = found.cuda[0]
    install = f"a build of torch for CUDA {cuda} or earlier from {_TORCH_PAGE}"
    if torch.version.cuda is None:
        return f"This machine has a GPU, but torch {torch.__version__} was built without CUDA. Install {install}"
    if int(torch.version.cuda.split(".")[0]) > cuda:
        return (
            f"torch {torch.__version__} was built for CUDA {torch.version.cuda}, but this machine's driver runs only "
            f"up to CUDA {cuda}. Update the driver, or install {install}"
        )
    try:
        torch.cuda.init()
    except RuntimeError as error:
        return f"The driver finds a GPU, but torch cannot start CUDA ({str(error).strip()}). Install {install}"
    return None


def _no_device(found: driver.Driver) -> str | None:
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None and "no CUDA-capable" in found.error:
        return (
            f"CUDA_VISIBLE_DEVICES is {visible!r}, which leaves no GPU. Unset it, or name one that `nvidia-smi` lists."
        )
    if not driver.has_nvidia_card():
        return None
    return (
        f"This machine has an NVIDIA GPU, but its driver says: {found.error}. See whether `nvidia-smi` lists it. "
        "On a cluster, ask for a GPU in the job; after an update of the driver, restart the machine."
    )


def _missing_architecture(index: int) -> str | None:
    """Machine code runs on later GPUs of its major version, and PTX on all later ones."""
    major, minor = torch.cuda.get_device_capability(index)
    number, built = 10 * major + minor, re.findall(r"(sm|compute)_(\d+)", " ".join(torch.cuda.get_arch_list()))
    if not built or any(int(x) <= number and (kind == "compute" or int(x) // 10 == major) for kind, x in built):
        return None
    age = "an earlier" if number < max(int(x) for _, x in built) else "a later"
    return (
        f"torch {torch.__version__} has no code for this {torch.cuda.get_device_name(index)} (sm_{number}), only for "
        f"{', '.join(torch.cuda.get_arch_list())}. Install a build of torch for {age} CUDA from {_TORCH_PAGE}"
    )
