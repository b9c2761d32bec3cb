"""Putting a run's parts together from where it starts, and what happens before its first step."""

import dataclasses
import logging
from collections.abc import Iterator
from functools import partial

import numpy as np

from icefall_stable.checkpoint.training_data import TrainingData, short_digest
from icefall_stable.checkpoint.typed import Checkpoint
from icefall_stable.data.fingerprint import split_marks
from icefall_stable.data.loading.loader import TrainLoader
from icefall_stable.data.prepared import PreparedData
from icefall_stable.errors import UserError
from icefall_stable.features.front_end import FrontEnd
from icefall_stable.model.families import family_of
from icefall_stable.model.family import Run
from icefall_stable.model.scales import apply_changes, move_scales_inside
from icefall_stable.model.speed import compile_layers
from icefall_stable.options import config_values, flag_name, per_rank_flags
from icefall_stable.text.tokenizer import Tokenizer
from icefall_stable.training import preflight
from icefall_stable.training.choice import Chooser
from icefall_stable.training.context import RunContext
from icefall_stable.training.defaults import epoch_seconds
from icefall_stable.training.diagnose.dumps import DumpWriter
from icefall_stable.training.evaluation import Evaluator
from icefall_stable.training.guard.incidents import Incident
from icefall_stable.training.report.description import describe_run
from icefall_stable.training.report.reporter import Reporter
from icefall_stable.training.state.copies import RunningAverage, Snapshots
from icefall_stable.training.state.initial import (
    as_labels,
    build_model,
    check_tokenizer_spells,
    choose_tokenizer,
    starting_model,
    tell_language,
    training_texts,
)
from icefall_stable.training.state.progress import BestEpochs, Position
from icefall_stable.training.state.saver import Provenance, Saver
from icefall_stable.training.state.start import Start, set_aside_stale_files
from icefall_stable.training.step.objective import Examples
from icefall_stable.training.stored_flags import store_flags
from icefall_stable.training.trainer import Trainer
from icefall_stable.training.training_step import TrainingStep

logger = logging.getLogger(__name__)


def build_trainer(context: RunContext, start: Start) -> Trainer:
    """This changes no file of the run, which may still be refused. What it has to report goes into `start`."""
    config = context.config
    data = PreparedData(config.corpus, config.sampling)
    tokenizer = as_labels(choose_tokenizer(config, data, start), data)
    check_tokenizer_spells(data, tokenizer, start)
    step = _build_step(context, start, data, tokenizer)
    model, evaluator = step.model, Evaluator(context, data, tokenizer)
    loader = _build_loader(context, data, model.encoder.front_end)
    position, average, best = (
        Position(loader.num_batches, context.ranks.world_size),
        RunningAverage(model),
        BestEpochs(evaluator.digests),
    )
    provenance, snapshots = Provenance(context, model, tokenizer.to_bytes(), data.language), Snapshots(step)
    chooser = Chooser(context, evaluator, model, position)
    chooser.given = None if start.resumes else starting_model(config, model, tokenizer, start, data)
    training_data, changes = _record_training_data(data, tokenizer, start)

    resumed = start.checkpoint if start.resumes else Checkpoint()
    for part in (step, position, average, best, chooser) if start.resumes else ():
        part.restore(resumed)
    loader.follow(position.epoch, position.earlier_ranks)
    if start.resumes and resumed.batches_per_epoch != loader.num_batches:
        step.guard.forget_baselines()
    repairs = _fit_scales_to_clamp(step, average, config.optim.clamp) if start.path else []
    snapshots.restore(resumed, scales_have_moved=bool(repairs))
    step.last_step = position.last_step(config.num_epochs)
    start.incidents = repairs + changes + provenance.changes_since(resumed)
    start.checkpoint = Checkpoint(path=start.path)  # everything in it has been copied

    context.journal.now = lambda: (position.step, position.epoch)
    return Trainer(
        context=context,
        data=data,
        training_data=training_data,
        tokenizer=tokenizer,
        loader=loader,
        step=step,
        position=position,
        average=average,
        snapshots=snapshots,
        evaluator=evaluator,
        best=best,
        chooser=chooser,
        reporter=Reporter(context, position),
        saver=Saver(
            context, step, position, [provenance, training_data, step, position, average, best, chooser, snapshots]
        ),
    )


def begin_run(trainer: Trainer, start: Start) -> None:
    """Say what the run is and how it came to start here, put its folder in order, and try what could fail later."""
    context, position = trainer.context, trainer.position
    config, ranks, journal = context.config, context.ranks, context.journal
    describe_run(context, trainer.model, trainer.data, trainer.loader, position, is_new=start.path is None)
    if ranks.is_leader:
        journal.record(*set_aside_stale_files(config.exp_dir, start))
    if start.resumes:
        journal.record(Incident("restart", "resume", f"from {start.path}"))
    journal.record(*start.incidents)
    if any(incident.kind == "diverged" for incident in start.unusable.values()):
        trainer.lower_learning_rate("the newest checkpoint had diverged", position.step)
    if ranks.is_leader:
        journal.record(*store_flags(config))
        trainer.training_data.write_record(config.exp_dir)
        if not start.resumes and trainer.training_data.earlier:  # start.pt names it
            trainer.training_data.earlier.write_record(config.exp_dir)

    def refill_folder() -> None:
        if journal.exp_dir == config.exp_dir:
            store_flags(config)
        trainer.training_data.write_record(journal.exp_dir)
        trainer.reporter.open_tensorboard()
        trainer.saver.save_again()
        trainer.chooser.write()

    def largest_batches() -> Iterator[Examples]:
        return (Examples.of(batch, trainer.tokenizer) for batch in trainer.loader.largest_batches())

    journal.on_restore.append(refill_folder)
    if start.lacks_epoch_file:
        trainer.save_epoch(position.epoch - 1)
    trainer.watch_scales()
    if config.compile:
        ranks.on_each(lambda: preflight.try_compiler(trainer.step, largest_batches()))
    if config.scan_memory or (config.scan_memory is None and context.device.type == "cuda"):
        preflight.scan_memory(trainer.step, largest_batches())
    trainer.score_start()
    trainer.style_labels()


