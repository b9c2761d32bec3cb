"""A run's folder hands back the best model on dev, and the one that the run was given is a candidate."""

import json
import shutil
import signal
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest

from icefall_stable.checkpoint.outcome import AVERAGE, EPOCH, START, read_outcome, write_outcome
from icefall_stable.checkpoint.trained import open_model
from icefall_stable.checkpoint.typed import Checkpoint
from icefall_stable.cli.main import main
from icefall_stable.decoding.scoring.rates import Result, score_results
from icefall_stable.errors import Interrupted, UserError
from icefall_stable.features.fbank import compute_fbank
from icefall_stable.training.choice import Chooser, Scored, decide, measure_for
from icefall_stable.training.launch import train
from icefall_stable.training.plan import plan_run
from icefall_stable.training.trainer import TrainingStopped
from tests.support.corpus import tone_audio, word_tokenizer, write_prepared
from tests.support.decoding import some_text
from tests.support.runs import after_each_step, flat_weights, log_text


def scored(kind, errors, words=10):
    results = [Result(f"u{n:03}", "A " * words, "A " * (words - count)) for n, count in enumerate(errors)]
    return Scored.of({"dev": score_results(results)}, kind, kind)


@pytest.mark.parametrize(
    ("start", "average", "epoch", "winner"),
    [
        ([2] * 20, [2] * 20, [2] * 20, START),  # a tie
        ([2] * 20, [2] * 20, [1] * 4 + [2] * 16, START),  # four utterances may be luck
        ([2] * 20, [2] * 20, [0] * 10 + [3] * 10, START),
        ([9] + [0] * 19, [0] * 20, [0] * 20, START),  # and so may one, however much it gains
        ([2] * 20, [1] * 20, [0] + [1] * 19, AVERAGE),
        ([2] * 20, [1] * 20, [0] * 4 + [1] * 16, EPOCH),
        ([2] * 20, [3] * 20, [1] * 20, EPOCH),
        ([5] * 3, [1] * 3, [1] * 3, AVERAGE),  # all that three utterances can show
        ([2], [1], [1], START),
        ([1] * 3, [0] * 3, [0] * 3, START),
        ([10], [1], [1], AVERAGE),
        (None, [2] * 20, [2] * 20, AVERAGE),
        (None, [5] * 20, [2] * 20, EPOCH),
    ],
)
def test_a_candidate_wins_only_by_more_than_noise(start, average, epoch, winner):
    chosen, _ = decide(start and scored(START, start), [scored(AVERAGE, average), scored(EPOCH, epoch)], "wer")
    assert chosen.kind == winner


def test_of_equal_models_the_luckiest_seldom_replaces_the_start():
    generator = np.random.default_rng(0)
    wins = 0
    for _ in range(10):
        start, average, *epochs = (generator.binomial(10, 0.1, 30).tolist() for _ in range(7))
        trained = [scored(AVERAGE, average), scored(EPOCH, min(epochs, key=sum))]
        wins += decide(scored(START, start), trained, "wer")[0].kind != START
    assert wins <= 1  # the lowest rate alone would replace it six times in seven


def test_utterances_that_the_start_could_not_decode_are_no_gain():
    results = [Result(f"u{n:03}", "A " * 10, "" if n < 10 else "A " * 10, "no memory" * (n < 10)) for n in range(20)]
    start = Scored.of({"dev": score_results(results)}, START, START)
    assert decide(start, [scored(AVERAGE, [1] * 20)], "wer")[0] is start
    assert decide(scored(START, [10] * 10 + [0] * 10), [scored(AVERAGE, [1] * 20)], "wer")[0].kind == AVERAGE


