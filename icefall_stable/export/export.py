"""A compact checkpoint and ONNX files. Nothing reaches the output folder until all of it has passed its checks."""

import importlib.util
import json
import logging
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from icefall_stable import __version__
from icefall_stable.checkpoint.averaging import CheckpointChoice
from icefall_stable.checkpoint.contents import model_contents, write_checkpoint
from icefall_stable.checkpoint.trained import BPE_MODEL_HELP, CHECKPOINT_HELP, TrainedModel, choose_source, load_trained
from icefall_stable.checkpoint.tuned import copy_tuned
from icefall_stable.errors import UserError
from icefall_stable.export.bpe_vocab import bpe_vocab
from icefall_stable.files import PARTIAL_PREFIX, write_json, write_text
from icefall_stable.model.families import family_of
from icefall_stable.options import option

logger = logging.getLogger(__name__)

EXPORT_VERSION = 1

_FOR_ICEFALL = "pretrained-icefall.pt"

# Largest accepted |ONNX - PyTorch| / |PyTorch|. A graph that is wrong, not merely rounded, is off by about 1.
_FLOAT_TOLERANCE = 1e-3
_INT8_TOLERANCE = 0.25
_MAX_GRAPH_BYTES = 2**31  # a limit of the file format


@dataclass(frozen=True)
class ExportConfig:
    """Export."""

    out_dir: Path | None = option(None, "where the files go (default: export/ beside the checkpoints)")
    checkpoint: Path | None = option(None, CHECKPOINT_HELP)
    bpe_model: Path | None = option(None, BPE_MODEL_HELP)
    onnx: bool = option(True, "write ONNX files for sherpa-onnx, besides pretrained.pt")
    int8: bool = option(True, "also write them with int8 weights")
    checkpoints: CheckpointChoice = field(default_factory=CheckpointChoice)


def export(config: ExportConfig) -> list[Path]:
    """Write the files and return their paths."""
    if config.onnx and not all(map(importlib.util.find_spec, ("onnx", "onnxruntime"))):
        raise UserError(
            "ONNX export needs the packages onnx and onnxruntime. Run `pip install onnx onnxruntime`, "
            "or give --onnx false to write only pretrained.pt."
        )
    trained = load_trained(choose_source(config.checkpoint, config.checkpoints), config.bpe_model)
    out_dir = config.out_dir or trained.sources[-1].parent / "export"
    _refuse_unusable(trained, out_dir)
    out_dir.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=PARTIAL_PREFIX, dir=out_dir) as name:
        staging = Path(name)
        record = {"format_version": EXPORT_VERSION, "exported_by": f"icefall_stable {__version__}"} | trained.provenance
        _write_pretrained(trained, record, staging)
        write_text(staging / "tokens.txt", trained.tokenizer.tokens_txt())
        write_text(staging / "bpe.vocab", bpe_vocab(trained.tokenizer))
        copy_tuned(trained, staging)
        errors = _write_onnx(trained, record, staging, config.int8) if config.onnx else {}
        write_json(staging / "export.json", record | {"relative_errors": errors})
        written = [path.replace(out_dir / path.name) for path in sorted(staging.iterdir())]
    if stale := sorted({*out_dir.glob("*.onnx"), *out_dir.glob(_FOR_ICEFALL)} - set(written)):
        logger.warning(
            "%d file(s) such as %s are from an earlier export, and may not match the new tokens.txt or weights.",
            len(stale),
            stale[0],
        )
    return written


def _refuse_unusable(trained: TrainedModel, out_dir: Path) -> None:
    source = trained.sources[-1]
    if source.resolve() in [(out_dir / name).resolve() for name in ("pretrained.pt", _FOR_ICEFALL)]:
        raise UserError(f"Exporting to {out_dir} would replace {source}, the input. Choose another --out-dir.")
    for name, value in trained.model.state_dict().items():
        if not value.isfinite().all():
            raise UserError(
                f"{source}: {name} is not finite. Export an earlier checkpoint; see `icefall-stable inspect`."
            )


def _write_pretrained(trained: TrainedModel, record: dict[str, Any], folder: Path) -> None:
    contents = model_contents(trained.model, trained.tokenizer.to_bytes(), trained.language)
    contents |= {"rnnt_type": trained.rnnt_type, "export": record}
    write_checkpoint(folder / "pretrained.pt", contents)
    if changes := family_of(trained.model.config).export_for_icefall(trained.model):
        write_checkpoint(folder / _FOR_ICEFALL, contents | changes)
        logger.info("For icefall's own scripts, use %s, which has the names and shapes that they expect.", _FOR_ICEFALL)


def _write_onnx(trained: TrainedModel, record: dict[str, Any], folder: Path, int8: bool) -> dict[str, float]:
    """Returns each file's error against PyTorch."""
    from icefall_stable.export import onnx_graphs

    if sum(4 * weight.numel() for weight in trained.model.encoder.parameters()) >= _MAX_GRAPH_BYTES:
        raise UserError("The encoder is larger than the 2 GB that one ONNX file holds. Give --onnx false.")
    paths = {part: folder / f"{part}-{trained.name}.onnx" for part in onnx_graphs.PARTS}
    metadata = {
        "model_author": "icefall_stable",
        "comment": "pruned stateless transducer",
        "export": json.dumps(record),
    }
    onnx_graphs.write_graphs(trained.model, paths, metadata)
    cases, errors = onnx_graphs.check_cases(trained.model), {}
    for part, path in paths.items():
        files = [(path, _FLOAT_TOLERANCE, "Check the weights with `icefall-stable inspect`.")]
        if int8:
            files.append((path.with_suffix(".int8.onnx"), _INT8_TOLERANCE, "Give --int8 false to export float32 only."))
            onnx_graphs.write_int8(path, files[-1][0])
        for file, tolerance, remedy in files:
            errors[file.name] = error = onnx_graphs.largest_error(part, file, cases)
            if not error <= tolerance:
                raise UserError(
                    f"{file.name} differs from PyTorch by {error:.2g} of its output, where {tolerance} is allowed, "
                    f"so nothing was exported. {remedy}"
                )
            logger.info("%s agrees with PyTorch: relative error %.1e", file.name, error)
    return errors
