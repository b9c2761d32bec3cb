"""Training flags that suit a pretrained encoder, the device and the size of the corpus."""

from collections.abc import Mapping
from typing import Any

import torch

from icefall_stable.model.family import Corpus
from icefall_stable.options import Flags

_SMALL_RUN_SECONDS = 18 * 3600.0  # what a run on a small corpus hears in all


def default_flags(corpus: Corpus, chosen: Mapping[str, Any]) -> Flags:
    on_gpu = chosen.get("device") != "cpu" and torch.cuda.is_available()
    flags: Flags = {"train_encoder_layers": "0", "rnnt_type": "modified", "ctc_loss_scale": 0.5}
    if on_gpu:
        flags["encoder_cache"] = "off"
    if corpus.size == "small":
        epochs = chosen.get("num_epochs") or min(40, max(4, round(_SMALL_RUN_SECONDS / max(corpus.epoch_seconds, 1))))
        flags |= {"num_epochs": epochs, "suggested_avg": max(1, round(epochs / 5)), "lr_fade": 0.7}
    return flags
