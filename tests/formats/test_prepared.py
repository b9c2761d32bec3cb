"""A folder that a release prepared keeps its tokenizer, although new folders get another size."""

import json

from icefall_stable.checkpoint.typed import Checkpoint
from tests.formats import commands, families
from tests.formats.families import LAST_EPOCH, RELEASE


def test_preparing_again_changes_neither_the_folders_tokenizer_nor_a_resumed_runs(tmp_path):
    folder = families.choose_run(commands.unpack(RELEASE, tmp_path), "zipformer")
    data, audio, name = folder / "data", folder / "audio", "lang_byte_pair_500/bpe.model"
    released, sources = (data / name).read_bytes(), ("--dev-source", audio / "dev", "--test-source", audio / "test")
    for _ in range(2):
        commands.run("prepare", audio / "train", *sources, "--data-dir", data, "--num-jobs", 1)
        assert json.loads((data / "prepared.json").read_text())["tokenizer"] == name
        assert list(data.glob("lang_*/bpe.model*")) == [data / name] and (data / name).read_bytes() == released
    commands.run("train", "--data-dir", data, "--exp-dir", folder / "exp", "--num-epochs", LAST_EPOCH + 1)
    assert Checkpoint.read(folder / f"exp/epoch-{LAST_EPOCH + 1}.pt").tokenizer == released
