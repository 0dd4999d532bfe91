"""Lists the keys whose estimates pass a row's threshold, for many rows that share their keys.

    lists[m]        = the low 16 bits of each n of row m's shortlist, ascending
    span_ends[m, s] = the number of those n with n >> 16 <= s

A CTA has some neighbouring rows, and makes *sweeps* over their keys: two or more over a sample, to
find the thresholds, and one over all keys, to list them. `thresholds` explains both. No estimate
leaves the SM. A step of a sweep takes a key for each thread:

    step i + 2   block table --> the key's page
    step i + 1   global -cp.async-> shared
    step i       shared -ldmatrix-> registers -GEMM with the summed queries-> BF16 tile | barrier |
                 eight lanes read a row of the tile --> the row's histogram, or its list

The tile turns the GEMM's layout, in which a thread has a few keys of many rows, into one in which
it has consecutive keys of one row, whose state can then live in its registers.
"""

from dataclasses import dataclass
from typing import NamedTuple

import tilelang.language as T

from cann_ops_tilelang._cuda import tiles
from cann_ops_tilelang._cuda.primitives import (
    Buffer,
    Expr,
    lane_index,
    materialize,
    pdl_wait,
    popcount,
    prefix_sum_over_lanes,
    share_among_warps,
    warp_index,
)
from cann_ops_tilelang._cuda.topk import radix
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang.attention.hisa.contract import MAX_KEYS, Settings
from cann_ops_tilelang.attention.hisa.cuda import row_table
from cann_ops_tilelang.attention.hisa.cuda.candidates import estimates, gather, thresholds
from cann_ops_tilelang.attention.hisa.cuda.candidates.shapes import (
    ROW_LANES,
    SPAN_BITS,
    Sampling,
    cta_threads,
    list_capacity,
)
from cann_ops_tilelang.attention.hisa.cuda.keys import Keys, Storage
from cann_ops_tilelang.attention.hisa.cuda.score import dots
from cann_ops_tilelang.attention.hisa.cuda.shapes import TABLE_LINES

# TileLang, if it saw this store, would put a proxy fence before the next GEMM.
_PRELUDE = f"""{estimates.PRELUDE}{thresholds.PRELUDE}{gather.PRELUDE}
__device__ __forceinline__ void store_pair_unseen(const unsigned* target, unsigned a, unsigned b) {{
  *(uint2*)target = make_uint2(a, b);
}}
"""


@dataclass(frozen=True)
class _Row:
    """The row on which this thread works."""

    number: Expr  # in the chunk
    member: Expr  # in the CTA
    begin: Expr
    end: Expr
    search: thresholds.Search
    length: Buffer  # of its list so far


class _Group(NamedTuple):
    """The CTA's rows that are swept together, and the keys that any of them sees."""

    request: Expr
    begin: Expr
    end: Expr


@dataclass(frozen=True)
class _Filter:
    gatherer: gather.Gatherer
    summed: Buffer
    # [rows, vectors, 4], with eight estimates in a vector. A spare vector follows each lane's own
    # and each row, so that neither the writes of a warp nor its reads meet in a bank.
    tile: Buffer
    histograms: Buffer
    lists: Buffer
    span_ends: Buffer
    candidates: int
    threads: int
    arch: str


