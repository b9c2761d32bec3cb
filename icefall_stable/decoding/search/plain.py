"""The transducer searches in plain Python and torch, for any device. csrc/ has the same ones in C++.

A search is a generator for one utterance. It yields a frame and the contexts that it wants scored there, and is sent
their `Choices`. `run_searches` serves the whole batch's requests with one call of the joiner.
"""

import math
from collections.abc import Generator, Iterable
from typing import NamedTuple, Optional

import torch
from torch import Tensor

from icefall_stable.decoding.search.config import BLANK, EXPANSIONS_PER_BEAM, Hypothesis, SearchConfig
from icefall_stable.model.transducer import Transducer

Tokens = tuple[int, ...]

_MAX_CACHED_CONTEXTS = 20_000


class Choices(NamedTuple):
    """Log-probabilities after one context at one frame: blank's, and the best symbols' in descending order."""

    blank: float
    best: list[tuple[int, float]]


class Emission(NamedTuple):
    previous: Optional["Emission"]
    frame: int
    log_prob: float


class Path(NamedTuple):
    score: float
    tokens: Tokens  # begins with the start context
    last: Emission | None

    def extended(self, symbol: int, frame: int, log_prob: float) -> "Path":
        if symbol == BLANK:
            return Path(self.score + log_prob, self.tokens, self.last)
        return Path(self.score + log_prob, (*self.tokens, symbol), Emission(self.last, frame, log_prob))


Search = Generator[tuple[int, list[Tokens]], list[Choices], Path]


def greedy_search(path: Path, num_frames: int, config: SearchConfig) -> Search:
    size = len(path.tokens)
    for frame in range(num_frames):
        for _ in range(config.max_sym_per_frame):
            (choices,) = yield frame, [path.tokens[-size:]]
            symbol, log_prob = choices.best[0]
            path = path.extended(symbol, frame, log_prob)
            if symbol == BLANK:
                break
    return path


def modified_beam_search(start: Path, num_frames: int, config: SearchConfig) -> Search:
    """One symbol per frame. The best extensions are chosen first and merged afterwards, so the beam may shrink."""
    size, paths = len(start.tokens), [start]
    for frame in range(num_frames):
        choices = yield frame, [path.tokens[-size:] for path in paths]
        merged: dict[Tokens, Path] = {}
        for _, path, symbol, log_prob in _ranked_extensions(paths, choices)[: config.width]:
            _merge(merged, path.extended(symbol, frame, log_prob))
        paths = list(merged.values())
    return _best_per_token(paths)


def fast_beam_search(start: Path, num_frames: int, config: SearchConfig) -> Search:
    """One symbol per frame. Paths that end in the same context have the same future, so only the best goes on."""
    size, paths = len(start.tokens), [start]
    for frame in range(num_frames):
        choices = yield frame, [path.tokens[-size:] for path in paths]
        ranked = _ranked_extensions(paths, choices)
        states: dict[Tokens, Path] = {}
        for score, path, symbol, log_prob in ranked:
            if len(states) == config.width or score < ranked[0][0] - config.beam:
                break
            extended = path.extended(symbol, frame, log_prob)
            states.setdefault(extended.tokens[-size:], extended)
        paths = list(states.values())
    return paths[0]


def beam_search(start: Path, num_frames: int, config: SearchConfig) -> Search:
    """Any number of tokens per frame: expand the best open path until enough finished ones beat it (Graves, 2012)."""
    size, paths = len(start.tokens), [start]
    for frame in range(num_frames):
        contexts = [path.tokens[-size:] for path in paths]
        known = dict(zip(contexts, (yield frame, contexts), strict=True))
        opened = {path.tokens: path for path in paths}
        finished: dict[Tokens, Path] = {}
        for _ in range(EXPANSIONS_PER_BEAM * config.width):
            path = max(opened.values(), key=_score)
            if sum(other.score > path.score for other in finished.values()) >= config.width:
                break
            del opened[path.tokens]
            context = path.tokens[-size:]
            if context not in known:
                (known[context],) = yield frame, [context]
            _merge(finished, path.extended(BLANK, frame, known[context].blank))
            for symbol, log_prob in known[context].best:
                if symbol != BLANK:
                    _merge(opened, path.extended(symbol, frame, log_prob))
        paths = sorted(finished.values(), key=_score, reverse=True)[: config.width]
    return _best_per_token(paths)


