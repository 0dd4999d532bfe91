import json

import pytest
import torch

from cann_ops_tilelang.bench.workloads.mhc import Post
from cann_ops_tilelang.cli import main

each_form_and_pass = pytest.mark.parametrize(
    "workload",
    [
        Post(5, 72, identity=identity, passes=passes)
        for identity in (False, True)
        for passes in ("forward", "backward")
    ],
    ids=str,
)


def test_the_smoke_tier_runs(tmp_path):
    options = ["--tier", "smoke", "--tune", "off", "--output", str(tmp_path / "out.json")]
    assert main(["bench", "--op", "mhc_post", "--device", "cpu", *options]) == 0
    records = json.loads((tmp_path / "out.json").read_bytes())["cases"]
    assert [record["shape"]["passes"] for record in records] == ["forward", "backward"]
    for record in records:
        assert record["fixed"]["status"] == record["others"]["pytorch"]["status"] == "ok"


def test_the_bytes_of_four_streams():
    assert Post(3, 7168).bytes() == 3 * (18 * 7168 + 80)
    assert Post(3, 7168, passes="backward").bytes() == 3 * (28 * 7168 + 160)


@each_form_and_pass
def test_the_bytes_are_those_of_the_tensors(workload):
    inputs = workload.inputs(torch.device("cpu"))
    x, residual, post, *comb = inputs.arguments
    if workload.passes == "forward":
        moved = [*inputs.arguments, residual]
    else:
        moved = [inputs.grad_out, *2 * ([x, residual, post, *comb] if comb else [x, post])]
    assert workload.bytes() == sum(tensor.nbytes for tensor in moved)


@each_form_and_pass
def test_the_baseline_does_the_same_job(workload):
    inputs = workload.inputs(torch.device("cpu"))
    torch.testing.assert_close(workload.others(inputs)["pytorch"](), workload.call(inputs)())


@pytest.mark.parametrize(
    ("field", "value"),
    [("tokens", 0), ("channels", "8"), ("streams", 9), ("identity", 1), ("passes", "both")],
)
def test_a_bad_shape_is_named(field, value):
    with pytest.raises((TypeError, ValueError), match=f"^{field} must"):
        Post(**{"tokens": 4, "channels": 8, field: value})
