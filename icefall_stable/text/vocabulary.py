"""Training a SentencePiece model with icefall's settings."""

import io
import math
from collections import Counter
from collections.abc import Iterable
from typing import Any, TypeVar

import sentencepiece

from icefall_stable.errors import UserError
from icefall_stable.text.normalization import LANGUAGES, display_width
from icefall_stable.text.tokenizer import BLANK, Tokenizer

Item = TypeVar("Item")

TOKEN_TYPES = ("unigram", "bpe", "word", "char")
MAX_SENTENCES = 1_000_000
MAX_CHARACTERS = 60_000_000  # SentencePiece needs some 25 bytes for each; LibriSpeech has 50 million
BYTE_TOKENS = 256
DEFAULT_SIZES = (40, 60, 80, 100, 125, 150, 200, 250, 300, 400, 500)  # the last is icefall's

_SPECIAL_TOKENS = 3  # <blk>, <sos/eos>, <unk>
_TOKENS_PER_ROOT = 0.4  # of the number of characters; docs/results.md has the measurements
_UNLIMITED_VOCABULARY = 100_000
_LARGE_ALPHABET = 200
_SMALLEST_SHARE = 2.5e-7  # a few times the precision of a float32


def size_for_text(texts: Iterable[str]) -> int:
    """The default size that suits this much text, and holds its characters if any does. Repeats add no text.

    A token is learnt only from its own examples, and a larger vocabulary has fewer of each.
    """
    seen, alphabet, characters = set[str](), set[str](), 0
    for text in texts:
        if text not in seen:
            seen.add(text)
            alphabet.update(text)
            characters += len(text)
            if _TOKENS_PER_ROOT * math.sqrt(characters) >= DEFAULT_SIZES[-1]:
                break
    nearest = min(DEFAULT_SIZES, key=lambda size: abs(size - _TOKENS_PER_ROOT * math.sqrt(characters)))
    least = max(nearest, _smallest_size(alphabet))
    return next((size for size in DEFAULT_SIZES if size >= least), DEFAULT_SIZES[-1])


def _smallest_size(alphabet: set[str]) -> int:
    return len(alphabet - {" "} | {"▁"}) + _SPECIAL_TOKENS


def train_tokenizer(
    texts: Iterable[str], token_type: str, vocab_size: int, must_spell: Iterable[str] = (), alphabet: Iterable[str] = ()
) -> Tokenizer:
    """A tokenizer with `vocab_size` tokens, or as many as the texts allow. "word" and "char" take all that occur.

    A large alphabet gets a token for each character at least. It also gets `BYTE_TOKENS` more, which spell any other
    character, and so does an alphabet that lacks one of the characters in `must_spell`. If the texts are a
    sample, `alphabet` has the characters of them all, and each gets a token.
    """
    counts: Counter[str] = Counter()

    def counting_characters() -> Iterable[str]:
        for text in filter(None, texts):
            counts.update(text)
            yield text

    sentences = even_sample(counting_characters(), MAX_SENTENCES)
    sentences = sentences[:: sum(map(len, sentences)) // MAX_CHARACTERS + 1]
    if not sentences:
        raise UserError("Every training transcript is empty, so there are no tokens to learn. Check the text column.")
    counts.update(set(alphabet) - counts.keys())
    characters = counts.keys() - {" "}
    sentences += _rare_characters(counts, sentences)
    smallest = _smallest_size(characters)
    is_large = len(characters) > _LARGE_ALPHABET or 2 * sum(display_width(c) == 2 for c in characters) > len(characters)
    if is_large and token_type != "word" and vocab_size < smallest:
        token_type = "char"
    use_bytes = token_type != "word" and (is_large or not characters >= set(must_spell) - {" "})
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
            vocab_size=vocab_size + BYTE_TOKENS * use_bytes,
            byte_fallback=use_bytes,
            hard_vocab_limit=False,
            character_coverage=1.0,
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


def characters_to_spell(held_out_texts: Iterable[str], language: str) -> set[str]:
    """Those of dev and test. In English and German, a letter that training lacks is a fault, and is reported."""
    return set() if language in LANGUAGES else {char for text in held_out_texts for char in text}


def _rare_characters(counts: Counter[str], sentences: list[str]) -> list[str]:
    """Sentences to add for characters that the sample may lack, or that SentencePiece's coverage would round away."""
    sampled = sum(map(len, sentences))
    least = int(sampled * _SMALLEST_SHARE) + 1
    in_sample = counts if sampled == counts.total() else Counter("".join(sentences))
    return [char for char in sorted(counts) if char != " " for _ in range(least - in_sample[char])]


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
