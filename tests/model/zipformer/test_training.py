"""A Zipformer in the real trainer, and in the commands that follow it."""

import json
import runpy
import shlex
import shutil
import signal
import sys

import pytest
import torch

from icefall_stable import load_model
from icefall_stable.checkpoint.contents import read_checkpoint, write_checkpoint
from icefall_stable.checkpoint.health import check_health
from icefall_stable.checkpoint.trained import open_model
from icefall_stable.checkpoint.typed import Checkpoint
from icefall_stable.cli.main import main
from icefall_stable.decoding.recognizer import Recognizer
from icefall_stable.decoding.search.config import SearchConfig
from icefall_stable.model.zipformer.exchange import to_icefall
from icefall_stable.training.guard.incidents import read_incidents
from icefall_stable.training.plan import plan_run
from tests.model.zipformer.helpers import make_features, make_model
from tests.support.corpus import word_tokenizer
from tests.support.runs import ROOT, finish, start_process

SIZES = "--downsampling-factor 1,2 --num-encoder-layers 1 --encoder-dim 16,24 --feedforward-dim 16 --num-heads 2"
SIZES += " --cnn-module-kernel 5 --decoder-dim 16 --joiner-dim 16"
RUN = f"--encoder zipformer {SIZES} --embed-channels 8 --causal 1 --chunk-size 8,-1 --num-epochs 2 --max-duration 8"
RUN += " --save-every-n 3 --average-period 2 --warm-step 4 --tensorboard 0 --device cpu --ctc-first-steps 2"


def folders(data_dir, exp_dir):
    return ["--data-dir", str(data_dir), "--exp-dir", str(exp_dir)]


def trained_state(path):
    contents = read_checkpoint(path)
    return contents["model"], contents["model_avg"], contents["optimizer"]["state"]


@pytest.fixture(scope="module")
def unbroken(tones, tmp_path_factory):
    exp_dir = tmp_path_factory.mktemp("unbroken")
    assert main(["train", *folders(tones, exp_dir), *RUN.split()]) == 0
    return exp_dir


def test_the_transducer_waits_for_ctc_and_its_entry_is_no_incident(tones, tmp_path, unbroken):
    assert main(["train", *folders(tones, tmp_path), *RUN.split(), "--max-steps", "2", "--save-every-n", "1"]) == 0
    files = tmp_path / "checkpoint-1.pt", tmp_path / "checkpoint-2.pt", unbroken / "checkpoint-3.pt"
    first, second, third = (read_checkpoint(path)["model"] for path in files)
    joiner, ctc = "joiner.output_linear.weight", "ctc_output.weight"
    assert torch.equal(first[joiner], second[joiner]) and not torch.equal(first[ctc], second[ctc])
    assert not torch.equal(second[joiner], third[joiner]) and read_incidents(unbroken) == []
    assert (third["simple_am_proj.weight"] - second[ctc]).norm() < 0.05 * second[ctc].norm()


def test_a_transducer_that_is_still_untrained_gives_way_to_the_ctc_head(tones, tmp_path, unbroken, capsys):
    assert main(["train", *folders(tones, tmp_path), *RUN.split(), "--ctc-first-steps", "99", "--num-epochs", "1"]) == 0
    assert "still untrained" in capsys.readouterr().err and not list(tmp_path.glob("best-*"))
    for exp_dir, is_untrained in ((tmp_path, True), (unbroken, False)):
        assert main(["decode", *folders(tones, exp_dir), "--device", "cpu"]) == 0
        assert ("with ctc_greedy_search" in capsys.readouterr().err) is is_untrained
        flags = ["--out-dir", str(out := tmp_path / f"out-{is_untrained}"), "--onnx", str(is_untrained), "--int8", "0"]
        assert main(["export", "--exp-dir", str(exp_dir), *flags]) == 0
        assert open_model(out).model.topology.has_joiner is not is_untrained
    assert [path.name for path in tmp_path.glob("out-True/*.onnx") if "joiner" in path.name] == []


@pytest.mark.parametrize(
    ("flags", "named"),
    [("--use-transducer 0 --delay-penalty 0.1", "--delay-penalty"), ("--use-ctc 0", "--ctc-first-steps")],
)
def test_a_flag_without_effect_is_named(tones, tmp_path, capsys, flags, named):
    assert main(["train", *folders(tones, tmp_path), *RUN.split(), *flags.split(), "--max-steps", "1"]) == 0
    assert f"{named} has no effect" in capsys.readouterr().err


