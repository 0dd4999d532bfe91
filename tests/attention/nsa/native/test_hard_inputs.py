"""`native_sparse_attention` on large scores, ties, and tokens with little or nothing to see."""

import pytest
import torch

from tests.attention.nsa.inputs import (
    SCHEDULES,
    SMALL,
    make_inputs,
    offsets,
    settings_of,
)
from tests.attention.nsa.native.checks import check, picks_of


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_four_sequences_of_507_with_large_scores(device, schedule):
    inputs = make_inputs(SMALL, 4 * 507, device)
    inputs[0] *= 4
    check(inputs, offsets([507] * 4, device), settings_of(SMALL), schedule)


@pytest.mark.parametrize("tokens", [0, 1, 3, 11, 12])
def test_too_short_to_compress(device, tokens):
    check(make_inputs(SMALL, tokens, device), offsets([tokens], device), settings_of(SMALL))


def test_tokens_in_no_sequence(device):
    cu_seqlens = torch.tensor([70, 101, 230], dtype=torch.int32, device=device)
    check(make_inputs(SMALL, 400, device), cu_seqlens, settings_of(SMALL))


def test_ties_go_to_the_lower_block(device):
    inputs = make_inputs(SMALL, 1000, device)
    inputs[0].zero_()
    picks = picks_of(inputs, offsets([1000], device), settings_of(SMALL))
    assert picks[:, -1].tolist() == [[0, 1, 2, 3, 31]] * 2
