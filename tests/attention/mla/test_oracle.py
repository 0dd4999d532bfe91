"""The oracle is the definition, and its tolerances pass BF16 arithmetic but not a wrong key."""

import pytest
import torch

from tests.attention.mla import oracle
from tests.attention.mla.inputs import Case, Random, draw
from tests.levels import up_to_level


def test_it_is_autograd_of_the_definition():
    case = draw("cpu", 4, 3, 9)
    q, kv, sinks = (x.double().nan_to_num().requires_grad_() for x in (case.q, case.kv, case.sinks))
    outs, lses, grad_lse = [], [], Random("cpu").normal(4, 3, dtype=torch.float64)
    for query, indices in zip(q, case.indices, strict=True):
        keys = kv[indices[indices >= 0]]
        logits = torch.cat((case.softmax_scale * query @ keys.T, sinks[:, None]), 1)
        outs.append(logits.softmax(1)[:, :-1] @ keys[:, :512])
        lses.append(logits[:, :-1].logsumexp(1))
    out = torch.stack(outs)
    torch.autograd.backward((out, torch.stack(lses)), (case.grad_out().double(), grad_lse))

    listed, expected = oracle.expect(case, case.grad_out(), grad_lse)
    wanted = {"out": out, "grad_q": q.grad, "grad_keys": kv.grad[listed], "grad_sinks": sinks.grad}
    for name, value in wanted.items():
        torch.testing.assert_close(expected[name].value, value, rtol=1e-12, atol=1e-12)


def in_bf16(case, grad_out):
    """As a kernel computes it, with an origin that is not the peak."""
    slots, scale = oracle.slots_of(case), case.softmax_scale
    keys = oracle.keys_of(case.kv, None, slots.clamp(min=0).flatten()).view(*slots.shape, -1)
    keys = keys.where(slots[..., None] >= 0, 0).bfloat16().float()
    q, grad, values = case.q.float(), grad_out.float(), keys[..., :512]
    weights = (scale * q @ keys.mT - 0.7).exp().where(slots[:, None] >= 0, 0)
    total = weights.sum(2, keepdim=True)
    sink = (case.sinks[:, None] - 0.7).exp()
    out = (weights.bfloat16().float() @ values / (total + sink)).bfloat16()

    p, mean = weights / (total + sink), (grad * out).sum(2, keepdim=True)
    ds = (scale * p * (grad @ values.mT - mean)).bfloat16().float()
    grad_keys = ds.mT @ q
    grad_keys[..., :512] += p.bfloat16().float().mT @ grad
    grad_kv = torch.zeros(case.kv.shape[:-1].numel(), 576)
    grad_kv.index_add_(0, slots[slots >= 0], grad_keys[slots >= 0])
    grads = {
        "q": (ds @ keys).bfloat16(),
        "kv": grad_kv.bfloat16(),
        "sinks": -(sink / (total + sink) * mean).sum((0, 2)),
    }
    return out, total[..., 0].log() + 0.7, grads


@pytest.mark.parametrize(
    ("tokens", "heads", "count"),
    up_to_level([(6, 8, 200)], [(40, 1, 1), (30, 16, 2)], [(500, 64, 3), (9, 128, 8192)]),
)
def test_bf16_arithmetic_passes(tokens, heads, count):
    case = draw("cpu", tokens, heads, count)
    out, lse, grads = in_bf16(case, case.grad_out())
    oracle.check(case, out, lse, case.grad_out(), grads)


@pytest.mark.parametrize(("tokens", "count"), up_to_level([(30, 2)], [], [(3000, 2), (50, 300)]))
def test_rounding_keys_with_any_scale_passes(tokens, count):
    case, random = draw("cpu", tokens, 16, count, "fp8"), Random("cpu")
    case.kv[..., 512:528].view(torch.float32).mul_(0.5 + random.uniform(*case.kv.shape[:2], 4))
    oracle.check(case, *in_bf16(case, case.grad_out())[:2])


@pytest.mark.parametrize("count", up_to_level([64], [2051], [8192]))
@pytest.mark.parametrize("instead", [-1, 0], ids=["dropped", "doubled"])
def test_one_wrong_key_fails_each_result(count, instead):
    random = Random("cpu")
    q, keys = random.normal(1, 16, 576), random.normal(count, 576)
    indices = torch.arange(-1, count).int()[None]
    case = Case(q, keys, indices, sinks=torch.zeros(16))
    wrong = indices.clone()
    wrong[0, 1 if instead < 0 else 0] = instead

    out, lse, grads = in_bf16(case.but(indices=wrong), case.grad_out())
    _, expected = oracle.expect(case, case.grad_out())
    for name, got in {
        "out": out,
        "lse": lse,
        "grad_q": grads["q"],
        "grad_keys": grads["kv"],
    }.items():
        with pytest.raises(AssertionError, match=f"{name}.* is off by"):
            expected[name].check(name, got)
