"""The judgement of random inputs allows for rounding. It must allow nothing else."""

import numpy as np
import pytest
import torch

from tests.attention.hisa.inputs import integers, normal, with_estimates, with_scores
from tests.attention.hisa.oracle import Oracle, e4m3

# Block 1 is the best and block 3 the worst; 2 and 4 are too close to call.
MEANS = torch.tensor([0, 9, 5, 1, 5.01, 0])
SCORES = (MEANS[:, None] + torch.linspace(-1, 1, 32)).flatten()
ORACLE = Oracle(with_scores([(0, 192)], SCORES), k_block_size=32, block_topk=4, topk_tokens=40)
BEST = [*range(32, 64)]


def judge(picks):
    ORACLE.assert_close(torch.tensor([picks], dtype=torch.int32))


def test_either_block_at_the_cut_is_accepted():
    judge([*BEST, *range(88, 96)])
    judge([*BEST, *range(152, 160)])


@pytest.mark.parametrize(
    ("picks", "complaint"),
    [
        ([*BEST, *range(120, 128)], "uses blocks"),
        ([*BEST, 80, *range(89, 96)], "left out a better token"),
        ([*range(76, 96), *range(140, 160)], "dropped a block that is well above the threshold"),
        ([*range(28, 32), *BEST, *range(188, 192)], "lost a block"),
        ([*BEST, *range(89, 96), 95], "does not ascend"),
        ([*BEST, *range(89, 96), -1], "leaves its window"),
    ],
)
def test_wrong_picks_are_refused(picks, complaint):
    with pytest.raises(AssertionError, match=complaint):
        judge(picks)


# Keys 0 to 5 are sure candidates, and two of keys 6 to 9 join them.
ESTIMATES = torch.tensor([20, 18, 16, 14, 12, 10, 8.003, 8.002, 8.001, 8, *[1] * 30])


def judge_candidates(picks):
    """Of a row whose best scores belong to the lowest estimates."""
    inputs = with_estimates([(0, 40)] * 2, ESTIMATES).rows([1])
    oracle = Oracle(inputs, block_topk=None, topk_tokens=len(picks), candidate_topk=8)
    oracle.assert_close(torch.tensor([picks], dtype=torch.int32))


def test_any_candidates_at_the_cut_are_accepted():
    judge_candidates([5, 6, 7])
    judge_candidates([5, 8, 9])


@pytest.mark.parametrize(
    ("picks", "complaint"),
    [
        ([6, 7, 10], "picks a key that is no candidate"),
        ([6, 7, 8], "has too many candidates"),
        ([4, 6, 7], "left out a better token"),
        ([3, 4, 5], "lost a candidate"),
    ],
)
def test_wrong_candidates_are_refused(picks, complaint):
    with pytest.raises(AssertionError, match=complaint):
        judge_candidates(picks)


def test_candidates_of_a_summed_query_at_the_border_of_two_values_are_accepted():
    """Its second element is 100 to within FP32's rounding, and so becomes 96 or 104."""
    inputs = with_scores([(0, 5)], torch.ones(5), 2, 32)
    inputs.q[0, 1, 1], inputs.weights[0] = 1, torch.tensor([448, 100])
    inputs.k[:, 0] = torch.tensor([2.0, 0, 0, 0, 0])
    inputs.k[1, 1] = 9
    oracle = Oracle(inputs, block_topk=None, topk_tokens=1, candidate_topk=1)
    for pick in (0, 1):
        oracle.assert_close(torch.tensor([[pick]], dtype=torch.int32))


def test_candidates_in_doubt_are_few_on_random_inputs():
    oracle = Oracle(normal([(0, 9000)] * 8, 9000), block_topk=None, candidate_topk=2048)
    for row in range(8):
        estimates = oracle.estimates(row)
        assert oracle._slack(row, estimates).mean() < 0.04 * estimates.std()


def test_candidates_of_small_integers_need_few_bits():
    """Hopper's FP8 tensor cores keep 14 bits of a sum."""
    oracle = Oracle(integers([(0, 0)] * 300, 20_000))
    keys = oracle.wide_k * oracle.k_scale[:, None]
    for row in range(300):
        summed = e4m3(oracle.summed_query(row)[0])
        unit = np.gcd.reduce([512, *summed.astype(int)])
        assert (summed % unit == 0).all()
        assert np.abs(keys @ summed).max() < 2**13 * unit
