"""Importing this restarts a recipe's script in the checkout's .venv, if the Python that runs it lacks the package."""

import os
import sys
from importlib.util import find_spec
from pathlib import Path

if find_spec("icefall_stable") is None:
    _venv = Path(__file__).resolve().parents[1] / ".venv"
    _python = _venv / "bin/python"
    if _python.exists() and Path(sys.prefix).resolve() != _venv.resolve():
        os.execv(_python, [str(_python), *sys.argv])
    print(f"error: icefall_stable is not installed. Run {_venv.parent}/tools/setup_env.sh first.", file=sys.stderr)
    sys.exit(2)
