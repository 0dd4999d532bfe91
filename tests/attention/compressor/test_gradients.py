"""What concerns only the backward pass of `compress_kv`."""

import pytest
import torch

from cann_ops_tilelang import compress_kv
from tests.attention.compressor.checks import assert_identical, check, run, v4_shapes
from tests.attention.compressor.inputs import CSA, make


@v4_shapes
def test_every_run_gives_the_same_bits(backend, shape):
    case = make(shape, [9 * shape.ratio + 1, 5 * shape.ratio], backend.device)
    assert_identical(run(case), run(case))


def test_a_broadcast_gradient(backend):
    case = make(CSA, [13, 8], backend.device)
    check(case._replace(grad=case.grad[0, 0].expand_as(case.grad)))


def test_the_bias_alone_may_need_one(backend):
    case = make(CSA, [13, 8], backend.device)
    case.bias.requires_grad_()
    case.call(compress_kv)[0].backward(case.grad)
    assert_identical([case.bias.grad], run(case)[-1:])


def test_there_is_no_second_derivative():
    case = make(CSA, [8])
    case.gates.requires_grad_()
    with pytest.raises(NotImplementedError, match="no second derivative"):
        torch.autograd.grad(case.call(compress_kv)[0], case.gates, case.grad, create_graph=True)
