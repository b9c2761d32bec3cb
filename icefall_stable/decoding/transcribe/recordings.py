"""Finding a user's recordings, and reading them block by block."""

import io
import logging
import os
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

import numpy as np
from torch import Tensor

from icefall_stable.common.console import note_audio, printable
from icefall_stable.common.constants import SAMPLE_RATE
from icefall_stable.data import audio
from icefall_stable.data.audio import AUDIO_SUFFIXES, AudioError
from icefall_stable.data.sources.paths import walk_audio
from icefall_stable.decoding.transcribe.joining import rejoined
from icefall_stable.errors import UserError
from icefall_stable.features.channels import mix_channels
from icefall_stable.features.resampling import resample_blocks
from icefall_stable.features.sound import Sound, stream_sounds
from icefall_stable.features.speech import FRAMES_PER_SECOND, Segment, SegmentConfig, split_at_pauses

logger = logging.getLogger(__name__)

MOST_CHANNELS = 16  # of an array, where it is in doubt whether an axis holds channels
POOL_SECONDS, GPU_POOL_SECONDS = 300, 1200

_BLOCK_SAMPLES = 30 * SAMPLE_RATE
_FILE_HEADER = re.compile(
    rb"RIFF|RF64|riff|fLaC|OggS|ID3[\2-\4]|FORM|\.snd|NIST|caff|#!AMR|\x1aE\xdf\xa3|.{4}ftyp|\xff.{12,37}(?:Xing|Info)",
    re.DOTALL,
)
_HEADER_BYTES = 42
_MOST_HEADERS = 200

PathLike = str | os.PathLike[str]
Clip = PathLike | np.ndarray | Tensor
Channel = int | str  # a number from 0, "mix" or "each"


@dataclass(eq=False)
class Source:
    """Audio to be read, once. Going through `samples` raises `AudioError` if it cannot be."""

    path: str | None
    channel: int | None
    samples: Iterable[np.ndarray]
    track: int | None = None
    duration: float = 0.0  # the seconds that `speech` has gone through,
    silence: float = 0.0  # and those among them that it left out
    damage: str = ""  # once all is read, a message if some of the file's sound is missing

    @property
    def name(self) -> str:
        return self.path or "The audio"

    def speech(self, config: SegmentConfig, rejoin: bool = False) -> Iterator[tuple["Source", Segment]]:
        """The segments that may hold speech, as `in_pools` takes them."""
        return ((self, segment) for segment in self.segments(config, rejoin) if not segment.silent)

    def segments(self, config: SegmentConfig, rejoin: bool = False) -> Iterator[Segment]:
        """The silent ones too."""
        segments = split_at_pauses(map(self._finite, stream_sounds(self.samples)), config)
        for segment in rejoined(segments, config) if rejoin else segments:
            start, self.duration = segment.seconds
            if segment.silent:
                self.silence = round(self.silence + self.duration - start, 2)
            yield segment

    def _finite(self, sound: Sound) -> Sound:
        if not np.isfinite(sound.fbank).all():
            raise AudioError(
                f"{self.name} has samples that are infinite or not a number. Export it again from its source."
            )
        return sound


def in_pools(speech: Iterable[tuple[Source, Segment]], on_gpu: bool = False) -> Iterator[list[tuple[Source, Segment]]]:
    """Segments wait until there is enough audio to batch those of like length together."""
    pool, frames, noted = [], 0, dict[Source, float]()
    seconds = GPU_POOL_SECONDS if on_gpu else POOL_SECONDS
    for source, segment in speech:
        pool.append((source, segment))
        if (frames := frames + len(segment.sound)) > seconds * FRAMES_PER_SECOND:
            yield pool
            note_audio(sum(one.duration - noted.get(one, 0.0) for one in {*noted, *(one for one, _ in pool)}))
            pool, frames, noted = [], 0, {source: source.duration}
    yield pool


