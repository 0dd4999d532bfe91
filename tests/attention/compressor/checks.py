"""Both passes of `compress_kv`, for the tests of its results."""

import pytest
import torch

from cann_ops_tilelang import compress_kv
from tests.attention.compressor import oracle
from tests.attention.compressor.inputs import CSA, HCA, MIXED, ODD
from tests.backends import deterministic
from tests.levels import slow_on_model

v4_shapes = pytest.mark.parametrize("shape", [CSA, slow_on_model(HCA)], ids=["csa", "hca"])
each_shape = pytest.mark.parametrize(
    "shape",
    [CSA, slow_on_model(HCA), slow_on_model(ODD), slow_on_model(MIXED)],
    ids=["csa", "hca", "odd", "mixed"],
)


def run(case):
    with deterministic():  # an element that nothing writes is then NaN
        return oracle.results(compress_kv, case)


def check(case):
    oracle.check(run(case), case)


def assert_identical(got, expected):
    for mine, theirs in zip(got, expected, strict=True):
        assert torch.equal(mine.cpu(), theirs.cpu())
