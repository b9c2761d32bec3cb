"""`POST /v1/audio/transcriptions`, with the fields and the answers of OpenAI's API."""

import asyncio
import logging
import math
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any, NamedTuple

from fastapi import Request, Response
from fastapi.responses import JSONResponse
from starlette.datastructures import FormData, UploadFile
from starlette.types import Message

from icefall_stable.common.console import printable
from icefall_stable.data.audio import AudioError, AudioFile, open_audio
from icefall_stable.decoding.transcribe.outputs import FORMATS
from icefall_stable.decoding.transcribe.recordings import Source
from icefall_stable.decoding.transcribe.transcript import Failure, Passage, Transcript
from icefall_stable.errors import UserError
from icefall_stable.serve.access import Refusal
from icefall_stable.serve.config import IDLE_SECONDS, ServeConfig
from icefall_stable.serve.engine import Engine, Job
from icefall_stable.text.normalization import check_language, uncased

logger = logging.getLogger(__name__)

_FORMATS = ("json", "text", "srt", "vtt", "verbose_json")
_GRANULARITIES = "timestamp_granularities"
_FIELDS = {"file", "model", "language", "response_format", "stream", _GRANULARITIES}
_MOST_MENTIONED = 100
_NAME = "The file"  # its own name is used for nothing


class Wishes(NamedTuple):
    form: str
    language: str | None
    with_words: bool


class Uploads:
    def __init__(self, engine: Engine, config: ServeConfig) -> None:
        self._engine, self._config, self._mentioned = engine, config, set[str]()

    async def answer(self, request: Request) -> Response:
        async with self._limited(request).form(max_files=1, max_fields=200, max_part_size=1 << 16) as form:
            wishes = self._wishes(form)
            if not isinstance(upload := form.get("file"), UploadFile):
                raise Refusal(400, "missing_file", "Upload the audio as `file`, in multipart/form-data.", "file")
            with _blaming("file"), await asyncio.to_thread(self._open, upload.file) as audio:
                transcript = await self._transcribe(audio, wishes.language, request)
                _check_whole(audio)
                if audio.note:
                    logger.info("An upload: %s.", printable(audio.note.partition("; --track")[0]))
        return _render(transcript, wishes, self._engine.transcriber.language)

    def _limited(self, request: Request) -> Request:
        """A body may come without a stated length, so its bytes are counted too."""
        megabytes, received = self._config.max_upload_mb, 0

        def check(size: int) -> None:
            if size > megabytes * 1e6:
                message = f"The request is over {megabytes:g} MB, the server's --max-upload-mb. Compress or split it."
                raise Refusal(413, "request_too_large", message, "file")

        async def receive() -> Message:
            nonlocal received
            try:
                message = await asyncio.wait_for(request.receive(), IDLE_SECONDS)
            except asyncio.TimeoutError:
                raise Refusal(408, "timeout", f"The upload stalled for {IDLE_SECONDS} s. Send it again.") from None
            check(received := received + len(message.get("body", b"")))
            return message

        check(int(request.headers.get("content-length", 0)))
        return Request(request.scope, receive)

    def _wishes(self, form: FormData) -> Wishes:
        fields: dict[str, list[str]] = {}
        for name, value in form.multi_items():
            if isinstance(value, str) and value:
                fields.setdefault(name.partition("[")[0][:40], []).append(value)
        for name in sorted(fields.keys() - _FIELDS - self._mentioned)[: _MOST_MENTIONED - len(self._mentioned)]:
            logger.warning("A request has `%s`, which has no effect here. This is said once.", printable(name))
            self._mentioned.add(name)
        choices = {"response_format": _FORMATS, _GRANULARITIES: ("word", "segment"), "stream": ("false",)}
        for name, allowed in choices.items():
            if any(value.lower() not in allowed for value in fields.get(name, ())):
                raise Refusal(400, "unsupported_value", f"`{name}` must be {' or '.join(allowed)}.", name)
        with _blaming("language"):
            language = uncased(check_language(fields["language"][0][:40])) if "language" in fields else None
        with_words = "word" in map(str.lower, fields.get(_GRANULARITIES, ()))
        wishes = Wishes(fields.get("response_format", _FORMATS)[0].lower(), language, with_words)
        if with_words and wishes.form != "verbose_json":
            raise Refusal(400, "unsupported_value", "Word times need the response_format verbose_json.", _GRANULARITIES)
        if with_words or wishes.form in ("srt", "vtt"):
            with _blaming("response_format"):
                self._engine.transcriber.check_lattice("word times and subtitles")
        return wishes

    def _open(self, file: IO[bytes]) -> AudioFile:
        """A compressed file may not know its length, so it is read through once before the model spends time on it."""
        audio, minutes = open_audio(file, name=_NAME), self._config.max_audio_minutes
        try:
            seconds = audio.exact_seconds or 0.0
            for block in () if seconds else audio.blocks():
                if (seconds := seconds + len(block) / audio.samplerate) > 60 * minutes:
                    break
            if seconds > 60 * minutes:
                message = f"{_NAME} is longer than {minutes:g} minutes, the server's --max-audio-minutes. Split it."
                raise Refusal(413, "audio_too_long", message, "file")
            _check_whole(audio)
        except BaseException:
            audio.__exit__()
            raise
        return audio

    async def _transcribe(self, audio: AudioFile, language: str | None, request: Request) -> Transcript:
        job = Job(self._engine.transcriber, Source(_NAME, None, audio.stream()), language)
        self._engine.submit(job)
        hung_up = asyncio.ensure_future(request.receive())  # the body has been read, so nothing else can come
        hung_up.add_done_callback(lambda _: setattr(job, "dropped", True))
        try:
            result = await asyncio.wrap_future(job.result)
        except UserError as error:
            raise _refusal("file" if isinstance(error, AudioError) else "language", error) from error
        finally:
            hung_up.cancel()
        if isinstance(result, Failure):
            logger.error("%s", result.error)
            raise Refusal(500, "model_failed", result.error)
        return result


