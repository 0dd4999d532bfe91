import json

import pytest
import torch

from cann_ops_tilelang.bench.workloads.xattention import BlockSparse, Estimate
from cann_ops_tilelang.cli import main

CPU = torch.device("cpu")
SMALL = {"heads": 2, "key_heads": 1, "dim": 64}


@pytest.mark.parametrize("op", ["xattn_estimate", "block_sparse_attention"])
def test_the_smoke_tier_runs(tmp_path, op):
    assert main(["bench", "--op", op, "--tune", "on", "--output", str(tmp_path / "out.json")]) == 0
    (record,) = json.loads((tmp_path / "out.json").read_bytes())["cases"]
    assert record["fixed"]["status"] == record["others"]["pytorch"]["status"] == "ok"


def test_the_estimates_baseline_does_the_same_job():
    workload = Estimate(4608, **SMALL)
    inputs = workload.inputs(CPU)
    ours, plain = workload.call(inputs)()[1], workload.others(inputs)["pytorch"]()
    assert (ours != plain).float().mean() < 0.01  # BF16 scores swap what is near a cut


def test_the_estimates_flops_count_visible_scores():
    assert Estimate(17, **SMALL).flops() == 2 * (1 + 2 + 3) * 2 * 8 * 64


def test_the_mask_has_the_density_and_the_flops_that_are_claimed():
    workload = BlockSparse(4000, block_size=64, **SMALL)
    mask = workload.inputs(CPU)[3]
    assert mask.sum() / torch.ones_like(mask).tril().sum() == pytest.approx(0.25, abs=0.01)
    scores = mask.repeat_interleave(64, 2).repeat_interleave(64, 3)[..., :4000, :4000].tril()
    assert workload.flops() == 4 * 64 * int(scores.sum())


@pytest.mark.parametrize(
    ("workload", "field", "value"),
    [
        (Estimate, "stride", 3),
        (Estimate, "key_heads", 5),
        (Estimate, "tokens", "9"),
        (BlockSparse, "density", 25),
        (BlockSparse, "block_size", 32),
    ],
)
def test_a_bad_shape_is_named(workload, field, value):
    with pytest.raises((TypeError, ValueError), match=f"^{field} must"):
        workload(**{"tokens": 100, field: value})
