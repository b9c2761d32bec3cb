"""Reading any file that soundfile knows as float32 mono at 16 kHz. The decoded length counts, not the header's."""

import math
import os
from collections.abc import Iterable, Iterator
from fractions import Fraction
from pathlib import Path

import numpy as np
import soundfile
import soxr

from icefall_stable.constants import SAMPLE_RATE
from icefall_stable.errors import UserError

MIN_SAMPLE_RATE, MAX_SAMPLE_RATE = 1000, 768000
AUDIO_SUFFIXES = (
    *(".wav", ".flac", ".ogg", ".opus", ".mp3", ".sph"),
    *(".aiff", ".aif", ".au", ".caf", ".oga", ".w64", ".rf64", ".nist"),
)

_BLOCK_SAMPLES = 1 << 19


class AudioError(UserError):
    """An audio file that cannot be read."""


class _ForwardReader(soundfile.SoundFile):
    """soundfile seeks after each read if it can, which garbles MP3 and fails if the header's length is wrong."""

    def seekable(self) -> bool:
        return False


def read_audio(
    path: str | Path, start: float = 0.0, duration: float | None = None, channel: int | None = None
) -> np.ndarray:
    """Samples (n,) of the file or of a part of it, given in seconds. Channels are averaged unless one is chosen."""
    return np.concatenate([np.zeros(0, np.float32), *stream_audio(path, start, duration, channel)])


def stream_audio(
    path: str | Path, start: float = 0.0, duration: float | None = None, channel: int | None = None
) -> Iterator[np.ndarray]:
    """The samples of `read_audio` in blocks of about half a minute or less, in bounded memory."""
    with open_audio(path) as file:
        yield from resample_blocks(read_blocks(file, start, duration, channel), Fraction(SAMPLE_RATE, file.samplerate))


def open_audio(path: str | Path) -> soundfile.SoundFile:
    path = Path(path)
    try:
        if not path.is_file():
            raise AudioError(f"{path} {'is not a file' if path.exists() else 'does not exist'}. Check the path.")
        if path.stat().st_size == 0:
            raise AudioError(f"{path} is empty (0 bytes). Copy or record it again.")
        # An absolute path, because libsndfile reads standard input for "-".
        file = _ForwardReader(os.fsencode(path.absolute()))
    except (RuntimeError, OSError, TypeError, ValueError) as error:
        raise AudioError(f"{path} cannot be read as audio ({_reason(error)}). Convert it to WAV or FLAC.") from error
    if not MIN_SAMPLE_RATE <= file.samplerate <= MAX_SAMPLE_RATE:
        file.close()
        raise AudioError(f"{path} claims a sample rate of {file.samplerate} Hz. Convert it to 16 kHz WAV or FLAC.")
    return file


def read_blocks(
    file: soundfile.SoundFile, start: float = 0.0, duration: float | None = None, channel: int | None = None
) -> Iterator[np.ndarray]:
    """Mono blocks at the file's own rate. They end early if the file does."""
    name = os.fsdecode(file.name)
    if channel is not None and not 0 <= channel < file.channels:
        raise AudioError(f"{name} has {file.channels} channel(s), so there is no channel {channel}. They count from 0.")
    first = round(start * file.samplerate)
    left = math.inf if duration is None else round(duration * file.samplerate)
    try:
        if first >= file.frames:
            return
        if first:
            file.seek(first)
        while left > 0:
            block = file.read(int(min(left, _BLOCK_SAMPLES // file.channels)), dtype="float32", always_2d=True)
            if not len(block):
                return
            left -= len(block)
            yield block.mean(axis=1) if channel is None and file.channels > 1 else block[:, channel or 0]
    except RuntimeError as error:
        raise AudioError(f"{name} is damaged or cut short ({_reason(error)}). Copy it again.") from error


def change_speed(samples: np.ndarray, factor: float) -> np.ndarray:
    """Play `samples` `factor` times as fast, which also shifts the pitch."""
    return resample(samples, 1 / Fraction(factor).limit_denominator(1000))[: round(len(samples) / factor)]


def resample(samples: np.ndarray, ratio: Fraction) -> np.ndarray:
    """ceil(n * ratio) samples from n."""
    return samples if ratio == 1 else np.concatenate([np.zeros(0, np.float32), *resample_blocks([samples], ratio)])


def resample_blocks(blocks: Iterable[np.ndarray], ratio: Fraction) -> Iterator[np.ndarray]:
    """`resample` of the joined blocks, computed piece by piece."""
    if ratio == 1:
        yield from blocks
        return
    stream, owed = soxr.ResampleStream(ratio.denominator, ratio.numerator, num_channels=1), Fraction(0)
    for block in blocks:
        piece = stream.resample_chunk(np.ascontiguousarray(block, np.float32))
        owed += len(block) * ratio - len(piece)
        if len(piece):
            yield piece
    if owed > 0:  # soxr rounds the length, so silence is added and the excess is cut
        yield stream.resample_chunk(np.zeros(math.ceil(2 / ratio), np.float32), last=True)[: math.ceil(owed)]


def _reason(error: Exception) -> str:
    return str(getattr(error, "error_string", None) or getattr(error, "strerror", None) or error).rstrip(". ")