def test_the_simple_loss_is_trained_only_after_the_band_has_followed_ctc(tones, tmp_path):
    flags = "--ctc-first-steps", "1", "--max-steps", "5", "--save-every-n", "1", "--keep-last-k", "5"
    assert main(["train", *folders(tones, tmp_path), *RUN.split(), *flags]) == 0
    first, guided, free = (read_checkpoint(tmp_path / f"checkpoint-{step}.pt")["model"] for step in (1, 4, 5))
    name = "simple_lm_proj.weight"
    assert torch.equal(first[name], guided[name]) and not torch.equal(guided[name], free[name])


def test_a_killed_run_resumes_to_the_same_weights(tones, tmp_path, unbroken):
    flags = *folders(tones, tmp_path), *RUN.split()
    finish(start_process("-m", "tests.support.faulty_train", "sigkill", 5, 0, *flags), status=-signal.SIGKILL)
    assert not (tmp_path / "epoch-2.pt").exists()
    assert main(["train", "--exp-dir", str(tmp_path), "--num-heads", "2,2"]) == 0
    torch.testing.assert_close(*(trained_state(exp / "epoch-2.pt") for exp in (tmp_path, unbroken)), rtol=0, atol=0)


def test_a_run_that_icefall_began_goes_on_with_its_optimizer(tones, tmp_path, unbroken):
    ours = read_checkpoint(unbroken / "epoch-1.pt")
    theirs = {"model": to_icefall(ours["model"]), "optimizer": ours["optimizer"], "base_lr": 0.02, "num_heads": "2"}
    theirs |= {"batch_idx_train": ours["batch_idx_train"], "ctc_loss_scale": 0.2, "use_ctc": False, "lr_epochs": 3.5}
    write_checkpoint(tmp_path / "epoch-1.pt", theirs)
    assert main(["train", *folders(tones, tmp_path), "--num-epochs", "2", "--tensorboard", "0"]) == 0
    final = read_checkpoint(tmp_path / "epoch-2.pt")
    assert (final["initial_lr"], final["loss_warmup"], final["ctc_loss_scale"]) == (0.02, "linear", 0)
    assert final["optimizer"]["state"][0]["step"] == final["batch_idx_train"]


def test_fine_tuning_starts_past_the_schedules_at_icefalls_rate(tones, tmp_path, unbroken):
    shutil.copy(unbroken / "epoch-2.pt", tmp_path / "start.pt")
    flags = "--init-from", str(tmp_path / "start.pt"), "--max-steps", "1", "--train-encoder-layers", "1"
    assert main(["train", *folders(tones, tmp_path / "exp"), *flags]) == 0
    start, tuned = load_model(tmp_path / "start.pt"), load_model(path := tmp_path / "exp" / "checkpoint-1.pt")
    assert read_checkpoint(path)["initial_lr"] == pytest.approx(0.0045)
    assert tuned.config.batch_count(1) == 1e5 and tuned.config.chunk_size == "8,-1"
    weights = [[stack.state_dict() for stack in model.encoder.encoders] for model in (start, tuned)]
    assert [all(map(torch.equal, a.values(), b.values())) for a, b in zip(*weights, strict=True)] == [True, False]


def test_defaults_follow_the_corpus_and_size_flags_change_icefalls_model(tones, tmp_path):
    flags = {"data_dir": tones, "exp_dir": tmp_path, "encoder": "zipformer"}
    small, sized = plan_run(flags), plan_run(flags | {"encoder_dim": "256"})
    assert (small.model.model_size, sized.model.model_size) == ("zipformer-small", "zipformer-M")
    assert (small.optim.optimizer_name, small.optim.clamp) == ("scaled-adam", None)
    assert small.model.ref_duration < 1
    assert small.model.new_model(50, True).cnn_module_kernel == "5,5,3,5"
    assert sized.model.new_model(50, True).cnn_module_kernel == "31,31,15,15,15,31"


def run_script(monkeypatch, name, flags):
    folder = ROOT / "egs" / "librispeech" / "zipformer"
    monkeypatch.syspath_prepend(folder), monkeypatch.setattr(sys, "argv", [name, *shlex.split(flags)])
    with pytest.raises(SystemExit) as stop:
        runpy.run_path(str(folder / name), run_name="__main__")
    return stop.value.code


