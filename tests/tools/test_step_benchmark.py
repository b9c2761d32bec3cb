import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.support import step_benchmark
from benchmarks.support.random_step import BatchShape, RandomStep
from benchmarks.support.step_benchmark import WORKLOADS, BenchmarkConfig, guard_costs, make_step, time_step
from icefall_stable.model.conformer import fused
from icefall_stable.model.conformer.family import ConformerOptions
from icefall_stable.model.fast_paths import plain_layers
from icefall_stable.model.topology import REGULAR
from icefall_stable.model.transducer import Transducer
from icefall_stable.training.guard.weights import WeightCheck
from icefall_stable.training.step.objective import LossConfig, Objective


def counted_gflop(action, _device=None):
    with FlopCounterMode(display=False) as counter:
        action()
    counts = counter.get_flop_counts()["Global"]
    if torch.ops.aten.convolution_backward in counts:  # which torch counts as if no convolution had groups
        counts[torch.ops.aten.convolution_backward] = 2 * counts[torch.ops.aten.convolution]
    return sum(counts.values()) / 1e9


@pytest.mark.parametrize("name", [name for name, load in WORKLOADS.items() if load.gflop > 0])
def test_a_workload_has_the_arithmetic_that_torch_counts_in_three_forward_passes(name):
    """Of the plain layers and of the products in icefall's two losses, on tensors that have only shapes."""
    load = WORKLOADS[name]
    config = ConformerOptions(model_size=load.preset or name).new_model(load.vocab_size, ctc_head=False)

    def forward():
        features = torch.empty(load.utterances, load.frames, 80)
        sound, _ = model.encoder(features, torch.full((load.utterances,), load.frames))
        text = model.decoder(torch.zeros(load.utterances, load.tokens + 1, dtype=torch.int64))
        model.simple_am_proj(sound) @ model.simple_lm_proj(text).mT
        am, lm = model.joiner.encoder_proj(sound), model.joiner.decoder_proj(text)
        model.joiner(am[:, :, None], lm[:, None, : LossConfig.prune_range], project_input=False)

    with torch.device("meta"), plain_layers():
        model = Transducer(config, REGULAR).eval()
        assert load.gflop == pytest.approx(3 * counted_gflop(forward), rel=0.02)


def test_plain_layers_are_at_the_floor_on_a_machine_that_spends_time_only_on_products(monkeypatch):
    """Its clock is torch's count of operations, at 1 GFLOP/s. The batch is two utterances of a second."""
    monkeypatch.setattr(step_benchmark, "_timed", counted_gflop)
    monkeypatch.setattr(step_benchmark, "_PRODUCT_SIZE", 64)
    timing = time_step(BenchmarkConfig(seconds=0.0), "tiny", "plain")
    assert timing.product_gflops == pytest.approx(1)
    assert timing.times_floor == pytest.approx(1, rel=0.02)
    assert timing.audio_per_second == pytest.approx(2 / timing.step_seconds)


@pytest.mark.parametrize(("layers", "is_fused"), [("default", True), ("plain", False)])
def test_a_row_times_the_layers_that_it_names(monkeypatch, layers, is_fused):
    calls, encode = [], fused.encode
    monkeypatch.setattr(fused, "encode", lambda *args: calls.append(1) or encode(*args))
    monkeypatch.setattr(step_benchmark, "_PRODUCT_SIZE", 64)
    time_step(BenchmarkConfig(seconds=0.0), "tiny", layers)
    assert bool(calls) == is_fused


def test_a_random_step_trains_the_topology_that_its_flags_name():
    step = RandomStep({"model_size": "tiny", "rnnt_type": "modified"}, BatchShape(9, 1, 1.0, 2), "cpu")
    assert step.model.topology.name == "modified"


def test_a_step_that_skips_work_is_not_timed(monkeypatch):
    step = make_step("tiny", torch.device("cpu"))
    monkeypatch.setattr(Objective, "run_model", lambda *_: 1 / 0)
    with pytest.raises(RuntimeError, match="would mislead"):
        step()


def test_the_guards_cost_comes_from_steps_with_and_without_it(monkeypatch):
    checks = []
    monkeypatch.setattr(WeightCheck, "start", lambda self: checks.append(self) or (lambda: None))
    costs = guard_costs(BenchmarkConfig(seconds=0.0), "tiny")
    assert (len(costs), len(checks), len(set(checks))) == (3, 5, 1)
