"""The workloads of the paged indexer, its cache's writer and the quantiser."""

import json
from types import SimpleNamespace

import pytest
import torch

from cann_ops_tilelang import hisa_recall
from cann_ops_tilelang.attention.hisa.paged.cache import mean_views
from cann_ops_tilelang.bench.workloads import hisa_paged
from cann_ops_tilelang.bench.workloads.hisa import Hisa
from cann_ops_tilelang.bench.workloads.hisa_paged import Paged
from cann_ops_tilelang.bench.workloads.hisa_store import Store
from cann_ops_tilelang.bench.workloads.pages import FP8
from cann_ops_tilelang.bench.workloads.quantize import Quantize
from cann_ops_tilelang.cli import main

CPU = torch.device("cpu")
OPS = ("hisa_indexer_paged", "store_index_keys", "quantize_fp8")
MIXED = {"requests": [2, 1], "keys": [700, 130], "queries": [1, 3], "heads": 16, "dim": 64}


@pytest.mark.parametrize("op", OPS)
def test_the_smoke_tier_runs(tmp_path, op):
    assert main(["bench", "--op", op, "--device", "cpu", "--output", str(tmp_path / "out")]) == 0
    (record,) = json.loads((tmp_path / "out").read_bytes())["cases"]
    assert record["fixed"]["status"] == record["others"]["pytorch"]["status"] == "ok"


def test_each_request_has_its_own_shuffled_pages():
    inputs = Paged(**MIXED).inputs(CPU)
    assert inputs.cu_seqlens_q.tolist() == [0, 1, 2, 5]
    assert inputs.context_lens.tolist() == [700, 700, 128, 129, 130]
    assert inputs.block_table.shape == (3, 2560)
    pages = inputs.block_table[:, :11].flatten()[:25].tolist()
    assert pages != sorted(pages) == list(range(len(inputs.cache)))


def test_flops_are_those_of_the_requests_alone():
    alone = Hisa(queries=2, keys=32_768, k_block_size=64, block_topk=128)
    assert Paged(requests=8, keys=32_768, queries=2, block_topk=128).flops() == 8 * alone.flops()


def test_a_decoding_row_reads_only_the_means_and_its_kept_pages():
    picks, table = 4 * 2048 + 4, 4 * 512
    assert Paged(1, 2048).bytes() == picks
    assert Paged(1, 32_768).bytes() == picks + table + 132 * (64 + 32_768)
    assert Paged(1, 32_768, block_topk=128).bytes() == picks + table + 132 * (64 + 512 + 8192)


@pytest.mark.parametrize(
    "settings", [{"block_topk": 4}, {}, {"candidate_topk": 120, "page_size": 32}], ids=str
)
def test_the_paged_baseline_does_the_same_job(settings):
    workload = Paged(**MIXED, **settings, topk_tokens=100, graph=True)
    inputs = workload.inputs(CPU)
    plain = torch.cat(workload.others(inputs)["pytorch"]())
    assert hisa_recall(plain, workload.call(inputs)()) > 0.9  # BF16 swaps what is near a cut


@pytest.mark.parametrize(
    ("queries", "together", "owners"), [([1, 2], 1, [0, 1, 1]), ([2, 4], 2, [0, 1, 1])]
)
def test_deep_gemm_gets_requests_of_equal_rows(monkeypatch, queries, together, owners):
    peer = SimpleNamespace(
        get_num_sms=lambda: 132,
        get_paged_mqa_logits_metadata=lambda *_: "schedule",
        fp8_paged_mqa_logits=lambda *arguments: arguments,
    )
    monkeypatch.setattr(hisa_paged, "deep_gemm_for", lambda q: peer)
    workload = Paged(requests=1, keys=100, queries=queries)
    inputs = workload.inputs(CPU)
    q, cache, _, lengths, table, *rest = workload.others(inputs)["deep_gemm (scores only)"]()
    assert (q.shape, lengths.shape) == ((3, together, 64, 128), (3, together))
    assert cache.shape == (4, 64, 1, 132)
    assert torch.equal(table, inputs.block_table[owners])
    assert rest == ["schedule", 163_840, False]


def test_stored_keys_end_their_pages():
    slots = Store(requests=3).inputs(CPU).slot_mapping
    assert sorted(slots.tolist()) == [63, 127, 191]
    slots = Store(requests=1, tokens=100).inputs(CPU).slot_mapping
    assert (slots % 64).tolist() == [*range(28, 64), *range(64)]


def test_the_writers_baseline_does_the_same_job():
    workload = Store(requests=2, tokens=100, page_means=True)
    ours, plain = workload.inputs(CPU), workload.inputs(CPU)
    workload.call(ours)()
    workload.others(plain)["pytorch"]()
    assert torch.equal(ours.cache, plain.cache)
    means = [mean_views(inputs.page_means) for inputs in (ours, plain)]
    means = [keys.view(FP8).float() * factors[..., None] for keys, factors in means]
    torch.testing.assert_close(*means, rtol=1 / 8, atol=1e-4)  # one step of E4M3


@pytest.mark.parametrize("power_of_two", [False, True])
def test_the_quantisers_baseline_and_bytes_are_the_ops(power_of_two):
    workload = Quantize(tokens=3, power_of_two=power_of_two)
    x = workload.inputs(CPU)
    ours = workload.call(x)()
    torch.testing.assert_close(workload.others(x)["pytorch"](), ours, rtol=0, atol=0)
    assert workload.bytes() == sum(tensor.nbytes for tensor in (x, *ours))


@pytest.mark.parametrize(
    ("workload", "shape", "message"),
    [
        (Paged, {"requests": 0, "keys": 8}, "requests must be from 1"),
        (Paged, {"requests": [1, "2"], "keys": 8}, "requests must be an int"),
        (Paged, {"requests": [1, 2], "keys": [8]}, "lists of one length"),
        (Paged, {"requests": [], "keys": 8}, "lists of one length"),
        (Paged, {"requests": 1, "keys": 129, "table_width": 2}, "keys must be from 1 to 128"),
        (Paged, {"requests": 1, "keys": 8, "queries": 9}, "queries must be from 1 to 8"),
        (Paged, {"requests": 1, "keys": 8, "page_size": 16}, "page_size must be 32, 64 or 128"),
        (Paged, {"requests": 1, "keys": 8, "block_topk": "all"}, "block_topk must be"),
        (
            Paged,
            {"requests": 1, "keys": 8, "candidate_topk": 9},
            "candidate_topk must be from 2048",
        ),
        (Paged, {"requests": 1, "keys": 8, "graph": 1}, "graph must be"),
        (Store, {"requests": 1, "tokens": 0}, "tokens must be from 1"),
        (Store, {"requests": 1, "page_means": "yes"}, "page_means must be"),
        (Quantize, {"tokens": 1.5}, "tokens must be an int"),
    ],
)
def test_a_bad_shape_is_named(workload, shape, message):
    with pytest.raises((TypeError, ValueError), match=message):
        workload(**shape)
