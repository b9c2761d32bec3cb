"""A run knows what it trains on: its tokenizer, its corpus, and where that has moved."""

import json
import multiprocessing
import re
import shutil
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch

from icefall_stable.checkpoint.contents import read_checkpoint
from icefall_stable.checkpoint.training_data import TrainingData
from icefall_stable.cli.main import main
from icefall_stable.common.locks import lock_for_preparing
from icefall_stable.data.config import CorpusConfig
from icefall_stable.data.prepared import PreparedData
from icefall_stable.errors import UserError
from icefall_stable.text.vocabulary import train_tokenizer
from icefall_stable.training.build import shared_by_ranks
from icefall_stable.training.launch import train
from icefall_stable.training.plan import plan_run
from icefall_stable.training.state.initial import check_tokenizer_spells
from tests.support.corpus import WORDS, make_prepared, read_split, word_tokenizer, write_audio, write_prepared
from tests.support.runs import command_flags, healthy_cuts, log_text, run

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


def test_a_tokenizer_may_miss_one_word_in_a_hundred_and_says_which(tmp_path, caplog):
    def check(count):
        cuts = [(str(number), "ONE TWO THREE " + ("TEN" if number < count else "SIX"), None) for number in range(50)]
        data = PreparedData(CorpusConfig(write_prepared(tmp_path / str(count), {"train": cuts})))
        check_tokenizer_spells(data, word_tokenizer(), Mock(path=None))

    check(2)
    assert "cannot spell 2 of 200 words" in caplog.text and "such as TEN" in caplog.text
    with pytest.raises(UserError, match=r"cannot spell 2% of the words .* such as TEN"):
        check(3)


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
    assert plan_run({"data_dir": "renamed"}).corpus.data_dir == Path("renamed")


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


