"""The sizes of a Zipformer. A value for each stack is comma-separated text, as in icefall's flags."""

from dataclasses import dataclass

from icefall_stable.errors import UserError
from icefall_stable.options import flag_name

EMBED_CHANNELS = 128  # icefall has no flag for this
_PUBLISHED = {
    "downsampling_factor": "1,2,4,8,4,2",
    "num_heads": "4,4,4,8,4,4",
    "cnn_module_kernel": "31,31,15,15,15,31",
    "embed_channels": EMBED_CHANNELS,
    "decoder_dim": 512,
    "joiner_dim": 512,
}
_FOR_LAPTOPS = {"downsampling_factor": "1,2,4,2", "num_heads": "2,4,4,4", "cnn_module_kernel": "15,15,7,15"}


def _preset(base: dict, layers: str, widths: str, hidden: str, **others: int) -> dict[str, str | int]:
    return {**base, "num_encoder_layers": layers, "encoder_dim": widths, "feedforward_dim": hidden, **others}


MODEL_SIZES = {
    "zipformer-tiny": _preset(
        _FOR_LAPTOPS, "1,1,1,1", "64,96,128,96", "128,192,256,192", embed_channels=32, decoder_dim=96, joiner_dim=96
    ),
    "zipformer-small": _preset(
        _FOR_LAPTOPS, "1,2,2,1", "96,128,160,128", "192,320,384,320", embed_channels=32, decoder_dim=144, joiner_dim=144
    ),
    "zipformer-S": _preset(_PUBLISHED, "2,2,2,2,2,2", "192,256,256,256,256,256", "512,768,768,768,768,768"),
    "zipformer-M": _preset(_PUBLISHED, "2,2,3,4,3,2", "192,256,384,512,384,256", "512,768,1024,1536,1024,768"),
    "zipformer-L": _preset(_PUBLISHED, "2,2,4,5,4,2", "192,256,512,768,512,256", "512,768,1536,2048,1536,768"),
}

# In the order of `StackSizes`.
PER_STACK = (
    "downsampling_factor",
    "num_encoder_layers",
    "encoder_dim",
    "feedforward_dim",
    "num_heads",
    "cnn_module_kernel",
    "query_head_dim",
    "value_head_dim",
    "pos_head_dim",
    "encoder_unmasked_dim",
)


@dataclass(frozen=True)
class StackSizes:
    factor: int
    layers: int
    dim: int
    feedforward_dim: int
    heads: int
    kernel: int
    query_dim: int
    value_dim: int
    position_dim: int
    unmasked_dim: int

    @property
    def hidden_dims(self) -> tuple[int, int, int]:
        """Of a layer's three feed-forward modules."""
        return self.feedforward_dim * 3 // 4, self.feedforward_dim, self.feedforward_dim * 5 // 4

    @property
    def gated_dim(self) -> int:
        """The width of the non-linear attention."""
        return self.dim * 3 // 4


def numbers_in(name: str, text: object) -> list[int]:
    try:
        return [int(part) for part in str(text).split(",")]
    except ValueError:
        raise UserError(f"{flag_name(name)} must be whole numbers with commas between them, not {text!r}.") from None


