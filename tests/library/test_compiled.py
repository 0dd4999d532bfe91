"""`torch.compile` reuses no graph where it would be wrong, from memory or from its disk caches."""

import pytest
import torch
from torch._dynamo.utils import counters
from torch._inductor.utils import fresh_cache

from cann_ops_tilelang import quantize_fp8, store_index_keys, store_mla_kv
from cann_ops_tilelang._torch import compiled_graphs

pytestmark = pytest.mark.compiled

INDEX_BYTES, MLA_BYTES = 64 * 132, 64 * 656


@pytest.fixture(autouse=True)
def empty_caches(fresh_compiler):
    with fresh_cache():
        yield


def step(index_cache, mla_cache, keys, slots):
    store_index_keys(keys[:, :128], index_cache, slots, scale_format="fp32")
    store_mla_kv(keys[:, :512], keys[:, 512:], mla_cache, slots)


def caches(pages):
    index_cache, mla_cache = pages.split([INDEX_BYTES, MLA_BYTES], 1)
    return index_cache.view(-1, 64, 132), mla_cache.view(-1, 64, 656)


def tokens(device):
    keys = torch.linspace(1, 9, 2 * 576, device=device).view(2, 576).bfloat16()
    return keys, torch.tensor([1, 70], device=device)


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
def test_hisa_compile_writes_each_layer_of_an_interleaved_buffer(device, dynamic):
    buffers = []
    for function in (step, torch.compile(step, fullgraph=True, dynamic=dynamic)):
        buffer = torch.zeros(3, 4, INDEX_BYTES + MLA_BYTES, dtype=torch.uint8, device=device)
        for layer in (0, 1, 3):
            function(*caches(buffer[:, layer]), *tokens(device))
        buffers.append(buffer)
    assert buffers[0].any(2).any(0).tolist() == [True, True, False, True]
    assert torch.equal(*buffers)


def test_hisa_compile_shares_a_graph_among_layers_that_lie_alike(device):
    """Each in a buffer of its own, or each kind of cache in one buffer for all layers."""
    pages = [
        torch.zeros(3, INDEX_BYTES + MLA_BYTES, dtype=torch.uint8, device=device) for _ in "ab"
    ]
    kinds = [torch.zeros(3, 2, 64, row, dtype=torch.uint8, device=device) for row in (132, 656)]
    for layers in (map(caches, pages), zip(*(each.unbind(1) for each in kinds), strict=True)):
        torch.compiler.reset()
        compiled = torch.compile(step, fullgraph=True)
        with torch._dynamo.config.patch(error_on_recompile=True):
            for layer in layers:
                compiled(*layer, *tokens(device))
                assert all(cache.any() for cache in layer)


def test_a_graph_on_disk_serves_only_the_source_that_made_it(monkeypatch):
    def hits():
        torch.compiler.reset()
        counters.clear()
        torch.compile(quantize_fp8, fullgraph=True)(torch.ones(2, 8))
        return counters["aot_autograd"]["autograd_cache_hit"]

    assert [hits(), hits()] == [0, 1]
    monkeypatch.setattr(compiled_graphs, "source_checksum", lambda: "after an upgrade")
    assert hits() == 0
