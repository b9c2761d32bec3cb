import json
import math
import re

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from icefall_stable.checkpoint.contents import read_checkpoint, write_checkpoint
from icefall_stable.checkpoint.typed import Checkpoint
from icefall_stable.training.guard.decisions import Action, Guard, GuardConfig
from icefall_stable.training.guard.incidents import read_incidents
from icefall_stable.training.guard.triage import RankReport, outliers
from icefall_stable.training.step.metrics import Totals
from icefall_stable.training.trainer import TrainingStopped
from tests.support.corpus import write_prepared
from tests.support.runs import (
    after_each_step,
    all_tensors,
    assert_finite,
    assert_identical,
    corpus_with,
    events,
    flat_weights,
    log_text,
    noise,
    run,
)
from tools.drill.faults import FAULTS, Fault, Injector
from tools.drill.process_faults import PROCESS_FAULTS

BATCH_FAULTS = [name for name in FAULTS if name not in PROCESS_FAULTS and not name.startswith("weights")]
WEIGHT = "encoder.encoder.layers.0.feed_forward.0.weight"


def with_nan(frames=90):
    features = noise(frames)
    features[40, 3] = math.nan
    return features


def weights_after_each_step(data, exp_dir, faults=(), **flags):
    history = []

    def adapt(trainer):
        Injector(faults, exp_dir / "injected")(trainer)
        after_each_step(lambda trainer, _: history.append(flat_weights(trainer.model.state_dict())))(trainer)

    return run(data, exp_dir, adapt=adapt, **flags), history


def shift_scales(path, out, shifts):
    """A copy of a checkpoint with log-scales moved by `shifts`."""
    contents = read_checkpoint(path)
    for name, shift in shifts.items():
        for key in ("model", "model_avg"):
            contents[key][name] += shift
    write_checkpoint(out, contents)
    return out


@pytest.mark.parametrize("name", BATCH_FAULTS)
def test_each_fault_gets_its_outcome_and_blames_only_its_victim(tones, tmp_path, name):
    fault, expected = Fault(name, step=4, victim=1), FAULTS[name]
    incidents = run(tones, tmp_path, [fault])
    victim = Injector([fault], tmp_path / "injected").victim_of(fault)
    assert events(incidents) == [(expected.kind, expected.action, [victim] if expected.names_victim else None)]
    assert incidents[0].step == 4
    assert victim in next(line for line in log_text(tmp_path).splitlines() if expected.kind in line)
    assert_finite(tmp_path / "epoch-1.pt")


def test_a_nan_in_stored_features_is_named_dumped_and_drawn_on_tensorboard(tmp_path):
    data = corpus_with(tmp_path, ("bad", "ONE TWO", with_nan()), dev=[("bad-dev", "ONE", with_nan())])
    run(data, tmp_path, tensorboard=True)
    records = map(json.loads, (tmp_path / "incidents.jsonl").read_text().splitlines())
    trained, validated = (record for record in records if record["action"] not in ("start", "end"))
    assert {"step", "rank", "kind", "action", "cut_ids", "dump"} <= trained.keys()
    assert (trained["kind"], trained["cut_ids"]) == ("non-finite-features", ["bad"])
    assert (validated["action"], validated["cut_ids"]) == ("drop-validation", ["bad-dev"])
    assert "bad" in torch.load(tmp_path / trained["dump"], weights_only=True)["cut_ids"]
    assert "8 utterances trained on" in log_text(tmp_path)
    assert_finite(tmp_path / "epoch-1.pt")

    curves = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [event.value for event in curves.Scalars("incidents/non-finite-features")] == [1, 2]
    assert math.isfinite(curves.Scalars("train/valid_loss")[0].value)
    assert (
        curves.Scalars("scales/at_clamp")[-1].value >= 1
    )  # the embedding starts above the clamp, which is no incident
    assert curves.Scalars("scales/max")[-1].value == 2


def test_without_the_guard_the_same_nan_ruins_the_run(tmp_path):
    run(corpus_with(tmp_path, ("bad", "ONE TWO", with_nan())), tmp_path, guard=False)
    assert not all(tensor.isfinite().all() for tensor in all_tensors(tmp_path / "epoch-1.pt"))


