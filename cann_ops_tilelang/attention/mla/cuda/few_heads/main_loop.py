"""A CTA of two warps streams one query's keys past its heads, in tiles of 16.

    S = Q K^T        P = softmax(scale * S)        out^T = V^T P^T

With so few heads the gather from L2 is the limit, and next to it the bandwidth of shared memory. So
Q and O both stay in registers, and a key is read from shared memory once for each GEMM. Each warp
has half of the columns, of Q and of O. The two add up their partial scores, and both then compute
the same softmax:

    barrier                                       barrier
       |  start to copy   S0 = Q0 K0^T  -.     .->   |   P = softmax(S0 + S1)   O0^T += V0^T P^T
       |  the next tile                   >---<      |
       |  by cp.async     S1 = Q1 K1^T  -'     '->   |   P = softmax(S1 + S0)   O1^T += V1^T P^T
                          `qk.py`                                               `pv.py`

The CTAs are neither persistent nor warp-specialised. Four to six of them share an SM, so while one
waits for its keys, begins or ends, the others keep L2 busy. And the hardware deals out the queries,
which balances lists of different lengths.

A window, or entries that all queries list, have no path of their own. Neighbouring queries run at
the same time, and their gather is then fast enough to leave shared memory as the only limit.
"""

import functools

import tilelang.language as T

from cann_ops_tilelang._cuda import HOPPER, LOG2_E, mma, panels, softmax, tiles
from cann_ops_tilelang._cuda.barriers import Team
from cann_ops_tilelang._cuda.panels import PANEL, Tile
from cann_ops_tilelang._cuda.primitives import (
    ALL_BITS,
    Buffer,
    Expr,
    materialize,
    pdl_wait,
    sum_over_lanes,
    warp_index,
)
from cann_ops_tilelang._cuda.softmax import INFINITY, Softmax, max_or_zero
from cann_ops_tilelang.attention.mla.cuda import keys, row_stats, walk
from cann_ops_tilelang.attention.mla.cuda.few_heads import pv, qk, queries
from cann_ops_tilelang.attention.mla.cuda.few_heads.shape import (
    HALF_HEADS,
    KEYS,
    STAGES,
    THREADS,
    WARPS,
    ctas_per_sm,
)
from cann_ops_tilelang.attention.mla.cuda.keys import ALL_PANELS, Cache, TeamPanels
from cann_ops_tilelang.attention.mla.cuda.producer import Sources
from cann_ops_tilelang.attention.mla.cuda.row_stats import ROW_MAX, ROW_SUM, Results
from cann_ops_tilelang.attention.mla.cuda.walk import Walk

PRELUDE = queries.PRELUDE


@T.macro
def run(sources: Sources, results: Results, rows: int, cta: Expr) -> None:
    """A CTA has one work item: up to `rows` heads, and every `splits`-th tile of their lists."""
    T.annotate_min_blocks_per_sm(ctas_per_sm(rows))
    query, split, _ = map(materialize, sources.items.decode(cta))
    cache, halves, columns = sources.cache, rows // HALF_HEADS, TeamPanels(warp_index(), WARPS)
    stages, stage_panels = panels.allocate(KEYS, STAGES * cache.dim), cache.dim // PANEL
    exchange = panels.table((halves, THREADS, qk.OWN_KEYS), T.float32)
    tile_walk = walk.allocate(sources.lists, sources.items.splits, Team(THREADS, 1, 0))
    state, output = softmax.start(results.params.scale * LOG2_E), pv.allocate(halves, columns)
    pdl_wait(HOPPER)

    walk.begin(tile_walk, query, split)
    walk.prefetch_lists(tile_walk, query)
    exists = T.alloc_var(T.uint32, init=_fetch(cache, _locate(sources, tile_walk), stages))
    q = queries.load(sources.q, query, halves, columns)
    stage, has_tile = T.alloc_var(T.int32, init=0), T.alloc_var(T.int32, init=1)
    while has_tile != 0:
        tile = stages.panel(materialize(stage * stage_panels))
        stage ^= 1
        walk.skip_empty_tiles(tile_walk)
        has_tile = T.cast(tile_walk.has_tile, T.int32)
        place = _locate(sources, tile_walk)
        # After this barrier the tile has landed, and neither warp still reads the other stage.
        T.ptx_wait_group(0)
        T.sync_threads()
        # Past the last tile it copies zeros, which keeps a branch out of every turn.
        next_exists = _fetch(cache, place, stages.panel(stage * stage_panels))
        scores = qk.scores(q, cache, tile, exchange)
        values = pv.read_ahead(output, tile)
        _update_softmax(state, scores, exists, output)
        pv.add(output, scores, tile, values)
        exists = next_exists
    T.ptx_wait_group(0)
    # The other warp's zeros may still be on their way to `stage`, but not to the one before.
    _finish(sources, results, state, output, stages.panel((stage ^ 1) * stage_panels), query, split)


