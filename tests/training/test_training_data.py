"""A run knows what it trains on: its tokenizer, its corpus, and where that has moved."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from icefall_stable.checkpoint.contents import read_checkpoint
from icefall_stable.cli.main import main
from icefall_stable.data.preparation.vocabulary import train_tokenizer
from icefall_stable.errors import UserError
from icefall_stable.training.launch import train
from icefall_stable.training.plan import plan_run
from tests.data.corpus import WORDS, make_prepared, word_tokenizer, write_prepared
from tests.training.runs import command_flags, healthy_cuts, log_text, run

ANIMALS = dict(zip(WORDS, ("hund", "katze", "maus", "esel", "igel", "wal"), strict=True))
TOKEN_LAYER, ENCODER_LAYER = "joiner.output_linear.weight", "encoder.encoder_embed.out.weight"


def in_other_words(folder, cuts):
    """The same tones with other names, and a tokenizer of the same size."""
    cuts = [(name, " ".join(map(ANIMALS.get, text.split())), features) for name, text, features in cuts]
    return write_prepared(folder, {"train": cuts}, "de", train_tokenizer(list(ANIMALS.values()), "word", 100))


@pytest.fixture(scope="module")
def trained(tones, tmp_path_factory):
    run(tones, exp_dir := tmp_path_factory.mktemp("trained"))
    return exp_dir / "epoch-1.pt"


@pytest.fixture
def icefalls(trained, tmp_path):
    """As icefall writes one: weights and flags, with paths as objects, and no tokenizer."""
    path = tmp_path / "icefall/exp/epoch-30.pt"
    path.parent.mkdir(parents=True)
    torch.save({"model": read_checkpoint(trained)["model"], "exp_dir": Path("exp"), "batch_idx_train": 900}, path)
    return path


def kept_layers(start, data, exp_dir, **flags):
    run(data, exp_dir, init_from=start, initial_lr=0.0, max_steps=1, **flags)
    old, new = read_checkpoint(start)["model"], read_checkpoint(exp_dir / "checkpoint-1.pt")["model"]
    return [name for name in (ENCODER_LAYER, TOKEN_LAYER) if torch.equal(old[name], new[name])]


def test_fine_tuning_on_words_that_the_tokenizer_cannot_spell_is_refused_with_a_remedy_that_works(trained, tmp_path):
    german = in_other_words(tmp_path / "german", healthy_cuts(12))
    with pytest.raises(UserError, match=r"cannot spell 100% of the words .* Add --bpe-model (\S+),") as refusal:
        run(german, tmp_path / "exp", init_from=trained)
    remedy = str(refusal.value).split("--bpe-model ")[1].split(",")[0]
    assert kept_layers(trained, german, tmp_path / "exp", bpe_model=remedy) == [ENCODER_LAYER]


def test_resuming_on_texts_that_were_normalised_otherwise_is_refused(tmp_path):
    run(write_prepared(tmp_path / "data", {"train": healthy_cuts(12)}), tmp_path / "exp", max_steps=1)
    lower = [(name, text.lower(), features) for name, text, features in healthy_cuts(12)]
    with pytest.raises(UserError, match=r"cannot spell .* Prepare the data with --language en"):
        run(write_prepared(tmp_path / "data", {"train": lower}, "none"), tmp_path / "exp")


def test_icefalls_token_layers_are_kept_only_with_its_own_tokens(icefalls, tones, tmp_path):
    german = in_other_words(tmp_path / "german", healthy_cuts(12))
    assert kept_layers(icefalls, german, tmp_path / "unknown") == [ENCODER_LAYER]
    assert kept_layers(icefalls, tones, tmp_path / "told", new_token_layers=False) == [ENCODER_LAYER, TOKEN_LAYER]
    icefalls.with_name("bpe.model").write_bytes(word_tokenizer().to_bytes())
    assert kept_layers(icefalls, tones, tmp_path / "beside") == [ENCODER_LAYER, TOKEN_LAYER]
    assert kept_layers(icefalls, german, tmp_path / "new", bpe_model=german / "lang_word/bpe.model") == [ENCODER_LAYER]
    with pytest.raises(UserError, match="cannot spell"):
        run(german, tmp_path / "refused", init_from=icefalls)


def test_icefalls_run_can_be_continued(icefalls, tones):
    run(tones, icefalls.parent, start_epoch=31, num_epochs=31)
    contents = read_checkpoint(icefalls.with_name("epoch-31.pt"))
    assert (contents["cur_epoch"], contents["batch_idx_train"] > 900) == (31, True)


def test_fine_tuning_lowers_the_rate_unless_one_is_given(trained, tones, tmp_path):
    flags = {"data_dir": tones, "exp_dir": tmp_path, "init_from": trained}
    assert [plan_run(flags | more).optim.initial_lr for more in ({}, {"initial_lr": "2e-3"})] == [0.001, 0.002]


def test_a_run_goes_on_with_more_utterances_and_says_so_but_not_with_another_corpus(tmp_path):
    data, exp_dir = tmp_path / "data", tmp_path / "exp"
    run(write_prepared(data, {"train": healthy_cuts(12)}), exp_dir, max_steps=1)
    assert "data-changed" not in [one.kind for one in run(data, exp_dir, max_steps=2)]
    incidents = run(write_prepared(data, {"train": healthy_cuts(12) + healthy_cuts(3, "new")}), exp_dir, max_steps=3)
    (change,) = [one.detail for one in incidents if one.kind == "data-changed"]
    assert change == "train changed; there were 12 training utterances, and now there are 15, of which 3 are new"
    with pytest.raises(UserError, match="holds another corpus"):
        run(write_prepared(data, {"train": healthy_cuts(12, "other")}), exp_dir)


def test_a_run_whose_data_is_gone_does_not_take_an_unrelated_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run(write_prepared(tmp_path / "mine", {"train": healthy_cuts(12)}), tmp_path / "exp", max_steps=1)
    (tmp_path / "mine").rename(tmp_path / "renamed")
    make_prepared(tmp_path / "data")
    with pytest.raises(UserError, match=r"no longer in .*mine.*--data-dir"):
        plan_run({})
    assert plan_run({"data_dir": "renamed"}).data.data_dir == Path("renamed")


def test_a_run_and_its_data_go_on_after_a_move_and_decode_finds_the_data(tone_recordings, tmp_path, capsys):
    shutil.copytree(tone_recordings, tmp_path / "here/corpora/tones")
    run(tmp_path / "here/corpora/tones", tmp_path / "here/runs/first", max_steps=1)
    (tmp_path / "here").rename(tmp_path / "there")
    train(plan_run({"exp_dir": (exp_dir := tmp_path / "there/runs/first"), "device": "cpu"}))
    assert "32 utterances trained on" in log_text(exp_dir)
    assert "data-changed" not in log_text(exp_dir)
    assert main(["decode", "--exp-dir", str(exp_dir)]) == 0
    assert "test: WER" in capsys.readouterr().out


def test_decode_warns_of_test_utterances_that_were_trained_on_even_before_fine_tuning(tmp_path, caplog):
    cuts = healthy_cuts(20)
    run(write_prepared(tmp_path / "first", {"train": cuts[:10]}), tmp_path / "base")
    second = write_prepared(tmp_path / "second", {"train": cuts[10:18], "test": cuts[7:11] + cuts[18:]})
    run(second, tmp_path / "tuned", init_from=tmp_path / "base/epoch-1.pt")
    assert main(["decode", "--exp-dir", str(tmp_path / "tuned")]) == 0
    assert "test: the model was trained on 4 of its 6 utterances" in caplog.text


def test_a_repeated_data_dir_is_mentioned(tones, tmp_path, capsys):
    assert main(["train", "--data-dir", "first", *command_flags(tones, tmp_path, max_steps=1)]) == 0
    assert f"{tones} replaces first. To train on both, use --add-data" in capsys.readouterr().err


def test_an_added_corpus_gets_tokens_and_dev_scores_and_resumes_exactly(tones, tmp_path, capsys):
    cuts = [(name, " ".join(map(ANIMALS.get, text.split())), features) for name, text, features in healthy_cuts(12)]
    added = write_prepared(tmp_path / "animals/data", {"train": cuts[:8], "dev": cuts[8:10], "test": cuts[10:]}, "de")
    flags = ["--add-data", str(added), "--data-weights", "1,1"]
    assert main(["train", *command_flags(tones, tmp_path / "whole", num_epochs=2), *flags]) == 0
    assert main(["train", *command_flags(tones, tmp_path / "broken", num_epochs=2, max_steps=11), *flags]) == 0
    assert main(["train", "--exp-dir", str(tmp_path / "broken")]) == 0
    whole, broken = (read_checkpoint(tmp_path / name / "epoch-2.pt")["model"] for name in ("whole", "broken"))
    assert all(torch.equal(whole[name], broken[name]) for name in whole)
    log = log_text(tmp_path / "whole")
    assert "Epoch 2, dev: WER" in log
    assert "Epoch 2, animals/dev: WER" in log
    assert "tokens unknown" not in log
    assert main(["decode", "--exp-dir", str(tmp_path / "whole")]) == 0
    assert [line.split(":")[0] for line in capsys.readouterr().out.splitlines()] == ["test", "animals/test"]
    (scores,) = (tmp_path / "whole/greedy_search").glob("scores-animals-test-*")
    assert json.loads(scores.read_text())["utterances"] == 2
