"""Starting a run: in this process, as a rank of torchrun or srun, or in --world-size new processes."""

import logging
import math
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from itertools import islice

import torch

from icefall_stable.checkpoint.contents import require_safe_torch
from icefall_stable.common.console import log_to_console
from icefall_stable.common.locks import hold_data
from icefall_stable.data.prepared import DESCRIPTION_NAME
from icefall_stable.errors import Interrupted
from icefall_stable.model.speed import release_freed_memory, tune_process
from icefall_stable.options import config_from_values, config_values, per_rank_flags
from icefall_stable.training import preflight
from icefall_stable.training.build import begin_run, build_trainer, check_ranks_agree
from icefall_stable.training.cluster.placement import find_placement
from icefall_stable.training.cluster.ranks import Ranks, join_ranks
from icefall_stable.training.cluster.signals import TIME_IS_UP
from icefall_stable.training.cluster.spawn import spawn_ranks
from icefall_stable.training.cluster.watchdog import raising_abandoned_error
from icefall_stable.training.config import TrainConfig
from icefall_stable.training.context import RunContext
from icefall_stable.training.device import check_device_can_run, choose_device
from icefall_stable.training.folder_lock import moment_reached
from icefall_stable.training.guard.incidents import Incident
from icefall_stable.training.journal import Journal
from icefall_stable.training.report.description import describe_start
from icefall_stable.training.state.start import Start, find_start
from icefall_stable.training.step.objective import Examples
from icefall_stable.training.trainer import Trainer

logger = logging.getLogger(__name__)

Adapter = Callable[[Trainer], None]


def train(config: TrainConfig, adapt: Adapter | None = None, start_method: str = "spawn") -> None:
    """Train until the configuration's end. `adapt` may wrap parts of each rank's trainer before it starts.

    Raises `UserError` for what a user can put right, and `Interrupted` after saving on a stop signal. `start_method` is
    that of multiprocessing, for --world-size.
    """
    require_safe_torch()  # or else the run could not be resumed
    run = partial(_train_as_rank, config, adapt, time.time() + config.cluster.max_seconds)
    try:
        if config.world_size > 1 and not find_placement().launcher:
            _launch_ranks(run, config, start_method)
        else:
            run()
    except Interrupted as stop:
        if stop.args[0] != TIME_IS_UP:
            raise
        logger.info(stop.message)


def _train_as_rank(config: TrainConfig, adapt: Adapter | None, deadline: float) -> None:
    device, placement = choose_device(config.device), find_placement(config.master_port)
    journal = Journal(config.exp_dir, placement.rank, f"-{placement.rank}" if placement.world_size > 1 else "")
    with tune_process(), ExitStack() as stack, join_ranks(device, config.cluster, placement) as ranks:
        if not ranks.is_leader:
            log_to_console(logging.ERROR)
        stack.callback(journal.unlock_folder)
        journal.leaders_lock = ranks.from_leader(journal.lock_folder)
        stack.enter_context(journal.opened())
        ranks.watchdog.deadline = deadline
        ranks.watchdog.record = lambda rank, how: journal.record(Incident("stall", "wait", how, rank=rank), alone=True)
        try:
            with raising_abandoned_error():
                describe_start(config, placement, journal)
                _run(config, adapt, ranks, device, journal)
        except BaseException as error:
            journal.record_failure(error, alone=ranks.stands_in_for_leader(error))
            raise


def _run(config: TrainConfig, adapt: Adapter | None, ranks: Ranks, device: torch.device, journal: Journal) -> None:
    ranks.on_each(lambda: check_device_can_run(device, config.loss.loss_backend, config.optim.precision))
    start = ranks.from_leader(lambda: find_start(config))
    if start.path:
        config = _with_leaders_flags(config, ranks)
    with ExitStack() as held:
        ranks.on_each(lambda: _hold_corpora(config, held))
        context = RunContext(preflight.with_fitted_batch(config, start, ranks, device), ranks, journal, device)
        _run_trainer(ranks.on_each(lambda: build_trainer(context, start)), start, adapt)


def _hold_corpora(config: TrainConfig, held: ExitStack) -> None:
    """Keep `prepare` from replacing the data under the run."""
    data = config.corpus
    for folder in (data.manifest_dir.parent if data.manifest_dir else data.data_dir, *data.add_data):
        if (folder / DESCRIPTION_NAME).is_file():
            held.enter_context(hold_data(folder))


def _run_trainer(trainer: Trainer, start: Start, adapt: Adapter | None) -> None:
    config, ranks, journal = trainer.config, trainer.ranks, trainer.journal
    release_freed_memory()
    check_ranks_agree(trainer)
    if adapt:
        adapt(trainer)
    if not config.print_diagnostics:
        with trainer.reporter.opened():
            begin_run(trainer, start)
            trainer.run()
    elif ranks.is_leader:
        batches = islice(trainer.loader.batches(trainer.position.epoch), 5)
        examples = (Examples.of(batch, trainer.tokenizer) for batch in batches)
        logger.info("Diagnostics:\n%s", preflight.diagnostics(trainer.step, examples))
    cut_short = trainer.position.epoch <= config.num_epochs and trainer.position.step >= (config.max_steps or math.inf)
    kind = "diagnostics" if config.print_diagnostics else "max-steps" if cut_short else "done"
    detail = f"{trainer.position.epoch - 1} of {config.num_epochs} epochs are done"
    journal.record(Incident(kind, "end", detail, rank=ranks.rank), quietly=True)


def _launch_ranks(run: Callable[[], None], config: TrainConfig, start_method: str) -> None:
    error, deaths = spawn_ranks(run, config.world_size, config.master_port, config.cluster.stall_timeout, start_method)
    if deaths and config.exp_dir.is_dir():  # only the launcher learns which signal has killed a rank
        with Journal(config.exp_dir, log_suffix="-launcher").opened() as journal:
            journal.now = lambda: moment_reached(config.exp_dir)
            for rank, how in deaths.items():
                journal.record(Incident("rank-died", "end", f"rank {rank} {how}", rank=rank), quietly=True)
    if error:
        raise error


def _with_leaders_flags(config: TrainConfig, ranks: Ranks) -> TrainConfig:
    """A checkpoint brings flags with it, and rank 0 may be the only one that sees it."""
    mine = config_values(config)
    values = {**ranks.from_leader(lambda: mine), **{name: mine[name] for name in per_rank_flags(config)}}
    return config_from_values(TrainConfig, values)
