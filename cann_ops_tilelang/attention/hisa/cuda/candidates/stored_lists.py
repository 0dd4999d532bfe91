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
    bits_below,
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
from cann_ops_tilelang.attention.hisa.cuda.candidates.shapes import SPAN_BITS, Sampling
from cann_ops_tilelang.attention.hisa.cuda.row_table import Round
from cann_ops_tilelang.attention.hisa.cuda.window import Window

_OWN_VECTORS = 8  # of a thread, in a step
_OWN_SAMPLES = 16  # that a thread has in flight


@dataclass(frozen=True)
class StoredRow:
    estimates: Buffer
    offset: Expr  # of column 0, in whole vectors
    begin: Expr
    end: Expr

    @property
    def flat(self) -> Buffer:
        return T.reshape(self.estimates, (self.estimates.shape[0] * self.estimates.shape[1],))


@T.macro
def locate(stored_estimates: Buffer, current: Round, row: Expr, window: Window) -> StoredRow:
    places = current.offset(row), window.first_column, window.end_column
    return StoredRow(stored_estimates, *[materialize(place) for place in places])


@T.macro
def find(
    listed: Buffer,
    row: StoredRow,
    candidates: int,
    threads: int,
    span_ends: tuple[Buffer, Expr] | None = None,
) -> Expr:
    """Fill `listed`, and return its length. The whole CTA calls this. It has a barrier at each end.

    If `listed` has only the columns' low bits, the row of `span_ends` that goes with it is written.
    """
    staged = T.alloc_shared((threads * _OWN_VECTORS, VECTOR), T.uint16)
    histograms = T.alloc_shared((thresholds.DIGITS, thresholds.HISTOGRAM_WORDS), T.int32)
    search = thresholds.allocate_search()
    shift, length = T.alloc_var(T.int32), T.alloc_var(T.int32)

    thresholds.start(search, Sampling.sparse(candidates))
    shift = Sampling.sparse(candidates).shift
    length = 0
    while length < candidates or length > listed.shape[0]:
        T.sync_threads()
        _prefetch(row, 0, staged)
        fill_shared(histograms, 0, threads)
        T.sync_threads()
        _find_threshold(search, row, shift, histograms, threads)
        _list_columns(listed, length, span_ends, row, search, staged)
        thresholds.start(search, Sampling.full(candidates))
        shift = 0
    return materialize(length)


@T.macro
def _find_threshold(
    search: thresholds.Search, row: StoredRow, shift: Expr, histograms: Buffer, threads: int
) -> None:
    """Samples that fit in registers are loaded only once."""
    samples = T.alloc_local((_OWN_SAMPLES,), T.uint32)
    digit, first = T.alloc_var(T.int32), T.alloc_var(T.int32)
    begin, end = (materialize(each) for each in thresholds.sample_range(row.begin, row.end, shift))
    batch = _OWN_SAMPLES * threads
    digit = 0
    while search.is_open:
        first = begin // 2 * 2
        while first < end:
            # A thread has pairs of neighbouring samples.
            pairs = [first + i + 2 * T.get_thread_binding() for i in range(0, batch, 2 * threads)]
            if digit == 0 or end - begin // 2 * 2 > batch:
                for i, number in enumerate([pair + half for pair in pairs for half in (0, 1)]):
                    column = thresholds.sample_position(T.min(number, end - 1), shift)
                    samples[i] = row.flat[materialize(row.offset + column)]
            for i, number in enumerate(pairs):
                exists = materialize(bits_below(end - number) & ~bits_below(begin - number))
                pair = samples[2 * i] | samples[2 * i + 1] << 16
                threshold = search.threshold[0]
                thresholds.count(
                    histograms, digit, threshold, digit, [pair], number << shift, exists
                )
            first += batch
        T.sync_threads()
        thresholds.settle(histograms, digit, search, digit, 32)
        digit += 1


def _staged_vector(thread: Expr, number: Expr) -> Expr:
    """Swizzled, so that eight threads can read the same one of their vectors at once."""
    return thread * _OWN_VECTORS + (number ^ thread % 8)


@T.macro
def _prefetch(row: StoredRow, first: Expr, staged: Buffer) -> None:
    """Start to copy the step from the column `first` on. Each warp copies its own estimates."""
    lane, warp = lane_index(), warp_index()
    column = materialize(first + (warp * 32 * _OWN_VECTORS + lane) * VECTOR)
    vector = materialize((row.offset + column) // VECTOR)
    for sweep in T.unroll(_OWN_VECTORS):
        if column + sweep * 32 * VECTOR < row.end:
            place = _staged_vector(warp * 32 + sweep * 4 + lane // 8, lane % 8), 0
            source = ((vector + sweep * 32) * VECTOR,)
            tiles.fetch_elements(row.flat, source, staged, place, VECTOR, None)


@T.macro
def _list_columns(
    listed: Buffer,
    length: T.Ref,
    span_ends: tuple[Buffer, Expr] | None,
    row: StoredRow,
    search: thresholds.Search,
    staged: Buffer,
) -> None:
    """`length` counts the columns that pass, even those that do not fit. It ends with a barrier."""
    threads, packs = int(staged.shape[0]) // _OWN_VECTORS, _OWN_VECTORS * VECTOR // 32
    warp_tables = T.alloc_shared((2, threads // 32), T.int32)
    pairs = T.alloc_local((packs * 16,), T.uint32)
    masks = T.alloc_local((packs,), T.uint32)
    first, turn, count, entry = (T.alloc_var(T.int32) for _ in range(4))
    staged_pairs = T.view(staged, (threads * _OWN_VECTORS, VECTOR // 2), T.uint32)
    thread = T.get_thread_binding()
    length = 0
    first = 0
    turn = 0
    while first < row.end:
        own_first = materialize(first + thread * packs * 32)
        first += threads * packs * 32
        await_own_fetches()
        T.sync_warp()
        for number in T.unroll(_OWN_VECTORS):
            vector = materialize(_staged_vector(thread, number))
            for i in T.vectorized(4):
                pairs[number * 4 + i] = staged_pairs[vector, i]
        T.sync_warp()
        _prefetch(row, first, staged)

        bounds = [thresholds.bound_at(search, own_first)] * 16
        count = 0
        for pack in tuple(range(packs)):
            masks[pack] = thresholds.at_least([pairs[pack * 16 + i] for i in range(16)], bounds)
            masks[pack] = T.Select(thresholds.passes_nan(search, own_first), ALL_BITS, masks[pack])
            masks[pack] &= radix.column_range(own_first + pack * 32, row.begin, row.end)
            count += popcount(masks[pack])
        prefix = warp_prefix_sum(count)
        totals = share_among_warps(warp_tables, prefix, turn)
        turn ^= 1
        entry = length + prefix + T.warp_reduce_sum(of_lower_warps(totals))
        length += T.warp_reduce_sum(totals)
        if span_ends is not None and thread == 0:
            span_ends[0][span_ends[1], own_first >> SPAN_BITS] = length
        if length <= listed.shape[0]:
            for pack in tuple(reversed(range(packs))):
                while masks[pack] != 0:
                    entry -= 1
                    column = own_first + pack * 32 + radix.pop_highest(masks[pack])
                    listed[entry] = T.cast(column, listed.dtype)
    await_all_fetches()
