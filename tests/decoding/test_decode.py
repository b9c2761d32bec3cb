import json
import math

import numpy as np
import pytest
import torch

from icefall_stable.checkpoint.averaging import CheckpointChoice
from icefall_stable.checkpoint.contents import read_checkpoint, write_checkpoint
from icefall_stable.cli.main import main
from icefall_stable.data.config import CorpusConfig
from icefall_stable.decoding.decode import DecodeConfig, decode
from icefall_stable.decoding.recognizer import Recognizer
from icefall_stable.features.fbank import compute_fbank
from icefall_stable.text.vocabulary import train_tokenizer
from tests.support.corpus import tone_audio, word_tokenizer, write_audio, write_prepared
from tests.support.decoding import some_text


def cut(cut_id, text, spoken=None):
    return cut_id, text, compute_fbank(tone_audio(spoken or text)).numpy()


@pytest.fixture
def exp_dir(tone_checkpoint, tmp_path):
    contents = read_checkpoint(tone_checkpoint)
    for epoch in (1, 2):
        running = {"model_avg": contents["model"], "batch_idx_train": 100 * epoch, "average_period": 100}
        write_checkpoint(tmp_path / "exp" / f"epoch-{epoch}.pt", contents | running)
    return tmp_path / "exp"


@pytest.fixture
def run(exp_dir, tmp_path):
    splits = {"test": [cut("b", "ONE TWO THREE"), cut("a", "SIX FIVE", "SIX FOUR")], "dev": [cut("c", "TWO ONE")]}
    data_dir = write_prepared(tmp_path / "data", splits)
    return lambda *flags: main(["decode", "--exp-dir", str(exp_dir), "--data-dir", str(data_dir), *map(str, flags)])


def decode_cuts(cuts, exp_dir):
    data = CorpusConfig(data_dir=write_prepared(exp_dir / "data", {"test": cuts}, "none", word_tokenizer()))
    return decode(DecodeConfig(checkpoints=CheckpointChoice(exp_dir), corpus=data))["test"]


@pytest.mark.parametrize(
    ("method", "part", "key"),
    [
        ("greedy_search", "context-2-max-sym-per-frame-1", "greedy_search"),
        ("beam_search", "beam_search-beam-size-4", "beam_size_4"),
        ("modified_beam_search", "modified_beam_search-beam-size-4", "beam_size_4"),
        ("fast_beam_search", "beam-20.0-max-contexts-8-max-states-64", "beam_20.0_max_contexts_8_max_states_64"),
        ("ctc_greedy_search", "ctc_greedy_search", "ctc_greedy_search"),
    ],
)
def test_each_method_writes_icefalls_files(run, exp_dir, capsys, method, part, key):
    assert run("--decoding-method", method) == 0
    assert capsys.readouterr().out.startswith("test: WER 20.00% [0.00, 50.00], CER 16.67% [")
    folder, suffix = exp_dir / method, f"epoch-2-avg-1-{part}-use-averaged-model"
    assert (folder / f"wer-summary-test-{suffix}.txt").read_text() == f"settings\tWER\n{key}\t20.0\n"
    assert "a:\thyp=['SIX', 'FOUR']\n" in (folder / f"recogs-test-{suffix}.txt").read_text()
    assert "a:\tSIX (FIVE->FOUR)\n" in (folder / f"errs-test-{suffix}.txt").read_text()
    assert "WER 20.00%" in next(folder.glob(f"log-decode-{suffix}-*")).read_text()
    scores = json.loads((folder / f"scores-test-{suffix}.json").read_text())
    assert scores["model"]["sources"] == ["epoch-1.pt", "epoch-2.pt"]


def test_an_utterance_that_ends_in_speech_is_heard_as_transcribe_hears_it(exp_dir, monkeypatch):
    real, lengths = Recognizer.recognize, []
    monkeypatch.setattr(Recognizer, "recognize", lambda self, all: lengths.extend(map(len, all)) or real(self, all))
    clipped, whole = (compute_fbank(tone_audio("TWO SIX")[:end]).numpy() for end in (-5600, None))
    assert decode_cuts([("a", "TWO SIX", clipped), ("b", "TWO SIX", whole)], exp_dir).wer == 0
    assert sorted(lengths) == sorted([len(clipped) + 30, len(whole)])


