"""Choosing the search's weights on the dev sets. Each utterance is encoded once, and searched for every setting."""

import contextlib
import functools
import logging
import os
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from icefall_stable.checkpoint import tuned
from icefall_stable.checkpoint.trained import TrainedModel
from icefall_stable.common.files import atomic_path, file_digest
from icefall_stable.data.loading.batch import track_batches
from icefall_stable.data.prepared import PreparedData
from icefall_stable.decoding.recognizer import NOT_FINITE, Recognizer
from icefall_stable.decoding.scorers.arpa import write_arpa
from icefall_stable.decoding.scorers.fusion import Fusion
from icefall_stable.decoding.scorers.ngrams import sentence_score
from icefall_stable.decoding.scorers.train_lm import transcript_bigram
from icefall_stable.decoding.scoring.rates import Result, Score, score_results
from icefall_stable.decoding.search.config import HOTWORDS_SCORE, LM_SCALE, SearchConfig
from icefall_stable.decoding.search.searcher import Searcher, suited_search
from icefall_stable.decoding.search.weights import Scorers, as_flags, check_lodr, weights_of, with_defaults
from icefall_stable.decoding.test_sets import TestSet, sure_reference
from icefall_stable.errors import UserError

logger = logging.getLogger(__name__)

Point = Mapping[str, float]

_MAX_DEV_SECONDS = 2 * 3600  # their encoder output stays in memory
_MAX_UTTERANCE_SECONDS = 60
_MIN_UTTERANCES_WITH_HOTWORDS = 10


class Axis(NamedTuple):
    start: float
    step: float
    lowest: float
    highest: float


# The weights depend on one another, so two axes are differences: lm_scale is what is left after LODR's scale, and
# token_bonus is counted from its default.
_AXES = {
    "lm_scale": Axis(LM_SCALE, 0.1, 0.0, 2.0),
    "hotwords_score": Axis(HOTWORDS_SCORE, 0.25, 0.25, 10.0),
    "token_bonus": Axis(0.0, 0.25, -5.0, 5.0),
    "lodr_scale": Axis(0.0, 0.1, 0.0, 1.0),
    "ctc_weight": Axis(0.0, 0.15, 0.0, 0.9),
}


class _Encoded(NamedTuple):
    dev_set: TestSet
    references: list[str]
    encoder_out: Tensor  # (N, T, D)
    lengths: Tensor  # (N,)


def tune(
    config: SearchConfig,
    trained: TrainedModel,
    dev_sets: Sequence[TestSet],
    data: PreparedData | None,
    waits_for_last_word: bool = False,
) -> tuple[SearchConfig, Fusion]:
    """Choose the weights that `config` leaves open, store them beside the checkpoint, and return as `load_fusion`.

    `data` has the training transcripts, for LODR.
    """
    _check(config, trained, dev_sets)
    # The method that suits the model, so that any word about it comes once and at once.
    method = suited_search(SearchConfig(config.decoding_method), trained.model.topology).decoding_method
    tuned.read_tuned(trained)  # a damaged file is refused before the work
    scorers, bigram = Scorers(config, trained, dev_sets[0].language), None
    if config.uses_lm and not config.lodr and config.lodr_scale != 0 and data and data.train_splits:
        bigram = transcript_bigram(data, scorers.speller)
        scorers.lodr, config = bigram.automaton(), replace(config, lodr=trained.folder / tuned.LODR_NAME)
    check_lodr(config)
    recognizer = Recognizer(trained.model, SearchConfig(tail_padding=config.tail_padding))
    seconds = _MAX_DEV_SECONDS / len(dev_sets)
    batches = [batch for each in dev_sets for batch in _encode(each, recognizer, seconds, waits_for_last_word)]
    if not batches:
        raise UserError(
            f"No dev utterance is readable and under {_MAX_UTTERANCE_SECONDS} s. Run `icefall-stable check-data`."
        )
    axes = _open_axes(config, trained, scorers, [text for batch in batches for text in batch.references])

    @functools.cache
    def score(setting: SearchConfig) -> Score:
        searcher = Searcher(trained.model, replace(setting, decoding_method=method), fusion=scorers.fusion(setting))
        found = _score(searcher, batches, trained)
        logger.info("Tuning: dev WER %.2f%% with %s", found.wer, as_flags(weights_of(setting)))
        return found

    def errors(point: Point) -> tuple[float, float]:
        found = score(_setting(config, point, trained))
        return found.wer, found.cer

    first = _setting(config, {name: axis.start for name, axis in axes.items()}, trained)
    best = _setting(config, descend(errors, axes), trained)
    before, after = score(first), score(best)
    if not best.lodr_scale:
        best = replace(best, lodr=None)
    elif bigram and best.lodr:
        write_arpa(best.lodr, bigram, trained.tokenizer)
    elif best.lodr:
        with atomic_path(trained.folder / tuned.LODR_NAME) as partial:
            shutil.copyfile(best.lodr, partial)
    _store(best, config.uses_lm, after, trained)
    logger.info("Tuned: %s. The dev WER went from %.2f%% to %.2f%%.", as_flags(weights_of(best)), before.wer, after.wer)
    return best, scorers.fusion(best)


def descend(cost: Callable[[Point], tuple[float, float]], axes: Mapping[str, Axis]) -> Point:
    """Move along one axis at a time while that lowers the cost. Error counts are bumpy, so it looks two steps away."""
    best, previous = {name: axis.start for name, axis in axes.items()}, None
    while best != previous:
        previous = best
        for name, axis in axes.items():
            values = (round(best[name] + steps * axis.step, 2) for steps in (0, 1, -1, 2, -2))
            best = min((best | {name: value} for value in values if axis.lowest <= value <= axis.highest), key=cost)
    return best


