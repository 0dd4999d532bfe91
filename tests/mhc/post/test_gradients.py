"""`mhc_post` under autograd. `test_results.py` checks the values of the gradients."""

import functools

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from cann_ops_tilelang import mhc_post
from tests.mhc.post import oracle
from tests.mhc.post.inputs import assert_identical, make


def test_checkpointing(backend):
    inputs, grad_out = make([5], 4, 72, backend.device)
    checkpointed = functools.partial(checkpoint, mhc_post, use_reentrant=False)
    oracle.check(oracle.results(checkpointed, inputs, grad_out), inputs, grad_out)


@pytest.mark.parametrize("position", range(4))
def test_one_input_alone_may_need_a_gradient(backend, position):
    inputs, grad_out = make([5], 4, 72, backend.device)
    expected = oracle.results(mhc_post, inputs, grad_out)[1 + position]
    inputs[position].requires_grad_()
    mhc_post(*inputs).backward(grad_out)
    assert torch.equal(inputs[position].grad, expected)


def test_the_result_may_be_changed_in_place(backend):
    inputs, grad_out = make([2, 3], 4, 72, backend.device)
    got = oracle.results(lambda *leaves: mhc_post(*leaves).neg_(), inputs, grad_out)
    assert_identical([-each for each in got], oracle.results(mhc_post, inputs, grad_out))


def test_the_identity_does_not_keep_the_streams_for_backward():
    (x, residual, post), _ = make([5], 4, 72, mixes=False)
    shapes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: shapes.append(t.shape), lambda t: t):
        mhc_post(x, residual.requires_grad_(), post)
    assert shapes == [x.shape, post.shape]


def test_forward_mode_is_refused():
    (x, *others), _ = make([5], 4, 72)
    with pytest.raises(NotImplementedError, match="forward"):
        torch.func.jvp(lambda x: mhc_post(x, *others), (x,), (x,))


def test_a_second_derivative_is_refused():
    (x, *others), grad_out = make([5], 4, 72)
    out = mhc_post(x.requires_grad_(), *others)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        torch.autograd.grad(out, x, grad_out, create_graph=True)