_SEARCHES = {search.__name__: search for search in (greedy_search, modified_beam_search, fast_beam_search, beam_search)}


def run_searches(model: Transducer, am: Tensor, lengths: list[int], config: SearchConfig) -> list[Hypothesis | None]:
    """`am` (N, T, J) is the projected encoder output. An utterance whose scores are not finite gives None."""
    start = Path(0.0, (-1,) * (model.config.context_size - 1) + (BLANK,), None)
    scorer = _Scorer(model, am, config)
    searches = [_SEARCHES[config.decoding_method](start, length, config) for length in lengths]
    results: list[Hypothesis | None] = [None] * len(lengths)
    replies: dict[int, list[Choices] | None] = dict.fromkeys(range(len(lengths)))
    while replies:
        requests = {}
        for index, reply in replies.items():
            try:
                requests[index] = searches[index].send(reply)  # type: ignore[arg-type]  # None starts a generator
            except StopIteration as end:
                results[index] = _hypothesis(end.value, len(start.tokens))
        replies = dict(scorer.answer(requests)) if requests else {}
    return results


class _Scorer:
    """Runs the joiner, and the stateless decoder once for each context."""

    def __init__(self, model: Transducer, am: Tensor, config: SearchConfig) -> None:
        self.model, self.am = model, am
        output = model.joiner.output_linear
        self.weight, bias = output.get_weight(), output.get_bias()
        assert bias is not None
        self.bias = bias.clone()
        self.bias[BLANK] -= config.blank_penalty
        self.num_choices = min(config.choices, model.config.vocab_size)
        self.lm: dict[Tokens, Tensor] = {}

    def answer(self, requests: dict[int, tuple[int, list[Tokens]]]) -> Iterable[tuple[int, list[Choices]]]:
        rows = [(index, frame, context) for index, (frame, contexts) in requests.items() for context in contexts]
        indices, frames, contexts = map(list, zip(*rows, strict=True))
        hidden = torch.tanh(self.am[indices, frames] + self._decoder_outputs(contexts))
        log_probs = torch.addmm(self.bias, hidden, self.weight.T).log_softmax(dim=1)
        values, symbols = log_probs.topk(self.num_choices, dim=1)
        columns = zip(log_probs[:, BLANK].tolist(), symbols.tolist(), values.tolist(), strict=True)
        choices = (Choices(blank, list(zip(*best, strict=True))) for blank, *best in columns)
        for index, (_, wanted) in requests.items():
            reply = [next(choices) for _ in wanted]
            if all(math.isfinite(each.blank) for each in reply):
                yield index, reply

    def _decoder_outputs(self, contexts: list[Tokens]) -> Tensor:
        if len(self.lm) > _MAX_CACHED_CONTEXTS:
            self.lm.clear()
        if new := [context for context in dict.fromkeys(contexts) if context not in self.lm]:
            decoder_out = self.model.decoder(torch.tensor(new, device=self.am.device), need_pad=False)
            self.lm.update(zip(new, self.model.joiner.decoder_proj(decoder_out[:, 0]), strict=True))
        return torch.stack([self.lm[context] for context in contexts])


def _score(path: Path) -> float:
    return path.score


def _ranked_extensions(paths: list[Path], choices: list[Choices]) -> list[tuple[float, Path, int, float]]:
    """(score, path, symbol, the symbol's log-probability), best first."""
    extensions = [
        (path.score + log_prob, path, symbol, log_prob)
        for path, options in zip(paths, choices, strict=True)
        for symbol, log_prob in options.best
    ]
    return sorted(extensions, key=lambda extension: -extension[0])


def _merge(paths: dict[Tokens, Path], path: Path) -> None:
    """Add the probabilities of equal token sequences, and keep the likelier one's times."""
    if (other := paths.get(path.tokens)) is not None:
        better, worse = (path, other) if path.score > other.score else (other, path)
        path = better._replace(score=better.score + math.log1p(math.exp(worse.score - better.score)))
    paths[path.tokens] = path


def _best_per_token(paths: list[Path]) -> Path:
    return max(paths, key=lambda path: path.score / len(path.tokens))


def _hypothesis(path: Path, context_size: int) -> Hypothesis:
    frames, log_probs = [], []
    emission = path.last
    while emission is not None:
        frames.append(emission.frame)
        log_probs.append(emission.log_prob)
        emission = emission.previous
    return Hypothesis(list(path.tokens[context_size:]), frames[::-1], log_probs[::-1])
