"""A lhotse cut, as the dictionary in its manifest: its text, its features and its audio.

lhotse can run a command or fetch an address that a manifest names. Here only local files are ever opened.
"""

import functools
import itertools
import math
import os
import zlib
from collections.abc import Iterable, Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any, BinaryIO

import lilcom
import numpy as np

from icefall_stable.common.constants import SAMPLE_RATE
from icefall_stable.data.audio import Channel, open_audio
from icefall_stable.data.manifests.supervisions import (
    Cut,
    audible_tracks,
    cut_duration,
    spoken_channels,
    spoken_supervisions,
)
from icefall_stable.data.members import Member, describe_member, read_member
from icefall_stable.features.fbank import FEATURE_DIM, FRAME_SHIFT, compute_fbank, count_frames
from icefall_stable.features.resampling import change_speed, resample

ARCHIVE_PREFIX = "shard-"

_CHUNK_FRAMES = 500  # fixed by lhotse's lilcom_chunky format
_TICK_POWER = -5  # values are stored to within 2 ** -6, as in icefall
_FRAME_TOLERANCE = 2
_AUDIO_FRAME_TOLERANCE = 50
_FBANK_TYPES = ("kaldi-fbank", "kaldifeat-fbank", "fbank")  # lhotse's names for implementations of Kaldi's
_FOLDERS_ABOVE = 4
_STAMPED_BYTES = 1 << 15
# The others start a program or need a package of their own.
_TRANSFORMS = ("Speed", "Resample", "Volume", "ReverbWithImpulseResponse", "Clipping")
# The others can run a command, fetch an address or unpickle.
_STORAGE = ("lilcom_chunky", "lilcom_files", "numpy_files", "numpy_hdf5", "lilcom_hdf5", "chunked_lilcom_hdf5")


def cut_text(cut: Cut) -> str:
    texts: list[Any] = [supervision.get("text") for supervision in spoken_supervisions(cut)]
    if not texts or None in texts:
        raise ValueError("it has no transcript")
    return " ".join(texts)


def cut_written(cut: Cut) -> str:
    """The transcript with the case, punctuation and digits of its source, where the cut has kept those."""
    texts: list[Any] = [(one.get("custom") or {}).get("written") for one in spoken_supervisions(cut)]
    return " ".join(texts) if texts and all(isinstance(text, str) for text in texts) else cut_text(cut)


def cut_member(cut: Cut) -> Member | None:
    """Where its audio lies in the shard that its recording names, if that is one."""
    return (cut.get("custom") or {}).get("member")


def is_plain(cut: Cut) -> bool:
    """Whether its sound is a part of one file, at most at another rate or speed."""
    if "tracks" in cut or cut.get("type") == "PaddingCut":
        return False
    recording, channels = cut.get("recording") or {}, spoken_channels(cut)
    files = [one for one in recording.get("sources", ()) if not set(one["channels"]).isdisjoint(channels or ())]
    return len(files) < 2 and all(one["name"] in ("Speed", "Resample") for one in recording.get("transforms") or ())


def require_usable_features(cut: Cut) -> None:
    """Refuse stored features that are not the model's, which would be read without complaint and give nonsense."""
    for stored in filter(None, (track.get("features") for _, track in audible_tracks(cut))):
        kind, rate = stored.get("type", "fbank"), stored.get("sampling_rate", SAMPLE_RATE)
        bins, shift = stored.get("num_features", FEATURE_DIM), stored["frame_shift"]
        if kind not in _FBANK_TYPES or (rate, bins) != (SAMPLE_RATE, FEATURE_DIM) or abs(shift - FRAME_SHIFT) > 1e-6:
            raise ValueError(
                f"its stored features are {kind} of {rate} Hz audio, with {bins} bins and frames {shift} s apart, and "
                f"the model needs kaldi-fbank of {SAMPLE_RATE} Hz audio, with {FEATURE_DIM} bins and {FRAME_SHIFT} s; "
                "use --on-the-fly-feats true, or run `icefall-stable prepare` on the manifest"
            )


def describe_failure(error: Exception) -> str:
    reason = str(error).partition("\n[extra info]")[0]  # after that, lhotse prints the whole cut
    return f"it lacks the field {error}" if isinstance(error, KeyError) else reason or type(error).__name__


