"""The one way to open a model: weights from a file or an average, with the tokenizer and facts that go with them."""

import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from icefall_stable.checkpoint.averaging import CheckpointChoice, ChosenWeights, ModelName, as_run_chose, load_averaged
from icefall_stable.checkpoint.device import resolve_device
from icefall_stable.checkpoint.onnx_encoder import ONNX_KINDS, encoder_files, use_onnx
from icefall_stable.checkpoint.outcome import PublishedStart
from icefall_stable.checkpoint.training_data import TrainingData
from icefall_stable.checkpoint.typed import Checkpoint
from icefall_stable.data.prepared import PreparedData
from icefall_stable.errors import UserError
from icefall_stable.model.published import RECOMMENDED, Published, WhisperText, is_published, needs_lattice
from icefall_stable.model.topology import CTC
from icefall_stable.model.transducer import Transducer
from icefall_stable.options import convert, flag_name
from icefall_stable.text.normalization import check_language, uncased
from icefall_stable.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

_IN_HUB_CACHE = re.compile(r"/models--[^/]+--(?P<name>[^/]+)/snapshots/[0-9a-f]{40}/")

UNTRAINED_TRANSDUCER = "untrained_transducer"  # in the record of an export, which has no flags or step

_Resolved = tuple[CheckpointChoice, Published | None, PublishedStart | None]


@dataclass(frozen=True)
class TrainedModel:
    model: Transducer
    tokenizer: Tokenizer
    language: str | None  # how its text is normalised; None for icefall's checkpoints and published models
    name: str  # "epoch-30-avg-5", a single file's stem, or a published model's name
    sources: tuple[Path, ...]
    used_running_average: bool
    training_data: TrainingData | None = None
    spoken: str | None = None  # the --language that the user asked for, or else the one that it was told in training
    home: Path | None = None  # of a published or downloaded model, whose own folder is not ours to write in
    as_published: bool = False

    @property
    def folder(self) -> Path:
        """Where what belongs to the model is kept, such as tuned search weights."""
        return self.home or self.sources[-1].parent

    def companion(self, name: str) -> Path:
        """A file to read from `folder`, or else the one that came with the weights."""
        own, given = self.folder / name, self.sources[-1].with_name(name)
        return own if self.as_published or own.exists() or not given.exists() else given

    @property
    def provenance(self) -> dict[str, Any]:
        """What went into the weights."""
        sources = [str(source) if self.as_published else source.name for source in self.sources]
        return {"name": self.name, "sources": sources, "used_running_average": self.used_running_average}


def open_model(name: ModelName | TrainedModel, **options: Any) -> TrainedModel:
    """`open_any`, for all that needs more than plain text. It refuses Whisper before its weights are fetched."""
    opened = open_any(name, with_text_models=False, **options)
    assert isinstance(opened, TrainedModel)
    return opened


def open_any(
    name: ModelName | TrainedModel | WhisperText,
    *,
    sizes: Mapping[str, object] | None = None,
    data: PreparedData | None = None,
    language: str | None = None,
    with_text_models: bool = True,
    onnx: str | None = None,
    **flags: Any,
) -> TrainedModel | WhisperText:
    """A hub id, a transformers folder, an experiment folder, an export's folder or a checkpoint file, in eval mode.

    `flags` are `CheckpointChoice`'s. `language` is the one that is spoken, for a model that knows several. By default
    it is the one that the model was told in training, and "none" leaves it to the model.
    The tokenizer is the first there is of: the model's own, `bpe_model`, one beside the checkpoint, `data`'s.
    `sizes` are icefall's size flags. They supply what the shapes in a file without flags leave open, and must agree
    with the rest. `onnx`, "float32" or "int8", runs the encoder of an export from its ONNX file.
    """
    spoken = uncased(check_language(language)) if language else None
    opened: TrainedModel | WhisperText
    if isinstance(name, TrainedModel | WhisperText):
        if flags := flags | ({"onnx": onnx} if onnx else {}):
            raise UserError(f"The model is already open, so {', '.join(flags)} would have no effect. Leave that out.")
        opened = name
    elif onnx:
        opened = _open_onnx(CheckpointChoice.of(name, **flags), onnx, sizes or {})
    else:
        choice, published, start = _resolved(CheckpointChoice.of(name, **flags), with_text_models)
        if published is None:
            opened = _open_checkpoint(choice, sizes or {}, data)
        elif with_text_models and published.gives_only_text:
            opened = published.text_model(resolve_device(choice.device))
            spoken = spoken or (uncased(start.language) if start else None)
        else:
            opened = _open_published(published, choice, start)
    if isinstance(opened, WhisperText):
        if not with_text_models:
            raise needs_lattice(opened.name, "this")
        if spoken or opened is not name:
            opened.set_language(spoken)
        return opened
    if spoken is None:
        return opened
    opened = replace(opened, spoken=None if spoken == "none" else spoken)
    opened.model.set_language(opened.spoken)
    return opened


