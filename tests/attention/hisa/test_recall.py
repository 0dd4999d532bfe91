"""`hisa_recall` counts what sets would."""

import re

import pytest
import torch

from cann_ops_tilelang import hisa_recall


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize("widths", [(40, 40), (7, 90), (90, 1)], ids=str)
def test_unsorted_rows_with_gaps(device, widths, dtype):
    rng = torch.Generator().manual_seed(0)
    picks, exact = (torch.rand(50, 100, generator=rng).argsort()[:, :n] for n in widths)
    picks, exact = picks.where(picks % 5 > 0, -1), exact.where(exact % 7 > 0, -1)
    rows = [(set(a), set(b) - {-1}) for a, b in zip(picks.tolist(), exact.tolist(), strict=True)]
    expected = sum(len(a & b) for a, b in rows) / sum(len(b) for _, b in rows)
    assert hisa_recall(picks.to(device, torch.int32), exact.to(device, dtype)) == expected


def test_every_row_of_a_large_result_counts(device):
    exact = torch.arange(2048, dtype=torch.int32, device=device).expand(1100, -1)
    picks = exact.clone()
    picks[-11:] += 1024
    assert hisa_recall(picks, exact) == 0.995


@pytest.mark.parametrize("shape", [(0, 5), (3, 0), (3, 5)], ids=str)
def test_nothing_to_find_is_whole_recall(shape):
    assert hisa_recall(torch.zeros(shape).int(), torch.full(shape, -1)) == 1


def test_no_picks_find_nothing():
    assert hisa_recall(torch.zeros(3, 0).int(), torch.zeros(3, 5).int()) == 0


GOOD = torch.zeros(3, 5, dtype=torch.int32)
BAD_ARGUMENTS = {
    "exact must be a torch.Tensor, got list": (TypeError, GOOD, [[0]]),
    "picks must have dtype torch.int32 or torch.int64, got": (TypeError, GOOD.float(), GOOD),
    "picks must have shape [M, K], got [5]": (ValueError, GOOD[0], GOOD),
    "exact must have shape [M, K] = [3, 5], got [2, 5]": (ValueError, GOOD, GOOD[:2]),
    "exact must be on cpu, like picks, got meta": (ValueError, GOOD, GOOD.to("meta")),
}


@pytest.mark.parametrize("message", BAD_ARGUMENTS)
def test_bad_arguments_are_named(message):
    error, *arguments = BAD_ARGUMENTS[message]
    with pytest.raises(error, match=re.escape(message)):
        hisa_recall(*arguments)
