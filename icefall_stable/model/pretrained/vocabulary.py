"""A pretrained transducer's tokens, as a SentencePiece model that spells the user's transcripts.

Such a model writes capitals, punctuation and many scripts, where prepared text may have one case and no punctuation.
So pieces with characters that the text lacks are left out, and pieces that then differ only in case become one.
"""

import re
from collections.abc import Collection, Sequence
from typing import Any

from icefall_stable.model.pretrained.source import Source

_SPECIAL = re.compile(r"<.+>")


def published_pieces(source: Source) -> list[str]:
    """In the order of their ids, which for BPE is the order of merging."""
    model = source.read_json("tokenizer.json").get("model")
    vocabulary = model.get("vocab") if isinstance(model, dict) else None
    if not isinstance(vocabulary, dict) or sorted(vocabulary.values()) != list(range(len(vocabulary))):
        raise source.incomplete("its tokenizer.json holds no BPE vocabulary")
    return sorted(vocabulary, key=vocabulary.__getitem__)


def adapted_tokenizer(published: Sequence[str], prepared: bytes) -> bytes:
    """`prepared` gives the alphabet, the special tokens and the normalisation. Its own pieces are replaced."""
    model = _parsed(prepared)
    special = [piece for piece in model.pieces if _SPECIAL.fullmatch(piece.piece)]
    alphabet = _alphabet(model)
    pieces = dict.fromkeys([*_spellings(published, alphabet), *sorted(alphabet)])
    del model.pieces[:]
    model.pieces.extend(special)
    for rank, piece in enumerate(pieces):
        model.pieces.add(piece=piece, score=-rank)
    model.trainer_spec.model_type = model.trainer_spec.BPE
    model.trainer_spec.vocab_size = len(model.pieces)
    return model.SerializeToString()


def published_ids(published: Sequence[str], tokenizer: bytes) -> list[list[int]]:
    """For each token, the published ones that it stands for, the most frequent first. A new token has none."""
    model = _parsed(tokenizer)
    spellings = _spellings(published, _alphabet(model))
    return [spellings.get(piece.piece, []) for piece in model.pieces]


def _spellings(published: Sequence[str], alphabet: Collection[str]) -> dict[str, list[int]]:
    spellings: dict[str, list[int]] = {}
    for index, piece in enumerate(published):
        letters = [letter if letter in alphabet else letter.swapcase() for letter in piece]
        if not _SPECIAL.fullmatch(piece) and all(letter in alphabet for letter in letters):
            spellings.setdefault("".join(letters), []).append(index)
    return spellings


def _alphabet(model: Any) -> set[str]:
    return {letter for piece in model.pieces if not _SPECIAL.fullmatch(piece.piece) for letter in piece.piece}


def _parsed(tokenizer: bytes) -> Any:
    from sentencepiece import sentencepiece_model_pb2

    return sentencepiece_model_pb2.ModelProto.FromString(tokenizer)  # type: ignore[attr-defined]
