"""The forward pass's four scoring warps: they hold the queries, and turn keys into probabilities.

With 64 heads each warp has 16. With fewer, those that have the same heads divide a tile's keys.
With every step they leave a factor for each head's output so far: its decay, or at the end of an
item what normalises it.
"""

from dataclasses import dataclass

import tilelang.language as T

from cann_ops_tilelang._cuda import LOG2_E, VECTOR, mma, panels, softmax, tiles
from cann_ops_tilelang._cuda.mma import WARP_ROWS
from cann_ops_tilelang._cuda.panels import PANEL, Tile
from cann_ops_tilelang._cuda.primitives import (
    Buffer,
    Expr,
    materialize,
    max_over_lanes,
    sum_over_lanes,
)
from cann_ops_tilelang._cuda.softmax import INFINITY, Softmax
from cann_ops_tilelang._cuda.tiles import HALVES, register
from cann_ops_tilelang.attention.mla.cache import LATENT_DIM
from cann_ops_tilelang.attention.mla.cuda import rows, stages
from cann_ops_tilelang.attention.mla.cuda.stages import KEYS, SCORER_THREADS, Items, Reader, Ring

# WGMMA can't use a thread's first 24 registers, so beside the scores there is room for this many of
# a query's columns. The others take the last 10 KiB of shared memory.
_WGMMA_HELD = 496


@dataclass(frozen=True)
class _Warp:
    ring: Ring
    exchange: Buffer  # between the warps that divide a tile

    @property
    def parts(self) -> int:
        return SCORER_THREADS // 32 // self.ring.shape.head_blocks

    @property
    def keys(self) -> int:
        return self.ring.shape.keys // self.parts

    @property
    def part(self) -> Expr:
        return T.get_thread_binding() // 32 % 4 // self.ring.shape.head_blocks

    @property
    def first_head(self) -> Expr:
        return T.get_thread_binding() // 32 % self.ring.shape.head_blocks * WARP_ROWS

    def head(self, half: int) -> Expr:
        return self.first_head + mma.own_row(half)


@dataclass(frozen=True)
class _Queries:
    held: Buffer
    rest: Tile | None  # transposed, as its columns would not fill their panels

    @property
    def columns_held(self) -> int:
        return 2 * int(self.held.shape[0])


@T.macro
def run(ring: Ring, items: Items, ends: rows.Rows, states: Buffer, dim: int) -> None:
    warp = _Warp(ring, panels.table((ring.shape.stages, ring.shape.heads, 4), T.float32))
    queries, item = _allocate_queries(ring, dim), T.alloc_var(T.int32)
    reader = stages.start_reader(ring)
    while reader.step < items.count:
        item = reader.step
        _take(warp, queries, ring.tile(reader.stage))
        state = softmax.start(ends.scale * LOG2_E)
        stages.advance(reader)
        if ring.alternates:
            ring.scorers.sync()  # for the rest of the queries
        while reader.step == KEYS:
            _score(warp, queries, state, reader)
            stages.advance(reader)
        for team in tuple(range(ring.teams)):
            stages.release_previous(reader, team)
        _finish(warp, state, reader.stage, items, item, ends, states)
    stages.release(reader)


