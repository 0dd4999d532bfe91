import pytest
import torch

from cann_ops_tilelang.bench.workloads.hisa import Hisa
from tests.attention.hisa.oracle import Oracle

CPU = torch.device("cpu")
SETTINGS = {"k_block_size": 64, "block_topk": 6, "topk_tokens": 100}
CANDIDATES = {"block_topk": None, "topk_tokens": 100, "candidate_topk": 150}


def test_windows_are_causal_within_each_sequence():
    inputs = Hisa(queries=2, keys=5, sequences=2, offset=3).inputs(CPU)
    assert inputs.window_start.tolist() == [3, 3, 8, 8]
    assert inputs.window_end.tolist() == [7, 8, 12, 13]
    assert len(inputs.k) == 13


def test_equal_scores_are_equal():
    workload = Hisa(queries=1, keys=1000, heads=16, dim=64, equal_scores=True, **SETTINGS)
    assert workload.call(workload.inputs(CPU))().tolist() == [list(range(100))]


@pytest.mark.parametrize("offset", [0, 37])
def test_flops_count_the_scores_that_the_oracle_needs(offset):
    workload = Hisa(queries=500, keys=500, heads=16, dim=64, offset=offset, **SETTINGS)
    oracle = Oracle(workload.inputs(CPU), **SETTINGS)
    scored = 0
    for row in range(500):
        blocks = len(oracle.visible_blocks(row))
        tokens = len(oracle.candidates(row, oracle.kept_blocks(row)))
        scored += (blocks - 2) * (blocks > 6) + tokens * (tokens > 100)
    assert workload.flops() == 2 * 16 * 64 * scored


def test_bytes_leave_out_what_need_not_be_read():
    output_and_windows = 2 * (2048 * 4 + 8)
    assert Hisa(queries=2, keys=2048).bytes() == output_and_windows
    assert Hisa(queries=2, keys=2049).bytes() == output_and_windows + (2 * 64 + 2049) * (128 + 4)


def test_exact_flops_count_every_key_of_a_row_that_must_choose():
    workload = Hisa(queries=3, keys=10_001, block_topk=None, topk_tokens=8192)
    assert workload.flops() == 2 * 64 * 128 * 30_000
    assert Hisa(queries=3, keys=2049, block_topk=None).flops() == 2 * 64 * 128 * 2049


def test_candidates_count_one_head_for_each_estimate_and_leave_short_rows_exact():
    workload = Hisa(queries=2, keys=32_769, block_topk=None, candidate_topk=8192)
    assert workload.flops() == 2 * 128 * (64 * 32_768 + 32_769 + 64 * 8192)


def test_rising_scores_have_rising_estimates():
    workload = Hisa(queries=8, keys=1000, heads=16, dim=64, rising_scores=True, **CANDIDATES)
    last = [list(range(end - 100, end)) for end in range(993, 1001)]
    assert workload.call(workload.inputs(CPU))().tolist() == last


def test_mostly_zero_scores_tie_at_the_cut():
    inputs = Hisa(queries=1, keys=131_072, heads=1, dim=32, mostly_zero_scores=True).inputs(CPU)
    assert 1000 < inputs.k_scale.count_nonzero() < 2048


def test_the_hard_inputs_exclude_each_other():
    with pytest.raises(ValueError, match="only one of the fields that end in _scores"):
        Hisa(queries=1, keys=9, equal_scores=True, rising_scores=True)


@pytest.mark.parametrize(
    "settings", [SETTINGS, SETTINGS | {"block_topk": None}, CANDIDATES], ids=str
)
@pytest.mark.parametrize("sequences", [1, 3])
def test_the_baseline_does_the_same_job(settings, sequences):
    workload = Hisa(8, 1000, sequences, heads=16, dim=64, offset=37, **settings)
    inputs = workload.inputs(CPU)
    ours, plain = workload.call(inputs)(), workload.others(inputs)["pytorch"]()
    shared = [torch.isin(a, b).float().mean() for a, b in zip(ours, plain, strict=True)]
    assert torch.stack(shared).mean() > 0.9  # BF16 scores swap what is near a cut
