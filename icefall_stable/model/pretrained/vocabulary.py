"""More tokens for a published model, when the transcripts have characters that it cannot write."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from anyascii import anyascii
from torch import Tensor

from icefall_stable.text.normalization import split_words
from icefall_stable.text.tokenizer import Tokenizer
from icefall_stable.text.vocabulary import train_tokenizer

_MOST_UNSPELT = 0.01  # of the words; a stray character is not worth training the decoder for
_WORDS_PER_TOKEN = 40  # so that each new token is heard often enough to be learnt
_MOST_TOKENS = 2000
_WORD_START = "▁"
_SHARE_OF_ALL_ROWS = 0.05  # in a new row, which therefore scores strictly less than the best known one
_INPUT_NOISE = 0.3  # of the known rows' spread; it lets the decoder tell apart tokens that sound alike


def extended_tokenizer(published: bytes, texts: Sequence[str], by_letters: bool) -> bytes:
    """The published tokens keep their ids, and spell what they spelt before. New ones follow them.

    A model that works `by_letters` gets only letters. Any other has longer frames, and also gets subwords.
    """
    tokenizer, words = Tokenizer(published), [word for text in texts for word in split_words(text)]
    missing = {letter for letter in set().union(*words) if tokenizer.decode(tokenizer.encode(letter)) != letter}
    unspelt = [word for word in words if not missing.isdisjoint(word)]
    if len(unspelt) <= _MOST_UNSPELT * len(words):
        return published
    size = len(set().union(*unspelt)) + 4 + min(_MOST_TOKENS, len(unspelt) // _WORDS_PER_TOKEN)
    learnt = [] if by_letters else _parsed(train_tokenizer(unspelt, "bpe", size).to_bytes()).pieces
    subwords = [one.piece for one in learnt if one.type == one.NORMAL and not missing.isdisjoint(one.piece)]
    model = _parsed(published)
    model.normalizer_spec.ClearField("precompiled_charsmap")  # it would undo letters such as the zero-width joiners
    known = {piece.piece for piece in model.pieces}
    lowest = min(piece.score for piece in model.pieces)
    new = [piece for piece in dict.fromkeys([*subwords, *sorted(missing)]) if piece not in known]
    for rank, piece in enumerate(new, start=1):
        model.pieces.add(piece=piece, score=lowest - rank / _MOST_TOKENS)  # BPE merges in the order of the scores
    model.trainer_spec.vocab_size = len(model.pieces)
    return model.SerializeToString()


def with_new_rows(weight: Tensor, known: int, count: int) -> Tensor:
    """Room for `count` rows after the `known` tokens', and before the durations'."""
    return torch.cat([weight[:known], weight.new_zeros(count, *weight.shape[1:]), weight[known:]]) if count else weight


def sound_alikes(tokenizer: Tokenizer, known: int) -> list[list[int]]:
    """For each new token, the known ones that are spelt like it, or like its longest beginning, in Latin letters."""
    spellings = [_romanised(tokenizer.piece(token)) for token in range(tokenizer.vocab_size)]
    tokens_spelt = defaultdict(list)
    for token, spelling in enumerate(spellings[:known]):
        if spelling.strip(_WORD_START):
            tokens_spelt[spelling].append(token)
    beginnings = ([spelling[:end] for end in range(len(spelling), 0, -1)] for spelling in spellings[known:])
    return [next(filter(None, map(tokens_spelt.get, tried)), []) for tried in beginnings]


@torch.no_grad()
def start_new_rows(weight: Tensor, known: int, alikes: Sequence[Sequence[int]], is_input: bool) -> None:
    """Make each new token's row the mean of its `sound_alikes`' rows, or of all the known rows if it has none.

    The model then hears roughly where a new token is said, which is the slowest thing to learn from nothing. A mean of
    outputs is never the best one, so it still writes what it wrote as published.
    """
    overall, new = weight[:known].mean(dim=0), weight[known : known + len(alikes)]
    for row, tokens in zip(new, alikes, strict=True):
        row.copy_(weight[list(tokens)].mean(dim=0).lerp(overall, _SHARE_OF_ALL_ROWS) if tokens else overall)
    if is_input:
        new += _INPUT_NOISE * weight[:known].std() * torch.randn(new.shape, generator=torch.Generator().manual_seed(0))


def _romanised(piece: str) -> str:
    return _WORD_START * piece.startswith(_WORD_START) + anyascii(piece.lstrip(_WORD_START)).lower()


def _parsed(tokenizer: bytes) -> Any:
    from sentencepiece import sentencepiece_model_pb2

    return sentencepiece_model_pb2.ModelProto.FromString(tokenizer)  # type: ignore[attr-defined]
