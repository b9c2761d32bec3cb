"""Reading audio as float32 mono at 16 kHz. Times are a player's, and a part of a file is that part of the whole."""

import io
import itertools
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from fractions import Fraction
from pathlib import Path
from typing import IO, Any

import av
import numpy as np
import soundfile

from icefall_stable.common.constants import SAMPLE_RATE
from icefall_stable.data.audio_plain import PlainTrack
from icefall_stable.data.audio_tracks import ContainerTrack, Tag, View, list_tracks, open_container
from icefall_stable.errors import UserError
from icefall_stable.features.channels import mix_channels, mix_tracks
from icefall_stable.features.resampling import resample_blocks

MIN_SAMPLE_RATE, MAX_SAMPLE_RATE = 1000, 768000
CONTAINER_SUFFIXES = (
    *(".m4a", ".m4b", ".mp4", ".mov", ".3gp", ".aac", ".amr", ".wma", ".webm", ".mka", ".mkv"),
    *(".m4v", ".avi", ".wmv", ".flv", ".mpg", ".mpeg", ".mts", ".m2ts", ".ogv", ".ac3", ".mp2"),
)
AUDIO_SUFFIXES = (
    *(".wav", ".flac", ".ogg", ".opus", ".mp3", ".sph"),
    *(".aiff", ".aif", ".au", ".caf", ".oga", ".w64", ".rf64", ".nist"),
    *CONTAINER_SUFFIXES,
)

TRACK_HELP = "the audio track of a video, from 0 (default: all, unless they are in different languages)"

AudioSource = str | Path | bytes | IO[bytes]  # a file object is read from its start, and is left open
Channel = int | Sequence[int] | None  # one channel, the mix of several, or the mix of all

_BLOCK_SAMPLES = 1 << 19
_HARMLESS_LOSS = 0.25  # seconds; encoders and headers disagree by less
_RESAMPLER_REACH = 0.05  # seconds
_READING_ERRORS = (av.FFmpegError, RuntimeError, OSError, ValueError)


class AudioError(UserError):
    """An audio file that cannot be read."""


def read_audio(
    source: AudioSource,
    start: float = 0.0,
    duration: float | None = None,
    channel: Channel = None,
    *,
    track: int | None = None,
    name: str | None = None,
) -> np.ndarray:
    """Samples (n,) of a file or of a part of it, given in seconds. Channels are mixed unless one is chosen."""
    with open_audio(source, track, name) as file:
        return file.read(start, duration, channel)


def stream_audio(
    source: AudioSource,
    start: float = 0.0,
    duration: float | None = None,
    channel: Channel = None,
    *,
    track: int | None = None,
    name: str | None = None,
) -> Iterator[np.ndarray]:
    """The samples of `read_audio` in blocks of about half a minute or less, in bounded memory."""
    with open_audio(source, track, name) as file:
        yield from file.stream(start, duration, channel)


def count_channels(source: AudioSource, track: int | None = None) -> int:
    with open_audio(source, track) as file:
        return file.channels


def open_audio(source: AudioSource, track: int | None = None, name: str | None = None) -> "AudioFile":
    """The audio track `track`, from 0, or else all that share the main one's language. Messages call it `name`."""
    path = Path(source) if isinstance(source, str | os.PathLike) else None
    name = name or str(path or "The audio")
    with ExitStack() as stack:
        try:
            if path is not None and not path.is_file():
                raise AudioError(f"{name} {'is not a file' if path.exists() else 'does not exist'}. Check the path.")
            file = stack.enter_context(path.open("rb")) if path is not None else _seekable(source)
            if not (size := file.seek(0, io.SEEK_END)):
                raise AudioError(f"{name} is empty (0 bytes). Copy or record it again.")
            tracks, note = _open_tracks(file, path, size, track, name, stack)
        except _READING_ERRORS as error:
            remedy = "Check its permissions" if isinstance(error, PermissionError) else "Convert it to WAV or FLAC"
            raise AudioError(f"{name} cannot be read as audio ({_reason(error)}). {remedy}.") from error
        if not MIN_SAMPLE_RATE <= (rate := tracks[0].samplerate) <= MAX_SAMPLE_RATE:
            raise AudioError(f"{name} claims a sample rate of {rate} Hz. Convert it to 16 kHz WAV or FLAC.")
        return AudioFile(name, tracks, note, stack.pop_all())


