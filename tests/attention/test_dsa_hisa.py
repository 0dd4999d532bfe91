"""The indexer's contract, on every back end that is present."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from cann_ops_tilelang import hisa_indexer
from tests.attention.hisa_inputs import (
    FP8,
    Inputs,
    causal,
    integers,
    normal,
    scattered,
    with_scores,
)
from tests.attention.hisa_oracle import Oracle
from tests.levels import level, up_to_level


def options(k_block_size, block_topk, topk_tokens):
    return {"k_block_size": k_block_size, "block_topk": block_topk, "topk_tokens": topk_tokens}


# Drops blocks and tokens on a few thousand keys.
SMALL = options(64, 6, 100)


def run(backend, inputs, **kwargs):
    return hisa_indexer(*inputs.to(backend.device), **kwargs).cpu()


def sample(rows, count=48):
    """As many rows as the oracle has time for, spread evenly and with both ends."""
    return sorted({round(i * (rows - 1) / (count - 1)) for i in range(count)}) if rows else []


def case_id(case):
    return "-".join(map(str, case))


# H, D, k_block_size, block_topk, topk_tokens
CONFIGURATIONS = up_to_level(
    [(64, 128, 128, 64, 2048), (16, 64, 64, 6, 100)],
    [(32, 128, 32, 37, 333), (64, 64, 256, 5, 1), (16, 64, 64, 2, 100), (16, 64, 64, 6, 512)],
    [
        *(
            (heads, dim, *setting)
            for heads, dim in itertools.product((16, 32, 64), (64, 128))
            for setting in [(32, 37, 333), (64, 6, 100), (128, 64, 2048), (256, 5, 1)]
        ),
        (16, 64, 32, 1024, 8192),
        (16, 64, 256, 128, 8191),
        (64, 128, 64, 128, 2048),
        (64, 128, 128, 100, 2048),
    ],
)
CONFIGURATIONS = list(dict.fromkeys(CONFIGURATIONS))


@pytest.mark.parametrize("configuration", CONFIGURATIONS, ids=case_id)
@pytest.mark.parametrize("windows", [causal, scattered])
def test_exact_on_small_integers(backend, configuration, windows):
    heads, dim, *setting = configuration
    kwargs = options(*setting)
    rows, keys = backend.rows(1100), 2 * setting[0] * setting[1] + 777
    inputs = integers(windows(rows, keys), keys, setting[0], heads, dim)
    out = run(backend, inputs, **kwargs)
    Oracle(inputs, **kwargs).assert_equal(out, sample(rows, 24))


@pytest.mark.parametrize("configuration", CONFIGURATIONS, ids=case_id)
def test_close_on_random_inputs(backend, configuration):
    heads, dim, *setting = configuration
    kwargs = options(*setting)
    rows, keys = backend.rows(300), 3 * setting[0] * setting[1] + 41
    inputs = normal(scattered(rows, keys), keys, heads, dim)
    out = run(backend, inputs, **kwargs)
    Oracle(inputs, **kwargs).assert_close(out, sample(rows, 24))


SHAPES = up_to_level(
    [(0, 500), (3, 0), (1, 1)],
    [(1, 385), (33, 64)],
    itertools.product((0, 1, 2, 33), (0, 1, 63, 64, 65, 100, 101, 384, 385, 8191, 8193)),
)


@pytest.mark.parametrize("shape", dict.fromkeys(SHAPES), ids=case_id)
def test_small_and_empty_shapes(backend, shape):
    rows, keys = backend.rows(shape[0]), shape[1]
    inputs = integers(causal(rows, keys), keys, 64, 16, 64)
    Oracle(inputs, **SMALL).assert_equal(run(backend, inputs, **SMALL))


def test_each_selection_path_at_its_edges(backend):
    ends = [2047, 2048, 2049, 8191, 8192, 8193, 8320, 8321]
    inputs = integers([(0, end) for end in ends], 8400)
    Oracle(inputs).assert_equal(run(backend, inputs))


def test_unaligned_starts(backend):
    inputs = integers([(4097, 9000), (1, 8193), (127, 8192), (127, 2176), (129, 8999)], 9000)
    Oracle(inputs).assert_equal(run(backend, inputs))


def test_rows_are_padded_to_topk_tokens(backend):
    out = run(backend, normal([(0, 1000), (10, 13)], 1000))
    assert out.tolist() == [[*range(1000), *[-1] * 1048], [0, 1, 2, *[-1] * 2045]]


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_windows_are_clamped(backend, dtype):
    low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    windows = [(-5, 900), (10, 5000), (low, high), (high, low), (700, 700), (700, 20), (high, high)]
    if dtype == torch.int64:
        windows += [(2**32, 2**32 + 500), (-(2**32) + 9, 2**32 + 5)]
    starts, ends = torch.tensor(windows, dtype=dtype).T
    inputs = integers([(0, 0)] * len(windows), 1000, 64, 16, 64)
    inputs = inputs._replace(cu_seqlen_ks=starts, cu_seqlen_ke=ends)
    Oracle(inputs, **SMALL).assert_equal(run(backend, inputs, **SMALL))


def noise(count):
    return torch.randn(count, generator=torch.Generator().manual_seed(0))


HARD_SCORES = {
    "one_ulp_apart": lambda n: 1 + torch.arange(n) * 2.0**-23,
    "one_ulp_apart_negative": lambda n: -1 - noise(n).argsort() * 2.0**-23,
    "equal": torch.ones,
    "mostly_zero": lambda n: (noise(n) - 1.28).relu(),
    "signed_zeros": lambda n: noise(n) * 0,
    "wide_range": lambda n: noise(n) * 10 ** (6 * noise(n).flip(0)),
}


@pytest.mark.parametrize("name", HARD_SCORES)
@pytest.mark.parametrize("setting", [(128, 64, 2048), (32, 37, 333)], ids=case_id)
def test_hard_scores(backend, name, setting):
    keys, kwargs = setting[0] * setting[1], options(*setting)
    inputs = with_scores([(0, keys), (5, keys - 3)], HARD_SCORES[name](keys), 32, 128)
    Oracle(inputs, **kwargs).assert_equal(run(backend, inputs, **kwargs))


def test_ties_at_zero_are_the_same_on_every_run(backend):
    inputs = with_scores([(0, 8192)], HARD_SCORES["mostly_zero"](8192))
    expected = Oracle(inputs).row(0)
    for _ in range(backend.rows(25)):
        assert run(backend, inputs)[0].tolist() == expected


def test_block_ties_go_to_the_lower_block(backend):
    # These differ in FP32, in favour of the later blocks, and are all 1 in BF16.
    scores = (1 + torch.arange(20) * 2.0**-14).repeat_interleave(64)
    kwargs = options(64, 6, 512)
    out = run(backend, with_scores([(0, 1280)], scores, 16, 64), **kwargs)
    assert out[0].tolist() == [*range(320), *range(1216, 1280), *[-1] * 128]


def test_first_and_last_blocks_are_kept_whatever_they_score(backend):
    scores = torch.tensor([9, -5, 1, 2, 3, 4, 5, 6, -5, 9]).repeat_interleave(64)
    kwargs = options(64, 6, 512)
    out = run(backend, with_scores([(100, 520)], scores, 16, 64), **kwargs)
    assert out[0].tolist() == [*range(28), *range(156, 420), *[-1] * 220]


@pytest.mark.parametrize("poison", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("name", ["q", "k", "k_scale", "weights"])
def test_rows_that_meet_nan_or_infinity_stay_well_formed(backend, name, poison):
    inputs = normal([(0, 3000), (7, 380), (1000, 2999)], 3000, 16, 64)
    tensor = getattr(inputs, name)
    spoilt = noise(tensor.numel()).view(tensor.shape) < 1.28
    inputs = inputs._replace(**{name: tensor.float().masked_fill(spoilt, poison).to(tensor.dtype)})
    Oracle(inputs, **SMALL).assert_well_formed(run(backend, inputs, **SMALL))


def test_nan_scores_rank_last(backend):
    scores = noise(8192).masked_fill(noise(8192).flip(0) < 1.28, torch.nan)
    scores[-3:] = -torch.inf
    inputs = with_scores([(0, 8192), (1, 8000)], scores)
    Oracle(inputs).assert_equal(run(backend, inputs))


@pytest.mark.parametrize("window", [(130, 2900), (65, 400), (64, 2048)], ids=case_id)
def test_keys_outside_the_window_change_nothing(backend, window):
    inputs = normal([window] * 2, 3000, 16, 64)
    outside = (torch.arange(3000) < window[0]) | (torch.arange(3000) >= window[1])
    spoilt = inputs._replace(
        k=inputs.k.float().masked_fill(outside[:, None], torch.nan).to(FP8),
        k_scale=inputs.k_scale.masked_fill(outside, torch.nan),
    )
    assert torch.equal(run(backend, spoilt, **SMALL), run(backend, inputs, **SMALL))


@pytest.mark.parametrize("heads", [16, 64])
def test_a_row_does_not_depend_on_the_other_rows(backend, heads):
    rows = backend.rows(5000)
    inputs = normal(scattered(rows, 3000), 3000, heads, 64)
    out = run(backend, inputs, **SMALL)
    shuffled = noise(rows).argsort()
    for picked in (shuffled, shuffled[: rows // 3], torch.tensor([0])):
        assert torch.equal(run(backend, inputs.rows(picked), **SMALL), out[picked])


def strided(tensor):
    wide = tensor.new_empty((*tensor.shape, 2))
    return wide[..., 1].copy_(tensor)


def unaligned(tensor):
    return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)


def transposed(tensor):
    return tensor.transpose(0, -1).contiguous().transpose(0, -1)


@pytest.mark.parametrize("layout", [strided, unaligned, transposed])
@pytest.mark.parametrize("rows", [1, 5])
def test_any_layout_is_accepted_and_left_unchanged(backend, layout, rows):
    inputs = integers(scattered(rows, 2000), 2000, 64, 16, 64)
    inputs = inputs._replace(k_scale=inputs.k_scale[:, None])
    views = Inputs(*map(layout, inputs.to(backend.device)))
    Oracle(inputs, **SMALL).assert_equal(hisa_indexer(*views, **SMALL))
    for view, original in zip(views, inputs, strict=True):
        assert torch.equal(view.cpu().double(), original.double())


def test_autocast_and_autograd_change_nothing(backend):
    inputs = normal(scattered(4, 2000), 2000, 16, 64).to(backend.device)
    expected = hisa_indexer(*inputs, **SMALL)
    inputs.weights.requires_grad_()
    with torch.autocast(backend.device, torch.bfloat16):
        out = hisa_indexer(*inputs, **SMALL)
    assert torch.equal(out, expected)
    assert not out.requires_grad


@settings(max_examples=(5, 15, 60)[level()])
@given(data=st.data(), keys=st.integers(1, 4000), seed=st.integers(0, 2**16))
def test_property_any_windows_match_the_oracle(backend, data, keys, seed):
    heads, dim, *setting = data.draw(st.sampled_from(CONFIGURATIONS[1:6]))
    edge = st.integers(-70, keys + 70)
    windows = data.draw(st.lists(st.tuples(edge, edge), max_size=backend.rows(12)))
    inputs = integers([(0, keys), *windows], keys, setting[0], heads, dim, seed)
    kwargs = options(*setting)
    Oracle(inputs, **kwargs).assert_equal(run(backend, inputs, **kwargs))


@settings(max_examples=(5, 15, 60)[level()])
@given(
    values=st.lists(st.floats(width=32, allow_subnormal=False), min_size=1, max_size=40),
    keys=st.integers(101, 384),
)
def test_property_any_scores_are_ranked_exactly(backend, values, keys):
    scores = torch.tensor(values)[noise(keys).argsort() % len(values)]
    inputs = with_scores([(0, keys)], scores, 16, 64)
    Oracle(inputs, **SMALL).assert_equal(run(backend, inputs, **SMALL))
