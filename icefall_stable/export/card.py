"""An export's model card. It may be published, so it has counts and scores, but no text, speaker or folder."""

import json
import re
from pathlib import Path

from icefall_stable import __version__
from icefall_stable.checkpoint.averaging import CheckpointChoice
from icefall_stable.checkpoint.outcome import (
    AVERAGE,
    BEST_WER_NAME,
    EPOCH,
    START,
    START_NAME,
    Candidate,
    Outcome,
    read_outcome,
)
from icefall_stable.checkpoint.trained import TrainedModel
from icefall_stable.model.transducer import Base
from icefall_stable.text.normalization import uncased

CARD_NAME = "README.md"


def model_card(trained: TrainedModel, choice: CheckpointChoice, has_onnx: bool) -> str:
    """In the hub's form: a header in YAML, and then Markdown. `choice` is what opened `trained`."""
    base, choice = trained.model.config.base, CheckpointChoice.of(choice)
    run = choice.checkpoint.parent if isinstance(choice.checkpoint, Path) else choice.exp_dir
    outcome = read_outcome(run) if choice.checkpoint is None or not trained.as_published else None
    own = _candidate(outcome, trained, choice) if outcome else None
    sections = {
        "Speech recognition model": _origin(trained, base, outcome.candidate(START) if outcome else None, own),
        "Data": _data(trained),
        "Scores": _scores(outcome, own),
        "Use": _use(has_onnx),
    }
    body = "\n\n#".join(f"# {title}\n\n{text}" for title, text in sections.items())
    return f"---\n{_header(trained, base)}---\n\n{body}\n"


def _header(trained: TrainedModel, base: Base | None) -> str:
    language = uncased(trained.language or "none").partition("-")[0]
    entries = {
        "pipeline_tag": "automatic-speech-recognition",
        "library_name": "icefall_stable",
        "language": language != "none" and language,
        "license": base and base.licence,
        "base_model": base and "/" in base.name and base.name,  # the hub takes only its own ids
    }
    return "".join(f"{key}: {json.dumps(value)}\n" for key, value in entries.items() if value)


def _origin(trained: TrainedModel, base: Base | None, start: Candidate | None, own: Candidate | None) -> str:
    made = f"It was exported by icefall_stable {__version__}."
    if base is None:
        if start:
            how = "Its weights are those of" if own is start else "It was trained from"
            made = f"{how} {_plain(Path(start.name).name)}, whose licence is not recorded. {made}"
        return f"The model has {trained.model.config.describe()}. {made}"
    how = "is the published" if trained.as_published else "was trained from"
    licence = f"whose licence is {_plain(base.licence)}" if base.licence else "which states no licence"
    return f"The model {how} {_plain(base.name)} (revision {_plain(base.revision[:12])}), {licence}. {made}"


def _data(trained: TrainedModel) -> str:
    if trained.as_published:
        return "Its weights are unchanged, so its own card describes its data."
    if (data := trained.training_data) is None:
        return "Its checkpoint does not record its training data."
    corpora = f" of {len(data.corpora)} corpora" if len(data.corpora) > 1 else ""
    language = f", prepared with the language {_plain(data.language)}" if data.language != "none" else ""
    return f"Its last run trained on {data.utterances:,} utterances{corpora}{language}."


def _scores(outcome: Outcome | None, own: Candidate | None) -> str:
    if outcome is None or own is None:
        return "These weights were not scored during training. `icefall-stable decode` scores them."
    start = outcome.candidate(START)
    rows = [("Before training", start)] if start and start is not own else []
    lines = [f"| Model | Dev {outcome.measure} | Utterances | Words |", "|---|---|---|---|"]
    for name, one in [*rows, ("This model", own)]:
        utterances, words = (sum(each[count] for each in one.sets.values()) for count in ("utterances", "words"))
        lines.append(f"| {name} | {one.rate:.2f}% | {utterances:,.0f} | {words:,.0f} |")
    notes = [
        "The rate is the mean over the run's dev sets. They also chose the weights, so new speech may score worse."
    ]
    if rows and (change := outcome.change) and change.trained == own.kind:
        low, high = change.interval
        notes.append(
            f"The change is {change.difference:+.2f} points, with a 95% interval of [{low:+.2f}, {high:+.2f}]."
        )
    return "\n".join([*lines, "", *notes])


def _candidate(outcome: Outcome, trained: TrainedModel, choice: CheckpointChoice) -> Candidate | None:
    """The one that has these very weights. Files may have been deleted or damaged since the run chose."""
    average, best = outcome.candidate(AVERAGE), outcome.candidate(EPOCH)
    files = [path.name for path in trained.sources]
    if trained.as_published or files == [START_NAME]:
        return outcome.candidate(START)
    if average and choice.checkpoint is None and choice.use_averaged_model and trained.name == average.name:
        return average
    return best if best and files in ([f"epoch-{best.epoch}.pt"], [BEST_WER_NAME]) else None


def _use(has_onnx: bool) -> str:
    lines = [
        "MODEL is this folder, or its id on the hub.",
        "",
        "```",
        "icefall-stable transcribe --checkpoint MODEL talk.wav",
    ]
    return "\n".join([*lines, *["icefall-stable transcribe --checkpoint MODEL --onnx int8 talk.wav"] * has_onnx, "```"])


def _plain(text: str) -> str:
    """Markdown shows it as it is."""
    return re.sub(r"([\\`*_\[\]<>|&])", r"\\\1", " ".join(text.split()))
