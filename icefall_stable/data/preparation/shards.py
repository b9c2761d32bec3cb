"""Examined utterances in shards: a record of them, and an archive of any features, both named after what went in.

A shard whose files are whole is never computed again, which makes the longest stage restartable, and quick after a
small change to the corpus.
"""

import contextlib
import functools
import gzip
import json
import logging
import os
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from icefall_stable.common.console import track
from icefall_stable.common.constants import SAMPLE_RATE
from icefall_stable.common.files import atomic_path
from icefall_stable.common.keys import fingerprint
from icefall_stable.common.pool import Pool
from icefall_stable.data.manifests.cuts import ARCHIVE_PREFIX, audio_stamp, has_changed_audio, store_features
from icefall_stable.data.manifests.manifest import write_jsonl
from icefall_stable.data.manifests.supervisions import Cut
from icefall_stable.data.members import MemberReader
from icefall_stable.data.preparation.examine import Examination, examine
from icefall_stable.data.prepared import FORMAT_VERSION
from icefall_stable.data.records import Utterance, split_role
from icefall_stable.errors import UserError
from icefall_stable.features.fbank import FEATURE_DIM, FRAME_SHIFT, lhotse_fbank
from icefall_stable.features.resampling import change_speed

logger = logging.getLogger(__name__)

# What is known about one utterance: id, text, speaker, split, model_labelled, seconds, digest, trimmed, problems, and
# its cuts (the original first; none if it is unusable).
Entry = dict[str, Any]

_MEAN_SHARD_SIZE, _MAX_SHARD_SIZE = 128, 256
_MAX_MEMBERS = 4096
_DECODING_VERSION = 3  # of the formats other than WAV and FLAC; earlier ones missed some files' ends and gaps
_EARLIER_FIELDS = (
    10  # of an Utterance; the others count only where they are set, so that earlier shards keep their names
)


class Storing(NamedTuple):
    """What is made of each utterance. Features that are all there is of one are always kept."""

    speeds: tuple[float, ...]
    features: bool = True


def group_into_shards(utterances: Iterable[Utterance]) -> Iterator[list[Utterance]]:
    """Where one ends depends on the ids, or on the source's own shards, so that a change leaves most as they were."""
    shard: list[Utterance] = []
    for one in utterances:
        if shard and (one.member or shard[-1].member) and one.audio != shard[-1].audio:
            yield shard
            shard = []
        shard.append(one)
        is_full = len(shard) == (_MAX_MEMBERS if one.member else _MAX_SHARD_SIZE)
        if is_full or (not one.member and fingerprint(one.id) % _MEAN_SHARD_SIZE == 0):
            yield shard
            shard = []
    if shard:
        yield shard


def make_shards(utterances: Iterable[Utterance], total: int, folder: Path, storing: Storing, pool: Pool) -> list[str]:
    """Compute the shards that are missing or damaged, and return the names of all."""
    if storing.features:
        lhotse_fbank(np.zeros(0))  # so that the workers inherit lhotse instead of each importing it
    shards = pool.map(functools.partial(_make_shard, folder.absolute(), storing), group_into_shards(utterances))
    names, kept = [], 0
    for name, size, was_whole in track(shards, "Checking the audio", total, size=lambda shard: shard[1]):
        names.append(name)
        kept += size * was_whole
    if kept:
        logger.info("%d of %d utterances were up to date.", kept, total)
    return names


def read_entries(folder: Path, names: Iterable[str]) -> Iterator[Entry]:
    """The entries of these shards, with each cut pointing to where its archive is now."""
    for name in names:
        record = _read_intact_shard(folder, name)
        if record is None:
            raise UserError(f"{folder / name}.* is missing or damaged. Run the preparation again from --stage 2.")
        archive = str(folder.absolute() / f"{name}.lca")
        for entry in record["entries"]:
            for cut in entry["cuts"]:
                if "features" in cut:
                    cut["features"]["storage_path"] = archive
            yield entry


