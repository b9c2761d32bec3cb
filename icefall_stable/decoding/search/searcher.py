"""One entry to all searches: picks the method that suits the model, and the native or plain implementation."""

import bisect
import dataclasses
import logging
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from icefall_stable.decoding.search.config import Hypothesis, SearchConfig
from icefall_stable.decoding.search.ctc import CtcGreedySearch
from icefall_stable.decoding.search.engine import Engine
from icefall_stable.decoding.search.native import NativeSearch
from icefall_stable.decoding.search.plain import PlainSearch
from icefall_stable.errors import UserError
from icefall_stable.model.transducer import Transducer
from icefall_stable.native.library import load_library

logger = logging.getLogger(__name__)


class Search:
    """The search of one utterance or stream, from `Searcher.start`. How its frames are cut up changes nothing."""

    def __init__(self, searcher: "Searcher", state: Any) -> None:
        self._searcher, self._state = searcher, state
        self.num_frames = 0

    def advance(self, frames: Tensor) -> None:
        """Search the next frames (T, D) of encoder output. `Searcher.advance` does so for many searches at once."""
        self._searcher.advance([self], frames[None], torch.tensor([len(frames)]))

    def best(self) -> Hypothesis | None:
        """The best path so far, without what `settle` has returned. None if a score was not finite."""
        return self._searcher.best([self])[0]

    def settle(self, before: int = 0) -> Hypothesis:
        """Return and forget the first tokens on which all paths agree, so that a stream's time and memory stay flat.

        A near tie can stay in the beam for ever. So the paths that dispute a token which the best one emitted before
        the frame `before` are dropped first.
        """
        engine = self._searcher._engine
        (paths,) = engine.ranked([self._state], self._searcher.config.width)
        if not paths:
            return Hypothesis([], [], [])
        shared = [_shared_length(paths[0], path) for path in paths]
        overdue = bisect.bisect_left(paths[0].frames, before)
        kept = [rank for rank, length in enumerate(shared) if length >= overdue]
        num_tokens = min(shared[rank] for rank in kept)
        engine.forget(self._state, kept, num_tokens)
        return paths[0].part(0, num_tokens)


class Searcher:
    """Turns encoder output into hypotheses. The model's weights must not change while it is in use."""

    @torch.no_grad()
    def __init__(
        self, model: Transducer, config: SearchConfig, rnnt_type: str = "regular", native: bool = True
    ) -> None:
        self.model = model
        self.config = _one_symbol_per_frame(config) if rnnt_type == "modified" else config
        self._project: torch.nn.Module = model.joiner.encoder_proj
        self._engine: Engine[Any]
        if config.decoding_method == "ctc_greedy_search":
            if model.ctc_output is None:
                raise UserError(
                    "--decoding-method ctc_greedy_search needs a CTC head, and this model has none. "
                    "Choose another method, or train with --ctc-loss-scale above 0."
                )
            self._project, self._engine = model.ctc_output, CtcGreedySearch(config.blank_penalty)
        elif native and model.decoder.token_tables() is not None and (library := load_library("decoding")):
            self._engine = NativeSearch(library, model, self.config)
        else:
            self._engine = PlainSearch(model, self.config)

    def __str__(self) -> str:
        kind = "native" if isinstance(self._engine, NativeSearch) else "plain torch"
        return f"{self.config.decoding_method} ({kind})"

    def __call__(self, encoder_out: Tensor, lengths: Tensor) -> list[Hypothesis | None]:
        """`encoder_out` is (N, T, D) and `lengths` (N,). An utterance whose scores are not finite gives None."""
        searches = [Search(self, state) for state in self._engine.start(len(encoder_out))]
        self.advance(searches, encoder_out, lengths)
        return self.best(searches)

    def start(self) -> Search:
        return Search(self, *self._engine.start(1))

    @torch.no_grad()
    def advance(self, searches: Sequence[Search], encoder_out: Tensor, lengths: Tensor) -> None:
        """Give each of the N searches its next `lengths` (N,) frames of `encoder_out` (N, T, D)."""
        sizes, states = lengths.tolist(), self._states(searches)
        if not len(sizes) == len(states) == len(encoder_out) or any(not 0 <= n <= encoder_out.size(1) for n in sizes):
            raise ValueError(
                f"lengths {sizes} do not fit {len(states)} searches and output of shape {tuple(encoder_out.shape)}"
            )
        self._engine.advance(states, self._project(encoder_out), sizes)
        for search, size in zip(searches, sizes, strict=True):
            search.num_frames += size

    def best(self, searches: Sequence[Search]) -> list[Hypothesis | None]:
        return [paths[0] if paths else None for paths in self._engine.ranked(self._states(searches), 1)]

    def can_reach(self, tokens: Sequence[int], num_frames: int) -> bool:
        """Whether this search could emit `tokens` at all in so many encoder frames."""
        method = self.config.decoding_method
        if method == "beam_search":
            return num_frames > 0 or not tokens
        if method == "ctc_greedy_search":
            return len(tokens) + sum(first == second for first, second in pairwise(tokens)) <= num_frames
        return len(tokens) <= num_frames * (self.config.max_sym_per_frame if method == "greedy_search" else 1)

    def _states(self, searches: Sequence[Search]) -> list[Any]:
        if len(set(searches)) < len(searches) or any(search._searcher is not self for search in searches):
            raise ValueError("each search must come from this searcher's start(), and be in the batch only once")
        return [search._state for search in searches]


def _shared_length(first: Hypothesis, second: Hypothesis) -> int:
    """How many tokens at the start are the same, and at the same frames."""
    length, limit = 0, min(len(first.tokens), len(second.tokens))
    while length < limit and (first.tokens[length], first.frames[length]) == (
        second.tokens[length],
        second.frames[length],
    ):
        length += 1
    return length


def _one_symbol_per_frame(config: SearchConfig) -> SearchConfig:
    """In the modified transducer a token uses up its frame. Asked again there, the model would repeat itself."""
    if config.decoding_method == "beam_search":
        instead, config = "modified_beam_search", dataclasses.replace(config, decoding_method="modified_beam_search")
    elif config.decoding_method == "greedy_search" and config.max_sym_per_frame > 1:
        instead, config = "--max-sym-per-frame 1", dataclasses.replace(config, max_sym_per_frame=1)
    else:
        return config
    logger.warning("This model was trained with --rnnt-type modified, one token per frame, so %s is used.", instead)
    return config
