"""The backward pass under `torch.use_deterministic_algorithms`."""

import contextlib

import pytest
import torch

from cann_ops_tilelang import sparse_mla
from cann_ops_tilelang._cuda import ADA, AMPERE
from cann_ops_tilelang.attention.mla.cuda import plan
from tests.attention.mla import oracle
from tests.attention.mla.inputs import ROWS, Random, by_device, draw, poison, same_bits
from tests.attention.mla.test_hard_inputs import with_lists, with_logits
from tests.backends import quick_compiler
from tests.levels import slow_on_cpu

pytestmark = pytest.mark.no_ascend

EACH_KERNEL = pytest.mark.parametrize("heads", [9, slow_on_cpu(70)])


@contextlib.contextmanager
def deterministic():
    """This also fills new tensors with NaN, so a result that depends on one shows it."""
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def check(case, grad_out=None, function=sparse_mla):
    grad_out = case.grad_out() if grad_out is None else grad_out
    with deterministic():
        (out, lse, grads), (_, _, again) = (
            case.with_gradients(grad_out, function) for _ in range(2)
        )
    assert all(map(same_bits, grads.values(), again.values()))
    oracle.check(case, out, lse, grad_out if grads else None, grads)
    return grads


@EACH_KERNEL
@pytest.mark.parametrize("form", ["flat", "split-strided", "fp8", "strided+extra"])
def test_the_same_bits_twice(device, heads, form):
    check(draw(device, *by_device(device, (5, heads, 70), (300, heads, 1100)), form).with_q_rope())


@pytest.mark.parametrize("heads", [16, slow_on_cpu(64)])
def test_queries_without_rope_leave_that_part_of_a_row_zero(device, heads):
    case = draw(device, 5, heads, 100)
    poison(case.kv[:, 512:])
    assert not check(case.but(q=case.q[..., :512]))["kv"][:, 512:].any()


@pytest.mark.compiled
@pytest.mark.usefixtures("fresh_compiler")
def test_mla_compile_is_deterministic(device):
    case = draw(device, by_device(device, 5, 300), 16, 300)
    compiled = torch.compile(sparse_mla, fullgraph=True, backend=quick_compiler(device))
    assert all(map(same_bits, check(case, function=compiled).values(), check(case).values()))


@pytest.mark.cuda
@EACH_KERNEL
def test_the_order_of_the_queries_does_not_change_the_keys_gradient(device, heads):
    case = draw(device, 300, heads, 700)
    backwards = case.but(q=case.q.flip(0), indices=case.indices.flip(0))
    assert same_bits(check(case)["kv"], check(backwards, case.grad_out().flip(0))["kv"])


@EACH_KERNEL
def test_tiny_gradients_keep_their_accuracy_beside_huge_ones(device, heads):
    case = with_lists(device, heads, "flat", [range(60), range(60, 120), range(120, 190)])
    sizes = torch.tensor([2.0**-80, 1, 2.0**90], device=device)
    check(case, case.grad_out() * sizes[:, None, None].bfloat16())


@EACH_KERNEL
def test_keys_that_get_almost_no_attention_keep_their_accuracy(device, heads):
    """The last key's probability is e^-60."""
    check(with_logits(device, 3, heads, "flat", torch.arange(120), -12))


@pytest.mark.cuda
@EACH_KERNEL
def test_millions_of_equal_terms_do_not_overflow_a_sum(device, heads):
    case = with_lists(device, heads, "flat", [[3] * 8192], copies=500)
    check(case.but(q=torch.zeros_like(case.q)), case.q.new_ones(500, heads, 512))


@EACH_KERNEL
@pytest.mark.parametrize("name", ["q", "grad_out"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_nan_and_infinity_reach_only_the_keys_of_their_query(device, heads, name, value):
    case = with_lists(device, heads, "flat", [range(70), range(40, 150)])
    grad_out = case.grad_out()
    clean = check(case, grad_out)["kv"]
    (case.q if name == "q" else grad_out)[0, heads - 1, 7] = value
    with deterministic():
        got = case.with_gradients(grad_out)[2]["kv"]
    assert not got[:70, 7].isfinite().any()
    assert same_bits(got[70:], clean[70:])


@EACH_KERNEL
def test_the_gradient_of_lse_alone(device, heads):
    case = draw(device, 6, heads, 70)
    grad_lse = 1e6 * Random(device, 5).normal(6, heads, dtype=torch.float32)
    with deterministic():
        out, lse = case.but(kv=case.kv.requires_grad_()).run()
        (grad,) = torch.autograd.grad(lse, case.kv, grad_lse)
    oracle.check(case, out.detach(), lse.detach(), torch.zeros_like(out), {"kv": grad}, grad_lse)


@pytest.mark.cuda
def test_several_chunks(device):
    assert plan.backward(4200, 8, 8192).chunk < 4200
    case = draw(device, 4200, 8, 8192, rows=4 * ROWS)
    grad_out = case.grad_out()
    grad_out[-9:] *= 2.0**40  # the first chunk's scales must already allow for these
    check(case, grad_out)


@pytest.mark.cuda
@pytest.mark.parametrize("arch", [AMPERE, ADA])
def test_the_kernels_for_older_gpus_are_right_on_this_one(device, arch, run_as):
    run_as(arch)
    check(draw(device, 12, 40, 300))