def open_tokenizer(name: ModelName) -> tuple[Tokenizer, str | None]:
    """A model's tokenizer and language. A published model's weights are not even downloaded."""
    choice, published, _ = _resolved(CheckpointChoice.of(name, device="cpu"))
    if published:
        return published.tokenizer(), None
    trained = _open_checkpoint(choice, {}, None)
    return trained.tokenizer, trained.language


def _resolved(choice: CheckpointChoice, with_text_models: bool = False) -> _Resolved:
    """A run's folder stands for its choice. One of our exports on the hub is a file like any other, once it is here."""
    choice, start = as_run_chose(choice)
    if start:
        return choice, _handed_back(start, choice.exp_dir, with_text_models), start
    if choice.checkpoint is None or not is_published(choice.checkpoint):
        return choice, None, None
    if choice.names_span:
        raise UserError(f"{choice.checkpoint} is one model, so --epoch, --iter and --avg do not apply. Leave them out.")
    published = Published(choice.checkpoint)
    exported = published.exported()
    return (replace(choice, checkpoint=exported), None, None) if exported else (choice, published, None)


def _handed_back(start: PublishedStart, exp_dir: Path, with_text_models: bool) -> Published:
    published = Published(start.address)
    if published.source.revision() != start.revision:
        raise UserError(f"{exp_dir} hands back {start.name}, whose weights have changed. Put the earlier ones back.")
    if published.gives_only_text and not with_text_models:
        raise UserError(
            f"The model trained in {exp_dir} is no better on dev than {start.name} as it comes, so the folder stands "
            "for Whisper, which only `transcribe` and `decode` can run. `inspect` gives the error rates. Train from "
            f"--pretrained {RECOMMENDED}, or give --avg or --epoch to take the trained model all the same."
        )
    return published


def _open_published(published: Published, choice: CheckpointChoice, start: PublishedStart | None) -> TrainedModel:
    """A run that hands it back as its `start` hands it back as it was scored."""
    device, tokenizer, model = resolve_device(choice.device), published.tokenizer(), published.model()
    if choice.bpe_model is not None:
        logger.warning("%s is not the tokenizer of %s; using its own.", choice.bpe_model, published.name)
    model.encoder.set_chunking(choice.chunk_size, choice.left_context_frames)
    sources, home = (published.source.folder,), choice.exp_dir / published.name
    opened = TrainedModel(model.to(device), tokenizer, None, published.name, sources, False, as_published=True)
    if start is None:
        return replace(opened, home=home)
    model.keep_language(start.spoken, start.own_letters)
    return replace(opened, home=choice.exp_dir, language=start.language, spoken=start.spoken or None)


def _open_onnx(choice: CheckpointChoice, kind: str, sizes: Mapping[str, object]) -> TrainedModel:
    if kind not in ONNX_KINDS:
        raise UserError(f"--onnx is {kind!r}. Give {' or '.join(ONNX_KINDS)}.")
    if choice.device not in ("auto", "cpu"):
        raise UserError(f"--onnx runs on the CPU, not on {choice.device}. Leave --device out.")
    if choice.checkpoint is not None and is_published(choice.checkpoint):
        published = Published(choice.checkpoint)
        if (exported := published.exported()) and not published.source.is_local:
            published.source.fetch_once(encoder_files(kind))
        choice = replace(choice, checkpoint=exported)
    if choice.checkpoint is None:
        raise _not_an_export()
    trained = _open_checkpoint(replace(choice, device="cpu"), sizes, None, kind)
    return replace(trained, name=f"{trained.name}-onnx-{kind}")


def _not_an_export() -> UserError:
    return UserError("--onnx needs an export. Run `icefall-stable export`, and give its folder as --checkpoint.")


