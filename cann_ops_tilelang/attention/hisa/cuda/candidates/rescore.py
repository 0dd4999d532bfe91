"""Scores the shortlist of each long row, and picks from it.

    rescored[e] = score(m, n), estimate(m, n)    for the key n of each entry e of row m's shortlist
    out[m]      = the best entries by their scores, among the best by their estimates

The CTAs take the rows in turn. With few rows, each is split over several CTAs, and the last of them
to finish picks. A shortlist has no room for its estimates, so they are computed again.
Each warp has four sets of 32 entries under way:

    step i + 3   shortlist --> the key's position
    step i + 2   block table --> its page
    step i + 1   global -cp.async-> shared
    step i       shared -ldmatrix-> registers -GEMM-> weigh heads -> store

Every row reads other keys, so L2's bandwidth bounds the kernel.
"""

from dataclasses import dataclass
from functools import partial

import tilelang.language as T

from cann_ops_tilelang._cuda import hoisting, tiles
from cann_ops_tilelang._cuda.barriers import join_team
from cann_ops_tilelang._cuda.primitives import (
    Buffer,
    Expr,
    lane_index,
    materialize,
    pdl_wait,
    search,
)
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang.attention.hisa.contract import Settings
from cann_ops_tilelang.attention.hisa.cuda import row_table
from cann_ops_tilelang.attention.hisa.cuda.candidates import gather, picks
from cann_ops_tilelang.attention.hisa.cuda.candidates.shapes import (
    CONTAINER_BITS,
    ESTIMATE,
    FIELDS,
    RESCORE_THREADS,
    SCORE,
    cta_threads,
    list_capacity,
)
from cann_ops_tilelang.attention.hisa.cuda.keys import Keys, Storage
from cann_ops_tilelang.attention.hisa.cuda.score import dots
from cann_ops_tilelang.attention.hisa.cuda.select.output import Output
from cann_ops_tilelang.attention.hisa.cuda.shapes import (
    COUNTER_STRIDE,
    TABLE_LINES,
    TICKET_COUNTERS,
    TILE,
)
from cann_ops_tilelang.attention.hisa.cuda.window import Window, load_window

_PRELUDE = gather.PRELUDE + picks.PRELUDE
_NO_ROW = 2**30


@dataclass(frozen=True)
class _Shortlist:
    """One row's. `filter` counts positions from the first key, and `stored_rows` from column 0."""

    entries: Buffer
    container_ends: Buffer
    row: Expr
    request: Expr
    origin: Expr  # the key at position 0
    origin_column: Expr
    first_container: Expr
    containers: Expr
    length: Expr


@dataclass(frozen=True)
class _Scorer:
    gatherer: gather.Gatherer
    queries: Buffer
    summed: Buffer  # eight copies, so that every lane of a quad gets its keys' estimates
    head_weights: Buffer
    exchange: dots.Exchange | None
    arch: str


