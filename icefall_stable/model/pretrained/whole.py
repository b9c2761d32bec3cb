"""A published model's own decoder, joiner or CTC head, and how their weights are read."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from icefall_stable.errors import UserError
from icefall_stable.model.predictor import Predictor, State
from icefall_stable.model.pretrained.fastconformer import CausalFastConformer, FastConformer, PromptedFastConformer
from icefall_stable.model.pretrained.published_tokens import published_order, published_tokenizer
from icefall_stable.model.pretrained.source import Source
from icefall_stable.model.pretrained.vocabulary import sound_alikes, start_new_rows, with_new_rows
from icefall_stable.model.products import linear
from icefall_stable.model.transducer import Transducer
from icefall_stable.text.tokenizer import Tokenizer

JOINER_ACTIVATION = "relu"

# By the `model_type` of config.json. The other CTC models run on transformers' layers.
FASTCONFORMERS: dict[str, type[FastConformer]] = {
    "parakeet_tdt": FastConformer,
    "parakeet_rnnt": FastConformer,
    "parakeet_ctc": FastConformer,
    "nemotron_asr_streaming": CausalFastConformer,
    "nemotron3_5_asr": PromptedFastConformer,
}
_CTC_TYPES = ("parakeet_ctc", "wav2vec2", "hubert", "wavlm", "wav2vec2-bert")
_MAX_SIZE = 1 << 20


class Top(NamedTuple):
    """What a config.json says of all that follows the encoder."""

    vocab_size: int  # with blank
    blank: int  # its published id
    lstm_layers: int = 0  # none in a CTC model
    width: int = 0  # of the decoder and the joiner
    durations: tuple[int, ...] = ()

    @classmethod
    def of(cls, name: str, settings: Mapping[str, Any]) -> "Top | None":
        """None for a model that is only an encoder here, such as Whisper, or wav2vec2 before it was fine-tuned."""
        kind, get = settings.get("model_type"), settings.get
        if kind in _CTC_TYPES:
            if not any(str(each).endswith("ForCTC") for each in get("architectures") or ()) or get("add_adapter"):
                return None
            values = [get("vocab_size"), get("pad_token_id")]
        elif kind in FASTCONFORMERS and get("hidden_act", JOINER_ACTIVATION) == JOINER_ACTIVATION:
            values = [get("vocab_size"), get("blank_token_id"), get("num_decoder_layers"), get("decoder_hidden_size")]
        else:
            return None
        durations = get("durations") if kind == "parakeet_tdt" else []
        numbers: list[Any] = [*values, *durations] if isinstance(durations, list) else [None]
        if not all(type(each) is int and 0 <= each <= _MAX_SIZE for each in numbers) or numbers[1] >= numbers[0]:
            raise UserError(f"The config.json of {name} gives no valid vocabulary or decoder. Copy the model again.")
        return cls(*numbers[: len(values)])._replace(durations=tuple(numbers[len(values) :]))

    def tokenizer(self, source: Source, settings: Mapping[str, Any]) -> bytes:
        return published_tokenizer(source, self.vocab_size, self.blank, settings["model_type"] in FASTCONFORMERS)


class LstmPredictor(Predictor):
    """An LSTM over all tokens so far. Its state is the outputs and the cells, each (N, layers, E)."""

    def __init__(self, vocab_size: int, width: int, num_layers: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding.from_pretrained(torch.zeros(vocab_size, width), freeze=False)
        self.lstm = nn.LSTM(width, width, num_layers, batch_first=True)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.lstm(self.embedding(tokens))[0]

    def start(self, count: int) -> State:
        return tuple(self.embedding.weight.new_zeros(2, count, self.lstm.num_layers, self.lstm.hidden_size))

    def step(self, tokens: Tensor, state: State) -> tuple[Tensor, State]:
        """Cell by cell, as the whole module would rearrange its weights for each token."""
        x, outputs, cells = self.embedding(tokens), [], []
        for layer, (weight, recurrent, bias, more_bias) in enumerate(self.lstm.all_weights):
            gates = linear(x, weight, bias) + linear(state[0][:, layer].contiguous(), recurrent, more_bias)
            admit, keep, candidate, emit = gates.chunk(4, dim=1)
            cell = keep.sigmoid() * state[1][:, layer] + admit.sigmoid() * candidate.tanh()
            x = emit.sigmoid() * cell.tanh()
            outputs.append(x)
            cells.append(cell)
        return x, (torch.stack(outputs, dim=1), torch.stack(cells, dim=1))


def published_top(model: Transducer) -> dict[str, nn.Module]:
    """The modules after the encoder, by how their weights' names begin in the published file."""
    if model.ctc_output is not None and not model.topology.has_joiner:
        is_parakeet = isinstance(model.encoder.backbone, FastConformer)
        return {"ctc_head." if is_parakeet else "lm_head.": model.ctc_output}
    return {
        "decoder.embedding.": model.decoder.get_submodule("embedding"),
        "decoder.lstm.": model.decoder.get_submodule("lstm"),
        "decoder.decoder_projector.": model.joiner.decoder_proj,
        "encoder_projector.": model.joiner.encoder_proj,
        "joint.head.": model.joiner.output_linear,
    }


def output_layer(model: Transducer) -> nn.Module:
    """The one that scores a whole model's tokens."""
    return list(published_top(model).values())[-1]


def start_new_tokens(model: Transducer, tokenizer: Tokenizer) -> None:
    known = model.config.published_tokens
    alikes = sound_alikes(tokenizer, known)
    for weight in output_layer(model).parameters():
        start_new_rows(weight, known, alikes, is_input=False)
    if model.topology.has_joiner:
        start_new_rows(model.decoder.get_parameter("embedding.weight"), known, alikes, is_input=True)


def top_weights(weights: Mapping[str, Tensor], top: Top, new_tokens: int = 0) -> dict[str, Tensor]:
    """The published weights, with the rows of the tokens in our order. The durations' rows stay last."""
    changed = {}
    for name, value in weights.items():
        if name.startswith(("decoder.embedding.", "joint.head.", "ctc_head.", "lm_head.")) and len(value) > top.blank:
            value = value[published_order(len(value), top.blank)]
            value = value.flatten(1) if value.dim() == 3 else value
            changed[name] = with_new_rows(value, top.vocab_size, new_tokens)
    return {**weights, **changed}


def load_modules(source: Source, weights: Mapping[str, Tensor], modules: Mapping[str, nn.Module], share: bool) -> None:
    """Give each module the weights whose names begin with its key: with `share` those very tensors, or else copies."""
    for prefix, module in modules.items():
        found = {}
        for name, empty in module.state_dict().items():
            value = weights.get(prefix + name, None if empty.is_floating_point() else empty)
            if value is None or value.shape != empty.shape:
                problem = "is missing" if value is None else "does not have the shape that config.json gives"
                raise source.incomplete(f"the weight {prefix}{name} {problem}")
            found[name] = value.to(empty.dtype)
        module.load_state_dict(found, assign=share)
