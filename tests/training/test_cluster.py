"""Stalls, signals and launchers, with real processes on loopback. They are forked from one server, to start quickly."""

import json
import multiprocessing
import os
import pty
import shutil
import signal
import sys
import time
from functools import partial

import pytest
import torch

from icefall_stable.checkpoint.contents import read_checkpoint
from icefall_stable.cli.main import main, report_errors
from icefall_stable.common.workers import parallel_map
from icefall_stable.errors import Interrupted, UserError
from icefall_stable.studies.runs import free_port
from icefall_stable.training.cluster.config import ClusterConfig
from icefall_stable.training.cluster.heartbeats import Heartbeats, Status
from icefall_stable.training.cluster.placement import find_placement, first_host
from icefall_stable.training.cluster.watchdog import RankLost, Stalled, Watchdog
from icefall_stable.training.guard.incidents import read_incidents
from icefall_stable.training.launch import train
from tests.support.corpus import train_loader
from tests.support.runs import after_each_step, assert_identical, log_text, run, small_config
from tools.drill.faults import Fault, Injector

FORKS = multiprocessing.get_context("forkserver")


@pytest.fixture(autouse=True)
def _quick_forks_on_loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    FORKS.set_forkserver_preload(["torch._dynamo", "tools.drill.judge"])


@pytest.fixture
def fork():
    """Starts `function(*arguments)` in a new process, which does not outlive the test."""
    processes = []

    def start(function, *arguments):
        processes.append(FORKS.Process(target=function, args=arguments))
        processes[-1].start()
        return processes[-1]

    yield start
    for process in processes:
        process.kill()


def exit_status(process):
    process.join(200)
    return process.exitcode


def command(config, adapt=None, environment=()):
    os.environ.update(environment)
    sys.exit(report_errors(lambda: train(config, adapt)))


def wait_until(condition):
    deadline = time.monotonic() + 200
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def story(exp_dir):
    return [one for one in read_incidents(exp_dir, milestones=True) if one.action != "limit"]


def then_hurry(injector, step, seconds, trainer):
    """Time-outs become short only at `step`, so that a busy machine cannot trip them before."""

    def shorten(trainer, _):
        if trainer.position.step + 2 == step:
            trainer.ranks.watchdog.config = ClusterConfig(**seconds)

    injector(trainer)
    after_each_step(shorten)(trainer)


def injected(tmp_path, name, step, rank=0, **seconds):
    return partial(then_hurry, Injector([Fault(name, step, rank)], tmp_path / "injected"), step, seconds)


def train_ranks(tones, exp_dir, adapt=None, world_size=2, **flags):
    flags = {"max_duration": 1.5, "max_steps": 5, "world_size": world_size, "master_port": free_port(), **flags}
    train(small_config(tones, exp_dir, **flags), adapt, start_method="forkserver")


def test_when_rank_0_stops_the_next_rank_names_it_and_saves_what_an_unbroken_run_has(tones, tmp_path):
    train_ranks(tones, tmp_path / "unbroken", world_size=3)
    stop = injected(tmp_path, "stopped-rank", 4, rank=0, stall_warning=6, stall_timeout=8)
    with pytest.raises(RankLost, match=r"rank 0 on .*does not answer .* last seen at"):
        train_ranks(tones, tmp_path, stop, world_size=3)
    assert [(one.kind, one.rank, one.step) for one in story(tmp_path)[1:]] == [("stall", 0, 3), ("lost-rank", 0, 3)]
    assert (tmp_path / "checkpoint-3.pt").is_file()
    train_ranks(tones, tmp_path, world_size=3)
    assert_identical(tmp_path / "checkpoint-5.pt", tmp_path / "unbroken/checkpoint-5.pt")


@pytest.mark.parametrize(("fault", "says"), [("sigkill", "killed by SIGKILL"), ("crashed-rank", "an injected crash")])
def test_of_three_ranks_the_one_that_died_is_blamed(tones, tmp_path, fault, says):
    with pytest.raises(RankLost, match="Rank 2"):
        train_ranks(tones, tmp_path, injected(tmp_path, fault, 3, rank=2), world_size=3)
    _, *ends = story(tmp_path)
    assert [(one.kind, one.rank, one.step) for one in ends] == [("lost-rank", 2, 2), ("rank-died", 2, 2)]
    assert says in "".join(one.detail for one in ends)
    assert (tmp_path / "checkpoint-2.pt").is_file()


