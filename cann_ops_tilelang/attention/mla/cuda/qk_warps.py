"""The forward pass's four QK warps, which hold the queries and run the online softmax.

    S = Q K^T        P = exp2((S - row_max) * scale * LOG2_E)        row_sum += sum(P)

With 64 heads each warp has 16. With fewer, the warps that have the same heads divide a tile's keys
into *parts*. Beside `P`, they leave in each stage a factor for each head's output so far. That is
the rescale for a new `row_max`, or at the end of a work item the factor that normalises.
"""

from dataclasses import dataclass

import tilelang.language as T

from cann_ops_tilelang._cuda import LOG2_E, hoisting, mma, panels, softmax, tiles
from cann_ops_tilelang._cuda.mma import WARP_ROWS
from cann_ops_tilelang._cuda.panels import PANEL, Tile
from cann_ops_tilelang._cuda.primitives import (
    Buffer,
    Expr,
    materialize,
    max_over_lanes,
    sum_over_lanes,
    warp_index,
)
from cann_ops_tilelang._cuda.softmax import INFINITY, Softmax, max_or_zero
from cann_ops_tilelang._cuda.tiles import HALVES, register
from cann_ops_tilelang.attention.mla.cuda import row_stats
from cann_ops_tilelang.attention.mla.cuda.consumer import (
    Consumer,
    advance,
    release,
    release_previous,
    start_consumer,
)
from cann_ops_tilelang.attention.mla.cuda.row_stats import ROW_MAX, ROW_SUM, Results
from cann_ops_tilelang.attention.mla.cuda.stages import KEYS, QK_THREADS, Ring, WorkItems
from cann_ops_tilelang.attention.mla.formats import LATENT_DIM

# WGMMA can't use a thread's first 24 registers, so beside the scores there are registers for this
# many of a query's columns. The other columns take the last 10 KiB of shared memory.
_WGMMA_REGISTER_COLUMNS = 496


@dataclass(frozen=True)
class _Warp:
    ring: Ring
    exchange: Buffer  # shared memory through which the warps with the same heads reduce a row

    @property
    def parts(self) -> int:
        return QK_THREADS // 32 // self.ring.shape.head_blocks

    @property
    def keys(self) -> int:
        return self.ring.shape.keys // self.parts

    @property
    def part(self) -> Expr:
        return warp_index() % 4 // self.ring.shape.head_blocks

    @property
    def first_head(self) -> Expr:
        return warp_index() % self.ring.shape.head_blocks * WARP_ROWS

    def head(self, half: Expr) -> Expr:
        return self.first_head + mma.own_row(half)


@dataclass(frozen=True)
class _Head:
    """A quad's two heads are finished side by side, the first by its even lanes."""

    query: Expr
    split: Expr
    number: Expr
    exists: Expr


@dataclass(frozen=True)
class _Queries:
    registers: Buffer
    rest: Tile | None  # the other columns, transposed, because they would not fill their panels

    @property
    def register_columns(self) -> int:
        return 2 * int(self.registers.shape[0])

    def operands(self, rest_first: bool) -> list[tuple[Buffer | Tile, int, int]]:
        """For each GEMM of a tile: its part of the queries, with its first column and its width."""
        held = self.register_columns
        of_registers: list[tuple[Buffer | Tile, int, int]] = [(self.registers, 0, held)]
        if self.rest is None:
            return of_registers
        # A view of the keys that starts inside a panel must end in it.
        spans = (held, LATENT_DIM), (LATENT_DIM, held + self.rest.rows)
        of_rest = [(self.rest.from_row(a - held), a, b - a) for a, b in spans if b > a]
        return [*of_rest, *of_registers] if rest_first else [*of_registers, *of_rest]


