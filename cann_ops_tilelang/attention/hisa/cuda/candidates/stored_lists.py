"""The shortlist of a row whose estimates lie in global memory.

    listed = the columns whose estimates pass the row's threshold, ascending

One CTA finds the threshold, as `thresholds` explains, and then reads the estimates once. A step
takes 64 of them for each thread, and the next step's copy overlaps its work:

    global -cp.async-> staged --> registers -compare, prefix sum-> the list, in shared memory
          step i + 1                     step i
"""

from dataclasses import dataclass

import tilelang.language as T

from cann_ops_tilelang._cuda import VECTOR, tiles
from cann_ops_tilelang._cuda.primitives import (
    ALL_BITS,
    Buffer,
    Expr,
    fill_shared,
    lane_index,
    materialize,
    of_lower_warps,
    popcount,
    share_among_warps,
    warp_index,
    warp_prefix_sum,
)
from cann_ops_tilelang._cuda.topk import radix
from cann_ops_tilelang._cuda.topk.shortlist import await_all_fetches, await_own_fetches
from cann_ops_tilelang.attention.hisa.cuda.candidates import thresholds
from cann_ops_tilelang.attention.hisa.cuda.candidates.shapes import (
    CONTAINER_BITS,
    Sampling,
    list_capacity,
)
from cann_ops_tilelang.attention.hisa.cuda.candidates.storage import StoredEstimates
from cann_ops_tilelang.attention.hisa.cuda.row_table import Round
from cann_ops_tilelang.attention.hisa.cuda.window import Window

_OWN_VECTORS = 8  # of a thread, in a step
_OWN_QUADS = 4  # of samples, that a thread has in flight


@dataclass(frozen=True)
class StoredRow:
    stored: StoredEstimates
    offset: Expr  # of column 0
    begin: Expr
    end: Expr


@dataclass(frozen=True)
class Listing:
    """The columns `[begin, end)` that a CTA is to list, and where to."""

    begin: Expr
    end: Expr
    listed: Buffer
    first_entry: int  # the place of entry 0 in `listed`
    # If `listed` has only the columns' low bits: `container_ends`, and the row in it.
    container_ends: tuple[Buffer, Expr] | None = None


@T.macro
def locate(stored: StoredEstimates, current: Round, row: Expr, window: Window) -> StoredRow:
    places = current.offset(row), window.first_column, window.end_column
    return StoredRow(stored, *[materialize(place) for place in places])


@T.macro
def find(length: T.Ref, row: StoredRow, listing: Listing, sparse: Expr, threads: int) -> Expr:
    """The whole CTA calls this. It has a barrier at each end, and returns whether NaN may pass.

    `length` counts the columns that pass, even those that do not fit. Unless the sample is
    `sparse`, the whole row has at least C of them, and they all fit.
    """
    candidates = row.stored.candidates
    staged = T.alloc_shared((threads * _OWN_VECTORS, VECTOR), T.uint16)
    histograms = T.alloc_shared((thresholds.DIGITS, thresholds.HISTOGRAM_WORDS), T.int32)
    search = thresholds.allocate_search()
    if sparse:
        thresholds.start(search, Sampling.sparse(candidates))
    else:
        thresholds.start(search, Sampling.full(candidates))
    T.sync_threads()
    fill_shared(histograms, 0, threads)
    _prefetch(row, _first_column(listing), listing.end, staged)
    _find_threshold(search, row, sparse, histograms, threads)
    _list_columns(length, row, listing, search, staged)
    return materialize(thresholds.passes_nan(search, 0))


def _first_column(listing: Listing) -> Expr:
    return listing.begin >> thresholds.CELL_BITS << thresholds.CELL_BITS