@pytest.mark.parametrize(
    ("gains", "stops_after"),
    [
        ([-1, -2, -3], 2),
        ([-3, -2, -1, -2], 4),  # not while it is catching up
        ([1, -1, -2, -3], 3),  # one word's lead was luck
        ([2, 1, 1, 1], None),  # a small gain that lasts may grow
        ([15, -1, -2, -3], None),
    ],
)
def test_a_run_stops_once_it_is_behind_and_has_never_been_clearly_ahead(gains, stops_after):
    chooser = Chooser(Mock(config=Mock(early_stop_patience=None, num_epochs=6)), Mock(), Mock(), Mock())
    chooser.given, chooser.scored = Mock(is_trained_on=True), {"start": scored(START, [2] * 20)}
    stops = []
    for epoch, gain in enumerate(gains, start=1):
        errors = [2 - np.sign(gain) * (n < abs(gain)) for n in range(20)]
        results = [Result(f"u{n:03}", "A " * 10, "A " * (10 - count)) for n, count in enumerate(errors)]
        chooser.note_epoch(epoch, {"dev": score_results(results)})
        stops += [epoch] * bool(chooser.reason_to_stop(epoch))
    assert min(stops, default=None) == stops_after


def test_the_best_epoch_is_found_by_characters_while_all_words_are_wrong():
    chooser = Chooser(Mock(), Mock(), Mock(), Mock())
    for epoch, heard in enumerate(["", "ABCX EFGX Y", "AXXX EXXX"], start=1):
        chooser.note_epoch(epoch, {"dev": score_results([Result("u", "ABCD EFGH", heard)])})
    assert (chooser.scored["best"].epoch, chooser.scored["last"].epoch) == (2, 3)


def test_characters_decide_where_nearly_all_words_are_wrong():
    assert measure_for(scored(START, [10]), scored(EPOCH, [9])) == "cer"
    assert measure_for(scored(START, [10]), scored(EPOCH, [8])) == "wer"


@pytest.fixture(scope="module")
def corpora(tmp_path_factory):
    generator = np.random.default_rng(0)
    texts = [some_text(generator, 3) for _ in range(32)]
    cuts = [(f"u{n}", text, compute_fbank(tone_audio(text, seed=n)).numpy()) for n, text in enumerate(texts)]
    cuts, dev = cuts[:20], cuts[20:]
    shuffled = [(name, other[1], features) for (name, _, features), other in zip(cuts, cuts[1:] + cuts, strict=False)]
    return {
        name: write_prepared(tmp_path_factory.mktemp(name), {"train": train, "dev": dev, "test": dev})
        for name, train in (("right", cuts), ("shuffled", shuffled))
    }


def tune(data, exp_dir, start, adapt=None, **flags):
    quick = {"device": "cpu", "max_duration": 5.0, "tensorboard": False, "bpe_model": None, "num_epochs": 6}
    train(plan_run({**quick, "data_dir": data, "exp_dir": exp_dir, "init_from": start, **flags}), adapt)


def assert_hands_back(exp_dir, start):
    assert read_outcome(exp_dir).chosen == START
    assert flat_weights(open_model(exp_dir).model.state_dict()).equal(flat_weights(Checkpoint.read(start).weights))


