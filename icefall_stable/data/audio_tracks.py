"""The audio tracks of containers and compressed files, through PyAV, on the clock that a player shows.

Time 0 is where the file's first stream starts, be that the picture. Where a track has no sound, it is silent.
"""

import io
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import av
import numpy as np

# Formats that hold their own sound. A playlist or a script is not among them, and no protocol is allowed either, so
# FFmpeg can read nothing but the file object that it is given.
_FORMATS = (
    "aac,ac3,aiff,amr,ape,asf,au,avi,caf,dss,dts,eac3,flac,flv,loas,matroska,mov,mp3,mpeg,mpegts,mxf,nistsphere,ogg,"
    "rm,shn,tta,voc,w64,wav,wv"
)
_OPTIONS = {"format_whitelist": _FORMATS, "protocol_whitelist": "none"}
_MAY_RESTART = ("ogg", "mpeg", "mpegts")  # their time stamps may start anew, and a player goes straight on
_STATES_LENGTH = ("asf", "avi", "flv", "matroska", "mov", "mxf", "nistsphere")  # that of others may be an estimate

# Time stamps are rounded and may waver, so samples are counted on unless a stamp is off by more than _JITTER. So that
# a part need not be counted from the file's start, each _ANCHOR_SECONDS the count is set by a stamp. All in seconds.
_JITTER = 0.04
_ANCHOR_SECONDS = 16
_SETTLING = 1.5  # a decoder needs some audio before it is right
_RESTART_BACK, _RESTART_AHEAD = 1.0, 10.0
_LONGEST_GAP = 6 * 3600
# Tags need not be UTF-8. PyAV 19, which needs Python 3.12, accepts them by itself and has no such argument.
_ANY_TAGS: dict[str, Any] = {"metadata_errors": "replace"} if int(av.__version__.split(".")[0]) < 19 else {}

Opener = Callable[[], Any]  # gives the file anew, with a position of its own


class Tag(NamedTuple):
    """What a file says of one of its audio tracks."""

    language: str | None
    is_default: bool
    channels: int


def open_container(file: Any, ignore_length: bool = False) -> av.container.InputContainer:
    options = _OPTIONS | ({"ignore_length": "1"} if ignore_length else {})
    return av.open(file, "r", container_options=options, **_ANY_TAGS)


def list_tracks(container: av.container.InputContainer) -> list[Tag]:
    def tag(stream: av.AudioStream) -> Tag:
        language = (stream.language or "").lower()
        is_default = bool(stream.disposition & av.stream.Disposition.default)
        channels = stream.codec_context.layout.nb_channels if stream.codec_context else 0
        return Tag(None if language in ("", "und", "unk", "mis", "mul", "zxx") else language, is_default, channels)

    return list(map(tag, container.streams.audio))


