"""The workloads of sparse MLA, its cache's writer and the whole DSA layer."""

import json
from types import SimpleNamespace

import pytest
import torch

from cann_ops_tilelang import hisa_indexer_paged, sparse_mla
from cann_ops_tilelang.attention.hisa.paged.cache import views
from cann_ops_tilelang.bench import timing
from cann_ops_tilelang.bench.peers import flash_mla
from cann_ops_tilelang.bench.workloads import dsa
from cann_ops_tilelang.bench.workloads.dsa import DsaLayer
from cann_ops_tilelang.bench.workloads.hisa_paged import Paged
from cann_ops_tilelang.bench.workloads.mla import Attention
from cann_ops_tilelang.bench.workloads.mla_store import StoreRows
from cann_ops_tilelang.bench.workloads.mla_v4 import TwoLists
from cann_ops_tilelang.bench.workloads.pages import FP8
from cann_ops_tilelang.cli import main

CPU = torch.device("cpu")
OPS = ("sparse_mla", "store_mla_kv", "dsa_layer", "v4_attention")
SMALL = {"queries": 3, "keys": 200, "requests": 2, "heads": 4, "topk": 128}
SMALL_V4 = {"queries": 3, "entries": 200, "requests": 2, "heads": 4, "topk": 128}


# These two stand in for FlashMLA: they insist on its shapes, and compute with the op.
def prefill(q, kv, indices, sm_scale, *, attn_sink, topk_length):
    assert (q.shape[1], kv.shape[1], indices.shape[1]) == (8, 1, 1)
    if topk_length is not None:
        indices = indices.where(torch.arange(indices.shape[2]) < topk_length[:, None, None], -1)
    return sparse_mla(q, kv, indices, sm_scale, sinks=attn_sink), None, None


def decode(q, k_cache, *, indices, softmax_scale, attn_sink, extra_k_cache, **others):
    assert (q.shape[2], k_cache.shape[1:3], k_cache.dtype) == (64, (64, 1), torch.uint8)
    assert indices.shape[:2] == q.shape[:2]
    options = {"sinks": attn_sink}
    if extra_k_cache is not None:
        extra_indices = others["extra_indices_in_kvcache"].flatten(0, 1)
        options |= {"extra_kv": extra_k_cache, "extra_indices": extra_indices}
    out = sparse_mla(q.flatten(0, 1), k_cache, indices.flatten(0, 1), softmax_scale, **options)
    return out.unflatten(0, q.shape[:2]), None


FORK = flash_mla.Fork(prefill, decode, lambda: ("schedule", None), prefill_heads=(8, 64))


def scores(q, k, k_scale, weights, ends):
    """DeepGEMM leaves unwritten what a row does not see."""
    seen = (weights[:, None] @ (q.float() @ k.float().T).relu())[:, 0] * k_scale
    return seen.where(torch.arange(len(k)) < ends[:, None], torch.nan)


def paged_scores(q, cache, weights, lengths, table, *_):
    keys, scales = (part[table[:, :4]].flatten(1, 2) for part in views(cache, None))
    by_request = q, keys.view(FP8), scales, weights.unflatten(0, lengths.shape), lengths
    return torch.cat([scores(*request) for request in zip(*by_request, strict=True)])


@pytest.fixture
def peers(monkeypatch):
    deep_gemm = SimpleNamespace(
        get_num_sms=lambda: 132,
        get_paged_mqa_logits_metadata=lambda *_: "schedule",
        fp8_paged_mqa_logits=paged_scores,
        fp8_mqa_logits=lambda q, kv, weights, starts, ends, clean: scores(q, *kv, weights, ends),
    )
    monkeypatch.setattr(dsa, "deep_gemm_for", lambda q: deep_gemm)
    monkeypatch.setattr(flash_mla, "forks_for", lambda *_: [FORK])


def assert_all_do_the_same_job(workload, count):
    inputs = workload.inputs(CPU)
    ours, others = workload.call(inputs)(), workload.others(inputs)
    assert len(others) == count
    for call in others.values():
        torch.testing.assert_close(call(), ours, atol=0.03, rtol=0.03)


@pytest.mark.parametrize("op", OPS)
def test_the_smoke_tier_runs(tmp_path, op):
    assert main(["bench", "--op", op, "--output", str(tmp_path / "out")]) == 0
    records = json.loads((tmp_path / "out").read_bytes())["cases"]
    results = [each for record in records for each in (record["fixed"], *record["others"].values())]
    assert {result["status"] for result in results} == {"ok"}


