"""Audio files that lie inside a shard: members of a tar, and cells of a parquet file."""

import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, TypedDict

import numpy as np
import soundfile

from icefall_stable.data.audio import AudioError
from icefall_stable.errors import UserError

_BUFFER_BYTES = 1 << 20
_OPEN_SHARDS = 8
_ROWS_AT_ONCE = 32
_LFS_POINTER = b"version https://git-lfs"


class Member(TypedDict, total=False):
    name: str  # for ids and messages; it is never used as a path
    at: list[int]  # in a tar, its offset and size; in a parquet file, its row group and its row there
    column: str  # of a parquet file


def describe_member(shard: str | Path, member: Member | None) -> str:
    return f"{member['name']} in {shard}" if member else str(shard)


def remedy_for(damaged: Path) -> str:
    with suppress(OSError), damaged.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            return "it is only Git LFS's pointer to the shard, so run `git lfs pull`"
    return "copy it again"


def open_tar(path: str | Path) -> Any:
    """Its bytes, unzipped if need be."""
    with Path(path).open("rb", buffering=0) as file:
        is_zipped = file.read(2) == b"\x1f\x8b"
    return gzip.open(path) if is_zipped else Path(path).open("rb", buffering=_BUFFER_BYTES)


def open_parquet(path: str | Path) -> Any:
    try:
        from pyarrow import parquet
    except ImportError:
        raise UserError(f"{path} needs the package pyarrow. Run `pip install 'icefall_stable[parquet]'`.") from None
    # Given a name, pyarrow would take some for addresses.
    return parquet.ParquetFile(Path(path).open("rb"), buffer_size=_BUFFER_BYTES, pre_buffer=False)


class MemberReader:
    """Keeps the last few shards open where it left them, as a zipped tar or a row group can only be read forwards."""

    def __init__(self) -> None:
        self._open: dict[str, _Tar | _Parquet] = {}

    def read(self, shard: str | Path, member: Member) -> bytes:
        try:
            file = self._open.pop(str(shard), None) or (_Parquet if "column" in member else _Tar)(shard)
            self._open[str(shard)] = file
            if len(self._open) > _OPEN_SHARDS:
                self._open.pop(next(iter(self._open))).close()
            return file.read(member)
        except FileNotFoundError:
            raise AudioError(f"the shard {shard} does not exist; put it back") from None
        except (OSError, EOFError, ValueError, LookupError, TypeError, RuntimeError, zlib.error) as error:
            if isinstance(self._open.get(str(shard)), _Tar):  # its handle may be stale
                self._open.pop(str(shard)).close()
            raise AudioError(f"{describe_member(shard, member)} cannot be read ({error}); copy it again") from error

    def __enter__(self) -> "MemberReader":
        return self

    def close(self, *_: object) -> None:
        while self._open:
            self._open.popitem()[1].close()

    __exit__ = close


def read_member(shard: str | Path, member: Member) -> bytes:
    with MemberReader() as reader:
        return reader.read(shard, member)


class _Tar:
    def __init__(self, path: str | Path) -> None:
        self._file, self._last = open_tar(path), ([-1], b"")
        self.close = self._file.close

    def read(self, member: Member) -> bytes:
        offset, size = member["at"]
        if self._last[0] != member["at"]:  # several utterances may be parts of one member
            self._file.seek(offset)
            if len(contents := self._file.read(size)) < size:
                raise EOFError("the shard is cut short")
            self._last = member["at"], contents
        return self._last[1]


class _Parquet:
    def __init__(self, path: str | Path) -> None:
        self._file = open_parquet(path)
        self._group, self._first_row = -1, 0
        self._cells: list[Any] = []
        self._rest: Iterator[Any] = iter(())

    def close(self) -> None:
        self._file.close(force=True)

    def read(self, member: Member) -> bytes:
        group, row = member["at"]
        if group != self._group or row < self._first_row:
            self._group, self._first_row, self._cells = group, 0, []
            self._rest = self._file.iter_batches(_ROWS_AT_ONCE, [group], [member["column"]], use_threads=False)
        while row >= self._first_row + len(self._cells):
            if (batch := next(self._rest, None)) is None:
                raise EOFError("its row group is damaged")
            self._first_row, self._cells = self._first_row + len(self._cells), batch.column(0).to_pylist()
        return _audio_file(self._cells[row - self._first_row])


def _audio_file(cell: Any) -> bytes:
    """A cell holds a file, Hugging Face's {bytes, path}, or its decoded {array, sampling_rate}."""
    if isinstance(cell, dict) and cell.get("array") is not None:
        file, samples = io.BytesIO(), np.array(cell["array"])
        samples = samples.T if samples.ndim == 2 and len(samples) < samples.shape[1] else samples
        full_scale = 1 << 15 if samples.dtype.kind == "i" else 1
        soundfile.write(file, samples.astype(np.float32) / full_scale, cell["sampling_rate"], "FLOAT", format="AU")
        return file.getvalue()
    if not isinstance(contents := cell.get("bytes") if isinstance(cell, dict) else cell, bytes):
        raise ValueError("its cell holds no audio")
    return contents