def test_dropping_an_utterance_gives_the_update_of_the_batch_without_it(tones, tmp_path):
    histories = [
        weights_after_each_step(tones, tmp_path / name, [Fault(name, step=2)], max_steps=2)[1]
        for name in ("unreadable", "infinite-loss", "exception", "nan-feature")
    ]
    assert not torch.equal(histories[0][0], histories[0][1])
    assert all(torch.equal(history[1], histories[0][1]) for history in histories)


def test_a_non_finite_gradient_changes_nothing_and_is_left_out_of_the_mean(tones, tmp_path):
    results = []

    def adapt(trainer):
        Injector([Fault("nan-gradient", step=3)], tmp_path / "injected")(trainer)
        after_each_step(lambda t, result: results.append((result, flat_weights(t.model.state_dict()))))(trainer)

    (incident,) = run(tones, tmp_path, adapt=adapt)
    assert torch.equal(results[2][1], results[1][1])
    assert (tmp_path / incident.dump).is_file()
    healthy = [result.reports[0].totals for number, (result, _) in enumerate(results, 1) if number != 3]
    frames = sum(totals.frames for totals in healthy)
    summary = re.search(r"Epoch 1 done: loss=(\S+), .* over (\d+) frames.*; 1 steps skipped", log_text(tmp_path))
    assert float(summary[1]) == pytest.approx(sum(totals.losses["loss"] for totals in healthy) / frames, rel=1e-3)
    assert int(summary[2]) == frames


def test_a_huge_gradient_barely_changes_where_the_weights_go(tones, tmp_path):
    fault, flags = [Fault("huge-gradient", step=8)], {"num_epochs": 3}
    clean = weights_after_each_step(tones, tmp_path / "clean", **flags)[1]
    guarded = weights_after_each_step(tones, tmp_path / "guarded", fault, **flags)[1]
    bare = weights_after_each_step(tones, tmp_path / "bare", fault, guard=False, **flags)[1]
    assert (guarded[-1] - clean[-1]).norm() < 0.4 * (bare[-1] - clean[-1]).norm()


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_blown_up_weights_are_rolled_back_with_a_lower_rate(tones, tmp_path, precision):
    faults = [Fault("weights-times-1e4", step=6)]
    flags = {"snapshot_period": 2, "patience": 1, "precision": precision}
    incidents, history = weights_after_each_step(tones, tmp_path, faults, **flags)
    assert events(incidents) == [("diverged", "rollback", None)]
    assert ".weight has an RMS of" in incidents[0].detail
    assert "weights of step 4" in incidents[0].detail
    assert (history[6] - history[3]).abs().max() < 0.005  # one small step from the restored weights
    contents = read_checkpoint(tmp_path / "epoch-1.pt")
    assert contents["scheduler"]["base_lrs"] == [0.0015]
    assert flat_weights(contents["model_avg"]).abs().max() < 10


def test_divergence_that_only_the_loss_shows_is_rolled_back(tones, tmp_path):
    flags = {"num_epochs": 20, "snapshot_period": 10, "patience": 4, "enable_spec_aug": False, "initial_lr": 0.01}
    incidents = run(tones, tmp_path, [Fault("weights-negated", step=111)], **flags)
    rollbacks = [incident for incident in incidents if incident.action == "rollback"]
    assert [incident.step for incident in rollbacks] == [114]
    assert "weights of step 100" in rollbacks[0].detail
    assert not any(incident.blamed for incident in incidents)


def test_a_model_with_only_a_ctc_head_is_judged_by_that_loss():
    guard = Guard(GuardConfig(patience=2))
    reports = [RankReport(totals=Totals({"loss": loss, "ctc_loss": loss}, 10, 1)) for loss in [5] * 6 + [40] * 2]
    *earlier, last = (guard.decide([report]) for report in reports)
    assert {decision.action for decision in earlier} == {Action.APPLY}
    assert last.action is Action.ROLL_BACK and "a CTC loss of 4 per frame" in last.reason


