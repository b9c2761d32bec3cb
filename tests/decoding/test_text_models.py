"""Hotwords, `train-lm` and `decode --tune` as a user meets them."""

import json
import logging
import shutil

import numpy as np
import pytest
import torch

from icefall_stable import Transcriber
from icefall_stable.checkpoint.contents import read_checkpoint, write_checkpoint
from icefall_stable.checkpoint.trained import open_model
from icefall_stable.checkpoint.tuned import read_tuned
from icefall_stable.checkpoint.typed import Checkpoint
from icefall_stable.cli.main import main
from icefall_stable.decoding import tune
from icefall_stable.decoding.recognizer import Recognizer
from icefall_stable.decoding.search.config import SearchConfig
from icefall_stable.decoding.search.weights import load_fusion, weights_of
from icefall_stable.features.fbank import compute_fbank
from tests.support.corpus import WORDS, tone_audio, word_tokenizer, write_audio, write_prepared
from tests.support.decoding import sherpa_texts, some_text

SIX, FIVE = word_tokenizer().encode("SIX FIVE")


def run(*arguments):
    return main(list(map(str, arguments)))


@pytest.fixture(scope="module")
def corpus(tone_model, tmp_path_factory):
    """A model that hears SIX and FIVE alike and prefers FIVE, with speech and text in which only SIX occurs."""
    folder, generator = tmp_path_factory.mktemp("corpus"), np.random.default_rng(0)
    contents = Checkpoint.of_model(tone_model, word_tokenizer().to_bytes(), "en").entries
    weights = contents["model"] = {name: value.clone() for name, value in contents["model"].items()}
    for name in ("decoder.embedding.weight", "joiner.output_linear.weight", "ctc_output.weight"):
        weights[name][FIVE] = weights[name][SIX]
    for name in ("joiner.output_linear.bias", "ctc_output.bias"):
        weights[name][FIVE] = weights[name][SIX] + 0.7 / torch.exp(weights[f"{name}_scale"])
    write_checkpoint(folder / "model.pt", contents)
    texts = [text for _ in range(200) if "FIVE" not in (text := some_text(generator, 3))]
    (folder / "text.txt").write_text("".join(f"{text.capitalize()}.\n" for text in texts))
    spoken = {"dev": ["ONE SIX TWO", "THREE SIX FOUR", "TWO THREE"], "test": ["THREE SIX ONE"]}
    splits = {
        name: [(text, text, compute_fbank(tone_audio(text)).numpy()) for text in own] for name, own in spoken.items()
    }
    write_prepared(folder / "data", splits | {"train": [(str(n), " ".join(WORDS[n:]), None) for n in range(6)]})
    (folder / "words.txt").write_text("Six\n")
    write_audio(folder / "a.wav", "ONE SIX TWO")
    assert (
        run("train-lm", folder / "text.txt", "--checkpoint", folder / "model.pt", "--out", folder / "lm.arpa.gz") == 0
    )
    return folder


@pytest.fixture
def checkpoint(corpus, tmp_path):
    """A copy, beside which tuning may write."""
    return shutil.copyfile(corpus / "model.pt", tmp_path / "model.pt")


@pytest.fixture
def decode(corpus, checkpoint):
    places = ["--checkpoint", checkpoint, "--exp-dir", checkpoint.parent, "--data-dir", corpus / "data"]
    return lambda *flags: run("decode", *places, "--num-workers", 0, *flags)


def test_text_alone_corrects_a_word(corpus, decode, capsys):
    for flags, wer in [
        ([], "33.33"),
        (["--hotwords", corpus / "words.txt"], "0.00"),
        (["--context-file", corpus / "words.txt", "--context-score", 0], "33.33"),
        (["--lm", corpus / "lm.arpa.gz"], "0.00"),
        (["--lm", corpus / "lm.arpa.gz", "--lm-scale", 0], "33.33"),
    ]:
        assert decode(*flags) == 0
        assert capsys.readouterr().out.startswith(f"test: WER {wer}%")


