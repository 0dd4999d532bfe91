"""Both passes of `mhc_pre` or `mhc_post_pre`, for the tests of their results."""

import pytest
import torch

from cann_ops_tilelang import mhc_post_pre, mhc_pre
from tests.mhc.pre import oracle
from tests.mhc.pre.inputs import VARIANTS

each_variant = pytest.mark.parametrize("variant", VARIANTS.values(), ids=VARIANTS)
both_ops = pytest.mark.parametrize("fused", [False, True], ids=["pre", "post_pre"])
# On Hopper the forward pass has a kernel of its own for the widths of models.
each_route = pytest.mark.parametrize("channels", [136, 4096])


def op_for(tensors):
    return mhc_post_pre if "x" in tensors else mhc_pre


def run(tensors, grads, **settings):
    return oracle.results(op_for(tensors), tensors, grads, **settings)


def check(tensors, grads, **settings):
    oracle.check(run(tensors, grads, **settings), tensors, grads, **settings)


def assert_identical(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)