def filter_program(
    heads: int, dim: int, storage: Storage, settings: Settings, arch: str
) -> Program:
    """The lists take the place of `scores`. Without pages, `block_table` is not read."""
    all_rows, table_rows, chunk_rows, spans = T.dynamic("all_rows, table_rows, chunk_rows, spans")
    score_rows, width, requests, table_width = T.dynamic("score_rows, width, requests, table_width")
    values_type, scales_type = storage.parameters()
    candidates, threads = settings.candidate_topk, cta_threads(arch)
    assert candidates is not None
    members, paged = threads // ROW_LANES, storage.page_size is not None

    @T.prim_func
    def hisa_filter_keys(
        q: T.Tensor((all_rows, heads, dim), T.float8_e4m3fn),
        weights: T.Tensor((all_rows, heads), T.float32),
        first_row: T.int32,
        k: values_type(),
        k_scale: scales_type(),
        block_table: T.Tensor((requests, table_width), T.int32),
        table: T.Tensor((TABLE_LINES, table_rows), T.int32),
        rows: T.int32,
        cta_rows: T.int32,
        summed_queries: T.Tensor((chunk_rows, dim), T.float8_e4m3fn),
        scores: T.Tensor((score_rows, width), T.float32),
        span_ends: T.Tensor((chunk_rows, spans), T.int32),
    ) -> None:
        with T.Kernel(T.ceildiv(rows, cta_rows), threads=threads, prelude=_PRELUDE) as cta:
            T.annotate_min_blocks_per_sm(1)
            gatherer = gather.allocate(Keys(k, k_scale), block_table, dim, threads)
            summed = tiles.operand(1, members, dim, T.float8_e4m3fn)
            tile = T.alloc_shared((members, ROW_LANES * (members // 8 + 1) + 1, 4), T.uint32)
            histograms = T.alloc_shared((members, thresholds.HISTOGRAM_WORDS), T.int32)
            warp_table = T.alloc_shared((1, threads // 32), T.int32)
            length = T.alloc_local((1,), T.int32)
            origin, chosen = T.alloc_var(T.int32), T.alloc_var(T.int32)
            lists = T.view(scores, (2 * score_rows * width,), T.uint16)
            state = _Filter(
                gatherer, summed, tile, histograms, lists, span_ends, candidates, threads, arch
            )
            member = T.get_thread_binding() // ROW_LANES
            number = materialize(T.min(cta * cta_rows + member, rows - 1))

            pdl_wait(arch)
            begin, end = (
                materialize(table[field, number] + table[row_table.SHIFT, number])
                for field in (row_table.START, row_table.END)
            )
            row = _Row(number, member, begin, end, thresholds.allocate_search(), length)
            # A row waits for its sweeps until its origin is -1.
            exists = member < cta_rows and cta * cta_rows + member < rows
            origin = T.Select(exists, table[row_table.LISTED_FROM, number], -1)
            for turn in T.serial(32 // ROW_LANES):
                if T.shfl_sync(origin, turn * ROW_LANES) >= 0:
                    other = warp_index() * (32 // ROW_LANES) + turn
                    in_chunk = materialize(cta * cta_rows + other)
                    packed, column, writes = estimates.sum_query(q, weights, first_row + in_chunk)
                    if writes:
                        estimates.put(summed, (0, other), column, packed)
                        estimates.put(summed_queries, (in_chunk,), column, packed)
            tiles.fence_and_sync(arch)

            chosen = _cta_max(warp_table, origin + 1) - 1
            while chosen >= 0:
                joins = materialize(origin == chosen)
                before_last = _cta_max(warp_table, T.Select(joins, MAX_KEYS - begin, 0))
                group = _Group(
                    request=chosen if paged else 0,
                    begin=materialize(MAX_KEYS - before_last),
                    end=_cta_max(warp_table, T.Select(joins, end, 0)),
                )
                _list_group(state, group, row, joins)
                origin = T.Select(joins, -1, origin)
                chosen = _cta_max(warp_table, origin + 1) - 1

    return hisa_filter_keys


@T.macro
def _cta_max(warp_table: Buffer, value: Expr) -> Expr:
    """Of values that are not negative."""
    warp_maxima = share_among_warps(warp_table, materialize(T.warp_reduce_max(value)))
    T.sync_threads()
    return materialize(T.warp_reduce_max(warp_maxima))


@T.macro
def _list_group(state: _Filter, group: _Group, row: _Row, joins: Expr) -> None:
    """All sweeps stand in one loop, so that their code is emitted only once."""
    sparse, capacity = Sampling.sparse(state.candidates), list_capacity(state.candidates)
    shift, digit = T.alloc_var(T.int32), T.alloc_var(T.int32)
    unlisted = T.alloc_var(T.bool)
    unlisted = joins
    thresholds.start(row.search, sparse, unlisted)
    shift = sparse.shift
    digit = 0
    while T.syncthreads_or(unlisted) != 0:
        listing = materialize(T.syncthreads_or(row.search.is_open) == 0)
        row.length[0] = 0
        for first in T.unroll(0, thresholds.BINS, 4 * ROW_LANES):
            for i in T.vectorized(4):
                state.histograms[row.member, first + lane_index() % ROW_LANES * 4 + i] = 0
        shift = T.Select(listing, 0, shift)
        takes_part = materialize(T.Select(listing, unlisted, row.search.is_open))
        _sweep(state, group, row, takes_part, listing, shift, digit)
        if listing:
            unlisted = unlisted and (row.length[0] < state.candidates or row.length[0] > capacity)
            thresholds.start(row.search, Sampling.full(state.candidates), unlisted)
            digit = 0
        else:
            T.sync_warp()
            thresholds.settle(state.histograms, row.member, row.search, digit, ROW_LANES)
            digit += 1


@T.macro
def _sweep(
    state: _Filter,
    group: _Group,
    row: _Row,
    takes_part: Expr,
    listing: Expr,
    shift: Expr,
    digit: Expr,
) -> None:
    """Over every `2 ** shift`-th key. Samples are numbered from the first key that there is."""
    gatherer, threads, arch = state.gatherer, state.threads, state.arch
    members = threads // ROW_LANES
    accumulators = [tiles.accumulator(threads // 2, members) for _ in range(2)]
    first, next_scale = T.alloc_var(T.int32), T.alloc_var(T.float32)
    thread = T.get_thread_binding()
    own_begin, own_end = thresholds.sample_range(row.begin, row.end, shift)
    own = materialize(own_begin), materialize(T.Select(takes_part, own_end, 0))
    warp_takes_part = materialize(T.ballot(takes_part) != 0)
    end = materialize(group.end >> shift)

    first = (group.begin >> shift) // threads * threads
    gather.look_up(gatherer, group.request, _position(first + thread, shift))
    next_scale = gather.fetch(gatherer)
    gather.look_up(gatherer, group.request, _position(first + threads + thread, shift))
    while first < end:
        dots.load_slabs(gatherer.slabs, gatherer.staged)
        scales = estimates.quad_scales(next_scale)
        if first + threads < end:
            next_scale = gather.fetch(gatherer)
            gather.look_up(gatherer, group.request, _position(first + 2 * threads + thread, shift))
        dots.start_gemms(gatherer.slabs, state.summed, 0, accumulators, arch)
        tiles.finish_gemms(arch, *accumulators)
        _write_tile(state, accumulators, scales)

        own_first = materialize(first + thread % ROW_LANES * members)
        first += threads
        if warp_takes_part:
            if listing:
                _append(state, row, own_first, own)
                if takes_part and (first % 2**SPAN_BITS == 0 or first >= end):
                    state.span_ends[row.number, first - 1 >> SPAN_BITS] = row.length[0]
            else:
                _count(state, row, own_first, own, shift, digit)


@T.macro
def _position(number: Expr, shift: Expr) -> Expr:
    return materialize(thresholds.sample_position(number, shift))


@T.macro
def _write_tile(state: _Filter, accumulators: list[Buffer], scales: list[Expr]) -> None:
    members, quad = state.threads // ROW_LANES, lane_index() // 4
    words = T.alloc_local((members // 4, 2), T.uint32)
    for octet in T.unroll(members // 8):
        for i in T.unroll(2):
            for j, word in enumerate(estimates.quad_words(accumulators, scales, octet, i)):
                words[octet * 2 + i, j] = word
    vector = materialize(warp_index() * 4 + quad // 2 + warp_index() * 32 // members)
    T.sync_threads()
    for octet in T.unroll(members // 8):
        for i in T.unroll(2):
            place = state.tile[tiles.own_column(octet, i), vector, quad % 2 * 2]
            pair = words[octet * 2 + i, 0], words[octet * 2 + i, 1]
            T.call_extern("handle", "store_pair_unseen", T.access_ptr(place, "r", 2), *pair)
    T.sync_threads()


@T.macro
def _read_vector(state: _Filter, row: _Row, number: Expr, words: Buffer, first: Expr) -> None:
    """The `number`-th of this thread's vectors."""
    own_vectors = state.threads // ROW_LANES // 8
    vector = lane_index() % ROW_LANES * (own_vectors + 1) + number
    for i in T.vectorized(4):
        words[first + i] = state.tile[row.member, vector, i]


@T.macro
def _count(
    state: _Filter, row: _Row, first: Expr, own: tuple[Expr, Expr], shift: Expr, digit: Expr
) -> None:
    words = T.alloc_local((4,), T.uint32)
    for number in T.serial(state.threads // ROW_LANES // 8):
        sample = materialize(first + number * 8)
        exists = materialize(radix.column_range(sample, *own))
        _read_vector(state, row, number, words, 0)
        for i in T.unroll(4):
            words[i] = thresholds.orders(words[i])
        for i in T.unroll(8):
            key = thresholds.key_of(words[i // 2], i % 2, sample << shift)
            thresholds.count(
                state.histograms, row.member, row.search, digit, key, exists >> i & 1 != 0
            )


@T.macro
def _append(state: _Filter, row: _Row, first: Expr, own: tuple[Expr, Expr]) -> None:
    packs = state.threads // ROW_LANES // 32
    words = T.alloc_local((packs * 16,), T.uint32)
    masks = T.alloc_local((packs,), T.uint32)
    count, entry = T.alloc_var(T.int32), T.alloc_var(T.int32)
    for number in T.unroll(packs * 4):
        _read_vector(state, row, number, words, number * 4)
    thresholds.passing(masks, words, row.search, first)
    count = 0
    for pack in T.unroll(packs):
        masks[pack] &= radix.column_range(first + pack * 32, *own)
        count += popcount(masks[pack])
    entry = row.length[0] + prefix_sum_over_lanes(count, ROW_LANES)
    row.length[0] = T.shfl_sync(entry, ROW_LANES - 1, ROW_LANES)
    if entry <= list_capacity(state.candidates):
        entry += row.number * list_capacity(state.candidates)
        for pack in tuple(reversed(range(packs))):
            while masks[pack] != 0:
                entry -= 1
                position = first + pack * 32 + radix.pop_highest(masks[pack])
                state.lists[entry] = T.cast(position, T.uint16)
