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
    """Like `tones`, but with audio files, for models that read other features."""
    from tests.data.corpus import prepare_recordings

    return prepare_recordings(tmp_path_factory.mktemp("tone-recordings"), 32, 4, 4)
