"""The shortlists of the long rows that `filter` does not take, in one launch.

    estimates[m, c]      = estimate(m, the key of column c)
    shortlists[m]        = the low 16 bits of each column c that `stored_lists` finds, in order
    container_ends[m, s] = the number of those c with c >> 16 <= s

Like `long_rows`, it is persistent, and loops over rounds of as many rows as the workspace holds.
In a round's first phase, `tile_scheduler` spreads the tiles of the row groups over all CTAs, so a
decoding step reads its keys at the speed of memory. In the second, a CTA takes a row at a time.

    tile t + 2   block table --> the keys' page
    tile t + 1   global -cp.async-> shared
    tile t       shared -ldmatrix-> registers -GEMM with the group's summed queries-> store
"""

import tilelang.language as T

from cann_ops_tilelang._cuda import VECTOR, hoisting, l2, overlay, tiles
from cann_ops_tilelang._cuda.barriers import join_team
from cann_ops_tilelang._cuda.primitives import Buffer, Expr, materialize, pdl_wait
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang.attention.hisa.contract import Settings
from cann_ops_tilelang.attention.hisa.cuda import long_rounds, row_table
from cann_ops_tilelang.attention.hisa.cuda.candidates import (
    estimates,
    gather,
    storage,
    stored_lists,
    thresholds,
)
from cann_ops_tilelang.attention.hisa.cuda.candidates.shapes import (
    GROUP_ROWS,
    STEP_ROWS,
    cta_threads,
    list_capacity,
)
from cann_ops_tilelang.attention.hisa.cuda.candidates.storage import StoredEstimates
from cann_ops_tilelang.attention.hisa.cuda.keys import Keys, Storage
from cann_ops_tilelang.attention.hisa.cuda.row_table import Rounds, Share
from cann_ops_tilelang.attention.hisa.cuda.score import dots, tile_scheduler
from cann_ops_tilelang.attention.hisa.cuda.shapes import LONG_STAGE, TABLE_LINES, TILE
from cann_ops_tilelang.attention.hisa.cuda.window import load_window

_PRELUDE = gather.PRELUDE + estimates.PRELUDE + thresholds.PRELUDE + hoisting.PRELUDE


def stored_rows_program(dim: int, keys: Storage, settings: Settings, arch: str) -> Program:
    """Without pages, `block_table` is not read."""
    table_rows, chunk_rows, containers = T.dynamic("table_rows, chunk_rows, containers")
    estimate_tiles = T.dynamic("estimate_tiles")
    requests, table_width, counter_count = T.dynamic("requests, table_width, counter_count")
    values_type, scales_type = keys.parameters()
    threads = cta_threads(arch)

    @overlay.enabled
    @T.prim_func
    def hisa_stored_rows(
        summed_queries: T.Tensor((chunk_rows, dim), T.float8_e4m3fn),
        k: values_type(),
        k_scale: scales_type(),
        block_table: T.Tensor((requests, table_width), T.int32),
        ctas: T.int32,
        table: T.Tensor((TABLE_LINES, table_rows), T.int32),
        rows: T.int32,
        group_rows: T.int32,
        counters: T.Tensor((1, counter_count), T.int32),
        capacity: T.int32,
        stored_estimates: T.Tensor((estimate_tiles, TILE), T.uint16),
        shortlists: T.Tensor((chunk_rows, list_capacity(settings.candidates)), T.uint16),
        container_ends: T.Tensor((chunk_rows, containers), T.int32),
    ) -> None:
        with T.Kernel(ctas, threads=threads, prelude=_PRELUDE):
            T.annotate_min_blocks_per_sm(1)
            next_row = T.alloc_var(T.int32)
            rounds = Rounds(rows, LONG_STAGE, None, capacity, None, group_rows)
            stored = StoredEstimates(stored_estimates, capacity, settings.candidates)
            tickets = long_rounds.allocate(table, rounds, ctas, counters)
            pdl_wait(arch)
            has_rows = long_rounds.has_rows(tickets)
            while has_rows:
                hoisting.stop()
                long_rounds.draw(tickets)
                if not tickets.has_work:
                    break
                share = long_rounds.load_share(tickets)
                if materialize(tickets.scores):
                    with overlay.phase():
                        gatherer = gather.allocate(Keys(k, k_scale), block_table, dim, threads)
                        _store(stored, summed_queries, gatherer, tickets, share, arch)
                else:
                    with overlay.phase():
                        next_row = share.round.first + share.index
                        while next_row < share.round.end:
                            row = materialize(next_row)
                            window = load_window(table, row, settings)
                            unlisted = table[row_table.LISTED_FROM, row] < 0
                            if materialize(unlisted and window.is_long(settings.exact_keys)):
                                own = stored_lists.locate(stored, share.round, row, window)
                                _write_list(shortlists, container_ends, row, own, threads)
                            next_row += ctas
                long_rounds.finish(tickets)

    return hisa_stored_rows


