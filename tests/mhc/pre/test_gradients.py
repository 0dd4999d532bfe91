"""Both ops under autograd. `test_results.py` checks the gradients when all are given and wanted."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from cann_ops_tilelang import mhc_post, mhc_post_pre, mhc_pre
from tests.levels import up_to_level
from tests.mhc.pre import oracle
from tests.mhc.pre.checks import assert_identical, both_ops, check, op_for, run
from tests.mhc.pre.inputs import FP32, make


def cases(*by_level):
    """On a GPU each has kernels of its own, so only there does the level leave some out."""
    if torch.cuda.is_available():
        return up_to_level(*by_level)
    return [case for each in by_level for case in each]


@pytest.mark.parametrize(
    "given",
    cases(
        [("new_residual", "new_x", "new_post", "new_comb")],
        [("new_x",), ("new_comb",), ("new_residual",)],
        [("new_post",), ("new_pre",), ("new_residual", "new_x")],
    ),
    ids="+".join,
)
@pytest.mark.slow_on_model
def test_results_that_are_not_used_have_no_gradient(backend, given):
    """`check` also finds that an input which no gradient reaches gets None, and not zeros."""
    tensors, grads = make([37], 4, 136, backend.device, fused=True, given_pre=True)
    named = zip(oracle.RESULTS, grads, strict=True)
    check(tensors, [grad if name in given else None for name, grad in named])


@pytest.mark.parametrize(
    "trained", cases(["x"], ["weight", "pre"], ["scale", "bias", "norm_weight", "comb"])
)
@pytest.mark.slow_on_model
def test_one_input_alone_may_need_a_gradient(backend, trained):
    tensors, grads = make([37], 4, 136, backend.device, fused=True, given_pre=True)
    check(tensors, grads, frozen=tensors.keys() - {trained})


@both_ops
@pytest.mark.slow_on_model
def test_checkpointing(backend, fused):
    tensors, grads = make([5], 4, 136, backend.device, fused=fused)

    def checkpointed(**leaves):
        def by_position(*values):
            return op_for(leaves)(**dict(zip(leaves, values, strict=True)))

        return checkpoint(by_position, *leaves.values(), use_reentrant=False)

    assert_identical(oracle.results(checkpointed, tensors, grads), run(tensors, grads))


def test_the_two_gradients_of_the_streams_are_added_as_autograd_would():
    def apart(x, residual, post, comb, **others):
        streams = mhc_post(x, residual, post, comb)
        return streams, *mhc_pre(streams, **others)

    tensors, grads = make([5], 4, 24, fused=True, dtype=FP32)
    expected = oracle.results(apart, tensors, grads)
    torch.testing.assert_close(run(tensors, grads), expected, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("gates", [3, 2])
def test_a_chain_keeps_one_copy_of_the_streams_for_each_call(gates):
    tensors, _ = make([5], 4, 72, gates=gates)
    residual, kept = tensors.pop("residual").requires_grad_(), {}

    def keep(tensor):
        kept[tensor.data_ptr()] = tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda _: None):
        x, post, comb, _ = mhc_pre(residual, **tensors)
        for _ in range(3):
            residual, x, post, comb, _ = mhc_post_pre(x, residual, post, comb, **tensors)
    assert sum(each.numel() == residual.numel() for each in kept.values()) == 4


def test_x_post_and_comb_may_be_changed_in_place(backend):
    def negated(**leaves):
        *changed, pre = mhc_pre(**leaves)
        return *(each.neg_() for each in changed), -pre

    tensors, grads = make([2, 3], 4, 136, backend.device)
    got = oracle.results(negated, tensors, [-each for each in grads])
    expected = run(tensors, grads)
    assert_identical(got, {k: v if k.startswith("grad") else -v for k, v in expected.items()})


@both_ops
def test_forward_mode_is_refused(fused):
    tensors, _ = make([5], 4, 24, fused=fused)
    bias = tensors.pop("bias")
    with pytest.raises(NotImplementedError, match="forward"):
        torch.func.jvp(lambda bias: op_for(tensors)(**tensors, bias=bias)[0], (bias,), (bias,))


@both_ops
def test_a_second_derivative_is_refused(fused):
    tensors, grads = make([5], 4, 24, fused=fused)
    residual = tensors["residual"].requires_grad_()
    with pytest.raises(NotImplementedError, match="no second derivative"):
        torch.autograd.grad(op_for(tensors)(**tensors), residual, grads, create_graph=True)
