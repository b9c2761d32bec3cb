"""`torch.load` that builds only tensors and plain data, and notices damage, on every supported torch version.

`weights_only=True` is not enough: it refuses the paths in icefall's checkpoints, old versions cannot be told to
allow them, and torch never verifies the archive's checksums.
"""

import pickle
import zipfile
from collections import OrderedDict
from pathlib import PurePosixPath, PureWindowsPath
from types import SimpleNamespace
from typing import Any, BinaryIO

import numpy as np
import torch

_ZIP_MAGIC = b"PK\x03\x04"
_LEGACY_MAGIC = bytes.fromhex("8a0a6cfc9c46f9206aa85019")  # near the start of files in the format before torch 1.6


class ForbiddenContent(Exception):
    """The file holds something that only running its code could rebuild."""


class _Attributes(dict):
    """Stands in for dictionaries with attribute access and for namespaces."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.update(state)


def _numpy_scalar(dtype: np.dtype, data: bytes) -> Any:
    return np.frombuffer(data, dtype).item()  # refuses dtypes that hold objects


def _posix_path(*parts: str) -> str:
    return str(PurePosixPath(*parts))


def _windows_path(*parts: str) -> str:
    return str(PureWindowsPath(*parts))


def _latin1(text: str = "", encoding: str = "latin1") -> bytes:
    return text.encode("latin1")


_ALLOWED: dict[str, Any] = {
    "torch._utils._rebuild_tensor_v2": torch._utils._rebuild_tensor_v2,
    "torch._utils._rebuild_parameter": lambda data, *_: data,
    "torch.Size": torch.Size,
    "torch.device": torch.device,
    "torch.torch_version.TorchVersion": str,
    "collections.OrderedDict": OrderedDict,
    "_codecs.encode": _latin1,
    "numpy.dtype": np.dtype,
    "argparse.Namespace": _Attributes,
    "icefall.utils.AttributeDict": _Attributes,
    **{f"torch.{name}": value for name, value in vars(torch).items() if isinstance(value, torch.dtype)},
    **{f"numpy.{core}.multiarray.scalar": _numpy_scalar for core in ("core", "_core")},
    **{f"{home}.{kind.__name__}": kind for home in ("builtins", "__builtin__") for kind in (set, frozenset)},
    **{f"{home}.bytes": _latin1 for home in ("builtins", "__builtin__")},
    **{
        f"{home}.{pure}{system}Path": build
        for home in ("pathlib", "pathlib._local")
        for pure in ("", "Pure")
        for system, build in (("Posix", _posix_path), ("Windows", _windows_path))
    },
}


class _DataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if f"{module}.{name}" not in _ALLOWED:
            raise ForbiddenContent(f"the Python object {module}.{name}")
        return _ALLOWED[f"{module}.{name}"]


_DATA_PICKLE = SimpleNamespace(
    __name__="data_pickle",
    Unpickler=_DataUnpickler,
    load=lambda file, **options: _DataUnpickler(file, **options).load(),
)


def safe_load(file: BinaryIO) -> Any:
    """What `torch.save` wrote, on the CPU, with paths as strings. Damage raises whatever the readers raise."""
    start = file.read(32)
    if start.startswith(_ZIP_MAGIC):
        _verify_archive(file)
    elif not start.startswith(b"\x80") or _LEGACY_MAGIC not in start or zipfile.is_zipfile(file):
        raise ValueError("torch.save did not write it" if start else "it is empty")
    file.seek(0)
    return torch.load(file, map_location="cpu", pickle_module=_DATA_PICKLE, weights_only=False)


def _verify_archive(file: BinaryIO) -> None:
    if not zipfile.is_zipfile(file):
        raise ValueError("its end is missing")
    with zipfile.ZipFile(file) as archive:
        if any(name.lower().endswith("constants.pkl") for name in archive.namelist()):
            raise ForbiddenContent("a TorchScript program")
        has_checksums = any(entry.CRC for entry in archive.infolist())  # torch can be told to leave them out
        if has_checksums and (name := archive.testzip()):
            raise ValueError(f"the checksum of {name} is wrong")
