"""A text in a model's own style: with the capitals, punctuation and digits that the model wrote for the same speech."""

import functools
import re
from collections.abc import Iterator, Sequence
from itertools import accumulate, chain, pairwise
from typing import NamedTuple

from rapidfuzz.distance import Levenshtein

from icefall_stable.text.normalization import normalize_text, uncased, without_style

_MARKS = ".,;:?!…"
STOPS = (".", "?", "!")
_ENGLISH_I = re.compile(r"(?i)i(?:['’]\w+)?\W*")
_WORDS_PER_DIGIT = 2  # as in "seven hundred"
_DIGIT_GROUPS = (r"$^", r"\d", r"\d\d(?=(?:\d\d)*\b)")  # a number is read whole, digit by digit, or in pairs


class Span(NamedTuple):
    """Some of the text's words, and how the model would write them. It heard them from its word `heard` on."""

    words: range
    text: str
    heard: int


def restyle(text: str, heard: str, language: str, by_sound: bool = False) -> str:
    """`text` in the style of `heard`. Unless `by_sound`, it normalises to the same words as before."""
    words = text.split()
    styled = " ".join(span.text for span in styled_spans(words, heard.split(), language, by_sound))
    options = styled, " ".join(_plain(words, heard, language))
    return next((each for each in options if by_sound or spoken(each, language) == spoken(text, language)), text)


@functools.lru_cache(1 << 16)
def spoken(text: str, language: str) -> tuple[str, ...]:
    """Its words without their style."""
    if language == "none":
        return tuple(without_style(text).split())
    return tuple(normalize_text(text, uncased(language)).split())


def styled_spans(
    words: Sequence[str],
    heard: Sequence[str],
    language: str,
    by_sound: bool = False,
    anchors: Sequence[tuple[int, int]] = (),
) -> list[Span]:
    """All `words`, in order. Where the model `heard` the same, its spelling stands.

    `by_sound` also lets it stand where only spaces differ, or the way to read digits. `anchors` are pairs of places in
    `words` and `heard` that belong together, which keep the time linear.
    """
    plain, spans, is_heard = _plain(words, " ".join(heard), language), list[Span](), list[bool]()
    for own, theirs, agree in _stretches(words, heard, language, anchors):
        written, said = words[own.start : own.stop], heard[theirs.start : theirs.stop]
        if agree := agree or (by_sound and _sound_alike(written, said, language)):
            spans.append(Span(own, " ".join(said), theirs.start))
        elif len(own) == len(theirs):
            pairs = zip(own, theirs, strict=True)
            spans += (_marked(Span(range(at, at + 1), plain[at], to), heard[to]) for at, to in pairs)
        else:
            if spans and heard and theirs.start == len(heard):  # the last stop moves to the end
                said, spans[-1] = heard[-1:], spans[-1]._replace(text=spans[-1].text.rstrip(_MARKS))
            spans += (Span(range(at, at + 1), plain[at], theirs.start) for at in own)
            if spans and said:
                spans[-1] = _marked(spans[-1], said[-1])
        is_heard += [agree] * (len(spans) - len(is_heard))
    return list(_with_capitals(spans, is_heard, heard, language))


def _plain(words: Sequence[str], heard: str, language: str) -> list[str]:
    """How to write the words that the model did not hear."""
    if heard.isupper() and not set(heard) & set(_MARKS):
        return [word.upper() for word in words]
    if any(map(str.islower, words)) and not heard.islower():
        return list(words)
    lower = [word.lower() for word in words]
    return [word.capitalize() if heard != heard.lower() and _is_i(word, language) else word for word in lower]


def _is_i(word: str, language: str) -> bool:
    return language.startswith("en") and _ENGLISH_I.fullmatch(word) is not None


def _marked(span: Span, heard: str) -> Span:
    """With the punctuation that follows the word `heard`, if any does."""
    marks = heard[len(heard.rstrip(_MARKS)) :]
    return span._replace(text=span.text.rstrip(_MARKS) + marks) if marks else span


def _with_capitals(spans: list[Span], is_heard: list[bool], heard: Sequence[str], language: str) -> Iterator[Span]:
    """A word gains or loses its capital where a sentence now starts elsewhere."""
    starts, in_sentences = True, bool(heard) and not heard[0][0].islower()
    for span, own in zip(spans, is_heard, strict=True):
        text, started = span.text, own and (not span.heard or heard[span.heard - 1].endswith(STOPS))
        if in_sentences and starts and not started:
            text = text[0].upper() + text[1:]
        elif started and not starts and text[1:].islower() and not _is_i(text, language):
            text = text.lower()
        yield span._replace(text=text)
        starts = text.endswith(STOPS)


def _sound_alike(written: Sequence[str], said: Sequence[str], language: str) -> bool:
    text, heard = " ".join(written), " ".join(said)
    if language == "none" and all(re.search(r"\d", word) for word in said) and not re.search(r"\d", text):
        return 0 < len(written) <= _WORDS_PER_DIGIT * len(re.findall(r"\d", heard))  # nothing says how they are read
    readings = ("".join(spoken(re.sub(group, r" \g<0> ", heard), language)) for group in _DIGIT_GROUPS)
    return bool(written and said) and "".join(spoken(text, language)) in readings


def _stretches(
    words: Sequence[str], heard: Sequence[str], language: str, anchors: Sequence[tuple[int, int]]
) -> Iterator[tuple[range, range, bool]]:
    """Both sequences in pieces that correspond, and whether they are the same when spoken."""
    done = 0, 0
    for (first, first_heard), (stop, stop_heard) in pairwise([(0, 0), *anchors, (len(words), len(heard))]):
        ours, theirs = _Spoken(words, first, stop, language), _Spoken(heard, first_heard, stop_heard, language)
        for begin, end in _agreements(ours, theirs):
            if begin != done:
                yield range(done[0], begin[0]), range(done[1], begin[1]), False
            yield range(begin[0], end[0]), range(begin[1], end[1]), True
            done = end
    if done != (len(words), len(heard)):
        yield range(done[0], len(words)), range(done[1], len(heard)), False


class _Spoken:
    """Written words as spoken ones, of which "42" has two. `starts` and `ends` lead from the latter to the former."""

    def __init__(self, words: Sequence[str], first: int, stop: int, language: str) -> None:
        parts = {place: own for place in range(first, stop) if (own := spoken(words[place], language))}
        edges = list(accumulate(map(len, parts.values()), initial=0))
        self.words = list(chain.from_iterable(parts.values()))
        self.starts = dict(zip(edges, parts, strict=False))
        self.ends = {edge: place + 1 for edge, place in zip(edges[1:], parts, strict=True)}


def _agreements(ours: _Spoken, theirs: _Spoken) -> Iterator[tuple[tuple[int, int], tuple[int, int]]]:
    """Where each of the shortest runs of whole written words that are spoken alike begins and ends, in both."""
    for block in Levenshtein.editops(ours.words, theirs.words).as_matching_blocks():
        begin = None
        for own, other in ((block.a + step, block.b + step) for step in range(block.size)):
            if begin is None and own in ours.starts and other in theirs.starts:
                begin = ours.starts[own], theirs.starts[other]
            if begin is not None and own + 1 in ours.ends and other + 1 in theirs.ends:
                yield begin, (ours.ends[own + 1], theirs.ends[other + 1])
                begin = None
