"""Decoding with ties, large logits, and lengths that were overwritten."""

import pytest
import torch

from tests.attention.nsa.decode.inputs import Cache
from tests.attention.nsa.inputs import (
    SMALL,
    qkv,
)


@pytest.mark.parametrize("factor", [0, 2000], ids=["ties", "large logits"])
def test_hard_scores(device, factor):
    q, k, v = qkv(SMALL, 2, device, seed=20)
    cache = Cache(SMALL, [3000, 100], 3001, device)
    if factor:  # equal keys, so that the truth doesn't hang on rounding
        for rows in (cache.contents.k, cache.contents.k_compressed, k):
            rows.copy_(rows.where(rows.isnan(), 1))
        cache.contents.lengths.copy_(torch.tensor([2996, 96]))  # no entry is completed
    cache.check_step(q.round() * factor, k, v, [1, 1])


def test_lengths_that_were_written_to_reach_no_other_sequence(device):
    cache = Cache(SMALL, [50, 50, 50, 50], 64, device)
    cache.contents.lengths.copy_(torch.tensor([2**31 - 1, 50, -(2**31), 64]))
    before = cache.contents.k.clone()
    arguments = cache.arguments(*qkv(SMALL, 3, device), [1, 0, 1, 1])
    cache.extend(arguments)
    assert arguments[0].isnan().flatten(1).all(1).tolist() == [True, False, True]
    assert cache.contents.lengths.tolist() == [65, 50, 1, 65]
    before[2, 0] = arguments[3][1]
    torch.testing.assert_close(cache.contents.k, before, rtol=0, atol=0, equal_nan=True)