def _refusal(field: str, error: UserError) -> Refusal:
    return Refusal(400, f"invalid_{field}", str(error).replace("--language", "language"), field)


@contextmanager
def _blaming(field: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise _refusal(field, error) from error


def _check_whole(audio: AudioFile) -> None:
    """Text and subtitles have no place to say that some of the sound was missing."""
    if audio.is_cut_short:
        raise AudioError(f"{_NAME} is damaged or cut short, so some of its sound is missing. Copy or convert it again.")


def _render(transcript: Transcript, wishes: Wishes, usual_language: str | None) -> Response:
    if wishes.form == "json":
        return JSONResponse({"text": transcript.text})
    if wishes.form != "verbose_json":
        media_type = "text/vtt" if wishes.form == "vtt" else "text/plain"
        return Response(FORMATS[wishes.form].render(transcript), media_type=media_type)
    return JSONResponse(
        {
            "task": "transcribe",
            "language": wishes.language or usual_language or "unknown",
            "duration": transcript.duration,
            "text": transcript.text,
            "segments": [_segment(*each) for each in enumerate(transcript.segments)],
            **({"words": transcript.to_dict()["words"]} if wishes.with_words else {}),
        }
    )


def _segment(number: int, passage: Passage) -> dict[str, Any]:
    text = passage.text.encode()
    return {
        "id": number,
        "start": passage.start,
        "end": passage.end,
        "text": passage.text,
        "avg_logprob": None if math.isnan(passage.score) else round(math.log(passage.score), 4),
        "compression_ratio": round(len(text) / len(zlib.compress(text)), 4),
        # These describe Whisper's search, and typed clients require them.
        **{"seek": 0, "tokens": [], "temperature": 0.0, "no_speech_prob": 0.0},
    }
