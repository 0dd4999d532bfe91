"""`mhc_post` among autograd, autocast, `torch.compile` and export."""

import functools

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from cann_ops_tilelang import mhc_post
from tests.levels import up_to_level
from tests.mhc import oracle
from tests.mhc.inputs import assert_identical, make

OPS = torch.ops.cann_ops_tilelang


@pytest.mark.parametrize("mixes", [True, False])
def test_opcheck(device, mixes):
    inputs, grad_out = make([2, 3], 4, 72, device, mixes)
    x, residual, post, comb = [*inputs, None][:4]
    saved = (x, post, residual, comb) if mixes else (x, post, None, None)
    torch.library.opcheck(OPS._mhc_post_backward.default, (grad_out, *saved))
    for tensor in inputs:
        tensor.requires_grad_()
    torch.library.opcheck(OPS.mhc_post.default, (x, residual, post, comb))


@pytest.mark.parametrize("compiler", up_to_level(["aot_eager"], [], ["inductor"]))
@pytest.mark.parametrize("mixes", [True, False])
def test_one_compiled_graph_serves_every_length(device, mixes, compiler):
    torch.compiler.reset()
    compiled = torch.compile(mhc_post, backend=compiler, fullgraph=True, dynamic=True)
    for tokens, stance in (5, "default"), (11, "fail_on_recompile"):
        inputs, grad_out = make([2, tokens], 4, 72, device, mixes)
        with torch.compiler.set_stance(stance):
            got = oracle.results(compiled, inputs, grad_out)
        assert_identical(got, oracle.results(mhc_post, inputs, grad_out))


def test_export_keeps_the_tokens_dynamic(device):
    class Mixer(torch.nn.Module):
        def forward(self, x, residual, post, comb):
            return mhc_post(x, residual, post, comb)

    shapes = [{0: torch.export.Dim.DYNAMIC}] * 4
    program = torch.export.export(Mixer(), (*make([5], 4, 72, device)[0],), dynamic_shapes=shapes)
    inputs, _ = make([9], 4, 72, device)
    assert torch.equal(program.module()(*inputs), mhc_post(*inputs))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_changes_nothing(device, dtype):
    inputs, grad_out = make([5], 4, 72, device)
    with torch.autocast(device, dtype):
        got = oracle.results(mhc_post, inputs, grad_out)
    assert_identical(got, oracle.results(mhc_post, inputs, grad_out))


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
