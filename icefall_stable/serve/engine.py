"""The one loop that runs the model. It works in rounds, and each round batches all that is waiting.

Recordings take turns segment by segment, so that a long one holds up no short one, and live audio goes first.
"""

import logging
import queue
from collections import defaultdict, deque
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from icefall_stable.decoding.transcribe.recordings import Source
from icefall_stable.decoding.transcribe.streams import Stream
from icefall_stable.decoding.transcribe.transcriber import Transcriber, whole
from icefall_stable.decoding.transcribe.transcript import Failure, Transcript
from icefall_stable.features.speech import FRAMES_PER_SECOND, Segment

logger = logging.getLogger(__name__)

_ROUND_SECONDS = 150  # of recordings
_ROUND_SECONDS_BESIDE_STREAMS = 15


class Dropped(Exception):
    """The result of a job whose client has gone."""


class Job:
    """A recording. `source` is in use until `result` is done, which for a job that is `dropped` is soon."""

    def __init__(self, transcriber: Transcriber, source: Source, language: str | None) -> None:
        self.source, self.language, self.segments = source, language, transcriber.segments(source)
        self.parts: list[Transcript | Failure] = []
        self.result: Future[Transcript | Failure] = Future()
        self.dropped = False


class Heard(NamedTuple):
    lines: list[Transcript]  # that have ended
    partial: str


@dataclass(eq=False)
class Live:
    """A live connection. The engine opens its stream."""

    stream: Stream | None = None


@dataclass(frozen=True, eq=False)
class Piece:
    """A stream's next samples. It may have only one piece waiting."""

    live: Live
    samples: np.ndarray
    is_last: bool
    result: "Future[Heard]" = field(default_factory=Future)


class Engine:
    """One thread calls `run`, and any other `submit` and `stop`."""

    def __init__(self, transcriber: Transcriber) -> None:
        self.transcriber, self.lives = transcriber, set[Live]()
        self._inbox: queue.SimpleQueue[Job | Piece | None] = queue.SimpleQueue()
        self._jobs: deque[Job] = deque()
        self._pieces: list[Piece] = []
        self._stopped = False

    def stop(self) -> None:
        """`run` returns after the round in hand."""
        self._inbox.put(None)

    def submit(self, work: Job | Piece) -> None:
        work.result.set_running_or_notify_cancel()  # so that only the engine can end it
        self._inbox.put(work)

    def run(self) -> None:
        while not self._stopped:
            self._admit(wait=not (self._jobs or self._pieces))
            self._hear_streams()
            self._hear_recordings()

    def _admit(self, wait: bool = False) -> None:
        while wait or not self._inbox.empty():
            work, wait = self._inbox.get(), False
            if isinstance(work, Job):
                self._jobs.append(work)
            elif work:
                self._pieces.append(work)
            else:
                self._stopped = True

    def _hear_streams(self) -> None:
        pieces, self._pieces = self._pieces, []
        if not pieces:
            return
        try:
            self.transcriber.set_language(None)
            streams = [piece.live.stream or self.transcriber.stream() for piece in pieces]
            self.transcriber.accept(streams, [piece.samples for piece in pieces])
            for piece, stream in zip(pieces, streams, strict=True):
                piece.live.stream = stream
                if piece.is_last:
                    stream.finish()
                piece.result.set_result(Heard(stream.take_lines(), stream.partial))
        except Exception as error:  # the samples were checked, so it is the model's fault; no stream can go back
            for piece in pieces:
                if not piece.result.done():
                    piece.result.set_exception(error)

    def _hear_recordings(self) -> None:
        pools, ended = self._gather()
        for pool in pools.values():
            if (error := self._decode(pool)) is not None:
                logger.warning("A batch failed (%s), so its requests are decoded one by one.", error)
                for job, segment in pool:
                    if not job.result.done() and (error := self._decode([(job, segment)])) is not None:
                        job.result.set_exception(error)
        for job in ended:
            if not job.result.done():
                job.result.set_result(whole(job.source, job.parts))

    def _gather(self) -> tuple[dict[str | None, list[tuple[Job, Segment]]], list[Job]]:
        """A round's segments by language, and the jobs that have no more. Those that arrive meanwhile join in."""
        pools, ended = defaultdict(list), list[Job]()
        room = (_ROUND_SECONDS_BESIDE_STREAMS if self.lives else _ROUND_SECONDS) * FRAMES_PER_SECOND
        while self._jobs and room > 0:
            job = self._jobs.popleft()
            if not job.result.done():
                try:
                    if job.dropped:
                        raise Dropped
                    self.transcriber.set_language(job.language)  # one that the model lacks fails only this job
                    found = next(job.segments, None)
                except Exception as error:
                    job.result.set_exception(error)
                    continue
                if found and not found.silent:
                    pools[job.language].append((job, found))
                room -= len(found.sound) if found else 0  # it takes time to find that there is silence, too
                (self._jobs if found else ended).append(job)
            self._admit()
        return pools, ended

    def _decode(self, pool: list[tuple[Job, Segment]]) -> Exception | None:
        try:
            self.transcriber.set_language(pool[0][0].language)
            parts = self.transcriber.parts([(job.source, segment) for job, segment in pool])
        except Exception as error:
            return error
        for (job, _), part in zip(pool, parts, strict=True):
            job.parts.append(part)
        return None
