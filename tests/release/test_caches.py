"""Caches that a26c911 wrote are read as it read them, and written to the same bytes."""

from pathlib import Path

import torch

from cann_ops_tilelang import hisa_indexer_paged, sparse_mla, store_index_keys, store_mla_kv


def load(name, device):
    return torch.load(Path(__file__).with_name("a26c911") / name, map_location=device)


def test_the_index_cache_and_its_page_means(device):
    saved = load("index_cache.pt", device)
    held = {name: saved[name] for name in ("cache", "page_means")}
    assert torch.equal(hisa_indexer_paged(**held, **saved["step"]), saved["picks"])

    written = {name: torch.zeros_like(tensor) for name, tensor in held.items()}
    store_index_keys(saved["k"], slot_mapping=saved["slot_mapping"], **written)
    torch.testing.assert_close(written, held, rtol=0, atol=0)


def test_the_656_byte_mla_cache(device):
    saved = load("mla_cache.pt", device)
    kv, slots, cache = saved["kv"], saved["slot_mapping"], saved["cache"]
    # With one key in its list, a query's result is that key's value.
    out = sparse_mla(kv[:, None], cache, slots.int()[:, None], 0.05)
    assert torch.equal(out[:, 0], saved["values"])

    written = torch.zeros_like(cache)
    store_mla_kv(kv[:, :512], kv[:, 512:], written, slots)
    assert torch.equal(written, cache)
