"""What the log says about a run before it trains, with advice where its settings look wrong."""

import logging
from collections import defaultdict

from icefall_stable import losses
from icefall_stable.common.console import briefly
from icefall_stable.data.loading.loader import TrainLoader
from icefall_stable.data.prepared import PreparedData
from icefall_stable.model.published import RECOMMENDED
from icefall_stable.model.transducer import Transducer
from icefall_stable.options import config_values, convert, declared, flag_name
from icefall_stable.training.cluster.placement import Placement, slurm_job, unused_slurm_tasks
from icefall_stable.training.config import Origin, TrainConfig
from icefall_stable.training.context import RunContext
from icefall_stable.training.defaults import SMALL_CORPUS_SECONDS, epoch_seconds, recorded_seconds
from icefall_stable.training.folder_lock import this_process
from icefall_stable.training.journal import Journal
from icefall_stable.training.state.progress import Position
from icefall_stable.training.state.saver import environment

logger = logging.getLogger(__name__)


def unusual_flags(config: TrainConfig) -> str:
    """Those that are not at icefall's defaults, grouped by where they came from."""
    values, groups = config_values(config), defaultdict(list)
    for name, flag in declared(config).items():
        if convert(name, values[name], flag.kind) != flag.default:
            groups[config.origins.get(name, Origin.GIVEN).value].append(f"{flag_name(name)} {values[name]}")
    return "; ".join(f"{' '.join(flags)} ({origin})" for origin, flags in groups.items()) or "none"


def describe_start(config: TrainConfig, placement: Placement, journal: Journal) -> None:
    if placement.rank == 0:
        ranks = f", the first of {placement.world_size} ranks" if placement.world_size > 1 else ""
        journal.record_start(this_process() + ranks + slurm_job())
    logger.info("Environment: %s", environment(), extra=briefly(""))
    where = briefly(f"The flags, the environment and icefall's full lines are in {journal.exp_dir / 'log'}.")
    logger.info("Flags that are not at icefall's defaults: %s", unusual_flags(config), extra=where)
    if config.world_size not in (1, placement.world_size):
        started = f"{placement.launcher} says that there are {placement.world_size} ranks"
        logger.warning("--world-size %d is ignored, because %s.", config.world_size, started)
    if placement.world_size == 1 and (tasks := unused_slurm_tasks()) > 1:
        logger.warning("This job has %d tasks, but trains on one. Start the command with srun to use them all.", tasks)


def describe_run(
    context: RunContext, model: Transducer, data: PreparedData, loader: TrainLoader, position: Position, is_new: bool
) -> None:
    config, device = context.config, context.device
    with losses.use_backend(config.loss.loss_backend):
        backend = losses.backend_name(device)
    size = f"Model: {sum(one.numel() for one in model.parameters()):,} parameters"
    size += " besides the frozen published ones" * (model.config.base is not None)
    logger.info("%s, %s", size, model.config, extra=briefly(size))
    logger.info("Device: %s; ranks: %d; loss back end: %s", device, context.ranks.world_size, backend)
    tf32 = ", with TF32 for float32 products" if device.type == "cuda" else ""
    logger.info("Precision: %s%s", config.optim.precision, tf32)
    logger.info("An epoch has %d steps and %.2f hours.", loader.num_batches, epoch_seconds(data) / 3600)
    for group in loader.excluded:
        if group.kind == "speed-copy":  # no speech is lost, and a CPU leaves them out by default
            logger.info("%d speed-perturbed copies are left out; --speed-copies true trains on them too.", group.count)
        else:
            logger.warning("%s", group)
    if position.epoch > config.num_epochs:
        logger.info("All %d epochs are done already. Raise --num-epochs to train on.", position.epoch - 1)
    elif position.last_step(config.num_epochs) < 2 * config.loss.warm_step and not config.max_steps:
        logger.warning("The run ends before its warm-up does. Lower --warm-step, or raise --num-epochs.")
    if not data.sets("dev"):
        logger.warning("%s has no dev set, so there is no validation.", config.corpus.data_dir)
    could_be_parakeet = "pretrained" not in config_values(config) and not model.encoder.can_stream
    if is_new and recorded_seconds(data) < SMALL_CORPUS_SECONDS and could_be_parakeet:
        logger.info("With this little speech, --pretrained %s is usually far more accurate.", RECOMMENDED)
