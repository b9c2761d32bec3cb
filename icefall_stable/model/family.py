"""What a family of models tells the rest of the package. docs/internals/architecture.md shows how to add one."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal

from torch import Tensor

from icefall_stable.errors import UserError
from icefall_stable.model.health import Problem, ScaleHealth, check_scales
from icefall_stable.model.onnx_format import OnnxFormat
from icefall_stable.model.transducer import Transducer, TransducerConfig
from icefall_stable.options import Flags, Options, Scope, flag_name, scoped
from icefall_stable.text.tokenizer import Tokenizer

ICEFALL_CONTEXT = 2  # its default --context-size, at which it gives a decoder of one token a random convolution


@dataclass(frozen=True)
class Corpus:
    """What a run's defaults depend on. An epoch also counts the speed-perturbed copies of the recorded speech."""

    size: Literal["small", "medium", "large"]  # under 10 hours, under 80, or more
    recorded_seconds: float
    epoch_seconds: float
    has_own_style: bool = False  # whether its capitals and punctuation are to be learnt


@dataclass(frozen=True)
class Run:
    """What a family may want to know when training starts or resumes."""

    flags: Mapping[str, Any]
    epoch_seconds: float
    tokenizer: bytes
    is_new: bool  # whether the weights come from no checkpoint
    texts: Callable[[], list[str]]  # a sample of the training texts


class FamilyOptions(Options):
    """A family's flags, as a frozen dataclass. A size is None unless it was chosen, as a checkpoint may decide it."""

    config_class: ClassVar[type[TransducerConfig]]
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {}  # for a field `model_size`
    default_preset: ClassVar[str | None] = None
    default_scope = Scope.MODEL  # a flag that may change when a checkpoint is trained on states another

    def shape_flags(self) -> list[str]:
        return scoped(self, Scope.MODEL)

    def new_model(self, vocab_size: int, ctc_head: bool) -> TransducerConfig:
        preset = self.presets.get(getattr(self, "model_size", None) or self.default_preset or "", {})
        values = {**preset, **self._sizes(), **self._regularisation(), "vocab_size": vocab_size, "ctc_head": ctc_head}
        return self.config_class(**values)

    def stored_model(self, stored: Any, source: Path) -> TransducerConfig:
        """`stored` with this run's regularisation. Size flags may repeat it, but not contradict it."""
        if stored.family != self.config_class.family:
            raise UserError(
                f"{source} has --encoder {stored.family}, but the flags ask for {self.config_class.family}. "
                "Leave the model's flags out, or train the other model in a new --exp-dir."
            )
        for name, value in self._sizes().items():
            if value != getattr(stored, name):
                raise UserError(
                    f"{source} has {flag_name(name)} {getattr(stored, name)}, but the flags ask for {value}. "
                    "Leave the size flags out, or train the other model in a new --exp-dir."
                )
        return dataclasses.replace(stored, **self._regularisation())

    def _sizes(self) -> dict[str, Any]:
        chosen = {name: value for name in self.shape_flags() if (value := getattr(self, name)) is not None}
        return {**self.presets.get(chosen.pop("model_size", ""), {}), **chosen}

    def _regularisation(self) -> dict[str, Any]:
        """The other flags that the model's configuration has, where they are set."""
        names = {field.name for field in dataclasses.fields(self.config_class)} - {*self.shape_flags()}  # type: ignore[arg-type]
        return {name: value for name, value in vars(self).items() if name in names and value is not None}


class Family:
    """Only `options_class` is required."""

    options_class: type[FamilyOptions]
    icefall_recipes = ""  # those whose checkpoints `recognise` knows
    icefall_sizes: tuple[str, ...] = ()  # the flags that their decoding scripts repeat, and we compare with the model
    kept_in_fine_tuning: tuple[str, ...] = ()  # the trainer's flags that have that scope only in this family
    scale_limits: tuple[float, float] | None = None  # where the model itself holds its log-scales, in place of a clamp

    @property
    def name(self) -> str:
        return self.options_class.config_class.family

    def is_implied_by(self, flags: Mapping[str, Any]) -> bool:
        """Whether the flags choose this family without --encoder."""
        return flags.get("model_size") in self.options_class.presets

    def default_flags(self, corpus: Corpus, chosen: Mapping[str, Any]) -> Flags:
        """Any training flags, such as the optimizer's, that suit this family on the corpus beside those `chosen`."""
        return {}

    def flags_of_model(self, config: TransducerConfig) -> Flags:
        """What `default_flags` must know of the model of --init-from, as if those flags had been chosen."""
        return {}

    def tokenizer_for(
        self, options: FamilyOptions, texts: Callable[[], list[str]], has_own_style: Callable[[], bool]
    ) -> bytes | None:
        """The SentencePiece model of a new run on these texts, if it is not the one that was prepared with them."""
        return None

    def start_training(self, model: Transducer, run: Run) -> None:
        """Called on each rank once the model has its weights, before the optimizer is made."""

    def parameter_groups(self, model: Transducer) -> list[dict[str, Any]]:
        """The optimizer's groups. A group's learning rate is multiplied by its "rate_factor"."""
        return [{"params": list(model.parameters())}]

    def recognise(self, weights: Mapping[str, Tensor], flags: Mapping[str, Any]) -> TransducerConfig | None:
        """The configuration of a checkpoint that icefall wrote, or None if its weights are another family's."""
        return None

    def import_weights(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        """Stored weights, ours or icefall's, under the names that the model has."""
        return weights

    def self_contained(self, model: Transducer) -> Transducer:
        """The model to export, whose state dict is all that it needs. It may take over the parts of `model`."""
        return model

    def export_for_transformers(
        self, model: Transducer, trained: TransducerConfig, tokenizer: Tokenizer, folder: Path
    ) -> None:
        """Write a `self_contained` model, whose configuration was `trained`, if transformers has its class."""

    def export_for_icefall(self, model: Transducer) -> dict[str, Any] | None:
        """The entries of a checkpoint that must differ for icefall's scripts to load it, if any."""
        return None

    def unfit_for_icefall(self, model: Transducer) -> str | None:
        """Why icefall's code would decode any form of this model wrongly, if it would."""
        return None

    def icefall_flags(self, model: Transducer) -> Flags:
        """What icefall's scripts must be told about the exported model. They do not notice missing layers."""
        return {}

    def flags_from_icefall(self, flags: Mapping[str, Any]) -> Flags:
        """The training flags of one of icefall's checkpoints that have other names or defaults here."""
        return {}

    def onnx_format(self, model: Transducer, streaming: bool, ctc: bool) -> OnnxFormat:
        """The encoder's graph, for a stream or whole utterances, and for the CTC head or the joiner."""
        if streaming or ctc:
            flag = "--streaming false" if streaming else "--onnx-head transducer"
            raise UserError(f"sherpa-onnx cannot run such a graph of --encoder {self.name}. Give {flag}.")
        factor = model.encoder.subsampling_factor
        return OnnxFormat({"model_type": self.name, "version": 1, "subsampling_factor": factor})

    def check_weights(self, model: Transducer, low: float, high: float) -> tuple[list[ScaleHealth], list[Problem]]:
        """What `inspect` reports, given the clamp on log-scales."""
        return check_scales(model, low, high)
