"""The oracle itself."""

import pytest
import torch

from tests.attention.xattention import oracle


def test_the_oracle_refuses_wrong_masks():
    sums = torch.tensor([[[[1, 4, 2, 0.5, 2.5]]]], dtype=torch.float64)

    def judge(*kept):
        oracle.assert_mask(torch.tensor([[[kept]]]).bool(), sums, 0.7)

    judge(1, 1, 0, 0, 1)
    for wrong in [(1, 0, 0, 0, 1), (1, 1, 1, 0, 1), (1, 0, 1, 1, 1), (0, 1, 1, 0, 1)]:
        with pytest.raises(AssertionError):
            judge(*wrong)