def test_weights_of_zero_leave_no_scorer(corpus):
    flags = {"hotwords": ["six"], "hotwords_score": 0, "lm": corpus / "lm.arpa.gz", "lm_scale": 0}
    config, fusion = load_fusion(SearchConfig(lodr=corpus / "lm.arpa.gz", **flags), open_model(corpus / "model.pt"))
    assert (config.beam_size, fusion.scorers, fusion.token_bonus) == (4, (), 0)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--hotwords missing.txt", "There is no file missing.txt"),
        ("--lm missing.arpa", "There is no file missing.arpa"),
        ("--lm missing.arpa --lodr-scale 0.2", "--lodr-scale needs --lodr"),
        ("--tune --decoding-method greedy_search", "--tune needs a beam"),
    ],
)
def test_mistakes_give_one_message(decode, capsys, flags, message):
    assert decode(*flags.split()) == 2
    assert message in capsys.readouterr().err


def test_tuned_weights_reach_transcribe_and_export(corpus, checkpoint, decode, capsys, caplog, monkeypatch):
    caplog.set_level(logging.INFO)
    encoded, encode, lm = [], Recognizer.encode, corpus / "lm.arpa.gz"
    monkeypatch.setattr(Recognizer, "encode", lambda self, batch: encoded.extend(batch) or encode(self, batch))
    monkeypatch.setitem(tune._AXES, "lm_scale", tune._AXES["lm_scale"]._replace(start=0.0))
    assert decode("--tune", "--lm", lm, "--lodr-scale", 0.05, "--beam-size", 4) == 0
    assert capsys.readouterr().out.startswith("test: WER 0.00%")
    assert len(encoded) == 4
    stored = json.loads((checkpoint.parent / "tuned-search.json").read_text())["with_lm"]
    assert stored["dev_wer"] == 0
    assert stored["weights"]["lm_scale"] > 0.05

    assert run("export", "--checkpoint", checkpoint, "--onnx", "false") == 0
    for path in (checkpoint, checkpoint.parent / "export/pretrained.pt"):
        trained = open_model(path)
        config, fusion = load_fusion(SearchConfig(lm=lm), trained)
        assert (weights_of(config), config.lodr) == (stored["weights"], path.with_name("tuned-lodr.arpa"))
        assert [weight for _, weight in fusion.scorers] == [config.lm_scale, -0.05]
    own, _ = load_fusion(SearchConfig(lm=lm, lm_scale=1.0), trained)
    assert (own.lm_scale, own.lodr, own.token_bonus) == (1.0, None, 1.32)
    assert load_fusion(SearchConfig(lm=lm, use_tuned=False), trained)[0].lm_scale == 0.3
    assert not load_fusion(SearchConfig("modified_beam_search"), trained)[1]
    assert weights_of(Transcriber(path, lm=lm)._recognizer.searcher.config) == stored["weights"]


def test_no_weight_is_tuned_on_a_guess(checkpoint, tmp_path, caplog):
    features = compute_fbank(tone_audio("ONE TWO")).numpy()
    cuts = [("sure", "One, two.", features), ("guess", "extension 1234", features)]
    flags = "--data-dir", write_prepared(tmp_path / "data", {"dev": cuts, "test": cuts}, "none"), "--exp-dir", tmp_path
    assert run("decode", "--checkpoint", checkpoint, "--tune", "--beam-size", 2, *flags) == 0
    assert "tuning on 1 utterances, without 1" in caplog.text and "from 0.00% to 0.00%" in caplog.text


