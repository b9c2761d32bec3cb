"""Every command that takes a device, for every family of models."""

import functools
import json
import shutil

import pytest
import torch

from benchmarks.support.launch_count import NO_TENSOR_CORES, counting
from icefall_stable.checkpoint.contents import read_checkpoint
from icefall_stable.checkpoint.trained import open_model
from icefall_stable.cli.main import main
from icefall_stable.decoding.recognizer import Recognizer
from icefall_stable.decoding.search.config import SearchConfig
from icefall_stable.errors import UserError
from icefall_stable.training.guard.incidents import read_incidents
from icefall_stable.training.launch import train
from icefall_stable.training.plan import plan_run
from tests import simulated_gpu
from tests.formats import commands, families
from tests.support.counted_step import SecondStep
from tests.support.pretrained_models import save_tiny_model
from tests.support.runs import SMALL, after_each_step, events, flat_weights, log_text
from tools.drill.faults import Fault, Injector

CONFORMER_SIZES = ("encoder_dim", "num_encoder_layers", "dim_feedforward", "nhead")
ZIPFORMER_SIZES = {"downsampling_factor": "1,2", "num_encoder_layers": "1", "encoder_dim": "16", "num_heads": "2"}
ZIPFORMER_SIZES |= {
    "encoder_unmasked_dim": "12",
    "feedforward_dim": "24",
    "cnn_module_kernel": "7",
    "embed_channels": 16,
}
COMMON = {name: value for name, value in SMALL.items() if name not in CONFORMER_SIZES}
COMMON |= {"device": "cuda", "max_duration": 3.0, "scan_memory": False, "ctc_loss_scale": 0.3}


@pytest.fixture(scope="module")
def flags_of(tone_recordings, tmp_path_factory):
    def flags(family):
        own = {name: SMALL[name] for name in CONFORMER_SIZES}
        if family == "zipformer":
            own = {"encoder": family, **ZIPFORMER_SIZES, "causal": True}
        elif family != "conformer":
            pytest.importorskip("transformers")
            folder = save_tiny_model(tmp_path_factory.mktemp(family), family)
            own = {"pretrained": str(folder), "train_encoder_layers": "1", "head_dim": 16, "head_layers": 1}
        return {**own, **COMMON, "data_dir": tone_recordings}

    return functools.cache(flags)


def run(flags, exp_dir, faults=(), adapt=None, **more):
    train(plan_run({**flags, "exp_dir": exp_dir, **more}), Injector(faults, exp_dir / "injected") if faults else adapt)
    return read_incidents(exp_dir)


@pytest.mark.parametrize(
    ("family", "precision"),
    [("conformer", "fp32"), ("conformer", "bf16"), ("conformer", "fp16"), ("zipformer", "bf16"), ("whisper", "fp16")],
)
def test_a_run_drops_rolls_back_resumes_and_its_dump_replays(
    flags_of, tmp_path, capsys, monkeypatch, family, precision
):
    faults = [Fault("infinite-loss", 1), Fault("weights-times-1e4", 2)]
    flags = {**flags_of(family), "precision": precision, "snapshot_period": 3, "patience": 1}
    flags |= {"encoder_cache": str(tmp_path / "cache")} if "pretrained" in flags else {}
    incidents = run(flags, tmp_path / "unbroken", faults, max_steps=4, save_every_n=3)
    assert [event[:2] for event in events(incidents)] == [("non-finite-loss", "drop"), ("diverged", "rollback")]
    assert "Device: cuda:0" in log_text(tmp_path / "unbroken")

    shutil.copy(tmp_path / "unbroken/checkpoint-3.pt", tmp_path)
    assert events(run(flags, tmp_path, faults, max_steps=4))[0][1] == "resume"
    resumed, unbroken = (
        flat_weights(read_checkpoint(tmp_path / name / "checkpoint-4.pt")["model"]) for name in ("", "unbroken")
    )
    assert (resumed - unbroken).abs().mean() <= (0 if simulated_gpu.active else 1e-4)  # atomic sums come in any order

    if precision != "fp32":  # a picture takes a second, and is always computed in fp32
        monkeypatch.setattr("icefall_stable.training.diagnose.replay.Replay.draw", lambda *_: None)
    assert main(["replay", str(tmp_path / "unbroken" / incidents[0].dump), "--device", "cuda"]) == 0
    assert f"Replayed on cuda:0 in {precision}:\n  The fault does not recur" in capsys.readouterr().out


@pytest.mark.parametrize("family", ["conformer", "zipformer", "whisper"])
def test_a_model_trains_with_one_wait_a_step_and_encodes_as_on_the_cpu(flags_of, tmp_path, family):
    second = SecondStep()
    assert not run(flags_of(family), tmp_path, adapt=second, max_steps=2)
    assert "Precision: bf16" in log_text(tmp_path) or torch.cuda.get_device_capability()[0] < 8
    assert second.counts.waits.total() == 1, second.counts.waits
    assert NO_TENSOR_CORES not in {kind for _, kind in second.counts.flops}

    models = [open_model(tmp_path / "checkpoint-2.pt", device=device).model for device in ("cpu", "cuda")]
    recognizers = [Recognizer(model, SearchConfig()) for model in models]
    features = [recognizers[0].front_end(0.1 * torch.randn(samples).numpy()) for samples in (9000, 5000)]
    wanted, found = (recognizer.encode(features)[0].cpu() for recognizer in recognizers)
    assert (found - wanted).norm() < 2e-3 * wanted.norm()  # cuDNN's convolutions are in TF32