def test_a_rank_that_starts_before_rank_0_learns_its_host_without_waiting_a_whole_beat():
    store, status = torch.distributed.HashStore(), [Status()]
    early, leader = Heartbeats(store, 1, 2), Heartbeats(store, 0, 2)
    early.start(lambda: status[0], time.monotonic, period=3600)
    store.wait(["status-0"])  # which the early rank creates by finding it missing
    leader.start(lambda: status[0], time.monotonic, period=3600)
    until = time.monotonic() + 20
    while not early.others[0].host and time.monotonic() < until:
        time.sleep(0.01)
    heard, status[0] = early.others[0].host, Status("gone")
    early.finish(5)
    leader.finish(5)
    assert heard == status[0].host


def test_a_rank_that_has_not_noticed_a_death_blames_the_rank_that_another_gave_up_on():
    store, death = torch.distributed.HashStore(), RankLost("Lost contact with rank 2.")
    death.lost = (2,)
    with pytest.raises(RankLost), Watchdog(ClusterConfig(stop_timeout=0.4), Heartbeats(store, 1, 3)).running():
        raise death

    late = Watchdog(ClusterConfig(), Heartbeats(store, 0, 3))
    status = [Status("waiting")]
    late.heartbeats.start(lambda: status[0], lambda: 0.0, 0.01)  # its clock stands, so nobody seems silent
    late.heartbeats.listen(True)
    wait_until(lambda: late.heartbeats.others[1].has_left)
    with pytest.raises(RankLost, match="rank 2, which another rank has given up on") as waiting:
        late.check_waiting()
    assert waiting.value.lost == late.broken_connection(RuntimeError("closed")).lost == (2,)
    status[0] = Status("gone")


def srun_task(rank, port):
    step = {"SLURM_PROCID": rank, "SLURM_LOCALID": rank, "SLURM_NTASKS": 2, "SLURM_STEP_NUM_TASKS": 2}
    job = {"SLURM_JOB_ID": 77, "SLURM_STEP_NODELIST": "localhost", "MASTER_PORT": port, "ENVIRONMENT": "BATCH"}
    return {name: str(value) for name, value in (step | job).items()}


def test_sruns_tasks_are_ranks_and_sigterm_saves_although_one_is_stopped(tones, tmp_path, fork):
    config, port = small_config(tones, tmp_path, max_duration=1.5, world_size=3), free_port()
    stop = injected(tmp_path, "stopped-rank", 3, rank=1, stall_warning=6, stop_timeout=1)
    first, _ = (fork(command, config, stop, srun_task(rank, port)) for rank in range(2))
    wait_until(lambda: (tmp_path / "incidents.jsonl").exists() and len(story(tmp_path)) > 1)
    first.terminate()
    assert exit_status(first) == 2
    start, stall, end = story(tmp_path)
    assert "the first of 2 ranks, in SLURM job 77" in start.detail
    assert (stall.kind, stall.rank, end.kind, end.rank) == ("stall", 1, "lost-rank", 1)
    assert "after SIGTERM for rank 1" in end.detail
    assert read_checkpoint(tmp_path / "checkpoint-2.pt")["num_ranks"] == 2
    assert "--world-size 3 is ignored, because srun says that there are 2 ranks" in log_text(tmp_path)


def test_a_job_that_is_suspended_for_longer_than_its_time_outs_goes_on(tones, tmp_path, fork):
    stop = injected(tmp_path, "stopped-rank", 3, stall_warning=3, stall_timeout=3)
    process = fork(command, small_config(tones, tmp_path, max_steps=4, stop_timeout=2), stop)
    wait_until(lambda: any(tmp_path.glob("injected/*")))
    time.sleep(4)
    os.kill(process.pid, signal.SIGCONT)
    assert exit_status(process) == 0


