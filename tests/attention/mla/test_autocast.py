"""`sparse_mla` under autocast, which may not copy a cache."""

import pytest
import torch

from cann_ops_tilelang import sparse_mla
from tests.attention.mla import oracle
from tests.attention.mla.inputs import draw, not_on_ascend


def under_autocast(dtype):
    def attend(q, **arguments):
        with torch.autocast(q.device.type, dtype):
            return sparse_mla(q, **arguments)

    return attend


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_lowers_queries_and_unpaged_keys_to_bf16(device, dtype):
    case = draw(device, 4, 8, 70, "split").with_q_rope()
    wide = case.but(**{name: getattr(case, name).float() for name in ("q", "q_rope", "kv", "rope")})
    out, lse, grads = wide.with_gradients(case.grad_out(), under_autocast(dtype))
    assert {grad.dtype for grad in grads.values()} == {torch.float32}
    grads = {name: grad.to(getattr(case, name).dtype) for name, grad in grads.items()}
    oracle.check(case, out, lse, case.grad_out(), grads)


@pytest.mark.parametrize(
    "form", ["flat", "strided", "fp8", *map(not_on_ascend, ["e4m3", "v4+extra"])]
)
def test_autocast_does_not_copy_a_cache(device, form, addresses):
    case = draw(device, 4, 16, 70, form)
    oracle.check(case, *case.but(q=case.q.float()).run(under_autocast(torch.float16)))
    assert {x.data_ptr() for x in (case.kv, case.extra_kv) if x is not None} <= addresses[0]


def test_autocast_lowers_unpaged_extra_keys_beside_pages(device, addresses):
    case = draw(device, 4, 64, 70, "paged+extra")
    case.extra_kv = case.extra_kv.flatten(0, -2)
    wide = case.but(q=case.q.float(), extra_kv=case.extra_kv.float())
    oracle.check(case, *wide.run(under_autocast(torch.float16)))
    assert case.kv.data_ptr() in addresses[0]


def test_autocast_leaves_fp32_pages_on_the_cpu_and_their_queries_alone():
    case = draw("cpu", 4, 8, 70, "paged")
    case = case.but(q=case.q.float(), kv=case.kv.float())
    oracle.check(case, *case.run(under_autocast(torch.bfloat16)))
