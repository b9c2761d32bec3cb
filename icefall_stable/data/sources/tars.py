"""Shards that are tars: WebDataset's, NeMo's with their manifest, and lhotse's Shar. Nothing is unpacked."""

import dataclasses
import itertools
import json
import re
import tarfile
import tempfile
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from icefall_stable.common.files import naming_tmpdir
from icefall_stable.common.keys import fingerprint
from icefall_stable.data.audio import AUDIO_SUFFIXES
from icefall_stable.data.manifests.manifest import read_jsonl, write_jsonl
from icefall_stable.data.members import Member, open_tar, remedy_for
from icefall_stable.data.records import Problem, Record, Utterance
from icefall_stable.data.sources.cut_manifest import cut_records
from icefall_stable.data.sources.fields import RowReader, columns_of_keys, own_audio_columns
from icefall_stable.data.sources.json_lines import parse_json, read_objects
from icefall_stable.errors import UserError

TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz")
SHAR_CUTS = re.compile(r"cuts\.\d+\.jsonl(?:\.gz)?")

_MAX_TEXT_BYTES = 1 << 20
_TEXT_REMEDY = "a .json must be JSON, and texts in UTF-8 or --encoding"
_NEMO_PART = re.compile(r"-sub\d+(?=(?:\.\w+)?$)")  # a further row for the same member
_NEMO_TAR = re.compile(r".*?(\d+)\.(?:tar|tar\.gz|tgz)")


class Contents(NamedTuple):
    files: list[tuple[str, int, int, str | None]]  # name, offset, size, and a small file's bytes as Latin-1
    damage: str | None

    def problems(self, tar: Path) -> list[Record]:
        return [Problem(tar.name, "damaged-shard", f"{tar} {self.damage}; {remedy_for(tar)}")] if self.damage else []

    def members(self) -> dict[str, Member]:
        return {name.removeprefix("./"): Member(name=name, at=[offset, size]) for name, offset, size, _ in self.files}


class NemoShard(NamedTuple):
    tar: Path
    rows: list[tuple[str, Any]]  # each with its place; a row that is not JSON is what was wrong with it


def scan_tar(path: Path, with_texts: bool) -> Contents:
    """Reading goes on after a damaged header, so that it costs only its own member."""
    files, damage, end = [], None, 0
    try:
        with open_tar(path) as file, tarfile.open(fileobj=file, mode="r:", ignore_zeros=True) as tar:
            while info := tar.next():
                if info.offset > end and (
                    info.offset % tarfile.RECORDSIZE or info.offset - end > 2 * tarfile.RECORDSIZE
                ):
                    damage = f"is damaged from byte {end} to {info.offset}, and the utterances there are lost"
                end = tar.offset
                if info.isreg() and not info.name.rpartition("/")[2].startswith("."):
                    is_text = with_texts and info.size <= _MAX_TEXT_BYTES and not _is_audio(info.name)
                    if is_text:
                        file.seek(info.offset_data)
                    text = file.read(info.size).decode("latin-1") if is_text else None
                    if text is None or len(text) == info.size:
                        files.append((info.name, info.offset_data, info.size, text))
            file.seek(end)
            if not 0 < len(tail := file.read(_MAX_TEXT_BYTES + 1)) <= _MAX_TEXT_BYTES or any(tail):
                raise EOFError("its end is missing")
    except FileNotFoundError:
        damage = "does not exist"
    except (OSError, EOFError, ValueError, tarfile.TarError, zlib.error) as error:
        damage = f"cannot be read beyond byte {end} ({error}), and the utterances after that are lost"
    return Contents(files, damage)


