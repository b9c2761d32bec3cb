import argparse
import errno
import resource
import signal
import sys
import types
from pathlib import Path, PureWindowsPath

import numpy as np
import pytest
import torch

from icefall_stable import load_model
from icefall_stable.checkpoint.contents import DamagedCheckpoint, read_checkpoint, write_checkpoint
from icefall_stable.checkpoint.typed import Checkpoint
from icefall_stable.errors import UserError
from tests.support.models import all_logits, make_model


@pytest.fixture
def path(tmp_path):
    return tmp_path / "epoch-1.pt"


def test_a_checkpoint_restores_the_model_and_tokenizer(path):
    model = make_model(subsampling_factor=2, ctc_head=True, context_size=1, dropout=0.2)
    Checkpoint.of_model(model, b"\x00\xffpieces", "de").write(path)
    random_state = torch.get_rng_state()
    loaded = load_model(str(path))
    assert torch.equal(torch.get_rng_state(), random_state)
    assert loaded.config == model.config
    assert not loaded.training
    assert torch.equal(all_logits(loaded), all_logits(model))
    assert Checkpoint.read(path).tokenizer == b"\x00\xffpieces"
    assert torch.load(path, weights_only=True)["language"] == "de"


@pytest.mark.parametrize("options", [{}, {"_use_new_zipfile_serialization": False}])
def test_icefalls_kind_of_file_loads_however_it_was_saved(path, options):
    model = make_model(nhead=4, context_size=3)
    model.decoder.conv.weight_scale.data.fill_(2.5)
    weights = {f"module.{name}": value for name, value in model.state_dict().items()}
    weights["module.encoder.encoder.combiner.linear.0.weight"] = torch.zeros(16, 16)
    flags = {"exp_dir": Path("a/exp"), "lang": PureWindowsPath("a/b"), "loss": np.float64(0.5), "seen": {1}}
    flags |= {"args": argparse.Namespace(a=1), "device": torch.device("cpu"), "env_info": {"v": torch.__version__}}
    torch.save({"model": weights, **flags}, path, **options)
    contents = read_checkpoint(path)
    assert [contents[key] for key in ("exp_dir", "lang", "loss", "args")] == ["a/exp", "a\\b", 0.5, {"a": 1}]
    assert Checkpoint(contents).tokenizer is None
    assert load_model(path).config == model.config
    assert torch.equal(all_logits(load_model(path)), all_logits(model))


def test_icefalls_flags_and_sampler_state_come_back(path, monkeypatch):
    from lhotse import CutSet
    from lhotse.dataset import DynamicBucketingSampler
    from lhotse.testing.dummies import DummyManifest

    utils = types.ModuleType("icefall.utils")
    utils.AttributeDict = type("AttributeDict", (dict,), {"__module__": "icefall.utils"})
    monkeypatch.setitem(sys.modules, "icefall", types.ModuleType("icefall"))
    monkeypatch.setitem(sys.modules, "icefall.utils", utils)
    DummyManifest(CutSet, begin_id=0, end_id=9).to_file(manifest := path.with_name("cuts.jsonl"))
    sampler = DynamicBucketingSampler(CutSet.from_file(manifest, indexed=True), max_duration=3, num_buckets=2)
    next(iter(sampler))
    saved = {"sampler": sampler.state_dict(), "dtype": torch.float16, "empty": b"", "kinds": frozenset("a")}
    torch.save({**saved, "params": utils.AttributeDict(exp_dir=Path("exp"), steps=np.int32(3))}, path)
    allowed = torch.serialization.get_safe_globals()
    assert read_checkpoint(path) == {**saved, "params": {"exp_dir": "exp", "steps": 3}}
    assert set(torch.serialization.get_safe_globals()) == set(allowed)


def test_a_pickle_that_torch_cannot_read_safely_is_not_called_damaged(path):
    torch.save({"step": 1}, path, pickle_protocol=4)
    with pytest.raises(UserError, match="does not write by default") as raised:
        read_checkpoint(path)
    assert not isinstance(raised.value, DamagedCheckpoint)


