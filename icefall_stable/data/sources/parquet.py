"""Parquet files as Hugging Face keeps them, with the audio inside or in files beside them."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from icefall_stable.data.members import Member, open_parquet, remedy_for
from icefall_stable.data.records import Problem, Record
from icefall_stable.data.sources.fields import Columns, RowReader, columns_of_keys, own_audio_columns
from icefall_stable.data.sources.paths import NAMES_TRIED, choose_audio_folder
from icefall_stable.errors import UserError

_ROWS_PER_PART = 20_000
_DAMAGE = (OSError, ValueError, NotImplementedError)


class ParquetPart(NamedTuple):
    path: Path
    groups: list[int]
    root: Path  # relative paths start here or at the file's own folder
    damage: str | None = None


def parquet_parts(paths: Iterable[Path], root: Path) -> Iterator[ParquetPart]:
    for path in paths:
        try:
            metadata = (file := open_parquet(path)).metadata
            file.close(force=True)
        except _DAMAGE as error:
            yield ParquetPart(path, [], root, str(error))
            continue
        groups, rows = [], 0
        for group in range(metadata.num_row_groups):
            groups.append(group)
            if (rows := rows + metadata.row_group(group).num_rows) >= _ROWS_PER_PART:
                yield ParquetPart(path, groups, root)
                groups, rows = [], 0
        if groups:
            yield ParquetPart(path, groups, root)


def list_parquet(part: ParquetPart) -> list[Record]:
    """The audio's bytes are not read."""
    path = part.path
    if part.damage:
        return [Problem(path.name, "damaged-shard", f"{path} cannot be read ({part.damage}); {remedy_for(path)}")]
    file, records = open_parquet(path), list[Record]()
    try:
        layout = _Layout(path, file)
        sizes = [file.metadata.row_group(group).num_rows for group in range(file.num_row_groups)]
        for group in part.groups:
            first = sum(sizes[:group])
            try:
                records += list(layout.records(group, first, part.root))
            except _DAMAGE as error:
                detail = f"row group {group} of {path} cannot be read ({error}); copy it again"
                records += [Problem(f"{path.stem}-{first + row}", "unreadable", detail) for row in range(sizes[group])]
    finally:
        file.close(force=True)
    return records


class _Layout:
    """Which columns of a file hold what."""

    def __init__(self, path: Path, file: Any) -> None:
        self._path, self._file, self._shard = path, file, str(path)
        leaves = [file.schema.column(number) for number in range(len(file.schema))]
        self._leaves = [leaf.path for leaf in leaves]
        names = file.schema_arrow.names
        binary = [
            leaf.path for leaf in leaves if (leaf.physical_type, leaf.logical_type.type) == ("BYTE_ARRAY", "NONE")
        ]
        inside = [name for name in names if name in binary or f"{name}.bytes" in binary]
        inside += [name for name in names if f"{name}.sampling_rate" in self._leaves and name not in inside]
        named = columns_of_keys(tuple(inside), str(path)).get("audio")
        if not named and len(inside) > 1:
            raise UserError(f"In {path}, {' and '.join(inside)} may each be the audio. Rename the right one to audio.")
        self._audio: str | None = named[0] if named else next(iter(inside), None)
        numbers = {leaf.path for leaf in leaves if leaf.physical_type != "BYTE_ARRAY"}
        not_texts = {name for name in numbers if "text" in columns_of_keys((name,), "")}  # such as a class's label
        plain = tuple(name for name in names if name in self._leaves and name not in (*inside, *not_texts))
        self._columns: Columns = columns_of_keys(plain, str(path))
        if "text" not in self._columns or not (self._audio or "audio" in self._columns):
            raise UserError(f"{path} has the columns {', '.join(names)}. It needs one named audio and one named text.")

    def records(self, group: int, first: int, root: Path) -> Iterator[Record]:
        own = [leaf for leaf in self._leaves if leaf == f"{self._audio}.path"]
        wanted = [*dict.fromkeys(key for key, _ in self._columns.values()), *own]
        rows = self._file.read_row_group(group, wanted, use_threads=False).flatten().to_pylist()
        key = self._columns.get("audio", [None])[0]
        names = [str((own and row[own[0]]) or row.get(key) or "") for row in rows]
        inside, for_inside = self._is_inside(group, len(rows)), own_audio_columns(self._columns)
        beside = [name for name, is_inside in zip(names, inside, strict=True) if not is_inside][:NAMES_TRIED]
        reader = RowReader(choose_audio_folder(self._path.parent, beside, [root, self._path.parent.parent]))
        columns = self._columns | {"audio": ("", 1.0)}
        if beside and "channel" in columns:
            reader.survey_channels((row | {"": name}, columns) for row, name in zip(rows, names, strict=True))
        for number, (row, name) in enumerate(zip(rows, names, strict=True)):
            place = f"{self._shard}, row {first + number + 1}"
            if inside[number] and self._audio:
                name = name or f"{self._path.stem}-{first + number}.audio"
                member = Member(name=name, at=[group, number], column=self._audio)
                yield reader.record(row, for_inside, place, (self._shard, member))
            else:
                yield reader.record(row | {"": name}, columns, place)

    def _is_inside(self, group: int, rows: int) -> list[bool]:
        """For each row. The statistics of a row group usually say it for all."""
        if (leaf := f"{self._audio}.bytes") not in self._leaves:
            return [self._audio is not None] * rows
        statistics = self._file.metadata.row_group(group).column(self._leaves.index(leaf)).statistics
        if statistics is not None and statistics.has_null_count and statistics.null_count in (0, rows):
            return [statistics.null_count == 0] * rows
        batches = self._file.iter_batches(32, [group], [leaf], use_threads=False)
        return [valid for batch in batches for valid in batch.column(0).flatten()[0].is_valid().to_pylist()]