@dataclass(frozen=True)
class TarLister:
    """Each method gives the records of one shard."""

    lists_dir: Path | None
    encoding: str | None

    def web_dataset(self, tar: Path) -> list[Record]:
        """A sample is the members whose names agree up to the first dot: the audio, and a .txt, a .json or both."""
        contents, reader = self._contents(tar, with_texts=True), RowReader(tar.parent)
        records, has_text = contents.problems(tar), set[bool]()
        for key, files in _samples(contents.files):
            place, name = f"{key} in {tar}", key.rpartition("/")[2]
            audio = [Member(name=one, at=[offset, size]) for one, offset, size, _ in files if _is_audio(one)]
            try:
                row = self._row(key, files)
            except (ValueError, RecursionError) as error:
                records.append(Problem(name, "bad-record", f"{place}: {error}; {_TEXT_REMEDY}"))
                continue
            columns = own_audio_columns(columns_of_keys(tuple(row), str(tar)))
            has_text |= {"text" in columns} if audio else set()
            if len(audio) == 1:
                records.append(reader.record(row, columns, place, (str(tar), audio[0])))
            elif audio or ("text" in columns and not name.lower().startswith(("readme", "licen"))):
                records.append(Problem(name, "bad-record", f"{place} has {len(audio)} audio files, and needs one"))
        if has_text != {False} or contents.damage:
            return records
        cause = f"{tar} has no .txt or .json with a text beside its audio; if it is an archive of a corpus, unpack it"
        return [Problem(one.id, "no-text", cause) for one in records]

    def nemo(self, shard: NemoShard) -> list[Record]:
        tar, reader = shard.tar, RowReader(shard.tar.parent)
        if not shard.rows:
            return [Problem(tar.name, "missing-shard", f"no manifest lists the utterances in {tar}")]
        contents = self._contents(tar, with_texts=False)
        members, records = contents.members(), list[Record]()
        for place, row in shard.rows:
            if not isinstance(row, dict):
                records.append(Problem(place, "bad-record", row))
                continue
            name = str(row.get("audio_filepath", ""))
            if row.get("_skipme"):
                records.append(Problem(Path(name).stem, "skipped", f"{place} is marked _skipme"))
            elif member := members.get(name) or members.get(_NEMO_PART.sub("", name)):
                record = reader.record(row, columns_of_keys(tuple(row), str(tar)), place, (str(tar), member))
                if isinstance(record, Utterance) and type(channel := row.get("channel_selector")) is int:
                    record = dataclasses.replace(record, channel=channel)
                records.append(record)
            else:
                cause = f"{tar} {contents.damage}" if contents.damage else f"it is not in {tar}"
                records.append(Problem(Path(name).stem or place, "unreadable", f"{place} lists {name}, but {cause}"))
        return sorted(records, key=lambda one: one.member["at"] if isinstance(one, Utterance) and one.member else [])

    def shar(self, cuts: Path) -> list[Record]:
        """The tar holds each cut's own audio, under its id. Stored features are not used."""
        tar = cuts.with_name(f"recording.{cuts.name.split('.')[1]}.tar")
        contents, records = self._contents(tar, with_texts=False), list[Record]()
        members = {name.rpartition(".")[0]: one for name, one in contents.members().items() if _is_audio(name)}

        def located() -> Iterator[tuple[str, dict[str, Any] | Problem]]:
            for place, cut in read_objects(cuts, "utf-8"):
                if isinstance(cut, Problem):
                    yield place, cut
                elif (member := members.get(str(cut.get("id")))) and isinstance(
                    recording := cut.get("recording"), dict
                ):
                    source = {"type": "file", "channels": recording.get("channel_ids", [0]), "source": str(tar)}
                    changes = {"recording": recording | {"sources": [source]}, "features": None}
                    yield place, cut | changes | {"custom": {"member": member}}
                else:
                    cause = f"{tar} {contents.damage}" if contents.damage else f"its audio is not in {tar}"
                    yield place, Problem(str(cut.get("id", place)), "unreadable", f"{place}: {cause}")

        try:
            records.extend(cut_records(located(), cuts, None, False, cuts.parent))
        except UserError as error:
            records.append(Problem(cuts.name, "damaged-shard", str(error)))
        return records

    def _row(self, key: str, files: list[tuple[str, int, int, str | None]]) -> dict[str, Any]:
        """A file such as .txt or .speaker is a field, and so is each key of a .json."""
        row: dict[str, Any] = {}
        for name, _, _, text in files:
            ending = name[len(key) + 1 :].lower()
            field = ending.removesuffix(".txt")
            field = "text" if ending == "txt" or (field != ending and _is_audio(f".{field}")) else field
            if text is not None and (is_json := ending.endswith("json")) | bool(columns_of_keys((field,), "")):
                decoded = text.encode("latin-1").decode(self.encoding or "utf-8").lstrip("\ufeff")
                value = parse_json(decoded) if is_json else None
                row = value | row if isinstance(value, dict) else row | ({} if is_json else {field: decoded.strip()})
        return row

    def _contents(self, tar: Path, with_texts: bool) -> Contents:
        if self.lists_dir is None or not tar.is_file():
            return scan_tar(tar, with_texts)
        status, kept = tar.stat(), self.lists_dir / f"{fingerprint(str(tar)):016x}.json.gz"
        state = [status.st_size, status.st_mtime_ns, status.st_ctime_ns, with_texts]
        with suppress(OSError, UserError, ValueError, KeyError):
            (found,) = read_jsonl(kept)
            if found["state"] == state:
                return Contents(found["files"], None)
        if not (contents := scan_tar(tar, with_texts)).damage:
            with write_jsonl(kept) as write:
                write({"state": state, "files": contents.files})
        return contents


