"""The workload of the indexer's sparse loss."""

import json

import pytest
import torch

from cann_ops_tilelang.bench.workloads.indexer_loss import SparseLoss
from cann_ops_tilelang.cli import main


@pytest.mark.parametrize("deterministic", [False, True])
def test_the_baseline_computes_the_same_gradients(device, deterministic):
    workload = SparseLoss(5, 300, heads=8, topk=100, deterministic=deterministic)
    inputs = workload.inputs(torch.device(device))
    ours, theirs = workload.call(inputs)(), workload.others(inputs)["pytorch"]()
    for got, wanted in zip(ours, theirs, strict=True):
        assert (got - wanted).norm() < 0.02 * wanted.norm()
    assert not torch.are_deterministic_algorithms_enabled()


def test_the_smoke_tier_runs(tmp_path):
    output = tmp_path / "out.json"
    assert main(["bench", "--op", "indexer_loss", "--output", str(output)]) == 0
    (record,) = json.loads(output.read_bytes())["cases"]
    assert record["fixed"]["status"] == record["others"]["pytorch"]["status"] == "ok"


@pytest.mark.parametrize(("field", "value"), [("dim", 128), ("index_heads", 65), ("topk", 301)])
def test_a_shape_that_an_op_would_refuse(field, value):
    with pytest.raises(ValueError, match=f"^{field} must be"):
        SparseLoss(**{"queries": 5, "keys": 300, "topk": 100, field: value})
