"""What a recording says and when, and that as JSON, subtitles and word times."""

import html
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import groupby, pairwise
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from icefall_stable.common.console import printable
from icefall_stable.decoding.search.config import Candidate
from icefall_stable.decoding.transcribe.words import CLAUSE_END, SENTENCE_END, Word, text_of
from icefall_stable.errors import UserError
from icefall_stable.features.speech import SURE_SCORE
from icefall_stable.text.normalization import display_width, join_words
from icefall_stable.text.tokenizer import Tokenizer

TRANSCRIPT_VERSION = 1
VTT_HEADER = "WEBVTT\n\n"

_LINE_COLUMNS = 42  # a Chinese character takes two
_CUE_LINES = 2
_CUE_SECONDS = 6.0
_GAP_SECONDS = 0.6
_SAME_MOMENT = 0.2  # seconds; word times cannot tell who began first, so the channels keep their order

Cue = list[list[Word]]  # its lines


@dataclass(frozen=True)
class Passage:
    """Speech between two pauses, which can serve as an utterance. `score` runs from 0 to 1, and higher is better.

    Whisper gives no score, so its passages have NaN.
    """

    start: float
    end: float
    text: str
    score: float


def passage_of(words: Sequence[Word], start: float, end: float) -> Passage:
    """Recognised words, scored by the geometric mean of their confidences."""
    score = geometric_mean([max(word.confidence, 1e-4) for word in words])
    return Passage(round(start, 2), round(end, 2), text_of(words), round(score, 4))


def are_sure(words: Sequence[Word]) -> bool:
    """Whether they may stand where no voice was heard."""
    return bool(words) and passage_of(words, 0, 0).score >= SURE_SCORE


@dataclass(frozen=True)
class Alternative:
    """`log_prob` is the model's, and `bonus` is from hotwords and language models. `score` ranks by their sum."""

    text: str
    score: float
    log_prob: float
    bonus: float


@dataclass(frozen=True)
class Nbest:
    """The best texts for the segment from `start` to `end` seconds, best first."""

    start: float
    end: float
    alternatives: tuple[Alternative, ...]


def nbest_lists(
    paths: Sequence[Candidate], tokenizer: Tokenizer, count: int, start: float, end: float, settled: Sequence[int] = ()
) -> tuple[Nbest, ...]:
    """A segment's list, or none if only one text is wanted. All paths follow the `settled` tokens.

    Paths that spell one text with different tokens count once.
    """
    if count == 1 or not paths:
        return ()
    texts: dict[str, Alternative] = {}
    for path in paths:
        text = tokenizer.decode([*settled, *path.hypothesis.tokens])
        texts.setdefault(text, Alternative(text, *(round(each, 4) for each in (path.score, path.log_prob, path.bonus))))
    return (Nbest(round(start, 2), round(end, 2), tuple(texts.values())[:count]),)


@dataclass(frozen=True)
class Transcript:
    """`silence` is how many of the `duration` seconds were steady silence or noise, which is not decoded."""

    path: str | None
    duration: float
    silence: float
    words: tuple[Word, ...] = ()
    segments: tuple[Passage, ...] = ()
    channel: int | None = None  # None for the mean of all
    nbest: tuple[Nbest, ...] = ()  # a list for each decoded segment, if more than one text was asked for
    damage: str = ""  # a message if some of the file's sound is missing; the rest is transcribed

    @property
    def text(self) -> str:
        return text_of(self.words) or join_words(passage.text for passage in self.segments)

    @property
    def _timed(self) -> tuple[Word, ...]:
        if self.segments and not self.words:
            raise UserError(
                "This transcript has no word times, as Whisper gives none. Choose a transducer or CTC model."
            )
        return self.words

    def holding(self, parts: Sequence["Transcript"]) -> "Transcript":
        """This recording with all that its `parts` say."""
        return replace(
            self,
            words=tuple(word for part in parts for word in part.words),
            segments=tuple(passage for part in parts for passage in part.segments),
            nbest=tuple(each for part in parts for each in part.nbest),
        )

    def to_dict(self) -> dict[str, Any]:
        lists = [vars(each) | {"alternatives": list(map(asdict, each.alternatives))} for each in self.nbest]
        return {
            "format_version": TRANSCRIPT_VERSION,
            "path": self.path,
            **({} if self.channel is None else {"channel": self.channel}),
            "text": self.text,
            "duration": self.duration,
            "silence": self.silence,
            "words": [
                {"word": word.text, "start": word.start, "end": word.end, "confidence": word.confidence}
                for word in self.words
            ],
            **({"nbest": lists} if lists else {}),
            **({"damage": self.damage} if self.damage else {}),
        }

    def to_srt(self, first: int = 1) -> str:
        """The cues are numbered from `first`."""
        return "".join(f"{number}\n{_cue_block(cue, ',')}\n\n" for number, cue in enumerate(_cues(self._timed), first))

    def to_vtt(self) -> str:
        blocks = (f"{_cue_block(cue, '.', partial(html.escape, quote=False))}\n\n" for cue in _cues(self._timed))
        return VTT_HEADER + "".join(blocks)

    def to_ctm(self, name: str | None = None) -> str:
        """NIST's format, which counts channels from 1. The recording is called `name`, or else after its file."""
        prefix = f"{_one_field(name or Path(self.path or 'audio').stem)} {(self.channel or 0) + 1}"
        return "".join(
            f"{prefix} {word.start:.2f} {word.end - word.start:.2f} {_one_field(word.text)} {word.confidence:.4f}\n"
            for word in self._timed
        )

    def to_textgrid(self) -> str:
        """Praat's long text format, with a tier of utterances and one of words."""
        span = ["xmin = 0", f"xmax = {self.duration}"]
        lines = ['File type = "ooTextFile"', 'Object class = "TextGrid"', "", *span, "tiers? <exists>"]
        lines += ["size = 2", "item []:"]
        for number, name, tier in ((1, "utterances", self.segments), (2, "words", self._timed)):
            intervals = list(_without_holes(tier, self.duration))
            head = ['class = "IntervalTier"', f'name = "{name}"', *span, f"intervals: size = {len(intervals)}"]
            lines += [f"    item [{number}]:", *(f"        {line}" for line in head)]
            for place, (start, end, text) in enumerate(intervals, start=1):
                fields = [f"xmin = {start}", f"xmax = {end}", 'text = "{}"'.format(text.replace('"', '""'))]
                lines += [f"        intervals [{place}]:", *(f"            {line}" for line in fields)]
        return "".join(f"{line}\n" for line in lines)


