"""`per_request`, against the same batch with a length for each row."""

import itertools

import pytest
import torch

from tests.attention.hisa.paged.engine import (
    BOTH_SCHEDULES,
    EVERY_MODE,
    SMALL,
    Batch,
    int32,
    last_rows,
)


@EVERY_MODE
@pytest.mark.parametrize("rows", [1, 3, pytest.param(700, marks=pytest.mark.large)])
def test_each_row_sees_one_key_fewer_than_the_next(backend, setting, rows):
    # The chunks end on either side of the length at which the mode begins to matter.
    reach = setting.reach
    requests = [(1, 2 * reach), (0, 0), (rows, 3 * reach), (rows, reach + rows // 2), (4, 2)]
    batch = Batch(setting, "packed", backend.device, [last_rows(*each) for each in requests])
    lengths = int32([length for _, length in requests], backend.device)
    out = batch.run(context_lens=lengths, per_request=True)
    batch.check(out, most_rows=40)
    assert torch.equal(out, batch.run())


@EVERY_MODE
@BOTH_SCHEDULES
@pytest.mark.parametrize(
    "edges", [[1, 2, 3, 4], [0, 3, 1, 5], [-9, 3, 3, 2**31 - 1], [0, 0, 0, 0]], ids=str
)
def test_padding_and_garbage(backend, setting, rows, edges):
    batch = Batch(setting, "packed", backend.device, [[setting.reach + 300] * rows] * 3)
    batch.cu_seqlens_q, count = int32(edges, backend.device), len(batch.q)
    clamped = list(itertools.accumulate((min(max(each, 0), count) for each in edges), max))
    for lengths in ([setting.reach + 9, 0, 70], [-(2**31), 2**31 - 1, -1]):
        batch.context_lens.zero_()
        for length, (first, end) in zip(lengths, itertools.pairwise(clamped), strict=True):
            batch.context_lens[first:end] = int32(last_rows(end - first, length), backend.device)
        out = batch.run(context_lens=int32(lengths, backend.device), per_request=True)
        batch.check(out, most_rows=12)


def test_it_needs_a_length_for_each_request(device):
    batch = Batch(SMALL, "packed", device, [[5, 6], [7]])
    with pytest.raises(ValueError, match=r"context_lens must have shape \[R\], with per_request"):
        batch.run(per_request=True)