@T.macro
def _store(
    stored: StoredEstimates,
    summed_queries: Buffer,
    gatherer: gather.Gatherer,
    tickets: long_rounds.Tickets,
    share: Share,
    arch: str,
) -> None:
    """The teams take a work item's tiles in turn."""
    threads = cta_threads(arch)
    summed = tiles.operand(1, GROUP_ROWS, int(summed_queries.shape[1]), T.float8_e4m3fn)
    accumulators = [tiles.accumulator(threads // 2, GROUP_ROWS) for _ in range(2)]
    tile, next_scale = T.alloc_var(T.int32), T.alloc_var(T.float32)
    team = join_team(TILE, threads // TILE)

    work = tile_scheduler.assign(tickets.table, tickets.rounds, share)
    while work.has_work:
        item = tile_scheduler.next_item(work, STEP_ROWS)
        estimates.fetch_summed(summed, summed_queries, item.first_row, item.rows)
        # The keys of a row group that is at most half full are taken to be read only once.
        policy = materialize(l2.policy(2 * item.rows <= GROUP_ROWS))
        tile = item.first_tile + team.index
        _look_up(gatherer, item, tile * TILE + team.thread)
        next_scale = gather.fetch(gatherer, policy)
        T.ptx_commit_group()
        _look_up(gatherer, item, tile * TILE + threads + team.thread)
        T.ptx_wait_group(1)
        tiles.fence_and_sync(arch)

        while tile < item.end_tile:
            tile += team.count
            dots.load_slabs(gatherer.slabs, gatherer.staged)
            scales = estimates.quad_scales(next_scale)
            if tile < item.end_tile:
                next_scale = gather.fetch(gatherer, policy)
                _look_up(gatherer, item, tile * TILE + threads + team.thread)
            dots.start_gemms(gatherer.slabs, summed, 0, accumulators, arch)
            tiles.finish_gemms(arch, *accumulators)
            storage.store_tile(stored, accumulators, scales, work.round, item, tile - team.count)
        T.ptx_wait_group(0)  # for a team that had no tile


def _look_up(gatherer: gather.Gatherer, item: tile_scheduler.WorkItem, column: Expr) -> None:
    gather.look_up(gatherer, item.origin, column if gatherer.keys.paged else item.origin + column)


@T.macro
def _write_list(
    shortlists: Buffer,
    container_ends: Buffer,
    row: Expr,
    source: stored_lists.StoredRow,
    threads: int,
) -> None:
    listed = T.alloc_shared((shortlists.shape[1],), T.uint16)
    length, vector, sparse = T.alloc_var(T.int32), T.alloc_var(T.int32), T.alloc_var(T.bool)
    listing = stored_lists.Listing(source.begin, source.end, listed, 0, (container_ends, row))
    length = 0
    sparse = True
    while length < source.stored.candidates or length > listed.shape[0]:
        stored_lists.find(length, source, listing, sparse, threads)
        sparse = False
    vector = T.get_thread_binding()
    while vector * VECTOR < length:
        own = materialize(vector)
        for i in T.vectorized(VECTOR):
            shortlists[row, own * VECTOR + i] = listed[own * VECTOR + i]
        vector += threads
