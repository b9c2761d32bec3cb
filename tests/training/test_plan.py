import shutil

import pytest

from icefall_stable.checkpoint.contents import read_checkpoint
from icefall_stable.errors import UserError
from icefall_stable.training.plan import plan_run
from icefall_stable.training.step.optimizer import OptimConfig
from tests.training.runs import run


@pytest.fixture
def plan(tones, tmp_path):
    return lambda recipe=None, **given: plan_run({"data_dir": tones, "exp_dir": tmp_path, **given}, recipe)


def test_given_flags_beat_the_run_which_beats_the_recipe_which_beats_the_corpus(tones, tmp_path, plan):
    assert plan().data.max_duration == 20
    assert plan({"max_duration": 7.0}).data.max_duration == 7
    run(tones, tmp_path, max_steps=1, max_duration=4.0)
    assert plan({"max_duration": 7.0}).data.max_duration == 4
    assert plan(max_duration=9.0).data.max_duration == 9
    assert plan().max_steps is None


def test_a_small_corpus_fits_its_schedule_to_the_chosen_epochs(plan):
    short, long = plan(num_epochs=4), plan(num_epochs=400)
    assert (short.suggested_avg, long.suggested_avg) == (1, 67)
    assert short.loss.warm_step < plan().loss.warm_step < long.loss.warm_step


def test_a_checkpoint_copied_alone_brings_its_flags(tones, tmp_path, plan):
    run(tones, tmp_path / "first", warm_step=7, prune_range=3)
    shutil.copy(tmp_path / "first/epoch-1.pt", tmp_path)
    assert (plan().loss.warm_step, plan().loss.prune_range, plan().loss.ctc_loss_scale) == (7, 3, 0)


def test_a_published_size_is_the_published_model_on_any_corpus(plan):
    fourth, fifth = (plan(model_size=size).model.new_model(500, False) for size in ("stateless4", "stateless5-M"))
    assert (fifth.cnn_module_kernel, fifth.context_size, fifth.layer_dropout) == (31, 2, 0.075)
    assert (fourth.aux_layer_period, fifth.aux_layer_period) == (0, 3)


def test_keeping_fast_speech_brings_the_type_that_can(plan):
    assert plan().loss.rnnt_type == "modified"
    assert plan(t_less_than_s="keep").loss.rnnt_type == plan({"t_less_than_s": "keep"}).loss.rnnt_type == "regular"


def test_unknown_flags_and_a_damaged_flags_file_are_named(tones, tmp_path, plan):
    with pytest.raises(UserError, match="no training flag --epochs"):
        plan(epochs=3)
    run(tones, tmp_path, max_steps=1)
    (tmp_path / "train-flags.json").write_text("{")
    with pytest.raises(UserError, match=r"train-flags.json is damaged"):
        plan()


def test_the_rate_fades_over_the_end_of_the_run(tones, tmp_path):
    fade = OptimConfig(lr_fade=0.4).fade
    assert [fade(step, 100) for step in (1, 60, 80, 100)] == pytest.approx([1, 1, 0.5, 0.02])
    run(tones, tmp_path, lr_fade=0.4)
    assert read_checkpoint(tmp_path / "epoch-1.pt")["scheduler"]["base_lrs"] == pytest.approx([0.003 * 0.02])
