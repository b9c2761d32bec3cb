#!/usr/bin/env python3
"""Decode LibriSpeech's test sets."""

import sys

from icefall_stable.cli.main import run_command

if __name__ == "__main__":
    sys.exit(run_command("decode"))