def is_nemo_manifest(path: Path, encoding: str | None) -> bool:
    """Whether its first row names a shard and no file of its own."""
    with suppress(UserError):
        row = next((row for _, row in read_objects(path, encoding) if isinstance(row, dict)), {})
        return "shard_id" in row and not (path.parent / str(row.get("audio_filepath"))).is_file()
    return False


def nemo_shards(
    manifests: Sequence[Path], folder: Path, encoding: str | None, expected: Sequence[Path] = ()
) -> Iterator[NemoShard]:
    """The rows of each tar. They are sorted on the disk, as a manifest may have millions in any order.

    One of the `expected` tars that no manifest lists comes with none.
    """
    names = sorted(folder.iterdir(), key=lambda path: path.name.startswith("audio_"))
    tars = {int(match[1]): path for path in names if (match := _NEMO_TAR.fullmatch(path.name))}

    def shard_of(item: tuple[str, Any]) -> int:
        number = (
            str(item[1].get("shard_id")).removesuffix(".0") if isinstance(item[1], dict) else ""
        )  # as pandas writes
        return int(number) if number.isdecimal() else -1

    with naming_tmpdir(), tempfile.TemporaryDirectory() as scratch:
        rows = itertools.chain.from_iterable(read_objects(manifest, encoding) for manifest in manifests)
        for number, group in itertools.groupby(rows, key=shard_of):
            with Path(scratch, str(number)).open("a") as file:
                for place, row in group:
                    fault = row.detail if isinstance(row, Problem) else f"{place} has no shard_id"
                    file.write(json.dumps([place, fault if number < 0 else row]) + "\n")
        for number in (listed := sorted(int(path.name) for path in Path(scratch).iterdir())):
            tar = tars.get(number, folder / f"audio_{number}.tar")
            yield NemoShard(tar, list(read_jsonl(Path(scratch, str(number)))))
    unlisted = {tars[number] for number in tars.keys() - set(listed)}
    yield from (NemoShard(tar, []) for tar in expected if tar in unlisted)


def _is_audio(name: str) -> bool:
    return name.lower().endswith((*AUDIO_SUFFIXES, ".audio"))


def _samples(files: list[Any]) -> Iterator[tuple[str, list[Any]]]:
    """Names may have dots of their own, as in talk.0.5-3.1.wav. A file goes with the audio that starts its name."""
    samples = defaultdict(list)
    for file in files:
        folder, slash, name = file[0].rpartition("/")
        samples[folder + slash + name.partition(".")[0]].append(file)
    for key, group in samples.items():
        stems, parts = {file[0].rpartition(".")[0] for file in group if _is_audio(file[0])}, defaultdict(list)
        for file in group:
            stem = file[0]
            while len(stem) > len(key) and stem not in stems:
                stem = stem.rpartition(".")[0]
            parts[stem].append(file)
        # In a.clean.wav with a.txt, the dot is WebDataset's own.
        yield from parts.items() if len(parts.get(key, ())) == 0 or len(stems) > 1 else [(key, group)]