def test_a_fine_tuned_run_whose_data_is_gone_takes_neither_its_base_corpus_nor_a_sample(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run(write_prepared(tmp_path / "data", {"train": healthy_cuts(12, "base")}), tmp_path / "base", max_steps=1)
    mine = write_prepared(tmp_path / "mine", {"train": healthy_cuts(12)})
    run(mine, tmp_path / "exp", max_steps=1, init_from=tmp_path / "base/checkpoint-1.pt")
    mine.rename(tmp_path / "renamed")
    for cuts in (healthy_cuts(12, "base"), healthy_cuts(3)):
        write_prepared(tmp_path / "data", {"train": cuts})
        with pytest.raises(UserError, match="no longer in"):
            plan_run({})
    with pytest.raises(UserError, match="holds another corpus"):
        run(write_prepared(mine, {"train": healthy_cuts(12, "base")}), tmp_path / "exp")


def test_a_fine_tuned_run_without_a_record_takes_only_data_that_moved_along(trained, tmp_path, monkeypatch, caplog):
    here, there = tmp_path / "here", tmp_path / "there"
    run(write_prepared(here / "mine", {"train": healthy_cuts(12)}), here / "exp", max_steps=1, init_from=trained)
    contents = read_checkpoint(here / "exp/checkpoint-1.pt")
    del contents["training_data"]
    torch.save(contents, here / "exp/checkpoint-1.pt")
    monkeypatch.chdir(here.rename(there))
    make_prepared(there / "data")
    assert plan_run({}).corpus.data_dir == there / "mine"
    assert "by its place alone" in caplog.text
    shutil.rmtree(there / "mine")
    with pytest.raises(UserError, match="no longer in"):
        plan_run({})


def test_each_added_corpus_is_known_by_itself(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    small, large, other = (
        write_prepared(tmp_path / name, {"train": healthy_cuts(count, name)})
        for name, count in (("data", 4), ("large", 20), ("other", 20))
    )
    run(small, tmp_path / "exp", max_steps=1, add_data=[large])
    assert "data-changed" in [one.kind for one in run(small, tmp_path / "exp", max_steps=2, add_data=[other])]
    with pytest.raises(UserError, match=r"data/fbank now holds another corpus"):
        run(write_prepared(small, {"train": healthy_cuts(4, "new")}), tmp_path / "exp")
    write_prepared(small, {"train": healthy_cuts(4, "data")})
    shutil.rmtree(other)
    with pytest.raises(UserError, match=r"no longer in .*other.* with --add-data"):
        plan_run({})


def test_a_run_may_go_on_with_other_splits_of_its_folder(tmp_path):
    data = write_prepared(tmp_path / "data", {"S": healthy_cuts(8), "L": healthy_cuts(12, "more")})
    run(data, tmp_path / "exp", max_steps=1, subset="S")
    (change,) = [one for one in run(data, tmp_path / "exp", max_steps=2, subset="L") if one.kind == "data-changed"]
    assert "now there are 12, of which 12 are new" in change.detail


def test_excluded_utterances_are_not_heard_and_a_changed_list_is_an_incident(tmp_path, caplog):
    cuts, listed = healthy_cuts(12), tmp_path / "list"
    data = write_prepared(tmp_path / "data", {"train": cuts, "dev": cuts[:2]})
    listed.write_text("good-0\ngood-1\n")
    run(data, tmp_path / "exp", exclude=listed)
    assert "are trained on" not in caplog.text
    listed.write_text("good-0\n")
    (change,) = [one for one in run(data, tmp_path / "exp", num_epochs=2) if one.kind == "data-changed"]
    assert change.detail.startswith("--exclude changed; there were 10 training utterances, and now there are 11")
    assert "1 of the 2 utterances of dev are trained on" in caplog.text
    listed.unlink()
    with pytest.raises(UserError, match="Say with --exclude where it is now"):
        run(data, tmp_path / "exp", num_epochs=3)


def test_the_tokenizer_of_an_unrelated_data_dir_is_no_excuse(tones, tmp_path):
    german = in_other_words(tmp_path / "german", healthy_cuts(12))
    with pytest.raises(UserError, match=r"cannot spell 100% .* Give --bpe-model"):
        run(tones, tmp_path / "exp", manifest_dir=(german / "fbank").rename(german / "manifests"))


def test_fine_tuning_on_two_languages_gets_tokens_for_both(trained, tones, tmp_path):
    added = [in_other_words(tmp_path / "german", healthy_cuts(12))]
    with pytest.raises(UserError, match="Add --new-token-layers true"):
        run(tones, tmp_path / "exp", init_from=trained, add_data=added)
    assert kept_layers(trained, tones, tmp_path / "exp", add_data=added, new_token_layers=True) == [ENCODER_LAYER]


def test_new_tokens_leave_no_untrained_ctc_head(tones, tmp_path):
    run(tones, tmp_path / "base", max_steps=1, ctc_loss_scale=0.5)
    run(tones, tmp_path / "exp", max_steps=1, init_from=tmp_path / "base/checkpoint-1.pt", new_token_layers=True)
    assert not read_checkpoint(tmp_path / "exp/checkpoint-1.pt")["model_config"]["ctc_head"]


def test_ranks_would_notice_other_tokens_texts_or_dev_sets_of_the_same_size(tmp_path):
    def shared(name, train, dev, tokenizer=None):
        data = PreparedData(
            CorpusConfig(write_prepared(tmp_path / name, {"train": train, "dev": dev}, "en", tokenizer))
        )
        return shared_by_ranks(data, data.tokenizer, TrainingData.of(data, b"", None)).items()

    cuts, animals = healthy_cuts(6), train_tokenizer(list(ANIMALS.values()), "word", 100)
    first = shared("first", cuts[:4], cuts[4:])
    others = [(cuts[:4], cuts[4:]), (cuts[:4], cuts[4:], animals), (cuts[3::-1], cuts[4:]), (cuts[:4], cuts[:2])]
    differences = [[name for name, _ in shared(str(n), *other) - first] for n, other in enumerate(others)]
    assert differences == [[], ["the tokenizer"], ["the training utterances"], ["the dev sets"]]


def test_a_run_keeps_prepare_out_of_its_folder(tones, tmp_path):
    def try_to_prepare():
        with pytest.raises(UserError, match="A run is using"), lock_for_preparing(tones, replaces_manifests=True):
            pass

    def adapt(trainer):
        process.start()  # a process cannot be kept out by its own lock
        process.join()

    process = multiprocessing.get_context("fork").Process(target=try_to_prepare)
    run(tones, tmp_path, max_steps=1, adapt=adapt)
    assert process.exitcode == 0


def test_a_grown_table_keeps_its_test_set_and_decode_warns_where_it_was_split_anew(tmp_path, caplog):
    def prepare(count, folder, *more):
        rows = [f"{write_audio(tmp_path / f'{n}.wav', 'ONE', seed=n).name},ONE" for n in range(count)]
        (tmp_path / "all.csv").write_text("\n".join(["audio,text", *rows]))
        flags = ["--token-type", "word", "--perturb-speed", "0", "--num-jobs", "1", "--stop-stage", "5"]
        assert main(["prepare", str(tmp_path / "all.csv"), "--data-dir", str(folder), *flags, *more]) == 0
        return folder

    def warning(*flags):
        caplog.clear()
        assert main(["decode", "--exp-dir", str(tmp_path / "exp"), *map(str, flags)]) == 0
        return re.findall(r"trained on (\d+) of its (\d+)", caplog.text)

    run(data := prepare(160, tmp_path / "data"), tmp_path / "exp", max_steps=1)
    heard, tested = read_split(data, "train").keys(), read_split(data, "test").keys()
    assert tested < read_split(prepare(200, data), "test").keys()
    assert warning() == []
    drawn = read_split(prepare(200, tmp_path / "new", "--held-out-share", "0.1"), "test").keys()
    assert warning("--data-dir", tmp_path / "new") == [(str(len(drawn & heard)), str(len(drawn)))]
    rows = [f"other-{n},{n}.wav,TWO" for n in range(20)]  # only the sound is the same
    (tmp_path / "some.csv").write_text("\n".join(["id,audio,text", *rows]))
    assert warning(tmp_path / "some.csv") == [(str(len(heard & set(map(str, range(20))))), "20")]


def test_an_empty_dev_set_makes_no_epoch_the_best(tmp_path):
    run(write_prepared(tmp_path / "data", {"train": healthy_cuts(4), "dev": []}), tmp_path / "exp")
    assert "dev has no words" in log_text(tmp_path / "exp")
    assert not (tmp_path / "exp/best-valid-wer.pt").exists()


def test_the_best_epoch_counts_until_the_dev_set_changes(tmp_path):
    def best(epochs, train, dev):
        run(
            write_prepared(tmp_path / "data", {"train": train, "dev": dev}), tmp_path, num_epochs=epochs, initial_lr=0.0
        )
        return read_checkpoint(tmp_path / "best-valid-wer.pt")["cur_epoch"]

    cuts = healthy_cuts(8)
    assert [best(1, cuts[:4], cuts[6:]), best(2, cuts[:5], cuts[6:]), best(3, cuts[:5], cuts[7:])] == [1, 1, 3]
    assert read_checkpoint(tmp_path / "best-valid-loss.pt")["cur_epoch"] == 3


def test_corpora_in_different_cases_get_a_warning(tones, tmp_path):
    cuts = [(name, text.capitalize(), features) for name, text, features in healthy_cuts(8)]
    other = write_prepared(tmp_path / "other", {"train": cuts}, language="none")
    run(tones, tmp_path / "exp", add_data=[other], max_steps=1)
    assert "in mixed case. Prepare both with one --language" in log_text(tmp_path / "exp")


def test_an_export_knows_what_it_was_trained_on_but_names_no_folder(trained, tones, tmp_path, caplog):
    assert main(["export", "--checkpoint", str(trained), "--out-dir", str(tmp_path), "--onnx", "false"]) == 0
    flags = ["--checkpoint", tmp_path / "pretrained.pt", "--data-dir", tones, "--exp-dir", tmp_path]
    assert main(["decode", *map(str, flags), "--splits", "train"]) == 0
    assert "trained on 24 of its 24" in caplog.text
    assert tones.name.encode() not in (tmp_path / "pretrained.pt").read_bytes()
