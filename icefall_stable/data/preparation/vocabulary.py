"""Training a SentencePiece model with icefall's settings."""

import io
from collections.abc import Iterable
from typing import Any, TypeVar

import sentencepiece

from icefall_stable.data.tokenizer import BLANK, Tokenizer
from icefall_stable.errors import UserError

Item = TypeVar("Item")

TOKEN_TYPES = ("unigram", "bpe", "word", "char")
MAX_SENTENCES = 1_000_000

_SPECIAL_TOKENS = 3  # <blk>, <sos/eos>, <unk>
_UNLIMITED_VOCABULARY = 100_000


def train_tokenizer(texts: Iterable[str], token_type: str, vocab_size: int) -> Tokenizer:
    """A tokenizer with `vocab_size` tokens, or as many as the texts allow. "word" and "char" take all that occur."""
    characters: set[str] = set()

    def noting_characters() -> Iterable[str]:
        for text in filter(None, texts):
            characters.update(text)
            yield text

    sentences = even_sample(noting_characters(), MAX_SENTENCES)
    if not sentences:
        raise UserError("Every training transcript is empty, so there are no tokens to learn. Check the text column.")
    characters.discard(" ")
    smallest = len(characters | {"▁"}) + _SPECIAL_TOKENS
    if token_type in ("word", "char"):
        vocab_size = _UNLIMITED_VOCABULARY
    elif vocab_size < smallest:
        raise UserError(f"--vocab-size must be at least {smallest} to hold every character, not {vocab_size}.")
    # A word model would add "▁<blk>" beside a user-defined "<blk>", which moves the ids.
    kind = "control_symbols" if token_type == "word" else "user_defined_symbols"
    symbols: dict[str, Any] = {kind: [BLANK, "<sos/eos>"]}
    model = io.BytesIO()
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(sentences),
            model_writer=model,
            model_type=token_type,
            vocab_size=vocab_size,
            hard_vocab_limit=False,
            character_coverage=1.0,
            required_chars="".join(sorted(characters)) if len(sentences) >= MAX_SENTENCES // 2 else "",
            **symbols,
            unk_id=2,
            bos_id=-1,
            eos_id=-1,
            # The texts are normalised already, and decoding must give them back unchanged.
            normalization_rule_name="identity",
            max_sentence_length=1 << 20,
            minloglevel=2,
        )
    except (RuntimeError, ValueError) as error:
        raise UserError(f"SentencePiece cannot learn tokens here ({error}). Try --token-type char.") from error
    return Tokenizer(model.getvalue())


def even_sample(items: Iterable[Item], limit: int) -> list[Item]:
    """All items or, if there are more than `limit`, every 2nd, 4th, 8th... so that at most `limit` are ever held."""
    sample: list[Item] = []
    stride = 1
    for number, item in enumerate(items):
        if number % stride == 0:
            sample.append(item)
            if len(sample) > limit:
                sample, stride = sample[::2], 2 * stride
    return sample
