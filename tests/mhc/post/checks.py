"""Both passes of `mhc_post`, for the tests of its results."""

import pytest

from cann_ops_tilelang import mhc_post
from tests.mhc.post import oracle

both_forms = pytest.mark.parametrize("mixes", [True, False], ids=["comb", "identity"])


def run(inputs, grad_out):
    return oracle.results(mhc_post, inputs, grad_out)


def check(inputs, grad_out):
    oracle.check(run(inputs, grad_out), inputs, grad_out)
