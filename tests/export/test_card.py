"""The README's way from a published model to a folder that can be shared."""

import shutil

import pytest
from huggingface_hub import ModelCard

from icefall_stable import Transcriber
from icefall_stable.checkpoint.outcome import AVERAGE, EPOCH, START, Candidate, Change, Outcome, write_outcome
from icefall_stable.cli.main import main
from icefall_stable.training.launch import train
from icefall_stable.training.plan import plan_run
from tests.support.corpus import tone_audio
from tests.support.pretrained_models import save_tiny_model

pytest.importorskip("onnxruntime")


@pytest.fixture(scope="module")
def exp(tone_recordings, tmp_path_factory):
    """Its outcome is replaced by one in which training has gained."""
    root = tmp_path_factory.mktemp("private")
    flags = {"pretrained": str(save_tiny_model(root / "base", "parakeet")), "exp_dir": root / "exp", "initial_lr": 0.01}
    train(plan_run(flags | {"data_dir": tone_recordings, "device": "cpu", "num_epochs": 1, "tensorboard": False}))
    sets = {"dev": {"wer": 0.0, "cer": 0.0, "utterances": 4, "words": 1200}}
    scored = [Candidate(START, flags["pretrained"], 20.0, sets), Candidate(AVERAGE, "epoch-1-avg-1", 12.5, sets)]
    write_outcome(root / "exp", Outcome(AVERAGE, True, 1, "WER", scored, Change(AVERAGE, -7.5, (-9, -6), 0.01, True)))
    return root / "exp"


def export(exp, folder, *flags):
    assert main(["export", "--exp-dir", str(exp), "--out-dir", str(folder), *flags]) == 0
    return ModelCard.load(folder / "README.md")


def test_an_adapted_parakeet_is_exported_with_its_card_and_no_local_path(exp, tone_recordings, tmp_path):
    card, clip = export(exp, tmp_path), tone_audio("TWO FIVE")
    assert (card.data.license, card.data.pipeline_tag) == ("cc0-1.0", "automatic-speech-recognition")
    assert "trained from base (revision" in card.text and "trained on 32 utterances" in card.text
    assert "| Before training | 20.00% | 4 | 1,200 |\n| This model | 12.50% |" in card.text and "-7.50" in card.text
    assert list(exp.glob("heard-*")) and not list(tmp_path.glob("heard-*"))
    for path in filter(lambda path: path.is_file(), tmp_path.rglob("*")):
        assert not any(str(folder).encode() in path.read_bytes() for folder in (exp.parent, tone_recordings)), path
    assert Transcriber(tmp_path, onnx="float32").transcribe(clip).text == Transcriber(exp).transcribe(clip).text != ""


def test_a_card_has_no_scores_of_other_weights_and_an_edited_one_is_kept(exp, tmp_path, caplog):
    assert "%" not in export(exp, tmp_path, "--onnx", "false", "--epoch", "1", "--use-averaged-model", "false").text
    (tmp_path / "README.md").write_text("mine")
    assert export(exp, tmp_path, "--onnx", "false").text == "mine" and "is yours and is kept" in caplog.text
    assert "12.50%" in export(exp, tmp_path, "--onnx", "false", "--overwrite", "true").text


def test_scores_go_with_the_weights_and_a_checkpoint_that_began_the_run_is_named(tone_checkpoint, tmp_path):
    (run := tmp_path / "exp").mkdir()
    for name in ("start", "epoch-1", "epoch-2", "best-valid-wer"):
        shutil.copy(tone_checkpoint, run / f"{name}.pt")
    sets = {"dev": {"wer": 0.0, "cer": 0.0, "utterances": 4, "words": 12}}
    facts = [(START, "/private/old.pt", 20.0, sets), (AVERAGE, "epoch-2-avg-1", 10.0, sets), (EPOCH, "", 11.0, sets, 1)]
    write_outcome(run, Outcome(AVERAGE, True, 1, "WER", [Candidate(*one) for one in facts]))

    def text(*flags):
        return export(run, tmp_path / "out", "--onnx", "false", *flags).text

    assert "This model | 10.00%" in (usual := text()) and "trained from old.pt, whose licence is not" in usual
    assert "private" not in usual and text("--epoch", "2", "--avg", "1") == usual
    assert "This model | 11.00%" in text("--checkpoint", str(run / "best-valid-wer.pt"))
    assert "Its weights are those of old.pt" in text("--checkpoint", str(run / "start.pt"))
    (run / "epoch-2.pt").unlink()
    assert "This model | 11.00%" in text()


def test_a_published_model_is_said_to_be_unchanged(exp, tmp_path):
    card = export(tmp_path, tmp_path / "out", "--onnx", "false", "--checkpoint", str(exp.parent / "base"))
    assert "is the published base" in card.text and "%" not in card.text
    assert str(exp.parent) not in (tmp_path / "out/export.json").read_text()
