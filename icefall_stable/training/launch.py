"""Starting a run: in this process, as one of torchrun's ranks, or in --world-size new processes."""

import logging
import os
import signal
import socket
import time
from collections.abc import Callable
from contextlib import ExitStack
from multiprocessing.connection import wait
from typing import Any

import torch
import torch.multiprocessing

from icefall_stable.console import log_to_console, log_to_file
from icefall_stable.errors import Interrupted, UserError
from icefall_stable.model.speed import tune_process
from icefall_stable.options import config_from_values, config_values, flag_name
from icefall_stable.training.config import MACHINE_FLAGS, TrainConfig
from icefall_stable.training.process import StopSignal, check_device_can_run, choose_device, locked
from icefall_stable.training.state.saver import environment
from icefall_stable.training.state.start import find_start
from icefall_stable.training.step.ranks import RankLost, Ranks, join_ranks, launched_as_rank
from icefall_stable.training.trainer import Trainer

logger = logging.getLogger(__name__)

Adapter = Callable[[Trainer], None]

_SECONDS_TO_SAVE_AFTER_A_CRASH = 120


def train(config: TrainConfig, adapt: Adapter | None = None) -> None:
    """Train until the configuration's end. `adapt` may wrap parts of each rank's trainer before it starts.

    Raises `UserError` for what a user can put right, and `Interrupted` after saving on SIGTERM or Ctrl-C.
    """
    if config.world_size > 1 and not launched_as_rank():
        _train_in_new_processes(config, adapt)
    else:
        _train_as_rank(config, adapt)


def _train_as_rank(config: TrainConfig, adapt: Adapter | None) -> None:
    device = choose_device(config.device)
    with tune_process(), join_ranks(device) as ranks, ExitStack() as stack:
        if not ranks.is_leader:
            log_to_console(logging.ERROR)
        ranks.from_leader(lambda: stack.enter_context(locked(config.exp_dir)))
        suffix = f"-{ranks.rank}" if ranks.world_size > 1 else ""
        stack.enter_context(log_to_file(config.exp_dir / f"log/log-train-{time.strftime('%Y-%m-%d-%H-%M-%S')}{suffix}"))
        logger.info("Environment: %s", environment())
        logger.info("Flags that are not at icefall's defaults: %s", _unusual_flags(config))
        ranks.on_each(lambda: check_device_can_run(device, config.loss.loss_backend, config.optim.precision))
        start = ranks.from_leader(lambda: find_start(config))
        if start.path:
            config = _with_leaders_flags(config, ranks)
        trainer = ranks.on_each(lambda: Trainer(config, start, ranks, device))
        _check_ranks_agree(trainer, ranks)
        if adapt:
            adapt(trainer)
        if not config.print_diagnostics:
            trainer.run()
        elif ranks.is_leader:
            logger.info("Diagnostics:\n%s", trainer.diagnostics())


def _with_leaders_flags(config: TrainConfig, ranks: Ranks) -> TrainConfig:
    """A checkpoint brings flags with it, and rank 0 may be the only one that sees it."""
    mine = config_values(config)
    values = {**ranks.from_leader(lambda: mine), **{name: mine[name] for name in MACHINE_FLAGS}}
    return config_from_values(TrainConfig, values)


def _unusual_flags(config: TrainConfig) -> str:
    defaults = config_values(TrainConfig())
    values = config_values(config).items()
    return " ".join(f"{flag_name(name)} {value}" for name, value in values if value != defaults[name]) or "none"


def _check_ranks_agree(trainer: Trainer, ranks: Ranks) -> None:
    values = config_values(trainer.config).items()
    mine = {flag_name(name): value for name, value in values if name not in MACHINE_FLAGS}
    mine |= {"the steps per epoch": trainer.loader.num_batches, "the vocabulary size": trainer.tokenizer.vocab_size}
    first, *others = ranks.gather(mine)
    for rank, theirs in enumerate(others, start=1):
        if name := next((name for name in first if first[name] != theirs[name]), None):
            raise UserError(
                f"Ranks 0 and {rank} disagree on {name}: {first[name]} and {theirs[name]}. "
                "Give every machine the same flags and the same prepared data."
            )


def _train_in_new_processes(config: TrainConfig, adapt: Adapter | None) -> None:
    """icefall's --world-size. Stop signals are passed on, and the ranks' errors are raised here, once.

    torch's `elastic_launch` kills all ranks 30 s after one has died, too soon for rank 0 to save a large model.
    """
    _check_port_is_free(config.master_port)
    errors, stop = torch.multiprocessing.get_context("spawn").SimpleQueue(), StopSignal()
    with stop.caught():
        context: Any = torch.multiprocessing.spawn(_child, (config, adapt, errors), config.world_size, join=False)
        _wait_for(context.processes, stop)
    raised = [errors.get() for _ in iter(errors.empty, True)]
    if cause := next((error for error in raised if not isinstance(error, RankLost)), None):
        raise cause
    if stop.number:  # it came before the ranks had begun to train, or after they had finished
        raise Interrupted(stop.number, "Stopped. The same command continues the run.")
    for rank, process in enumerate(context.processes):
        if process.exitcode:
            how = f"was killed by {signal.Signals(-process.exitcode).name}" if process.exitcode < 0 else "crashed"
            raise RankLost(f"Rank {rank} {how}. The same command resumes the run from its newest checkpoint.")
    if raised:
        raise raised[0]


def _wait_for(processes: list[Any], stop: StopSignal) -> None:
    while all(process.is_alive() for process in processes) and not stop.number:
        time.sleep(0.1)
    for process in processes:
        if stop.number and process.is_alive():
            os.kill(process.pid, stop.number)
    wait([process.sentinel for process in processes])
    for process in processes:
        process.join(_SECONDS_TO_SAVE_AFTER_A_CRASH)
        process.kill()
        process.join()


def _check_port_is_free(port: int) -> None:
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError as error:
        raise UserError(f"--master-port {port} cannot be used ({error.strerror}). Choose another.") from None


def _child(rank: int, config: TrainConfig, adapt: Adapter | None, errors: Any) -> None:
    size = str(config.world_size)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(config.master_port))
    torch.set_num_threads(max(1, torch.get_num_threads() // config.world_size))
    log_to_console()
    try:
        _train_as_rank(config, adapt)
    except (UserError, Interrupted) as error:
        errors.put(error)
    except Exception:
        logger.exception("Rank %d crashed.", rank)
        raise SystemExit(1) from None
