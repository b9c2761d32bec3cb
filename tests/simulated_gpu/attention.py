"""torch's fused attention kernels, which a CPU build lacks, and the conditions under which a GPU would choose one."""

import math

import torch
import torch.nn.functional as F

from tests.simulated_gpu.tensor import aten, gpu_only

_ALIGNMENT = 8
_unfused = F.scaled_dot_product_attention


def install():
    F.scaled_dot_product_attention = _choose_kernel
    gpu_only[aten._scaled_dot_product_efficient_attention] = _forward
    gpu_only[aten._scaled_dot_product_efficient_attention_backward] = _backward
    gpu_only[aten._flash_attention_forward], gpu_only[aten._flash_attention_backward] = _flash, _flash_backward
    torch.backends.cuda.is_flash_attention_available = lambda: True


def _choose_kernel(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, **options):
    if not query.is_cuda or dropout_p or is_causal or options.get("enable_gqa") or not _fits(query, key, value):
        return _unfused(query, key, value, attn_mask, dropout_p, is_causal, **options)
    dtype = torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else query.dtype
    if attn_mask is not None:
        bias = torch.where(attn_mask, 0.0, -math.inf) if attn_mask.dtype == torch.bool else attn_mask
        attn_mask = _aligned(bias.to(dtype)).expand(*query.shape[:3], key.size(2))
    inputs = query.to(dtype), key.to(dtype), value.to(dtype), attn_mask
    return aten._scaled_dot_product_efficient_attention(*inputs, True, scale=options.get("scale"))[0]


def _fits(*tensors):
    return all(
        x.ndim == 4 and x.stride(3) == 1 and x.size(3) % _ALIGNMENT == 0 and x.dtype != torch.float64 for x in tensors
    )


def _aligned(bias):
    """torch copies a bias whose rows are not aligned."""
    if bias.stride(-1) == 1 and not any(stride % _ALIGNMENT for stride in bias.stride()[:-1]):
        return bias
    return F.pad(bias, (0, _ALIGNMENT - bias.size(-1) % _ALIGNMENT))[..., : bias.size(-1)]


def _weights(query, key, bias, scale):
    scores = query.float() @ key.float().mT * scale
    return (scores if bias is None else scores + bias).softmax(dim=3)


def _like_kernel(x, dtype):
    """The kernel's results are (N, T, H, d) in memory."""
    return x.to(dtype).transpose(1, 2).contiguous().transpose(1, 2)


def _forward(query, key, value, bias, _keep_statistics, *_dropout, scale=None):
    for x in (query, key, value):
        if any(offset * x.element_size() % 16 for offset in (x.storage_offset(), *x.stride()[:3])):
            raise RuntimeError("an input of the fused attention is not correctly aligned")
    output = _weights(query, key, bias, scale or query.size(3) ** -0.5) @ value.float()
    unused = torch.zeros((), dtype=torch.int64)
    return _like_kernel(output, query.dtype), torch.zeros(query.shape[:3]), unused, unused.clone()


def _backward(grad, query, key, value, bias, *rest, scale=None):
    scale, grad, wanted = scale or query.size(3) ** -0.5, grad.float(), next(x for x in rest if isinstance(x, list))
    weights = _weights(query, key, bias, scale)
    scores_grad = aten._softmax_backward_data(grad @ value.float().mT, weights, 3, torch.float32)
    gradients = scores_grad @ key.float() * scale, scores_grad.mT @ query.float() * scale, weights.mT @ grad
    return *(_like_kernel(x, query.dtype) for x in gradients), scores_grad.to(query.dtype) if wanted[3] else None


def _as_one_sequence(starts, *tensors):
    """Rows (R, H, d) as (1, H, R, d), and the bias that keeps their segments apart."""
    if starts.dtype != torch.int32 or (starts.diff() < 0).any() or tensors[0].element_size() != 2:
        raise RuntimeError("flash attention needs half precision, and rising bounds in int32")
    segments = torch.arange(len(starts) - 1).repeat_interleave(starts.diff())
    return *(x.transpose(0, 1)[None] for x in tensors), torch.where(segments[:, None] == segments, 0.0, -math.inf)


def _flash(query, key, value, starts, *_rest, **_options):
    output, *others = _forward(*_as_one_sequence(starts, query, key, value), True)
    return output[0].transpose(0, 1), *others, torch.zeros(0)


def _flash_backward(grad, query, key, value, _output, _statistics, starts, *_rest, **_options):
    gradients = _backward(*_as_one_sequence(starts, grad, query, key, value), [True, True, True, False])
    return tuple(x[0].transpose(0, 1) for x in gradients[:3])
