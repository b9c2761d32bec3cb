"""Reading what `torch.save` wrote, building only tensors and plain data, and noticing damage.

`torch.load` cannot do this on every supported version. `weights_only=True` refuses the paths in icefall's checkpoints,
torch 1.13.1 can neither allow them nor use another unpickler, and no version verifies the archive's checksums.
"""

import io
import pickle
import zipfile
from collections import OrderedDict
from collections.abc import Callable
from pathlib import PurePosixPath, PureWindowsPath
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor

_ZIP_MAGIC = b"PK\x03\x04"
_LEGACY_MAGIC = bytes.fromhex("8a0a6cfc9c46f9206aa85019")  # near the start of files in the format before torch 1.6
_READ_SIZE = 1 << 20
_STORAGE_TYPES = {
    "Float": torch.float32,
    "Double": torch.float64,
    "Half": torch.float16,
    "BFloat16": torch.bfloat16,
    "Long": torch.int64,
    "Int": torch.int32,
    "Short": torch.int16,
    "Char": torch.int8,
    "Byte": torch.uint8,
    "Bool": torch.bool,
}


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


def _tensor(storage: Tensor, offset: int, size: tuple[int, ...], stride: tuple[int, ...], *_: Any) -> Tensor:
    return storage.as_strided(size, stride, offset).detach()


_ALLOWED: dict[str, Any] = {
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_parameter": lambda data, *_: data,
    "torch.Size": torch.Size,
    "torch.device": torch.device,
    "torch.torch_version.TorchVersion": str,
    "collections.OrderedDict": OrderedDict,
    "_codecs.encode": _latin1,
    "numpy.dtype": np.dtype,
    "argparse.Namespace": _Attributes,
    "icefall.utils.AttributeDict": _Attributes,
    **{f"torch.{name}Storage": dtype for name, dtype in _STORAGE_TYPES.items()},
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
    """Tensors are views of flat `storages`. `fill(key, storage)` is called for each new one."""

    def __init__(self, file: IO[bytes], fill: Callable[[str, Tensor], None] | None = None) -> None:
        super().__init__(file)
        self.fill = fill
        self.storages: dict[str, Tensor] = {}

    def find_class(self, module: str, name: str) -> Any:
        if f"{module}.{name}" not in _ALLOWED:
            raise ForbiddenContent(f"the Python object {module}.{name}")
        return _ALLOWED[f"{module}.{name}"]

    def persistent_load(self, pid: Any) -> Tensor:
        if pid[0] != "storage":
            raise ForbiddenContent("a Python module")
        _, dtype, key, _, count = pid[:5]
        if key not in self.storages:
            self.storages[key] = torch.empty(count, dtype=dtype)
            if self.fill:
                self.fill(key, self.storages[key])
        return self.storages[key]


def safe_load(file: IO[bytes]) -> Any:
    """The saved object, with tensors on the CPU and paths as strings. Damage raises whatever the readers raise."""
    start = file.read(32)
    file.seek(0)
    if start.startswith(_ZIP_MAGIC):
        return _load_archive(file)
    if _LEGACY_MAGIC in start:
        return _load_legacy(file)
    raise ValueError("torch.save did not write it" if start else "it is empty")


def _load_archive(file: IO[bytes]) -> Any:
    """A zip file with one folder, which holds the pickle and a file for each storage. zipfile checks the sums."""
    if not zipfile.is_zipfile(file):
        raise ValueError("its end is missing")
    with zipfile.ZipFile(file) as archive:
        entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
        if "constants.pkl" in entries:
            raise ForbiddenContent("a TorchScript program")
        if not any(entry.CRC for entry in entries.values()):  # torch can be told to leave the checksums out
            for entry in entries.values():
                del entry.CRC
        if "byteorder" in entries and archive.read(entries["byteorder"]) != b"little":
            raise ValueError("it was written on a big-endian machine")

        def fill(key: str, storage: Tensor) -> None:
            with archive.open(entries[f"data/{key}"]) as stored:
                _read_into(storage, stored)

        return _DataUnpickler(io.BytesIO(archive.read(entries["data.pkl"])), fill).load()


def _load_legacy(file: IO[bytes]) -> Any:
    """Three pickles of header, the object, the keys of its storages, and then each storage after its length."""
    for _ in range(3):
        _DataUnpickler(file).load()
    unpickler = _DataUnpickler(file)
    contents = unpickler.load()
    for key in _DataUnpickler(file).load():
        file.read(8)
        _read_into(unpickler.storages.pop(key), file)
    if unpickler.storages:
        raise ValueError("some tensors have no data")
    return contents


def _read_into(storage: Tensor, file: IO[bytes]) -> None:
    target = storage.view(torch.uint8).numpy() if len(storage) else np.empty(0)
    for start in range(0, len(target), _READ_SIZE):
        piece = target[start : start + _READ_SIZE]
        if len(data := file.read(len(piece))) != len(piece):
            raise ValueError("a tensor is cut short")
        piece[:] = np.frombuffer(data, np.uint8)