def per_stack(name: str, text: str, factors: str) -> list[int]:
    """A single number stands for every stack."""
    values, count = numbers_in(name, text), len(numbers_in("downsampling_factor", factors))
    if len(values) not in (1, count):
        raise UserError(
            f"{flag_name(name)} is {text}, but --downsampling-factor {factors} makes {count} stacks. "
            "Give one number for each stack, or one for all."
        )
    return values * (count // len(values))


@dataclass(frozen=True)
class ZipformerSettings:
    """What the layers read. `ZipformerConfig` adds how to build them."""

    vocab_size: int
    downsampling_factor: str
    num_encoder_layers: str
    encoder_dim: str
    feedforward_dim: str
    num_heads: str
    cnn_module_kernel: str
    query_head_dim: str = "32"
    value_head_dim: str = "12"
    pos_head_dim: str = "4"
    encoder_unmasked_dim: str | None = None  # None: what the published models have at each width
    pos_dim: int = 48
    embed_channels: int = EMBED_CHANNELS
    decoder_dim: int = 512
    joiner_dim: int = 512
    context_size: int = 2
    ctc_head: bool = False
    use_transducer: bool = True
    causal: bool = False
    chunk_size: str = "16,32,64,-1"
    left_context_frames: str = "64,128,256,-1"
    ref_duration: float = 600.0
    seconds_per_step: float = 600.0
    initial_batch_count: float = 0.0

    def __post_init__(self) -> None:
        rules = [(name, min(self.per_stack(name)) >= 1, "at least 1") for name in PER_STACK]
        rules += [(name, getattr(self, name) >= 1, "at least 1") for name in ("joiner_dim", "context_size")]
        stacks = self.stacks
        rules += [
            ("vocab_size", self.vocab_size >= 2, "at least 2"),
            ("encoder_dim", all(stack.dim >= 2 for stack in stacks), "at least 2"),
            ("feedforward_dim", all(stack.feedforward_dim >= 2 for stack in stacks), "at least 2"),
            ("cnn_module_kernel", all(stack.kernel % 2 for stack in stacks), "odd"),
            ("encoder_unmasked_dim", all(s.unmasked_dim <= s.dim for s in stacks), "at most --encoder-dim"),
            ("pos_dim", self.pos_dim > 0 and self.pos_dim % 2 == 0, "even and positive"),
            ("embed_channels", self.embed_channels in range(8, EMBED_CHANNELS + 1, 8), "a multiple of 8, up to 128"),
            ("decoder_dim", self.decoder_dim > 0 and self.decoder_dim % 4 == 0, "a positive multiple of 4"),
        ]
        for name, holds, rule in rules:
            if not holds:
                raise UserError(f"{flag_name(name)} must be {rule}, not {getattr(self, name)}.")
        if not (self.use_transducer or self.ctc_head):
            raise UserError("--use-transducer false leaves the model without a head. Give --use-ctc true.")
        if self.causal:
            self.check_chunking(self.chunk_sizes, self.left_contexts)

    def per_stack(self, name: str) -> list[int]:
        if name == "encoder_unmasked_dim" and self.encoder_unmasked_dim is None:
            return [
                min(dim, 192 if dim <= 256 else 256 if dim <= 512 else 320) for dim in self.per_stack("encoder_dim")
            ]
        return per_stack(name, getattr(self, name), self.downsampling_factor)

    @property
    def stacks(self) -> list[StackSizes]:
        return [StackSizes(*sizes) for sizes in zip(*map(self.per_stack, PER_STACK), strict=True)]

    @property
    def chunk_sizes(self) -> list[int]:
        return numbers_in("chunk_size", self.chunk_size)

    @property
    def left_contexts(self) -> list[int]:
        return numbers_in("left_context_frames", self.left_context_frames)

    def check_chunking(self, chunk_sizes: list[int], left_contexts: list[int]) -> None:
        """A chunk holds whole frames of every stack, and of the output."""
        factors = sorted({2, *self.per_stack("downsampling_factor")} - {1})
        for size in chunk_sizes:
            if size != -1 and (size < 1 or any(size % factor for factor in factors)):
                raise UserError(
                    f"--chunk-size must be a positive multiple of {' and '.join(map(str, factors))} for this model, "
                    f"or -1 for the whole utterance, not {size}."
                )
        if (least := min(left_contexts)) < -1:
            raise UserError(f"--left-context-frames must be at least 0, or -1 for all earlier frames, not {least}.")

    def batch_count(self, step: int | None) -> float:
        """The clock of the schedules, which counts batches of `ref_duration` seconds."""
        if step is None:
            return float("inf")
        return self.initial_batch_count + max(0, step - 1) * self.seconds_per_step / self.ref_duration