class ContainerTrack:
    """The audio track `number`, at `samplerate` or else at its own."""

    def __init__(self, opener: Opener, number: int, samplerate: int | None = None, ignore_length: bool = False) -> None:
        self._opener, self._number, self._ignore_length = opener, number, ignore_length
        self.lost_seconds = self.damaged_seconds = self._wanted = 0.0
        self._open()
        try:
            self._describe(samplerate)
        except BaseException:
            self.close()
            raise

    def _open(self) -> None:
        self._container = open_container(self._opener(), self._ignore_length)
        self._stream = self._container.streams.audio[self._number]
        self._format = self._container.format.name.partition(",")[0]

    def _describe(self, samplerate: int | None) -> None:
        """By the first frame, which knows better than the header."""
        if self._stream.codec_context is None:
            raise ValueError(f"there is no decoder for its audio track {self._number}")
        self._start = (self._container.start_time or 0) / av.time_base
        frames = self._frames(None)
        head = list(itertools.islice(frames, 1))
        self._from_start: Iterator[tuple[float, av.AudioFrame]] | None = itertools.chain(head, frames)
        first: Any = head[0][1] if head else self._stream.codec_context
        self.samplerate, self._layout = samplerate or first.sample_rate, first.layout
        self.channels = self._layout.nb_channels
        if not self.channels:
            raise ValueError("none of its sound can be decoded")
        # A codec's delay, of a few milliseconds, is not a late start.
        self._zero = head[0][0] if head and abs(head[0][0] - self._start) < _JITTER else self._start
        self._grid = round((head[0][0] - self._zero) * self.samplerate) + first.samples if head else 0
        self._tick = float(self._stream.time_base or 0) * self.samplerate

    def close(self) -> None:
        self._container.close()

    @property
    def seconds(self) -> float | None:
        """Where the file says that the track ends. The picture's end stands in where it does not say."""
        stream = self._stream
        if stream.duration and stream.time_base:
            return float(((stream.start_time or 0) + stream.duration) * stream.time_base) - self._zero
        return self._container.duration / av.time_base if self._container.duration else None

    def blocks(self, first: int, size: int, fill_gaps: bool = True) -> Iterator[np.ndarray]:
        """(size, channels) at a time from sample `first`; the last block is shorter."""
        held: list[np.ndarray] = []
        count = 0
        for piece in self._unbroken(first, size, fill_gaps):
            held.append(piece)
            if (count := count + len(piece)) >= size:
                *whole, rest = np.split(np.concatenate(held), range(size, count + 1, size))
                held, count = [rest], len(rest)
                yield from whole
        if count:
            yield np.concatenate(held)

    def _unbroken(self, position: int, most: int, fill_gaps: bool) -> Iterator[np.ndarray]:
        """Gaps become silence, `most` samples at a time, and of two pieces that overlap the earlier is heard."""
        for place, piece in self._placed(self._frames_for(position / self.samplerate)):
            if fill_gaps:
                for at in range(position, place, most):
                    yield np.zeros((min(most, place - at), self.channels), np.float32)
            if place + len(piece) > position:
                yield piece[max(position - place, 0) :]
                position = place + len(piece)

    def _placed(self, frames: Iterable[tuple[float, av.AudioFrame]]) -> Iterator[tuple[int, np.ndarray]]:
        """Each frame's samples (n, channels), with the number of its first."""
        kind, window, position = None, None, 0
        for time, frame in frames:
            if kind != (kind := (frame.format.name, frame.layout.name, frame.sample_rate)):
                converter = av.AudioResampler("flt", self._layout, self.samplerate)
            time -= self._zero
            stamp = round(time * self.samplerate)
            if window != (window := time // _ANCHOR_SECONDS) or abs(stamp - position) > _JITTER * self.samplerate:
                # Frames of one size lie on a grid, which is finer than the milliseconds of a Matroska file.
                on_grid = self._grid + round((stamp - self._grid) / frame.samples) * frame.samples
                position = on_grid if abs(on_grid - stamp) <= 1.5 * self._tick - 1 else stamp
            frame.pts = None
            for converted in converter.resample(frame):
                yield position, converted.to_ndarray().reshape(-1, self.channels)
                position += converted.samples

    def _frames_for(self, seconds: float) -> Iterator[tuple[float, av.AudioFrame]]:
        """Frames from well before the last anchor that precedes `seconds`."""
        self.damaged_seconds, self._wanted = 0.0, self._zero + seconds
        lead = max(seconds - _JITTER, 0) // _ANCHOR_SECONDS * _ANCHOR_SECONDS - _SETTLING
        frames, self._from_start = self._from_start, None
        if frames is not None and lead <= 0:
            return frames
        if lead > 0 and self._format not in _MAY_RESTART and (sought := self._seek(self._zero + lead)):
            return sought
        self.close()
        self._open()
        return self._frames(self._zero + lead if lead > 0 and self._format != "ogg" else None)

    def _seek(self, time: float) -> Iterator[tuple[float, av.AudioFrame]] | None:
        """None if the file's index is missing or wrong."""
        try:
            self._container.seek(int(time * av.time_base))  # by the picture, if any: only that may be in the index
            head = list(itertools.islice(frames := self._frames(time), 1))
        except av.FFmpegError:
            return None
        is_early = self._first_packet is not None and self._first_packet < time + _SETTLING / 3
        return itertools.chain(head, frames) if is_early else None

    def _frames(self, skip_to: float | None) -> Iterator[tuple[float, av.AudioFrame]]:
        """Frames with their times. Packets that end before `skip_to` are not decoded. A bad one leaves a gap."""
        end = self._start
        for packet, shift in self._packets(skip_to):
            try:
                frames = packet.decode()
            except av.FFmpegError:
                self.damaged_seconds += _seconds(packet, packet.duration) * (end >= self._wanted - _SETTLING / 3)
                continue
            for frame in frames:
                time = end if frame.pts is None else frame.time + shift
                end = time + frame.samples / frame.sample_rate
                if frame.samples:
                    yield time, frame

    def _packets(self, skip_to: float | None) -> Iterator[tuple[av.Packet, float]]:
        """The track's packets, each with what must be added to its time stamp after restarts."""
        self._first_packet: float | None = None
        shift, end, reached = 0.0, None, 0.0
        for packet in _demux(self._container):
            is_ours = packet.stream_index == self._stream.index
            if packet.pts is not None:
                time, duration = _seconds(packet, packet.pts), _seconds(packet, packet.duration)
                reached = max(reached, time + duration)
                if not is_ours:
                    continue
                if end is None:
                    self._first_packet = time
                else:
                    shift -= self._restart(time + shift - end)
                end = time + shift + duration
                if skip_to is not None and end < skip_to:
                    continue
            if packet.stream is self._stream:
                yield packet, shift
        if self._states_length():
            self.lost_seconds = max((self._container.duration or 0) / av.time_base - reached, 0)

    def _states_length(self) -> bool:
        """An MP3 does so beside its encoder's delay, but FFmpeg believes that only if the file is not too large."""
        if self._format == "mp3":
            return bool(self._stream.start_time) and self._container.bit_rate < (self._stream.bit_rate or 0)
        return self._format in _STATES_LENGTH

    def _restart(self, jump: float) -> float:
        """`jump` if the time stamps have started anew, and 0 if it is a true gap or overlap."""
        if self._format in _MAY_RESTART:
            return 0.0 if -_RESTART_BACK < jump < _RESTART_AHEAD else jump
        if not -_RESTART_BACK < jump < _LONGEST_GAP:
            raise ValueError(f"its time stamps jump by {jump:.0f} s, as if several files were joined end to end")
        return 0.0


def _demux(container: av.container.InputContainer) -> Iterator[av.Packet]:
    """A file that ends within a packet just ends. At the end, PyAV trips over streams that appeared on the way."""
    try:
        yield from container.demux()
    except (av.EOFError, IndexError):
        return


def _seconds(packet: av.Packet, ticks: int | None) -> float:
    base = packet.time_base
    return ticks * base.numerator / base.denominator if ticks and base else 0.0


class View(io.RawIOBase):
    """A file object with a position of its own, so that several decoders can share it. It has no name to follow."""

    def __init__(self, file: Any) -> None:
        self._file, self._position = file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        base = self._file.seek(0, io.SEEK_END) if whence == io.SEEK_END else self._position * (whence == io.SEEK_CUR)
        if base + offset < 0:
            return -1
        self._position = base + offset
        return self._position

    def readinto(self, buffer: Any) -> int:
        self._file.seek(self._position)
        data = self._file.read(len(buffer))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)