def dies_before_the_groups(config, environment):
    torch.distributed.init_process_group = lambda *_, **__: time.sleep(1) or os._exit(9)
    command(config, None, environment)


def with_errors_in(path, *arguments):
    sys.stderr = path.open("w", buffering=1)
    command(*arguments)


def test_a_rank_that_dies_as_the_process_groups_start_is_named(tones, tmp_path, fork):
    config, port = small_config(tones, tmp_path, stall_warning=4, stall_timeout=6), free_port()
    second = fork(dies_before_the_groups, config, srun_task(1, port))
    first = fork(with_errors_in, tmp_path / "errors", config, None, srun_task(0, port))
    assert exit_status(second) == 9
    first.join(60)
    assert first.exitcode == 2
    assert "(--stall-timeout) for rank 1" in (tmp_path / "errors").read_text()


def test_a_rank_that_never_comes_is_named(tones, tmp_path, monkeypatch):
    for name, value in srun_task(0, free_port()).items():
        monkeypatch.setenv(name, value)
    with pytest.raises(RankLost, match=r"Rank 1 has not joined at 127\.0"):
        run(tones, tmp_path, stall_timeout=0.3)


@pytest.mark.parametrize(
    ("variables", "launcher"),
    [
        ("RANK=0 WORLD_SIZE=1 MASTER_ADDR=127.0.0.1", ""),
        ("RANK=0 WORLD_SIZE=1 MASTER_ADDR=127.0.0.1 TORCHELASTIC_RUN_ID=x SLURM_STEP_NUM_TASKS=2", "torchrun"),
        ("RANK=0 WORLD_SIZE=1 SLURM_PROCID=1 SLURM_NTASKS=2", "srun"),
        ("SLURM_PROCID=0 SLURM_NTASKS=2 ENVIRONMENT=BATCH", ""),
        ("SLURM_PROCID=0 SLURM_NTASKS=2 SLURM_STEP_NUM_TASKS=1", ""),
        ("RANK=1 WORLD_SIZE=2", "MASTER_ADDR is not"),
        ("RANK=2 WORLD_SIZE=2 MASTER_ADDR=127.0.0.1", "rank 2 of 2"),
        ("RANK=0 WORLD_SIZE=two", "WORLD_SIZE must be a whole number"),
    ],
)
def test_the_environment_says_who_started_the_process(monkeypatch, variables, launcher):
    monkeypatch.setattr(os, "environ", dict(pair.split("=") for pair in variables.split()))
    if " " in launcher:
        with pytest.raises(UserError, match=launcher):
            find_placement()
    else:
        assert find_placement().launcher == launcher


@pytest.mark.parametrize(
    ("nodes", "first"),
    [("gpu[03-05,07],big1", "gpu03"), ("a,b[1,2]", "a"), ("r[1-2]n[08,10]", "r1n08"), ("one", "one")],
)
def test_rank_0_is_on_the_first_node_of_the_list(nodes, first):
    assert first_host(nodes) == first


def test_a_step_that_hangs_is_given_up_with_its_stack_and_the_others_are_saved(tones, tmp_path):
    hang = injected(tmp_path, "hung-rank", 4, stall_warning=2, stall_timeout=4)
    with pytest.raises(Stalled, match=r"stalled for 4 s .* process_faults.py:\d+ inject < faults.py"):
        run(tones, tmp_path, adapt=hang, stop_timeout=2)
    assert (story(tmp_path)[-1].kind, story(tmp_path)[-1].step) == ("stalled", 3)
    assert (tmp_path / "checkpoint-3.pt").is_file()


def test_ctrl_c_ends_the_wait_for_a_stopped_worker(tones, tmp_path):
    def stop_worker_and_interrupt_the_wait(trainer):
        batches = trainer.loader.batches

        def stalling(epoch, start):
            for batch in batches(epoch, start):
                yield batch
                if trainer.position.step == 2:
                    os.kill(os.getpid(), signal.SIGINT)
                    next(parallel_map(lambda _: os.kill(os.getpid(), signal.SIGSTOP), [0], 1))

        trainer.loader.batches = stalling

    before = set(multiprocessing.active_children())
    with pytest.raises(Interrupted, match=r"SIGINT, without the step that was under way at .*workers.py"):
        run(tones, tmp_path, adapt=stop_worker_and_interrupt_the_wait, stop_timeout=0.5)
    assert (tmp_path / "checkpoint-2.pt").is_file()
    assert set(multiprocessing.active_children()) <= before


