"""The real training step on a batch of noise, for the benchmarks."""

import itertools
import random
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from icefall_stable.data.loading.batch import Batch
from icefall_stable.errors import UserError
from icefall_stable.model.encoder import parse_layer_count
from icefall_stable.model.families import family_in, family_named
from icefall_stable.model.family import Corpus
from icefall_stable.model.topology import topology_named
from icefall_stable.model.transducer import Transducer
from icefall_stable.options import config_from_values, every_flag, flag_name
from icefall_stable.training.config import TrainConfig
from icefall_stable.training.step.objective import Examples
from icefall_stable.training.training_step import TrainingStep

_LARGE_CORPUS = Corpus("large", 3.6e6, 3.6e6)
_FIRST_STEP = 10_000  # after the warm-up, when every loss counts
# This stands in for a trained model: the full rate, with no warm-up, would make a new model diverge.
_LOW_RATE = 1e-5
VARIED_BATCHES = 8


@dataclass(frozen=True)
class BatchShape:
    vocab_size: int
    utterances: int
    seconds: float  # of each utterance, as are the tokens
    tokens: int
    varies: bool = (
        False  # steps then take turns on `VARIED_BATCHES` shapes, with the same seconds and tokens on average
    )


class RandomStep:
    """Each call trains one step on noise. `flags` are those of `train`, and may choose any family."""

    def __init__(self, flags: Mapping[str, Any], shape: BatchShape, device: torch.device | str) -> None:
        if unknown := flags.keys() - every_flag(TrainConfig).keys():
            raise UserError(f"There is no training flag {flag_name(min(unknown))}.")
        family = family_in(flags) or family_named()
        flags = {**family.default_flags(_LARGE_CORPUS, flags), "initial_lr": _LOW_RATE, **flags, "encoder": family.name}
        self.config = config = config_from_values(TrainConfig, flags)
        torch.manual_seed(0)
        model_config = config.model.new_model(shape.vocab_size, config.loss.ctc_loss_scale > 0)
        layers = parse_layer_count(config.train_encoder_layers)
        model_config = model_config.for_run(layers, shape.utterances * shape.seconds)
        self.model = Transducer(model_config, topology_named(config.loss.rnnt_type))
        self.model.encoder.train_top_layers(layers)
        self.training = TrainingStep(self.model.to(device).train(), config)
        self.examples = _random_examples(self.model, shape)
        self._draws = random.Random(0)
        batches = [self._with_real_lengths() for _ in range(VARIED_BATCHES)] if shape.varies else [self.examples]
        self._batches = itertools.cycle(batches)
        self._numbers = itertools.count(_FIRST_STEP)

    def __call__(self) -> None:
        examples = next(self._batches)
        result = self.training.run(examples, next(self._numbers), epoch=1)
        if result.totals.utterances != len(examples) or result.incidents:
            causes = [incident.describe() for incident in result.incidents]
            raise RuntimeError(f"the step was not a healthy one, so it would mislead: {result.decision}, {causes}")

    def _with_real_lengths(self) -> Examples:
        """The same noise, cut as a bucket of the loader is: many short utterances or few long ones, nearly alike."""
        features, draw = self.examples.batch.features, self._draws.uniform
        noise, tokens = features.flatten(0, 1), list(itertools.chain(*self.examples.tokens))
        count = max(1, round(len(features) / draw(0.5, 1.25)))
        longest = int(len(noise) / count * draw(0.97, 1))
        lengths = [longest, *(int(longest * draw(0.95, 1)) for _ in range(count - 1))]
        rows = [self._draws.choices(tokens, k=round(len(tokens) * n / len(noise) * draw(0.8, 1.2))) for n in lengths]
        names, features = list(map(str, range(count))), noise[: count * longest].view(count, longest, -1)
        return Examples(Batch(names, names, features, torch.tensor(lengths)), rows)


def _random_examples(model: Transducer, shape: BatchShape) -> Examples:
    front_end, names = model.encoder.front_end, [f"random-{index}" for index in range(shape.utterances)]
    frames = round(shape.seconds * front_end.frames_per_second)
    features, lengths = torch.randn(shape.utterances, frames, front_end.dim), torch.full((shape.utterances,), frames)
    tokens = torch.randint(3, shape.vocab_size, (shape.utterances, shape.tokens)).tolist()
    return Examples(Batch(names, names, features, lengths), tokens)