def test_lists_are_distinct_unsorted_and_in_their_requests_own_pages():
    indices = Attention(**SMALL).inputs(CPU).indices
    assert all(row != sorted(row) and len(set(row)) == 128 for row in indices.tolist())
    first, second = (set(pages.tolist()) for pages in indices.view(2, -1) // 64)
    assert len(first) == len(second) == 4
    assert first | second == set(range(8))


@pytest.mark.parametrize(
    ("changes", "count"),
    [
        ({}, 2),
        ({"quantized": True}, 2),
        ({"quantized": True, "cache_format": "vllm_ascend"}, 1),
        ({"passes": "backward"}, 1),
        ({"passes": "both"}, 1),
    ],
    ids=str,
)
def test_the_attentions_rivals_do_the_same_job(peers, changes, count):
    assert_all_do_the_same_job(Attention(**SMALL, **changes), count)


@pytest.mark.parametrize("topk", [0, 128, 200], ids=["the window alone", "CSA", "HCA"])
@pytest.mark.parametrize(
    ("changes", "count"), [({}, 2), ({"quantized": True}, 2), ({"passes": "both"}, 1)], ids=str
)
def test_the_rivals_on_two_lists_do_the_same_job(peers, topk, changes, count):
    assert_all_do_the_same_job(TwoLists(**SMALL_V4 | {"topk": topk}, **changes), count)


def test_a_window_slides_by_one_token_and_hca_lists_the_same_entries():
    inputs = TwoLists(**SMALL_V4 | {"topk": 200}).inputs(CPU)
    windows, entries = inputs.indices.view(2, 3, 128), inputs.extra_indices.view(2, 3, 200)
    assert torch.equal(windows[:, 1:, :-1], windows[:, :-1, 1:])
    assert (windows.unique().numel(), entries.unique().numel()) == (2 * 130, 2 * 200)
    assert torch.equal(entries[:, 1:], entries[:, :-1])


@pytest.mark.parametrize("workload", [Attention(**SMALL), TwoLists(**SMALL_V4)], ids=["V3.2", "V4"])
@pytest.mark.parametrize("faster", [0, 1])
def test_the_faster_fork_is_reported(monkeypatch, workload, faster):
    def fork(number):
        return FORK._replace(prefill=lambda q, *_, **__: (torch.full_like(q, number),))

    def elapsed(call, device):
        return SimpleNamespace(median=int(call().max() != faster))

    monkeypatch.setattr(flash_mla, "forks_for", lambda *_: [fork(0), fork(1)])
    monkeypatch.setattr(timing, "elapsed", elapsed)
    assert workload.others(workload.inputs(CPU))["flash_mla"]().max() == faster


@pytest.mark.parametrize(
    ("requests", "queries", "quantized", "count"),
    [(2, 1, True, 2), (2, 2, True, 2), (1, 90, False, 2), (2, 9, False, 0)],
    ids=["decoding", "drafts", "a prefill with short lists", "no peer for two prefills"],
)
def test_the_layers_rivals_do_the_same_job(peers, requests, queries, quantized, count):
    shape = SMALL | {"requests": requests, "queries": queries}
    assert_all_do_the_same_job(DsaLayer(**shape, quantized=quantized), count)


@pytest.mark.parametrize("quantized", [False, True])
def test_the_writers_baseline_and_bytes_are_the_ops(quantized):
    workload = StoreRows(requests=2, tokens=64, quantized=quantized)
    ours, plain = workload.inputs(CPU), workload.inputs(CPU)
    workload.call(ours)()
    assert not torch.equal(ours.cache, plain.cache)
    workload.others(plain)["pytorch"]()
    assert torch.equal(ours.cache, plain.cache)
    assert workload.bytes() == sum(tensor.nbytes for tensor in ours)


@pytest.mark.parametrize("quantized", [False, True])
def test_bytes_are_those_of_the_tensors_when_every_key_is_listed(quantized):
    workload = Attention(**SMALL | {"keys": 128}, quantized=quantized)
    inputs = workload.inputs(CPU)
    tensors = inputs.q, inputs.kv, inputs.indices, workload.call(inputs)()
    assert workload.bytes() == sum(tensor.nbytes for tensor in tensors)


@pytest.mark.parametrize("block_topk", [None, 2])
def test_the_layers_flops_count_only_valid_picks(block_topk):
    settings = {"block_topk": block_topk, "topk_tokens": 128}
    indexer = Paged(2, 200, 90, **settings)
    picks = hisa_indexer_paged(*indexer.inputs(CPU), **settings)
    layer = DsaLayer(2, 200, 90, heads=4, topk=128, block_topk=block_topk)
    assert layer.flops() == indexer.flops() + int((picks >= 0).sum()) * 2 * 4 * (576 + 512)


@pytest.mark.parametrize(
    ("workload", "changes", "message"),
    [
        (Attention, {"heads": 129}, "heads must be from 1 to 128"),
        (Attention, {"topk": 201}, "topk must be from 1 to 200"),
        (Attention, {"passes": "all"}, "passes must be"),
        (Attention, {"passes": "both", "quantized": True}, "graph, must be 'forward'"),
        (DsaLayer, {"requests": [1, 2]}, "requests must be an int"),
        (DsaLayer, {"queries": 201}, "queries must be from 1 to 200"),
        (DsaLayer, {"table_width": 3}, "keys must be from 1 to 192"),
    ],
)
def test_a_bad_field_is_named(workload, changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        workload(**SMALL | changes)


@pytest.mark.parametrize(
    ("field", "value"), [("window", 0), ("topk", 201), ("entries", 2**30), ("quantized", 1)]
)
def test_a_bad_field_of_two_lists_is_named(field, value):
    with pytest.raises((TypeError, ValueError), match=f"^{field} must"):
        TwoLists(**SMALL_V4 | {field: value})
