#!/usr/bin/env python3
"""The same as `icefall-stable compare-bounds`."""

import sys

from icefall_stable.cli.main import run_command

if __name__ == "__main__":
    sys.exit(run_command("compare-bounds"))
