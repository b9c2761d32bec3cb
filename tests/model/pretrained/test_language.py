"""A run on a published model is trained, scored and later decoded with one setting for its language."""

import pytest
import torch
from safetensors.torch import load, save_file

from icefall_stable import Transcriber, load_model
from icefall_stable.checkpoint.contents import read_checkpoint, write_checkpoint
from icefall_stable.checkpoint.outcome import EPOCH, START, read_outcome
from icefall_stable.checkpoint.trained import open_model
from icefall_stable.cli.main import main
from icefall_stable.decoding.search.config import SearchConfig
from icefall_stable.decoding.search.weights import load_fusion
from icefall_stable.errors import UserError
from icefall_stable.training.launch import train
from icefall_stable.training.plan import plan_run
from tests.support.corpus import tone_audio, write_audio
from tests.support.pretrained_models import PIECES, PROMPTS, save_tiny_model

pytest.importorskip("transformers")

SMALL = {"device": "cpu", "max_duration": 8, "tensorboard": False, "num_epochs": 1, "precision": "fp32"}
CLIP = tone_audio("ONE TWO")


def prepare(folder, language, text="one two"):
    folder.mkdir(exist_ok=True)
    splits = ["train"] * 3 + ["dev"] * 2
    rows = [f"{write_audio(folder / f'{n}.wav', seed=n)},{text},{split}" for n, split in enumerate(splits)]
    (table := folder / "table.csv").write_text("\n".join(["audio,text,split", *rows]), encoding="utf-8")
    flags = "--token-type char --perturb-speed 0 --store-features 0 --held-out-share 0 --num-jobs 1 --stop-stage 5"
    assert main(["prepare", str(table), "--data-dir", str(folder), "--language", language, *flags.split()]) == 0
    return folder


def adapt(model, data, exp_dir, adapt=None, **flags):
    train(plan_run({**SMALL, "pretrained": str(model), "data_dir": data, "exp_dir": exp_dir, **flags}), adapt)
    return exp_dir


def prompt_of(model):
    return model.encoder.backbone.norm.prompt


@pytest.fixture(scope="module")
def german(tmp_path_factory):
    return prepare(tmp_path_factory.mktemp("german"), "de")


@pytest.fixture(scope="module")
def nemotron(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("nemotron"), "nemotron-3.5")


@pytest.fixture(scope="module")
def cyrillic(tmp_path_factory):
    """A Parakeet that writes п if it may, and else "one"."""
    path = save_tiny_model(tmp_path_factory.mktemp("cyrillic"), "parakeet") / "model.safetensors"
    weights = load(path.read_bytes())
    weights["joint.head.bias"][[PIECES.index("п"), PIECES.index("▁one")]] += torch.tensor([40.0, 20.0])
    save_file(weights, path, {"format": "pt"})
    return path.parent


@pytest.mark.parametrize("flags", [{}, {"keep_decoder": False}])
def test_the_start_is_scored_in_the_datas_language_and_handed_back_so(cyrillic, german, tmp_path, capsys, flags):
    def decoded(*flags):
        assert main(["decode", "--data-dir", str(german), "--exp-dir", str(exp), "--splits", "dev", *flags]) == 0
        return capsys.readouterr().out

    exp = adapt(cyrillic, german, tmp_path, initial_lr=0.0, **flags)
    outcome = read_outcome(exp)
    rates = "{wer:.2f}".format(**outcome.candidate(START).sets["dev"])
    assert rates in decoded("--checkpoint", str(cyrillic), "--language", "de")
    assert rates not in decoded("--checkpoint", str(cyrillic))
    if flags:
        return
    assert outcome.chosen == START and outcome.candidate(EPOCH).sets == outcome.candidate(START).sets
    assert rates in decoded() and rates in decoded("--epoch", "1")
    assert main(["export", "--exp-dir", str(exp), "--onnx", "false"]) == 0
    for model in (exp, exp / "epoch-1.pt", exp / "export"):
        assert set(Transcriber(model).transcribe(CLIP).text.split()) == {"one"}
        assert set(Transcriber(model, "none").transcribe(CLIP).text) == {"п"}


def test_letters_of_the_training_texts_are_not_ruled_out(cyrillic, tmp_path):
    exp = adapt(cyrillic, prepare(tmp_path / "data", "de", "one п"), tmp_path / "exp", initial_lr=0.0)
    for model in (exp, exp / "epoch-1.pt"):
        ruled_out = [
            load_fusion(SearchConfig(), open_model(model, language=one))[1].ruled_out for one in (None, "de", "en")
        ]
        assert list(map(len, ruled_out)) == [0, 0, 1]


def test_nemotron_is_decoded_with_the_prompt_that_it_was_trained_with(nemotron, german, tmp_path):
    prompts = []
    exp = adapt(nemotron, german, tmp_path, lambda trainer: prompts.append(prompt_of(trainer.model)), initial_lr=0.0)
    assert main(["export", "--exp-dir", str(exp), "--epoch", "1", "--onnx", "false"]) == 0
    prompts += [
        prompt_of(load_model(model)) for model in (exp, exp / "epoch-1.pt", exp / "export", exp / "export/transformers")
    ]
    assert prompts == [PROMPTS["de-DE"]] * 5
    others = [prompt_of(open_model(exp / "epoch-1.pt", language=language).model) for language in ("en", "none")]
    assert others == [PROMPTS["en"], PROMPTS["auto"]]


def test_a_run_that_began_without_a_language_goes_on_without(nemotron, german, tmp_path):
    contents = read_checkpoint(path := adapt(nemotron, german, tmp_path) / "epoch-1.pt")
    del contents["model_config"]["spoken"], contents["model_config"]["own_letters"]
    write_checkpoint(path, contents)
    assert prompt_of(load_model(adapt(nemotron, german, tmp_path, num_epochs=2) / "epoch-2.pt")) == PROMPTS["auto"]


def test_a_language_without_a_prompt_is_trained_and_decoded_with_the_automatic_one(nemotron, tmp_path):
    exp = adapt(nemotron, prepare(tmp_path / "data", "sw"), tmp_path / "exp")
    assert prompt_of(open_model(exp / "epoch-1.pt", language="sw").model) == PROMPTS["auto"]
    with pytest.raises(UserError, match="no prompt for --language fi"):
        open_model(exp / "epoch-1.pt", language="fi")


def test_a_new_head_always_hears_the_automatic_prompt(nemotron, german, tmp_path):
    exp = adapt(nemotron, german, tmp_path, keep_decoder=False)
    assert prompt_of(open_model(exp / "epoch-1.pt", language="de").model) == PROMPTS["auto"]


def test_outputs_under_different_prompts_are_cached_apart(nemotron, german, tmp_path):
    plain = {"enable_spec_aug": False, "enable_musan": False, "voice_warp_bins": 0, "gain_db": 0, "equalizer_db": 0}
    for data in (german, prepare(tmp_path / "english", "en")):
        cache = {"train_encoder_layers": 0, "encoder_cache": str(tmp_path / "cache"), **plain}
        adapt(nemotron, data, tmp_path / f"exp-{data.name}", **cache)
    assert len(list((tmp_path / "cache").iterdir())) == 2
