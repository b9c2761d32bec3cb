"""The pass over columns that the encoders' CUDA kernels are built on."""

import pytest
import torch

from icefall_stable.model.fast_paths import can_run_on_gpu, column_sums


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("rows", "width"), [(1, 8), (700, 8), (131, 24), (19, 2056), (3, 4096)])
def test_sums_of_columns_narrower_and_wider_than_a_block(dtype, rows, width):
    x = torch.randn(rows, width, generator=torch.Generator().manual_seed(0)).to(dtype)
    assert can_run_on_gpu(x.cuda(), width) and not can_run_on_gpu(x.cuda(), width + 4)
    torch.testing.assert_close(column_sums(x.cuda()).cpu(), x.double().sum(0).float(), atol=1e-4, rtol=1e-5)


def test_a_kernel_is_never_given_what_it_would_misread():
    with pytest.raises(TypeError, match="contiguous"):
        column_sums(torch.ones(8, 8, device="cuda").t())
