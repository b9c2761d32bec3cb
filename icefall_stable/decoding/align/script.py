"""A recording's transcript as the tokens that a model would emit for it."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from rapidfuzz.distance import Levenshtein

from icefall_stable.decoding.scorers.spelling import Speller
from icefall_stable.decoding.transcribe.words import SENTENCE_END, first_tokens, spaced_words
from icefall_stable.text.normalization import join_words
from icefall_stable.text.transcripts import Line

_OPENING = re.compile("[(«„“¿¡「『《（]")
_MARK = re.compile(r"\[[^\[\]]{1,200}\]")  # [a door closes]
_MARK_OR_WORD = re.compile(rf"(?:{_MARK.pattern}|\S)+")


@dataclass(frozen=True)
class ScriptWord:
    text: str  # as it was written, with any neighbour that is not spoken, such as a dash
    attached: bool
    line: int


@dataclass
class Script:
    """A position is a number of tokens from the start. `words` are keyed by the position at which they begin."""

    tokens: list[int] = field(default_factory=list)
    words: dict[int, ScriptWord] = field(default_factory=dict)
    sentence_starts: set[int] = field(default_factory=set)  # after a full stop or a line break
    restarts: set[int] | None = None  # where the predictor forgets the text before, if not at the sentences' starts

    def between(self, first: int, stop: int) -> dict[int, ScriptWord]:
        """The words that begin at these positions, keyed by their distance from `first`."""
        return {place - first: self.words[place] for place in range(first, stop) if place in self.words}


def spell(lines: Iterable[Line], speller: Speller) -> Script:
    script, waiting = Script(), ""
    for number, line, _ in lines:
        script.sentence_starts.add(line_start := len(script.tokens))
        for words, spoken in _spoken_runs(line, speller):
            for text, attached, tokens in _spell_run(words, spoken, speller):
                spaced = text if attached else f" {text}"
                if tokens:
                    script.words[len(script.tokens)] = ScriptWord((waiting + spaced).strip(), attached, number)
                    script.tokens += tokens
                    waiting = ""
                elif len(script.tokens) > line_start and not waiting and not _OPENING.match(text):
                    place, last = script.words.popitem()
                    script.words[place] = ScriptWord(last.text + spaced, last.attached, last.line)
                else:
                    waiting += spaced
                if SENTENCE_END.search(text):
                    script.sentence_starts.add(len(script.tokens))
    script.sentence_starts.add(len(script.tokens))
    return script


def _spoken_runs(line: str, speller: Speller) -> Iterator[tuple[list[tuple[str, bool]], list[str]]]:
    """For each text without spaces, its words and their spoken forms. Only scripts such as Chinese have several.

    A word's reading can depend on its neighbours, as in "$5 million" and "am 3. Mai". So the line is normalised whole,
    as by `prepare`, and each of the resulting words goes to the written one that gives the like by itself.
    """
    runs = [[(run, False)] if _MARK.search(run) else spaced_words(run) for run in _MARK_OR_WORD.findall(line)]
    alone = [[speller.normalize(_MARK.sub(" ", text)) for text, _ in words] for words in runs]
    if all(len(words) == 1 for words in runs):
        owners = [(number, word) for number, (spoken,) in enumerate(alone) for word in spoken.split()]
        whole, shares = speller.normalize(_MARK.sub(" ", line)).split(), [list[str]() for _ in runs]
        steps = Levenshtein.opcodes([word for _, word in owners], whole, score_hint=64).as_list() if owners else []
        for _, first, stop, own_first, own_stop in steps:
            for place, word in enumerate(whole[own_first:own_stop], start=first):
                shares[owners[max(0, min(place, stop - 1))][0]].append(word)
        alone = [[" ".join(share)] for share in shares]
    return zip(runs, alone, strict=True)


def _spell_run(
    words: list[tuple[str, bool]], spoken: list[str], speller: Speller
) -> Iterator[tuple[str, bool, list[int]]]:
    """The words of a text without spaces, each with its tokens."""
    tokens = speller.tokenizer.encode(join_words(filter(None, spoken)))
    edges = [*first_tokens(spoken, tokens, speller.tokenizer), len(tokens)] if tokens else [0] * (len(words) + 1)
    taken = 0
    for index, (text, attached) in enumerate(words):
        # Of the words that begin in one token, the first gets it.
        stop = next((edge for edge in edges[index + 1 :] if edge > edges[index]), taken) if spoken[index] else taken
        yield text, attached, tokens[taken:stop]
        taken = max(taken, stop)