def test_tuned_weights_serve_only_their_own_model_and_lm_and_no_run_loses_anothers(
    corpus, checkpoint, decode, monkeypatch, caplog
):
    lm, descend = corpus / "lm.arpa.gz", tune.descend

    def overtaken(cost, axes):
        monkeypatch.setattr(tune, "descend", descend)
        assert decode("--tune", "--beam-size", 2) == 0
        return {name: axis.start for name, axis in axes.items()} | {"lm_scale": 0.17}

    monkeypatch.setattr(tune, "descend", overtaken)
    assert decode("--tune", "--lm", lm, "--beam-size", 2) == 0
    assert read_tuned(trained := open_model(checkpoint)).keys() == {"with_lm", "without_lm"}
    assert load_fusion(SearchConfig(lm=lm), trained)[0].lm_scale == 0.17
    other_lm = checkpoint.with_name("lm.arpa.gz")
    other_lm.write_bytes(lm.read_bytes()[:4] + b"time" + lm.read_bytes()[8:])  # of the same size
    assert load_fusion(SearchConfig(lm=other_lm), trained)[0].lm_scale == 0.3 and "another language" in caplog.text

    export = ["export", "--checkpoint", checkpoint, "--onnx", "false"]
    assert run(*export) == 0 and len(read_tuned(open_model(checkpoint.parent / "export"))) == 2
    contents = read_checkpoint(checkpoint)
    contents["model"]["joiner.output_linear.bias"] += 0.01
    write_checkpoint(checkpoint, contents)
    assert load_fusion(SearchConfig(lm=lm), open_model(checkpoint))[0].lm_scale == 0.3
    assert run(*export) == 0 and not list(checkpoint.parent.glob("export/tuned-*"))


def test_tuning_scores_as_decoding_does_when_the_model_writes_in_another_style(checkpoint, decode, capsys):
    assert decode("--tune", "--language", "fr", "--splits", "dev") == 0  # lower case, where the model writes capitals
    tuned = json.loads(checkpoint.with_name("tuned-search.json").read_text())["without_lm"]
    assert tuned["dev_wer"] < 50
    assert capsys.readouterr().out.startswith(f"dev: WER {tuned['dev_wer']:.2f}%")


def test_a_score_is_not_tuned_on_hotwords_that_the_dev_set_lacks(corpus, checkpoint, decode, caplog):
    assert decode("--tune", "--hotwords", corpus / "words.txt", "--beam-size", 4) == 0
    assert "Only 2 dev utterance(s) hold a hotword" in caplog.text
    (stored := checkpoint.with_name("tuned-search.json")).write_text(stored.read_text().replace("1.5", '"high"'))
    assert decode("--hotwords", corpus / "words.txt") == 2


def test_descent_crosses_a_bump_and_keeps_within_bounds():
    axes = {"x": tune.Axis(0, 1, -9, 9), "y": tune.Axis(0, 0.5, -1, 1)}
    found = tune.descend(lambda at: (abs(at["x"] - 6) + 5 * (at["x"] == 1), at["y"]), axes)
    assert found == {"x": 6, "y": -1}


def test_transcribe_with_hotwords_and_nbest(corpus, capsys):
    assert Transcriber(corpus / "model.pt", hotwords=["six"]).transcribe(corpus / "a.wav").text == "ONE SIX TWO"
    assert run("transcribe", corpus / "a.wav", "--checkpoint", corpus / "model.pt", "--json", "--nbest", 2) == 0
    result = json.loads(capsys.readouterr().out)
    ((first, second),) = (segment["alternatives"] for segment in result["nbest"])
    assert (result["text"], first["text"], second["text"]) == ("ONE FIVE TWO", "ONE FIVE TWO", "ONE SIX TWO")
    assert first["score"] == pytest.approx(first["log_prob"] / 5, abs=1e-3)
    assert first["score"] > second["score"]


def test_sherpa_onnx_spells_its_hotwords_with_the_exported_vocabulary(corpus, checkpoint):
    pytest.importorskip("sherpa_onnx")
    pytest.importorskip("onnxruntime")
    assert run("export", "--checkpoint", checkpoint, "--int8", "false") == 0
    folder, clips = checkpoint.parent / "export", [tone_audio("ONE SIX TWO")]
    (words := folder / "words.txt").write_text("SIX :2\n")
    options = {"decoding_method": "modified_beam_search", "model_type": ""}
    assert sherpa_texts(folder, "model", clips, **options) == ["ONE FIVE TWO"]
    options |= {"hotwords_file": str(words), "modeling_unit": "bpe", "bpe_vocab": str(folder / "bpe.vocab")}
    assert sherpa_texts(folder, "model", clips, **options) == ["ONE SIX TWO"]
