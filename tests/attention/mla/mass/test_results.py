"""`attention_mass` on ordinary inputs."""

import pytest
import torch

from tests.attention.mla.inputs import BF16_FORMS, Random, draw, large, same_bits
from tests.attention.mla.mass.inputs import any_lse, check
from tests.tensors import strided, transposed, unaligned

pytestmark = pytest.mark.slow_on_model


@pytest.mark.parametrize(
    ("tokens", "heads", "count", "dim"),
    [
        (13, 128, 200, 576),
        (13, 64, 129, 512),
        (7, 1, 64, 576),
        (7, 47, 333, 576),
        (7, 100, 65, 512),
        (1, 128, 1, 576),
        large(700, 128, 2048, 576),
        large(700, 64, 2048, 576),
        large(1500, 64, 512, 512),
        large(300, 128, 8192, 512),
    ],
)
def test_the_mass(device, tokens, heads, count, dim):
    check(draw(device, tokens, heads, count, dim=dim))


@pytest.mark.parametrize("form", BF16_FORMS)
def test_every_form_of_the_keys(device, form):
    offsets = Random(device).integers(-99, 99, 12)
    check(draw(device, 12, 64, 70, form, offsets=offsets.long() if "split" in form else offsets))


def test_queries_in_two_parts(device):
    case = draw(device, 5, 128, 70, "split")
    latent, rope = case.q.split([512, 64], 2)
    parts = case.but(q=latent.transpose(0, 1).contiguous().transpose(0, 1), q_rope=rope.clone())
    assert same_bits(check(parts), check(case))


def test_queries_of_512_ignore_the_end_of_a_row(device):
    case = draw(device, 5, 64, 70)
    case.kv[:, 512:] = torch.nan
    check(case.but(q=case.q[..., :512]))


def test_the_cpu_takes_fp32_and_any_width():
    case = draw("cpu", 5, 3, 20, dim=24)
    check(case.but(q=case.q.float() * 1.001, kv=case.kv.float() * 1.001))


@pytest.mark.parametrize("layout", [strided, transposed, unaligned])
def test_any_layout_of_all_but_the_keys(device, layout):
    case = draw(device, 5, 64, 70, offsets=torch.arange(5, device=device))
    changes = {"q": case.q, "indices": case.indices[:, None], "offsets": case.offsets}
    check(case.but(**{name: layout(x) for name, x in changes.items()}), layout(any_lse(case)))


def test_each_head_gives_a_mass_of_one(device):
    case = draw(device, 12, 128, 200)
    total, has_keys = check(case, case.run()[1]).sum(1), (case.indices >= 0).any(1)
    assert not has_keys.all()
    torch.testing.assert_close(total, 128.0 * has_keys, rtol=1e-5, atol=0)


def test_it_is_a_constant_to_autograd(device):
    case = draw(device, 5, 64, 70, "split")
    for leaf in (case.q, case.kv, case.rope):
        leaf.requires_grad_()
    assert not check(case, any_lse(case).requires_grad_()).requires_grad
