"""FlashMLA reads the caches that `store_mla_kv` writes, and its results agree with ours."""

import pytest
import torch

from cann_ops_tilelang import store_mla_kv
from tests.attention.mla import oracle
from tests.attention.mla.inputs import SCALE, Case, Random, ragged, v4_pages

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16], ids=["decode", "prefill"])
@pytest.mark.parametrize("heads", [64, 128])
def test_flash_mla_agrees(device, dtype, heads):
    flash_mla = pytest.importorskip("flash_mla")
    random, width = Random(device), 656 if dtype == torch.uint8 else 576
    cache = torch.zeros(32, 64, 1, width, dtype=dtype, device=device)
    latent = random.normal(2048, 4, 128) * (2 * random.uniform(2048, 4, 1) - 1).exp().bfloat16()
    store_mla_kv(latent.flatten(1), random.normal(2048, 64), cache, random.uniform(2048).argsort())
    q, indices = random.normal(7, heads, 576), ragged(random.integers(0, 2048, 7, 512), random)
    sinks = 6 + random.normal(heads, dtype=torch.float32)

    # Its kernels for rows of 576, and for Hopper, are the "legacy" ones.
    options = {"attn_sink": sinks, "use_legacy": True}
    if dtype == torch.uint8:
        schedule, _ = flash_mla.get_mla_metadata()
        options |= {"softmax_scale": SCALE, "indices": indices[:, None]}
        out, lse = flash_mla.flash_mla_with_kvcache(
            q[:, None], cache, None, None, 512, schedule, **options
        )
        theirs = {"out": out[:, 0], "lse": lse[..., 0]}
    else:
        kv = cache.flatten(0, 1)
        out, _, lse = flash_mla.flash_mla_sparse_fwd(q, kv, indices[:, None], SCALE, **options)
        theirs = {"out": out, "lse": lse}
    check_agreement(Case(q, cache, indices, sinks=sinks), theirs)


@pytest.mark.parametrize("heads", [64, 128])
def test_flash_mla_agrees_on_two_caches_of_584_bytes(device, heads):
    flash_mla = pytest.importorskip("flash_mla")
    random, caches = Random(device), []
    for page in (64, 2):
        cache = v4_pages(torch.zeros(2048, 584, dtype=torch.uint8, device=device), page, layers=2)
        sizes = (2 * random.uniform(2048, 7, 1) - 1).exp().bfloat16()
        latent, rope = (random.normal(2048, 7, 64) * sizes).flatten(1), random.normal(2048, 64)
        store_mla_kv(latent, rope, cache, random.uniform(2048).argsort())
        caches.append(cache[:, :, None])
    q, sinks = random.normal(7, heads, 512), 6 + random.normal(heads, dtype=torch.float32)
    window, picks = (ragged(random.integers(0, 2048, 7, n), random)[:, None] for n in (128, 512))

    schedule, _ = flash_mla.get_mla_metadata()
    out, lse = flash_mla.flash_mla_with_kvcache(
        *(q[:, None], caches[0], None, None, 512, schedule),
        softmax_scale=SCALE,
        indices=window,
        attn_sink=sinks,
        extra_k_cache=caches[1],
        extra_indices_in_kvcache=picks,
        use_legacy=True,
    )
    case = Case(q, caches[0], window, sinks=sinks, extra_kv=caches[1], extra_indices=picks)
    check_agreement(case, {"out": out[:, 0], "lse": lse[..., 0]})


def check_agreement(case, theirs):
    # It gives a query with no valid index +inf.
    has_keys = (oracle.slots_of(case) >= 0).any(1, keepdim=True)
    theirs["lse"] = theirs["lse"].where(has_keys, -torch.inf)
    _, expected = oracle.expect(case)
    for name, got in theirs.items():
        expected[name].check(name, got)
    for (name, got), ours in zip(theirs.items(), case.run(), strict=True):
        oracle.Expected(ours.double(), 2 * expected[name].variance).check(name, got)