@pytest.mark.parametrize("version", ["1.13.1+cu117", "2.9.1"])
def test_a_torch_whose_loader_is_unsafe_is_refused(path, monkeypatch, version):
    write_checkpoint(path, {"step": 1})
    monkeypatch.setattr(torch, "__version__", version)
    with pytest.raises(UserError, match=r"pip install 'torch>=2\.10'"):
        read_checkpoint(path)
    monkeypatch.setattr(torch, "__version__", "2.10.0a0+git1234")
    assert read_checkpoint(path) == {"step": 1}


def test_tensors_of_every_layout_and_type_come_back(path):
    grid = torch.arange(600_000.0).view(600, 1000)
    saved = {"view": grid[5:, ::3].t(), "whole": grid, "empty": torch.zeros(0, 4), "scalar": torch.tensor(3)}
    saved |= {"bool": grid[0] > 9, "bf16": grid[1].bfloat16(), "parameter": torch.nn.Parameter(grid[2].double())}
    write_checkpoint(path, saved)
    torch.testing.assert_close(read_checkpoint(path), saved, rtol=0, atol=0)


def test_a_file_saved_without_checksums_loads(path):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save({"weight": torch.ones(3)}, path)
    finally:
        torch.serialization.set_crc32_options(True)
    assert read_checkpoint(path)["weight"].tolist() == [1, 1, 1]


class MakesAFile:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize("zipped", [True, False])
def test_opening_a_checkpoint_runs_no_code(path, tmp_path, zipped):
    torch.save({"model": MakesAFile(tmp_path / "made")}, path, _use_new_zipfile_serialization=zipped)
    with pytest.raises(UserError, match="could run code"):
        read_checkpoint(path)
    assert not (tmp_path / "made").exists()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_torchscript_is_refused(path):
    torch.jit.trace(torch.nn.Linear(2, 2), torch.zeros(2)).save(str(path))
    with pytest.raises(UserError, match="TorchScript"):
        read_checkpoint(path)


def flip_a_bit(data):
    middle = len(data) // 2
    return data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :]


@pytest.mark.parametrize(
    "damage", [lambda data: data[: len(data) // 2], lambda data: b"", lambda data: b"<html>404</html>", flip_a_bit]
)
def test_damage_is_noticed(path, damage):
    write_checkpoint(path, {"model": {"weight": torch.randn(10_000)}})
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(DamagedCheckpoint, match=path.name):
        read_checkpoint(path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda contents: contents.update(format_version=3), "Upgrade"),
        (lambda contents: contents.pop("model"), "no weights"),
        (lambda contents: contents["model"].pop("simple_am_proj.bias"), "lacks simple_am_proj.bias"),
        (lambda contents: contents["model"].update(extra=torch.zeros(1)), "unknown extra"),
        (lambda contents: contents["model_config"].update(joiner_dim=5), "wrong shape"),
        (lambda contents: (contents.clear(), contents.update(model={"w": torch.zeros(1)})), "stateless2, 4 or 5"),
    ],
)
def test_other_models_are_refused_by_name(path, change, message):
    contents = Checkpoint.of_model(make_model(), None, None).entries
    change(contents)
    write_checkpoint(path, contents)
    with pytest.raises(UserError, match=f"{path.name}.*{message}"):
        load_model(path)


def test_a_missing_file_is_named(path):
    with pytest.raises(UserError, match=f"{path.name} does not exist"):
        load_model(path)


def test_a_write_that_finds_no_room_keeps_the_old_file(path):
    write_checkpoint(path, {"step": 1})
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1_000_000, limits[1]))
    try:
        with pytest.raises(OSError) as raised:
            write_checkpoint(path, {"model": torch.zeros(1_000_000)})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert raised.value.errno == errno.EFBIG
    assert read_checkpoint(path) == {"step": 1}
    assert list(path.parent.iterdir()) == [path]
