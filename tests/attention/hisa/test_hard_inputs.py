"""Windows outside the keys, scores that barely differ, NaN, infinity and odd layouts."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from cann_ops_tilelang import hisa_indexer
from tests.attention.hisa.calls import (
    SMALL,
    case_id,
    options,
    run,
)
from tests.attention.hisa.inputs import (
    FP8,
    Inputs,
    integers,
    noise,
    normal,
    scattered,
    with_scores,
)
from tests.attention.hisa.oracle import Oracle
from tests.levels import level
from tests.tensors import strided, transposed, unaligned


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


@pytest.mark.nan_in_cube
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


@pytest.mark.nan_in_cube
@pytest.mark.parametrize("window", [(130, 2900), (65, 400), (64, 2048)], ids=case_id)
def test_keys_outside_the_window_change_nothing(backend, window):
    inputs = normal([window] * 2, 3000, 16, 64)
    outside = (torch.arange(3000) < window[0]) | (torch.arange(3000) >= window[1])
    spoilt = inputs._replace(
        k=inputs.k.float().masked_fill(outside[:, None], torch.nan).to(FP8),
        k_scale=inputs.k_scale.masked_fill(outside, torch.nan),
    )
    assert torch.equal(run(backend, spoilt, **SMALL), run(backend, inputs, **SMALL))


@pytest.mark.parametrize("layout", [strided, unaligned, transposed])
@pytest.mark.parametrize("rows", [1, 5])
def test_any_layout_is_accepted_and_left_unchanged(backend, layout, rows):
    inputs = integers(scattered(rows, 2000), 2000, 64, 16, 64)
    inputs = inputs._replace(k_scale=inputs.k_scale[:, None])
    views = Inputs(*map(layout, inputs.to(backend.device)))
    Oracle(inputs, **SMALL).assert_equal(hisa_indexer(*views, **SMALL))
    for view, original in zip(views, inputs, strict=True):
        assert torch.equal(view.cpu().double(), original.double())


@settings(max_examples=(5, 15, 60)[level()])
@given(
    values=st.lists(st.floats(width=32, allow_subnormal=False), min_size=1, max_size=40),
    keys=st.integers(101, 384),
)
def test_property_any_scores_are_ranked_exactly(backend, values, keys):
    scores = torch.tensor(values)[noise(keys).argsort() % len(values)]
    inputs = with_scores([(0, keys)], scores, 16, 64)
    Oracle(inputs, **SMALL).assert_equal(run(backend, inputs, **SMALL))
