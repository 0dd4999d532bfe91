"""Scores the keys that `filter` has listed for a row, and picks from them.

    shortlist[e] = score(m, n), estimate(m, n)    for the key n of each entry e of row m's list
    out[m]       = the picks from that shortlist, as in `select`

The CTAs take the rows in turn. The estimates are computed again, as the lists have no room for
them. Each warp has four sets of 32 entries under way:

    step i + 3   list --> the key's position
    step i + 2   block table --> its page
    step i + 1   global -cp.async-> shared
    step i       shared -ldmatrix-> registers -GEMM-> weigh heads -> shortlist

Every row reads other keys, so L2's bandwidth bounds the kernel.
"""

from dataclasses import dataclass
from functools import partial

import tilelang.language as T

from cann_ops_tilelang._cuda import panels, tiles
from cann_ops_tilelang._cuda.barriers import join_team
from cann_ops_tilelang._cuda.primitives import Buffer, Expr, materialize, pdl_wait, search
from cann_ops_tilelang._cuda.topk import radix
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang.attention.hisa.contract import Settings
from cann_ops_tilelang.attention.hisa.cuda import row_table
from cann_ops_tilelang.attention.hisa.cuda.candidates import gather, select
from cann_ops_tilelang.attention.hisa.cuda.candidates.shapes import (
    COLUMN,
    ESTIMATE,
    FIELDS,
    SCORE,
    SPAN_BITS,
    cta_threads,
    list_capacity,
    shortlist_is_shared,
)
from cann_ops_tilelang.attention.hisa.cuda.keys import Keys, Storage
from cann_ops_tilelang.attention.hisa.cuda.score import dots
from cann_ops_tilelang.attention.hisa.cuda.select.output import Output
from cann_ops_tilelang.attention.hisa.cuda.shapes import TABLE_LINES, TILE
from cann_ops_tilelang.attention.hisa.cuda.window import load_window

_PRELUDE = gather.PRELUDE + radix.PRELUDE + panels.PRELUDE


@dataclass(frozen=True)
class _List:
    """One row's list, as `filter` wrote it."""

    lists: Buffer
    capacity: int
    span_ends: Buffer
    row: Expr
    first_span: Expr
    spans: Expr
    length: Expr

    def low_bits(self, entry: Expr) -> Expr:
        return T.cast(self.lists[materialize(self.row * self.capacity + entry)], T.int32)


@dataclass(frozen=True)
class _Query:
    """One row's, in shared memory."""

    heads: Buffer
    weights: Buffer
    summed: Buffer  # eight copies, so that every lane of a quad gets its keys' estimates


