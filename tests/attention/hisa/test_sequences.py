"""`sequence_offsets`: a row's picks are those of its sequence alone."""

import bisect
import itertools
import random
import re

import pytest
import torch

from cann_ops_tilelang import hisa_indexer
from cann_ops_tilelang._cuda import ADA
from tests.attention.hisa.inputs import FP8, Inputs, bounds, integers, normal, sample, scattered
from tests.attention.hisa.oracle import Oracle
from tests.attention.hisa.paged.engine import (
    BOTH_MODES,
    EVERY_SETTING,
    ODD_EXACT,
    PAGES_128,
    SMALL,
)
from tests.backends import compiler_for
from tests.levels import up_to_level

LOW, HIGH = -(2**31), 2**31 - 1


class Packed:
    """Sequences of small integers, each with blocks of its own, and windows that cross them."""

    def __init__(self, offsets, keys, rows, setting, device, seed=0):
        self.setting, sizes = setting, (setting.page, setting.heads, setting.dim)
        inside = [min(max(offset, 0), keys) for offset in offsets]
        self.edges = [*itertools.accumulate([0, *inside, keys], max)]
        spans = [(a, b) for a, b in itertools.pairwise(self.edges) if a < b] or [(0, 0)]
        parts = [integers([], b - a, *sizes, seed + a) for a, b in spans]

        longest = sorted(spans, key=lambda span: span[0] - span[1])[: rows // 4]
        windows = [w for a, b in longest for w in [(a, HIGH), (a + 1, b - 1), (a - 1, b)]]
        self.windows = (windows + scattered(rows, keys, seed))[:rows]
        self.inputs = integers(self.windows, 0, *sizes, seed)._replace(
            k=torch.cat([part.k.view(torch.uint8) for part in parts]).view(FP8),
            k_scale=torch.cat([part.k_scale for part in parts]),
        )
        self.arguments = (
            *self.inputs.to(device),
            torch.tensor(offsets, dtype=torch.int32).to(device),
        )

    def check(self, out=None):
        out = hisa_indexer(*self.arguments, **self.setting.flat) if out is None else out
        for row in sample(len(out), 100):
            start, end = (min(max(edge, 0), self.edges[-1]) for edge in self.windows[row])
            after = min(bisect.bisect_right(self.edges, start), len(self.edges) - 1)
            first, last = self.edges[after - 1 : after + 1]
            q, k, k_scale, weights, _, _ = self.inputs.rows([row])
            window = bounds([(start - first, end - first)])
            alone = Inputs(q, k[first:last], k_scale[first:last], weights, *window)
            Oracle(alone, **self.setting.flat).assert_equal(out[row : row + 1])


def many(count, keys):
    """Most are short or empty, and a few of the last are long."""
    rng = random.Random(0)
    return [*sorted(rng.randrange(keys // 2) for _ in range(count - 2)), keys * 3 // 4 + 1, keys]


OFFSETS = {
    "plain": [0, 1001, 1064, 3333, 5000],
    "empty_sequences": [0, 0, 1001, 1001, 1001, 3333, 5000, 5000],
    "keys_before_and_after": [777, 2500],
    "one_entry": [1001],
    "padded": [0, 1001, 3333, 0, -1, 0],
    "descending": [3333, 1001, 0, 4100],
    "garbage": [LOW, 900, -7, 2001, 30, HIGH, 4000],
    "over_512": many(700, 5000),
}


@BOTH_MODES
@pytest.mark.parametrize("name", OFFSETS)
def test_any_offsets_match_the_oracle(backend, setting, name):
    for rows in (20, 1100) if backend.large else (12,):
        Packed(OFFSETS[name], 5000, rows, setting, backend.device).check()


@pytest.mark.large
@pytest.mark.parametrize("setting", [SMALL, ODD_EXACT, PAGES_128], ids=str)
def test_the_most_sequences(backend, setting):
    Packed(many(2**16 + 1, 60_000), 60_000, 20_000, setting, backend.device).check()


@BOTH_MODES
@pytest.mark.parametrize(("rows", "keys"), [(0, 500), (3, 0), (4, 1)])
def test_small_and_empty_shapes(backend, setting, rows, keys):
    Packed([0, 1, 500], keys, rows, setting, backend.device).check()


@EVERY_SETTING
def test_packed_equals_alone_on_random_values(backend, setting):
    lengths = [37, 2 * setting.reach + 777, 0, 1, 3 * setting.reach + 5, setting.reach + 1]
    offsets, rows = [0, *itertools.accumulate(lengths)], 700 if backend.large else 4
    own = [scattered(rows, length, seed) for seed, length in enumerate(lengths)]
    windows = [(a + at, b + at) for at, each in zip(offsets, own, strict=False) for a, b in each]
    inputs = normal(windows, offsets[-1], setting.heads, setting.dim).to(backend.device)
    strided = torch.tensor(offsets, dtype=torch.int32, device=backend.device).repeat_interleave(2)[
        ::2
    ]
    out = hisa_indexer(*inputs, strided, **setting.flat)

    for i, (first, last) in enumerate(itertools.pairwise(offsets)):
        part = slice(i * rows, (i + 1) * rows)
        q, k, k_scale, weights, starts, ends = inputs.rows(part)
        alone = q, k[first:last], k_scale[first:last], weights, starts - first, ends - first
        assert torch.equal(hisa_indexer(*alone, **setting.flat), out[part])


@pytest.mark.parametrize("setting", up_to_level([ODD_EXACT], [], [SMALL]), ids=str)
@pytest.mark.slow_on_model
def test_hisa_compile_opcheck(backend, setting, opcheck):
    packed = Packed(OFFSETS["plain"], 5000, 5, setting, backend.device)
    opcheck(torch.ops.cann_ops_tilelang.hisa_indexer, *packed.arguments, **setting.flat)


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize(("setting", "dynamic"), [(SMALL, False), (ODD_EXACT, True)], ids=str)
@pytest.mark.slow_on_model
def test_hisa_compile_fullgraph(backend, setting, dynamic):
    compiled = torch.compile(
        hisa_indexer, backend=compiler_for(backend.device), fullgraph=True, dynamic=dynamic
    )
    other = ([0, 700, 1500], 2000, 12) if dynamic else ([9, 700, 0, 1500, 2222], 5000, 9)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for shape in [(OFFSETS["plain"], 5000, 9), other]:
            packed = Packed(*shape, setting, backend.device)
            packed.check(compiled(*packed.arguments, **setting.flat))


@pytest.mark.cuda
@BOTH_MODES
@pytest.mark.parametrize("rows", [12, 1100])
def test_hisa_compile_graph_replays_other_offsets_and_windows(device, setting, rows):
    Packed([0], 1, 1, setting, device).check()
    static = Packed([0, 0, 0, 0], 30_000, rows, setting, device).arguments
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = hisa_indexer(*static, **setting.flat)
    for seed, offsets in enumerate([[0, 77, 20_001, 30_000], [5, 9000, -1, -1]], 1):
        packed = Packed(offsets, 30_000, rows, setting, device, seed)
        for target, source in zip(static, packed.arguments, strict=True):
            target.copy_(source)
        out.fill_(-7)
        graph.replay()
        packed.check(out)


@pytest.mark.cuda
@BOTH_MODES
def test_new_lengths_compile_nothing(device, setting, forbid_loading):
    Packed([0], 0, 0, setting, device).check()
    forbid_loading()
    for count, keys, rows in [(2, 90, 1), (9, 5000, 40), (700, 40_000, 2000)]:
        Packed(many(count, keys), keys, rows, setting, device).check()


@pytest.mark.cuda
def test_the_kernels_for_ada_are_right_on_this_gpu(device, run_as):
    run_as(ADA)
    Packed([0, 77, 20_001, 40_000], 40_000, 700, PAGES_128, device).check()


BAD_OFFSETS = {
    "sequence_offsets must be Tensor or None, got list": (TypeError, [0, 9]),
    "sequence_offsets must have dtype torch.int32, got torch.int64": (TypeError, torch.arange(2)),
    "sequence_offsets must have shape [S + 1], got [1, 2]": (ValueError, torch.ones(1, 2).int()),
    "sequence_offsets, must be from 1 to 65537, got 0": (ValueError, torch.ones(0).int()),
    "sequence_offsets, must be from 1 to 65537, got 65538": (ValueError, torch.ones(65_538).int()),
    "sequence_offsets must be on cpu, like q, got meta": (
        ValueError,
        torch.ones(2, dtype=torch.int32, device="meta"),
    ),
}


@pytest.mark.parametrize("message", BAD_OFFSETS)
def test_bad_offsets_are_named(message):
    error, offsets = BAD_OFFSETS[message]
    with pytest.raises(error, match=re.escape(message)):
        hisa_indexer(*normal([(0, 9)], 9), offsets)