def _check(config: SearchConfig, trained: TrainedModel, dev_sets: Sequence[TestSet]) -> None:
    if not config.has_beam:
        raise UserError(f"--tune needs a beam, and {config.decoding_method} has none. Leave --decoding-method out.")
    if not dev_sets:
        raise UserError(
            "--tune needs a dev split, and the data has none. Give a table to tune on: `decode dev.csv --tune`."
        )
    with contextlib.suppress(OSError):  # a published model's folder is made only now
        trained.folder.mkdir(parents=True, exist_ok=True)
    if not os.access(trained.folder, os.W_OK):
        raise UserError(
            f"--tune stores its weights in {trained.folder}, which cannot be written. Copy the model elsewhere."
        )


def _open_axes(
    config: SearchConfig, trained: TrainedModel, scorers: Scorers, references: Sequence[str]
) -> dict[str, Axis]:
    applies = {
        "lm_scale": config.uses_lm,
        "hotwords_score": config.hotwords is not None,
        "token_bonus": True,
        "lodr_scale": config.uses_lm and config.lodr is not None,
        "ctc_weight": trained.model.ctc_output is not None and trained.model.topology.has_joiner,
    }
    axes = {name: axis for name, axis in _AXES.items() if applies[name] and getattr(config, name) is None}
    if "hotwords_score" in axes:
        hotwords, texts = scorers.hotwords(HOTWORDS_SCORE), map(scorers.speller.normalize, references)
        scores = [sentence_score(hotwords, trained.tokenizer.encode(text)) for text in texts] if hotwords else []
        count = sum(abs(score) > 0.01 for score in scores)  # what is paid in advance and given back leaves a rest
        if count < _MIN_UTTERANCES_WITH_HOTWORDS:
            logger.warning(
                "Only %d dev utterance(s) hold a hotword, too few to tune --hotwords-score, so it stays at %g.",
                *(count, HOTWORDS_SCORE),
            )
            del axes["hotwords_score"]
    return axes


def _setting(config: SearchConfig, point: Point, trained: TrainedModel) -> SearchConfig:
    weights = {name: value for name, value in point.items() if name != "token_bonus"}
    if "lm_scale" in weights:
        weights["lm_scale"] = round(weights["lm_scale"] + weights.get("lodr_scale", config.lodr_scale or 0), 2)
    setting = with_defaults(replace(config, **weights), trained)  # type: ignore[arg-type]
    return replace(setting, token_bonus=round((setting.token_bonus or 0) + point.get("token_bonus", 0), 2))


def _encode(dev_set: TestSet, recognizer: Recognizer, max_seconds: float, waits: bool) -> Iterator[_Encoded]:
    rate = recognizer.front_end.frames_per_second
    longest, seconds, used, left_out = _MAX_UTTERANCE_SECONDS * rate, 0.0, 0, 0
    total = dev_set.seconds and min(dev_set.seconds, max_seconds)
    for batch in track_batches(dev_set.batches(), f"Encoding {dev_set.name}", recognizer.front_end, total):
        usable = []
        for _, text, features in batch.utterances():
            reference, doubt = sure_reference(text, dev_set.language)
            fits = recognizer.num_frames(len(features)) and len(features) <= longest
            if fits and not doubt and features.isfinite().all():
                usable.append((reference, recognizer.with_last_word(features) if waits else features))
        used, left_out = used + len(usable), left_out + len(batch.rejected) + len(batch.texts) - len(usable)
        if usable:
            encoder_out, lengths = recognizer.encode([features for _, features in usable])
            yield _Encoded(dev_set, [text for text, _ in usable], encoder_out.cpu(), lengths)
        if (seconds := seconds + sum(len(features) for _, features in usable) / rate) > max_seconds:
            logger.info("%s: its first %.0f minutes are enough for tuning.", dev_set.name, seconds / 60)
            break
    reason = f", without {left_out} that are unreadable, too short, over {_MAX_UTTERANCE_SECONDS} s or of unsure text"
    logger.info("%s: tuning on %d utterances%s.", dev_set.name, used, reason if left_out else "")


def _score(searcher: Searcher, batches: Sequence[_Encoded], trained: TrainedModel) -> Score:
    device, results = next(trained.model.parameters()).device, list[Result]()
    for dev_set, references, encoder_out, lengths in batches:
        for reference, found in zip(references, searcher(encoder_out.to(device), lengths), strict=True):
            if found is None:
                raise UserError(f"Nothing was tuned: {NOT_FINITE}.")
            result = Result(str(len(results)), reference, trained.tokenizer.decode(found.tokens))
            results.append(dev_set.as_scored(result))
    return score_results(results)


def _store(best: SearchConfig, with_lm: bool, score: Score, trained: TrainedModel) -> None:
    weights = weights_of(best)
    lm = (best.lm.name, best.lm.stat().st_size, file_digest(best.lm)) if with_lm and best.lm else ()
    if not with_lm:
        weights = {name: value for name, value in weights.items() if name not in ("lm_scale", "lodr_scale")}
    entry = tuned.Tuned(weights, trained.name, best.decoding_method, best.beam_size, round(score.wer, 2), *lm)
    tuned.store_tuned(trained, tuned.WITH_LM if with_lm else tuned.WITHOUT_LM, entry)
