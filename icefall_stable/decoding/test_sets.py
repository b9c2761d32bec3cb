"""The sets of utterances that `decode` scores: splits of prepared folders, or a source as it is."""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from icefall_stable.data.config import BatchConfig
from icefall_stable.data.fingerprint import split_marks, unprepared_marks
from icefall_stable.data.loading.batch import Batch
from icefall_stable.data.loading.loader import eval_batches
from icefall_stable.data.loading.unprepared import source_batches
from icefall_stable.data.marks import MARKS, Marks
from icefall_stable.data.preparation.examine import Examination
from icefall_stable.data.prepared import CutList, PreparedData
from icefall_stable.data.sources.source import SourceConfig
from icefall_stable.decoding.scoring.rates import Result
from icefall_stable.decoding.scoring.readings import as_read
from icefall_stable.decoding.scoring.transcript_files import warn_of_model_labels
from icefall_stable.errors import UserError
from icefall_stable.features.front_end import FrontEnd
from icefall_stable.text.normalization import normalize_text, uncertain_parts

ANY_LANGUAGE = "und"  # ISO's code for one that is not known. It drops case and punctuation, and keeps digits.


@dataclass(frozen=True)
class TestSet:
    """`marks` gives those of its utterances, once its batches have been read."""

    name: str
    origin: Path
    language: str  # how the references are normalised
    batches: Callable[[], Iterator[Batch]]
    marks: Callable[[], np.ndarray]
    speakers: Callable[[], Mapping[str, str]] = dict  # by utterance, likewise
    both_sides: bool = False  # whether the hypotheses are normalised too, as the model may write in another style
    own_style: bool = False  # whether it is a published model's, with digits for the numbers that it heard
    seconds: float | None = None  # of its audio, if that is known before it is read

    def as_scored(self, result: Result) -> Result:
        if self.own_style:
            return replace(result, hypothesis=as_read(result.hypothesis, result.reference, self.language))
        text = normalize_text(result.hypothesis, self.language) if self.both_sides else result.hypothesis
        return replace(result, hypothesis=text)


def sure_reference(text: str, language: str) -> tuple[str, str | None]:
    """`text` as it is scored. Where that would be a guess, no text and the reason."""
    reference = normalize_text(text, language)
    if reference != text and language != ANY_LANGUAGE and (parts := uncertain_parts(text, language)):
        return "", f"uncertain-text: how {parts[0]!r} is spoken cannot be known"
    return reference, None


def split_names(names: str | None) -> list[str] | None:
    return None if names is None else list(dict.fromkeys(names.replace(",", " ").split()))


def choose_splits(names: str | None, data: PreparedData) -> dict[str, tuple[PreparedData, str]]:
    """By default the test splits. Those of added corpora are named like other/test."""
    known = {name + split: (one, split) for name, one in data.corpora.items() for split in one.splits}
    chosen = list(data.sets("test")) if names is None else split_names(names) or []
    unknown = [name for name in chosen if name not in known]
    if unknown or not chosen:
        problem = f"no split named {', '.join(unknown)}" if unknown else "no test split"
        raise UserError(f"The prepared data has {problem}. Give --splits from: {', '.join(known)}.")
    return {name: known[name] for name in chosen}


def prepared_set(
    name: str, data: PreparedData, split: str, config: BatchConfig, front_end: FrontEnd, language: str | None
) -> TestSet:
    """An added corpus may be in another language than the model's."""
    language = data.language if "/" in name else language or data.language
    batches = functools.partial(eval_batches, data, split, front_end, config)
    return TestSet(
        name,
        data.manifest_dir,
        language,
        batches,
        lambda: split_marks(data, split),
        lambda: _speakers(data.cuts(split)),
        seconds=float(np.nansum(data.cuts(split).durations(), dtype=np.float64)),
    )


def _speakers(cuts: CutList) -> dict[str, str]:
    found = {}
    for number in range(len(cuts)):
        with suppress(ValueError, LookupError, TypeError):  # it names none, or the loader has reported it
            cut = cuts.read(number)[0]
            found[cut["id"]] = str(cut["supervisions"][0]["speaker"])
    return found


def source_set(
    source: Path, split: str | None, reading: SourceConfig, config: BatchConfig, front_end: FrontEnd
) -> TestSet:
    marks: list[Marks] = []
    by_model: list[bool] = []
    speakers: dict[str, str] = {}

    def note(found: Examination) -> None:
        if found.features is not None:
            marks.append(unprepared_marks(found))
        by_model.append(found.utterance.model_labelled)
        if found.utterance.speaker:
            speakers[found.utterance.id] = found.utterance.speaker

    def batches() -> Iterator[Batch]:
        del marks[:], by_model[:]  # tuning reads them more than once
        yield from source_batches(source, reading, split, front_end, config.max_duration, note)
        warn_of_model_labels(source, sum(by_model))

    name = source.resolve().name.partition(".")[0] + (f"-{split}" if split else "")
    return TestSet(name, source, reading.language, batches, lambda: np.array(marks, MARKS), speakers.copy)
