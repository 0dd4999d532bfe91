"""Both passes of `norm_rope`, and its form in place."""

import math

import pytest
import torch

from cann_ops_tilelang.attention.norm_rope.op import norm_rope
from tests.attention.norm_rope import oracle
from tests.attention.norm_rope.inputs import INDEXER, MIXED, ODD, OUTPUT, QUERIES, Shape, make
from tests.backends import deterministic
from tests.levels import slow_on_model, up_to_level
from tests.tensors import strided, unaligned

SHAPES = up_to_level(
    [QUERIES, slow_on_model(OUTPUT)],
    [slow_on_model(shape) for shape in (INDEXER, ODD, MIXED)],
    [Shape(2, 2, None), Shape(1024, 1024, 0.0), Shape(1022, 66, 1e-6, True, torch.float32)],
)
v4_shapes = pytest.mark.parametrize("shape", SHAPES[:2], ids=["queries", "output"])


def run(case):
    with deterministic():  # an element that nothing writes is then NaN
        return oracle.results(norm_rope, case)


def heads_first(tensor):
    return tensor.transpose(0, 1).contiguous().transpose(0, 1)


def in_a_wider_buffer(tensor):
    return torch.cat((tensor, tensor), -1)[..., tensor.shape[-1] :]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("tokens", "heads"), [(0, 3), (1, 1), (37, 1), (7, 3), (3, 70)])
def test_both_passes(backend, shape, tokens, heads):
    case = make(shape, tokens, heads, backend.device)
    out, _ = got = run(case)
    oracle.check(got, case)
    assert case.call(norm_rope, overwrite=True) is case.x
    assert torch.equal(case.x, out)


@v4_shapes
@pytest.mark.parametrize("layout", [heads_first, in_a_wider_buffer, strided, unaligned])
def test_a_layout_changes_no_bit(backend, shape, layout):
    case = make(shape, 5, 3, backend.device)
    moved = case._make(layout(t) if torch.is_tensor(t) else t for t in case)
    expected = run(case)
    assert all(map(torch.equal, run(moved), expected))
    assert torch.equal(moved.call(norm_rope, overwrite=True), expected[0])


@v4_shapes
def test_in_place_it_writes_only_its_own_rows(backend, shape):
    case = make(shape, 5, 4, backend.device)
    expected = case.x.clone()
    expected[:, 1:3] = case.call(norm_rope)[:, 1:3]
    case._replace(x=case.x[:, 1:3]).call(norm_rope, overwrite=True)
    assert torch.equal(case.x, expected)


def test_what_needs_a_gradient_is_not_overwritten(backend):
    case = make(QUERIES, 2, 3, backend.device)
    before = case.x.clone()
    case.x.requires_grad_()
    case.call(norm_rope, overwrite=True).backward(case.grad)
    assert torch.equal(case.x, before)
    assert torch.equal(case.x.grad, run(case)[1])


def test_rows_of_zeros_and_of_extreme_sizes(backend):
    case = make(QUERIES, 3, 2, backend.device)
    for token, scale in enumerate([0, 2.0**-40, 2.0**50]):
        case.x[token] *= scale
    oracle.check(run(case), case)


@v4_shapes
def test_nan_stays_in_its_row(backend, shape):
    case = make(shape, 3, 5, backend.device)
    case.x[1, 2, -1] = case.grad[1, 2, -1] = math.nan
    for result in run(case):
        assert result.isnan().any(2).nonzero().tolist() == [[1, 2]]