def _allocate_queries(ring: Ring, dim: int) -> _Queries:
    if not ring.shape.uses_wgmma:
        return _Queries(T.alloc_local((dim // 2,), T.bfloat16), None)
    rest = panels.allocate(dim - _WGMMA_HELD, PANEL).transpose()
    return _Queries(T.alloc_local((_WGMMA_HELD // 2,), T.bfloat16), rest)


@T.macro
def _take(warp: _Warp, queries: _Queries, tile: Tile) -> None:
    mma.ldmatrix_a(tile.from_row(warp.first_head), queries.held)
    if queries.rest is not None:
        head, rest = T.get_thread_binding() % PANEL, queries.rest
        vector = T.alloc_local((VECTOR,), T.bfloat16)
        for pair in T.unroll(rest.rows // (2 * VECTOR)):
            first = (2 * pair + T.get_thread_binding() // PANEL % 2) * VECTOR
            source = tile.from_column(queries.columns_held + first)
            for i in T.vectorized(VECTOR):
                vector[i] = tile.vectors[source.vector(head, 0), i]
            for i in T.unroll(VECTOR):
                place = rest.from_row(first).vector(i, head // VECTOR)
                rest.vectors[place, head % VECTOR] = vector[i]


@T.macro
def _score(warp: _Warp, queries: _Queries, state: Softmax, reader: Reader) -> None:
    """The two teams get the previous stage so that their products fall within this softmax."""
    ring, held, rest = warp.ring, queries.columns_held, queries.rest
    scores = T.alloc_local((warp.keys // 2,), T.float32)
    keys = ring.tile(reader.stage).from_row(warp.part * warp.keys)
    ring.cores.gemm(queries.held, keys, scores, held)
    stages.release_previous(reader, 0)
    if rest is not None:
        for start, end in ((held, LATENT_DIM), (LATENT_DIM, held + rest.rows)):
            if end > start:
                factors = rest.from_row(start - held), keys.from_column(start)
                ring.cores.gemm(*factors, scores, end - start, add=True)
    none_skipped = materialize(reader.none_skipped())
    ring.cores.wait(scores)
    if none_skipped == 0:
        _hide_skipped(warp, scores, reader.stage)
    highest = _highest(warp, scores, reader.stage)
    stages.release_previous(reader, 1)
    _weigh(warp, state, scores, highest, reader.stage)


@T.macro
def _hide_skipped(warp: _Warp, scores: Buffer, stage: Expr) -> None:
    for octet in T.unroll(warp.keys // 8):
        for i in T.unroll(2):
            if warp.ring.is_skipped(stage, warp.part * warp.keys + tiles.own_column(octet, i)):
                for half in HALVES:
                    scores[register(half, octet, i)] = -INFINITY


@T.macro
def _highest(warp: _Warp, scores: Buffer, stage: Expr) -> Buffer:
    """A quad's maximum of it is that of the whole tile. After it, no warp reads the RoPE values."""
    highest = T.alloc_local((2,), T.float32)
    for half in HALVES:
        own = T.alloc_var(T.float32)
        own = -INFINITY
        for octet in T.unroll(warp.keys // 8):
            for i in T.unroll(2):
                own = T.max(own, scores[register(half, octet, i)])
        if warp.parts > 1:
            max_over_lanes(own, 4)
        highest[half] = own
    _exchange(warp, highest, stage)
    return highest


@T.macro
def _exchange(warp: _Warp, values: Buffer, stage: Expr) -> None:
    """A barrier. Each lane of a quad gets the `values` of one of the tile's parts."""
    if warp.parts > 1 and tiles.is_first_in_quad():
        for half in HALVES:
            warp.exchange[stage, warp.head(half), warp.part] = values[half]
    warp.ring.scorers.sync()
    if warp.parts > 1:
        for half in HALVES:
            values[half] = warp.exchange[stage, warp.head(half), panels.lane() % warp.parts]


@T.macro
def _weigh(warp: _Warp, state: Softmax, scores: Buffer, highest: Buffer, stage: Expr) -> None:
    ring = warp.ring
    rises = [softmax.would_rise(state, half, highest[half]) for half in HALVES]
    any_rises = materialize(T.any_sync(rises[0] | rises[1]))
    for half in HALVES:
        state.rescale[half] = 1
    if any_rises != 0:
        for half in HALVES:
            softmax.raise_row_max(state, half, highest[half], T.bool(True))
    for half in HALVES:
        if warp.part == 0:
            ring.factors[stage, warp.head(half)] = state.rescale[half]
        origin = materialize(rows.origin_of(state.row_max[half]))
        for octet in T.unroll(warp.keys // 8):
            for i in T.unroll(2):
                own = register(half, octet, i)
                scores[own] = T.exp2((scores[own] - origin) * state.scale)
                state.partial_sum[half] += scores[own]
    corner = ring.weights(stage).from_row(warp.first_head).within(warp.part * warp.keys)
    ring.cores.store_shared(corner, scores)


@T.macro
def _finish(
    warp: _Warp,
    state: Softmax,
    stage: Expr,
    items: Items,
    item: Expr,
    ends: rows.Rows,
    states: Buffer,
) -> None:
    """A split's output stays as it is, and its state is left for `merge.py`."""
    totals, heads = state.partial_sum, ends.statistics.shape[2]
    for half in HALVES:
        sum_over_lanes(totals[half], 4)
    _exchange(warp, totals, stage)
    query, split, group = map(materialize, items.decode(item))
    records = (warp.part == 0) & tiles.is_first_in_quad()
    for half in HALVES:
        sum_over_lanes(totals[half], warp.parts)
        head, factor = group * warp.ring.shape.heads + warp.head(half), T.alloc_var(T.float32)
        factor = 1
        if head < heads:
            if items.splits == 1:
                factor = rows.finish(ends, query, head, state.row_max[half], totals[half], records)
            elif records:
                states[query * heads + head, split, rows.PEAK] = state.row_max[half]
                states[query * heads + head, split, rows.TOTAL] = totals[half]
        if warp.part == 0:
            warp.ring.factors[stage, warp.head(half)] = factor
