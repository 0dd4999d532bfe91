"""`mhc_post` under autocast."""

import pytest
import torch

from cann_ops_tilelang import mhc_post
from tests.mhc.post import oracle
from tests.mhc.post.inputs import assert_identical, make


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_changes_nothing(device, dtype):
    inputs, grad_out = make([5], 4, 72, device)
    with torch.autocast(device, dtype):
        got = oracle.results(mhc_post, inputs, grad_out)
    assert_identical(got, oracle.results(mhc_post, inputs, grad_out))
