"""NSA's functions under autocast."""

import torch

from tests.attention.nsa import oracle
from tests.attention.nsa.every_function import assert_close, draw, whole
from tests.attention.nsa.inputs import (
    SMALL,
)


def test_autocast_lowers_the_inputs_and_nothing_else(device):
    inputs, *rest = draw([60, 45], device)
    with torch.autocast(device, SMALL.dtype):
        got = oracle.with_gradients(lambda *x: whole(*x, *rest), inputs, torch.float32)
    assert torch.equal(got[0], whole(*inputs, *rest))
    expected = oracle.with_gradients(lambda *x: whole(*x, *rest), inputs)
    assert_close(got[1:], [grad.float() for grad in expected[1:]])
