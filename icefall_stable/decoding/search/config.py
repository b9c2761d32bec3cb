"""The options of the searches, and what a search returns."""

from dataclasses import dataclass
from typing import NamedTuple

from icefall_stable.options import check_options, option

METHODS = ("greedy_search", "beam_search", "modified_beam_search", "fast_beam_search", "ctc_greedy_search")

# `beam_search` leaves a frame after this many expansions per place in the beam. Trained models need a handful;
# without a limit, one that seldom predicts blank would never leave it.
EXPANSIONS_PER_BEAM = 100


@dataclass(frozen=True)
class SearchConfig:
    """Search."""

    decoding_method: str = option("greedy_search", "how to search", choices=METHODS)
    max_sym_per_frame: int = option(1, "tokens that greedy_search may emit per frame", minimum=1, maximum=1000)
    beam_size: int = option(4, "hypotheses kept by beam_search and modified_beam_search", minimum=1, maximum=256)
    beam: float = option(20.0, "fast_beam_search keeps states within this log-probability of the best", above=0)
    max_contexts: int = option(8, "decoder contexts kept by fast_beam_search", minimum=1, maximum=1024)
    max_states: int = option(64, "states kept by fast_beam_search", minimum=1, maximum=1_000_000)
    blank_penalty: float = option(
        0.0, "subtracted from blank's logit; try 0.5 to 2 when words are dropped", minimum=-100, maximum=100
    )
    tail_padding: float = option(
        0.0, "seconds of quiet added after each utterance; try 0.3 when last words are cut off", minimum=0, maximum=10
    )

    def __post_init__(self) -> None:
        check_options(self)

    @property
    def width(self) -> int:
        """Hypotheses that survive a frame. Without a graph, a state of `fast_beam_search` is just a context."""
        if self.decoding_method == "fast_beam_search":
            return min(self.max_contexts, self.max_states)
        return self.beam_size if self.decoding_method.endswith("beam_search") else 1

    @property
    def choices(self) -> int:
        """How many of the best symbols after a context the search can use."""
        return self.width + (self.decoding_method in ("beam_search", "fast_beam_search"))


class Hypothesis(NamedTuple):
    """Tokens, the encoder frame at which each was emitted, and the log-probability that it had there."""

    tokens: list[int]
    frames: list[int]
    log_probs: list[float]

    def part(self, start: int, stop: int | None = None) -> "Hypothesis":
        return Hypothesis(self.tokens[start:stop], self.frames[start:stop], self.log_probs[start:stop])
