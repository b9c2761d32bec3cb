"""The sizes and regularisation of a Conformer transducer."""

from dataclasses import dataclass

from icefall_stable.errors import UserError
from icefall_stable.options import flag_name

_SIZE_FIELDS = ("num_encoder_layers", "encoder_dim", "dim_feedforward", "nhead", "decoder_dim", "joiner_dim")
MODEL_SIZES: dict[str, dict[str, int]] = {
    name: dict(zip(_SIZE_FIELDS, sizes, strict=True))
    for name, sizes in {
        "tiny": (2, 96, 384, 4, 96, 96),
        "small": (4, 144, 576, 4, 144, 144),
        "stateless4": (12, 512, 2048, 8, 512, 512),
        "stateless5-M": (18, 256, 1024, 4, 512, 512),
        "stateless5-B": (24, 384, 1536, 8, 512, 512),
        "stateless5-L": (18, 512, 2048, 8, 512, 512),
    }.items()
}


@dataclass(frozen=True)
class ConformerSettings:
    """What the layers read. `ConformerConfig` adds how to build them."""

    vocab_size: int
    num_encoder_layers: int
    encoder_dim: int
    dim_feedforward: int
    nhead: int
    decoder_dim: int
    joiner_dim: int
    context_size: int = 2
    subsampling_factor: int = 4
    ctc_head: bool = False
    dropout: float = 0.1
    layer_dropout: float = 0.075
    aux_layer_period: int = 3  # 0 turns RandomCombine off
    cnn_module_kernel: int = 31
    feature_dim: int = 80

    def __post_init__(self) -> None:
        rules = [(name, getattr(self, name) >= 1, "at least 1") for name in (*_SIZE_FIELDS, "context_size")]
        rules += [
            ("vocab_size", self.vocab_size >= 2, "at least 2"),
            ("encoder_dim", self.encoder_dim % 2 == 0, "even"),
            ("encoder_dim", self.encoder_dim % max(self.nhead, 1) == 0, f"a multiple of --nhead ({self.nhead})"),
            ("subsampling_factor", self.subsampling_factor in (2, 4), "2 or 4"),
            ("dropout", 0 <= self.dropout < 1, "at least 0 and less than 1"),
            ("layer_dropout", 0 <= self.layer_dropout <= 1, "between 0 and 1"),
            ("aux_layer_period", self.aux_layer_period >= 0, "at least 0"),
            ("cnn_module_kernel", self.cnn_module_kernel > 0 and self.cnn_module_kernel % 2 == 1, "odd and positive"),
            ("feature_dim", self.feature_dim >= 7, "at least 7"),
        ]
        for name, holds, rule in rules:
            if not holds:
                raise UserError(f"{flag_name(name)} must be {rule}, not {getattr(self, name)}.")
