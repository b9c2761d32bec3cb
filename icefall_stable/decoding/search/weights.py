"""From the files and weights that a `SearchConfig` names to the `Fusion` that a search adds."""

import functools
import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from icefall_stable.checkpoint.trained import TrainedModel
from icefall_stable.checkpoint.tuned import LODR_NAME, WEIGHTS_NAME, WITH_LM, WITHOUT_LM, read_tuned
from icefall_stable.decoding.scorers.arpa import read_arpa
from icefall_stable.decoding.scorers.automaton import Automaton
from icefall_stable.decoding.scorers.fusion import Fusion
from icefall_stable.decoding.scorers.hotwords import Phrase, hotword_automaton, read_phrases
from icefall_stable.decoding.scorers.spelling import Speller
from icefall_stable.decoding.search.config import HOTWORDS_SCORE, LM_SCALE, WEIGHTS, SearchConfig
from icefall_stable.errors import UserError
from icefall_stable.model.transducer import TransducerConfig
from icefall_stable.options import flag_name
from icefall_stable.text.alphabets import foreign_pieces
from icefall_stable.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

# An n-gram model charges a token of new text about this share of log(vocabulary size). Unless the token bonus gives
# that back, the search drops words.
_USUAL_TOKEN_COST = 0.6

Ngrams = dict[str, Automaton]  # "lm" and "lodr", once they are read; they suit a model in any language


class Scorers:
    """The hotwords and n-gram models of a configuration, read once for any weights."""

    def __init__(
        self, config: SearchConfig, trained: TrainedModel, language: str | None = None, ngrams: Ngrams | None = None
    ) -> None:
        """`language` is for a model with none."""
        self.speller = speller = Speller(trained.tokenizer, trained.language or trained.spoken or language)
        phrases = [] if config.hotwords is None else read_phrases(config.hotwords, speller)
        self.hotwords = functools.cache(functools.partial(hotword_automaton, phrases, speller))  # of a default weight
        self.ruled_out = ruled_out(speller, trained.model.config, trained.spoken, phrases)
        ngrams = {} if ngrams is None else ngrams
        if config.lodr and "lodr" not in ngrams:
            bigram = read_arpa(config.lodr, speller.tokenizer)
            bigram.floor_unigrams()
            ngrams["lodr"] = bigram.automaton()
        if config.lm and "lm" not in ngrams:
            ngrams["lm"] = read_arpa(config.lm, speller.tokenizer).automaton()
        self.lm, self.lodr = ngrams.get("lm"), ngrams.get("lodr")

    def fusion(self, config: SearchConfig) -> Fusion:
        """A scorer without weight is left out, so that the search is then exactly the one without it."""
        weighted = (
            (self.hotwords(config.hotwords_score or 0.0), 1.0),
            (self.lm, config.lm_scale or 0.0),
            (self.lodr, -(config.lodr_scale or 0.0)),
        )
        scorers = tuple((scorer, weight) for scorer, weight in weighted if scorer and weight)
        return Fusion(scorers, config.token_bonus or 0.0, self.ruled_out)


def ruled_out(
    speller: Speller, model: TransducerConfig, language: str | None, phrases: Sequence[Phrase] = ()
) -> tuple[int, ...]:
    """A published model's tokens with letters that the language lacks, but for its training texts' and hotwords'."""
    if not language or not speller.tokenizer.is_published:
        return ()
    is_own = language == model.spoken
    foreign = set(foreign_pieces(speller.pieces, language, model.own_letters * is_own))
    if not any(piece[-1].isalpha() for token, piece in enumerate(speller.pieces) if token not in foreign):
        if is_own:  # the start of a run that teaches it a new script
            return ()
        raise UserError(f"This model has none of the letters of --language {language}. Give a model of that language.")
    foreign -= {token for phrase in phrases for tokens in speller.spellings(phrase.text) for token in tokens}
    if foreign:
        logger.info("--language %s rules out %d of the model's %d tokens.", language, len(foreign), len(speller.pieces))
    return tuple(sorted(foreign))