def test_icefalls_flags_and_other_splits(run, exp_dir, capsys):
    flags = "--epoch 2 --avg 2 --use-averaged-model 0 --max-duration 600 --context-size 2 --nhead 2 --num-paths 200"
    assert run(*flags.split(), "--splits", "dev,test", "--blank-penalty", 0.5) == 0
    assert [line[:15] for line in capsys.readouterr().out.splitlines()] == ["dev: WER 0.00% ", "test: WER 20.00"]
    assert (
        exp_dir / "greedy_search/errs-dev-epoch-2-avg-2-context-2-max-sym-per-frame-1-blank-penalty-0.5.txt"
    ).exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--splits tset", "no split named tset. Give --splits from: dev, test"),
        ("--encoder-dim 512", "--encoder-dim is 512, but"),
        ("--checkpoint x.pt --avg 3", "do not apply"),
        ("--checkpoint x.pt", "x.pt does not exist"),
        ("--beam-size 0", "--beam-size must be at least 1"),
        ("--device tpu", "--device tpu cannot be used"),
    ],
)
def test_mistakes_give_one_message_and_no_files(run, exp_dir, capsys, flags, message):
    assert run(*flags.split()) == 2
    assert message in capsys.readouterr().err
    assert not (exp_dir / "greedy_search").exists()


def test_the_tokenizer_for_icefalls_checkpoint(run, tone_model, tmp_path, capsys):
    torch.save({"model": tone_model.state_dict()}, checkpoint := tmp_path / "pretrained.pt")
    assert run("--checkpoint", checkpoint) == 0
    out, err = capsys.readouterr()
    assert "WER 20.00%" in out
    assert "using the prepared data's" in err

    (other := tmp_path / "other.model").write_bytes(train_tokenizer(["A", "B"], "word", 100).to_bytes())
    assert run("--checkpoint", checkpoint, "--bpe-model", other) == 2
    assert "has 5 tokens, but" in capsys.readouterr().err
    assert run("--bpe-model", other) == 0
    assert "using its own" in capsys.readouterr().err

    transcribe = ["transcribe", "--checkpoint", str(checkpoint), str(write_audio(tmp_path / "a.wav", "SIX TWO"))]
    assert main(transcribe) == 2
    assert "holds no tokenizer" in capsys.readouterr().err
    assert main([*transcribe, "--tokens", str(tmp_path / "data/lang_word/tokens.txt")]) == 0
    assert capsys.readouterr().out == "SIX TWO\n"


def test_bad_utterances_are_named_and_count_as_deletions(exp_dir, caplog):
    spoiled = cut("nan", "ONE TWO")
    spoiled[2][30, 7] = math.nan
    cuts = [cut("good", "ONE TWO"), spoiled, ("lost", "SIX TWO ONE", None), ("short", "ONE", np.zeros((5, 80)))]
    score = decode_cuts(cuts, exp_dir)
    assert dict(zip(score.cut_ids, score.word_errors, strict=True)) == {"good": 0, "lost": 3, "nan": 2, "short": 1}
    assert score.wer == 75
    assert list(score.failures) == ["lost", "nan"]
    assert "2 utterance(s) could not be decoded" in caplog.text
    assert "nan (its features are not finite)" in caplog.text
    assert "give empty text: short" in caplog.text


def test_a_model_that_gives_nan_is_not_mistaken_for_a_silent_one(exp_dir):
    contents = read_checkpoint(exp_dir / "epoch-2.pt")
    contents["model_avg"]["joiner.decoder_proj.weight"][0, 0] = math.nan
    write_checkpoint(exp_dir / "epoch-2.pt", contents)
    assert "not finite" in decode_cuts([cut("a", "ONE")], exp_dir).failures["a"]


def test_references_are_normalised_as_in_training(exp_dir):
    assert decode_cuts([cut("a", "One, 2; three!", "ONE TWO THREE")], exp_dir).wer == 0


def test_a_reference_beyond_the_searchs_reach_is_named(exp_dir, caplog):
    decode_cuts([cut("slow", "ONE"), cut("fast", "ONE TWO " * 20, "ONE")], exp_dir)
    (warning,) = (message for message in caplog.messages if "more tokens than this search can emit" in message)
    assert warning.endswith(": fast")


def test_a_very_long_utterance_is_decoded_in_pieces(exp_dir, caplog):
    text = some_text(np.random.default_rng(0), 120)
    words = text.split()
    quiet = np.random.default_rng(0).normal(0, 1e-3, 8000)
    samples = np.concatenate([x for n in range(0, 120, 3) for x in (tone_audio(" ".join(words[n : n + 3])), quiet)])
    assert decode_cuts([("long", text, compute_fbank(samples).numpy())], exp_dir).wer == 0
    assert "were cut at pauses: long" in caplog.text
