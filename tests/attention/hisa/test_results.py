"""The indexer against the oracle, on every back end that is present."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from cann_ops_tilelang import hisa_indexer
from tests.attention.hisa.calls import SMALL, case_id, options, run
from tests.attention.hisa.inputs import (
    causal,
    integers,
    noise,
    normal,
    sample,
    scattered,
    with_scores,
)
from tests.attention.hisa.oracle import Oracle
from tests.levels import level, up_to_level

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


@pytest.mark.parametrize(
    ("heads", "dim"),
    up_to_level(
        [(8, 64), (16, 32)], [(1, 32), (7, 64)], [(15, 128), (17, 32), (33, 64), (63, 128)]
    ),
)
def test_any_heads_and_narrow_keys(backend, heads, dim):
    rows = backend.rows(1100)
    inputs = integers(scattered(rows, 2000), 2000, 64, heads, dim)
    Oracle(inputs, **SMALL).assert_equal(run(backend, inputs, **SMALL), sample(rows, 24))


@pytest.mark.nan_in_cube
@pytest.mark.parametrize("heads", [16, 8])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_narrow_weights_and_factors_give_what_their_values_give(backend, heads, dtype):
    inputs = normal(scattered(backend.rows(40), 2000), 2000, heads, 64)
    exponents = (127 + 3 * noise(2000)).to(torch.uint8)
    exponents[5], exponents[900] = 0, 255  # the smallest factor, and NaN
    k_scale, weights = exponents.view(torch.float8_e8m0fnu), inputs.weights.to(dtype)
    narrow = inputs._replace(k_scale=k_scale[:, None], weights=weights)
    wide = inputs._replace(k_scale=k_scale.float(), weights=weights.float())
    assert torch.equal(run(backend, narrow, **SMALL), run(backend, wide, **SMALL))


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


@pytest.mark.parametrize("setting", [(64, 6, 100), (32, 37, 333), (256, 5, 1)], ids=case_id)
def test_a_short_row_leaves_its_neighbours_alone(backend, setting):
    windows = [(0, 1), (0, 1000)] * (backend.rows(200) // 2)
    inputs, kwargs = integers(windows, 1000, setting[0], 16, 64), options(*setting)
    Oracle(inputs, **kwargs).assert_equal(run(backend, inputs, **kwargs))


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


@pytest.mark.parametrize("heads", [16, 64])
def test_a_row_does_not_depend_on_the_other_rows(backend, heads):
    rows = backend.rows(5000)
    inputs = normal(scattered(rows, 3000), 3000, heads, 64)
    out = run(backend, inputs, **SMALL)
    shuffled = noise(rows).argsort()
    for picked in (shuffled, shuffled[: rows // 3], torch.tensor([0])):
        assert torch.equal(run(backend, inputs.rows(picked), **SMALL), out[picked])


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
