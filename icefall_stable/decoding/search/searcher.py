"""One entry to all searches: picks the method that suits the model, and the native or plain implementation."""

import dataclasses
import logging
import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from icefall_stable.decoding.search.config import BLANK, Hypothesis, SearchConfig
from icefall_stable.decoding.search.native import NativeSearch
from icefall_stable.decoding.search.plain import run_searches
from icefall_stable.errors import UserError
from icefall_stable.model.transducer import Transducer
from icefall_stable.native.library import load_library

logger = logging.getLogger(__name__)


class Searcher:
    """Turns encoder output into hypotheses. The model's weights must not change while it is in use."""

    def __init__(
        self, model: Transducer, config: SearchConfig, rnnt_type: str = "regular", native: bool = True
    ) -> None:
        if config.decoding_method == "ctc_greedy_search" and model.ctc_output is None:
            raise UserError(
                "--decoding-method ctc_greedy_search needs a CTC head, and this model has none. "
                "Choose another method, or train with --ctc-loss-scale above 0."
            )
        self.model = model
        self.config = _one_symbol_per_frame(config) if rnnt_type == "modified" else config
        library = load_library("decoding") if native and config.decoding_method != "ctc_greedy_search" else None
        self._native = NativeSearch(library, model, self.config) if library else None

    def __str__(self) -> str:
        return f"{self.config.decoding_method} ({'native' if self._native else 'plain torch'})"

    @torch.no_grad()
    def __call__(self, encoder_out: Tensor, lengths: Tensor) -> list[Hypothesis | None]:
        """`encoder_out` is (N, T, D) and `lengths` (N,). An utterance whose scores are not finite gives None."""
        sizes = lengths.tolist()
        if len(sizes) != len(encoder_out) or max(sizes, default=0) > encoder_out.size(1):
            raise ValueError(f"lengths {sizes} do not fit encoder output of shape {tuple(encoder_out.shape)}")
        if self.config.decoding_method == "ctc_greedy_search":
            return self._ctc_greedy_search(encoder_out, sizes)
        am = self.model.joiner.encoder_proj(encoder_out)
        return self._native(am, sizes) if self._native else run_searches(self.model, am, sizes, self.config)

    def can_reach(self, tokens: Sequence[int], num_frames: int) -> bool:
        """Whether this search could emit `tokens` at all in so many encoder frames."""
        method = self.config.decoding_method
        if method == "beam_search":
            return num_frames > 0 or not tokens
        if method == "ctc_greedy_search":
            return len(tokens) + sum(first == second for first, second in pairwise(tokens)) <= num_frames
        return len(tokens) <= num_frames * (self.config.max_sym_per_frame if method == "greedy_search" else 1)

    def _ctc_greedy_search(self, encoder_out: Tensor, lengths: list[int]) -> list[Hypothesis | None]:
        assert self.model.ctc_output is not None
        logits = self.model.ctc_output(encoder_out)
        logits[..., BLANK] -= self.config.blank_penalty
        log_probs, symbols = (best.cpu() for best in logits.log_softmax(dim=-1).max(dim=-1))
        emitted = symbols != BLANK
        emitted[:, 1:] &= symbols[:, 1:] != symbols[:, :-1]
        results: list[Hypothesis | None] = []
        for index, length in enumerate(lengths):
            frames = emitted[index, :length].nonzero()[:, 0]
            found = Hypothesis(symbols[index, frames].tolist(), frames.tolist(), log_probs[index, frames].tolist())
            results.append(found if math.isfinite(log_probs[index, :length].sum()) else None)
        return results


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
