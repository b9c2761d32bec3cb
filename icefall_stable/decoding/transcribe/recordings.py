"""Finding a user's recordings, and reading their features block by block."""

import logging
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterable, Iterator
from fractions import Fraction
from pathlib import Path

import numpy as np
from torch import Tensor

from icefall_stable.data import audio
from icefall_stable.data.audio import AUDIO_SUFFIXES, SAMPLE_RATE, AudioError
from icefall_stable.data.preparation.truncation import is_cut_short
from icefall_stable.data.records import printable
from icefall_stable.features.fbank import FRAME_SHIFT, compute_fbank

logger = logging.getLogger(__name__)

# soundfile cannot read these, so they go through ffmpeg.
_FFMPEG_SUFFIXES = (".m4a", ".m4b", ".mp4", ".mov", ".3gp", ".aac", ".amr", ".wma", ".webm", ".mka", ".mkv")
_BLOCK_SAMPLES = 30 * SAMPLE_RATE
_HARMLESS_LOSS = 0.05  # seconds
_SHIFT = round(FRAME_SHIFT * SAMPLE_RATE)


class SampleQueue:
    """Keeps the samples that pass through it, until they are taken."""

    def __init__(self) -> None:
        self._held = np.zeros(0, np.float32)

    def filled_from(self, blocks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        for block in blocks:
            self._held = np.concatenate([self._held, block])
            yield block

    def take(self, frames: int) -> np.ndarray:
        """The samples of the next so many fbank frames."""
        taken, self._held = np.split(self._held, [frames * _SHIFT])
        return taken


def find_recordings(path: Path) -> list[Path]:
    """`path` itself, or if it is a folder the audio files at any depth in it, in order. Hidden files are left out."""
    if not path.is_dir():
        return [path]
    found: list[Path] = []
    others: list[Path] = []
    for folder, subfolders, names in os.walk(path, onerror=lambda error: found.append(Path(error.filename))):
        subfolders[:] = [name for name in subfolders if not name.startswith(".")]
        for link in filter(Path.is_symlink, (Path(folder, name) for name in subfolders)):
            logger.warning("%s is a link to a folder, and is left out. Name it to have it read.", printable(str(link)))
        for file in (Path(folder, name) for name in names if not name.startswith(".")):
            (found if file.suffix.lower() in AUDIO_SUFFIXES + _FFMPEG_SUFFIXES else others).append(file)
    if not found:
        raise AudioError(f"{path} holds no audio files. Their names must end in .wav, .flac, .mp3 or the like.")
    if others:
        logger.info("%s: left out %d file(s) that are not audio, such as %s", path, len(others), min(others))
    return sorted(found)


def file_samples(path: Path) -> Iterator[np.ndarray]:
    """Blocks of mono samples at 16 kHz."""
    if path.suffix.lower() in _FFMPEG_SUFFIXES and path.is_file():
        yield from _ffmpeg_samples(path)
        return
    seconds = 0.0
    for block in audio.stream_audio(path):
        seconds += len(block) / SAMPLE_RATE
        yield block
    if is_cut_short(path, seconds, _HARMLESS_LOSS):
        logger.warning("%s is cut short: only its first %.2f s are there.", printable(str(path)), seconds)


def array_samples(samples: np.ndarray | Tensor, sample_rate: int) -> Iterator[np.ndarray]:
    """The same from an array (n,), (n, channels) or (channels, n) of floats in [-1, 1] or of int16."""
    array = samples.detach().cpu().numpy() if isinstance(samples, Tensor) else np.asarray(samples)
    if array.ndim not in (1, 2) or not (array.dtype.kind == "f" or array.dtype == np.int16):
        raise AudioError(f"Audio must be floats or int16 with one or two axes, not {array.dtype} {array.shape}.")
    if not audio.MIN_SAMPLE_RATE <= sample_rate <= audio.MAX_SAMPLE_RATE:
        raise AudioError(f"The sample rate must be in Hz, such as 16000, not {sample_rate}.")
    mono = array.astype(np.float32, copy=False) / (32768 if array.dtype == np.int16 else 1)
    if mono.ndim == 2:
        mono = mono.mean(axis=int(np.argmin(mono.shape))) if mono.size else mono.ravel()
    blocks = (mono[start : start + _BLOCK_SAMPLES] for start in range(0, len(mono), _BLOCK_SAMPLES))
    return audio.resample_blocks(blocks, Fraction(SAMPLE_RATE, int(sample_rate)))


def stream_features(blocks: Iterable[np.ndarray], name: str) -> Iterator[Tensor]:
    """`compute_fbank` of the joined blocks, piece by piece."""
    # A frame's window reaches less than one shift beyond its own, so only a piece's first and last frames are wrong.
    held, done = np.zeros(0, np.float32), 0
    for block in blocks:
        if (whole := len(held) // _SHIFT) > 100:
            yield _finite(compute_fbank(held)[done : whole - 2], name)
            held, done = held[(whole - 3) * _SHIFT :], 1
        held = np.concatenate([held, block])
    yield _finite(compute_fbank(held)[done:], name)


def _finite(features: Tensor, name: str) -> Tensor:
    if not features.isfinite().all():
        raise AudioError(f"{name} has samples that are infinite or not a number. Export it again from its source.")
    return features


def _ffmpeg_samples(path: Path) -> Iterator[np.ndarray]:
    if (program := shutil.which("ffmpeg")) is None:
        raise AudioError(f"{path} needs ffmpeg, which was not found. Install it, or convert the file to WAV or FLAC.")
    # The white list keeps a playlist in disguise from opening anything but local files.
    source = ["-protocol_whitelist", "file", "-i", f"file:{path.absolute()}"]
    target = ["-vn", "-ac", "1", "-rematrix_maxval", "1", "-ar", str(SAMPLE_RATE), "-f", "f32le", "pipe:1"]
    command = [program, "-nostdin", "-loglevel", "error", "-xerror", *source, *target]
    with tempfile.TemporaryFile() as log, subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log) as process:
        assert process.stdout is not None
        while block := process.stdout.read(4 * _BLOCK_SAMPLES):
            yield np.frombuffer(block, "<f4", len(block) // 4)
        if process.wait():
            log.seek(0)
            reason = log.read(1000).decode(errors="replace").strip().partition("\n")[0]
            raise AudioError(f"{path} cannot be read as audio ({reason}). Convert it to WAV or FLAC.")
