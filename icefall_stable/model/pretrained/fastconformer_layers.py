"""The FastConformer's layers (Rekesh et al., 2023), with the names that their weights have in transformers.

A batch is one matrix of rows (R, D), so that each linear layer is one product. Only attention and the depthwise
convolution see utterances. On a CPU the rows hold no padding, and those two run in native kernels, or else on each
utterance at its own length. On a GPU, fastconformer_gpu.py runs a whole layer.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from icefall_stable.model import row_kernels
from icefall_stable.model.depthwise import depthwise
from icefall_stable.model.encoder import relative_shift
from icefall_stable.model.fast_paths import can_rewrite, suits_kernels
from icefall_stable.model.pretrained import fastconformer_gpu
from icefall_stable.model.pretrained.working_weights import working_dtype
from icefall_stable.model.products import Product

_FEWEST_POSITIONS = 64


@dataclass(frozen=True)
class Sizes:
    """The entries of a config.json's `encoder_config`, with the values that it may leave out."""

    hidden_size: int = 1024
    num_hidden_layers: int = 24
    num_attention_heads: int = 8
    intermediate_size: int = 4096
    attention_bias: bool = True  # of the feed-forward modules too
    convolution_bias: bool = True
    conv_kernel_size: int = 9
    subsampling_factor: int = 8
    subsampling_conv_channels: int = 256
    num_mel_bins: int = 80
    scale_input: bool = True
    sliding_window: int = 71  # a causal model's left context in frames, and one
    default_num_lookahead_tokens: int = 13  # its chunk, less one


class Block(NamedTuple):
    """Rows that form `count` sequences of `frames` each."""

    count: int  # type: ignore[assignment]
    frames: int
    padding: Tensor | None = None  # (count, frames, 1)
    hidden: Tensor | None = None  # broadcasts to (count, 1, frames, keys), and is true where a frame may not attend


@dataclass
class Past:
    """What a layer keeps of a stream's earlier chunks. Running the layer replaces it."""

    keys: Tensor  # (N, left context, D)
    values: Tensor
    convolved: Tensor  # (N, kernel - 1, D)


def each_block(blocks: Sequence[Block], function: Callable[..., Tensor], *rows: Tensor) -> Tensor:
    """`function(block, *sequences)`, from and to (count, frames, D), for the whole of `rows` (R, D)."""
    if len(blocks) == 1:
        block = blocks[0]
        return function(block, *(x.reshape(block.count, -1, x.size(1)) for x in rows)).flatten(0, 1)
    parts = zip(*(x.split([block.frames for block in blocks]) for x in rows), strict=True)
    return torch.cat([each_block([block], function, *part) for block, part in zip(blocks, parts, strict=True)])


def _silu(x: Tensor) -> Tensor:
    return F.silu(x, inplace=not x.requires_grad)


def _native_starts(blocks: Sequence[Block], weight: Tensor) -> Tensor | None:
    """Where each utterance's rows begin, if the native kernels can take them. They always work in float32."""
    is_packed = all(block.count == 1 and block.padding is None and block.hidden is None for block in blocks)
    if not (is_packed and can_rewrite(weight) and suits_kernels(weight.detach())):
        return None
    return torch.tensor([0, *accumulate(block.frames for block in blocks)])


