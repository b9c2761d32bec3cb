"""The calling side of the searches in csrc/. They run on the CPU, also when the encoder ran on a GPU."""

import torch
import torch.nn.functional as F
from torch import Tensor

from icefall_stable.decoding.search.config import BLANK, EXPANSIONS_PER_BEAM, Hypothesis, SearchConfig
from icefall_stable.model.transducer import Transducer
from icefall_stable.native.library import Library

_METHODS = ("greedy_search", "beam_search", "modified_beam_search", "fast_beam_search")  # `Method` in searches.h
_PANEL = 16  # `kPanel` in network.h


class NativeSearch:
    """Holds a copy of the decoder's and joiner's weights, laid out for the kernels."""

    @torch.no_grad()
    def __init__(self, library: Library, model: Transducer, config: SearchConfig) -> None:
        decoder, joiner, sizes = model.decoder, model.joiner, model.config
        taps = torch.ones(1, sizes.decoder_dim) if decoder.conv is None else decoder.conv.get_weight()[:, 0].T
        weights = [decoder.embedding.get_weight(), taps]
        for layer in (joiner.decoder_proj, joiner.output_linear):
            weights += _panels(layer.get_weight(), layer.get_bias())
        weights[-1][BLANK] -= config.blank_penalty
        greedy = config.decoding_method == "greedy_search"
        self._library = library
        self._arguments: tuple[Tensor | int | float, ...] = (
            *map(_on_host, weights),
            *(sizes.decoder_dim, sizes.vocab_size, sizes.context_size),
            _METHODS.index(config.decoding_method),
            config.width,
            min(config.choices, sizes.vocab_size),
            config.max_sym_per_frame if greedy else EXPANSIONS_PER_BEAM * config.width,
            float(config.beam),
        )

    def __call__(self, am: Tensor, lengths: list[int]) -> list[Hypothesis | None]:
        """`am` (N, T, J) is the projected encoder output. An utterance whose scores are not finite gives None."""
        am = _on_host(am)
        counts, *outputs = self._search(am, lengths, capacity=2 * am.size(1))
        if (longest := max(counts.tolist(), default=0)) > 2 * am.size(1):
            counts, *outputs = self._search(am, lengths, capacity=longest)
        arrays = [output.numpy() for output in outputs]
        return [
            Hypothesis(*(array[index, :count].tolist() for array in arrays)) if count >= 0 else None
            for index, count in enumerate(counts.tolist())
        ]

    def _search(self, am: Tensor, lengths: list[int], capacity: int) -> list[Tensor]:
        """Token counts (N,), then tokens, frames and log-probabilities, each (N, capacity)."""
        outputs = [torch.empty(len(am), dtype=torch.int32)]
        outputs += [torch.empty(len(am), capacity, dtype=kind) for kind in (torch.int32, torch.int32, torch.float32)]
        self._library.call("search_batch", am, torch.tensor(lengths), *am.shape, *self._arguments, capacity, *outputs)
        return outputs


def _panels(weight: Tensor, bias: Tensor | None) -> list[Tensor]:
    """A weight (O, I) as (O / 16, I, 16), and a copy of its bias, both padded with zeros to whole panels."""
    assert bias is not None
    padding = -len(weight) % _PANEL
    panels = F.pad(weight, (0, 0, 0, padding)).view(-1, _PANEL, weight.size(1)).transpose(1, 2)
    return [panels, F.pad(bias, (0, padding)).clone()]


def _on_host(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", torch.float32).contiguous()
