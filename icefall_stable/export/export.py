"""A compact checkpoint and ONNX files. Nothing reaches the output folder until all of it has passed its checks."""

import filecmp
import importlib.util
import json
import logging
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import sentencepiece

from icefall_stable import __version__
from icefall_stable.checkpoint.averaging import EXPORTED_NAME, CheckpointChoice
from icefall_stable.checkpoint.onnx_encoder import RECORD_NAME
from icefall_stable.checkpoint.trained import UNTRAINED_TRANSDUCER, TrainedModel, open_model
from icefall_stable.checkpoint.tuned import LODR_NAME, WEIGHTS_NAME, copy_tuned, own_tuned, weights_digest
from icefall_stable.checkpoint.typed import Checkpoint, Weights
from icefall_stable.common.files import write_json, write_text
from icefall_stable.common.outputs import OVERWRITE_HELP, Outputs, staging_folder
from icefall_stable.errors import UserError
from icefall_stable.export import nemo_layout
from icefall_stable.export.card import CARD_NAME, model_card
from icefall_stable.icefall.checkpoint_keys import WEIGHTS
from icefall_stable.model.families import family_of
from icefall_stable.options import Options, flag_name, option
from icefall_stable.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

EXPORT_VERSION = 1

_FOR_ICEFALL = "pretrained-icefall.pt"
_FOR_TRANSFORMERS = "transformers"
_TUNED = (WEIGHTS_NAME, LODR_NAME)

# Largest accepted |ONNX - PyTorch| / |PyTorch|. A graph that is wrong, not merely rounded, is off by about 1.
_FLOAT_TOLERANCE = 1e-3
_INT8_TOLERANCE = 0.5  # Parakeet's encoder is off by 0.2 on the sounds that it is checked with


@dataclass(frozen=True)
class ExportConfig(Options):
    """Export."""

    out_dir: Path | None = option(None, "where the files go (default: export/ beside the checkpoints)")
    onnx: bool = option(True, "write ONNX files for sherpa-onnx, besides pretrained.pt")
    int8: bool = option(True, "also write them with int8 weights")
    checkpoints: CheckpointChoice = field(default_factory=CheckpointChoice)
    streaming: bool | None = option(None, "write ONNX files that run chunk by chunk (default: for a causal model)")
    onnx_head: str | None = option(
        None, "what they decode with (default: the transducer, if any)", choices=("transducer", "ctc")
    )
    overwrite: bool = option(False, OVERWRITE_HELP)


def export(config: ExportConfig, sizes: Mapping[str, object] | None = None) -> list[Path]:
    """Write the files and return their paths. `sizes` are as for `open_model`."""
    if config.onnx and not all(map(importlib.util.find_spec, ("onnx", "onnxruntime"))):
        raise UserError(
            "ONNX export needs the packages onnx and onnxruntime. Run `pip install onnx onnxruntime`, "
            "or give --onnx false to write only pretrained.pt."
        )
    trained = open_model(config.checkpoints, sizes=sizes, device="cpu")
    tuned = own_tuned(trained)
    family = family_of(as_trained := trained.model.config)
    trained = replace(trained, model=family.self_contained(trained.model))
    out_dir = config.out_dir or trained.folder / "export"
    _refuse_unusable(trained)
    outputs = Outputs("export", [*trained.sources, *filter(None, [config.checkpoints.bpe_model])], config.overwrite)
    earlier, digest = _earlier_export(out_dir, outputs), weights_digest(trained.model)
    outputs.check(out_dir / EXPORTED_NAME)
    with staging_folder(out_dir) as staging:
        record = {"format_version": EXPORT_VERSION, "exported_by": f"icefall_stable {__version__}"} | trained.provenance
        record |= {"sources": [source.name for source in trained.sources], "weights": digest}
        flags = _write_pretrained(trained, record, staging)
        write_text(staging / "tokens.txt", trained.tokenizer.tokens_txt())
        write_text(staging / "bpe.vocab", _bpe_vocab(trained.tokenizer))
        copy_tuned(tuned, trained, staging)
        if (
            trained.language or not trained.as_published
        ):  # a run's export has the same files when it hands back its start
            family.export_for_transformers(trained.model, as_trained, trained.tokenizer, staging / _FOR_TRANSFORMERS)
        record |= trained.model.encoder.chunk_flags() if config.onnx else {}
        errors = _write_onnx(trained, record, staging, config) if config.onnx else {}
        if config.overwrite or not (card := out_dir / CARD_NAME).exists() or outputs.is_own(card):
            write_text(staging / CARD_NAME, model_card(trained, config.checkpoints, config.onnx and config.int8))
        else:
            logger.warning("%s is yours and is kept. Check its scores, or give --overwrite true for a new card.", card)
        write_json(staging / RECORD_NAME, record | {"relative_errors": errors, "icefall_flags": flags})
        is_tuned_here = out_dir.resolve() == trained.folder.resolve()
        return _publish(staging, out_dir, outputs, earlier.get("weights") == digest, is_tuned_here)


