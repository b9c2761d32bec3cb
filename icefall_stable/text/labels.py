"""Plain transcripts as the labels of a published model, which writes capitals, punctuation and digits."""

import re
from collections.abc import Sequence

from icefall_stable.common.text_table import TextTable
from icefall_stable.text.normalization import CASED
from icefall_stable.text.tokenizer import Tokenizer

_SENTENCE_MARK = re.compile(r"[.,;:?!](?:\s|$)")


def is_plain(text: str) -> bool:
    """Whether it has one case and no punctuation."""
    return text in (text.lower(), text.upper()) and not _SENTENCE_MARK.search(text)


def has_own_style(texts: Sequence[str], language: str) -> bool:
    """Whether a corpus's way of writing is to be learnt. With --language none, the texts themselves say."""
    return language.endswith(CASED) or (language == "none" and 2 * sum(map(is_plain, texts)) < len(texts))


class Labels(Tokenizer):
    """A published model's tokenizer, which encodes a plain text as that model would write it.

    `styled` has the texts that the model has heard. Any other only gets the model's case.
    """

    def __init__(self, model_bytes: bytes) -> None:
        super().__init__(model_bytes)
        self.styled = TextTable()
        letters = "".join(piece for piece in map(self.piece, range(self.vocab_size)) if piece[0] not in "<[")
        self._case = str.upper if letters.isupper() else str.lower
        self.can_show_style = not is_plain(" ".join(letters))

    def written(self, text: str) -> str:
        return self.styled.get(text) or (self._case(text) if is_plain(text) else text)

    def encode(self, text: str) -> list[int]:
        return super().encode(self.written(text))
