"""What a CTA has: one query, its row of the workspace, and two stages for the tiles of its list.

There is no producer warp. Each warp gathers 16 keys of every tile with cp.async, and several CTAs
share an SM, so that one computes while another waits.
"""

from collections.abc import Callable
from dataclasses import dataclass

import tilelang.language as T

from cann_ops_tilelang._cuda import VECTOR, l2, panels, tiles
from cann_ops_tilelang._cuda.mma import WARP_ROWS, TensorCores
from cann_ops_tilelang._cuda.panels import PANEL, ROW_LANES, Tile
from cann_ops_tilelang._cuda.primitives import Buffer, Expr, lane_index, materialize, warp_index
from cann_ops_tilelang.attention.indexer_loss.sparse.cuda.plan import THREADS, TILE_KEYS, Form

WARPS = THREADS // 32
STAGES = 2
# The tile of the query's heads has the rows of a warpgroup's GEMM, however many exist.
HEAD_ROWS = WARPS * WARP_ROWS
# Eight threads copy a row together, and each such eight has this many consecutive rows of a tile.
_OWN_ROWS = TILE_KEYS * ROW_LANES // THREADS


@dataclass(frozen=True)
class Cta:
    form: Form
    cores: TensorCores
    query: Expr
    k: Buffer
    weights: Buffer
    # The workspace, and this CTA's row of it.
    slots: Buffer
    scores: Buffer
    row: Expr
    # Shared memory.
    q: Tile
    stages: Tile
    staged_slots: Buffer  # [2 * STAGES, TILE_KEYS]: a tile's slots come before its fetch starts

    def weight(self, head: Expr) -> Expr:
        """In FP32, and 0 past the last head."""
        exists = head < self.weights.shape[1]
        return T.if_then_else(exists, T.cast(self.weights[self.query, head], T.float32), 0.0)

    def tile(self, number: Expr) -> Tile:
        return self.stages.panel(number % STAGES * (self.form.columns // PANEL))

    def slot(self, number: Expr, key: Expr) -> Expr:
        """Of a key of a tile that is in use or about to be fetched. A skipped key has -1."""
        return self.staged_slots[number % (2 * STAGES), key]


def own_rows(tile: Tile) -> Tile:
    return tile.from_row(warp_index() * WARP_ROWS)


@T.macro
def over_cta(value: Expr, combine: Callable[[Expr, Expr], Expr]) -> Expr:
    """Every thread gets the result. It includes a barrier."""
    table, result = panels.table((WARPS,), value.dtype), T.alloc_var(value.dtype)
    result = value
    for distance in (1, 2, 4, 8, 16):
        result = combine(result, T.shfl_xor(result, distance))
    if lane_index() == 0:
        table[warp_index()] = result
    T.sync_threads()
    return materialize(combine(combine(table[0], table[1]), combine(table[2], table[3])))


@T.macro
def fetch_heads(cta: Cta, q: Buffer) -> None:
    """Start to copy them. Rows past the last head get zeros."""
    for first in T.unroll(0, HEAD_ROWS, THREADS // ROW_LANES):
        head, heads = materialize(first + T.get_thread_binding() // ROW_LANES), q.shape[1]
        _fetch_row(q, (cta.query, T.min(head, heads - 1)), cta.q, head, head < heads)


@T.macro
def _fetch_row(source: Buffer, index: tiles.Index, tile: Tile, row: Expr, exists: Expr) -> None:
    """A row of 32 columns is filled up with zeros."""
    dim, number = int(source.shape[-1]), T.get_thread_binding() % ROW_LANES
    for panel in T.unroll(max(dim // PANEL, 1)):
        start = *index, panel * PANEL + number * VECTOR % dim
        place = tile.panel(panel).vector(row, number), 0
        l2.fetch(source, start, tile.vectors, place, exists & (number * VECTOR < dim), None)


@dataclass(frozen=True)
class Walk:
    """One pass over the first `count` tiles of the list, whose fetches run `ahead` by so many."""

    cta: Cta
    count: Expr
    ahead: int


@T.macro
def start_walk(cta: Cta, count: Expr, ahead: int) -> Walk:
    """After it the first `ahead` tiles can be fetched. It ends with `await_fetches`."""
    walk = Walk(cta, count, ahead)
    for number in T.unroll(ahead):
        fetch_entries(walk, cta.slots, cta.staged_slots, number)
    await_fetches(cta)
    return walk


@T.macro
def fetch_tile(walk: Walk, number: Expr) -> None:
    """Start to copy this warp's keys of the next tile, if any. Skipped keys become zeros."""
    cta, slots = walk.cta, T.alloc_local((_OWN_ROWS,), T.int32)
    first_row = T.get_thread_binding() // ROW_LANES * _OWN_ROWS
    if number < walk.count:
        for i in T.vectorized(_OWN_ROWS):
            slots[i] = cta.slot(number, first_row + i)
        for i in T.unroll(_OWN_ROWS):
            _fetch_row(cta.k, (T.max(slots[i], 0),), cta.tile(number), first_row + i, slots[i] >= 0)
    fetch_entries(walk, cta.slots, cta.staged_slots, number + walk.ahead)


@T.macro
def fetch_entries(walk: Walk, source: Buffer, table: Buffer, number: Expr) -> None:
    """The same for their entries of the workspace. The tiles take the table's rows in turn."""
    first = warp_index() * WARP_ROWS + lane_index() * 4
    if (number < walk.count) & (lane_index() * 4 < WARP_ROWS):
        index, place = (walk.cta.row, number * TILE_KEYS + first), (number % table.shape[0], first)
        tiles.fetch_elements(source, index, table, place, 4, None)


@T.macro
def await_fetches(cta: Cta) -> None:
    """A barrier, after which the tensor cores see all that any thread has fetched or written."""
    T.ptx_commit_group()
    T.ptx_wait_group(0)
    cta.cores.fence()
    T.sync_threads()
