#!/usr/bin/env python3
"""Decode LibriSpeech's test sets with a Zipformer's CTC head."""

import sys

import use_venv  # noqa: F401

from icefall_stable.cli.main import run_command

DEFAULTS = {"exp_dir": "zipformer/exp", "decoding_method": "ctc_greedy_search"}
BEST_PATH = dict.fromkeys(("ctc-greedy-search", "ctc-decoding"), "ctc_greedy_search")  # both find the same path

if __name__ == "__main__":
    words = ["=".join(BEST_PATH.get(part, part) for part in word.split("=")) for word in sys.argv[1:]]
    sys.exit(run_command("decode", words, defaults=DEFAULTS))