@T.macro
def _locate(sources: Sources, tile_walk: Walk) -> Buffer:
    """Find where key `lane % 16` of the walk's tile lies, and move on to the next tile."""
    place = T.alloc_local((2,), T.uint64)
    keys.locate(sources.cache, tile_walk.slot(sources.lists.first), place)
    if sources.extra_cache is not None and sources.lists.extra is not None:
        in_extra = T.alloc_local((2,), T.uint64)
        keys.locate(sources.extra_cache, tile_walk.slot(sources.lists.extra), in_extra)
        for i in T.unroll(2):
            place[i] = T.Select(tile_walk.is_in_first, place[i], in_extra[i])
    walk.advance(tile_walk)
    return place


@T.macro
def _fetch(cache: Cache, place: Buffer, tile: Tile) -> Expr:
    """Start to copy the located keys. Returns a bit for each lane whose key exists."""
    rows = KEYS // WARPS
    keys.fetch_located(cache, place, tile, warp_index() * rows, rows, ALL_PANELS)
    T.ptx_commit_group()
    return materialize(T.cast(T.ballot(keys.exists_at(place[0])), T.uint32))


@T.macro
def _update_softmax(state: Softmax, scores: Buffer, exists: Expr, output: pv.Output) -> None:
    """Turn a tile's scores into probabilities. Most tiles skip no key and raise no maximum."""
    if exists != ALL_BITS:
        for n in T.unroll(qk.OWN_KEYS):
            if exists >> T.cast(qk.own_key(n), T.uint32) & 1 == 0:
                for half in output.halves:
                    scores[half, n] = -INFINITY
    highest = [
        materialize(functools.reduce(T.max, [scores[half, n] for n in range(qk.OWN_KEYS)]))
        for half in output.halves
    ]
    rises = [softmax.would_rise(state, half, highest[half]) for half in output.halves]
    if T.any_sync(rises[0] | rises[-1]) != 0:
        for half in output.halves:
            softmax.raise_row_max(state, half, highest[half], T.bool(True))
            pv.rescale(output, half, state.rescale[half])
    for half in output.halves:
        origin = materialize(max_or_zero(state.row_max[half]))
        for n in T.unroll(qk.OWN_KEYS):
            scores[half, n] = T.exp2((scores[half, n] - origin) * state.scale)
            state.partial_sum[half] += scores[half, n]


@T.macro
def _finish(
    sources: Sources,
    results: Results,
    state: Softmax,
    output: pv.Output,
    stage: Tile,
    query: Expr,
    split: Expr,
) -> None:
    """Write the output and the statistics. Those of a split are left for `combine.py`."""
    row_max, row_sum, heads = state.row_max, state.partial_sum, results.out.shape[1]
    is_writer = (warp_index() == 0) & tiles.is_first_in_quad()
    for half in output.halves:
        sum_over_lanes(row_sum[half], 4)
        head, factor = mma.own_row(half), T.alloc_var(T.float32)
        factor = 1
        if head < heads:
            if sources.items.splits == 1:
                factor = row_stats.finish(
                    results.params, query, head, row_max[half], row_sum[half], is_writer
                )
            elif is_writer:
                results.partial_stats[query * heads + head, split, ROW_MAX] = row_max[half]
                results.partial_stats[query * heads + head, split, ROW_SUM] = row_sum[half]
        if sources.cache.format.uses_kv_scale:
            factor *= sources.cache.scale
        pv.rescale(output, half, factor)
    if sources.items.splits == 1:
        pv.write(output, stage, results.out, query)
    else:
        pv.write_split(output, results.partial_out, query * heads, heads, split)
