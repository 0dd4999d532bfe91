"""The indexer's contract, on every back end that is present."""

import io
import itertools
import re

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch._dynamo.testing import CompileCounterWithBackend

from cann_ops_tilelang import hisa_indexer
from tests.attention.hisa.inputs import (
    FP8,
    Inputs,
    bounds,
    causal,
    integers,
    noise,
    normal,
    sample,
    scattered,
    with_scores,
)
from tests.attention.hisa.oracle import Oracle
from tests.backends import compiler_for, of_dtype
from tests.baselines import benchmark_cases, check_against_baseline
from tests.levels import level, up_to_level


def options(k_block_size, block_topk, topk_tokens):
    return {"k_block_size": k_block_size, "block_topk": block_topk, "topk_tokens": topk_tokens}


OP = torch.ops.cann_ops_tilelang.hisa_indexer

# Drops blocks and tokens on a few thousand keys.
SMALL = options(64, 6, 100)


def run(backend, inputs, **kwargs):
    return hisa_indexer(*inputs.to(backend.device), **kwargs).cpu()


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


# Size


def test_many_rows_on_many_keys(backend):
    rows, keys = backend.rows(4096), 200_000
    inputs = integers(causal(rows, keys), keys)
    Oracle(inputs).assert_equal(run(backend, inputs), sample(rows, 12))


@pytest.mark.large
def test_packed_sequences_over_many_chunks(backend):
    lengths = [1, 9001, 2048, 0, 12_345, 77]
    starts = itertools.accumulate([0, *lengths])
    windows = [(s, s + i + 1) for s, n in zip(starts, lengths, strict=False) for i in range(n)]
    inputs = integers(windows, sum(lengths), 128, 16, 64)
    out = run(backend, inputs)
    Oracle(inputs).assert_equal(out, sample(len(windows), 100))
    assert torch.equal(run(backend, inputs.rows(slice(3001, None))), out[3001:])


@pytest.mark.large
def test_offsets_past_32_bits(backend):
    """`q` has more than 2**31 elements, and so has the output."""
    kwargs = options(256, 128, 8191)
    inputs = integers(scattered(64, 40_000), 40_000, 256)
    copies = 2**31 // inputs.q.numel() + 2
    source = torch.arange(64, device=backend.device).repeat(copies)
    out = hisa_indexer(*inputs.to(backend.device).rows(source), **kwargs).unflatten(0, (-1, 64))
    Oracle(inputs, **kwargs).assert_equal(out[-1], sample(64, 8))
    assert (out == out[-1]).all()


