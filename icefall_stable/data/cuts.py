"""A lhotse cut, as the dictionary in its manifest: its text, its features and its audio.

lhotse can run a command or fetch an address that a manifest names. Here only local files are ever opened.
"""

import functools
import itertools
import zlib
from pathlib import Path
from typing import Any, BinaryIO

import lilcom
import numpy as np

from icefall_stable.data.audio import SAMPLE_RATE, change_speed, read_audio
from icefall_stable.features.fbank import FBANK, FEATURE_DIM, FRAME_SHIFT, Fbank, compute_fbank, count_frames
from icefall_stable.features.front_end import FrontEnd

Cut = dict[str, Any]

ARCHIVE_PREFIX = "shard-"

_CHUNK_FRAMES = 500  # fixed by lhotse's lilcom_chunky format
_TICK_POWER = -5  # values are stored to within 2 ** -6, as in icefall
_FRAME_TOLERANCE = 2
_AUDIO_FRAME_TOLERANCE = 50
_READ_BY_LHOTSE = ("lilcom_files", "numpy_hdf5", "lilcom_hdf5", "chunked_lilcom_hdf5")


def cut_text(cut: Cut) -> str:
    texts = [supervision.get("text") for supervision in cut.get("supervisions") or []]
    if not texts or None in texts:
        raise ValueError("it has no transcript")
    return " ".join(texts)


def require_plain_cut(cut: Cut) -> None:
    if cut.get("type", "MonoCut") not in ("MonoCut", "MultiCut", "Cut"):
        raise ValueError(f"it is a {cut['type']}; make it a plain cut, for instance with lhotse's save_audios")


def describe_failure(error: Exception) -> str:
    return f"it lacks the field {error}" if isinstance(error, KeyError) else str(error) or type(error).__name__


def store_features(archive: BinaryIO, features: np.ndarray) -> tuple[str, str]:
    """Append (T, 80) to an archive in lhotse's lilcom_chunky format. Returns the storage key and a checksum."""
    chunks = [
        lilcom.compress(features[first : first + _CHUNK_FRAMES], tick_power=_TICK_POWER)
        for first in range(0, len(features), _CHUNK_FRAMES)
    ]
    key = ",".join(map(str, [archive.tell(), *map(len, chunks)]))
    archive.write(stored := b"".join(chunks))
    return key, _checksum(key, stored)


def load_features(cut: Cut, manifest_dir: Path, from_audio: bool = False, front_end: FrontEnd = FBANK) -> np.ndarray:
    """Features (T, 80): the stored ones, or those of the audio if it is asked for or there are none.

    Another front end than the stored one always reads the audio.
    """
    require_plain_cut(cut)
    if not isinstance(front_end, Fbank):
        return front_end(_load_audio(cut, manifest_dir)).numpy()
    expected = count_frames(round(cut["duration"] * SAMPLE_RATE))
    if from_audio or not cut.get("features"):
        features, tolerance = compute_fbank(_load_audio(cut, manifest_dir)).numpy(), _AUDIO_FRAME_TOLERANCE
    else:
        features, tolerance = _stored_features(cut, manifest_dir, expected), _FRAME_TOLERANCE
    if features.ndim != 2 or features.shape[1] != FEATURE_DIM:
        raise ValueError(f"its features have shape {features.shape}, not (frames, {FEATURE_DIM})")
    if len(features) < expected - tolerance:
        raise ValueError(f"it has {len(features)} frames where its duration needs {expected}")
    return features.astype(np.float32, copy=False)


def audio_source(cut: Cut, manifest_dir: Path) -> tuple[Path, int | None]:
    """The cut's audio file, and its channel there (None: the mean of all)."""
    if not cut.get("recording"):
        raise ValueError("it has no recording")
    channel = cut.get("channel", 0)
    mixed = isinstance(channel, list) or (cut.get("custom") or {}).get("mix_channels", False)
    first = channel[0] if isinstance(channel, list) else channel
    for source in cut["recording"]["sources"]:
        if first in source["channels"]:
            if source["type"] != "file":
                raise ValueError(f"its audio is of type {source['type']!r}, and only files are read; save it as a file")
            return locate(source["source"], manifest_dir), None if mixed else source["channels"].index(first)
    raise ValueError(f"its recording has no channel {first}")


def speed_factor(cut: Cut) -> float:
    factor = 1.0
    for transform in cut["recording"].get("transforms") or []:
        if transform["name"] == "Speed":
            factor *= transform["kwargs"]["factor"]
        elif transform["name"] != "Resample":
            raise ValueError(f"its recording has a {transform['name']} transform; store its audio or features first")
    return factor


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
        candidates = [path, *tails]
    return next((place for place in candidates if place.exists()), manifest_dir / path).absolute()


def _load_audio(cut: Cut, manifest_dir: Path) -> np.ndarray:
    path, channel = audio_source(cut, manifest_dir)
    factor = speed_factor(cut)
    return change_speed(read_audio(path, cut["start"] * factor, cut["duration"] * factor, channel), factor)


def _stored_features(cut: Cut, manifest_dir: Path, num_frames: int) -> np.ndarray:
    stored = cut["features"]
    kind, key = stored["storage_type"], stored["storage_key"]
    if abs(stored["frame_shift"] - FRAME_SHIFT) > 1e-6:
        raise ValueError(f"its frames are {stored['frame_shift']} s apart, not {FRAME_SHIFT} s")
    if kind not in ("lilcom_chunky", "numpy_files", *_READ_BY_LHOTSE):
        raise ValueError(f"features stored as {kind!r} are not read; use --on-the-fly-feats true or prepare them again")
    path = locate(stored["storage_path"], manifest_dir)
    if kind == "lilcom_chunky":
        matrix = _read_chunks(path, key, (cut.get("custom") or {}).get("features_checksum", ""))
    elif kind == "numpy_files":
        matrix = np.load(path / key, allow_pickle=False)
    else:
        from lhotse.features.io import get_reader

        matrix = get_reader(kind)(path).read(key)
    first = max(0, round((cut["start"] - stored["start"]) / FRAME_SHIFT))
    return matrix[first : first + num_frames]


def _read_chunks(path: Path, key: str, checksum: str) -> np.ndarray:
    offset, *sizes = map(int, key.split(","))
    if offset + sum(sizes) > path.stat().st_size:
        raise ValueError(f"{path} is cut short; run the preparation again")
    with path.open("rb") as archive:
        archive.seek(offset)
        stored = archive.read(sum(sizes))
    # A checksum for another key is left over from features that the user has since replaced.
    if checksum.startswith(f"{key}:") and checksum != _checksum(key, stored):
        raise ValueError(f"{path} has changed since its manifest was written; run the preparation again")
    edges = itertools.pairwise([0, *itertools.accumulate(sizes)])
    return np.concatenate([lilcom.decompress(stored[start:end]) for start, end in edges])


def _checksum(key: str, stored: bytes) -> str:
    return f"{key}:{zlib.crc32(stored):08x}"