def test_a_run_on_shuffled_labels_stops_early_and_hands_back_its_start(corpora, tone_checkpoint, tmp_path, capsys):
    exp, start = tmp_path / "exp", shutil.copy(tone_checkpoint, tmp_path / "given.pt")
    tune(corpora["shuffled"], exp, start, initial_lr=0.003)
    assert not (exp / "epoch-6.pt").exists() and "has clearly improved on the starting model's dev WER" in log_text(exp)
    assert "a significant loss" in log_text(exp) and "Training has gained nothing" in log_text(exp)
    start.unlink()  # the folder has its own copy
    assert_hands_back(exp, tone_checkpoint)
    assert open_model(exp, avg=1).name.endswith("avg-1")

    before = read_outcome(exp).candidate(START).rate
    assert main(["decode", "--exp-dir", str(exp), "--splits", "dev"]) == 0
    assert f"dev: WER {before:.2f}%" in capsys.readouterr().out
    assert main(["inspect", str(exp)]) == 0
    assert f"Dev WER before training {before:.2f}%, after" in capsys.readouterr().out
    assert main(["inspect", str(exp), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["outcome"]["change"]["significant"]
    assert main(["export", "--exp-dir", str(exp), "--onnx", "false"]) == 0
    exported = open_model(exp / "export").model.state_dict()
    assert flat_weights(exported).equal(flat_weights(Checkpoint.read(tone_checkpoint).weights))


@pytest.mark.parametrize("guard", [{"guard": False}, {"max_rollbacks": 0}])
def test_a_run_at_a_hundred_times_the_rate_hands_back_its_start(corpora, tone_checkpoint, tmp_path, guard):
    if "guard" in guard:
        tune(corpora["right"], tmp_path, tone_checkpoint, initial_lr=0.1, **guard)
    else:
        with pytest.raises(TrainingStopped):
            tune(corpora["right"], tmp_path, tone_checkpoint, initial_lr=10.0, patience=2, **guard)
    assert_hands_back(tmp_path, tone_checkpoint)
    assert "export use the starting model" in log_text(tmp_path)


def test_a_run_without_a_dev_set_says_first_and_last_that_it_is_unchecked(tone_checkpoint, tmp_path):
    cuts = [("u", "ONE TWO", compute_fbank(tone_audio("ONE TWO")).numpy())]
    tune(write_prepared(tmp_path / "data", {"train": cuts}), tmp_path / "exp", tone_checkpoint, max_steps=1)
    before, after = log_text(tmp_path / "exp").split("Done after")
    assert "may be worse" in before and "may be worse" in after


def test_an_interrupted_run_hands_back_what_was_scored_and_a_finished_one_its_gain(corpora, tone_model, tmp_path):
    deaf = Checkpoint.of_model(tone_model, word_tokenizer().to_bytes(), "en")
    deaf.stored_weights["joiner.output_linear.bias"] = deaf.weights["joiner.output_linear.bias"].clone()
    deaf.stored_weights["joiner.output_linear.bias"][0] += 12 / tone_model.joiner.output_linear.bias_scale.exp().item()
    deaf.write(start := tmp_path / "deaf.pt")
    exp, flags = tmp_path / "exp", {"num_epochs": 4, "initial_lr": 0.003}
    with pytest.raises(Interrupted):
        tune(corpora["right"], exp, start, after_each_step(lambda *_: signal.raise_signal(signal.SIGTERM)), **flags)
    assert_hands_back(exp, start)
    assert not read_outcome(exp).finished and "No epoch has been scored yet" in log_text(exp)

    tune(corpora["right"], exp, start, **flags)
    outcome = read_outcome(exp)
    assert log_text(exp).count("Scoring the starting model") == 1
    assert outcome.finished and outcome.chosen != START and outcome.change.significant
    assert outcome.candidate(outcome.chosen).rate < outcome.candidate(START).rate / 2
    assert open_model(exp).name.startswith(outcome.candidate(outcome.chosen).name)

    # The last epoch alone was not what won, so it must not stand in for an average whose files were deleted.
    assert outcome.next_best == EPOCH and "epoch-4.pt" in outcome.averaged_files
    write_outcome(exp, replace(outcome, chosen=AVERAGE))
    (exp / outcome.averaged_files[0]).unlink()
    best = Checkpoint.read(exp / "best-valid-wer.pt").weights
    assert flat_weights(open_model(exp).model.state_dict()).equal(flat_weights(best))
    write_outcome(exp, replace(outcome, chosen=AVERAGE, next_best=START))
    assert open_model(exp).name == "start"

    (exp / "outcome.json").write_text('{"format_version": 1')
    with pytest.raises(UserError, match=r"outcome\.json is damaged.*--epoch"):
        open_model(exp)
    assert open_model(exp, epoch=4)