class FeedForward(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.linear1 = Product(sizes.hidden_size, sizes.intermediate_size, sizes.attention_bias)
        self.linear2 = Product(sizes.intermediate_size, sizes.hidden_size, sizes.attention_bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.linear2(_silu(self.linear1(x)))


class Attention(nn.Module):
    """Transformer-XL's: the score of frame i for key j is (q_i + u) k_j + (q_i + v) p_(i - j)."""

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.width, self.heads = sizes.hidden_size, sizes.num_attention_heads
        self.q_proj, self.k_proj, self.v_proj, self.o_proj = (
            Product(self.width, self.width, sizes.attention_bias) for _ in range(4)
        )
        self.relative_k_proj = Product(self.width, self.width, bias=False)
        self.bias_u, self.bias_v = (nn.Parameter(torch.empty(self.heads, self.width // self.heads)) for _ in range(2))
        self._tables: dict[tuple[int, torch.dtype], Tensor] = {}
        self._tables_of: object = None

    def forward(self, x: Tensor, blocks: Sequence[Block], past: Past | None) -> Tensor:
        reach = max(block.frames for block in blocks) + (past.keys.size(1) if past else 0)
        table, scale = self.positions(reach, x), (self.width // self.heads) ** -0.5
        projected = self.q_proj(x), self.k_proj(x), self.v_proj(x)
        if (starts := _native_starts(blocks, self.bias_u)) is not None:
            biases = self.bias_u.new_zeros(3 * self.width), self.bias_u * scale, self.bias_v * scale
            qkv = torch.cat(projected, dim=1).float()
            return self.o_proj(row_kernels.Attention.apply(qkv, *biases, table[:-1].float(), starts))

        def attend(block: Block, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
            frames = queries.size(1)
            if past:
                keys, values = torch.cat([past.keys, keys], dim=1), torch.cat([past.values, values], dim=1)
                past.keys, past.values = keys[:, frames:], values[:, frames:]
            queries, keys, values = map(self._by_head, (queries, keys, values))
            offsets = self._by_head(table[None, reach - keys.size(2) : reach + frames]).transpose(2, 3)
            bias = relative_shift((queries + self.bias_v[:, None]) * scale @ offsets)
            if block.hidden is not None:
                bias = bias.masked_fill(block.hidden, fastconformer_gpu.MASKED)
            mixed = F.scaled_dot_product_attention(queries + self.bias_u[:, None], keys, values, bias)
            return mixed.transpose(1, 2).flatten(2)

        return self.o_proj(each_block(blocks, attend, *projected))

    def _by_head(self, x: Tensor) -> Tensor:
        return x.reshape(x.size(0), -1, self.heads, self.width // self.heads).transpose(1, 2)

    def positions(self, reach: int, x: Tensor) -> Tensor:
        """(2 reach, D), for the offsets from reach - 1 down to -reach.

        Under a frozen weight a table is projected once. Its size follows from `reach` alone, so that no result depends
        on which batches came before.
        """
        weight = self.relative_k_proj.weight
        if weight.requires_grad and can_rewrite(x):
            self._tables_of = None  # our optimizers change a weight without raising its version
        if weight.requires_grad or not can_rewrite(x):
            return self._projected(reach, x.device)
        if self._tables_of != (identity := (weight.data_ptr(), weight._version)):
            self._tables, self._tables_of = {}, identity
        size = max(_FEWEST_POSITIONS, 1 << (reach - 1).bit_length())
        dtype = working_dtype() if x.is_cuda and weight.dtype == torch.float32 else weight.dtype
        if (size, dtype) not in self._tables:
            with torch.inference_mode(False), torch.autocast(x.device.type, enabled=False):
                self._tables[size, dtype] = self._projected(size, x.device).to(dtype)
        return self._tables[size, dtype][size - reach : size + reach]

    def _projected(self, size: int, device: torch.device) -> Tensor:
        rates = 1 / 10000 ** (torch.arange(0, self.width, 2, device=device) / self.width)
        angles = torch.arange(size - 1, -size - 1, -1, device=device)[:, None] * rates
        waves = torch.stack([angles.sin(), angles.cos()], dim=2).flatten(1).to(self.bias_u.dtype)
        return self.relative_k_proj(waves)


class Convolution(nn.Module):
    def __init__(self, sizes: Sizes, causal: bool) -> None:
        super().__init__()
        width, kernel, bias = sizes.hidden_size, sizes.conv_kernel_size, sizes.convolution_bias
        self.pointwise_conv1 = Product(width, 2 * width, bias, kernel_axes=1)
        self.depthwise_conv = nn.Conv1d(width, width, kernel, groups=width, bias=bias)
        self.norm = nn.LayerNorm(width) if causal else nn.BatchNorm1d(width)
        self.pointwise_conv2 = Product(width, width, bias, kernel_axes=1)
        self.margins = (kernel - 1, 0) if causal else (kernel // 2, kernel // 2)

    def forward(self, x: Tensor, blocks: Sequence[Block], past: Past | None) -> Tensor:
        def convolve(block: Block, x: Tensor) -> Tensor:
            if past:
                x = torch.cat([past.convolved, x], dim=1)
                past.convolved = x[:, block.frames :]
            elif block.padding is not None:
                x = x.masked_fill(block.padding, 0.0)
            return depthwise(x, conv.weight, conv.bias, (0, 0) if past else self.margins)

        x, conv = F.glu(self.pointwise_conv1(x)), self.depthwise_conv
        if (starts := _native_starts(blocks, conv.weight)) is None:
            x = each_block(blocks, convolve, x)
        else:
            x = row_kernels.CentredDepthwise.apply(x.float(), conv.weight[:, 0].T.contiguous(), starts)
            x = x if conv.bias is None else x + conv.bias
        return self.pointwise_conv2(_silu(self.norm(x)))


class Layer(nn.Module):
    def __init__(self, sizes: Sizes, causal: bool) -> None:
        super().__init__()
        self.feed_forward1, self.self_attn = FeedForward(sizes), Attention(sizes)
        self.conv, self.feed_forward2 = Convolution(sizes, causal), FeedForward(sizes)
        self.norm_feed_forward1, self.norm_self_att, self.norm_conv, self.norm_feed_forward2, self.norm_out = (
            nn.LayerNorm(sizes.hidden_size) for _ in range(5)
        )

    def forward(self, x: Tensor, blocks: Sequence[Block], past: Past | None = None) -> Tensor:
        """Rows (R, D) to the same."""
        _, _, padding, hidden = blocks[0]
        if padding is not None and hidden is not None and fastconformer_gpu.suits_layer(self, x):
            return fastconformer_gpu.run_layer(self, x, padding, hidden)
        x = x.add(self.feed_forward1(self.norm_feed_forward1(x)), alpha=0.5)
        x = x + self.self_attn(self.norm_self_att(x), blocks, past)
        x = x + self.conv(self.norm_conv(x), blocks, past)
        return self.norm_out(x.add(self.feed_forward2(self.norm_feed_forward2(x)), alpha=0.5))