def _record_training_data(
    data: PreparedData, tokenizer: Tokenizer, start: Start
) -> tuple[TrainingData, list[Incident]]:
    """The record for this run's checkpoints, and what has changed since its last one."""
    before = TrainingData.in_checkpoint(start.checkpoint)
    now = TrainingData.of(data, tokenizer.to_bytes(), before)
    dev_sets = {name: split_marks(*one) for name, one in data.sets("dev").items()}
    heard = now.was_heard(np.concatenate(list(dev_sets.values()))) if dev_sets else np.zeros(0, bool)
    for name, marks in dev_sets.items():
        count, heard = heard[: len(marks)].sum(), heard[len(marks) :]
        if count:
            logger.warning(
                "%d of the %d utterances of %s are trained on, so it scores too well.", count, len(marks), name
            )
    if before is None or not start.resumes or (now.splits, now.language) == (before.splits, before.language):
        return now, []
    for corpus in filter(before.was_replaced, data.corpora.values()):
        raise UserError(
            f"{corpus.manifest_dir} now holds another corpus than {start.path} was trained on. Give the run's own data "
            f"with {'--data-dir' if corpus is data else '--add-data'}, or train on this in a new --exp-dir, with "
            f"--init-from {start.path} to keep the weights."
        )
    changed = [name for name in before.splits | now.splits if before.splits.get(name) != now.splits.get(name)]
    detail = (
        f"{', '.join(changed) or 'the normalisation'} changed; there were {before.utterances} training utterances, and "
        f"now there are {now.utterances}, of which {now.count_new()} are new"
    )
    if now.language != before.language:
        detail += f"; --language was {before.language} and is {now.language}"
    return now, [Incident("data-changed", "warn", detail)]


def check_ranks_agree(trainer: Trainer) -> None:
    values, own = config_values(trainer.config).items(), per_rank_flags(trainer.config)
    mine = {flag_name(name): value for name, value in values if name not in own}
    mine |= {"the steps per epoch": trainer.loader.num_batches, "the vocabulary size": trainer.tokenizer.vocab_size}
    mine |= shared_by_ranks(trainer.data, trainer.tokenizer, trainer.training_data)
    first, *others = trainer.ranks.gather(mine)
    for rank, theirs in enumerate(others, start=1):
        if name := next((name for name in first if first[name] != theirs[name]), None):
            raise UserError(
                f"Ranks 0 and {rank} disagree on {name}: {first[name]} and {theirs[name]}. "
                "Give every machine the same flags and the same prepared data."
            )


def shared_by_ranks(data: PreparedData, tokenizer: Tokenizer, record: TrainingData) -> dict[str, str]:
    """Digests of what must be the same on every machine. Features may differ in their last bits."""
    dev_labels = [split_marks(*one)["keys"][:, 0].tolist() for one in data.sets("dev").values()]
    return {
        "the tokenizer": short_digest(tokenizer.tokens_txt().encode()),
        "the training utterances": record.labels_digest(),
        "the dev sets": short_digest(ascii([list(data.sets("dev")), dev_labels]).encode()),
    }


def _build_step(context: RunContext, start: Start, data: PreparedData, tokenizer: Tokenizer) -> TrainingStep:
    config, ranks = context.config, context.ranks
    model = build_model(config, tokenizer, start, ranks.world_size)
    tell_language(model, data, start)
    is_new, texts = start.path is None, partial(training_texts, data)
    run = Run(config_values(config), epoch_seconds(data), tokenizer.to_bytes(), is_new, texts)
    family_of(model.config).start_training(model, run)
    model.to(context.device).train()
    if config.compile:
        compile_layers(model)
    dumps = DumpWriter(config.exp_dir, ranks.rank, config.safety.max_dump_mb * 1e6, tokenizer.to_bytes(), data.language)
    return TrainingStep(model, config, ranks, dumps)


def _build_loader(context: RunContext, data: PreparedData, front_end: FrontEnd) -> TrainLoader:
    (batches, augment), ranks = context.config.loader_flags, context.ranks
    place = {"rank": ranks.rank, "world_size": ranks.world_size}
    return TrainLoader(data, front_end, batches, augment, seed=context.config.seed, device=context.device, **place)


def _fit_scales_to_clamp(
    step: TrainingStep, average: RunningAverage, clamp: tuple[float, float] | None
) -> list[Incident]:
    """Move log-scales that the first update's clamp would otherwise cut off, which would change the model."""
    if not clamp or not (changes := move_scales_inside(step.model, *clamp, optimizer=step.optimizer)):
        return []
    apply_changes(average.weights, changes)
    average.scale_changes += map(dataclasses.asdict, changes)
    listed = ", ".join(map(str, changes[:6])) + (f" and {len(changes) - 6} more" if changes[6:] else "")
    return [Incident("scale-outside-clamp", "repair", f"moved without changing the model's outputs: {listed}")]
