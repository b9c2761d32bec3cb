"""The flags of a training run. The defaults here are icefall's; `plan.py` adapts them to the corpus."""

import dataclasses
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from icefall_stable.data.config import DataConfig
from icefall_stable.errors import UserError
from icefall_stable.model.conformer.config import MODEL_SIZES, ModelConfig
from icefall_stable.options import check_options, flag_name, option
from icefall_stable.training.guard.decisions import GuardConfig
from icefall_stable.training.step.objective import LossConfig

# Flags that say where and how the data is read, without changing what is computed.
MACHINE_FLAGS = ("exp_dir", "data_dir", "manifest_dir", "bpe_model", "init_from", "num_workers")
_LEAST_FADE = 0.02
_REGULARISATION = ("dropout", "layer_dropout", "aux_layer_period")


@dataclass(frozen=True)
class ModelOptions:
    """Model. A run that starts from a checkpoint has that checkpoint's sizes."""

    model_size: str | None = option(None, "a preset, which the size flags override", choices=tuple(MODEL_SIZES))
    num_encoder_layers: int | None = option(None, "Conformer layers", minimum=1)
    encoder_dim: int | None = option(None, "width of the encoder", minimum=2)
    dim_feedforward: int | None = option(None, "width of its feed-forward modules", minimum=1)
    nhead: int | None = option(None, "attention heads", minimum=1)
    decoder_dim: int | None = option(None, "width of the decoder", minimum=1)
    joiner_dim: int | None = option(None, "width of the joiner", minimum=1)
    context_size: int | None = option(None, "tokens that the decoder sees (default: 2)", minimum=1)
    subsampling_factor: int | None = option(None, "feature frames per encoder frame (default: 4)", choices=(4, 2))
    cnn_module_kernel: int | None = option(None, "frames that a layer's convolution sees (default: 31)", minimum=1)
    dropout: float = option(0.1, "dropout rate in the encoder", minimum=0, maximum=0.9)
    layer_dropout: float = option(0.075, "chance that a layer is all but bypassed for a batch", minimum=0, maximum=1)
    aux_layer_period: int = option(3, "RandomCombine mixes in every so many layers; 0 turns it off", minimum=0)

    def __post_init__(self) -> None:
        check_options(self)

    def new_model(self, vocab_size: int, ctc_head: bool) -> ModelConfig:
        values = {**MODEL_SIZES[self.model_size or "stateless4"], **self._sizes(), **self._regularisation()}
        return ModelConfig(vocab_size=vocab_size, ctc_head=ctc_head, **values)

    def stored_model(self, stored: ModelConfig, source: Path) -> ModelConfig:
        """`stored` with this run's regularisation. Size flags may repeat it, but not contradict it."""
        for name, value in self._sizes().items():
            if value != getattr(stored, name):
                raise UserError(
                    f"{source} has {flag_name(name)} {getattr(stored, name)}, but the flags ask for {value}. "
                    "Leave the size flags out, or train the other model in a new --exp-dir."
                )
        return dataclasses.replace(stored, **self._regularisation())

    def _sizes(self) -> dict[str, Any]:
        flags = {name: value for name, value in vars(self).items() if name not in ("model_size", *_REGULARISATION)}
        preset = MODEL_SIZES[self.model_size] if self.model_size else {}
        return {**preset, **{name: value for name, value in flags.items() if value is not None}}

    def _regularisation(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _REGULARISATION}


SHAPE_FLAGS = tuple(field.name for field in dataclasses.fields(ModelOptions) if field.name not in _REGULARISATION)


