"""Inputs that have broken other implementations, and values at the ends of their ranges."""

import pytest
import torch

from tests.attention.mla.inputs import INT32, INT64, Case, Random, draw
from tests.attention.mla.mass.inputs import any_lse, check
from tests.backends import fp64

pytestmark = pytest.mark.slow_on_model


@pytest.mark.parametrize("changed", [None, "window", "sink"])
def test_the_window_and_the_sinks_of_deepseek_v4_take_their_share(device, changed):
    """The layer attends to a window of 16 and to 40 picks. The target is on the picks alone."""
    random = Random(device)
    q, kv, sinks = random.normal(5, 64, 512), random.normal(200, 512), 4 * random.uniform(64)
    window, picks = random.integers(0, 50, 5, 16), random.integers(50, 200, 5, 40)
    if changed == "window":
        kv[:50] *= 4
    if changed == "sink":
        sinks[3] = 30
    layer = Case(q, kv, torch.cat((window, picks), 1), sinks=sinks)
    mass = check(layer.but(indices=picks), layer.run()[1].logaddexp(sinks))

    logits = layer.softmax_scale * fp64(q) @ fp64(kv[layer.indices.long()]).mT
    with_sinks = torch.cat((fp64(sinks)[:, None].expand(5, -1, 1), logits), 2)
    torch.testing.assert_close(
        fp64(mass), with_sinks.softmax(2)[..., 17:].sum(1), rtol=1e-4, atol=0
    )


@pytest.mark.parametrize("rows", [slice(3), slice(None)], ids=["the first rows", "all"])
def test_a_row_without_a_key_gives_zeros(device, rows):
    case = draw(device, 9, 128, 70)
    lse = any_lse(case)
    case.indices[rows], case.q[rows], lse[rows] = -1, torch.nan, -torch.inf
    assert not check(case, lse)[rows].count_nonzero()


@pytest.mark.parametrize(("tokens", "count", "rows"), [(0, 70, 192), (4, 0, 192), (4, 70, 0)])
def test_an_axis_without_entries(device, tokens, count, rows):
    assert not check(draw(device, tokens, 64, count, rows=rows)).count_nonzero()


def test_packed_sequences_of_one_token_and_of_lengths_that_end_inside_a_tile(device):
    lengths, random = torch.tensor([1, 67, 1, 1, 30], device=device), Random(device)
    starts = (lengths.cumsum(0) - lengths).repeat_interleave(lengths)
    places = torch.arange(100, device=device) - starts
    indices = torch.arange(128, dtype=torch.int32, device=device).expand(100, -1)
    indices = indices.where(indices <= places[:, None], -1)
    check(Case(random.normal(100, 16, 576), random.normal(100, 576), indices, offsets=starts))


@pytest.mark.parametrize("heads", [64, 128])
def test_tiles_without_a_key_before_the_last_one(device, heads):
    case = draw(device, 3, heads, 700)
    case.indices[:, :130], case.indices[:, 200:699] = -1, -1
    check(case)


@pytest.mark.parametrize("lse", [-60.0, 200.0, torch.inf])
def test_a_skipped_index_gives_zero_under_any_denominator(device, lse):
    case = draw(device, 6, 47, 70)
    assert not check(case, torch.full_like(any_lse(case), lse))[case.indices < 0].count_nonzero()


def test_logits_in_the_hundreds(device):
    case = draw(device, 6, 128, 200, softmax_scale=8.0)
    check(case, case.run()[1])


def test_indices_and_offsets_at_the_ends_of_their_ranges(device):
    ends = [0, 7, -7, INT32.max, INT32.min, 9 - INT32.max, 2**32, INT64.max, INT64.min]
    indices = [0, 8, 191, 192, -2, INT32.max, INT32.max - 1, INT32.min]
    indices = torch.tensor([indices] * len(ends), dtype=torch.int32, device=device)
    random, offsets = Random(device), torch.tensor(ends, device=device)
    q, keys = random.normal(len(ends), 64, 576), random.normal(192, 576)
    check(Case.of(q, keys, indices, "flat", offsets=offsets))
