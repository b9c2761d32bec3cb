"""The loss on the dev sets."""

import dataclasses
from collections.abc import Iterable

import torch

from icefall_stable.training.guard.incidents import Incident, blame
from icefall_stable.training.guard.triage import describe_error
from icefall_stable.training.step.metrics import Totals
from icefall_stable.training.step.objective import Examples
from icefall_stable.training.training_step import TrainingStep


def validate(step: TrainingStep, batches: Iterable[Examples]) -> tuple[Totals, list[Incident]]:
    """Sum over all ranks' batches, whose numbers may differ. What is left out is named, and never stops the run."""
    totals, incidents = Totals(), []
    step.model.eval()
    with torch.no_grad():
        for examples in batches:
            batch_totals, found = _validate_batch(step, examples)
            totals += batch_totals
            incidents += [dataclasses.replace(one, action="drop-validation", rank=step.ranks.rank) for one in found]
    step.model.train()
    gathered = step.ranks.gather((totals, incidents))
    return sum((part for part, _ in gathered), Totals()), [incident for _, part in gathered for incident in part]


def _validate_batch(step: TrainingStep, examples: Examples) -> tuple[Totals, list[Incident]]:
    examples, incidents = step.screen.lenient()(examples)
    incidents = [incident for incident in incidents if incident.action == "drop"]
    try:
        result = step.passes.run(examples, step=None, seed=0)
    except Exception as error:
        return Totals(), [*incidents, Incident("exception", "drop", describe_error(error), examples.cut_ids)]
    for kind, failures in (("non-finite-loss", result.non_finite), ("out-of-memory", result.out_of_memory)):
        incidents += [blame(kind, "drop", examples.cut_ids[index], reason) for index, reason in failures.items()]
    return result.totals, incidents
