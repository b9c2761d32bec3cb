"""Decode prepared splits as `decode` does, judge their labels as `check-data` does, and put both on a page."""

import hashlib
import logging
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from icefall_stable.checkpoint.averaging import CheckpointChoice
from icefall_stable.checkpoint.trained import TrainedModel, open_any
from icefall_stable.common.outputs import Outputs
from icefall_stable.data.loading.batch import Batch
from icefall_stable.data.manifests.cuts import cut_written
from icefall_stable.data.manifests.manifest import SPEED_COPY
from icefall_stable.data.marks import MARKS
from icefall_stable.data.prepared import CutList, PreparedData
from icefall_stable.decoding.align.mismatch import Verdict
from icefall_stable.decoding.decode import DecodeConfig, Splits, TextDecoder, open_test_sets, score_set
from icefall_stable.decoding.scoring.rates import Score
from icefall_stable.decoding.scoring.systems import compare
from icefall_stable.decoding.search.weights import load_fusion
from icefall_stable.decoding.test_sets import TestSet, choose_splits
from icefall_stable.errors import UserError
from icefall_stable.model.published import WhisperText
from icefall_stable.options import Options, option
from icefall_stable.review.clips import add_clips
from icefall_stable.review.judging import JudgingDecoder, RememberingRecognizer
from icefall_stable.review.page import render
from icefall_stable.review.run import describe_run
from icefall_stable.review.utterances import Row, confusions, rows_of, speaker_rates
from icefall_stable.text.normalization import check_language, uncased, without_style

logger = logging.getLogger(__name__)

MOST_LISTED = 20_000


@dataclass(frozen=True)
class ReviewConfig(Options):
    """The page."""

    out: Path = option(Path("review.html"), "the HTML file to write")
    compare: str | None = option(None, "another run's folder, or any other model, to set against this one")
    max_clips: int = option(300, "utterances whose audio the page holds, worst first", minimum=0, maximum=MOST_LISTED)


def review(config: ReviewConfig, decoding: DecodeConfig, outputs: Outputs) -> dict[str, Score]:
    """Write the page, and nothing else. Returns the score of each split."""
    if config.out.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"--out {config.out} would not open in a browser. Give a name that ends in .html.")
    if decoding.source:
        raise UserError(f"{decoding.source} is not a prepared folder. Run `prepare` on it, and give that --data-dir.")
    outputs.check(config.out)
    data, choice = PreparedData(decoding.corpus), CheckpointChoice.of(decoding.checkpoints)
    splits = choose_splits(decoding.splits, data)
    model = _Model(choice, decoding, data, splits)
    other = None
    if config.compare:
        other_choice = CheckpointChoice.of(config.compare, device=choice.device)
        other = _Model(other_choice, decoding, data, splits, like=model)
    scores, summaries, rows = {}, [], []
    for name, (corpus, split) in splits.items():
        scores[name], summary, own = _review_split(name, corpus.cuts(split), model, other)
        summaries.append(summary)
        rows += own
    # What most needs a listener is listed first, and gets the audio.
    listed = sorted(rows, key=lambda row: (not (row.suspect or row.failure), *row.badness))[:MOST_LISTED]
    clips = add_clips(listed, config.max_clips)
    content = {
        "model": model.describe(),
        "other": other and other.describe(),
        "written": time.strftime("%Y-%m-%d %H:%M"),
        "corpus": hashlib.sha256(os.fsencode(data.data_dir.resolve())).hexdigest()[:16],  # under which edits are kept
        "splits": summaries,
        "utterances": len(rows),
        "confusions": confusions(rows),
        "rows": [row.to_dict() for row in sorted(listed, key=lambda row: row.badness)],
    }
    outputs.write_text(config.out, render(content))
    held = f"It holds the recordings of {clips} of them" if clips else "It holds no recordings"
    size = config.out.stat().st_size / 1e6
    logger.info("%s (%.1f MB) lists %d of %d utterances. %s.", config.out, size, len(listed), len(rows), held)
    return scores


