"""The flags of preparation."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from icefall_stable.common.pool import Pool
from icefall_stable.errors import UserError
from icefall_stable.options import Options, option
from icefall_stable.text.vocabulary import TOKEN_TYPES

LAST_STAGE = 6
LARGE_CORPUS = 20_000  # utterances, or some 50 hours


@dataclass(frozen=True)
class TokenConfig(Options):
    """Tokens."""

    vocab_size: int | None = option(
        None, "number of tokens (default: 40 to 500, by the amount of text)", minimum=4, maximum=100_000
    )
    token_type: str = option("unigram", "word and char ignore --vocab-size", choices=TOKEN_TYPES)

    @property
    def is_sized(self) -> bool:
        return self.token_type in ("unigram", "bpe")

    @property
    def follows_text(self) -> bool:
        return self.is_sized and self.vocab_size is None

    @property
    def folder_name(self) -> str:
        """icefall calls its unigram models "bpe", so real BPE needs another name."""
        names = {"unigram": f"lang_bpe_{self.vocab_size}", "bpe": f"lang_byte_pair_{self.vocab_size}"}
        return names.get(self.token_type, f"lang_{self.token_type}")

    @staticmethod
    def flags_of(folder_name: str) -> dict[str, Any]:
        """The flags that give a `folder_name`; none for another name."""
        if sized := re.fullmatch(r"lang_(bpe|byte_pair)_(\d+)", folder_name):
            return {"token_type": "unigram" if sized[1] == "bpe" else "bpe", "vocab_size": int(sized[2])}
        kind = folder_name.removeprefix("lang_")
        return {"token_type": kind} if kind in TOKEN_TYPES else {}


@dataclass(frozen=True)
class PrepareConfig(Options):
    """Preparation."""

    data_dir: Path = option(Path("data"), "where manifests, features and tokenizers go")
    stage: int = option(
        0,
        "first stage: 0 download, 1 list utterances, 2 features and checks, 3 splits and manifests, 4 noise, "
        "5 tokenizer, 6 token report",
        minimum=-1,
        maximum=LAST_STAGE,
    )
    stop_stage: int = option(LAST_STAGE, "last stage", minimum=0)
    perturb_speed: bool = option(True, "also train on the audio at 0.9 and 1.1 times the speed")
    held_out_share: float = option(0.05, "share held out for a missing dev or test split", minimum=0, maximum=0.4)
    musan_dir: Path | None = option(None, "an unpacked MUSAN folder, to mix its noise into training")
    compare_vocab_sizes: bool = option(False, "report how often tokens outnumber frames, by vocabulary size")
    remove_unused: bool = option(False, "delete features that an earlier preparation made and this one does not use")
    num_jobs: int | None = option(None, "processes that read audio (default: one for each core)", minimum=1)
    tokens: TokenConfig = TokenConfig()
    noise_dir: Path | None = option(None, "any folder of audio files, to mix into training as noise")
    uncertain_text: str = option("drop", "for utterances whose spoken form is a guess", choices=("keep", "drop"))
    replace: bool = option(False, "let another source take the place of the folder's corpus, and draw new splits")
    store_features: bool | None = option(
        None, "a pretrained model needs none (default: for a recipe, or up to 20,000 utterances that are not in shards)"
    )
    scheduler: str | None = option(None, "the address of a Dask scheduler, whose workers then do the work")
    corrections: Path | None = option(None, "`review`'s table of labels, or `check-data --json` output, to apply")

    @property
    def pool(self) -> Pool:
        return Pool(self.num_jobs, self.scheduler)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.stage > self.stop_stage:
            raise UserError(f"--stage {self.stage} comes after --stop-stage {self.stop_stage}, so nothing would run.")
        if self.corrections and not self.stage <= 1 <= self.stop_stage:
            raise UserError("--corrections are made in stage 1, which would not run. Leave --stage out.")