@T.macro
def run(ring: Ring, items: WorkItems, results: Results, dim: int) -> None:
    params = results.params
    warp = _Warp(ring, panels.table((ring.shape.stages, ring.shape.heads, 4), T.float32))
    queries, item = _allocate_queries(ring, dim), T.alloc_var(T.int32)
    row_stats.prefetch_sinks(params)
    consumer = start_consumer(ring)
    while consumer.step < items.count:
        hoisting.stop()
        item = consumer.step
        # This read is hidden behind those of the queries.
        head = _own_head(warp, items, item)
        sink = row_stats.read_sink(params, T.min(head.number, items.heads - 1))
        _load_queries(warp, queries, ring.tile(consumer.stage))
        state = softmax.start(params.scale * LOG2_E)
        advance(consumer, hold=False)
        if ring.ping_pong:
            # Every warp must have written `queries.rest`. An mbarrier's wait does not ensure that.
            ring.qk_barrier.sync()
        while consumer.step == KEYS:
            _score(warp, queries, state, consumer)
            advance(consumer, hold=True)
        for team in tuple(range(ring.teams)):
            release_previous(consumer, team)
        _finish(warp, state, consumer.stage, items, item, sink, results)
    release(consumer)


def _allocate_queries(ring: Ring, dim: int) -> _Queries:
    if not ring.shape.uses_wgmma:
        return _Queries(T.alloc_local((dim // 2,), T.bfloat16), None)
    rest = panels.allocate(dim - _WGMMA_REGISTER_COLUMNS, PANEL).transpose()
    return _Queries(T.alloc_local((_WGMMA_REGISTER_COLUMNS // 2,), T.bfloat16), rest)


@T.macro
def _load_queries(warp: _Warp, queries: _Queries, tile: Tile) -> None:
    """Move them out of their stage, which can then take keys."""
    source = tile.from_row(warp.first_head)
    if queries.rest is not None:
        mma.transpose(source, queries.register_columns, queries.rest.within(warp.first_head))
    mma.ldmatrix_a(source, queries.registers)


@T.macro
def _score(warp: _Warp, queries: _Queries, state: Softmax, consumer: Consumer) -> None:
    """Turn a tile of keys into probabilities.

    With `Ring.ping_pong`, one PV team gets the previous stage when these GEMMs have been issued,
    and the other when they are complete. Both teams' GEMMs then run during this softmax.
    """
    ring, scores = warp.ring, T.alloc_local((warp.keys // 2,), T.float32)
    keys = ring.tile(consumer.stage).from_row(warp.part * warp.keys)
    # If the short GEMMs came last, that of the first PV team would get in before them.
    for n, (a, first, depth) in enumerate(queries.operands(rest_first=ring.ping_pong)):
        ring.cores.gemm(a, keys.from_column(first), scores, depth, add=n > 0)
    release_previous(consumer, 0)
    ring.cores.wait(scores)
    release_previous(consumer, 1)
    if consumer.any_skipped:
        _mask_skipped(warp, scores, consumer.stage)
    tile_max = _tile_max(warp, scores, consumer.stage)
    _update_softmax(warp, state, scores, tile_max, consumer.stage)


@T.macro
def _mask_skipped(warp: _Warp, scores: Buffer, stage: Expr) -> None:
    for first in tuple(range(0, warp.keys, 32)):
        key = warp.part * warp.keys + first + tiles.own_column(0)
        exists = materialize(warp.ring.exists[stage, key // 32] >> T.cast(key % 32, T.uint32))
        for octet in tuple(range(min(warp.keys, 32) // 8)):
            for i in (0, 1):
                if exists & T.uint32(1 << (8 * octet + i)) == 0:
                    for half in HALVES:
                        scores[register(half, first // 8 + octet, i)] = -INFINITY


@T.macro
def _tile_max(warp: _Warp, scores: Buffer, stage: Expr) -> Buffer:
    """For each of a thread's two rows, a value whose maximum over the quad is that of the tile.

    It includes a barrier, after which no QK warp still reads the stage's RoPE values.
    """
    tile_max = T.alloc_local((2,), T.float32)
    for half in HALVES:
        own = T.alloc_var(T.float32)
        own = -INFINITY
        for octet in T.unroll(warp.keys // 8):
            for i in T.unroll(2):
                own = T.max(own, scores[register(half, octet, i)])
        if warp.parts > 1:
            max_over_lanes(own, 4)
        tile_max[half] = own
    _exchange(warp, tile_max, stage)
    return tile_max


@T.macro
def _exchange(warp: _Warp, values: Buffer, stage: Expr) -> None:
    """Synchronise the QK warps. If a tile has parts, each lane of a quad gets one's `values`."""
    if warp.parts > 1 and tiles.is_first_in_quad():
        for half in HALVES:
            warp.exchange[stage, warp.head(half), warp.part] = values[half]
    warp.ring.qk_barrier.sync()
    if warp.parts > 1:
        for half in HALVES:
            values[half] = warp.exchange[stage, warp.head(half), panels.lane() % warp.parts]


@T.macro
def _update_softmax(
    warp: _Warp, state: Softmax, scores: Buffer, tile_max: Buffer, stage: Expr
) -> None:
    """Take a tile into the online softmax, and leave its probabilities and rescale in the stage."""
    ring = warp.ring
    rises = [softmax.would_rise(state, half, tile_max[half]) for half in HALVES]
    any_rises = materialize(T.any_sync(rises[0] | rises[1]))
    for half in HALVES:
        state.rescale[half] = 1
    if any_rises != 0:
        for half in HALVES:
            is_first = materialize(state.row_max[half]) == -INFINITY
            softmax.raise_row_max(state, half, tile_max[half], T.bool(True))
            # The output is still zero, so the PV warps need not multiply it.
            state.rescale[half] = T.Select(is_first, 1.0, state.rescale[half])
    for half in HALVES:
        if warp.part == 0:
            ring.rescale[stage, warp.head(half)] = state.rescale[half]
        origin = materialize(max_or_zero(state.row_max[half]))
        for octet in T.unroll(warp.keys // 8):
            for i in T.unroll(2):
                own = register(half, octet, i)
                scores[own] = T.exp2((scores[own] - origin) * state.scale)
                state.partial_sum[half] += scores[own]
    corner = ring.probabilities(stage).from_row(warp.first_head).within(warp.part * warp.keys)
    ring.cores.store_shared(corner, scores)


def _own_head(warp: _Warp, items: WorkItems, item: Expr) -> _Head:
    query, split, group = items.decode(item)
    first_head, end_head = items.heads_of(group)
    number = materialize(first_head + warp.head(panels.lane() % 2))
    return _Head(query, split, number, number < end_head)


@T.macro
def _finish(
    warp: _Warp,
    state: Softmax,
    stage: Expr,
    items: WorkItems,
    item: Expr,
    sink: Expr,
    results: Results,
) -> None:
    """Write a work item's statistics, and leave the factor that normalises its output in `stage`.

    For a split that factor is 1, and the statistics go to `combine.py`.
    """
    head, params, partial_stats = (
        _own_head(warp, items, item),
        results.params,
        results.partial_stats,
    )
    sums, own_half = state.partial_sum, panels.lane() % 2
    for half in HALVES:
        sum_over_lanes(sums[half], 4)
    if warp.parts > 1:
        _exchange(warp, sums, stage)
        for half in HALVES:
            sum_over_lanes(sums[half], warp.parts)
    row_max, row_sum = (
        materialize(T.Select(own_half == 0, x[0], x[1])) for x in (state.row_max, sums)
    )
    is_writer, factor = (warp.part == 0) & (panels.lane() % 4 < 2), T.alloc_var(T.float32)
    factor = 1
    if is_writer & head.exists:
        if items.splits == 1:
            factor = row_stats.finish(params, head.query, head.number, row_max, row_sum, True, sink)
        else:
            row = head.query * items.heads + head.number
            partial_stats[row, head.split, ROW_MAX] = row_max
            partial_stats[row, head.split, ROW_SUM] = row_sum
    if is_writer:
        warp.ring.rescale[stage, warp.head(own_half)] = factor