def _earlier_export(out_dir: Path, outputs: Outputs) -> dict[str, Any]:
    """The record of the export in a folder. One that lacks "weights" is from before the folder listed our files."""
    with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
        record = json.loads((path := out_dir / RECORD_NAME).read_bytes())
        if record["exported_by"].startswith("icefall_stable") and "weights" not in record:
            names = {RECORD_NAME, EXPORTED_NAME, _FOR_ICEFALL, "tokens.txt", "bpe.vocab", *_TUNED}
            for file in filter(Path.is_file, out_dir.iterdir()):
                is_named = file.name in names or file.name in record["relative_errors"]
                if is_named and file.stat().st_mtime <= path.stat().st_mtime:  # the record was written last
                    outputs.adopt(file)
        return record
    return {}


def _publish(staging: Path, out_dir: Path, outputs: Outputs, same_model: bool, is_tuned_here: bool) -> list[Path]:
    """Move the new files in, and remove those of an earlier export that would not fit them."""
    if is_tuned_here:
        for name in _TUNED:
            (staging / name).unlink(missing_ok=True)
    new = {out_dir / path.relative_to(staging): path for path in sorted(staging.rglob("*")) if path.is_file()}
    changed = [path for path, staged in new.items() if not (path.is_file() and filecmp.cmp(path, staged, False))]
    other_layouts_fit = same_model and out_dir / "tokens.txt" not in changed
    stale = {path for path in outputs.own_files(out_dir) if not (other_layouts_fit and ".onnx" in path.name)}
    stale.update(outputs.own_files(out_dir / _FOR_TRANSFORMERS))
    tuned = {path for name in _TUNED if (path := out_dir / name).exists()}
    if is_tuned_here:
        stale -= tuned
    elif not same_model:
        stale |= tuned
    stale -= new.keys()
    outputs.check(*changed, *sorted(stale))
    for path in stale:
        path.unlink()
    if stale:
        logger.info("Removed from an earlier export: %s", ", ".join(sorted(path.name for path in stale)))
    for path in new:
        path.parent.mkdir(exist_ok=True)
    return [outputs.move(staged, path) for path, staged in new.items()]


def _refuse_unusable(trained: TrainedModel) -> None:
    source = trained.sources[-1]
    for name, value in trained.model.state_dict().items():
        if not value.isfinite().all():
            raise UserError(
                f"{source}: {name} is not finite. Export an earlier checkpoint; see `icefall-stable inspect`."
            )