def hang_in_a_worker(task):
    if task == 2 and multiprocessing.parent_process():
        time.sleep(1e6)
    return task


def test_a_worker_that_hangs_is_taken_over_and_its_stack_is_shown(caplog):
    assert list(parallel_map(hang_in_a_worker, range(12), 2, timeout=2)) == list(range(12))
    assert "in hang_in_a_worker < " in caplog.text


def test_a_stopped_worker_changes_nothing_but_the_record(tones, tmp_path):
    flags = {"max_duration": 1.5, "max_steps": 8, "num_workers": 1, "worker_timeout": 2}
    run(tones, tmp_path / "unbroken", **flags)
    assert "stalled-worker" in {one.kind for one in run(tones, tmp_path, [Fault("stopped-worker", 2)], **flags)}
    assert_identical(tmp_path / "checkpoint-8.pt", tmp_path / "unbroken/checkpoint-8.pt")


def command_in_a_terminal_that_closes(config):
    os.setsid()
    theirs, ours = pty.openpty()
    terminal = os.open(os.ttyname(ours), os.O_RDWR)  # this makes it the controlling terminal
    os.dup2(terminal, 1), os.dup2(terminal, 2)
    os.environ["TERM"] = "xterm"
    command(config, after_each_step(lambda trainer, _: trainer.position.step == 1 and os.close(theirs)))


def test_a_closed_terminal_saves_and_says_so(tones, tmp_path, fork):
    assert exit_status(fork(command_in_a_terminal_that_closes, small_config(tones, tmp_path))) == 128 + signal.SIGHUP
    assert "Stopped by SIGHUP after step 3" in story(tmp_path)[-1].detail
    assert (tmp_path / "checkpoint-3.pt").is_file()


def test_under_nohup_a_closed_terminal_stops_nothing(tones, tmp_path):
    previous = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        run(tones, tmp_path, adapt=after_each_step(lambda *_: os.kill(os.getpid(), signal.SIGHUP)), max_steps=3)
    finally:
        signal.signal(signal.SIGHUP, previous)
    assert (story(tmp_path)[-1].kind, story(tmp_path)[-1].step) == ("max-steps", 3)


def each_step_takes_an_hour(trainer):
    def advance(trainer, _):
        trainer.ranks.watchdog.deadline -= 3600

    after_each_step(advance)(trainer)


def test_max_time_stops_all_ranks_cleanly_and_world_size_counts_beside_a_lone_rank(tones, tmp_path, monkeypatch):
    (
        monkeypatch.setenv("RANK", "0"),
        monkeypatch.setenv("WORLD_SIZE", "1"),
        monkeypatch.setenv("MASTER_ADDR", "127.0.0.1"),
    )
    train_ranks(tones, tmp_path, each_step_takes_an_hour, max_time="1:00:00", max_steps=None, num_epochs=100)
    start, end = story(tmp_path)
    assert "the first of 2 ranks" in start.detail
    assert (end.kind, end.step > 0) == ("max-time", True)
    assert end.step in [read_checkpoint(path)["batch_idx_train"] for path in tmp_path.glob("*.pt")]
    assert small_config(tones, tmp_path).cluster.max_time is None


@pytest.mark.parametrize(("text", "seconds"), [("1:02:03", 3723), ("2-00:00:01", 172801), ("90", 0), ("1:60:00", 0)])
def test_max_time_is_read_as_slurm_writes_it(text, seconds):
    if seconds:
        assert ClusterConfig(max_time=text).max_seconds == seconds
    else:
        with pytest.raises(UserError, match="--max-time must"):
            ClusterConfig(max_time=text)