@dataclass(frozen=True)
class Failure:
    """A file or folder that could not be transcribed. `error` names it, the cause and the remedy."""

    path: str | None
    error: str

    def to_dict(self) -> dict[str, Any]:
        return {"format_version": TRANSCRIPT_VERSION, "path": self.path, "error": self.error}


def turns(channels: Iterable[Transcript]) -> list[tuple[int, str]]:
    """What the channels of one recording say, by when each passage begins. A turn lasts until another channel's."""
    passages = [(start, each.channel or 0, text) for each in channels for start, text in _passages(each)]
    ordered, moment = [], -math.inf
    for start, channel, text in sorted(passages):
        moment = start if start - moment > _SAME_MOMENT else moment
        ordered.append((moment, channel, start, text))
    runs = groupby(sorted(ordered), key=lambda passage: passage[1])
    return [(channel, join_words(text for *_, text in run)) for channel, run in runs]


def _passages(transcript: Transcript) -> Iterator[tuple[float, str]]:
    """A segment may span a short answer from the other side, so words are parted at their own pauses."""
    if not (words := transcript.words):
        yield from ((passage.start, passage.text) for passage in transcript.segments)
        return
    breaks = [n for n in range(1, len(words)) if words[n].start - words[n - 1].end > _GAP_SECONDS]
    yield from ((words[first].start, text_of(words[first:end])) for first, end in pairwise([0, *breaks, len(words)]))


def _cues(words: Sequence[Word]) -> Iterator[Cue]:
    """Runs of words that fit on two lines and a few seconds, with no pause inside."""
    first = 0
    while first < len(words):
        stop = _furthest(words, first)
        if _goes_on(words, stop):
            stop = max(range(first + 1, stop + 1), key=partial(_merit_of_break, words, first, stop))
        yield _lines(words[first:stop])
        first = stop


def _goes_on(words: Sequence[Word], place: int) -> bool:
    """Whether the word at `place` follows the one before without a pause."""
    return place < len(words) and words[place].start - words[place - 1].end <= _GAP_SECONDS


def _furthest(words: Sequence[Word], first: int) -> int:
    """Where the longest cue from `first` on stops."""
    stop = first + 1
    while (
        _goes_on(words, stop)
        and words[stop].end - words[first].start <= _CUE_SECONDS
        and len(_lines(words[first : stop + 1])) <= _CUE_LINES
    ):
        stop += 1
    return stop


def _merit_of_break(words: Sequence[Word], first: int, furthest: int, stop: int) -> tuple[int, ...]:
    """Neither cue should be a flash of a word or two. Then the end of a sentence is best, and that of a clause next."""
    least, text = (furthest - first + 2) // 3, words[stop - 1].text
    is_even = stop - first >= least and all(_goes_on(words, stop + ahead) for ahead in range(least))
    return is_even, bool(SENTENCE_END.search(text)), bool(CLAUSE_END.search(text)), stop


def _lines(words: Iterable[Word]) -> Cue:
    lines: Cue = []
    for word in words:
        if not lines or display_width(text_of([*lines[-1], word])) > _LINE_COLUMNS:
            lines.append([])
        lines[-1].append(word)
    return lines


def _cue_block(cue: Cue, decimal_mark: str, escape: Callable[[str], str] = str) -> str:
    times = []
    for seconds in (cue[0][0].start, cue[-1][-1].end):
        whole, thousandths = divmod(round(seconds * 1000), 1000)
        times.append(f"{whole // 3600:02d}:{whole // 60 % 60:02d}:{whole % 60:02d}{decimal_mark}{thousandths:03d}")
    return "\n".join([" --> ".join(times), *(escape(text_of(line)) for line in cue)])


def _without_holes(tier: Iterable[Passage | Word], duration: float) -> Iterator[tuple[float, float, str]]:
    """Praat wants a tier filled from end to end, and no interval of length 0. Such a word joins the next."""
    reached, waiting = 0.0, []
    for each in tier:
        waiting.append(each.text)
        if (end := min(each.end, duration)) > (start := max(each.start, reached)):
            if start > reached:
                yield reached, start, ""
            yield start, end, " ".join(waiting)
            reached, waiting = end, []
    if reached < duration:
        yield reached, duration, " ".join(waiting)


def _one_field(text: str) -> str:
    return printable("_".join(text.split()))
