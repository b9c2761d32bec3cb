import os
from pathlib import Path

import pytest

SHARED = Path(__file__).resolve().parents[2] / "shared"

# Tests run side by side and start processes of their own; idle OpenMP threads must not spin.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")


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