def describe(found: Examination, storing: Storing, archive: BinaryIO | None = None) -> Entry:
    """The entry of an utterance. Its features go to `archive`, if there is one."""
    utterance, digest = found.utterance, found.digest
    entry: Entry = {key: getattr(utterance, key) for key in ("id", "text", "speaker", "split", "model_labelled")}
    entry |= {"seconds": found.seconds, "digest": digest, "trimmed": found.trimmed, "cuts": []}
    entry["problems"] = [vars(problem) for problem in found.problems]
    if not found.is_usable:
        return entry
    notes = _notes(found, digest)
    for speed in storing.speeds if found.samples is not None and split_role(utterance.split) == "train" else [1.0]:
        seconds, features = found.seconds, found.features if storing.features or found.samples is None else None
        if speed != 1 and found.samples is not None:
            samples = change_speed(found.samples, speed)
            seconds, features = len(samples) / SAMPLE_RATE, lhotse_fbank(samples).numpy() if storing.features else None
        entry["cuts"].append(cut := _cut(found, speed, seconds, notes))
        if archive and features is not None:
            _store(cut, features, archive)
    return entry


def _make_shard(folder: Path, storing: Storing, utterances: list[Utterance]) -> tuple[str, int, bool]:
    key = _key(storing, utterances)
    while (record := _read_intact_shard(folder, name := f"{ARCHIVE_PREFIX}{key:016x}")) is not None:
        if not _is_outdated(utterances, record["entries"]):
            return name, len(utterances), True
        key = fingerprint(key)  # a manifest may still point into the old archive
    archive_path, has_archive = folder / f"{name}.lca", storing.features or not all(one.audio for one in utterances)
    with contextlib.ExitStack() as files:
        members = files.enter_context(MemberReader())
        partial = files.enter_context(atomic_path(archive_path)) if has_archive else None
        archive = files.enter_context(partial.open("wb")) if partial else None
        entries = [describe(examine(one, False, storing.features, members), storing, archive) for one in utterances]
    with write_jsonl(folder / f"{name}.json.gz") as write:
        checks = {"state": _file_state(archive_path), "crc32": _crc32(archive_path)} if has_archive else {}
        write(checks | {"entries": entries})
    return name, len(utterances), False


def _key(storing: Storing, utterances: list[Utterance]) -> int:
    state_of = functools.cache(_file_state)
    inputs = [(_contents(one), state_of(one.audio, one.member is not None)) for one in utterances]
    key = fingerprint(FORMAT_VERSION, storing.speeds, inputs, *["no features"] * (not storing.features))
    is_simple = all(one.audio.lower().endswith((".wav", ".flac")) for one in utterances if one.audio)
    return key if is_simple else fingerprint(key, _DECODING_VERSION)


def _is_outdated(utterances: list[Utterance], entries: list[Entry]) -> bool:
    """A file's size and time need not change for that: it may have been copied over, or a disk may be back."""
    with MemberReader() as members:
        for one, entry in zip(utterances, entries, strict=True):
            if entry["cuts"] and one.audio and not one.member and has_changed_audio(entry["cuts"][0], Path(one.audio)):
                return True
            if any(problem["kind"] == "unreadable" for problem in entry["problems"]):
                found = examine(one, False, False, members)
                if all(problem.kind != "unreadable" for problem in found.problems):
                    return True
    return False


def _contents(utterance: Utterance) -> tuple[Any, ...]:
    """What a shard's name depends on."""
    later = utterance.written, utterance.member, None if utterance.track is None else [utterance.track]
    return *[*vars(utterance).values()][:_EARLIER_FIELDS], *filter(None, (*later, utterance.model_labelled))


def _read_intact_shard(folder: Path, name: str) -> dict[str, Any] | None:
    """A shard's record, if its archive is as it was written. Only an archive that was touched is read to find out."""
    archive = folder / f"{name}.lca"
    with contextlib.suppress(OSError, EOFError, ValueError, KeyError, zlib.error):
        record = json.loads(gzip.decompress((folder / f"{name}.json.gz").read_bytes()))
        if "state" not in record or record["state"] == _file_state(archive) or record["crc32"] == _crc32(archive):
            return record
    return None


