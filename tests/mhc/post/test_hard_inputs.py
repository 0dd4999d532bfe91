"""`mhc_post` on empty tensors, odd layouts, NaN and overflow."""

import math

import pytest
import torch

from cann_ops_tilelang import mhc_post
from tests.mhc.post import oracle
from tests.mhc.post.checks import both_forms, check, run
from tests.mhc.post.inputs import assert_identical, make


@both_forms
@pytest.mark.parametrize(
    ("leading", "channels"), [([], 8), ([2, 1, 3], 8), ([0], 8), ([2, 0], 8), ([3], 0)]
)
def test_any_leading_dimensions_and_empty_tensors(backend, leading, channels, mixes):
    check(*make(leading, 4, channels, backend.device, mixes))


@pytest.mark.parametrize("layout", ["transposed", "sliced", "shifted", "broadcast"])
@pytest.mark.parametrize("leading", [[2, 3], [1]], ids=str)
def test_any_layout(backend, leading, layout):
    def laid_out(tensor):
        if layout == "transposed":
            return tensor.transpose(0, -1).contiguous().transpose(0, -1)
        if layout == "sliced":
            return torch.cat([tensor, tensor], -1)[..., : tensor.shape[-1]]
        if layout == "shifted":
            return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)
        return tensor[:1].expand(tensor.shape)

    inputs, grad_out = make(leading, 4, 72, backend.device)
    check([*map(laid_out, inputs)], laid_out(grad_out))


@both_forms
@pytest.mark.parametrize("channels", [2056, 2051])
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_nan_and_infinity_go_where_the_formula_sends_them(backend, value, channels, mixes):
    inputs, grad_out = make([13], 4, channels, backend.device, mixes)
    x, residual, post = inputs[:3]
    x[0, 0] = residual[1, 2, -1] = post[2, 3] = grad_out[3, 1, -1] = value
    for ours, right in zip(run(inputs, grad_out), oracle.exact(inputs, grad_out), strict=True):
        special = [each.cpu().double().where(~each.cpu().isfinite(), 0) for each in (ours, right)]
        assert_identical(special[:1], special[1:])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_overflow_is_infinity(backend, dtype):
    (x, residual, post), _ = make([1], 4, 8, backend.device, mixes=False, dtypes=(dtype, dtype))
    largest = torch.finfo(dtype).max
    # The sum is still finite in FP32.
    x.fill_(largest), residual.fill_(largest), post.fill_(0.003)
    assert (mhc_post(x, residual, post) == math.inf).all()
