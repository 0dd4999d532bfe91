"""Gradients that `test_results` does not check: those through the log-sum-exp, and single ones."""

import pytest
import torch

from cann_ops_tilelang import sparse_mla
from cann_ops_tilelang._cuda import ADA, AMPERE
from tests.attention.mla import oracle
from tests.attention.mla.inputs import (
    Random,
    by_device,
    draw,
)
from tests.backends import fp64, quick_compiler


def check(case, function=sparse_mla, through_out=True):
    leaves = {n: x.requires_grad_() for n, x in case.tensors().items() if x.is_floating_point()}
    out, lse = case.run(function)
    grad_out = case.grad_out() * through_out
    # As large as the other term, which sums 512 products.
    grad_lse = 20 * Random(out.device, 5).normal(*lse.shape, dtype=torch.float32)
    # A merge gives NaN to a query whose every part is empty.
    given = grad_lse.where(lse > -torch.inf, torch.nan)
    results = ((out, lse), (grad_out, given)) if through_out else ((lse,), (given,))
    grads = torch.autograd.grad(results[0], list(leaves.values()), results[1])
    by_name = dict(zip(leaves, grads, strict=True))
    oracle.check(case, out.detach(), lse.detach(), grad_out, by_name, grad_lse)


@pytest.mark.parametrize("heads", [3, 16, 70])
@pytest.mark.parametrize("sink", [None, 0, 200], ids=["no sink", "even sink", "sink takes all"])
def test_the_gradients_are_the_definitions(device, heads, sink):
    case = draw(device, 12, heads, by_device(device, 40, 300), "split")
    check(case.but(sinks=None if sink is None else case.sinks + sink))


def test_with_a_second_list(device):
    check(draw(device, 12, 64, by_device(device, 40, 300), "paged+extra"))


def test_lse_alone(device):
    check(draw(device, 6, 16, 70), through_out=False)


@pytest.mark.compiled
@pytest.mark.slow_on_model
@pytest.mark.usefixtures("fresh_compiler")
def test_mla_compile_keeps_it(device):
    check(draw(device, 6, 16, 70), torch.compile(sparse_mla, backend=quick_compiler(device)))


@pytest.mark.cuda
@pytest.mark.parametrize("arch", [AMPERE, ADA])
def test_the_kernels_for_older_gpus_are_right_on_this_one(device, arch, run_as):
    run_as(arch)
    check(draw(device, 12, 40, 300))


def test_parts_that_are_merged_as_the_docs_show_have_the_wholes_gradients(device):
    case = draw(device, 4, 16, 128)
    case.indices[1, 64:] = -1
    q, kv, sinks = leaves = [x.requires_grad_() for x in (case.q, case.kv, case.sinks)]
    scale = 4 * case.softmax_scale
    parts = [sparse_mla(q, kv, each, scale, return_lse=True) for each in case.indices.chunk(2, 1)]
    total = torch.stack([lse for _, lse in parts]).logsumexp(0).logaddexp(sinks)
    merged = sum(part * (lse - total).exp()[..., None] for part, lse in parts)
    grads = torch.autograd.grad(merged, leaves, case.grad_out().float())

    listed, expected = oracle.expect(case.but(softmax_scale=scale), case.grad_out())
    for name, got in zip(
        ("q", "keys", "sinks"), (grads[0], grads[1][listed], grads[2]), strict=True
    ):
        right = expected[f"grad_{name}"].value
        # Each part's result and gradients are rounded to BF16.
        assert (fp64(got) - right).norm() < 2**-6 * right.norm()


def test_a_quantised_cache_refuses_it(device):
    case = draw(device, 2, 16, 9, "fp8")
    case.q.requires_grad_()
    with pytest.raises(NotImplementedError, match="sparse_mla on a uint8 cache is forward only"):
        case.run()[1].sum().backward()


@pytest.mark.parametrize("name", ["q", "kv", "rope", "sinks"])
def test_one_gradient_alone(device, name):
    _, _, grads = draw(device, 4, 8, 70, "split").check(names=[name])
    assert list(grads) == [name]


def test_the_gradient_of_a_sum_is_broadcast(device):
    case = draw(device, 4, 8, 70)
    grad_out = case.q.new_ones(()).expand(4, 8, 512)
    out, lse, grads = case.with_gradients(grad_out)
    oracle.check(case, out, lse, grad_out, grads)
