"""The judgement of random inputs allows for rounding. It must allow nothing else."""

import pytest
import torch

from tests.attention.hisa.inputs import with_scores
from tests.attention.hisa.oracle import Oracle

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
