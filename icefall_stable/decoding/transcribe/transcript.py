"""What a recording says and when, as text, JSON or subtitles."""

import math
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from icefall_stable.data.tokenizer import Tokenizer
from icefall_stable.decoding.search.config import Hypothesis

TRANSCRIPT_VERSION = 1

# A transducer says when a token is emitted, not how long it lasts. A word ends this long after its last one at most.
_LAST_TOKEN_SECONDS = 0.3
_WORD_START = "▁"

_CUE_LINE_WIDTH = 42
_CUE_SECONDS = 6.0
_CUE_GAP_SECONDS = 0.6


@dataclass(frozen=True)
class Word:
    """Times are seconds into the recording. `confidence` is the product of its tokens' probabilities."""

    text: str
    start: float
    end: float
    confidence: float


@dataclass(frozen=True)
class Transcript:
    """`silence` is how many of the `duration` seconds were steady silence or noise, which is not decoded."""

    path: str | None
    duration: float
    silence: float
    words: tuple[Word, ...]

    @property
    def text(self) -> str:
        return " ".join(word.text for word in self.words)

    def to_dict(self) -> dict[str, Any]:
        return {
            "format_version": TRANSCRIPT_VERSION,
            "path": self.path,
            "text": self.text,
            "duration": self.duration,
            "silence": self.silence,
            "words": [
                {"word": word.text, "start": word.start, "end": word.end, "confidence": word.confidence}
                for word in self.words
            ],
        }

    def to_srt(self) -> str:
        blocks = []
        for number, cue in enumerate(self._cues(), start=1):
            text = " ".join(word.text for word in cue)
            lines = textwrap.fill(text, _CUE_LINE_WIDTH, break_long_words=False, break_on_hyphens=False)
            blocks.append(f"{number}\n{_srt_time(cue[0].start)} --> {_srt_time(cue[-1].end)}\n{lines}\n\n")
        return "".join(blocks)

    def _cues(self) -> Iterator[list[Word]]:
        """Runs of words that fit on two lines and a few seconds, with no pause inside."""
        cue: list[Word] = []
        for word in self.words:
            if cue and (
                word.start - cue[-1].end > _CUE_GAP_SECONDS
                or word.end - cue[0].start > _CUE_SECONDS
                or len(textwrap.wrap(" ".join(each.text for each in [*cue, word]), _CUE_LINE_WIDTH)) > 2
            ):
                yield cue
                cue = []
            cue.append(word)
        if cue:
            yield cue


@dataclass(frozen=True)
class Failure:
    """A file or folder that could not be transcribed. `error` names it, the cause and the remedy."""

    path: str | None
    error: str

    def to_dict(self) -> dict[str, Any]:
        return {"format_version": TRANSCRIPT_VERSION, "path": self.path, "error": self.error}


def timed_words(
    hypothesis: Hypothesis, tokenizer: Tokenizer, start: float, end: float, frame_seconds: float
) -> Iterator[Word]:
    """The words of a segment that spans `start` to `end` seconds, with an encoder frame every `frame_seconds`."""
    tokens = hypothesis.tokens
    if not tokens:
        return
    latest = max(start, end - frame_seconds)  # tokens emitted in the tail padding belong to the last frame
    times = [*(min(start + frame * frame_seconds, latest) for frame in hypothesis.frames), end]
    firsts = [index for index, token in enumerate(tokens) if not index or tokenizer.piece(token)[0] == _WORD_START]
    for first, stop in zip(firsts, [*firsts[1:], len(tokens)], strict=True):
        word_end = min(times[stop - 1] + _LAST_TOKEN_SECONDS, times[stop])
        confidence = math.exp(sum(hypothesis.log_probs[first:stop]))
        for text in tokenizer.decode(tokens[first:stop]).split():  # the unknown token brings spaces of its own
            yield Word(text, round(times[first], 2), round(word_end, 2), round(confidence, 4))


def _srt_time(seconds: float) -> str:
    whole, milliseconds = divmod(round(seconds * 1000), 1000)
    return f"{whole // 3600:02d}:{whole // 60 % 60:02d}:{whole % 60:02d},{milliseconds:03d}"