def rescore_program(
    heads: int,
    dim: int,
    storage: Storage,
    settings: Settings,
    slots: bool,
    arch: str,
    threads: int = 0,
    shared: bool = True,
) -> Program:
    """`scores` holds the lists. Without pages, `block_table` is not read."""
    all_rows, query_rows, table_rows = T.dynamic("all_rows, query_rows, table_rows")
    chunk_rows, spans, list_count = T.dynamic("chunk_rows, spans, list_count")
    score_rows, width, requests, table_width = T.dynamic("score_rows, width, requests, table_width")
    values_type, scales_type = storage.parameters()
    candidates, threads = settings.candidate_topk, threads or cta_threads(arch)
    assert candidates is not None
    capacity, topk = list_capacity(candidates), settings.topk_tokens
    shared = shared and shortlist_is_shared(candidates, arch)

    @T.prim_func
    def hisa_rescore(
        out: T.Tensor((all_rows, topk), T.int32),
        first_out_row: T.int32,
        q: T.Tensor((query_rows, heads, dim), T.float8_e4m3fn),
        weights: T.Tensor((query_rows, heads), T.float32),
        first_row: T.int32,
        k: values_type(),
        k_scale: scales_type(),
        block_table: T.Tensor((requests, table_width), T.int32),
        table: T.Tensor((TABLE_LINES, table_rows), T.int32),
        rows: T.int32,
        ctas: T.int32,
        summed_queries: T.Tensor((chunk_rows, dim), T.float8_e4m3fn),
        scores: T.Tensor((score_rows, width), T.float32),
        span_ends: T.Tensor((chunk_rows, spans), T.int32),
        shortlists: T.Tensor((list_count, FIELDS, capacity), T.float32),
    ) -> None:
        with T.Kernel(ctas, threads=threads, prelude=_PRELUDE) as cta:
            T.annotate_min_blocks_per_sm(cta_threads(arch) // threads)
            gatherer = gather.allocate(Keys(k, k_scale), block_table, dim, threads)
            query = _allocate_query(heads, dim)
            picks = T.alloc_shared((1, topk), T.int32)
            shortlist = select.allocate_shortlist(shortlists, COLUMN, shared)
            exchange = dots.allocate_exchange(threads, 2, arch)
            next_row = T.alloc_var(T.int32)

            pdl_wait(arch)
            next_row = _next_listed(table, rows, cta, ctas)
            while next_row < rows:
                row = materialize(next_row)
                _fetch_query(query, q, weights, first_row + row, summed_queries, row, threads)
                window = load_window(table, row, settings)
                shift = materialize(table[row_table.SHIFT, row])
                request = materialize(table[row_table.SOURCE, row])
                next_row = _next_listed(table, rows, row + ctas, ctas)
                first_span = materialize(window.start + shift >> SPAN_BITS)
                last_span = materialize(window.end + shift - 1 >> SPAN_BITS)
                length = materialize(span_ends[row, last_span])
                listed = _List(
                    lists=T.view(scores, (2 * score_rows * width,), T.uint16),
                    capacity=capacity,
                    span_ends=span_ends,
                    row=row,
                    first_span=first_span,
                    spans=last_span - first_span + 1,
                    length=length,
                )
                _score(shortlist, listed, request, gatherer, query, exchange, arch)
                T.sync_threads()
                output = Output(
                    out=out,
                    out_row=first_out_row + row,
                    window=window,
                    table=table,
                    row=row,
                    chosen=table,
                    block_table=block_table if slots else None,
                    pages=k.shape[0],
                )
                column_zero = materialize(window.start - window.first_column + shift)
                column_of = partial(_column_of, listed, column_zero)
                select.write_picks(output, shortlist, length, column_of, picks, threads)

    return hisa_rescore


@T.macro
def _next_listed(table: Buffer, rows: Expr, first: Expr, stride: Expr) -> Expr:
    """The first listed row of `first`, `first + stride` and so on. A warp tries 32 at a time."""
    row, found = T.alloc_var(T.int32), T.alloc_var(T.int32)
    row = first + T.get_thread_binding() % 32 * stride
    found = -1
    while found < 0:
        stops = T.if_then_else(row < rows, table[row_table.LISTED_FROM, row] >= 0, True)
        lowest = materialize(T.warp_reduce_min(T.Select(stops, row, 2**30)))
        found = T.Select(lowest < 2**30, lowest, -1)
        row += 32 * stride
    return found


@T.macro
def _allocate_query(heads: int, dim: int) -> _Query:
    queries = tiles.operand(1, heads, dim, T.float8_e4m3fn)
    head_weights = T.alloc_shared((1, heads), T.float32)
    summed = tiles.operand(1, 8, dim, T.float8_e4m3fn)
    return _Query(queries, head_weights, summed)


@T.macro
def _fetch_query(
    query: _Query,
    q: Buffer,
    weights: Buffer,
    row: Expr,
    summed_queries: Buffer,
    summed_row: Expr,
    threads: int,
) -> None:
    heads, across = int(q.shape[1]), int(q.shape[2]) // 16
    thread = T.get_thread_binding()
    column = thread % across * 16
    for first in tuple(range(0, heads, threads // across)):
        head = first + thread // across
        if head < heads:
            tiles.fetch_elements(q, (row, head, column), query.heads, (0, head, column), 16, None)
    if thread < 8 * across:
        place = 0, thread // across, column
        tiles.fetch_elements(summed_queries, (summed_row, column), query.summed, place, 16, None)
    if thread * 4 < heads:
        tiles.fetch_elements(weights, (row, thread * 4), query.weights, (0, thread * 4), 4, None)
    T.ptx_commit_group()


@T.macro
def _score(
    shortlist: select.Shortlist,
    listed: _List,
    request: Expr,
    gatherer: gather.Gatherer,
    query: _Query,
    exchange: dots.Exchange | None,
    arch: str,
) -> None:
    threads, heads = 2 * int(gatherer.staged.shape[1]), int(query.weights.shape[1])
    accumulators = [tiles.accumulator(threads // 2, heads) for _ in range(2)]
    summed_dots = [tiles.accumulator(threads // 2, 8) for _ in range(2)]
    sums = T.alloc_local((2, 2), T.float32)
    first, low_bits, span, span_end = (T.alloc_var(T.int32) for _ in range(4))
    next_scale = T.alloc_var(T.float32)
    thread = T.get_thread_binding()
    read = partial(_read_entry, listed)

    span = listed.first_span
    span_end = listed.span_ends[listed.row, span]
    read(thread, low_bits, span, span_end)
    gather.look_up(gatherer, request, (span << SPAN_BITS) + low_bits)
    read(thread + threads, low_bits, span, span_end)
    next_scale = gather.fetch(gatherer)
    T.ptx_commit_group()
    gather.look_up(gatherer, request, (span << SPAN_BITS) + low_bits)
    read(thread + 2 * threads, low_bits, span, span_end)
    T.ptx_wait_group(1)
    tiles.fence_and_sync(arch)

    # The four warps of a GEMM must take the same number of steps.
    first = join_team(TILE, threads // TILE).index * TILE
    while first < listed.length:
        entry = materialize(first + thread % TILE)
        first += threads
        dots.load_slabs(gatherer.slabs, gatherer.staged)
        scale = materialize(next_scale)
        if first < listed.length:
            next_scale = gather.fetch(gatherer)
            gather.look_up(gatherer, request, (span << SPAN_BITS) + low_bits)
            read(entry + 3 * threads, low_bits, span, span_end)
        dots.start_gemms(gatherer.slabs, query.summed, 0, summed_dots, arch)
        tiles.finish_gemms(arch, *summed_dots)
        # Every thread has its own element in the register of this one.
        halves = [T.Select(thread % 2 == 0, each[0, 0], each[8, 0]) for each in summed_dots]
        estimate = T.cast(T.cast(T.Select(thread % 4 < 2, *halves) * scale, T.bfloat16), T.float32)
        _hold(shortlist, ESTIMATE, entry, estimate)

        # There are not enough registers to start this beside the other.
        dots.start_gemms(gatherer.slabs, query.heads, 0, accumulators, arch)
        tiles.finish_gemms(arch, *accumulators)
        dots.weigh_heads(sums, accumulators, (query.weights, 0), heads, 0)
        _hold(shortlist, SCORE, entry, dots.sum_over_quad(sums, exchange) * scale)
    T.ptx_wait_group(0)  # for a warp that had no step


@T.macro
def _hold(shortlist: select.Shortlist, field: int, entry: Expr, value: Expr) -> None:
    if shortlist.fields.scope() == "global":
        shortlist.fields[shortlist.index, field, entry] = value
    else:
        panels.store_shared_unfenced(shortlist.fields, (0, field, entry), value)


@T.macro
def _read_entry(listed: _List, wanted: Expr, low_bits: T.Ref, span: T.Ref, span_end: T.Ref) -> None:
    """A thread reads its entries in ascending order. Past the end, the last entry repeats."""
    entry = materialize(T.min(wanted, listed.length - 1))
    low_bits = listed.low_bits(entry)  # noqa: F841, these are references
    while entry >= span_end:
        span += 1
        span_end = listed.span_ends[listed.row, span]


@T.macro
def _column_of(listed: _List, column_zero: Expr, entry: Expr) -> Expr:
    low_bits = materialize(listed.low_bits(entry))
    span = listed.first_span + search(
        listed.spans,
        lambda index: listed.span_ends[listed.row, listed.first_span + index - 1],
        entry,
    )
    return (span << SPAN_BITS) + low_bits - column_zero
