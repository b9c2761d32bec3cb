"""N-best lists: the different texts among a search's paths."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from icefall_stable.data.tokenizer import Tokenizer
from icefall_stable.decoding.search.config import Candidate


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

    def to_dict(self) -> dict[str, Any]:
        return {"start": self.start, "end": self.end, "alternatives": [asdict(each) for each in self.alternatives]}


def best_texts(
    paths: Iterable[Candidate], tokenizer: Tokenizer, count: int, settled: Sequence[int] = ()
) -> tuple[Alternative, ...]:
    """Up to `count`. Paths that spell one text with different tokens count once. All follow the `settled` tokens."""
    texts: dict[str, Alternative] = {}
    for path in paths:
        text = tokenizer.decode([*settled, *path.hypothesis.tokens])
        texts.setdefault(text, Alternative(text, *(round(each, 4) for each in (path.score, path.log_prob, path.bonus))))
    return tuple(texts.values())[:count]
