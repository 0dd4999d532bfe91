"""`mhc_pre` and `mhc_post_pre` under autocast, and under a lower precision for matmuls."""

import pytest
import torch

from tests.mhc.pre.checks import assert_identical, both_ops, run
from tests.mhc.pre.inputs import FP32, make


@both_ops
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_changes_nothing(device, dtype, fused):
    tensors, grads = make([5], 4, 136, device, fused=fused)
    with torch.autocast(device, dtype):
        got = run(tensors, grads)
    assert_identical(got, run(tensors, grads))


def test_the_precision_of_matmuls_changes_nothing(device):
    tensors, grads = make([37], 4, 136, device, dtype=FP32)
    expected, before = run(tensors, grads), torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("medium")
    try:
        assert_identical(run(tensors, grads), expected)
    finally:
        torch.set_float32_matmul_precision(before)
