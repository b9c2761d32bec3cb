"""An adapted model as a folder that transformers loads, in place of the published one."""

import json
import shutil
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from icefall_stable.common.files import write_json, write_text
from icefall_stable.model.pretrained.config import PretrainedConfig
from icefall_stable.model.pretrained.fastconformer import FastConformer, LanguagePrompt
from icefall_stable.model.pretrained.published_tokens import published_order
from icefall_stable.model.pretrained.source import Source, import_transformers, plain_settings
from icefall_stable.model.pretrained.whole import published_top
from icefall_stable.model.transducer import Transducer
from icefall_stable.text.tokenizer import Tokenizer

_SETTINGS = ("config", "generation_config", "preprocessor_config", "processor_config", "tokenizer_config")
_VOCABULARY = ("tokenizer", "vocab", "added_tokens")
_WITH_TOKEN_ROWS = ("decoder.embedding.", "joint.head.", "ctc_head.", "lm_head.")


def write_merged(model: Transducer, config: PretrainedConfig, tokenizer: Tokenizer, folder: Path) -> None:
    """`model` has its adapters merged. Blank gets its published id back, and new tokens follow all published ones."""
    from safetensors.torch import save_file

    source = config.source()
    files = {name: found for name in (*_SETTINGS, *_VOCABULARY) if (found := source.read_json(f"{name}.json", True))}
    _extend(files, config, [tokenizer.piece(token) for token in range(config.published_tokens, config.vocab_size)])
    if isinstance(prompt := getattr(model.encoder.backbone, "norm", None), LanguagePrompt):
        files["config"]["default_prompt_id"] = prompt.prompt  # the one of training
    for name, contents in files.items():
        # A configuration can name code to run, and a copy of ours must not.
        kept = {key: value for key, value in contents.items() if name in _VOCABULARY or key != "auto_map"}
        write_json(folder / f"{name}.json", kept)
    weights = _encoder_weights(model, config, source) | _top_weights(model, config, source)
    save_file({name: one.contiguous() for name, one in weights.items()}, folder / "model.safetensors", {"format": "pt"})
    shutil.copymode(folder / "config.json", folder / "model.safetensors")  # safetensors lets only the owner read it
    base = Path(config.pretrained).name if source.is_local else config.pretrained
    header = f"license: {config.licence}\n" * bool(config.licence) + f"base_model: {json.dumps(base)}\n"
    write_text(folder / "README.md", f"---\n{header}---\nAdapted from {base} with icefall_stable.\n")


def _encoder_weights(model: Transducer, config: PretrainedConfig, source: Source) -> dict[str, Tensor]:
    backbone: Any = model.encoder.backbone
    if isinstance(backbone, FastConformer):
        modules = backbone.published_modules().items()
        return {name: one for prefix, module in modules for name, one in module.state_dict(prefix=prefix).items()}
    model_class = getattr(
        import_transformers(), next(n for n in config.settings["architectures"] if n.endswith("ForCTC"))
    )
    theirs = source.load(
        model_class, model_class.config_class.from_dict(plain_settings(config.settings)), ("lm_head.",)
    )
    type(backbone)(theirs.base_model).load_state_dict(backbone.state_dict())  # it shares their modules
    return dict(theirs.state_dict())


def _top_weights(model: Transducer, config: PretrainedConfig, source: Source) -> dict[str, Tensor]:
    top, published, weights = config.top, source.tensors(), {}
    assert top is not None
    for prefix, module in published_top(model).items():
        for name, value in module.state_dict(prefix=prefix).items():
            if prefix in _WITH_TOKEN_ROWS:
                value = value[torch.tensor(published_order(len(value), top.blank)).argsort()]
            weights[name] = value.reshape(len(value), *published[name].shape[1:])
    return weights


def _extend(files: dict[str, Any], config: PretrainedConfig, pieces: list[str]) -> None:
    if not pieces:
        return
    first, ids = config.published_tokens, {piece: config.published_tokens + n for n, piece in enumerate(pieces)}
    files["config"]["vocab_size"] = config.vocab_size
    if suppressed := files.get("generation_config", {}).get("suppress_tokens"):  # the durations, which have moved
        suppressed[:] = [index + len(pieces) * (index >= first) for index in suppressed]
    if "vocab" in files:
        files["vocab"] |= files.get("added_tokens", {}) | ids
    if stored := files.get("tokenizer"):
        stored["normalizer"], model = None, stored["model"]
        # The library numbers an added token, such as blank, after the whole vocabulary unless it is a part of it.
        added = {token["content"]: token["id"] for token in stored.get("added_tokens") or []}
        if isinstance(model["vocab"], list):
            lowest, later = min(score for _, score in model["vocab"]), added | ids
            model["vocab"] += [
                [one, lowest] for one in sorted(later, key=later.__getitem__) if later[one] >= len(model["vocab"])
            ]
            return
        model["vocab"] |= added | ids
        merges = [[one[:at], one[at:]] for one in pieces for at in range(1, len(one))]
        as_stored = " ".join if model["merges"] and isinstance(model["merges"][0], str) else list
        model["merges"] += [as_stored(pair) for pair in merges if set(pair) <= model["vocab"].keys()]