@T.macro
def _find_threshold(
    search: thresholds.Search, row: StoredRow, sparse: Expr, histograms: Buffer, threads: int
) -> None:
    """Samples that fit in registers are loaded only once."""
    pairs = T.alloc_local((_OWN_QUADS, 2), T.uint32)
    digit, first = T.alloc_var(T.int32), T.alloc_var(T.int32)
    shift = materialize(T.Select(sparse, row.stored.shift, 0))
    first_quad = materialize(T.Select(sparse, row.stored.first_sample(row.offset), row.offset) // 4)
    begin, end = (materialize(each) for each in thresholds.sample_range(row.begin, row.end, shift))
    batch = 4 * _OWN_QUADS * threads
    digit = 0
    while search.is_open:
        first = 0
        while first < end:
            samples = [first + i + 4 * T.get_thread_binding() for i in range(0, batch, 4 * threads)]
            if digit == 0 or end > batch:
                for number, sample in enumerate(samples):
                    quad = materialize(first_quad + T.min(sample, end - 1) // 4)
                    for i in T.vectorized(2):
                        pairs[number, i] = row.stored.quads[quad, i]
            if digit == 0 and first == 0:
                T.sync_threads()  # the histograms are clear
            for number, sample in enumerate(samples):
                if first + number * 4 * threads < end:
                    thresholds.count(
                        histograms,
                        digit,
                        search.threshold[0],
                        digit,
                        [pairs[number, 0], pairs[number, 1]],
                        sample << shift,
                        exists=materialize(radix.column_range(sample, begin, end)),
                    )
            first += batch
        T.sync_threads()
        thresholds.settle(histograms, digit, search, digit, 32)
        digit += 1


def _staged_vector(thread: Expr, number: Expr) -> Expr:
    """Swizzled, so that eight threads can read the same one of their vectors at once."""
    return thread * _OWN_VECTORS + (number ^ thread % 8)


@T.macro
def _prefetch(row: StoredRow, first: Expr, end: Expr, staged: Buffer) -> None:
    """Start to copy the step from the column `first` on. Each warp copies its own estimates."""
    lane, warp = lane_index(), warp_index()
    column = materialize(first + (warp * 32 * _OWN_VECTORS + lane) * VECTOR)
    vector = materialize((row.offset + column) // VECTOR)
    for sweep in T.unroll(_OWN_VECTORS):
        if column + sweep * 32 * VECTOR < end:
            place = _staged_vector(warp * 32 + sweep * 4 + lane // 8, lane % 8), 0
            source = ((vector + sweep * 32) * VECTOR,)
            tiles.fetch_elements(row.stored.flat, source, staged, place, VECTOR, None)


@T.macro
def _list_columns(
    length: T.Ref, row: StoredRow, listing: Listing, search: thresholds.Search, staged: Buffer
) -> None:
    listed, container_ends = listing.listed, listing.container_ends
    threads, packs = int(staged.shape[0]) // _OWN_VECTORS, _OWN_VECTORS * VECTOR // 32
    warp_tables = T.alloc_shared((2, threads // 32), T.int32)
    pairs = T.alloc_local((packs * 16,), T.uint32)
    masks = T.alloc_local((packs,), T.uint32)
    first, turn, count, entry = (T.alloc_var(T.int32) for _ in range(4))
    staged_pairs = T.view(staged, (threads * _OWN_VECTORS, VECTOR // 2), T.uint32)
    thread = T.get_thread_binding()
    length = 0
    first = _first_column(listing)
    turn = 0
    while first < listing.end:
        own_first = materialize(first + thread * packs * 32)
        first += threads * packs * 32
        await_own_fetches()
        T.sync_warp()
        for number in T.unroll(_OWN_VECTORS):
            vector = materialize(_staged_vector(thread, number))
            for i in T.vectorized(4):
                pairs[number * 4 + i] = staged_pairs[vector, i]
        T.sync_warp()
        _prefetch(row, first, listing.end, staged)

        bounds = [thresholds.bound_at(search, own_first)] * 16
        count = 0
        for pack in tuple(range(packs)):
            masks[pack] = thresholds.at_least([pairs[pack * 16 + i] for i in range(16)], bounds)
            masks[pack] = T.Select(thresholds.passes_nan(search, own_first), ALL_BITS, masks[pack])
            masks[pack] &= radix.column_range(own_first + pack * 32, listing.begin, listing.end)
            count += popcount(masks[pack])
        prefix = warp_prefix_sum(count)
        totals = share_among_warps(warp_tables, prefix, turn)
        turn ^= 1
        entry = length + prefix + T.warp_reduce_sum(of_lower_warps(totals))
        length += T.warp_reduce_sum(totals)
        if container_ends is not None and thread == 0:
            container_ends[0][container_ends[1], own_first >> CONTAINER_BITS] = length
        if length <= list_capacity(row.stored.candidates):
            for pack in tuple(reversed(range(packs))):
                while masks[pack] != 0:
                    entry -= 1
                    column = own_first + pack * 32 + radix.pop_highest(masks[pack])
                    listed[listing.first_entry + entry] = T.cast(column, listed.dtype)
    await_all_fetches()