def rescore_program(
    heads: int, dim: int, storage: Storage, settings: Settings, slots: bool, arch: str
) -> Program:
    """The grid is `row_ctas` by `splits`. With splits, `row_ctas` must be `rows`."""
    all_rows, all_queries, table_rows = T.dynamic("all_rows, all_queries, table_rows")
    chunk_rows, containers, row_ctas = T.dynamic("chunk_rows, containers, row_ctas")
    requests, table_width, counter_count = T.dynamic("requests, table_width, counter_count")
    values_type, scales_type = storage.parameters()
    capacity = list_capacity(settings.candidates)

    @T.prim_func
    def hisa_rescore(
        out: T.Tensor((all_rows, settings.topk_tokens), T.int32),
        first_out_row: T.int32,
        q: T.Tensor((all_queries, heads, dim), T.float8_e4m3fn),
        weights: T.Tensor((all_queries, heads), T.float32),
        first_row: T.int32,
        summed_queries: T.Tensor((chunk_rows, dim), T.float8_e4m3fn),
        k: values_type(),
        k_scale: scales_type(),
        block_table: T.Tensor((requests, table_width), T.int32),
        table: T.Tensor((TABLE_LINES, table_rows), T.int32),
        rows: T.int32,
        shortlists: T.Tensor((chunk_rows, capacity), T.uint16),
        container_ends: T.Tensor((chunk_rows, containers), T.int32),
        rescored: T.Tensor((row_ctas, len(FIELDS), capacity), T.float32),
        splits: T.int32,
        counters: T.Tensor((1, counter_count), T.int32),
    ) -> None:
        with T.Kernel(row_ctas, splits, threads=RESCORE_THREADS, prelude=_PRELUDE) as (cta, split):
            T.annotate_min_blocks_per_sm(cta_threads(arch) // RESCORE_THREADS)
            scorer = _allocate(Keys(k, k_scale), block_table, heads, dim, arch)
            next_row = T.alloc_var(T.int32)

            pdl_wait(arch)
            next_row = _next_long_row(table, settings, rows, cta, row_ctas)
            while next_row < rows:
                hoisting.stop()
                row = materialize(next_row)
                _fetch_query(scorer, q, weights, first_row + row, summed_queries, row)
                window = load_window(table, row, settings)
                shortlist = _load_shortlist(shortlists, container_ends, table, row, window)
                next_row = _next_long_row(table, settings, rows, row + row_ctas, row_ctas)
                share = materialize(T.truncdiv(shortlist.length // TILE + splits, splits) * TILE)
                end = materialize(T.min((split + 1) * share, shortlist.length))
                _score(rescored, cta, scorer, shortlist, materialize(split * share), end)
                if _is_last_split(counters, row, splits):
                    output = Output(
                        out=out,
                        out_row=first_out_row + row,
                        window=window,
                        table=table,
                        row=row,
                        chosen=table,  # it is not read
                        block_table=block_table if slots else None,
                        pages=k.shape[0],
                    )
                    column_of = partial(_column_of, shortlist)
                    picks.write(
                        output,
                        lambda field, entry: rescored[cta, field, entry],
                        shortlist.length,
                        column_of,
                        RESCORE_THREADS,
                    )

    return hisa_rescore


@T.macro
def _allocate(keys: Keys, block_table: Buffer, heads: int, dim: int, arch: str) -> _Scorer:
    gatherer = gather.allocate(keys, block_table, dim, RESCORE_THREADS)
    queries = tiles.operand(1, heads, dim, T.float8_e4m3fn)
    summed = tiles.operand(1, 8, dim, T.float8_e4m3fn)
    head_weights = T.alloc_shared((1, heads), T.float32)
    exchange = dots.allocate_exchange(RESCORE_THREADS, 2, arch)
    return _Scorer(gatherer, queries, summed, head_weights, exchange, arch)


@T.macro
def _next_long_row(
    table: Buffer, settings: Settings, rows: Expr, first: Expr, stride: Expr
) -> Expr:
    """Among `first`, `first + stride` and so on. A warp tries 32 at a time."""
    row, found = T.alloc_var(T.int32), T.alloc_var(T.int32)
    row = first + lane_index() * stride
    found = _NO_ROW
    while found == _NO_ROW:
        window = load_window(table, materialize(T.min(row, rows - 1)), settings)
        stops = row >= rows or window.is_long(settings.exact_keys)
        found = T.warp_reduce_min(T.Select(stops, row, _NO_ROW))
        row += 32 * stride
    return found


@T.macro
def _load_shortlist(
    entries: Buffer, container_ends: Buffer, table: Buffer, row: Expr, window: Window
) -> _Shortlist:
    column_zero = materialize(window.start - window.first_column + table[row_table.SHIFT, row])
    origin = materialize(T.Select(table[row_table.LISTED_FROM, row] >= 0, 0, column_zero))
    origin_column = materialize(origin - column_zero)
    first_container = materialize(window.first_column - origin_column >> CONTAINER_BITS)
    last_container = materialize(window.end_column - 1 - origin_column >> CONTAINER_BITS)
    return _Shortlist(
        entries=entries,
        container_ends=container_ends,
        row=row,
        request=materialize(table[row_table.SOURCE, row]),
        origin=origin,
        origin_column=origin_column,
        first_container=first_container,
        containers=last_container - first_container + 1,
        length=materialize(container_ends[row, last_container]),
    )


@T.macro
def _fetch_query(
    scorer: _Scorer, q: Buffer, weights: Buffer, row: Expr, summed_queries: Buffer, summed_row: Expr
) -> None:
    heads, across = int(q.shape[1]), int(q.shape[2]) // 16
    thread = T.get_thread_binding()
    column = thread % across * 16
    for first in tuple(range(0, heads, RESCORE_THREADS // across)):
        head = first + thread // across
        if head < heads:
            place = 0, head, column
            tiles.fetch_elements(q, (row, head, column), scorer.queries, place, 16, None)
    if thread < 8 * across:
        place = 0, thread // across, column
        tiles.fetch_elements(summed_queries, (summed_row, column), scorer.summed, place, 16, None)
    if thread * 4 < heads:
        first_head = thread * 4
        tiles.fetch_elements(
            weights, (row, first_head), scorer.head_weights, (0, first_head), 4, None
        )
    T.ptx_commit_group()


@T.macro
def _score(
    rescored: Buffer, index: Expr, scorer: _Scorer, shortlist: _Shortlist, begin: Expr, end: Expr
) -> None:
    """Fill in the entries from `begin` to `end`, and up to the end of that tile."""
    gatherer, arch, threads = scorer.gatherer, scorer.arch, RESCORE_THREADS
    heads = int(scorer.head_weights.shape[1])
    accumulators = [tiles.accumulator(threads // 2, heads) for _ in range(2)]
    summed_accumulators = [tiles.accumulator(threads // 2, 8) for _ in range(2)]
    sums, slab_sums = T.alloc_local((2, 2), T.float32), T.alloc_local((1, 2), T.float32)
    dot = T.alloc_var(T.float32)
    first, low_bits, container, container_end = (T.alloc_var(T.int32) for _ in range(4))
    next_scale = T.alloc_var(T.float32)
    team, thread = join_team(TILE, threads // TILE), T.get_thread_binding()
    look_up, read = partial(_look_up, gatherer, shortlist), partial(_read_entry, shortlist)

    container = shortlist.first_container
    container_end = shortlist.container_ends[shortlist.row, container]
    read(begin + thread, low_bits, container, container_end)
    look_up(container, low_bits)
    read(begin + thread + threads, low_bits, container, container_end)
    next_scale = gather.fetch(gatherer)
    T.ptx_commit_group()
    look_up(container, low_bits)
    read(begin + thread + 2 * threads, low_bits, container, container_end)
    T.ptx_wait_group(1)
    tiles.fence_and_sync(arch)

    first = begin + team.index * TILE
    while first < end:
        entry = materialize(first + team.thread)
        first += threads
        dots.load_slabs(gatherer.slabs, gatherer.staged)
        scale = materialize(next_scale)
        if first < end:
            next_scale = gather.fetch(gatherer)
            look_up(container, low_bits)
            read(entry + 3 * threads, low_bits, container, container_end)
        # A slab at a time: with both, the loads that are under way would be spilled, and awaited.
        for number, slab in enumerate(gatherer.slabs):
            summed_dots, accumulator = summed_accumulators[number], accumulators[number]
            dots.start_gemms([slab], scorer.summed, 0, [summed_dots], arch)
            dots.start_gemms([slab], scorer.queries, 0, [accumulator], arch)
            tiles.finish_gemms(arch, summed_dots, accumulator)
            if number == 0 or thread % 4 >= 2:
                # Every thread has its own element in the register of this one.
                dot = T.Select(thread % 2 == 0, summed_dots[0, 0], summed_dots[8, 0])
            dots.weigh_heads(slab_sums, [accumulator], (scorer.head_weights, 0), heads, 0)
            for key in T.unroll(2):
                sums[number, key] = slab_sums[0, key]
        rescored[index, ESTIMATE, entry] = T.cast(T.cast(dot * scale, T.bfloat16), T.float32)
        rescored[index, SCORE, entry] = dots.sum_over_quad(sums, scorer.exchange) * scale
    T.ptx_wait_group(0)  # for a warp that had no step


@T.macro
def _read_entry(
    shortlist: _Shortlist, wanted: Expr, low_bits: T.Ref, container: T.Ref, container_end: T.Ref
) -> None:
    """A thread reads its entries in ascending order. Past the end, the last entry repeats."""
    entry = materialize(T.min(wanted, shortlist.length - 1))
    low_bits = shortlist.entries[shortlist.row, entry]  # noqa: F841, these are references
    while entry >= container_end:
        container += 1
        container_end = shortlist.container_ends[shortlist.row, container]


def _look_up(
    gatherer: gather.Gatherer, shortlist: _Shortlist, container: Expr, low_bits: Expr
) -> None:
    origin = 0 if gatherer.keys.paged else shortlist.origin
    gather.look_up(gatherer, shortlist.request, origin + (container << CONTAINER_BITS) + low_bits)


@T.macro
def _is_last_split(counters: Buffer, row: Expr, splits: Expr) -> Expr:
    """After this barrier, the last CTA of a row sees what all have written."""
    is_last = T.alloc_var(T.bool)
    is_last = splits == 1
    if splits > 1:
        T.sync_threads()
        if T.get_thread_binding() == 0:
            place = 0, (TICKET_COUNTERS + row) * COUNTER_STRIDE
            is_last = T.atomic_add(counters[place], 1, "acq_rel", return_prev=True) == splits - 1
    return materialize(T.syncthreads_or(is_last) != 0)


@T.macro
def _column_of(shortlist: _Shortlist, entry: Expr) -> Expr:
    row, first_container = shortlist.row, shortlist.first_container
    low_bits = materialize(T.cast(shortlist.entries[row, entry], T.int32))
    later = search(
        shortlist.containers,
        lambda i: shortlist.container_ends[row, first_container + i - 1],
        entry,
    )
    return shortlist.origin_column + (first_container + later << CONTAINER_BITS) + low_bits