def own_language_fusion(model: TransducerConfig, tokenizer: Tokenizer) -> Fusion:
    """What `load_fusion` gives with no flags, for a model that is in training."""
    return Fusion(ruled_out=ruled_out(Speller(tokenizer, None), model, model.spoken) if model.spoken else ())


def load_fusion(
    config: SearchConfig, trained: TrainedModel, language: str | None = None, ngrams: Ngrams | None = None
) -> tuple[SearchConfig, Fusion]:
    """`config` with the weights that it leaves open filled in, and its fusion. `language` is for a model with none."""
    if config.use_tuned and config.has_beam:
        config = _with_tuned(config, trained)
    check_lodr(config)
    config = with_defaults(config, trained)
    return config, Scorers(config, trained, language, ngrams).fusion(config)


def check_lodr(config: SearchConfig) -> None:
    if config.lodr_scale and not config.lodr:
        raise UserError(
            "--lodr-scale needs --lodr, a bigram model of the training transcripts. `decode --tune` builds one, and so "
            "does `icefall-stable train-lm DATA_DIR --order 2 --checkpoint FILE --out FILE.arpa`."
        )


def with_defaults(config: SearchConfig, trained: TrainedModel) -> SearchConfig:
    config = replace(config, max_sym_per_frame=config.max_sym_per_frame or trained.model.topology.tokens_per_frame)
    if config.hotwords is not None and config.hotwords_score is None:
        config = replace(config, hotwords_score=HOTWORDS_SCORE)
    if config.lm is None:
        return config
    lm_scale = LM_SCALE if config.lm_scale is None else config.lm_scale
    lodr_scale = lm_scale / 2 if config.lodr and config.lodr_scale is None else config.lodr_scale
    usual_bonus = round((lm_scale - (lodr_scale or 0)) * _USUAL_TOKEN_COST * math.log(trained.tokenizer.vocab_size), 2)
    token_bonus = usual_bonus if config.token_bonus is None else config.token_bonus
    return replace(config, lm_scale=lm_scale, lodr_scale=lodr_scale, token_bonus=token_bonus)


def weights_of(config: SearchConfig) -> dict[str, float]:
    return {name: value for name in WEIGHTS if (value := getattr(config, name)) is not None}


def as_flags(weights: dict[str, float]) -> str:
    return " ".join(f"{flag_name(name)} {value:g}" for name, value in weights.items())


def files_of(config: SearchConfig) -> dict[str, Path]:
    return {name: path for name in ("hotwords", "lm", "lodr") if isinstance(path := getattr(config, name), Path)}


def _with_tuned(config: SearchConfig, trained: TrainedModel) -> SearchConfig:
    tuned = read_tuned(trained).get(WITH_LM if config.uses_lm else WITHOUT_LM)
    if tuned is None:
        return config
    other_lm = config.uses_lm and config.lm and config.lm.is_file() and not tuned.is_for_lm(config.lm)
    if other_lm or not tuned.is_for(trained):
        other = f"language model ({tuned.lm})" if other_lm else f"model ({tuned.model})"
        logger.warning(
            "The weights in %s are for another %s, so they are not used. Run `decode --tune` again.",
            trained.companion(WEIGHTS_NAME),
            other,
        )
        return config
    unused = set(weights_of(config))
    # The later of these weights were tuned to offset the earlier.
    if config.uses_lm and ("lm_scale" in unused or (config.lodr and not tuned.weights.get("lodr_scale"))):
        unused.add("lodr_scale")
    if config.uses_lm and "lodr_scale" in unused:
        unused.add("token_bonus")
    if config.hotwords is None:
        unused.add("hotwords_score")
    if trained.model.ctc_output is None:
        unused.add("ctc_weight")
    weights = {name: value for name, value in tuned.weights.items() if name not in unused}
    if weights:
        logger.info("Using %s, tuned for %s (%s).", as_flags(weights), tuned.model, trained.companion(WEIGHTS_NAME))
    if not config.lodr and (config.lodr_scale or weights.get("lodr_scale")) and tuned.weights.get("lodr_scale"):
        config = replace(config, lodr=trained.companion(LODR_NAME))
    return replace(config, **weights)  # type: ignore[arg-type]