def store_features(archive: BinaryIO, features: np.ndarray) -> tuple[str, str]:
    """Append (T, 80) to an archive in lhotse's lilcom_chunky format. Returns the storage key and a checksum."""
    chunks = [
        lilcom.compress(features[first : first + _CHUNK_FRAMES], tick_power=_TICK_POWER)
        for first in range(0, len(features), _CHUNK_FRAMES)
    ]
    key = ",".join(map(str, [archive.tell(), *map(len, chunks)]))
    archive.write(stored := b"".join(chunks))
    return key, _checksum(key, stored)


def load_features(cut: Cut, manifest_dir: Path, from_audio: bool = False, fetched: bytes | None = None) -> np.ndarray:
    """fbank features (T, 80): the stored ones, or those of the audio if it is asked for or there are none."""
    expected = count_frames(round(cut_duration(cut) * SAMPLE_RATE))
    if from_audio or not has_features(cut):
        features, tolerance = compute_fbank(load_audio(cut, manifest_dir, fetched)).numpy(), _AUDIO_FRAME_TOLERANCE
    else:
        features, tolerance = _stored_features(cut, manifest_dir, expected), _FRAME_TOLERANCE
    if features.ndim != 2 or features.shape[1] != FEATURE_DIM:
        raise ValueError(f"its features have shape {features.shape}, not (frames, {FEATURE_DIM})")
    if len(features) < expected - tolerance:
        raise ValueError(f"it has {len(features)} frames where its duration needs {expected}")
    return features.astype(np.float32, copy=False)


def load_audio(cut: Cut, manifest_dir: Path, fetched: bytes | None = None) -> np.ndarray:
    """Mono samples (n,) at 16 kHz. `fetched` is its member, if that has been read from its shard already."""
    if not is_plain(cut):
        return _mixed_audio(cut, manifest_dir)
    (path, channel), member, custom = audio_source(cut, manifest_dir), cut_member(cut), cut.get("custom") or {}
    name, factor = describe_member(path, member), speed_factor(cut)
    source = path if not member else read_member(path, member) if fetched is None else fetched
    if has_changed_audio(cut, source):
        raise ValueError(f"{name} is not the file that was prepared; put that back, or run the preparation again")
    # A stamp of the size alone is from a release whose times ran on through the gaps in a container's sound.
    fill_gaps = custom.get("audio_stamp", "").count(":") != 1
    with open_audio(source, custom.get("track"), name) as file:
        samples = change_speed(file.read(cut["start"] * factor, cut["duration"] * factor, channel, fill_gaps), factor)
    if (seconds := len(samples) / SAMPLE_RATE) < cut["duration"] - _AUDIO_FRAME_TOLERANCE * FRAME_SHIFT:
        raise ValueError(f"{name} has only {seconds:.2f} s of its {cut['duration']:.2f} s; has the file changed?")
    return samples


