"""Hopper's forward pass for up to 16 heads: its tiles of 16 keys, its two warps and its splits."""

import itertools

import pytest
import torch

from cann_ops_tilelang._cuda import AMPERE, HOPPER
from cann_ops_tilelang.attention.mla.cuda import plan
from tests.attention.mla import oracle
from tests.attention.mla.inputs import ROWS, Case, Random, draw, same_bits
from tests.levels import up_to_level

# Both kernels, with their heads full and not, and each way in which the first GEMM reads a key.
EACH_READER = pytest.mark.parametrize(
    ("heads", "form"),
    up_to_level(
        [(5, "paged"), (16, "fp8")],
        [(8, "v4+extra"), (9, "paged")],
        [
            (1, "split-strided"),
            (7, "fp8-strided"),
            (8, "e4m3+extra"),
            (13, "v4-strided+extra"),
            (15, "e4m3-strided"),
            (16, "strided+extra"),
        ],
    ),
)
# Lists are split among the CTAs, and not.
TOKENS = pytest.mark.parametrize("tokens", [12, 3300])


def check(case):
    oracle.check(case, *case.run())


@pytest.mark.cuda
@EACH_READER
@TOKENS
def test_lists_that_end_around_the_edges_of_a_tile(device, heads, form, tokens):
    for count in (1, 15, 16, 17, 31, 33, 48, 49):
        check(draw(device, tokens, heads, count, form))


@pytest.mark.cuda
@EACH_READER
@TOKENS
def test_a_few_keys_among_long_runs_of_skipped_entries(device, heads, form, tokens):
    """The first tile is mostly empty, and a gap may be longer than one search's 512 entries."""
    random = Random(device)
    indices = random.integers(0, ROWS, tokens, 2500)
    indices[random.uniform(tokens, 2500) > 0.002] = -1
    indices[::3, -1] = 7
    check(Case.of(random.normal(tokens, heads, 576), random.normal(ROWS, 576), indices, form))


@pytest.mark.cuda
@EACH_READER
def test_a_maximum_that_only_both_warps_scores_together_raise(device, heads, form):
    """The halves of a dot product are large and nearly cancel, but for a few keys."""
    random = Random(device)
    q, keys = random.normal(4, heads, 576), random.normal(ROWS, 576)
    q[..., [100, 400]], keys[:, 100], keys[:, 400] = 16, 32, -32
    keys[[40, 150], 400] = -8
    indices = torch.arange(ROWS, dtype=torch.int32, device=device).repeat(4, 1)
    check(Case.of(q, keys, indices, form))


@pytest.mark.cuda
@EACH_READER
@TOKENS
def test_nan_in_one_head_changes_no_bit_of_the_others(device, heads, form, tokens):
    """Rows past the last head repeat it, and with eight heads both halves of an MMA hold it."""
    case = draw(device, tokens, heads, 100, form)
    poisoned = case.but(q=case.q.clone())
    poisoned.q[:, -1, 4] = torch.nan
    for got, clean in zip(poisoned.run(), case.run(), strict=True):
        assert got[0, -1].isnan().all()
        assert same_bits(got[:, :-1].contiguous(), clean[:, :-1].contiguous())


def test_the_kernel_follows_the_heads_alone():
    heads = 1, 8, 9, 16, 17
    assert [plan.forward_heads(each, HOPPER) for each in heads] == [8, 8, 16, 16, 64]
    assert [plan.forward_heads(each, AMPERE) for each in heads] == [16, 16, 16, 16, 32]


def test_each_cta_has_one_split_with_a_tile_of_its_own():
    sizes = (1, 7, 300, 1056, 1585, 4096), (8, 16), (1, 17, 8192), (0, 8192)
    for tokens, heads, entries, extra_entries in itertools.product(*sizes):
        work = plan.forward(tokens, heads, entries, extra_entries, HOPPER, 132)
        assert work.ctas == tokens * work.splits
        assert work.splits <= min(work.tiles, 32)
        assert work.workspace.nbytes <= plan.WORKSPACE_BYTES


def test_a_decoding_step_is_split_until_it_fills_the_sms():
    splits = [
        plan.forward(tokens, 8, 128, 512, HOPPER, 132).splits for tokens in (1, 32, 128, 3300)
    ]
    assert splits == [20, 8, 4, 1]
