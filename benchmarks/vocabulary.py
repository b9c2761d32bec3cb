#!/usr/bin/env python3
"""Train equally long runs that differ only in the vocabulary size, and print their dev error rates.

Other flags go to `train`, as in `vocabulary.py data out --pretrained openai/whisper-base --num-epochs 8`. A run that
is already in the output folder is continued, or only read.
"""

import argparse
import sys
from pathlib import Path
from statistics import fmean
from unittest import mock

import numpy as np

from icefall_stable.checkpoint.outcome import AVERAGE, read_outcome
from icefall_stable.cli.main import Parser, report_errors, run_command
from icefall_stable.common.console import format_table
from icefall_stable.data.config import CorpusConfig
from icefall_stable.data.manifests.cuts import cut_text
from icefall_stable.data.preparation.tokens import count_encoder_frames
from icefall_stable.data.prepared import PreparedData
from icefall_stable.errors import UserError
from icefall_stable.text.vocabulary import train_tokenizer
from icefall_stable.training.choice import Chooser


def dev_rates(exp_dir: Path, flags: list[str]) -> list[float]:
    """The WER and CER of the run's averaged weights, under greedy search."""
    if not ((outcome := read_outcome(exp_dir)) and outcome.finished):
        # A run that stayed behind the published model would stop early, and be shorter than the others.
        with mock.patch.object(Chooser, "score_start", return_value=None):
            status = run_command("train", ["--exp-dir", str(exp_dir), *flags])
        if status or not (outcome := read_outcome(exp_dir)):
            raise UserError(f"The run in {exp_dir} gave no dev error rate. Its log says why.")
    sets = next(one for one in outcome.candidates if one.kind == AVERAGE).sets.values()
    return [fmean(one[measure] for one in sets) for measure in ("wer", "cer")]


def compare(args: argparse.Namespace, flags: list[str]) -> None:
    data = PreparedData(CorpusConfig(args.data_dir))
    cuts = [data.train_cuts.read(number)[0] for number in np.flatnonzero(~data.train_cuts.is_speed_copy()).data]
    texts, frames = list(map(cut_text, cuts)), np.array([count_encoder_frames(cut["duration"], 4) for cut in cuts])
    args.out.mkdir(parents=True, exist_ok=True)
    rows = []
    for size in args.sizes:
        tokenizer = train_tokenizer(texts, "unigram" if size else "char", size)
        (model := args.out / f"{size}.model").write_bytes(tokenizer.to_bytes())
        counts = np.array([len(tokenizer.encode(text)) for text in texts])
        for seed in args.seeds:
            own = ["--data-dir", str(args.data_dir), "--bpe-model", str(model), "--seed", str(seed)]
            wer, cer = dev_rates(args.out / f"{size}-seed-{seed}", [*own, *flags])
            density = f"{np.mean(counts / frames):.2f}", f"{np.mean(counts > frames):.1%}"
            rows.append([tokenizer.vocab_size, *density, seed, f"{wer:.1f}", f"{cer:.1f}"])
    minutes, characters = data.original_train_seconds / 60, sum(map(len, set(texts)))
    print(f"{minutes:.0f} minutes of speech, with {characters} characters in different sentences")
    print(format_table(["Vocabulary", "Tokens per frame", "T < S", "Seed", "Dev WER %", "Dev CER %"], rows))


def main() -> int:
    parser = Parser(description=__doc__, allow_abbrev=False)
    parser.add_argument("data_dir", type=Path, help="a prepared folder with a dev set")
    parser.add_argument("out", type=Path, help="the folder for the tokenizers and the runs")
    parser.add_argument("--sizes", type=int, nargs="+", default=[0, 60, 125, 250, 500], help="0 is the characters")
    parser.add_argument("--seeds", type=int, nargs="+", default=[42], help="one run for each")
    args, flags = parser.parse_known_args()
    return report_errors(lambda: compare(args, flags))


if __name__ == "__main__":
    sys.exit(main())
