"""What is particular to the indexer's Ascend back end. The contract is in test_results.py."""

import contextlib
import math

import pytest
import torch

from cann_ops_tilelang import hisa_indexer
from cann_ops_tilelang._ascend.chip import MODEL
from cann_ops_tilelang._ascend.topk.streaming import CAPACITY, SEGMENT
from cann_ops_tilelang.attention.hisa import reference
from cann_ops_tilelang.attention.hisa.ascend import boundaries, launcher, stages
from cann_ops_tilelang.attention.hisa.ascend.pool import pool_keys
from cann_ops_tilelang.testing import ascend_model
from tests.attention.hisa.calls import SMALL
from tests.attention.hisa.inputs import FP8, causal, integers, normal, scattered, with_scores
from tests.attention.hisa.oracle import Oracle
from tests.attention.hisa.packed import Packed
from tests.attention.hisa.paged import engine
from tests.attention.hisa.patterns import PATTERNS, top
from tests.backends import MODEL_CORES, needs_npu
from tests.levels import level, up_to_level

pytestmark = pytest.mark.ascend
HARDEST = ["random", "ascending", "mostly_zero", "mostly_nan"]


def on_the_model(inputs, seed=0, cores=MODEL_CORES, edit=None, **kwargs):
    with ascend_model(seed, cores=cores, edit=edit) as model:
        return hisa_indexer(*inputs, **kwargs), model.estimates


def assert_right(inputs, rows=None, cores=MODEL_CORES, **kwargs):
    out, launches = on_the_model(inputs, cores=cores, **kwargs)
    Oracle(inputs, **kwargs).assert_equal(out, rows)
    return launches


def small_inputs(windows, keys):
    return integers(windows, keys, 64, 16, 64)


def test_every_order_of_pipes_gives_the_same_bits():
    inputs = normal(scattered(40, 3000), 3000, 16, 64)
    first, _ = on_the_model(inputs, **SMALL)
    Oracle(inputs, **SMALL).assert_close(first)
    for seed in range(1, 8):
        assert torch.equal(on_the_model(inputs, seed, **SMALL)[0], first)


@pytest.mark.parametrize("rows", [1, 5, 40, 300])
def test_rows_and_tiles_are_dealt_to_all_the_cores_of_a_950(rows):
    kwargs = {**SMALL, "block_topk": 128}
    inputs = small_inputs(scattered(rows, 12_000), 12_000)
    launches = assert_right(inputs, range(0, rows, math.ceil(rows / 20)), cores=32, **kwargs)
    # A row has at most 32 tiles, of 64 cycles on the cube. No core has twice its even share.
    (scorer,) = (launch for launch in launches if launch.kernel == "hisa_score_tokens")
    assert 0 < scorer.busy["cube M"] / 64 < 2 * max(rows, 4)


@pytest.mark.parametrize(("heads", "dim", "chunk"), [(16, 64, 8), (16, 64, 1), (5, 64, 2)])
def test_rows_go_in_batches_and_chunks(monkeypatch, heads, dim, chunk):
    monkeypatch.setattr(launcher, "MAX_BATCH", 16)
    monkeypatch.setattr(stages, "_chunk_rows", lambda *_: chunk)
    inputs = integers(scattered(37, 2000), 2000, 64, heads, dim)
    inputs = inputs._replace(**{inputs._fields[-1]: inputs[-1].long()})
    launches = assert_right(inputs, **SMALL)
    names = [launch.kernel for launch in launches]
    assert names.count("hisa_plan_rows") == 3
    assert names.count("hisa_select_tokens") == math.ceil(37 / chunk)


