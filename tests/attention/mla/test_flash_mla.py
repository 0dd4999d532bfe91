"""FlashMLA reads the caches that `store_mla_kv` writes, and its results agree with ours."""

import pytest
import torch

from cann_ops_tilelang import store_mla_kv
from tests.attention.mla import oracle
from tests.attention.mla.inputs import SCALE, Case, Random, ragged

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
    # It gives a query with no valid index +inf.
    theirs["lse"] = theirs["lse"].where((indices >= 0).any(1, keepdim=True), -torch.inf)

    case = Case(q, cache, indices, sinks=sinks)
    _, expected = oracle.expect(case)
    for (name, got), ours in zip(theirs.items(), case.run(), strict=True):
        expected[name].check(name, got)
        oracle.Expected(ours.double(), 2 * expected[name].variance).check(name, got)
