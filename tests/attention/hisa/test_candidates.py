"""`candidate_topk`: a long row scores only the keys with the best estimates.

A GPU has two routes to them. From 600 rows on (see `conftest.py`), neighbours on the same keys go
through a filter, and other long rows store every estimate. Few rows are split over several CTAs.
"""

import itertools

import pytest
import torch

from cann_ops_tilelang import hisa_indexer, hisa_recall
from tests.attention.hisa.calls import OP, check_integers, run_setting
from tests.attention.hisa.inputs import (
    FP8,
    at_least,
    bounds,
    causal,
    integers,
    noise,
    normal,
    sample,
    scattered,
    with_estimates,
)
from tests.attention.hisa.oracle import Oracle
from tests.attention.hisa.packed import Packed
from tests.attention.hisa.paged.engine import (
    CANDIDATES,
    EVERY_CANDIDATE_SETTING,
    ODD_CANDIDATES,
    Batch,
    Setting,
    cases,
    int32,
    last_rows,
)
from tests.attention.hisa.patterns import PATTERNS
from tests.backends import quick_compiler
from tests.levels import slow_on_model, up_to_level
from tests.tensors import strided, transposed, unaligned

ODD = ODD_CANDIDATES
BOTH_SIZES = pytest.mark.parametrize("setting", cases([ODD, CANDIDATES]), ids=str)
EVERY_ROUTE = pytest.mark.parametrize(
    "rows",
    [slow_on_model(12), *(pytest.param(rows, marks=pytest.mark.large) for rows in (300, 1100))],
)


@pytest.fixture
def keys(backend):
    """On a GPU, positions need more than 17 bits."""
    return 140_001 if backend.large else 9001


def chunk(rows, keys, start=0):
    return [(start, end) for end in last_rows(rows, keys)]


def long_windows(setting, rows, keys, seed=0):
    return at_least(setting.reach + 1, rows, keys, seed)