@pytest.mark.large
@pytest.mark.parametrize("setting", [(128, 64, 2048), (32, 37, 333)], ids=case_id)
def test_the_most_keys(backend, setting):
    keys, kwargs = 2**24, options(*setting)
    tail = integers(scattered(8, 2**17), 2**17, setting[0], 32, 128)
    q, k, k_scale, weights, starts, ends = tail.to(backend.device)
    # Every earlier key scores zero.
    k = torch.nn.functional.pad(k.view(torch.uint8), (0, 0, keys - len(k), 0)).view(FP8)
    k_scale = torch.nn.functional.pad(k_scale, (keys - len(k_scale), 0))
    shift = keys - len(tail.k)
    out = hisa_indexer(q, k, k_scale, weights, starts + shift, ends + shift, **kwargs)
    Oracle(tail, **kwargs).assert_equal(out)

    # One row that sees every block: the best are planted, far apart.
    size, block_topk, topk = setting
    planted = torch.linspace(1, keys // size - 2, block_topk - 2).long()
    scores = torch.zeros(keys // size).index_fill(0, planted, 1).repeat_interleave(size)
    q, _, _, weights, _, _ = with_scores([(0, 0)], scores[:1], 32, 128)
    k.view(torch.uint8).fill_(torch.ones(()).to(FP8).view(torch.uint8).item())
    out = run(backend, Inputs(q, k, scores, weights, *bounds([(0, keys)])), **kwargs)
    assert out[0].tolist() == scores.nonzero().flatten()[:topk].tolist()


@pytest.mark.large
@pytest.mark.parametrize(
    ("rows", "keys", "setting", "widths"),
    [
        (40_000, 8192, (128, 64, 2048), (16, 64)),
        (8192, 131_072, (128, 64, 2048), (16, 64)),
        (6000, 2**21, (128, 64, 2048), (16, 64)),
        (2000, 2**21, (32, 1024, 8192), (16, 64)),
        (70_000, 2**21, (64, 2, 100), (16, 64)),
        (70_000, 2**21, (128, 64, 2048), (9, 32)),
    ],
)
def test_workspace_stays_under_256_mib(backend, rows, keys, setting, widths):
    inputs = normal(causal(rows, keys), keys, *widths).to(backend.device)
    memory = torch.get_device_module(backend.device)
    memory.reset_peak_memory_stats()
    before = memory.memory_allocated()
    out = hisa_indexer(*inputs, **options(*setting))
    assert memory.max_memory_allocated() - before - out.nbytes < 256 * 2**20
    Oracle(inputs, **options(*setting)).assert_well_formed(out, sample(rows))


# Arguments


def cast(name, dtype):
    return lambda inputs: {name: of_dtype(dtype)(getattr(inputs, name))}


def sliced(name, index):
    return lambda inputs: {name: getattr(inputs, name)[index]}


def given_as(**arguments):
    return lambda inputs: arguments


BAD_ARGUMENTS = {
    "q must be a torch.Tensor, got NoneType": (TypeError, given_as(q=None)),
    "cu_seqlen_ke must be a torch.Tensor, got list": (TypeError, given_as(cu_seqlen_ke=[1, 2, 3])),
    "block_topk must be an int or None, got float": (TypeError, given_as(block_topk=8.0)),
    "topk_tokens must be an int, got bool": (TypeError, given_as(topk_tokens=True)),
    "q must have dtype torch.float8_e4m3fn, got torch.bfloat16": (
        TypeError,
        cast("q", torch.bfloat16),
    ),
    "k must have dtype torch.float8_e4m3fn, got torch.float8_e5m2": (
        TypeError,
        cast("k", torch.float8_e5m2),
    ),
    "k_scale must have dtype torch.float32 or torch.float8_e8m0fnu, got torch.float16": (
        TypeError,
        cast("k_scale", torch.float16),
    ),
    "weights must have dtype torch.bfloat16, torch.float16 or torch.float32, got torch.int32": (
        TypeError,
        cast("weights", torch.int32),
    ),
    "cu_seqlen_ks must have dtype torch.int32 or torch.int64, got torch.int16": (
        TypeError,
        cast("cu_seqlen_ks", torch.int16),
    ),
    "q must have shape [M, H, D], got [1, 3, 16, 64]": (ValueError, sliced("q", None)),
    "k must have shape [N, D], got [500, 1, 64]": (ValueError, sliced("k", (slice(None), None))),
    "H, the second size of q, must be from 1 to 64, got 0": (
        ValueError,
        sliced("q", (slice(None), slice(0))),
    ),
    "H, the second size of q, must be from 1 to 64, got 65": (
        ValueError,
        lambda inputs: {"q": inputs.q[:, :1].expand(3, 65, 64)},
    ),
    "D, the last size of q, must be 32, 64 or 128, got 48": (
        ValueError,
        sliced("q", (..., slice(48))),
    ),
    "k must have shape [N, D] = [500, 64], got [500, 32]": (
        ValueError,
        sliced("k", (..., slice(32))),
    ),
    "k_scale must have shape [N, 1] or [N] = [500], got [499]": (
        ValueError,
        sliced("k_scale", slice(499)),
    ),
    "k_scale must have shape [N] or [N, 1] = [500, 1], got [1, 500]": (
        ValueError,
        sliced("k_scale", None),
    ),
    "weights must have shape [M, H] = [3, 16], got [16]": (ValueError, sliced("weights", 0)),
    "cu_seqlen_ke must have shape [M] = [3], got [2]": (
        ValueError,
        sliced("cu_seqlen_ke", slice(2)),
    ),
    "N, the first size of k, must be from 0 to 16777216, got 16777217": (
        ValueError,
        lambda inputs: {"k": inputs.k[:1].expand(2**24 + 1, 64)},
    ),
    "k_block_size must be 32, 64, 128 or 256, got 0": (ValueError, given_as(k_block_size=0)),
    "block_topk must be from 2 to 256 (block_topk * k_block_size is at most 32768), got 1": (
        ValueError,
        given_as(block_topk=1),
    ),
    "block_topk must be from 2 to 128 (block_topk * k_block_size is at most 32768), got 129": (
        ValueError,
        given_as(k_block_size=256, block_topk=129),
    ),
    "topk_tokens must be from 1 to 8192, got 0": (ValueError, given_as(topk_tokens=0)),
    "topk_tokens must be from 1 to 8192, got 8193": (ValueError, given_as(topk_tokens=8193)),
}


def bad_call(backend, message):
    inputs = normal(causal(3, 500), 500, 16, 64).to(backend.device)
    return inputs._asdict() | BAD_ARGUMENTS[message][1](inputs)


@pytest.mark.parametrize("message", BAD_ARGUMENTS)
def test_bad_arguments_are_named(backend, message):
    with pytest.raises(BAD_ARGUMENTS[message][0], match=re.escape(message)):
        hisa_indexer(**bad_call(backend, message))


def test_tensors_on_two_devices_are_refused(backend):
    inputs = normal(causal(3, 500), 500, 16, 64).to(backend.device)
    stray = inputs.weights.to("meta" if backend.device == "cpu" else "cpu")
    with pytest.raises(ValueError, match=f"weights must be on {inputs.q.device}, like q, got"):
        hisa_indexer(*inputs._replace(weights=stray))


def test_the_op_and_the_function_have_the_same_defaults(backend):
    inputs = integers([(0, 9000)], 9000).to(backend.device)
    assert torch.equal(OP(**inputs._asdict()), hisa_indexer(*inputs))


# Graphs


class Indexer(torch.nn.Module):
    """The op between two others, as it would be in a model."""

    def __init__(self, **kwargs):
        super().__init__()
        self.kwargs = kwargs

    def forward(self, q, k, k_scale, weights, starts, ends):
        return hisa_indexer(q, k, k_scale, weights * 2, starts, ends, **self.kwargs) + 1


def small_inputs(backend, rows=9, keys=2000, seed=0):
    return integers(scattered(rows, keys, seed), keys, 64, 16, 64, seed).to(backend.device)


def assert_indexed(out, inputs):
    Oracle(inputs, **SMALL).assert_equal(out - 1)


@pytest.mark.parametrize("rows", [0, 5])
def test_hisa_compile_opcheck(backend, rows, opcheck):
    opcheck(OP, *small_inputs(backend, rows), **SMALL)


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("dynamic", [False, True])
def test_hisa_compile_fullgraph(backend, dynamic):
    counter = CompileCounterWithBackend(compiler_for(backend.device))
    compiled = torch.compile(Indexer(**SMALL), backend=counter, fullgraph=True, dynamic=dynamic)
    shapes = [(9, 2000), (21, 300), (5, 90)] if dynamic else [(9, 2000)] * 2
    for seed, shape in enumerate(shapes):
        inputs = small_inputs(backend, *shape, seed)
        assert_indexed(compiled(*inputs), inputs)
    assert counter.frame_count == 1


@pytest.mark.usefixtures("fresh_compiler")
def test_hisa_compile_settings_as_arguments(backend):
    compiled = torch.compile(hisa_indexer, backend="aot_eager", fullgraph=True, dynamic=True)
    inputs = small_inputs(backend)
    for kwargs in (SMALL, options(64, 6, 512), options(64, 2, 100)):
        Oracle(inputs, **kwargs).assert_equal(compiled(*inputs, **kwargs))


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("message", list(BAD_ARGUMENTS)[:: (4, 4, 1)[level()]])
def test_hisa_compile_keeps_error_messages(backend, message, dynamic):
    compiled = torch.compile(hisa_indexer, backend="eager", fullgraph=True, dynamic=dynamic)
    with pytest.raises(Exception, match=re.escape(message)):
        compiled(**bad_call(backend, message))


def test_hisa_compile_export(backend):
    rows, keys = {0: torch.export.Dim("rows")}, {0: torch.export.Dim("keys", max=2**24)}
    exported = torch.export.export(
        Indexer(**SMALL),
        tuple(small_inputs(backend)),
        dynamic_shapes=(rows, keys, keys, rows, rows, rows),
    )
    assert OP.default in [node.target for node in exported.graph.nodes]
    file = io.BytesIO()
    torch.export.save(exported, file)
    inputs = small_inputs(backend, 14, 777, seed=1)
    assert_indexed(torch.export.load(file).module()(*inputs), inputs)


@pytest.mark.cuda
@pytest.mark.usefixtures("fresh_compiler")
def test_hisa_compile_reduce_overhead_with_new_addresses(backend):
    compiled = torch.compile(Indexer(**SMALL), fullgraph=True, mode="reduce-overhead")
    every_input = [small_inputs(backend, seed=seed) for seed in range(5)]
    for inputs in every_input:
        assert_indexed(compiled(*inputs), inputs)
    trees = torch._inductor.cudagraph_trees.get_manager(0, create_if_none_exists=False)
    assert len(list(trees.get_roots())) == 1


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("setting", "rows", "keys"),
    [((128, 64, 2048), 7000, 20_000), ((128, 64, 2048), 40, 1000), ((32, 37, 333), 40, 5000)],
    ids=["radix-4", "all-fit", "general"],
)
def test_hisa_compile_graph_replays_changed_values(backend, setting, rows, keys):
    def draw(seed):
        return integers(scattered(rows, keys, seed), keys, setting[0], 32, 128, seed)

    kwargs = options(*setting)
    # The warm-up is too short for most stages, whose first launch is then in the capture.
    run(backend, integers([(0, 1)], 1, setting[0], 32, 128), **kwargs)
    static = draw(0).to("cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.Stream()):
        out = hisa_indexer(*static, **kwargs)
    for inputs in map(draw, (1, 2)):
        for target, source in zip(static, inputs, strict=True):
            target.copy_(source)
        out.fill_(-7)
        graph.replay()
        Oracle(inputs, **kwargs).assert_equal(out, sample(rows, 16))


@pytest.mark.cuda
def test_the_op_queues_on_the_current_stream_and_does_not_wait(backend):
    inputs = small_inputs(backend)
    late = inputs._replace(weights=torch.zeros_like(inputs.weights))
    hisa_indexer(*late, **SMALL)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        hisa_indexer(*late, **SMALL)
        late.weights.copy_(late.weights.clone())
        torch.cuda._sleep(2 * 10**9)
        late.weights.copy_(inputs.weights)
        out = hisa_indexer(*late, **SMALL)
        assert not torch.cuda.current_stream().query()
        Oracle(inputs, **SMALL).assert_equal(out)


@pytest.mark.cuda
def test_new_lengths_compile_nothing(backend, forbid_loading):
    hisa_indexer(*small_inputs(backend, 0, 0), **SMALL)
    forbid_loading()
    for step in range(20):
        inputs = small_inputs(backend, 1 + 3 * step, 1 + 19 * step**2)
        Oracle(inputs, **SMALL).assert_equal(hisa_indexer(*inputs, **SMALL))


# The CUDA launcher's other ways


@pytest.mark.cuda
@pytest.mark.parametrize(
    "schedule",
    # The last scores everything query-major.
    [(1, 32, 16), (8, 64, 32), (112, 2048, 64), (224, 1024, 128, 4096)],
    ids=case_id,
)
@pytest.mark.parametrize("heads", [64, 40])
def test_the_schedule_does_not_change_the_result(backend, schedule, heads):
    from cann_ops_tilelang.attention.hisa.cuda import launcher

    inputs = normal(scattered(3000, 30_000), 30_000, heads).to("cuda")
    expected = hisa_indexer(*inputs)
    out = torch.zeros_like(expected)
    launcher.hisa_indexer(out, *inputs, None, 128, 64, 2048, launcher.Schedule(*schedule))
    assert torch.equal(out, expected)


@pytest.mark.cuda
@pytest.mark.parametrize(
    "configuration",
    up_to_level([], [(64, 128, 128, 64, 2048)], [(16, 64, 32, 37, 333), (32, 64, 256, 5, 1)]),
    ids=case_id,
)
def test_the_kernels_for_ada_are_right_on_this_gpu(backend, run_as, configuration):
    run_as("sm_89")
    heads, dim, *setting = configuration
    inputs = integers(scattered(700, 20_000), 20_000, setting[0], heads, dim)
    out = run(backend, inputs, **options(*setting))
    Oracle(inputs, **options(*setting)).assert_equal(out, sample(700, 24))


# Speed


@pytest.mark.benchmark
@pytest.mark.parametrize("case", benchmark_cases("hisa_indexer"), ids=lambda case: case.name)
def test_benchmark(case, pytestconfig):
    check_against_baseline(case, pytestconfig)
