"""What training minimises: the simple loss, the pruned loss and, optionally, CTC, for each utterance."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from icefall_stable import losses
from icefall_stable.common.constants import BLANK
from icefall_stable.common.transfer import to_device
from icefall_stable.data.loading.batch import Batch
from icefall_stable.features.config import AugmentConfig
from icefall_stable.features.front_end import FrontEnd
from icefall_stable.features.spec_augment import mask_batch
from icefall_stable.model.encoder import Progress, padding_mask
from icefall_stable.model.topology import CTC, RNNT_TYPES
from icefall_stable.model.transducer import Outputs, Transducer
from icefall_stable.options import Options, Scope, option
from icefall_stable.text.tokenizer import Tokenizer
from icefall_stable.training.step.shapes import with_rounded_frames, with_rounded_tokens

AUTOCAST_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_CTC_GUIDES_UNTIL = 4  # times --ctc-first-steps

Result = TypeVar("Result")


@dataclass(frozen=True)
class LossConfig(Options):
    """Loss."""

    prune_range: int = option(5, "width of the pruning band, in tokens", minimum=1)
    prune_bounds: str = option("paper", "how the band is chosen", choices=("paper", "legacy", "search"))
    rnnt_type: str = option("regular", "the topology", choices=tuple(RNNT_TYPES), scope=Scope.FINE_TUNING)
    lm_scale: float = option(0.25, "weight of the LM-only term of the simple loss", minimum=0, maximum=1)
    am_scale: float = option(0.0, "weight of the AM-only term of the simple loss", minimum=0, maximum=1)
    simple_loss_scale: float = option(0.5, "weight of the simple loss", minimum=0)
    ctc_loss_scale: float = option(0.0, "weight of the CTC loss; 0 is no head", minimum=0, scope=Scope.FINE_TUNING)
    delay_penalty: float = option(0.0, "reward for emitting early, applied after twice --warm-step", minimum=0)
    warm_step: int = option(3000, "steps of layer warm-up; the pruned loss has full weight after twice this", minimum=0)
    loss_backend: str = option("auto", "what runs the losses", choices=("auto", "native", "k2", "torch"))
    use_cr_ctc: bool = option(False, "CR-CTC: make the CTC outputs of two masked views agree")
    cr_loss_scale: float = option(0.2, "weight of that agreement, reached at --warm-step", minimum=0)
    time_mask_ratio: float = option(2.5, "the views have this many times SpecAugment's time masks", above=0, maximum=10)
    view_masks: AugmentConfig = field(default_factory=AugmentConfig)  # the run's own
    loss_warmup: str = option("stages", "how the pruned loss enters", choices=("stages", "linear"))
    ctc_first_steps: int = option(0, "first steps that train only the CTC head, if there is one", minimum=0)

    def warmup(self, step: int | None) -> float:
        """The share of the warm-up that has passed at `step`; None stands for a fully trained model."""
        return 2.0 if step is None or self.warm_step == 0 else min(2.0, step / self.warm_step)

    def trains_ctc_alone(self, step: int | None) -> bool:
        return step is not None and 0 < step <= self.ctc_first_steps and self.ctc_loss_scale > 0

    def follows_ctc(self, step: int | None) -> bool:
        """Whether the simple loss is only the CTC head, untrained, so that the band follows CTC's alignment.

        Before the encoder tells tokens apart, the simple loss does best to wait in the first state and emit all tokens
        in the last frames. Its decoder side then forbids blanks between tokens, and no other alignment is found again.
        """
        last = _CTC_GUIDES_UNTIL * self.ctc_first_steps
        return step is not None and self.ctc_first_steps < step <= last and self.ctc_loss_scale > 0

    def pruned_loss_scale(self, step: int | None) -> float:
        """The band is meaningless until the simple loss has learnt an alignment, so its loss enters gradually."""
        if self.loss_warmup == "linear":
            return 0.1 + 0.9 * min(1.0, self.warmup(step))
        return (0.0, 0.1, 1.0)[int(self.warmup(step))]

    def weights(self, step: int | None) -> dict[str, float]:
        """Of each term. In the linear warm-up, the simple loss's falls from 1 while the pruned loss's rises."""
        warmed = min(1.0, self.warmup(step))
        is_linear = self.loss_warmup == "linear"
        return {
            "simple_loss": 1 - warmed * (1 - self.simple_loss_scale) if is_linear else self.simple_loss_scale,
            "pruned_loss": self.pruned_loss_scale(step),
            "ctc_loss": self.ctc_loss_scale,
            "cr_loss": warmed * self.cr_loss_scale,
        }


@dataclass(frozen=True)
class Examples:
    """A batch with the tokens of its transcripts."""

    batch: Batch
    tokens: list[list[int]]

    @classmethod
    def of(cls, batch: Batch, tokenizer: Tokenizer) -> "Examples":
        return cls(batch, [tokenizer.encode(text) for text in batch.texts])

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def cut_ids(self) -> list[str]:
        return self.batch.cut_ids

    @cached_property
    def decoder_input(self) -> Tensor:
        """(N, S + 1): blank, then the tokens, padded with blanks."""
        return pad_sequence([torch.tensor([BLANK, *row]) for row in self.tokens], batch_first=True, padding_value=BLANK)

    def select(self, indices: Sequence[int]) -> "Examples":
        if list(indices) == list(range(len(self))):
            return self
        return Examples(self.batch.select(list(indices)), [self.tokens[index] for index in indices])


@dataclass(frozen=True)
class UtteranceLosses:
    """`terms` are (N,) each, under the names that the log gives them. The first, "loss", weighs and adds the others.

    With CR-CTC they are means over an utterance's two views.
    """

    terms: dict[str, Tensor]
    lattice: losses.TransducerLosses | None  # the occupancies and the band, if the transducer ran

    @property
    def total(self) -> Tensor:
        return self.terms["loss"]


class Objective:
    """Runs the model and the losses on examples that have passed screening."""

    def __init__(self, model: Transducer, config: LossConfig, precision: str = "fp32") -> None:
        self.model = model
        self.config = config
        self.precision = precision
        self.device = next(model.parameters()).device

    def __call__(self, examples: Examples, step: int | None, encoder_out: Tensor | None = None) -> UtteranceLosses:
        """The losses with the warm-up of `step`. Validation passes None, and may have the `encoder_out` already."""
        config = self.config
        has_views = config.use_cr_ctc and step is not None
        if config.use_cr_ctc and step is not None:
            batch = replace(examples.batch, features=to_device(examples.batch.features, self.device))
            views = two_views(batch, self.model.encoder.front_end, config.view_masks, config.time_mask_ratio, step)
            examples = Examples(views, examples.tokens * 2)
        outputs = self.run_model(examples, step, encoder_out)
        with losses.use_backend(config.loss_backend):
            if outputs.am is not None and outputs.simple_am is None:
                loss = self.self_pruned(losses.self_pruned_loss, outputs, examples)
                return UtteranceLosses({"loss": loss, "pruned_loss": loss}, None)
            lattice = self._transducer_losses(outputs, examples, step) if outputs.am is not None else None
            others = self._ctc_terms(outputs.ctc_logits, examples, has_views) if outputs.ctc_logits is not None else {}
        if lattice:
            terms = {"simple_loss": lattice.simple, "pruned_loss": lattice.pruned, **others}
        else:  # their curves have no gap
            terms = dict.fromkeys(("simple_loss", "pruned_loss"), torch.zeros_like(others["ctc_loss"])) | others
        weights = config.weights(step) | ({} if lattice else {"ctc_loss": 1.0})
        terms = {"loss": reduce(torch.add, (weights[name] * term for name, term in terms.items())), **terms}
        if has_views:
            terms = {name: term.view(2, -1).mean(dim=0) for name, term in terms.items()}
        return UtteranceLosses(terms, lattice)

    def run_model(self, examples: Examples, step: int | None, encoder_out: Tensor | None = None) -> Outputs:
        model, config, batch = self.model, self.config, examples.batch
        ctc_alone = config.trains_ctc_alone(step) or not model.topology.has_joiner
        on_gpu, tokens = self.device.type == "cuda", examples.decoder_input
        rounded = None if ctc_alone else to_device(with_rounded_tokens(tokens) if on_gpu else tokens, self.device)
        model.encoder.set_progress(Progress(step, config.warmup(step)))
        dtype = AUTOCAST_TYPES.get(self.precision)
        with torch.autocast(self.device.type, dtype, enabled=dtype is not None):
            if encoder_out is None:
                encoder_out = self._encode(batch)
            outputs = model.outputs(encoder_out, rounded, with_ctc=ctc_alone or config.ctc_loss_scale > 0)
        if on_gpu:
            lm, simple_lm = (x if x is None else x[:, : tokens.size(1)] for x in (outputs.lm, outputs.simple_lm))
            outputs = outputs._replace(lm=lm, simple_lm=simple_lm)
        if config.follows_ctc(step) and outputs.simple_am is not None and outputs.simple_lm is not None:
            return outputs._replace(simple_am=outputs.simple_am.detach(), simple_lm=torch.zeros_like(outputs.simple_lm))
        return outputs

    def _encode(self, batch: Batch) -> Tensor:
        encoder, features = self.model.encoder, to_device(batch.features, self.device)
        if not features.is_cuda:
            return encoder(features, batch.lengths)[0]
        output, _ = encoder(with_rounded_frames(features, encoder.front_end.padding_value), batch.lengths)
        return output[:, : encoder.output_frames(features.size(1))]

    def boundary(self, examples: Examples) -> Tensor:
        """(N, 4), on the host: two zeros, the tokens and the frames."""
        boundary = torch.zeros(len(examples), 4, dtype=torch.int64)
        boundary[:, 2] = torch.tensor([len(row) for row in examples.tokens])
        boundary[:, 3] = self.model.encoder.output_frames(examples.batch.lengths)
        return boundary

    def _transducer_losses(self, outputs: Outputs, examples: Examples, step: int | None) -> losses.TransducerLosses:
        config, joiner, (am, lm, simple_am, simple_lm, _) = self.config, self.model.joiner, outputs
        assert am is not None and lm is not None and simple_am is not None and simple_lm is not None
        return losses.transducer_losses(
            simple_am,
            simple_lm,
            am,
            lm,
            joiner.output_linear.get_weight(),
            joiner.output_linear.get_bias(),
            examples.decoder_input[:, 1:],  # these two are on the host, where the losses check them
            self.boundary(examples),
            termination_symbol=BLANK,
            s_range=config.prune_range,
            bounds=config.prune_bounds,
            rnnt_type=self.model.topology.name,
            lm_only_scale=config.lm_scale,
            am_only_scale=config.am_scale,
            delay_penalty=config.delay_penalty if config.warmup(step) >= 2 else 0.0,
            expect_pruned_grad=config.pruned_loss_scale(step) > 0,
            activation=joiner.activation,
            product_dtype=AUTOCAST_TYPES.get(self.precision) if self.device.type == "cuda" else None,
        )

    def self_pruned(self, function: Callable[..., Result], outputs: Outputs, examples: Examples) -> Result:
        """Call `losses.self_pruned_loss`, or another function of its arguments."""
        joiner, output = self.model.joiner, self.model.joiner.output_linear
        return function(
            outputs.am,
            outputs.lm,
            output.get_weight(),
            output.get_bias(),
            symbols=examples.decoder_input[:, 1:],
            boundary=self.boundary(examples),
            termination_symbol=BLANK,
            s_range=self.config.prune_range,
            activation=joiner.activation,
            durations=self.model.topology.durations or None,
            product_dtype=AUTOCAST_TYPES.get(self.precision),
        )

    def _ctc_terms(self, logits: Tensor, examples: Examples, has_views: bool) -> dict[str, Tensor]:
        """An utterance with too few frames, which screening has named, has a CTC loss of 0."""
        log_probs, targets = logits.float().log_softmax(dim=-1), examples.decoder_input[:, 1:]
        lengths, frames = self.boundary(examples).T[2:].contiguous()
        ctc = losses.ctc_loss(log_probs.transpose(0, 1), targets, frames, lengths, blank=BLANK, reduction="none")
        too_few_frames = torch.tensor([CTC.frames_needed(row) for row in examples.tokens]) > frames
        terms = {"ctc_loss": ctc.masked_fill(to_device(too_few_frames, self.device), 0.0)}
        return terms | ({"cr_loss": consistency_losses(log_probs, to_device(frames, self.device))} if has_views else {})


def two_views(batch: Batch, front_end: FrontEnd, masking: AugmentConfig, time_ratio: float, step: int) -> Batch:
    """For CR-CTC (Yao et al., 2024): the batch twice over, differently masked, on its features' device.

    The views are made inside the step, from its seed. So a batch, a dump and an incident hold each utterance once.
    """
    features, lengths = batch.features.repeat(2, 1, 1), batch.lengths.repeat(2)
    if step > masking.clean_steps:
        features = mask_batch(features, lengths.tolist(), front_end, masking, time_ratio)
    return Batch(batch.cut_ids * 2, batch.texts * 2, features, lengths)


def consistency_losses(log_probs: Tensor, frames: Tensor) -> Tensor:
    """For each view in (2N, T, V), the sum over its `frames` (2N,) of KL(the other view ‖ this one).

    No gradient passes through the other view.
    """
    other = log_probs.detach().roll(len(log_probs) // 2, dims=0)
    divergence = torch.nn.functional.kl_div(log_probs, other, reduction="none", log_target=True).sum(dim=2)
    return divergence.masked_fill(padding_mask(frames, log_probs.size(1)), 0.0).sum(dim=1)
