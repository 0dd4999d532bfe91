"""`extra_kv` and `extra_indices`: lists of uneven lengths, empty ones, and pages of any size."""

import pytest
import torch

from cann_ops_tilelang import attention_mass
from tests.attention.mla import oracle
from tests.attention.mla.inputs import (
    ROWS,
    Case,
    Random,
    by_device,
    draw,
    large,
    not_on_ascend,
    ragged,
    same_bits,
    stored,
    v4_pages,
)
from tests.backends import fp64
from tests.levels import slow_on_cpu
from tests.tensors import strided, transposed, unaligned

BF16 = 64, "paged+extra"
EACH_KERNEL = pytest.mark.parametrize(
    ("heads", "form"), [not_on_ascend(16, "v4+extra"), not_on_ascend(64, "v4+extra"), BF16]
)
IN_BF16 = pytest.mark.parametrize(("heads", "form"), [BF16])


@EACH_KERNEL
@pytest.mark.parametrize("tokens", [3, large(140)])
@pytest.mark.parametrize(
    ("first", "second"),
    [(0, 70), (70, 0), (0, 0), (1, 1), (128, 1), (63, 130), (128, 512), slow_on_cpu(8192, 8192)],
)
def test_any_lengths_of_the_two_lists(device, heads, form, tokens, first, second):
    case = draw(device, tokens, heads, 2 * max(first, second), form)
    case.but(indices=case.indices[:, :first], extra_indices=case.extra_indices[:, :second]).check()


@EACH_KERNEL
def test_each_query_may_use_either_list_or_both_or_neither(device, heads, form):
    random = Random(device)
    indices = random.integers(0, ROWS, 4, 2, 70)
    indices[0, 0], indices[1, 1], indices[3] = -1, -1, ROWS
    Case.of(
        random.normal(4, heads, 576), random.normal(ROWS, 576), indices.flatten(1), form
    ).check()


@EACH_KERNEL
@pytest.mark.parametrize("empty", [["kv"], ["extra_kv"], ["kv", "extra_kv"], ["q"]], ids=str)
def test_no_keys_in_a_cache_or_no_queries(device, heads, form, empty):
    case = draw(device, 3, heads, 70, form)
    names = ["q", "indices", "extra_indices"] if empty == ["q"] else empty
    case.but(**{name: getattr(case, name)[:0] for name in names}).check()


@EACH_KERNEL
def test_an_index_past_the_first_cache_does_not_reach_the_second(device, heads, form):
    """Nor does an offset move the second list, or its indices reach back."""
    case = draw(device, 3, heads, 70, form, rows=ROWS, offsets=torch.arange(3, device=device) * 7)
    case.indices[:, ::2] = ROWS + case.extra_indices[:, ::2].clamp(min=0)
    case.extra_indices[:, ::3] = -1 - torch.arange(12, device=device)
    case.check()


@pytest.mark.no_ascend
@pytest.mark.parametrize("heads", [16, slow_on_cpu(64)])
@pytest.mark.parametrize(("page", "extra_page"), [(256, 2), (64, 256), (6, 254)])
def test_584_bytes_in_pages_of_any_even_size(device, heads, page, extra_page):
    random, tokens = Random(device), by_device(device, 3, 70)
    (kv, indices), (extra_kv, extra_indices) = (
        (
            v4_pages(stored(random.normal(3 * size, 512), "v4"), size, layers=2),
            ragged(random.integers(0, 3 * size, tokens, 100), random),
        )
        for size in (page, extra_page)
    )
    q = random.normal(tokens, heads, 512)
    case = Case(q, kv, indices, extra_kv=extra_kv, extra_indices=extra_indices)
    case.check()
    case.but(kv=kv[:1], extra_kv=extra_kv[1:2]).check()


@IN_BF16
@pytest.mark.parametrize("layout", [strided, unaligned, transposed])
def test_any_layout_of_the_second_list_and_nothing_is_modified(device, heads, form, layout):
    case = draw(device, 3, heads, 70, form).with_q_rope()
    case.extra_indices = layout(case.extra_indices[:, None])
    before = [x.clone() for x in case.tensors().values()]
    case.check()
    assert all(map(same_bits, case.tensors().values(), before))


@IN_BF16
@pytest.mark.parametrize("name", ["q", "kv", "extra_kv"])
def test_one_gradient_alone(device, heads, form, name):
    _, _, grads = draw(device, 3, heads, 70, form).check(names=[name])
    assert list(grads) == [name]


@IN_BF16
def test_both_lists_may_name_one_tensor(device, heads, form):
    case = draw(device, 3, heads, 70, form.removesuffix("+extra"))
    kv, (first, second) = case.kv.requires_grad_(), case.indices.chunk(2, 1)
    out, lse = case.but(indices=first, extra_kv=kv, extra_indices=second).run()
    (got,) = torch.autograd.grad(out, kv, case.grad_out())
    oracle.check(case, out.detach(), lse.detach())
    listed, expected = oracle.expect(case, case.grad_out())
    right = expected["grad_keys"].value
    # Each list's part is rounded to BF16 before autograd adds the two.
    assert (fp64(oracle.rows_of(got, listed)) - right).norm() < 2**-7 * right.norm()


@IN_BF16
def test_attention_mass_takes_each_list_by_itself(device, heads, form):
    case = draw(device, 3, heads, 70, form, sinks=None)
    _, lse = case.run()
    masses = [
        attention_mass(case.q, kv, indices, lse, case.softmax_scale).sum(1)
        for kv, indices in ((case.kv, case.indices), (case.extra_kv, case.extra_indices))
    ]
    torch.testing.assert_close(sum(masses), torch.full_like(masses[0], heads), rtol=1e-3, atol=0)