def test_a_deleted_folder_gets_its_lock_log_incidents_and_a_checkpoint_back(tones, tmp_path, fork):
    exp_dir, refusals = tmp_path / "exp", []

    def delete_then_start_another(trainer, _):
        if trainer.position.step == 2:
            shutil.rmtree(exp_dir)
        if trainer.position.step == 3:
            refusals.append(exit_status(fork(command, small_config(tones, exp_dir))))

    run(tones, exp_dir, adapt=after_each_step(delete_then_start_another), max_steps=5)
    assert refusals == [2]
    assert [one.kind for one in story(exp_dir)] == ["start", "folder-deleted", "max-steps"]
    assert "Environment:" in log_text(exp_dir)
    assert {"checkpoint-3.pt", "checkpoint-5.pt", "train-flags.json"} <= {path.name for path in exp_dir.iterdir()}


def test_a_run_whose_folder_another_has_taken_saves_beside_it(tones, tmp_path, fork):
    exp_dir = tmp_path / "exp"

    def delete_and_start_another(trainer, _):
        if trainer.position.step == 2:
            shutil.rmtree(exp_dir)
            assert exit_status(fork(command, small_config(tones, exp_dir, max_steps=1))) == 0

    with pytest.raises(UserError, match=r"another run .* has taken its place"):
        run(tones, exp_dir, adapt=after_each_step(delete_and_start_another))
    assert [one.kind for one in story(exp_dir)] == ["start", "max-steps"]
    assert [path.name for path in exp_dir.glob("*.pt")] == ["checkpoint-1.pt"]
    (displaced,) = tmp_path.glob("exp-displaced-*")
    assert [one.kind for one in story(displaced)] == ["start", "folder-deleted", "error"]
    assert (displaced / "checkpoint-3.pt").is_file()


def test_inspect_tells_the_story_of_a_run(tones, tmp_path, fork, capsys):
    faults = Injector([Fault("unreadable", 1), Fault("sigkill", 3), Fault("sigusr1", 5)], tmp_path / "injected")
    assert exit_status(fork(command, small_config(tones, tmp_path, save_every_n=2), faults)) == -signal.SIGKILL
    assert main(["inspect", str(tmp_path)]) == 0
    assert "was killed without warning" in capsys.readouterr().out
    with pytest.raises(Interrupted):
        run(tones, tmp_path, adapt=faults, initial_lr=0.001)
    with (tmp_path / "incidents.jsonl").open("a") as file:
        file.write('{"kind": 1}\nnot JSON\n')
    assert main(["inspect", str(tmp_path)]) == 0
    screen = capsys.readouterr().out
    for words in (
        "has stopped (signal)",
        "by SIGUSR1",
        "| 2 to 5 ",
        "| killed",
        "step 2: --initial-lr from 0.003 to 0.001",
    ):
        assert words in screen
    for words in ("| unreadable | drop", "Utterances blamed: 1", "checkpoint-5.pt, at step 5", "Healthy"):
        assert words in screen
    assert "--initial-lr from 0.003 to 0.001" in log_text(tmp_path)
    assert main(["inspect", str(tmp_path), "--json"]) == 0
    assert [stretch["end"] for stretch in json.loads(capsys.readouterr().out)["stretches"]] == ["killed", "signal"]
    assert main(["inspect", str(tmp_path / "log")]) == 2


@pytest.mark.parametrize(("world_size", "kind"), [(1, "killed"), (2, "rank-died")])
def test_a_killed_start_is_recorded_with_the_step_and_epoch_that_it_reached(
    tones, tmp_path, fork, capsys, world_size, kind
):
    reached = train_loader(tones, world_size=world_size, max_duration=5.0).num_batches + 1
    faults = injected(tmp_path, "sigkill", reached + 1)
    flags = {"num_epochs": 2, "max_duration": 5.0, "max_steps": reached + 1}
    if world_size == 1:
        assert exit_status(fork(command, small_config(tones, tmp_path, **flags), faults)) == -signal.SIGKILL
    else:
        with pytest.raises(RankLost):
            train_ranks(tones, tmp_path, faults, **flags)
    capsys.readouterr()
    assert main(["inspect", str(tmp_path), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["stretches"][0]["last_step"] == reached
    run(tones, tmp_path, world_size=1, **flags)
    assert [(one.step, one.epoch) for one in story(tmp_path) if one.kind == kind] == [(reached, 2)]
