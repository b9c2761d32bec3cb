"""From tokens and their frames to words and their times."""

import bisect
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Protocol

from icefall_stable.decoding.scorers.spelling import WORD_START
from icefall_stable.decoding.search.config import Hypothesis
from icefall_stable.text.normalization import split_words
from icefall_stable.text.tokenizer import Tokenizer

# Most models say when a token is emitted, not how long it lasts. A word ends this long after its last one at most.
LAST_TOKEN_SECONDS = 0.3
SENTENCE_END, CLAUSE_END = re.compile(r"[.!?…。！？؟।]\W*$"), re.compile(r"[,;:，、；：،]\W*$")
_PUNCTUATION = ".,;:?!…。，、？！；："


@dataclass(frozen=True)
class Word:
    """Times are seconds into the recording. `confidence` is the product of its tokens' probabilities.

    In a script without spaces it is a character, or the few that share a token, and is `attached` to the one before.
    """

    text: str
    start: float
    end: float
    confidence: float
    attached: bool = False


class Spaced(Protocol):
    @property
    def text(self) -> str: ...

    @property
    def attached(self) -> bool: ...


def text_of(words: Iterable[Spaced]) -> str:
    return "".join(word.text if word.attached else f" {word.text}" for word in words).lstrip(" ")


def spaced_words(text: str) -> list[tuple[str, bool]]:
    """Each word, and whether it follows the one before without a space."""
    return [(word, place > 0) for run in text.split() for place, word in enumerate(split_words(run))]


def first_tokens(words: Sequence[str], tokens: Sequence[int], tokenizer: Tokenizer) -> list[int]:
    """Where among `tokens`, which spell `words`, each word begins. Two words may begin in the same token."""
    if len(words) == 1:
        return [0]
    sizes = [1 if tokenizer.is_byte(token) else _size(tokenizer.decode([token])) for token in tokens]
    starts = list(accumulate(sizes[:-1], initial=0))
    # A lone word start has no size, and belongs to the word after it.
    offsets = accumulate(map(_size, words[:-1]), initial=0)
    return [bisect.bisect_left(starts, starts[bisect.bisect_right(starts, offset) - 1]) for offset in offsets]


def word_edges(tokens: Sequence[int], tokenizer: Tokenizer) -> list[int]:
    """Where among `tokens` a word begins."""
    return list(_words_by_token(tokens, tokenizer))


def timed_words(
    hypothesis: Hypothesis, tokenizer: Tokenizer, start: float, end: float, frame_seconds: float
) -> Iterator[Word]:
    """The words of a segment that spans `start` to `end` seconds, with an encoder frame every `frame_seconds`."""
    words = _words_by_token(hypothesis.tokens, tokenizer)
    return (word for word in place_words(words, hypothesis, tokenizer, start, end, frame_seconds) if word.text)


def _words_by_token(tokens: Sequence[int], tokenizer: Tokenizer) -> dict[int, tuple[str, bool]]:
    edges = [index for index, token in enumerate(tokens) if not index or tokenizer.piece(token)[0] == WORD_START]
    words: dict[int, tuple[str, bool]] = {}
    for first, stop in zip(edges, [*edges[1:], len(tokens)], strict=False):
        # The unknown token brings spaces of its own, and a lone word start has no text.
        spelled = spaced_words(tokenizer.decode(tokens[first:stop])) or [("", False)]
        places = first_tokens([text for text, _ in spelled], tokens[first:stop], tokenizer)
        for place, (text, attached) in zip(places, spelled, strict=True):
            before, attached = words.get(first + place, ("", attached))
            words[first + place] = before + text, attached
    return words


def place_words(
    words: dict[int, tuple[str, bool]],
    hypothesis: Hypothesis,
    tokenizer: Tokenizer,
    start: float,
    end: float,
    frame_seconds: float,
) -> Iterator[Word]:
    """`words` gives each one's text and whether it is attached, by the index of its first token."""
    latest = max(start, end - frame_seconds)  # tokens emitted in the tail padding belong to the last frame
    times = [*(min(start + frame * frame_seconds, latest) for frame in hypothesis.frames), end]
    for (first, (text, attached)), stop in zip(words.items(), [*list(words)[1:], len(times) - 1], strict=False):
        begin, last = spoken_part(hypothesis.tokens, first, stop, tokenizer)
        lasts = max(hypothesis.durations[last], 1) * frame_seconds if hypothesis.durations else LAST_TOKEN_SECONDS
        word_end = min(times[last] + lasts, times[stop])
        confidence = math.exp(sum(hypothesis.log_probs[first : last + 1]))
        yield Word(text, round(times[begin], 2), round(word_end, 2), round(confidence, 4), attached)


def spoken_part(tokens: Sequence[int], first: int, stop: int, tokenizer: Tokenizer) -> tuple[int, int]:
    """The first and the last of those from `first` to `stop` that have a sound."""
    spoken = [at for at in range(first, stop) if has_sound(tokens[at], tokenizer)]
    return (spoken[0], spoken[-1]) if spoken else (first, stop - 1)


def has_sound(token: int, tokenizer: Tokenizer) -> bool:
    """Punctuation and a published model's lone space come somewhere in a pause, and say nothing about the word."""
    return bool(tokenizer.piece(token).strip(_PUNCTUATION + WORD_START * tokenizer.is_published))


def _size(text: str) -> int:
    return len("".join(text.split()).encode())
