"""The workloads of `mhc_pre` and `mhc_post_pre`."""

import json

import pytest
import torch
from torch.utils._pytree import tree_leaves

from cann_ops_tilelang.bench.workloads.mhc_pre import PostPre, Pre
from cann_ops_tilelang.cli import main

CPU = torch.device("cpu")
each_op = pytest.mark.parametrize("kind", [Pre, PostPre])
each_pass = pytest.mark.parametrize("passes", ["forward", "backward"])


def assert_near(got, expected, tolerance):
    for mine, theirs in zip(got, expected, strict=True):
        assert mine.shape == theirs.shape
        assert (mine.float() - theirs.float()).norm() <= tolerance * theirs.float().norm()


@pytest.mark.parametrize("op", ["mhc_pre", "mhc_post_pre"])
def test_the_smoke_tier_runs(tmp_path, op):
    assert main(["bench", "--op", op, "--device", "cpu", "--output", str(tmp_path / "out")]) == 0
    records = json.loads((tmp_path / "out").read_bytes())["cases"]
    assert [record["shape"]["passes"] for record in records] == ["forward", "backward"]
    for record in records:
        assert record["fixed"]["status"] == record["others"]["pytorch"]["status"] == "ok"


@each_op
@each_pass
def test_the_bytes_are_those_of_the_tensors(kind, passes):
    workload = kind(5, 72, passes=passes)
    inputs = workload.inputs(CPU)
    moved = [inputs.activations, inputs.parameters, workload.call(inputs)()]
    moved += inputs.grads if passes == "backward" else []
    assert workload.bytes() == sum(tensor.nbytes for tensor in tree_leaves(moved))


@each_op
@each_pass
def test_the_baseline_does_the_same_job(kind, passes):
    workload = kind(5, 72, passes=passes)
    inputs = workload.inputs(CPU)
    assert_near(workload.others(inputs)["pytorch"](), workload.call(inputs)(), 0.02)


@pytest.mark.cuda
@each_op
def test_vllm_does_the_same_job(device, kind):
    pytest.importorskip("vllm")
    workload = kind(128, 4096)
    inputs = workload.inputs(torch.device(device))
    assert_near(workload.others(inputs)["vllm"](), workload.call(inputs)(), 0.01)


@pytest.mark.cuda
@each_op
def test_liger_does_the_same_job(device, kind):
    pytest.importorskip("liger_kernel")
    workload = kind(128, 4096, passes="backward")
    inputs = workload.inputs(torch.device(device))
    *activations, weight, bias, pre, post, comb, norm_weight = workload.others(inputs)["liger"]()
    got = *activations, weight.T, torch.stack([pre, post, comb]), bias, norm_weight
    assert_near(got, workload.call(inputs)(), 0.05)


@pytest.mark.parametrize(
    ("changes", "field"),
    [({"streams": 9}, "streams"), ({"graph": 1}, "graph"), ({"passes": "both"}, "passes")],
)
def test_a_bad_shape_is_named(changes, field):
    with pytest.raises((TypeError, ValueError), match=f"^{field} must"):
        Pre(4, 8, **changes)