class _Model:
    """A model with its view of the splits. One that is `like` another is scored on texts in that one's style."""

    def __init__(
        self,
        choice: CheckpointChoice,
        config: DecodeConfig,
        data: PreparedData,
        splits: Splits,
        like: "_Model | None" = None,
    ) -> None:
        self.choice, self.config = choice, config
        self.opened = opened = open_any(choice, data=data, language=config.language, onnx=None if like else config.onnx)
        if isinstance(opened, TrainedModel):
            language = check_language(config.language) if config.language else opened.language
            self.opened = replace(opened, language=language)
            found = open_test_sets(
                config, opened.model.encoder.front_end, language, opened.tokenizer.is_published, splits
            )
        else:
            found = open_test_sets(config, opened.front_end, config.language, True, splits)
        self.sets = {
            one.name: _originals(one, corpus.cuts(split))
            for one, (corpus, split) in zip(found, splits.values(), strict=True)
        }
        for name, theirs in like.sets.items() if like else ():
            if self.sets[name].language != theirs.language:
                self.sets[name] = replace(self.sets[name], language=theirs.language, both_sides=True)

    def score(self, name: str, keys: dict[str, tuple[int, ...]] | None = None) -> tuple[Score, Verdict | None]:
        """Given the `keys` of the utterances' marks, it judges the labels too, if it can."""
        opened, test_set = self.opened, self.sets[name]
        if isinstance(opened, WhisperText):
            with suppress(UserError):
                opened.set_language(None)
                opened.set_language(uncased(test_set.language))
            return score_set(test_set, TextDecoder(opened, test_set.language))[name], None
        search, fusion = load_fusion(self.config.search, opened, test_set.language)
        recognizer = RememberingRecognizer(opened, search, fusion, self.config.batches.max_duration)
        decoder = JudgingDecoder(opened, recognizer, test_set.language, self.choice, keys)
        return score_set(test_set, decoder)[name], decoder.judge.verdict() if decoder.judge else None

    def summary(self, score: Score, marks: np.ndarray) -> dict[str, Any]:
        """The rates, and what makes them too bad or too good. The `marks` are the utterances'."""
        heard = self.opened.training_data if isinstance(self.opened, TrainedModel) else None
        trained_on = int(heard.was_heard(marks).sum()) if heard else 0
        return score.to_dict() | {"failures": len(score.failures), "trained_on": trained_on}

    def describe(self) -> dict[str, Any]:
        file = self.choice.checkpoint
        folder = self.choice.exp_dir if file is None else file.parent if isinstance(file, Path) else None
        label = folder.resolve().name if folder else ""
        return {"folder": label, "weights": Path(self.opened.name).name, "run": folder and describe_run(folder)}


def _originals(test_set: TestSet, cuts: CutList) -> TestSet:
    """Without the copies at other speeds that a training split has."""

    def batches() -> Iterator[Batch]:
        for batch in test_set.batches():
            kept = batch.select(number for number, name in enumerate(batch.cut_ids) if not SPEED_COPY.search(name))
            yield replace(kept, rejected=[cut for cut in batch.rejected if not SPEED_COPY.search(cut.cut_id)])

    seconds = np.nansum(cuts.durations()[~cuts.is_speed_copy()], dtype=np.float64)
    return replace(test_set, batches=batches, seconds=float(seconds))


def _review_split(
    name: str, cuts: CutList, model: _Model, other: _Model | None
) -> tuple[Score, dict[str, Any], list[Row]]:
    found, marks = _find_cuts(cuts), np.concatenate([np.zeros(0, MARKS), *cuts.marks()])
    score, verdict = model.score(name, {one: marks["keys"][number] for one, (number, _) in found.items()})
    second = other.score(name)[0] if other else None
    if second and [one.reference for one in score.results] != [one.reference for one in second.results]:
        score, second = score.rescored(without_style), second.rescored(without_style)
    rows = rows_of(name, score, second)
    for row in (row for row in rows if row.id in found):
        number, row.label = found[row.id]
        row.place = cuts, number
    if verdict:
        _add_misfits(rows, verdict)
    measure, marks = score.headline[0], marks[[number for number, _ in found.values()]]
    summary: dict[str, Any] = {"name": name, "measure": measure, "language": uncased(model.sets[name].language)}
    summary |= model.summary(score, marks) | {"speakers": speaker_rates(score, second)}
    if other and second:
        changes = [row.errors - row.other["errors"] for row in rows if row.other]
        tallies = {"better": sum(one < 0 for one in changes), "worse": sum(one > 0 for one in changes)}
        summary |= {"other": other.summary(second, marks), "change": asdict(compare(second, score)[measure]) | tallies}
    return score, summary, rows


def _find_cuts(cuts: CutList) -> dict[str, tuple[int, str]]:
    """Each utterance's number, and its label as written."""
    found = {}
    for number in np.flatnonzero(~cuts.is_speed_copy()).tolist():
        with suppress(ValueError, LookupError, TypeError, AttributeError):  # its row says why it was not decoded
            cut = cuts.read(number)[0]
            found[str(cut["id"])] = number, cut_written(cut)
    return found


def _add_misfits(rows: list[Row], verdict: Verdict) -> None:
    misfits, suspects = {fit.id: fit.misfit for fit in verdict.fits}, {fit.id for fit in verdict.suspects}
    reasons = {problem.id: problem.detail for problem in verdict.not_compared}
    for row in rows:
        row.misfit, row.suspect, row.not_judged = misfits.get(row.id), row.id in suspects, reasons.get(row.id)