class AudioFile:
    """From `open_audio`. Its channels are those of all the tracks that are heard, the main track's first.

    `note` says what was done with several tracks, and is empty for a file with one.
    """

    def __init__(self, name: str, tracks: Sequence[PlainTrack | ContainerTrack], note: str, stack: ExitStack) -> None:
        self.name, self.note, self._tracks, self._stack = name, note, tracks, stack
        self.samplerate, self.channels = tracks[0].samplerate, sum(track.channels for track in tracks)
        edges = itertools.accumulate((track.channels for track in tracks), initial=0)
        self._spans = list(itertools.starmap(range, itertools.pairwise(edges)))  # each track's channels

    def __enter__(self) -> "AudioFile":
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    @property
    def seconds(self) -> float | None:
        """The length that the file states, if any. Only reading it gives the true one."""
        return max((track.seconds for track in self._tracks if track.seconds is not None), default=None)

    @property
    def exact_seconds(self) -> float | None:
        """`seconds`, if it is a count of the samples and no estimate."""
        return self.seconds if isinstance(self._tracks[0], PlainTrack) else None

    @property
    def is_cut_short(self) -> bool:
        """Whether sound is missing from what was last read: the file's end, or packets that cannot be decoded."""
        return self.has_gaps or any(track.lost_seconds > _HARMLESS_LOSS for track in self._tracks)

    @property
    def has_gaps(self) -> bool:
        """Whether what was last read has packets that cannot be decoded. They are silent."""
        return any(isinstance(one, ContainerTrack) and one.damaged_seconds > _HARMLESS_LOSS for one in self._tracks)

    def read(
        self, start: float = 0.0, duration: float | None = None, channel: Channel = None, fill_gaps: bool = True
    ) -> np.ndarray:
        return np.concatenate([np.zeros(0, np.float32), *self.stream(start, duration, channel, fill_gaps)])

    def stream(
        self, start: float = 0.0, duration: float | None = None, channel: Channel = None, fill_gaps: bool = True
    ) -> Iterator[np.ndarray]:
        """Mono blocks at 16 kHz. A part is resampled with its surroundings, and in step with the whole."""
        rate, ratio = self.samplerate, Fraction(SAMPLE_RATE, self.samplerate)
        reach = _RESAMPLER_REACH * (ratio != 1)
        first = round(max(start - reach, 0) * rate) // ratio.denominator * ratio.denominator
        span = None if duration is None else start + duration + reach - first / rate
        length = None if duration is None else math.ceil(round(duration * rate) * ratio)
        blocks = self.blocks(first / rate, duration if ratio == 1 else span, channel, fill_gaps)
        return _part(resample_blocks(blocks, ratio), round(start * SAMPLE_RATE) - int(first * ratio), length)

    def blocks(
        self, start: float = 0.0, duration: float | None = None, channel: Channel = None, fill_gaps: bool = True
    ) -> Iterator[np.ndarray]:
        """Mono blocks at the file's own rate. They end early if the file does.

        Without `fill_gaps`, what follows a gap in the time stamps comes straight after what precedes it.
        """
        chosen = list(range(self.channels)) if channel is None else np.atleast_1d(channel).tolist()
        if not all(0 <= number < self.channels for number in chosen):
            count = f"{self.channels} channel(s)"
            raise AudioError(f"{self.name} has {count}, so there is no channel {channel}. They count from 0.")
        rate, first = self.samplerate, round(start * self.samplerate)
        length = None if duration is None else round(duration * rate)
        window = rate if len(chosen) > 1 else 1  # channels are mixed by whole seconds
        skipped = first % window
        size = min(_BLOCK_SAMPLES // self.channels, math.inf if length is None else skipped + length)
        blocks = self._all_channels(first - skipped, max(math.ceil(size / window), 1) * window, fill_gaps)
        by_track = [own for span in self._spans if (own := [number for number in chosen if number in span])]
        mixed = (mix_tracks([mix_channels(block[:, own], window) for own in by_track], window) for block in blocks)
        try:
            yield from _part(mixed, skipped, length)
        except _READING_ERRORS as error:
            raise AudioError(f"{self.name} is damaged or cut short ({_reason(error)}). Copy it again.") from error

    def _all_channels(self, first: int, size: int, fill_gaps: bool) -> Iterator[np.ndarray]:
        """(size, channels). A track that has ended is silent."""
        readers = [
            track.blocks(first, size) if isinstance(track, PlainTrack) else track.blocks(first, size, fill_gaps)
            for track in self._tracks
        ]
        if len(readers) == 1:
            yield from readers[0]
            return
        for parts in itertools.zip_longest(*readers, fillvalue=np.zeros((0, 1))):
            block = np.zeros((max(map(len, parts)), self.channels), np.float32)
            for part, span in zip(parts, self._spans, strict=True):
                block[: len(part), span] = part
            yield block


def _part(blocks: Iterable[np.ndarray], skipped: int, length: int | None) -> Iterator[np.ndarray]:
    end = math.inf if length is None else skipped + length
    for block in blocks:
        if len(part := block[max(skipped, 0) : int(min(end, len(block)))]):
            yield part
        skipped, end = skipped - len(block), end - len(block)
        if end <= 0:
            return


def _seekable(source: Any) -> IO[bytes]:
    if isinstance(source, bytes):
        return io.BytesIO(source)
    return source if source.seekable() else io.BytesIO(source.read())


def _open_tracks(
    file: IO[bytes], path: Path | None, size: int, track: int | None, name: str, stack: ExitStack
) -> tuple[Sequence[PlainTrack | ContainerTrack], str]:
    plain = _open_plain(file, path, size, stack)
    if plain and plain.is_exact and plain.format not in ("OGG", "NIST"):
        return [plain], _choose_tracks([Tag(None, True, plain.channels)], track, name)[1]
    ignore_length = bool(plain and plain.outlasts_header)
    with open_container(View(file), ignore_length) as container:
        tags, stated = list_tracks(container), (container.duration or 0) / av.time_base
    numbers, note = _choose_tracks(tags, track, name)
    if plain and plain.is_exact and len(tags) == 1:
        if plain.format == "NIST":  # libsndfile takes its length from its size
            plain.stated_frames = round(stated * plain.samplerate)
        return [plain], note
    tracks: list[ContainerTrack] = []
    for number in numbers:
        rate = tracks[0].samplerate if tracks else None
        tracks.append(stack.enter_context(closing(ContainerTrack(lambda: View(file), number, rate, ignore_length))))
    return tracks, note


def _open_plain(file: IO[bytes], path: Path | None, size: int, stack: ExitStack) -> PlainTrack | None:
    if path and path.suffix.lower() == ".mp3":  # libsndfile's decoder prints its complaints
        return None
    try:
        # A view is the slowest to read. The path is absolute, because libsndfile reads standard input for "-".
        own = (
            os.fsencode(path.absolute()) if path else io.BytesIO(file.getvalue()) if type(file) is io.BytesIO else None
        )
        return stack.enter_context(closing(PlainTrack(own or View(file), size)))
    except (soundfile.LibsndfileError, TypeError) as error:
        if "'RIFF' chunk marker" in str(error) or "bad 'FORM' marker" in str(error):
            raise ValueError("it is several files joined end to end") from error
        return None


def _choose_tracks(tags: Sequence[Tag], track: int | None, name: str) -> tuple[list[int], str]:
    """The numbers of the tracks to hear, the main one first, and a note on them. A player would take the main one."""
    if not tags:
        raise AudioError(f"{name} has no sound. Check that it is the right file.")
    if track is not None:
        if not 0 <= track < len(tags):
            raise AudioError(f"{name} has {len(tags)} audio track(s), so there is no track {track}. They count from 0.")
        return [track], ""
    main = max(range(len(tags)), key=lambda number: (tags[number].is_default, tags[number].channels))
    language = tags[main].language or next((tag.language for tag in tags if tag.language), None)
    is_one_language = all(tag.language in (None, language) for tag in tags)
    others = [
        number
        for number, tag in enumerate(tags)
        if number != main and tag.channels and (is_one_language or tag.language == tags[main].language)
    ]
    if len(tags) == 1:
        return [main], ""
    if len(others) == len(tags) - 1:
        return [main, *others], f"its {len(tags)} audio tracks are mixed; --track N takes one"
    listed = ", ".join(f"{number} ({tag.language or 'no language'})" for number, tag in enumerate(tags))
    heard = " and ".join(map(str, sorted([main, *others])))
    return [main, *others], f"of its audio tracks {listed}, only {heard} is heard; --track N takes another"


def _reason(error: Exception) -> str:
    return str(getattr(error, "error_string", None) or getattr(error, "strerror", None) or error).rstrip(". ")
