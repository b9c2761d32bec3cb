import copy

import pytest
import torch

from icefall_stable.checkpoint.contents import read_checkpoint
from icefall_stable.checkpoint.trained import open_model
from icefall_stable.cli.main import main
from icefall_stable.data.loading.loader import eval_batches
from icefall_stable.decoding.scoring.rates import Result, score_results
from icefall_stable.training.evaluation import Evaluation, Evaluator
from icefall_stable.training.step.objective import Examples
from tests.support.runs import log_text, run


def test_the_logged_rate_is_that_of_decoding_the_epoch(tones, tmp_path, capsys):
    run(
        tones,
        tmp_path,
        num_epochs=16,
        initial_lr=0.01,
        clean_steps=1000,
        gentle_start=True,
        ctc_loss_scale=0.5,
        rnnt_type="modified",
    )
    best = read_checkpoint(tmp_path / "best-valid-wer.pt")
    assert best["best_valid_wer"] < 100
    assert f"Epoch {best['cur_epoch']}, dev: WER {best['best_valid_wer']:.2f}%" in log_text(tmp_path)
    flags = ["--data-dir", tones, "--exp-dir", tmp_path, "--checkpoint", tmp_path / "best-valid-wer.pt"]
    assert main(["decode", *map(str, flags), "--splits", "dev"]) == 0
    assert f"dev: WER {best['best_valid_wer']:.2f}%" in capsys.readouterr().out


def test_an_epoch_that_trained_only_the_ctc_head_is_scored_by_it_and_is_not_the_best(tones, tmp_path):
    run(tones, tmp_path, num_epochs=1, ctc_loss_scale=0.5, ctc_first_steps=1000)
    assert "Epoch 1, dev by the CTC head: WER" in log_text(tmp_path)
    assert not (tmp_path / "best-valid-wer.pt").exists()


def test_a_run_stops_when_the_rate_no_longer_improves_and_remembers_that(tones, tmp_path, monkeypatch):
    """The first two epochs have learnt nothing yet, and do not use up the patience."""
    errors = iter([10, 10, 10, 5, 6, 5, 4, 9])

    def scores(wrong):  # of enough utterances for the differences to be more than noise
        return {"dev": score_results([Result(f"u{n}", "A " * 10, "A " * (10 - wrong)) for n in range(8)])}

    monkeypatch.setattr(Evaluator, "evaluate", lambda *_: Evaluation(scores=scores(next(errors))))
    monkeypatch.setattr(Evaluator, "score", lambda *_: scores(9))
    for _ in range(2):
        incidents = run(tones, tmp_path, num_epochs=8, early_stop_patience=2)
        assert max(path.name for path in tmp_path.glob("epoch-*")) == "epoch-6.pt"
    assert "epoch 4's 50.00%" in next(one.detail for one in incidents if one.kind == "no-improvement")
    assert read_checkpoint(tmp_path / "best-valid-wer.pt")["cur_epoch"] == 4
    assert open_model(tmp_path).name == "epoch-4-avg-1"
    run(tones, tmp_path, num_epochs=8, early_stop_patience=3)
    assert "40.00% with epoch-7" in log_text(tmp_path) and open_model(tmp_path).name == "epoch-7-avg-1"
    (tmp_path / "epoch-7.pt").unlink()
    assert open_model(tmp_path).name == "best-valid-wer"
    assert read_checkpoint(tmp_path / "best-valid-wer.pt")["cur_epoch"] == 7


def test_any_weights_are_scored_with_one_pass_of_the_encoder_and_nothing_changes(tones, tmp_path):
    def check(trainer):
        other, encoded = copy.deepcopy(trainer.model), []
        other.joiner.output_linear.bias.data[0] += 3
        other.encoder.register_forward_hook(lambda _module, inputs, _output: encoded.append(len(inputs[0])))
        random_state = torch.get_rng_state()
        own, others = map(trainer.evaluator.evaluate, (trainer.model, other))
        assert sum(encoded) == others.totals.utterances == len(others.scores["dev"].results) == 6
        assert others.totals.losses["pruned_loss"] != pytest.approx(own.totals.losses["pruned_loss"], rel=0.01)
        assert trainer.model.training and torch.get_rng_state().equal(random_state)

        batches = eval_batches(trainer.data, "dev", other.encoder.front_end, trainer.config.batches)
        trainer.model.eval()
        by_itself = [trainer.step.passes.objective(Examples.of(batch, trainer.tokenizer), None) for batch in batches]
        trainer.model.train()
        assert own.totals.losses["loss"] == pytest.approx(sum(one.total.sum().item() for one in by_itself), rel=1e-5)

    run(tones, tmp_path, adapt=check, max_steps=1)