@dataclass(frozen=True)
class OptimConfig:
    """Optimizer."""

    initial_lr: float = option(0.003, "the learning rate before Eden lowers it", minimum=0)
    lr_batches: float = option(5000.0, "steps after which the rate starts to fall", above=0)
    lr_epochs: float = option(6.0, "epochs after which the rate starts to fall", above=0)
    lr_fade: float = option(0.0, "share of the run, at its end, over which the rate fades out", minimum=0, maximum=1)
    clamp_scalars: bool = option(True, "keep log-scales between --scalar-min and --scalar-max")
    scalar_min: float = option(-10.0, "lower end of the clamp")
    scalar_max: float = option(2.0, "upper end of the clamp")
    precision: str = option("fp32", "type of the model's arithmetic", choices=("fp32", "bf16", "fp16"))

    def __post_init__(self) -> None:
        check_options(self)
        if self.scalar_min >= self.scalar_max:
            raise UserError(f"--scalar-min ({self.scalar_min}) must be below --scalar-max ({self.scalar_max}).")

    def fade(self, step: int, last_step: float) -> float:
        """The factor on Eden's rate. In a short run Eden barely falls, and the weights would never settle."""
        return min(1.0, max(_LEAST_FADE, (1 - step / last_step) / self.lr_fade)) if self.lr_fade else 1.0

    @property
    def clamp(self) -> tuple[float, float] | None:
        return (self.scalar_min, self.scalar_max) if self.clamp_scalars else None


@dataclass(frozen=True)
class TrainConfig:
    """Run."""

    exp_dir: Path = option(Path("exp"), "the folder for checkpoints, logs and incidents")
    num_epochs: int = option(30, "the last epoch to train", minimum=1)
    max_steps: int | None = option(None, "save and stop once this many steps are done", minimum=1)
    start_epoch: int = option(1, "above 1, go back to epoch-<this - 1>.pt rather than the newest file", minimum=0)
    start_batch: int = option(0, "above 0, go back to checkpoint-<this>.pt; wins over --start-epoch", minimum=0)
    init_from: Path | None = option(None, "fine-tune the weights of this checkpoint, ours or icefall's")
    gentle_start: bool = option(False, "initialise the front end to suit the features; helps a short run")
    seed: int = option(42, "decides initial weights, batches, augmentation and dropout", minimum=0, maximum=2**32 - 1)

    device: str = option("auto", "auto takes a GPU if there is one", choices=("auto", "cpu", "cuda"))
    world_size: int = option(1, "processes to start on this machine, one per GPU; ignored under torchrun", minimum=1)
    master_port: int = option(12354, "the port on which those processes meet", minimum=1, maximum=65535)
    compile: bool = option(False, "compile the encoder's layers with torch.compile")
    scan_memory: bool | None = option(None, "try the largest batches before training (default: on a GPU)")

    save_every_n: int = option(4000, "steps between checkpoint-<n>.pt files", minimum=1)
    keep_last_k: int = option(30, "how many of those to keep", minimum=1)
    average_period: int = option(100, "steps between updates of the running average of the weights", minimum=1)
    suggested_avg: int = option(10, "the --avg that decoding and export use when they are given none", minimum=1)
    log_interval: int = option(50, "steps between log lines", minimum=1)
    valid_interval: int = option(3000, "steps between validations; each epoch also ends with one", minimum=1)
    tensorboard: bool = option(True, "write curves to EXP_DIR/tensorboard")
    print_diagnostics: bool = option(False, "print statistics of each module over five batches, instead of training")

    model: ModelOptions = field(default_factory=ModelOptions)
    loss: LossConfig = field(default_factory=LossConfig)
    optim: OptimConfig = field(default_factory=OptimConfig)
    safety: GuardConfig = field(default_factory=GuardConfig)
    data: DataConfig = field(default_factory=DataConfig)

    def __post_init__(self) -> None:
        check_options(self)
        if self.safety.t_less_than_s == "keep" and self.loss.rnnt_type != "regular":
            raise UserError(
                f"--t-less-than-s keep needs --rnnt-type regular: the {self.loss.rnnt_type} type emits at most one "
                "token per frame. Choose --t-less-than-s drop, or the regular type."
            )
        if self.loss.lm_scale + self.loss.am_scale > 1:
            raise UserError("--lm-scale and --am-scale are shares of one loss, and must not add up to more than 1.")