def _file_state(path: str | Path | None, is_shard: bool = False) -> list[int] | None:
    """A shard is too large to look into again, so any touch counts as a change."""
    with contextlib.suppress(OSError, ValueError):
        if path:
            status = Path(path).stat()
            return [status.st_size, status.st_mtime_ns, os.access(path, os.R_OK), *[status.st_ctime_ns] * is_shard]
    return None


def _crc32(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            checksum = zlib.crc32(block, checksum)
    return checksum


def _notes(found: Examination, digest: str) -> dict[str, Any]:
    """What all the cuts of an utterance have under "custom"."""
    utterance = found.utterance
    is_mixed = found.file_channels > 1 and not isinstance(utterance.channel, int)
    notes: dict[str, Any] = {"mix_channels": utterance.channel or True} if is_mixed else {}
    if utterance.audio and found.audio:
        notes |= {"audio_stamp": audio_stamp(utterance.audio, found.audio, found.share), "samples_digest": digest}
    return notes | {key: value for key in ("member", "track") if (value := getattr(utterance, key)) is not None}


def _cut(found: Examination, speed: float, seconds: float, notes: dict[str, Any]) -> Cut:
    """A lhotse MonoCut."""
    utterance = found.utterance
    suffix = "" if speed == 1 else f"_sp{speed}"
    cut_id, channel = utterance.id + suffix, int(np.min(utterance.channel)) if utterance.channel else 0
    span = {"start": round(utterance.start / speed, 6), "duration": seconds}
    supervision = {"id": cut_id, "recording_id": cut_id, "start": 0.0, "duration": seconds, "channel": channel}
    supervision |= {"text": utterance.text} | ({"speaker": utterance.speaker} if utterance.speaker else {})
    marks = {"labelled_by": "model" if utterance.model_labelled else None, "written": utterance.written}
    supervision |= {"custom": {key: mark for key, mark in marks.items() if mark}} if any(marks.values()) else {}
    cut = {"id": cut_id, **span, "channel": channel, "supervisions": [supervision]}
    if utterance.audio is not None:
        cut["recording"] = _recording(found, cut_id, speed, span["start"] + seconds)
    return cut | {"custom": dict(notes), "type": "MonoCut"}


def _store(cut: Cut, features: np.ndarray, archive: BinaryIO) -> None:
    key, cut["custom"]["features_checksum"] = store_features(archive, features)
    stored = {"type": "kaldi-fbank", "num_frames": len(features), "num_features": FEATURE_DIM}
    stored |= {"start": cut["start"], "duration": cut["duration"], "frame_shift": FRAME_SHIFT}
    stored |= {"sampling_rate": SAMPLE_RATE, "channels": cut["channel"]}
    cut["features"] = stored | {"storage_type": "lilcom_chunky", "storage_path": "", "storage_key": key}


def _recording(found: Examination, recording_id: str, speed: float, cut_end: float) -> dict[str, Any]:
    transforms: list[dict[str, Any]] = []
    if found.file_rate != SAMPLE_RATE:
        rates = {"source_sampling_rate": found.file_rate, "target_sampling_rate": SAMPLE_RATE}
        transforms.append({"name": "Resample", "kwargs": rates})
    if speed != 1:
        transforms.append({"name": "Speed", "kwargs": {"factor": speed}})
    channels = list(range(found.file_channels))
    num_samples = round(max(found.file_seconds / speed, cut_end) * SAMPLE_RATE)
    return {
        "id": recording_id,
        "sources": [{"type": "file", "channels": channels, "source": found.utterance.audio}],
        "sampling_rate": SAMPLE_RATE,
        "num_samples": num_samples,
        "duration": num_samples / SAMPLE_RATE,
        "channel_ids": channels,
    } | ({"transforms": transforms} if transforms else {})
