import os
import signal
from pathlib import Path

import pytest

SHARED = Path(__file__).resolve().parents[2] / "shared"

# Tests run side by side and start processes of their own; idle OpenMP threads must not spin.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
# Under nohup the trainer leaves SIGHUP ignored, and the tests of a closed terminal need it.
signal.signal(signal.SIGHUP, signal.SIG_DFL)


def _shared(name):
    if not (SHARED / name).is_dir():
        pytest.skip(f"needs ../shared/{name}, which is not part of the project")
    return SHARED / name


@pytest.fixture(scope="session")
def corpora_dir():
    """Real speech, laid out as a --dl-dir."""
    return _shared("data")


@pytest.fixture(scope="session")
def reference_dir():
    """A checkpoint trained by icefall, with its tokenizer and outputs."""
    return _shared("reference/an4-icefall")


@pytest.fixture(scope="session")
def tones(tmp_path_factory):
    """A prepared corpus of tones: 24 training cuts, 6 dev and 6 test."""
    from tests.data.corpus import make_prepared

    return make_prepared(tmp_path_factory.mktemp("tones"))


@pytest.fixture(scope="session")
def tone_recordings(tmp_path_factory):
    """Like `tones`, but written by the real `prepare` from audio files, for models that read other features."""
    import numpy as np

    from icefall_stable.cli.main import main
    from tests.data.corpus import random_text, write_audio

    folder, generator, rows = tmp_path_factory.mktemp("tone-recordings"), np.random.default_rng(0), ["audio,text,split"]
    for number, split in enumerate(["train"] * 32 + ["dev"] * 4 + ["test"] * 4):
        text = random_text(generator)
        rows.append(f"{write_audio(folder / f'{number}.wav', text, seed=number).name},{text},{split}")
    (folder / "table.csv").write_text("\n".join(rows))
    flags = ["--language", "en", "--token-type", "word", "--perturb-speed", "false", "--num-jobs", "1"]
    assert main(["prepare", str(folder / "table.csv"), "--data-dir", str(folder / "data"), *flags]) == 0
    return folder / "data"