def stated_seconds(paths: Iterable[PathLike], channel: Channel, track: int | None = None) -> float | None:
    """What `open_recordings` will give, by the headers of some of the files, and the sizes of all."""
    files: list[Path] = []
    for path in map(Path, paths):
        with suppress(OSError):  # reading it will say what is wrong
            files += filter(Path.is_file, walk_audio(path) if path.is_dir() else [path])  # a pipe is read only once
    seconds = size = 0.0
    for path in files[:: len(files) // _MOST_HEADERS + 1]:
        with suppress(AudioError, OSError), audio.open_audio(path, track) as file:
            if file.seconds:
                seconds += file.seconds * (file.channels if channel == "each" else 1)
                size += path.stat().st_size
    with suppress(OSError):
        return seconds / size * sum(path.stat().st_size for path in files) if size else None
    return None


def channel_number(channel: Channel) -> int | None:
    """None stands for the mean of all."""
    if channel != "mix" and not str(channel).isdecimal():
        raise UserError(f"--channel must be a number from 0, mix or each, not {channel!r}.")
    return None if channel == "mix" else int(channel)


def open_clip(clip: Clip, channel: int | None, sample_rate: int = SAMPLE_RATE, track: int | None = None) -> Source:
    """A file, or an array (n,), (n, channels) or (channels, n) of floats in [-1, 1] or of int16 at `sample_rate`."""
    if isinstance(clip, str | os.PathLike):
        source = Source(os.fspath(clip), channel, (), track)
        source.samples = _file_samples(source, Path(clip))
        return source
    check_sample_rate(sample_rate)
    mono = mono_samples(clip, channel)
    blocks = (mono[start : start + _BLOCK_SAMPLES] for start in range(0, len(mono), _BLOCK_SAMPLES))
    return Source(None, channel, resample_blocks(blocks, Fraction(SAMPLE_RATE, int(sample_rate))))


def open_recordings(
    paths: PathLike | Iterable[PathLike], channel: Channel, track: int | None = None
) -> Iterator[Source]:
    """Each file, and the audio files in each folder."""
    numbers = None if channel == "each" else [channel_number(channel)]
    paths = [paths] if isinstance(paths, str | os.PathLike) else paths
    return (source for path in paths for source in _sources_in(path, numbers, track))


def _sources_in(path: PathLike, channels: list[int | None] | None, track: int | None) -> Iterator[Source]:
    try:
        files = find_recordings(Path(path))
    except (AudioError, OSError) as error:
        yield Source(os.fspath(path), None, _failing(error))
        return
    for file in files:
        try:
            numbers = channels or range(audio.count_channels(file, track))
            yield from (open_clip(file, number, track=track) for number in numbers)
        except AudioError as error:
            yield Source(str(file), None, _failing(error), track)


def _failing(error: Exception) -> Iterator[np.ndarray]:
    yield from ()
    raise AudioError(str(error)) from error


def find_recordings(path: Path, also_expected: Collection[str] = ()) -> list[Path]:
    """`path` itself, or if it is a folder the audio files at any depth in it, in order. Hidden files are left out."""
    if not path.is_dir():
        return [path]
    found: list[Path] = []
    others: list[Path] = []
    root, linked = path.resolve(), set[Path]()

    def is_new(folder: Path) -> bool:
        """A link is followed, unless it leads to what is read anyway or back above it."""
        if not folder.is_symlink():
            return folder.resolve() not in linked
        real = folder.resolve()
        if root.is_relative_to(real) or any(real.is_relative_to(seen) for seen in (root, *linked)):
            return False
        linked.add(real)
        return True

    for folder, subfolders, names in os.walk(
        path, onerror=lambda error: found.append(Path(error.filename)), followlinks=True
    ):
        subfolders[:] = [name for name in sorted(subfolders) if not name.startswith(".") and is_new(Path(folder, name))]
        for file in (Path(folder, name) for name in names if not name.startswith(".")):
            (found if file.suffix.lower() in AUDIO_SUFFIXES else others).append(file)
    if not found:
        raise AudioError(f"{path} holds no audio files. Their names must end in .wav, .flac, .mp3 or the like.")
    if others := [file for file in others if file.suffix.lower() not in also_expected]:
        logger.info("%s: left out %d file(s) that are not audio, such as %s", path, len(others), min(others))
    return sorted(found)


def _file_samples(source: Source, path: Path) -> Iterator[np.ndarray]:
    """Blocks of mono samples at 16 kHz, of one channel or the mix of all."""
    seconds = 0.0
    with audio.open_audio(path, source.track) as file:
        if file.note and not source.channel:
            logger.info("%s: %s.", printable(str(path)), file.note)
        for block in file.stream(channel=source.channel):
            seconds += len(block) / SAMPLE_RATE
            yield block
        if file.has_gaps:
            source.damage = f"{path} is damaged: some of its sound cannot be decoded. Copy it again."
        elif file.is_cut_short:
            source.damage = f"{path} is cut short: only its first {seconds:.2f} s are there. Copy it again."


def pcm_samples(pipe: io.BufferedIOBase) -> Iterator[np.ndarray]:
    """Little-endian 16-bit samples, as soon as they arrive."""
    held = pipe.read(_HEADER_BYTES)
    if _FILE_HEADER.match(held):
        raise UserError(
            "The input holds an audio file, not bare samples. Name the file, or convert it on the way with "
            "`ffmpeg -i FILE -f s16le -ac 1 -ar 16000 -`."
        )
    while True:
        yield np.frombuffer(held, "<i2", len(held) // 2)
        if not (arrived := pipe.read1(1 << 16)):
            return
        held = held[len(held) // 2 * 2 :] + arrived


def check_sample_rate(sample_rate: int) -> None:
    if not audio.MIN_SAMPLE_RATE <= sample_rate <= audio.MAX_SAMPLE_RATE:
        raise AudioError(f"The sample rate must be in Hz, such as 16000, not {sample_rate}.")


def mono_samples(samples: np.ndarray | Tensor, channel: int | None = None, channels_last: bool = False) -> np.ndarray:
    """Floats (n,). Of two axes the shorter holds the channels, unless they are known to come last."""
    array = samples.detach().cpu().numpy() if isinstance(samples, Tensor) else np.asarray(samples)
    if array.ndim not in (1, 2) or not (array.dtype.kind == "f" or array.dtype == np.int16):
        raise AudioError(f"Audio must be floats or int16 with one or two axes, not {array.dtype} {array.shape}.")
    floats = array.astype(np.float32, copy=False) / (32768 if array.dtype == np.int16 else 1)
    if not floats.size:
        return floats.ravel()
    channels = (
        floats[None] if floats.ndim == 1 else floats.T if channels_last or floats.shape[1] < len(floats) else floats
    )
    if channel is not None and channel >= len(channels):
        raise AudioError(
            f"The audio has {len(channels)} channel(s), so there is no channel {channel}. They count from 0."
        )
    return mix_channels(channels.T, SAMPLE_RATE) if channel is None else channels[channel]