def test_a_joiner_that_diverges_alone_is_rolled_back_but_one_that_only_begins_to_run_is_not():
    guard = Guard(GuardConfig(patience=2))
    pruned = [0] * 6 + [40] * 6 + [2] * 20 + [30] * 2
    reports = [RankReport(totals=Totals({"loss": 9, "simple_loss": 3, "pruned_loss": loss}, 10, 1)) for loss in pruned]
    *earlier, last = (guard.decide([report]) for report in reports)
    assert {decision.action for decision in earlier} == {Action.APPLY}
    assert last.action is Action.ROLL_BACK and "a pruned loss of 3 per frame where 0.2 was usual" in last.reason


def test_a_save_between_a_divergence_and_its_rollback_holds_healthy_weights(tones, tmp_path):
    def spoil(trainer, _):
        if trainer.position.step + 1 == 12:
            trainer.model.simple_am_proj.weight.data *= -50

    flags = {"num_epochs": 3, "snapshot_period": 5, "patience": 5, "adapt": after_each_step(spoil), "average_period": 5}
    unbroken = run(tones, tmp_path / "unbroken", **flags)
    assert [(one.kind, one.step) for one in unbroken if one.action != "limit"] == [
        ("unhealthy-at-save", 14),
        ("diverged", 17),
    ]
    for path in (tmp_path / "unbroken").glob("*.pt"):
        assert all(read_checkpoint(path)[key]["simple_am_proj.weight"].std() < 0.5 for key in ("model", "model_avg"))
    run(tones, tmp_path, max_steps=15, **flags)
    run(tones, tmp_path, **flags)
    assert_identical(tmp_path / "epoch-3.pt", tmp_path / "unbroken/epoch-3.pt")


def test_a_spike_is_limited_in_the_second_step_and_just_after_a_rollback(tones, tmp_path):
    faults = [Fault("huge-gradient", 2), Fault("weights-times-1e4", 4), Fault("huge-gradient", 5)]
    assert [incident.action for incident in run(tones, tmp_path, faults)] == ["limit", "rollback", "limit"]


def test_repeated_divergence_stops_with_a_diagnosis_and_a_usable_checkpoint(tones, tmp_path):
    faults = [Fault("weights-times-1e4", step) for step in (2, 3, 4)]
    with pytest.raises(TrainingStopped, match=r"\.weight has an RMS of .* after 2 rollbacks"):
        run(tones, tmp_path, faults, max_rollbacks=2)
    assert [incident.action for incident in read_incidents(tmp_path)] == ["rollback", "rollback", "stop"]
    assert flat_weights(read_checkpoint(tmp_path / "checkpoint-4.pt")["model"]).abs().max() < 10
    incidents = run(tones, tmp_path, [Fault("weights-times-1e4", 6)], max_rollbacks=2, initial_lr=0.001)
    assert [incident.action for incident in incidents[3:] if incident.kind == "diverged"] == ["rollback"]
    assert read_checkpoint(tmp_path / "epoch-1.pt")["scheduler"]["base_lrs"] == [0.0005]


def test_when_every_batch_is_bad_the_run_stops_early_with_the_cause(tmp_path):
    data = write_prepared(tmp_path / "data", {"train": [(f"bad-{n}", "ONE", with_nan()) for n in range(60)]})
    with pytest.raises(TrainingStopped, match=r"at step 16: .* 16 for non-finite-features"):
        run(data, tmp_path, max_duration=1.0, max_dump_mb=0.0)


def test_an_exception_in_every_batch_stops_the_run_and_blames_nobody(tones, tmp_path):
    def adapt(trainer):
        trainer.model.decoder.register_forward_hook(lambda *_: 1 / 0)

    with pytest.raises(TrainingStopped, match="for exception"):
        run(tones, tmp_path, adapt=adapt, max_skips_in_a_row=2)
    assert not any(incident.blamed for incident in read_incidents(tmp_path))
    assert "ZeroDivisionError: division by zero (at test_numerics.py:" in log_text(tmp_path)


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_half_precision_trains_and_overflows_are_no_incident(tones, tmp_path, precision):
    assert run(tones, tmp_path, precision=precision, ctc_loss_scale=0.3) == []
    assert "24 utterances trained on" in log_text(tmp_path)
    if precision == "fp16":
        assert 1 <= read_checkpoint(tmp_path / "epoch-1.pt")["grad_scaler"]["scale"] < 2**16