WINDOWS = {
    "chunk": lambda setting, rows, keys: chunk(rows, keys),
    "unaligned_chunk": lambda setting, rows, keys: chunk(rows, keys // 2 + 77, start=61),
    "becoming_long": lambda setting, rows, keys: chunk(rows, setting.reach + rows * 3 // 4),
    "sliding": lambda setting, rows, keys: [
        (end - setting.reach - 1, end) for end in last_rows(rows, keys)
    ],
    "long_anywhere": long_windows,
    "causal": lambda setting, rows, keys: causal(rows, keys),
    "scattered": lambda setting, rows, keys: scattered(rows, keys),
}


@EVERY_CANDIDATE_SETTING
@EVERY_ROUTE
@pytest.mark.parametrize("name", WINDOWS)
def test_exact_on_small_integers(backend, setting, rows, keys, name):
    check_integers(WINDOWS[name](setting, rows, keys), keys, setting, backend.device)


@EVERY_CANDIDATE_SETTING
@pytest.mark.parametrize("name", WINDOWS)
def test_close_on_random_inputs_and_the_same_bits_on_every_route(backend, setting, keys, name):
    rows = 1500 if backend.large else 20
    inputs = normal(WINDOWS[name](setting, rows, keys), keys, setting.heads, setting.dim)
    given = inputs.to(backend.device)
    out = hisa_indexer(*given, **setting.flat)
    Oracle(inputs, **setting.flat).assert_close(out, sample(rows, 8))
    for step in (132, 300, 777) if backend.large else (1, 7):
        parts = [given.rows(slice(first, first + step)) for first in range(0, rows, step)]
        assert torch.equal(torch.cat([hisa_indexer(*x, **setting.flat) for x in parts]), out)
    assert torch.equal(hisa_indexer(*given.rows(slice(-1, None)), **setting.flat), out[-1:])


@EVERY_CANDIDATE_SETTING
@EVERY_ROUTE
def test_a_row_is_exact_up_to_four_times_its_candidates(backend, setting, rows):
    """The exact picks are the keys of the lowest estimates, so a row that has any finds none."""
    reach, keys = setting.reach, setting.reach + 200
    estimates = 1 + noise(keys).argsort() / keys
    for start, length in itertools.product((0, 127), (reach - 1, reach, reach + 1)):
        inputs = with_estimates([(start, start + length)] * 2, estimates, *setting[:2])
        out = run_setting(inputs.rows([1] * rows), setting, backend.device).cpu()
        exact = estimates[start : start + length].topk(setting.topk, largest=False).indices
        assert hisa_recall(out, exact.expand(rows, -1)) == (length <= reach)


@EVERY_CANDIDATE_SETTING
def test_windows_at_every_edge(backend, setting):
    edges = 1, setting.topk, setting.candidate_topk, setting.reach
    lengths = [edge + step for edge in edges for step in (-1, 0, 1)]
    windows = [(start, start + length) for start in (0, 127) for length in lengths]
    inputs = integers([*windows, (-5, 2**31 - 1), (900, 20)], setting.reach + 130, 32, *setting[:2])
    Oracle(inputs, **setting.flat).assert_equal(run_setting(inputs, setting, backend.device))


@pytest.mark.large
@EVERY_CANDIDATE_SETTING
def test_long_runs_among_short_rows_and_stray_long_ones(backend, setting, keys):
    runs = [
        scattered(70, keys),
        chunk(700, keys),
        causal(300, setting.reach),
        chunk(150, 70_000, start=5),
        [(0, 0)],
        long_windows(setting, 9000, keys),
        scattered(33, keys, seed=1),
    ]
    inputs = integers([*itertools.chain(*runs)], keys, 32, *setting[:2])
    edges = [0, *itertools.accumulate(map(len, runs))]
    rows = {*sample(edges[-1], 16), *edges[:-1], *(edge - 1 for edge in edges[1:])}
    out = run_setting(inputs, setting, backend.device)
    Oracle(inputs, **setting.flat).assert_equal(out, sorted(rows))
    given = inputs.to(backend.device)
    parts = [given.rows(slice(first, first + 400)) for first in range(0, len(out), 400)]
    assert torch.equal(torch.cat([hisa_indexer(*x, **setting.flat) for x in parts]), out)


@EVERY_CANDIDATE_SETTING
@pytest.mark.parametrize("with_offsets", [False, True])
def test_packed_sequences_equal_each_alone(backend, setting, with_offsets):
    lengths = [37, setting.reach + 1777, 2 * setting.reach + 5, 1, setting.reach + 900]
    counts = [5, 700, 800, 1, 90] if backend.large else [2, 3, 4, 1, 2]
    edges = [0, *itertools.accumulate(lengths)]
    spans = list(itertools.pairwise(edges))
    windows = [w for (a, b), rows in zip(spans, counts, strict=True) for w in chunk(rows, b, a)]
    inputs = normal(windows, edges[-1], *setting[:2])
    given, offsets = inputs.to(backend.device), int32(edges, backend.device)
    out = hisa_indexer(*given, offsets if with_offsets else None, **setting.flat)
    Oracle(inputs, **setting.flat).assert_close(out, sample(len(out), 8))

    own_rows = itertools.pairwise([0, *itertools.accumulate(counts)])
    for (first, last), rows in zip(spans, itertools.starmap(slice, own_rows), strict=True):
        q, k, k_scale, weights, starts, ends = given.rows(rows)
        alone = q, k[first:last], k_scale[first:last], weights, starts - first, ends - first
        assert torch.equal(hisa_indexer(*alone, **setting.flat), out[rows])


@EVERY_ROUTE
def test_a_window_ends_with_its_sequence_and_is_then_judged_long_or_short(backend, rows):
    edges = [0, ODD.reach, 2 * ODD.reach + 1, 3 * ODD.reach + 900]
    inputs = integers([(0, 0)] * rows, edges[-1], 32, *ODD[:2])
    for first, last in itertools.pairwise(edges):
        open_ended, cut = ([(first, end)] * rows for end in (2**31 - 1, last))
        given = [x.to(backend.device) for x in (*inputs[:4], *bounds(open_ended))]
        out = hisa_indexer(*given, int32(edges, backend.device), **ODD.flat)
        Oracle([*inputs[:4], *bounds(cut)], **ODD.flat).assert_equal(out, sample(rows, 6))


def _moving_samples(stride, by):
    """Misleads a GPU, which samples every second key for `ODD`, and every 16th for `CANDIDATES`."""

    def estimates(keys):
        n = torch.arange(keys)
        return noise(keys) + by * (n % stride == (n // stride * 0x9E3779B1 % 2**32 >> 27) % stride)

    return estimates


ESTIMATES = PATTERNS | {
    **{f"too_few_pass_{stride}": _moving_samples(stride, 100) for stride in (2, 16)},
    **{f"too_many_pass_{stride}": _moving_samples(stride, -100) for stride in (2, 16)},
    "negative": lambda keys: -noise(keys).abs(),
    "wide_range": lambda keys: noise(keys) * 10 ** (4 * noise(keys).flip(0)),
    "nan": lambda keys: torch.full((keys,), torch.nan),
    # These are candidates, and many of them score NaN.
    "some_infinite": lambda keys: noise(keys).where(noise(keys).flip(0) < 2, torch.inf),
    "all_infinite": lambda keys: torch.full((keys,), torch.inf),
}


@BOTH_SIZES
@pytest.mark.parametrize("name", ESTIMATES)
def test_hard_estimates(backend, setting, keys, name):
    windows = [(0, keys), (1, keys - 129), (4097, keys - 3)]
    windows = [window for window in windows for _ in range(4)]
    inputs = with_estimates(windows, ESTIMATES[name](keys), *setting[:2])
    given = inputs.to(backend.device)
    out = hisa_indexer(*given, **setting.flat)
    Oracle(inputs, **setting.flat).assert_equal(out)
    for copies in (25, 92) if backend.large else ():
        more = hisa_indexer(*given.rows(list(range(len(windows))) * copies), **setting.flat)
        assert torch.equal(more, out.repeat(copies, 1))


@EVERY_ROUTE
@pytest.mark.parametrize("poison", [0, torch.nan, torch.inf, -torch.inf])
def test_a_summed_query_of_zeros_or_not_finite_keeps_the_first_keys(backend, rows, poison):
    inputs = integers(chunk(rows, 9001, start=3), 9001, 32, *ODD[:2])
    inputs.weights[::2] = poison
    out = run_setting(inputs, ODD, backend.device)
    oracle = Oracle(inputs, **ODD.flat)
    oracle.assert_well_formed(out)
    assert out[::2].max() < ODD.candidate_topk
    oracle.assert_equal(out, range(1, rows, 2 * (rows // 12)))


@pytest.mark.nan_in_cube
@EVERY_ROUTE
@pytest.mark.parametrize("poison", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("name", ["q", "k", "k_scale"])
def test_rows_that_meet_nan_or_infinity_stay_well_formed(backend, rows, name, poison):
    inputs = normal(long_windows(ODD, rows, 9001), 9001, *ODD[:2])
    tensor = getattr(inputs, name)
    spoilt = noise(tensor.numel()).view(tensor.shape) > 2
    inputs = inputs._replace(**{name: tensor.float().masked_fill(spoilt, poison).to(tensor.dtype)})
    Oracle(inputs, **ODD.flat).assert_well_formed(run_setting(inputs, ODD, backend.device))


@EVERY_ROUTE
@pytest.mark.parametrize("key", [1, pytest.param(torch.nan, marks=pytest.mark.nan_in_cube)])
def test_keys_outside_the_window_change_nothing(backend, rows, key):
    inputs = normal([(130, 9900)] * rows, 10_000, *ODD[:2])
    expected = run_setting(inputs, ODD, backend.device)
    for outside in (slice(130), slice(9900, None)):
        inputs.k[outside], inputs.k_scale[outside] = torch.tensor(key).to(FP8), torch.inf
    assert torch.equal(run_setting(inputs, ODD, backend.device), expected)


@EVERY_ROUTE
@pytest.mark.parametrize("layout", [strided, unaligned, transposed])
def test_any_layout_and_dtype_is_accepted(backend, rows, layout):
    inputs = integers(long_windows(ODD, rows, 9001), 9001, 32, *ODD[:2])
    q, k, k_scale, weights, starts, ends = inputs
    others = q, k, weights.half(), starts.long(), ends.long()
    views = [layout(tensor.to(backend.device)) for tensor in others]
    views.insert(2, k_scale[:, None].to(torch.float8_e8m0fnu).to(backend.device))
    Oracle(inputs, **ODD.flat).assert_equal(hisa_indexer(*views, **ODD.flat), sample(rows, 12))


@pytest.mark.parametrize(("topk", "count"), [(1, 1), (1, 9), (100, 100), (100, 16_384)])
def test_the_fewest_and_the_most_candidates(topk, count):
    setting = Setting(5, 32, 32, None, topk, candidate_topk=count)
    check_integers(causal(5, 6 * count + 3), 6 * count + 3, setting, "cpu")


@pytest.mark.cuda
@pytest.mark.parametrize(("topk", "count"), up_to_level([(100, 600)], [], [(1, 1)]))
def test_so_few_candidates_that_every_key_is_a_sample(device, topk, count):
    setting = Setting(5, 32, 32, None, topk, candidate_topk=count)
    for rows, keys in [(5, 4 * count + 3), (150, 70_001), (700, 9001)]:
        check_integers(chunk(rows, keys), keys, setting, device)
        Batch(setting, "packed", device, [last_rows(rows, keys)]).check(most_rows=8)
    Batch(setting, "packed", device, [[70_001], [9000, 9001]]).check()


@pytest.mark.large
def test_the_most_keys(backend):
    keys = 2**24
    windows = [(0, keys), (77, keys - 5), (keys - 9001, keys), (keys - 70_000, keys - 1)]
    inputs = with_estimates(windows, noise(keys), *ODD[:2])
    given = inputs.to(backend.device)
    out = hisa_indexer(*given, **ODD.flat)
    Oracle(inputs, **ODD.flat).assert_equal(out)
    more = hisa_indexer(*given.rows([0, 1, 2, 3] * 175), **ODD.flat)
    assert torch.equal(more, out.repeat(175, 1))


@pytest.mark.large
@EVERY_CANDIDATE_SETTING
@pytest.mark.parametrize(
    ("rows", "keys"), [(40_000, 70_000), (8192, 131_072), (300, 2**20), (1100, 2**20)]
)
def test_workspace_stays_under_256_mib(backend, setting, rows, keys):
    inputs = normal(chunk(2, keys), keys, *setting[:2])
    given = inputs.to(backend.device).rows([0] * (rows - 1) + [1])
    memory = torch.get_device_module(backend.device)
    memory.reset_peak_memory_stats()
    before = memory.memory_allocated()
    out = hisa_indexer(*given, **setting.flat)
    assert memory.max_memory_allocated() - before - out.nbytes < 256 * 2**20
    assert (out[:-1] == out[0]).all()
    Oracle(inputs, **setting.flat).assert_close(out[-2:])


@pytest.mark.compiled
@pytest.mark.slow_on_model
@pytest.mark.parametrize("rows", [0, 5])
def test_hisa_compile_opcheck(backend, rows, opcheck):
    inputs = integers(scattered(rows, 9001), 9001, 32, *ODD[:2])
    opcheck(OP, *inputs.to(backend.device), **ODD.flat)


@pytest.mark.compiled
@pytest.mark.slow_on_model
@pytest.mark.usefixtures("fresh_compiler")
def test_hisa_compile_fullgraph_takes_new_lengths(backend):
    compiled = torch.compile(
        hisa_indexer, backend=quick_compiler(backend.device), fullgraph=True, dynamic=True
    )
    with torch._dynamo.config.patch(error_on_recompile=True):
        for rows, keys in [(9, 9001), (backend.rows(700), 5000), (5, 90)]:
            inputs = integers(chunk(rows, keys), keys, 32, *ODD[:2])
            out = compiled(*inputs.to(backend.device), **ODD.flat)
            Oracle(inputs, **ODD.flat).assert_equal(out, sample(rows, 8))


@pytest.mark.compiled
@pytest.mark.cuda
@BOTH_SIZES
@EVERY_ROUTE
def test_hisa_compile_graph_replays_other_values_and_routes(backend, setting, rows, keys):
    # The warm-up is too short for most kernels, whose first launch is then in the capture.
    check_integers([(0, 1)], 1, setting, "cuda")
    static = integers([(0, 0)] * rows, keys, 32, *setting[:2]).to("cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = hisa_indexer(*static, **setting.flat)
    for seed, name in enumerate(["chunk", "scattered", "becoming_long", "long_anywhere"]):
        inputs = integers(WINDOWS[name](setting, rows, keys), keys, 32, *setting[:2], seed)
        for target, source in zip(static, inputs, strict=True):
            target.copy_(source)
        out.fill_(-7)
        graph.replay()
        Oracle(inputs, **setting.flat).assert_equal(out, sample(rows, 8))


@pytest.mark.cuda
@EVERY_ROUTE
def test_the_op_queues_on_the_current_stream_and_does_not_wait(backend, rows):
    inputs = integers(chunk(rows, 9001), 9001, 32, *ODD[:2]).to("cuda")
    late = inputs._replace(weights=torch.zeros_like(inputs.weights))
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        hisa_indexer(*late, **ODD.flat)
        late.weights.copy_(late.weights.clone())
        torch.cuda._sleep(2 * 10**9)
        late.weights.copy_(inputs.weights)
        out = hisa_indexer(*late, **ODD.flat)
        assert not torch.cuda.current_stream().query()
        Oracle(inputs, **ODD.flat).assert_equal(out, sample(rows, 8))


@pytest.mark.cuda
@BOTH_SIZES
@pytest.mark.parametrize(
    "schedule",
    [{}, {"chunk_mib": 32}, {"min_filtered_rows": 2**30}, {"min_filtered_rows": 3}],
    ids=str,
)
def test_the_schedule_does_not_change_the_result(backend, setting, keys, schedule):
    from cann_ops_tilelang.attention.hisa.cuda import launcher

    windows = [*chunk(2200, keys), *scattered(200, keys), *chunk(700, 70_000, start=5)]
    inputs = normal(windows, keys, *setting[:2]).to("cuda")
    expected = hisa_indexer(*inputs, **setting.flat)
    out = torch.zeros_like(expected)
    launcher.hisa_indexer(
        out, *inputs, None, **setting.flat, schedule=launcher.Schedule(**schedule)
    )
    assert torch.equal(out, expected)


@pytest.mark.cuda
def test_new_lengths_compile_nothing(backend, forbid_loading):
    check_integers([], 0, ODD, "cuda")
    forbid_loading()
    for rows, keys in [(1, 1), (2, 300), (1, 200_000), (200, 9000), (3000, 40_000)]:
        check_integers(chunk(rows, keys), keys, ODD, "cuda")
    Packed([0, 77, 20_001, 40_000], 40_000, 700, ODD, "cuda").check()