def _write_pretrained(trained: TrainedModel, record: dict[str, Any], folder: Path) -> str:
    """Returns the flags with which icefall loads it."""
    checkpoint = Checkpoint.of_model(trained.model, trained.tokenizer.to_bytes(), trained.language)
    is_ctc_so_far = not trained.model.topology.has_joiner and trained.model.config.own_topology is None
    checkpoint.export = record | ({UNTRAINED_TRANSDUCER: True} if is_ctc_so_far else {})
    if trained.training_data:
        trained.training_data.for_export().save(checkpoint)
    family = family_of(trained.model.config)
    if reason := family.unfit_for_icefall(trained.model):
        logger.warning("No file is written for icefall, which would decode it wrongly: %s.", reason)
        _fenced(checkpoint, checkpoint.stored_weights).write(folder / EXPORTED_NAME)
        return ""
    changes, name = family.export_for_icefall(trained.model) or {}, EXPORTED_NAME
    if not changes.keys() <= {WEIGHTS}:  # more than other names, which we read too
        _fenced(checkpoint, changes[WEIGHTS]).write(folder / EXPORTED_NAME)
        name = _FOR_ICEFALL
    Checkpoint(checkpoint.entries | changes).write(folder / name)
    flags = " ".join(f"{flag_name(name)} {value}" for name, value in family.icefall_flags(trained.model).items())
    if flags:
        logger.info("For icefall's own scripts, use %s with %s", name, flags)
    return flags


def _fenced(checkpoint: Checkpoint, icefalls: Weights) -> Checkpoint:
    """icefall ignores missing and unknown weights, but stops at one of another shape. So there must be one."""
    fenced, weights = Checkpoint(checkpoint.entries), checkpoint.stored_weights
    shared = [name for name in weights if name in icefalls and weights[name].dim() > 0]
    if all(weights[name].shape == icefalls[name].shape for name in shared):
        fenced.fence = name = shared[0]
        fenced.stored_weights = weights | {name: weights[name][None]}
    return fenced


def _bpe_vocab(tokenizer: Tokenizer) -> str:
    """What sherpa-onnx spells its hotwords with: a piece and its score on each line."""
    model = sentencepiece.SentencePieceProcessor(model_proto=tokenizer.to_bytes())
    return "".join(f"{model.id_to_piece(token)}\t{model.get_score(token)}\n" for token in range(tokenizer.vocab_size))


def _write_onnx(trained: TrainedModel, record: dict[str, Any], folder: Path, config: ExportConfig) -> dict[str, float]:
    """Returns each file's error against PyTorch."""
    from icefall_stable.export import onnx_files, onnx_graphs

    graphs = onnx_graphs.Graphs(trained.model, config.streaming, config.onnx_head)
    record["streaming"] = graphs.streaming
    if graphs.layout.nemo_layout:
        write_text(folder / "tokens.txt", nemo_layout.tokens_txt(trained.tokenizer))
    if graphs.layout.sherpa_hint:
        logger.info("In sherpa-onnx, run the ONNX files with %s.", graphs.layout.sherpa_hint)
    if not graphs.layout.suits_sherpa:
        logger.warning(
            "sherpa-onnx cannot run these ONNX files, as it does not make %s features for such a model. Run them with "
            "`transcribe --onnx`, or with onnxruntime on the features that the encoder's metadata describes.",
            trained.model.encoder.front_end.name,
        )
    paths = {part: folder / f"{part}-{trained.name}{graphs.layout.suffix}.onnx" for part in graphs.parts}
    comment = "CTC" if "ctc" in paths else "transducer"
    graphs.write(paths, {"model_author": "icefall_stable", "comment": comment, "export": json.dumps(record)})
    cases, errors = graphs.check_cases(), {}
    for part, path in paths.items():
        files = [(path, _FLOAT_TOLERANCE, "Check the weights with `icefall-stable inspect`.")]
        if config.int8:
            files.append((path.with_suffix(".int8.onnx"), _INT8_TOLERANCE, "Give --int8 false to export float32 only."))
            onnx_files.write_int8(path, files[-1][0])
        for file, tolerance, remedy in files:
            errors[file.name] = error = onnx_graphs.largest_error(part, file, cases, pooled=file != path)
            if not error <= tolerance:
                raise UserError(
                    f"{file.name} differs from PyTorch by {error:.2g} of its output, where {tolerance} is allowed, "
                    f"so nothing was exported. {remedy}"
                )
            logger.info("%s agrees with PyTorch: relative error %.1e", file.name, error)
    return errors