@pytest.mark.parametrize("block_topk", up_to_level([300], [], [2, 512]))
def test_the_best_blocks_are_carried_from_list_to_list(block_topk):
    blocks = CAPACITY + (4 if level() == 2 else 1) * SEGMENT + 100
    keys, full = 64 * blocks, 64 * CAPACITY
    scores = torch.randint(9, (blocks,), generator=torch.Generator().manual_seed(0)) * 7.0
    windows = [(0, keys), (70, full + 64), (70, full + 65), (9000, keys - 1)]
    # Scores that rise make each segment displace some of the best so far.
    scores = (scores + 7 * (torch.arange(blocks) // SEGMENT)).repeat_interleave(64)
    inputs = with_scores(windows, scores, 16, 64)
    kwargs = {"k_block_size": 64, "block_topk": block_topk, "topk_tokens": 8192}
    assert torch.equal(on_the_model(inputs, **kwargs)[0], hisa_indexer(*inputs, **kwargs))


@pytest.mark.parametrize("name", up_to_level(HARDEST, [], sorted(PATTERNS.keys() - HARDEST)))
@pytest.mark.parametrize(
    ("topk", "split"),
    up_to_level([(2047, False)], [], [(1, False), (8192, False), (1, True), (8191, True)]),
)
def test_a_row_that_fills_the_list_several_times(name, topk, split):
    """With few rows each is split across the cores. At 8,191 picks, each split fills the list."""
    keys = 3 * CAPACITY + 77
    scores = PATTERNS[name](keys)
    windows = [(0, keys), (129, CAPACITY + 129), *[(0, 0)] * (0 if split else 7)]
    inputs = with_scores(windows, scores, 16, 32)
    out, launches = on_the_model(inputs, block_topk=None, topk_tokens=topk)
    assert torch.equal(out, torch.stack([top(scores, *window, topk) for window in windows]))
    assert ("hisa_select_splits" in {launch.kernel for launch in launches}) == split


def test_more_offsets_than_ub_holds():
    count = 2 * boundaries.SEGMENT + 5
    offsets = [*sorted(index % 900 for index in range(count - 3)), 2001, -1, 3500]
    with ascend_model(cores=MODEL_CORES):
        Packed(offsets, 5000, 12, engine.SMALL, "cpu").check()


@pytest.mark.parametrize("keys", up_to_level([2**16], [2**21], [2**24]))
def test_windows_at_the_far_end_of_the_keys(keys):
    tail = 2**14
    near = integers([(0, tail), (tail - 3000, tail - 1)], tail)
    k, k_scale = torch.zeros(keys, 128, dtype=FP8), torch.zeros(keys)
    k[-tail:], k_scale[-tail:] = near.k, near.k_scale
    far = (near.q, k, k_scale, near.weights, *(edge + (keys - tail) for edge in near[-2:]))
    Oracle(near).assert_equal(on_the_model(far)[0])


@pytest.mark.parametrize("keys", [64, 1000])
def test_pooled_keys_have_the_bits_of_the_reference(keys):
    rng = torch.Generator().manual_seed(keys)
    # Sums of these are exact in any order, so only the divisions and the last rounding remain.
    k = torch.randint(-16, 17, (keys, 64), generator=rng).to(FP8)
    k_scale = torch.randint(1, 64, (keys,), generator=rng) / 32
    k[64:128] = 0
    expected = [tensor[: keys // 64] for tensor in reference.pool(k, k_scale, 64)]
    no_offsets = torch.zeros(1, dtype=torch.int32), 0
    with ascend_model(cores=MODEL_CORES) as model:
        pooled = [model.empty(tensor.shape, tensor.dtype) for tensor in expected]
        model.launch(pool_keys(64, 64, model.vector_cores), *pooled, k, k_scale, *no_offsets)
    for got, wanted in zip(pooled, expected, strict=True):
        assert torch.equal(got.view(torch.uint8), wanted.view(torch.uint8))


@pytest.mark.parametrize(
    ("keys", "longest", "stages", "scored"),
    [
        (100, 100, ["plan_rows", "select_tokens"], []),
        (384, 384, ["plan_rows", "score_tokens", "select_tokens"], ["score_tokens"]),
        (2000, 100, None, []),
        (2000, 384, None, ["score_tokens"]),
        (2000, 385, None, ["score_blocks", "score_tokens"]),
    ],
)
def test_stages_that_decide_nothing_are_skipped(keys, longest, stages, scored):
    launches = assert_right(small_inputs(causal(8, longest), keys), **SMALL)
    names = [launch.kernel.removeprefix("hisa_") for launch in launches]
    assert names == stages if stages else len(names) == 6
    assert [
        n for n, launch in zip(names, launches, strict=True) if "cube M" in launch.busy
    ] == scored


def test_rows_with_the_same_keys_load_them_once():
    def bytes_read(starts):
        inputs = small_inputs([(start, start + 256) for start in starts], 384)
        return assert_right(inputs, **SMALL)[1].bytes_read

    tile = 256 * 64
    assert bytes_read([0, 0, 0, 0]) < 2 * tile < 4 * tile < bytes_read([0, 64, 0, 64])


@pytest.mark.parametrize(
    ("kwargs", "search"),
    [({}, "radix4"), ({"topk_tokens": 2047}, "histogram"), ({"block_topk": 65}, "histogram")],
)
def test_radix4_takes_2048_of_8192(kwargs, search):
    sources = []
    inputs = integers([(0, 2100)], 2100)
    out, _ = on_the_model(inputs, edit=lambda source: sources.append(source) or source, **kwargs)
    Oracle(inputs, **kwargs).assert_equal(out)
    assert ("chistv2" in sources[-1]) == (search == "histogram")


@pytest.mark.benchmark
@pytest.mark.parametrize("keys", [8192, 131_072])
def test_the_fine_scorer_is_estimated_within_one_and_a_half_times_its_cube(keys):
    """On all the cores, as a few have too small a share of L2 for the keys."""
    inputs = normal([(0, keys - row) for row in range(512)], keys)
    scorer = on_the_model(inputs, cores=32)[1][-2]
    assert scorer.kernel == "hisa_score_tokens"
    assert scorer.cycles < 1.5 * scorer.busy["cube M"]


PATHS = {
    "all fit": (1500, {}),
    "radix-4": (8192, {}),
    "radix-4 after dropping blocks": (20_000, {}),
    "histogram": (2000, {"block_topk": 5, "topk_tokens": 333}),
    "exact": (20_000, {"block_topk": None}),
}


@pytest.mark.compiled
@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize(
    ("device", "compiler"),
    # The second keeps this test working where there is no NPU. It captures no graph of launches.
    [pytest.param("npu", "npugraph_ex", marks=needs_npu), ("cpu", "aot_eager")],
    ids=["npu", "ascend-model"],
)
def test_hisa_compile_captures_and_replays(device, compiler, path):
    keys, kwargs = PATHS[path]

    def draw(seed):
        return integers(scattered(8, keys, seed), keys, seed=seed)

    def indexer(*tensors):
        return hisa_indexer(*tensors, **kwargs)

    def check(tensors, seed):
        Oracle(draw(seed), **kwargs).assert_equal(compiled(*tensors).cpu())

    torch.compiler.reset()
    compiled = torch.compile(indexer, backend=compiler, fullgraph=True, dynamic=False)
    with ascend_model(cores=MODEL_CORES) if device == "cpu" else contextlib.nullcontext():
        tensors = draw(0).to(device)
        indexer(*tensors)  # kernels compile and load here: capture does no warm-up
        check(tensors, 0)

        for seed in (1, 2):  # changed values at the same addresses
            for tensor, fresh in zip(tensors, draw(seed).to(device), strict=True):
                tensor.copy_(fresh)
            check(tensors, seed)

        check(draw(3).to(device), 3)  # new addresses, as `tensors` is still alive
        assert device == "npu" or len(MODEL.get().estimates) >= 5 * 2
