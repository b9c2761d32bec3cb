"""Every command that takes a device, for every family of models."""

import pytest

from icefall_stable.checkpoint.contents import read_checkpoint
from icefall_stable.cli.main import main
from icefall_stable.experiments.faults import Fault
from tests import simulated_gpu
from tests.training.runs import assert_finite, assert_identical, events, flat_weights, log_text, run

ON_GPU = {"device": "cuda", "max_duration": 3.0, "scan_memory": False}


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_a_run_drops_rolls_back_resumes_and_its_dump_replays(tones, tmp_path, capsys, precision):
    faults = [Fault("infinite-loss", 1), Fault("weights-times-1e4", 4)]
    flags = {**ON_GPU, "precision": precision, "snapshot_period": 2, "patience": 1, "ctc_loss_scale": 0.3}
    incidents = run(tones, tmp_path / "unbroken", faults, max_steps=5, **flags)
    assert [event[:2] for event in events(incidents)] == [("non-finite-loss", "drop"), ("diverged", "rollback")]
    assert "Device: cuda:0" in log_text(tmp_path / "unbroken")
    assert_finite(tmp_path / "unbroken/checkpoint-5.pt")

    run(tones, tmp_path, faults, max_steps=2, **flags)
    run(tones, tmp_path, faults, max_steps=5, **flags)
    paths = tmp_path / "checkpoint-5.pt", tmp_path / "unbroken/checkpoint-5.pt"
    if simulated_gpu.active:
        assert_identical(*paths)
    else:  # a GPU's atomic sums come in any order
        resumed, unbroken = (flat_weights(read_checkpoint(path)["model"]) for path in paths)
        assert (resumed - unbroken).abs().mean() < 1e-4

    assert main(["replay", str(tmp_path / incidents[0].dump), "--device", "cuda"]) == 0
    assert f"Replayed on cuda:0 in {precision}:\n  The fault does not recur" in capsys.readouterr().out
