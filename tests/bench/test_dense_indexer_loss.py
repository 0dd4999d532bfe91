import json

import pytest
import torch

from cann_ops_tilelang.bench.peers import pytorch_dense_indexer_loss
from cann_ops_tilelang.bench.workloads.dense_indexer_loss import DenseLoss
from cann_ops_tilelang.cli import main

each_teacher = pytest.mark.parametrize(
    "workload",
    [DenseLoss(30, 2, 3, index_heads=4), DenseLoss(40, 1, 6, 2, 64, index_heads=3, lse=False)],
    ids=str,
)


def test_the_smoke_tier_runs(tmp_path):
    options = ["--tier", "smoke", "--tune", "off", "--output", str(tmp_path / "out.json")]
    assert main(["bench", "--op", "dense_indexer_loss", "--device", "cpu", *options]) == 0
    (record,) = json.loads((tmp_path / "out.json").read_bytes())["cases"]
    assert record["fixed"]["status"] == record["others"]["pytorch"]["status"] == "ok"


@each_teacher
def test_the_bytes_are_those_of_the_tensors(workload):
    indexer, windows, teacher, lse = workload.inputs(torch.device("cpu"))
    moved = *indexer, *indexer, *windows, *teacher[:2], lse
    assert workload.bytes() == sum(tensor.nbytes for tensor in moved if tensor is not None)


@each_teacher
def test_the_baseline_does_the_same_job(workload, monkeypatch):
    monkeypatch.setattr(pytorch_dense_indexer_loss, "_LOGITS", 2000)
    inputs = workload.inputs(torch.device("cpu"))
    pairs = zip(workload.others(inputs)["pytorch"](), workload.call(inputs)(), strict=True)
    for got, expected in pairs:
        assert (got - expected).float().norm() < 0.02 * expected.float().norm()


@pytest.mark.parametrize(
    ("field", "value"),
    [("tokens", 0), ("sequences", 2**23), ("heads", 129), ("kv_heads", 3), ("dim", 64), ("lse", 1)],
)
def test_a_bad_shape_is_named(field, value):
    with pytest.raises((TypeError, ValueError), match=f"^{field} must"):
        DenseLoss(**{"tokens": 4, field: value})