@pytest.mark.parametrize("name", ["conformer", "causal", "wav2vec2"])
def test_a_trained_model_gives_the_words_that_it_gives_on_the_cpu(tmp_path, name):
    """The stored models have no near ties: errors of 1% in their encoders' outputs change no word."""
    if name == "wav2vec2":
        pytest.importorskip("transformers")
    folder = commands.unpack("e330803" if name == "conformer" else families.RELEASE, tmp_path)
    if name != "conformer":
        families.choose_run(folder, name)

    def texts_on(device):
        found = []
        for method in ("greedy_search", "modified_beam_search"):
            flags = ("--decoding-method", method, "--device", device)
            for streams in [[], *[["--stream"]] * (name == "causal")]:
                lines = commands.transcripts(folder, families.EXPORTED, *flags, *streams)
                found += [line["text"] for line in lines if line.get("final", True)]
            decoding = ("--data-dir", folder / "data", "--exp-dir", folder / device, "--num-workers", 0)
            commands.run("decode", "--checkpoint", folder / families.EXPORTED, *decoding, *flags)
            (recogs,) = (folder / device / method).glob("recogs-*")
            found.append(recogs.read_text())
        return found

    wanted = texts_on("cpu")
    assert all(wanted)
    assert texts_on("cuda") == wanted


@pytest.fixture(scope="module")
def checkpoint(flags_of, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    assert not run(flags_of("conformer"), folder, max_duration=40.0, scan_memory=True, num_buckets=1)
    assert "alidation" in log_text(folder)
    return folder / "epoch-1.pt"


@pytest.mark.parametrize("method", ["greedy_search", "modified_beam_search"])
def test_a_search_fetches_a_batchs_lengths_and_its_output_once(checkpoint, method):
    recognizer = Recognizer(open_model(checkpoint, device="cuda").model, SearchConfig(decoding_method=method))
    with counting() as counts:
        assert all(recognizer.recognize([torch.randn(frames, 80) for frames in (90, 70, 40)]))
    assert counts.waits.total() <= 2, counts.waits


def test_the_other_commands(checkpoint, tone_recordings, tmp_path, capsys):
    flags = ["--checkpoint", checkpoint, "--data-dir", tone_recordings, "--out-dir", tmp_path, "--device", "cuda"]
    assert main(["compare-bounds", "checkpoint", *map(str, flags), "--min-tokens", "2", "--prune-ranges", "2"]) == 0
    (tmp_path / "text.txt").write_text("ONE TWO")
    aligning = [tone_recordings.parent / "0.wav", tmp_path / "text.txt", "--checkpoint", checkpoint]
    for device in ("cpu", "cuda"):
        flags = [*aligning, "--out", tmp_path / f"{device}.csv", "--ctm", tmp_path / device, "--device", device]
        assert main(["align", *map(str, flags)]) == 0
    assert (tmp_path / "cuda/0.ctm").read_text().split()[:5] == (tmp_path / "cpu/0.ctm").read_text().split()[:5]
    assert main(["doctor"]) == 0
    assert "on cuda:0" in capsys.readouterr().out


def test_bf16_is_the_default_only_where_it_is_native_and_a_run_keeps_its_own(
    flags_of, tmp_path, simulated, monkeypatch
):
    flags = {**flags_of("conformer"), "exp_dir": tmp_path}
    assert [plan_run(flags | more).optim.precision for more in ({}, {"device": "cpu"})] == ["bf16", "fp32"]
    with monkeypatch.context() as patch:
        patch.setattr(simulated, "major", 7)
        run(flags, tmp_path, max_steps=1)
    assert plan_run(flags).optim.precision == "fp32"


def test_a_small_gpu_gets_the_corpuss_batch_in_pieces_that_fit(flags_of, tmp_path, simulated, monkeypatch):
    flags = {name: value for name, value in flags_of("conformer").items() if name != "max_duration"}
    monkeypatch.setattr(simulated, "total_memory", 18e6)
    peaks = []
    run(flags, tmp_path, adapt=after_each_step(lambda *_: peaks.append(torch.cuda.max_memory_allocated())), max_steps=2)
    stored = json.loads((tmp_path / "train-flags.json").read_text())["flags"]
    assert stored["accum_grad"] > 1 and stored["max_duration"] * stored["accum_grad"] == pytest.approx(20)
    assert f"with --accum-grad {stored['accum_grad']}" in log_text(tmp_path)
    assert 0.4 * 18e6 < max(peaks) < 18e6

    monkeypatch.setattr(simulated, "total_memory", 1e6)
    run(flags, tmp_path, max_steps=3)  # a resumed run measures nothing
    with pytest.raises(UserError, match="too small for this model"):
        run(flags, tmp_path / "new")
