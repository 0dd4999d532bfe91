import json

import pytest
import torch

from cann_ops_tilelang.bench.workloads.nsa import Layer, Selected
from cann_ops_tilelang.bench.workloads.nsa_decoding import Decoding
from cann_ops_tilelang.cli import main
from tests.attention.nsa.oracle import block_mask

CPU = torch.device("cpu")
SMALL = {"heads": 2, "kv_heads": 1, "dim": 64, "block_size": 32}


@pytest.mark.parametrize("op", ["selected_attention", "NativeSparseAttention", "nsa_decoding"])
def test_the_smoke_tier_runs(tmp_path, op):
    assert main(["bench", "--op", op, "--tune", "on", "--output", str(tmp_path / "out.json")]) == 0
    (record,) = json.loads((tmp_path / "out.json").read_bytes())["cases"]
    assert record["fixed"]["status"] == record["others"]["pytorch (dense)"]["status"] == "ok"


def test_the_blocks_and_flops_are_those_claimed():
    workload = Selected(300, sequences=2, topk=5, **SMALL)
    listed, position = workload.inputs(CPU).block_indices, torch.arange(600)[:, None] % 300
    mask = block_mask(listed, 32, position, 300)[0]
    assert workload.flops() == 4 * 64 * 2 * int(mask.sum())
    assert mask[:, 0].all()
    assert mask.gather(1, (position - torch.arange(33)).clamp(min=0)).all()


@pytest.mark.parametrize("passes", ["forward", "backward", "both"])
def test_dense_attention_does_the_same_job_when_every_block_is_kept(passes):
    workload = Selected(100, sequences=2, passes=passes, **SMALL)
    inputs = workload.inputs(CPU)
    ours, dense = workload.call(inputs), workload.others(inputs)["pytorch (dense)"]
    for _ in range(2):
        torch.testing.assert_close(ours(), dense(), atol=0.05, rtol=0.02)


def test_every_decoding_step_is_that_of_the_last_token():
    workload = Decoding(70, sequences=2, hidden=16, **SMALL)
    inputs = workload.inputs(CPU)
    step = workload.call(inputs)
    assert torch.equal(step(), step())
    assert inputs.cache.lengths.tolist() == [69, 69]


@pytest.mark.cuda
def test_the_dense_decoding_step_runs_on_each_fast_back_end(device):
    workload = Decoding(700, sequences=2, hidden=16, **SMALL)
    rivals = workload.others(workload.inputs(torch.device(device)))
    chosen = rivals.pop("pytorch (dense)")()
    assert "pytorch (dense, FlashAttention)" in rivals
    for step in rivals.values():
        torch.testing.assert_close(step(), chosen, atol=2e-3, rtol=0.02)


@pytest.mark.parametrize(
    ("workload", "field", "value"),
    [
        (Selected, "passes", "all"),
        (Selected, "heads", 33),
        (Selected, "topk", 2),
        (Layer, "hidden", "9"),
        (Decoding, "graph", 1),
        (Decoding, "dim", 96),
        (Decoding, "sequences", 160_000),
    ],
)
def test_a_bad_shape_is_named(workload, field, value):
    with pytest.raises((TypeError, ValueError), match=f"^{field} must"):
        workload(**{"tokens": 100, field: value})
