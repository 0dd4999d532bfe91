"""The workload of `compress_kv`."""

import json

import pytest
import torch
from torch.utils._pytree import tree_leaves

from cann_ops_tilelang.bench.workloads.compress_kv import Compress
from cann_ops_tilelang.cli import main


def test_the_smoke_tier_runs(tmp_path):
    output = tmp_path / "out"
    assert main(["bench", "--op", "compress_kv", "--device", "cpu", "--output", str(output)]) == 0
    records = json.loads(output.read_bytes())["cases"]
    assert [record["shape"]["passes"] for record in records] == ["forward", "backward"]
    for record in records:
        assert record["fixed"]["status"] == record["others"]["pytorch"]["status"] == "ok"


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("passes", ["forward", "backward"])
def test_the_baseline_does_the_same_job_and_the_bytes_are_the_tensors(overlap, passes):
    workload = Compress(12, sequences=3, dim=8, overlap=overlap, passes=passes)
    inputs = workload.inputs(torch.device("cpu"))
    ours = tree_leaves(workload.call(inputs)())
    for mine, theirs in zip(ours, tree_leaves(workload.others(inputs)["pytorch"]()), strict=True):
        assert (mine.float() - theirs.float()).norm() <= 0.02 * theirs.float().norm()
    read = inputs if passes == "backward" else inputs[:3]
    assert workload.bytes() == sum(tensor.nbytes for tensor in (*read, *ours))


@pytest.mark.parametrize(
    "changes", [{"tokens": 7}, {"ratio": 1}, {"dim": 0}, {"overlap": 1}, {"passes": "all"}]
)
def test_a_bad_shape_is_named(changes):
    with pytest.raises((TypeError, ValueError), match=f"^{next(iter(changes))} must"):
        Compress(**{"tokens": 8} | changes)
