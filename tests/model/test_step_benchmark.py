import pytest

from icefall_stable.experiments import step_benchmark
from icefall_stable.experiments.step_benchmark import BenchmarkConfig, Timing, Workload, guard_costs, time_step
from icefall_stable.training.guard.weights import WeightCheck


@pytest.mark.parametrize("layers", ["default", "plain"])
def test_the_benchmark_runs_whole_training_steps(monkeypatch, layers):
    monkeypatch.setitem(step_benchmark.WORKLOADS, "tiny", Workload(20, 2, 40, 3, 0.1))
    monkeypatch.setattr(step_benchmark, "_PRODUCT_SIZE", 64)
    timing = time_step(BenchmarkConfig(seconds=0.0), "tiny", layers)
    assert min(timing.step_seconds, timing.product_gflops, timing.peak_bytes) > 0


def test_the_floor_comes_from_icefalls_arithmetic():
    timing = Timing("small", "default", step_seconds=0.31, product_gflops=100.0, peak_bytes=0)
    assert (timing.times_floor, timing.audio_per_second) == pytest.approx((2.0, 30 / 0.31))


def test_the_guards_cost_comes_from_steps_with_and_without_it(monkeypatch):
    monkeypatch.setitem(step_benchmark.WORKLOADS, "tiny", Workload(20, 2, 40, 3, 0.1))
    checks = []
    monkeypatch.setattr(WeightCheck, "start", lambda self: checks.append(self) or (lambda: None))
    costs = guard_costs(BenchmarkConfig(seconds=0.0), "tiny")
    assert (len(costs), len(checks), len(set(checks))) == (3, 5, 1)