def audio_stamp(source: str, audio: Path | bytes, share: Sequence[float] = ()) -> str:
    """The size and checksums of what a manifest calls `source`, tied to that name as a checksum is to its key.

    A file may hold hours, and be read for each of its cuts. So one checksum is of its start, its middle and its end,
    and another of the cut's own bytes. `share` says from where to where those lie, as parts of the file's length. That
    is exact at a constant bit rate, and at any other an edit changes the size.
    """
    name = f"{zlib.crc32(os.fsencode(source)):08x}"
    if isinstance(audio, bytes):
        return f"{name}:{len(audio)}:{zlib.crc32(audio):08x}"
    with audio.open("rb", buffering=0) as file:
        size = os.fstat(file.fileno()).st_size
        starts = sorted({0, max(0, (size - _STAMPED_BYTES) // 2), max(0, size - _STAMPED_BYTES)})
        stamp = f"{name}:{size}:{_crc_of_blocks(file, starts):08x}"
        if not share or size <= 3 * _STAMPED_BYTES:
            return stamp
        first, end = (round(part * size) for part in share)
        own = range(max(0, first - _STAMPED_BYTES), min(size, end + _STAMPED_BYTES), _STAMPED_BYTES)
        return f"{stamp}:{_crc_of_blocks(file, own):08x}:{share[0]}:{share[1]}"


def _crc_of_blocks(file: BinaryIO, starts: Iterable[int]) -> int:
    return functools.reduce(lambda crc, at: zlib.crc32(os.pread(file.fileno(), _STAMPED_BYTES, at), crc), starts, 0)


def has_changed_audio(cut: Cut, audio: Path | bytes) -> bool:
    """A stamp for another name is left over from a recording that the user has since replaced in the manifest."""
    if not ((stamp := (cut.get("custom") or {}).get("audio_stamp")) and cut.get("recording")):
        return False
    stamped = stamp.split(":")
    try:
        present = audio_stamp(cut["recording"]["sources"][0]["source"], audio, list(map(float, stamped[4:]))).split(":")
    except OSError:  # reading it will say why
        return False
    return stamped[0] == present[0] and stamped != present[: len(stamped)]


def audio_source(cut: Cut, manifest_dir: Path) -> tuple[Path, Channel]:
    """A plain cut's audio file, and its channels there."""
    if not cut.get("recording"):
        raise ValueError("it has no recording")
    channels = spoken_channels(cut)
    for source in cut["recording"]["sources"]:
        if set(channels or ()) <= set(source["channels"]):
            _require_local(source)
            path = _moved_along(source["source"], cut, manifest_dir) or locate(source["source"], manifest_dir)
            numbers = [source["channels"].index(channel) for channel in channels or source["channels"]]
            return path, numbers[0] if len(numbers) == 1 else numbers or None
    raise ValueError(f"its recording has no channel {cut.get('channel', 0)}")


def speed_factor(cut: Cut) -> float:
    """How many times as fast as its file a plain cut is played."""
    transforms = (cut.get("recording") or {}).get("transforms") or ()
    return math.prod(one["kwargs"]["factor"] for one in transforms if one["name"] == "Speed")


@functools.lru_cache(maxsize=4096)
def locate(stored: str, manifest_dir: Path) -> Path:
    """Where a path from a manifest is now, although the folder may have moved or the working directory changed."""
    path = Path(stored)
    tails = [manifest_dir.joinpath(*path.parts[first:]) for first in range(1, len(path.parts))]
    if not path.is_absolute():
        roots = [manifest_dir, *manifest_dir.absolute().parents][:3]
        candidates = [*(root / path for root in roots), *tails, path]
    elif path.name.startswith(ARCHIVE_PREFIX):
        # Our archives are named after their contents, so a copied folder can safely prefer its own.
        candidates = [*tails, path]
    else:
        # Outside the folder, a file's name alone is too weak a sign.
        above = list(manifest_dir.absolute().parents)[:_FOLDERS_ABOVE]
        nearby = (root.joinpath(*path.parts[first:]) for first in range(1, len(path.parts) - 1) for root in above)
        candidates = [path, *tails, *nearby]
    return next((place for place in candidates if place.exists()), manifest_dir / path).absolute()


def _moved_along(audio: str, cut: Cut, manifest_dir: Path) -> Path | None:
    """Missing audio, if it lies beside the folder as it did when `prepare` wrote the path of the cut's archive."""
    archive = Path((cut.get("features") or {}).get("storage_path", ""))
    if not (archive.is_absolute() and archive.name.startswith(ARCHIVE_PREFIX)) or Path(audio).exists():
        return None
    path = manifest_dir.absolute() / os.path.relpath(audio, archive.parent.parent)
    return path if path.is_file() else None


def has_features(cut: Cut) -> bool:
    """Features of several channels cannot be mixed, so such a cut is read from its audio."""
    tracks = [track for _, track in audible_tracks(cut) if track.get("type") != "PaddingCut"]
    return bool(tracks) and all(
        track.get("features") and not (track.get("recording") and np.size(track["features"].get("channels", 0)) > 1)
        for track in tracks
    )


def _stored_features(cut: Cut, manifest_dir: Path, num_frames: int) -> np.ndarray:
    require_usable_features(cut)
    if "tracks" in cut:
        return _lhotse_cut(cut, manifest_dir, without="recording").load_features()
    _require_local(stored := cut["features"])
    kind, key, path = stored["storage_type"], stored["storage_key"], locate(stored["storage_path"], manifest_dir)
    if (first := round((cut["start"] - stored["start"]) / FRAME_SHIFT)) < -_FRAME_TOLERANCE:
        raise ValueError(f"it starts at {cut['start']} s, before its stored features do")
    frames = slice(max(0, first), max(0, first) + num_frames)
    if kind == "lilcom_chunky":
        return _read_chunks(path, key, (cut.get("custom") or {}).get("features_checksum", ""), frames)
    if kind == "numpy_files":
        return np.array(np.load(path / key, mmap_mode="r", allow_pickle=False)[frames])
    from lhotse.features.io import get_reader

    return get_reader(kind)(path).read(key, frames.start, frames.stop)


def _read_chunks(path: Path, key: str, checksum: str, frames: slice) -> np.ndarray:
    """Only the chunks that hold `frames` are decompressed, since a key may cover a whole long recording."""
    edges = list(itertools.accumulate(map(int, key.split(","))))
    if edges[-1] > path.stat().st_size:
        raise ValueError(f"{path} is cut short; run the preparation again")
    first, last = frames.start // _CHUNK_FRAMES, (frames.stop - 1) // _CHUNK_FRAMES
    with path.open("rb") as archive:
        # A checksum for another key is left over from features that the user has since replaced.
        archive.seek(edges[0])
        if checksum.startswith(f"{key}:") and checksum != _checksum(key, archive.read(edges[-1] - edges[0])):
            raise ValueError(f"{path} has changed since its manifest was written; run the preparation again")
        spans = itertools.pairwise(edges[first : last + 2])
        chunks = [lilcom.decompress(os.pread(archive.fileno(), end - start, start)) for start, end in spans]
    skipped = first * _CHUNK_FRAMES
    return np.concatenate(chunks or [np.zeros((0, FEATURE_DIM))])[frames.start - skipped : frames.stop - skipped]


def _checksum(key: str, stored: bytes) -> str:
    return f"{key}:{zlib.crc32(stored):08x}"


def _require_local(part: dict[str, Any]) -> None:
    """Refuse a part of a cut (a source of audio, features or a transform) that needs more than a file to be read."""
    if "source" in part and part.get("type") != "file":
        raise ValueError(f"its audio is of type {part.get('type')!r}, and only files are read; save it as a file")
    if "storage_type" in part and (kind := part["storage_type"]) not in _STORAGE:
        raise ValueError(f"features stored as {kind!r} are not read; use --on-the-fly-feats true or prepare them again")
    if "kwargs" in part and part.get("name") not in _TRANSFORMS:
        raise ValueError(f"it has a {part.get('name')} transform; store its audio or features first")


def _mixed_audio(cut: Cut, manifest_dir: Path) -> np.ndarray:
    built = _lhotse_cut(cut, manifest_dir, without="features")
    samples = built.load_audio(mono_downmix=True) if "tracks" in cut else built.load_audio()
    if samples is None:
        raise ValueError("it has no recording")
    return resample(samples.mean(axis=0, dtype=np.float32), Fraction(SAMPLE_RATE, built.sampling_rate))


def _lhotse_cut(cut: Cut, manifest_dir: Path, without: str) -> Any:
    """lhotse computes mixed, padded and reverberated cuts, from a copy that names only local files."""
    from lhotse.cut.set import deserialize_cut

    seed = zlib.crc32(ascii(cut.get("id")).encode())

    def local_copy(value: Any) -> Any:
        if isinstance(value, list):
            return [local_copy(item) for item in value]
        if not isinstance(value, dict):
            return value
        dropped = ("custom", "supervisions", without)
        copy = {key: local_copy(item) for key, item in value.items() if key not in dropped}
        if "supervisions" in value and isinstance(value.get("channel"), list):
            copy["channel"] = spoken_channels(value) or value["channel"]
        _require_local(copy)
        for key in copy.keys() & {"source", "storage_path"}:
            if not (path := locate(copy[key], manifest_dir)).exists():
                raise ValueError(f"{path} does not exist")
            copy[key] = str(path)
        if "max_T60" in copy:  # a simulated room, which would otherwise differ each time that it is read
            copy |= {key: seed for key in ("room_seed", "source_seed") if copy.get(key) is None}
        return copy

    return deserialize_cut({"type": "MonoCut"} | local_copy(cut))
