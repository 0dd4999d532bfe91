"""Appends the scores of a row that beat a threshold to the shortlist, in their order.

    shortlist += [(score[c], c) for c in range(cursor, end) if score[c] > threshold]

A step takes a pack of 32 scores for each thread, and the next step's copy overlaps its work:

    global -cp.async-> staged --> registers -compare, prefix sum-> shortlist
          step i + 1                     step i

The scores come through shared memory, as the samples of `thresholds` do. Shortlists leave so little
of an SM's memory to L1 that it could not keep enough plain loads in flight.
"""

import tilelang.language as T

from cann_ops_tilelang._cuda.primitives import (
    ALL_BITS,
    Buffer,
    Expr,
    lane_index,
    materialize,
    of_lower_warps,
    popcount,
    share_among_warps,
    warp_index,
    warp_prefix_sum,
)
from cann_ops_tilelang._cuda.topk import radix
from cann_ops_tilelang._cuda.topk.radix_select import rounded
from cann_ops_tilelang._cuda.topk.shapes import WARP_COLUMNS
from cann_ops_tilelang._cuda.topk.shortlist import (
    ScoreRow,
    Shortlist,
    await_all_fetches,
    await_own_fetches,
)


@T.macro
def prefetch(shortlist: Shortlist, row: ScoreRow, begin: Expr, end: Expr) -> None:
    """Start to copy a step, from the pack that holds `begin`. Each warp copies its own scores."""
    lane, warp = lane_index(), warp_index()
    first = materialize(begin // 32 * 8 + warp * (WARP_COLUMNS // 4) + lane)
    for sweep in T.unroll(8):
        if _filters(shortlist) and (first + sweep * 32) * 4 < end:
            pack = warp * 32 + sweep * 4 + lane // 8
            row.fetch(first + sweep * 32, shortlist.staged, _staged_vector(pack, lane % 8))


def _filters(shortlist: Shortlist) -> Expr:
    """Whether this thread takes packs."""
    count = shortlist.filtering_threads
    return count == shortlist.threads or T.get_thread_binding() < count


def _staged_vector(pack: Expr, vector: Expr) -> Expr:
    """Swizzled, so that eight threads can read the same vector of their packs at once."""
    return pack * 8 + (vector ^ pack % 8)


@T.macro
def append_passing(
    shortlist: Shortlist, row: ScoreRow, cursor: T.Ref, end: Expr, threshold: Expr, length: T.Ref
) -> None:
    """Follows a `prefetch` from `cursor`. A threshold of NaN lets every score pass.

    `cursor` advances to `end`, or if the shortlist fills up to the first column that did not fit.
    """
    held = T.alloc_local((32,), T.float32)
    first, turn, entry = (T.alloc_var(T.int32) for _ in range(3))
    passing = T.alloc_var(T.uint32)
    thread = T.get_thread_binding()
    first = cursor // 32 * 32
    turn = 0
    while first < end and length <= shortlist.capacity:
        own_first = materialize(first + thread * 32)
        first += shortlist.filtering_threads * 32
        await_own_fetches()
        T.sync_warp()
        if _filters(shortlist):
            for vector in T.unroll(8):
                source = materialize(_staged_vector(thread, vector))
                for i in T.vectorized(4):
                    held[4 * vector + i] = shortlist.staged[source * 4 + i]
        T.sync_warp()
        prefetch(shortlist, row, first, end)

        passing = 0
        if _filters(shortlist):
            in_range = radix.column_range(own_first, cursor, end)
            passing = _passing(held, threshold, row.digits) & in_range
        count = materialize(popcount(passing))
        prefix = warp_prefix_sum(count)
        totals = share_among_warps(shortlist.warp_tables, prefix, turn)
        turn ^= 1
        before = materialize(length + prefix - count + T.warp_reduce_sum(of_lower_warps(totals)))
        length += T.warp_reduce_sum(totals)
        if count > 0 and before + count <= shortlist.capacity:
            entry = before
            for i in T.unroll(32):
                if passing >> i & 1 != 0:
                    shortlist.scores[entry] = held[i]
                    shortlist.columns[entry] = own_first + i
                    entry += 1
        elif before <= shortlist.capacity and before + count > shortlist.capacity:
            shortlist.overflow[0] = own_first
            shortlist.overflow[1] = before
    await_all_fetches()
    full = materialize(length > shortlist.capacity)
    cursor = T.Select(full, T.max(shortlist.overflow[0], cursor), end)
    length = T.Select(full, shortlist.overflow[1], length)


@T.macro
def _passing(held: Buffer, threshold: Expr, digits: int) -> Expr:
    """The set of a pack's scores that pass, gathered from the sign bits of `threshold - score`.

    That difference is never negative for a score of NaN.
    """
    halves = T.alloc_local((2,), T.uint32)
    for half in T.unroll(2):
        halves[half] = 0
    for i in T.unroll(16):
        for half in T.unroll(2):
            score = rounded(held[16 * half + 15 - i], digits)
            difference = T.reinterpret(T.ieee_sub(threshold, score), T.uint32)
            halves[half] = T.call_extern(T.uint32, "__funnelshift_l", difference, halves[half], 1)
    return T.Select(T.isnan(threshold), ALL_BITS, halves[1] << 16 | halves[0])
