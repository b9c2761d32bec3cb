"""Finding a published model's folder that has moved since a checkpoint named it."""

import json
from contextlib import suppress
from pathlib import Path

FLAGS_FILE = "train-flags.json"


def locate_model(name: str, exp_dir: Path) -> str:
    """One that is gone is where the run's --pretrained last said. Its digest is checked when it is read."""
    if not Path(name).is_absolute() or Path(name).is_dir():
        return name
    with suppress(OSError, ValueError, KeyError, TypeError, RuntimeError):
        typed = Path(json.loads((exp_dir / FLAGS_FILE).read_bytes())["flags"]["pretrained"]).expanduser()
        for folder in filter(Path.is_dir, (typed, *(parent / typed for parent in exp_dir.resolve().parents[:2]))):
            return str(folder.resolve())
    return name