def test_icefalls_commands_for_cr_ctc_alone(tones, tmp_path, monkeypatch, capsys):
    heads = f"{SIZES} --use-cr-ctc 1 --use-ctc 1 --use-transducer 0 --use-attention-decoder 0 --exp-dir {tmp_path}"
    training = "--world-size 1 --num-epochs 1 --start-epoch 1 --use-fp16 0 --enable-spec-aug 0 --cr-loss-scale 0.2"
    training += " --time-mask-ratio 2.5 --base-lr 0.04 --max-duration 20 --master-port 12345 --embed-channels 8"
    assert run_script(monkeypatch, "train.py", f"{heads} {training} --data-dir {tones} --tensorboard 0") == 0
    assert {name.split(".")[0] for name in read_checkpoint(tmp_path / "epoch-1.pt")["model"]} == {
        "encoder",
        "ctc_output",
    }
    chosen = f"{heads} --epoch 1 --avg 1 --use-averaged-model 0"
    assert run_script(monkeypatch, "ctc_decode.py", f"{chosen} --decoding-method ctc-greedy-search") == 0
    assert run_script(monkeypatch, "decode.py", f"{chosen} --decoding-method modified_beam_search") == 0
    assert capsys.readouterr().out.count("test: WER") == 2
    assert run_script(monkeypatch, "export.py", f"{chosen} --causal False --chunk-size 16,32,64,-1") == 0
    exported = read_checkpoint(tmp_path / "export" / "pretrained-icefall.pt")["model"]
    write_checkpoint(tmp_path / "theirs.pt", {"model": exported})
    assert not load_model(tmp_path / "theirs.pt").config.use_transducer


def test_icefalls_offline_export_has_no_chunks_and_results_record_theirs(tones, unbroken, tmp_path, monkeypatch):
    chosen = f"--checkpoint {unbroken / 'epoch-2.pt'} --chunk-size 16,32,64,-1"
    assert run_script(monkeypatch, "export-onnx.py", f"{chosen} --out-dir {tmp_path} --int8 0 --jit 0") == 0
    assert json.loads((tmp_path / "export.json").read_text())["chunk_size"] == -1
    search = f"--data-dir {tones} --exp-dir {tmp_path} --decoding-method=ctc-greedy-search --hlg-scale 0.6"
    assert run_script(monkeypatch, "ctc_decode.py", f"{chosen} {search}") == 0
    assert json.loads(next(tmp_path.glob("*/scores-*.json")).read_text())["chunk_size"] == 8


def test_heads_that_the_shapes_leave_in_doubt_can_be_typed(tmp_path, capsys):
    model = make_model(num_heads="2", query_head_dim="64", value_head_dim="24", pos_head_dim="4", vocab_size=9)
    write_checkpoint(theirs := tmp_path / "theirs.pt", {"model": to_icefall(model.state_dict())})
    (tmp_path / "bpe.model").write_bytes(word_tokenizer().to_bytes())
    assert main(["export", "--checkpoint", str(theirs), "--onnx", "false"]) == 2
    assert "their number is unknown" in capsys.readouterr().err
    doubled = make_model(num_heads="2", query_head_dim="64", value_head_dim="24", pos_head_dim="8", vocab_size=9)
    write_checkpoint(tmp_path / "doubled.pt", {"model": to_icefall(doubled.state_dict())})
    assert main(["export", "--checkpoint", str(tmp_path / "doubled.pt"), "--onnx", "false"]) == 0
    assert "make --num-heads 4,4,4; if not" in capsys.readouterr().err
    assert main(["export", "--checkpoint", str(theirs), "--onnx", "false", "--num-heads", "2"]) == 0
    assert load_model(tmp_path / "export" / "pretrained.pt").config.per_stack("query_head_dim") == [64] * 3


def test_decoding_does_not_depend_on_the_batch():
    recognizer, (features, lengths) = Recognizer(make_model(causal=True), SearchConfig()), make_features(120, 50)
    utterances = [own[:length] for own, length in zip(features, lengths, strict=True)]
    (together, _), (alone, frames) = recognizer.encode(utterances), recognizer.encode(utterances[1:])
    assert frames.tolist() == [(50 + 30 - 5) // 4]  # with icefall's tail
    torch.testing.assert_close(together[1, : len(alone[0])], alone[0], atol=2e-5, rtol=0)


def test_inspect_names_what_is_wrong(unbroken, capsys):
    assert main(["inspect", str(unbroken / "epoch-2.pt")]) == 0
    printed = capsys.readouterr().out
    assert "3 log-scales against the model's own limits [-1.5, 1.5]" in printed and "Healthy" in printed
    contents, layer = Checkpoint.of_model(make_model(), None, None).entries, "encoder.encoders.0.layers.0."
    spoiled = {"norm.log_scale": 6, "bypass.bypass_scale": 3, "feed_forward1.in_proj.weight": 20}
    spoiled |= {"self_attn1.out_proj.weight": 0, "norm.bias": 1e5}
    for name, value in spoiled.items():
        contents["model"][layer + name].fill_(value)
    assert {problem.kind: problem.names for problem in check_health(Checkpoint(contents)).problems} == {
        kind: [layer + name]
        for kind, name in zip(
            ("norm-scale", "bypass", "large-weights", "dead-weights", "fp16-overflow"), spoiled, strict=True
        )
    }
