import signal
from collections import Counter

from icefall_stable.training.cluster.signals import handled
from tests.support.corpus import make_prepared, train_loader
from tests.support.runs import SMALL, small_config
from tools.drill import judge as fault_drill
from tools.drill.faults import FAULTS, Fault
from tools.drill.judge import DRILL_FLAGS, DrillConfig, run_drill, schedule_faults


def test_the_schedule_is_seeded_and_has_every_kind_on_both_ranks(tones, tmp_path):
    config = small_config(tones, tmp_path, num_epochs=80, max_duration=2.0, world_size=2, **DRILL_FLAGS)
    with handled([signal.SIGHUP], signal.SIG_DFL):
        faults = schedule_faults(DrillConfig(), config)
        assert faults == schedule_faults(DrillConfig(), config) != schedule_faults(DrillConfig(fault_seed=1), config)
    with handled([signal.SIGHUP], signal.SIG_IGN):  # as under nohup
        assert FAULTS.keys() - {fault.name for fault in schedule_faults(DrillConfig(), config)} == {"sighup"}
    assert len({fault.step for fault in faults}) == 120
    on_shards = {fault.name for fault in schedule_faults(DrillConfig(shards=True), config)}
    assert on_shards - FAULTS.keys() == {"vanished-shard", "damaged-shard"}
    assert {fault.name for fault in faults} == FAULTS.keys()
    assert min(Counter(fault.rank for fault in faults).values()) > 40


def test_a_short_drill_accounts_for_its_faults_and_reports_one_that_goes_unnoticed(tmp_path, monkeypatch):
    faults = [Fault("nan-feature", 2, 1), Fault("weights-times-1e4", 4, 1), Fault("sigkill", 7, 0)]
    faults += [Fault("sigusr1", 8, 1), Fault("sigkill-and-cut-checkpoint", 10, 0)]
    unnoticed = Fault("huge-gradient", 1, 0)  # the first step has no usual gradient to be compared with
    monkeypatch.setattr(fault_drill, "schedule_faults", lambda *_: [unnoticed, *faults])
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    flags = {**SMALL, "data_dir": make_prepared(tmp_path / "data", num_train=80), "world_size": 2, "save_every_n": 3}
    flags |= {"stall_warning": 60, "stall_timeout": 200, "worker_timeout": 60}
    report = run_drill(DrillConfig(work_dir=tmp_path, clean_runs=0, unguarded_run=False), flags, {})
    assert [verdict.fault for verdict in report.verdicts if verdict.passed] == faults
    assert report.guarded.finished
    assert report.guarded.finite
    assert report.wrongly_blamed == []
    assert report.equals_unbroken
    assert not report.passed


def test_a_drill_on_shards_loses_only_their_utterances_and_ends_as_an_unbroken_run(
    tone_recordings, tmp_path, monkeypatch
):
    def schedule(drill, config):
        steps = train_loader(config.corpus.data_dir, world_size=2, max_duration=SMALL["max_duration"]).num_batches
        shard_faults = [Fault("vanished-shard", steps + 1, victim=3), Fault("damaged-shard", 2 * steps + 1, victim=5)]
        return [Fault("failed-epoch-write", steps), *shard_faults, Fault("sigkill", steps + 8, 1)]

    monkeypatch.setattr(fault_drill, "schedule_faults", schedule)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    flags = {**SMALL, "data_dir": tone_recordings, "world_size": 2, "num_epochs": 3}
    flags |= {"stall_warning": 60, "stall_timeout": 200, "worker_timeout": 60}
    report = run_drill(DrillConfig(work_dir=tmp_path, clean_runs=0, unguarded_run=False, shards=True), flags, {})
    assert report.passed, report
