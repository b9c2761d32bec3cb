"""Published encoders' convolutions on a GPU, in forms that need no plan. cuDNN makes one for each shape of a batch."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from icefall_stable.model.depthwise import Margins, depthwise
from icefall_stable.model.fast_paths import can_rewrite
from icefall_stable.model.pretrained.working_weights import working_dtype

_TAPS_IN_RUN = 16


def wants_no_plans(x: Tensor) -> bool:
    return x.is_cuda and can_rewrite(x)


class PlanFreeConv1d(nn.Conv1d):
    """On a GPU its output (N, C, T) has the channels last in memory, where the layers after it want them."""

    def forward(self, x: Tensor) -> Tensor:
        if not wants_no_plans(x):
            return super().forward(x)
        (kernel,), (stride,), (zeros,) = self.kernel_size, self.stride, map(int, self.padding)
        x = x.transpose(1, 2).to(working_dtype() if x.dtype == torch.float32 else x.dtype)
        if self.groups > 1:
            return depthwise(x, self.weight, self.bias, (zeros, zeros), stride).transpose(1, 2)
        if kernel > 1 or stride > 1 or zeros:
            x = F.pad(x, (0, 0, zeros, zeros)) if zeros else x
            x = x.flatten(1).unfold(1, kernel * self.in_channels, stride * self.in_channels)
        return F.linear(x.contiguous(), self.weight.transpose(1, 2).flatten(1), self.bias).transpose(1, 2)


def convolve_in_groups(x: Tensor, conv: nn.Conv1d) -> Tensor:
    """`conv(x)` for wav2vec2's positions, whose 128 taps cuDNN takes without tensor cores.

    Patches of all taps would be 128 times the size of `x`. So one product applies each run of 16 taps to patches of
    16 frames, and the runs' results are added, each shifted by its place.
    """
    (kernel,), (zeros,), groups = conv.kernel_size, map(int, conv.padding), conv.groups
    if not wants_no_plans(x) or kernel % _TAPS_IN_RUN or conv.bias is None:
        return conv(x)
    (count, channels, frames), runs = x.shape, kernel // _TAPS_IN_RUN
    size, padded = channels // groups, frames + 2 * zeros
    by_group = x.to(working_dtype()).unflatten(1, (groups, size)).permute(1, 0, 3, 2)
    patches = F.pad(by_group, (0, 0, zeros, zeros)).flatten(1).unfold(1, _TAPS_IN_RUN * size, size).contiguous()
    weight = conv.weight.view(groups, size, size, runs, _TAPS_IN_RUN).permute(0, 4, 2, 3, 1)
    parts, row = torch.bmm(patches, weight.reshape(groups, -1, runs * size)), runs * size
    strides = padded * row, row, parts.stride(0), _TAPS_IN_RUN * row + size, 1
    y = parts.as_strided((count, padded - kernel + 1, groups, runs, size), strides).sum(dim=3, dtype=parts.dtype)
    return (y.flatten(2) + conv.bias.to(y.dtype)).transpose(1, 2)


def make_plan_free(module: nn.Module) -> None:
    """Its ordinary and depthwise convolutions over time. They keep their weights and names."""
    for conv in module.modules():
        if type(conv) is nn.Conv1d and conv.dilation == (1,) and not isinstance(conv.padding, str):
            is_depthwise = conv.groups == conv.in_channels == conv.out_channels and conv.stride == (1,)
            if conv.groups == 1 or is_depthwise:
                conv.__class__ = PlanFreeConv1d


def convolve_features(features: Tensor, conv: nn.Conv2d, margins: Margins, padding: Tensor | None) -> Tensor:
    """(N, T0, bins) to (N, T, F, C), as one product of the patches. The frames of `padding` (N, T) come out as 0.

    The bias is the weight of a column of ones, so that masking the patches spares a pass over the large output.
    """
    (time_taps, bin_taps), (time_step, bin_step) = conv.kernel_size, conv.stride
    assert conv.bias is not None
    image = F.pad(features, (*margins[2:], *margins[:2]))
    patches = image.unfold(1, time_taps, time_step).unfold(2, bin_taps, bin_step).flatten(3)
    spare = -(time_taps * bin_taps + 1) % 8  # tensor cores want rows of 16 bytes
    patches = F.pad(patches, (0, 1 + spare), value=1.0)
    if padding is not None:
        patches = patches.masked_fill_(padding[..., None, None], 0.0)
    return F.linear(patches, F.pad(torch.cat([conv.weight.flatten(1), conv.bias[:, None]], dim=1), (0, spare)))