def _open_checkpoint(
    choice: CheckpointChoice, sizes: Mapping[str, object], data: PreparedData | None, onnx: str | None = None
) -> TrainedModel:
    device = resolve_device(choice.device)
    model, checkpoint, label, sources, used_running_average = _load_weights(choice, sizes, mapped=bool(onnx))
    if onnx:
        if not checkpoint.export:
            raise _not_an_export()
        chunks_chosen = (choice.chunk_size, choice.left_context_frames) != (None, None)
        use_onnx(model, sources[-1], checkpoint.export, onnx, chunks_chosen)
    tokenizer = _find_tokenizer(checkpoint.tokenizer, choice.bpe_model, sources[-1], data)
    if tokenizer.vocab_size != model.config.vocab_size:
        raise UserError(
            f"The tokenizer has {tokenizer.vocab_size} tokens, but {sources[-1]} was trained with "
            f"{model.config.vocab_size}. Give the one that it was trained with as --bpe-model."
        )
    ctc_first_steps = checkpoint.flags.get("ctc_loss_scale") and checkpoint.flags.get("ctc_first_steps")
    is_early = 0 < checkpoint.step <= (ctc_first_steps or 0) or UNTRAINED_TRANSDUCER in (checkpoint.export or ())
    if is_early and model.topology.has_joiner:
        notice = "%s is from the --ctc-first-steps, which leave its transducer untrained, so its CTC head is used."
        logger.warning(notice, sources[-1])
        model.topology = CTC
    heard, spoken = TrainingData.in_checkpoint(checkpoint), model.config.spoken or None
    trained = TrainedModel(
        model.to(device), tokenizer, checkpoint.language, label, sources, used_running_average, heard, spoken
    )
    cached = _IN_HUB_CACHE.search(sources[-1].absolute().as_posix())
    return replace(trained, home=choice.exp_dir / cached["name"]) if cached else trained


def load_model(path: ModelName, chunk_size: int | None = None, left_context_frames: int | None = None) -> Transducer:
    """Only the network of what `open_model` opens, on the CPU. It needs no tokenizer.

    The two sizes are icefall's, for a causal model. By default it decodes with sizes that it was trained with.
    """
    choice = CheckpointChoice.of(path, chunk_size=chunk_size, left_context_frames=left_context_frames)
    choice, published, start = _resolved(choice)
    return (
        _open_published(published, replace(choice, device="cpu"), start).model
        if published
        else _load_weights(choice, {}).model
    )


def _load_weights(choice: CheckpointChoice, sizes: Mapping[str, object], mapped: bool = False) -> ChosenWeights:
    if choice.checkpoint is None:
        chosen = load_averaged(choice)
    else:
        checkpoint = Checkpoint.read(path := Path(choice.checkpoint), mapped)
        checkpoint.add_flags(sizes)
        chosen = ChosenWeights(
            checkpoint.build_model(share=mapped), checkpoint, path.stem, (path,), used_running_average=False
        )
    for name, typed in sizes.items():
        actual = getattr(chosen.model.config, name, None)
        if not _agree(convert(name, typed, bool) if isinstance(actual, bool) else typed, actual):
            raise UserError(
                f"{flag_name(name)} is {typed}, but {chosen.sources[-1]} has {actual}. "
                "Leave the flag out: sizes are read from the checkpoint."
            )
    with chosen.newest.named_in_errors():
        chosen.model.encoder.set_chunking(choice.chunk_size, choice.left_context_frames)
    return chosen


def _agree(first: object, second: object) -> bool:
    """In a list with commas, a single number stands for all places."""
    shorter, longer = sorted((str(value).replace(" ", "").split(",") for value in (first, second)), key=len)
    return longer == shorter * (len(longer) if len(shorter) == 1 else 1)


def _find_tokenizer(
    stored: bytes | None, bpe_model: Path | None, checkpoint: Path, data: PreparedData | None
) -> Tokenizer:
    if stored is not None:
        if bpe_model is not None and Tokenizer.from_file(Path(bpe_model)).to_bytes() != stored:
            logger.warning("%s is not the tokenizer that %s was trained with; using its own.", bpe_model, checkpoint)
        return Tokenizer(stored)
    if bpe_model is not None:
        return Tokenizer.from_file(Path(bpe_model))
    if (beside := checkpoint.with_name("bpe.model")).is_file():
        logger.info("Using the tokenizer %s", beside)
        return Tokenizer.from_file(beside)
    if data is None:
        raise UserError(f"{checkpoint} holds no tokenizer. Give the one that it was trained with as --bpe-model.")
    logger.warning("%s holds no tokenizer; using the prepared data's. If that is wrong, give --bpe-model.", checkpoint)
    return data.tokenizer
