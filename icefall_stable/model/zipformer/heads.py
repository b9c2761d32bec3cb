"""The Zipformer recipe's decoder and CTC head, which have plain weights and no log-scales."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from icefall_stable.model.fast_paths import can_rewrite
from icefall_stable.model.predictor import WindowedPredictor
from icefall_stable.model.transducer import TransducerConfig
from icefall_stable.model.zipformer.blocks import Linear
from icefall_stable.model.zipformer.regularisers import Balancer

GROUP = 4  # channels that the decoder's convolution mixes
_BALANCE = Balancer((0.0, 1.0), (0.5, 1.0), probability=0.05)


def _dense(weight: Tensor) -> Tensor:
    """A grouped convolution's (D, GROUP, K) as a matrix (D, D * K). cuDNN would launch a kernel for each group."""
    groups = len(weight) // GROUP
    own_group = torch.eye(groups, dtype=weight.dtype, device=weight.device)
    return (weight.reshape(groups, GROUP, 1, -1) * own_group[:, None, :, None]).view(len(weight), -1)


class ZipformerDecoder(WindowedPredictor):
    def __init__(self, config: TransducerConfig) -> None:
        super().__init__(config.context_size)
        dim, self.relu = config.decoder_dim, self.window > 1
        self.embedding = nn.Embedding(config.vocab_size, dim)
        self.conv = nn.Conv1d(dim, dim, self.window, groups=dim // GROUP, bias=False) if self.window > 1 else None

    def forward(self, tokens: Tensor, need_pad: bool = True) -> Tensor:
        count = 0.0 if self.training else None  # these limits follow no schedule
        x = _BALANCE(self.embedding(tokens.clamp(min=0)).masked_fill((tokens < 0).unsqueeze(-1), 0.0), count)
        if self.conv is None:
            return x
        if x.is_cuda and can_rewrite(x):
            x = F.pad(x, (0, 0, self.window - 1, 0)) if need_pad else x
            return _BALANCE(F.linear(x.unfold(1, self.window, 1).flatten(2), _dense(self.conv.weight)).relu(), count)
        x = x.transpose(1, 2)
        x = self.conv(F.pad(x, (self.window - 1, 0)) if need_pad else x)
        return _BALANCE(x.transpose(1, 2).relu(), count)

    def token_tables(self) -> Tensor:
        if self.conv is None:
            return self.embedding.weight[None]
        groups, taps = self.embedding.weight.unflatten(1, (-1, GROUP)), self.conv.weight.unflatten(0, (-1, GROUP))
        return torch.einsum("vgi,goik->kvgo", groups, taps).flatten(2)


class CtcHead(Linear):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(F.dropout(x, 0.1, self.training))
