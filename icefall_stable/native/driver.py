"""What NVIDIA's driver says about this machine. The build asks before torch is installed, so this needs no package."""

import ctypes
import functools
from pathlib import Path
from typing import NamedTuple

LIBRARY = "libcuda.so.1"
PCI_DEVICES = Path("/sys/bus/pci/devices")
_NVIDIA, _DISPLAY_CLASS = "0x10de", "0x03"
_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76  # CUdevice_attribute


class Driver(NamedTuple):
    cuda: tuple[int, int]  # the newest version of CUDA that it knows; it runs all of that major version
    architectures: tuple[int, ...]  # of the GPUs that this process may use, such as 90 for sm_90
    error: str = ""  # why there are none


@functools.cache
def find_driver() -> Driver | None:
    try:
        cuda = ctypes.CDLL(LIBRARY)
    except OSError:
        return None

    def ask(function: str, *arguments: int) -> int:
        answer = ctypes.c_int()
        getattr(cuda, function)(ctypes.byref(answer), *arguments)
        return answer.value

    version = divmod(ask("cuDriverGetVersion") // 10, 100)
    if not any(version):  # a toolkit's stub, which is there only to be linked against
        return None
    if status := cuda.cuInit(0):
        message = ctypes.c_char_p()
        cuda.cuGetErrorString(status, ctypes.byref(message))
        return Driver(version, (), message.value.decode() if message.value else f"error {status}")
    gpus = [ask("cuDeviceGet", index) for index in range(ask("cuDeviceGetCount"))]
    attribute = functools.partial(ask, "cuDeviceGetAttribute")
    found = {10 * attribute(_CAPABILITY_MAJOR, gpu) + attribute(_CAPABILITY_MINOR, gpu) for gpu in gpus}
    return Driver(version, tuple(sorted(found)))


def has_nvidia_card() -> bool:
    """Whether one is plugged in, with or without a driver."""
    return any(
        vendor.read_text().strip() == _NVIDIA and vendor.with_name("class").read_text().startswith(_DISPLAY_CLASS)
        for vendor in PCI_DEVICES.glob("*/vendor")
    )