def test_one_large_gradient_does_not_lower_the_fp16_scale(tones, tmp_path):
    scales = []
    watch = after_each_step(lambda t, result: scales.append((t.step.loss_scale.value, result.reports[0].loss_scale)))

    def adapt(trainer):
        trainer.model.simple_am_proj.register_full_backward_pre_hook(
            lambda _, g: (g[0] * (200 if trainer.position.step == 5 else 1),)
        )
        watch(trainer)

    assert [one.kind for one in run(tones, tmp_path, adapt=adapt, precision="fp16")] == ["gradient-spike"]
    assert scales[4][0] == scales[5][0] > scales[5][1]


def test_a_collapsing_fp16_scale_leads_to_a_rollback(tones, tmp_path):
    def adapt(trainer):
        def poison(gradient):
            return gradient * math.inf if trainer.step.lr_factor == 1 and trainer.position.step >= 2 else gradient

        trainer.model.get_parameter(WEIGHT).register_hook(poison)

    incidents = run(tones, tmp_path, adapt=adapt, precision="fp16", patience=2)
    assert events(incidents) == [("non-finite-gradient", "skip", None)] * 2 + [("diverged", "rollback", None)]
    assert read_checkpoint(tmp_path / "epoch-1.pt")["grad_scaler"]["scale"] >= 1


DRIFT = {"decoder.conv.weight_scale": -20, "joiner.decoder_proj.weight_scale": 20, "simple_lm_proj.weight_scale": 20}


def test_without_the_clamp_drifting_scales_are_named_long_before_overflow(tones, tmp_path):
    run(tones, tmp_path / "first", max_steps=1)
    drifted = shift_scales(tmp_path / "first/checkpoint-1.pt", tmp_path / "drifted.pt", DRIFT)
    (incident,) = run(tones, tmp_path / "second", init_from=drifted, clamp_scalars=False)
    assert (incident.kind, incident.action) == ("scale-drift", "warn")
    assert all(name in incident.detail for name in DRIFT)


@pytest.mark.parametrize("shifts", [{"decoder.conv.weight_scale": 0.6}, DRIFT], ids=["healthy", "drifted"])
def test_resuming_an_unclamped_checkpoint_keeps_the_model(tones, tmp_path, shifts):
    run(tones, tmp_path, clamp_scalars=False)
    before = Checkpoint.read(shift_scales(*[tmp_path / "epoch-1.pt"] * 2, shifts)).build_model()
    incidents = run(tones, tmp_path, num_epochs=2, clamp_scalars=True, initial_lr=0.0)
    assert [incident.action for incident in incidents] == ["resume", "repair"]
    after = Checkpoint.read(tmp_path / "epoch-2.pt").build_model()
    assert all(-10 <= p.item() <= 2 for p in after.parameters() if p.numel() == 1)
    tokens = torch.tensor([[0, 3, 4, 5]])
    outputs = [model.joiner.decoder_proj(model.decoder(tokens)) for model in (before, after)]
    assert (outputs[1] - outputs[0]).norm() < 1e-5 * outputs[0].norm()


@pytest.mark.parametrize(
    ("norms", "expected"),
    [
        ([3.0, 5000.0, 4.0], [1]),
        ([3.0, math.nan, None, 2.0], [1, 2]),
        ([300.0, 900.0, 80.0, 90.0], []),  # a cause that all share, such as a dropped first layer
        ([math.nan, math.nan, 1.0], []),
        ([5000.0], []),
    ],
)
def test_only_a_gradient_that_stands_out_from_its_batch_is_blamed(norms, expected):
    assert outliers(norms, limit=100.0) == expected
