"""Appends the scores of a row that pass a threshold to the shortlist, in their order.

    shortlist += [(score[c], c) for c in range(cursor, end) if (score[c], c) passes]

A step takes a pack of 32 scores for each thread, and the next step's copy overlaps its work:

    global -cp.async-> staged --> registers -compare, prefix sum-> shortlist
          step i + 1                     step i

The scores come through shared memory, as the samples of `thresholds` do. Shortlists leave so little
of an SM's memory to L1 that it could not keep enough plain loads in flight.
"""

import tilelang.language as T

from cann_ops_tilelang._cuda import tiles
from cann_ops_tilelang._cuda.primitives import (
    ALL_BITS,
    Buffer,
    Expr,
    bits_below,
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
from cann_ops_tilelang._cuda.topk.thresholds import NAN_KEY, Threshold, score_of

# Threads whose packs pass whole all write to one bank. With more, a warp takes `_append_by_lanes`.
_MAX_WHOLE_PACKS = 8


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
    shortlist: Shortlist,
    row: ScoreRow,
    cursor: T.Ref,
    end: Expr,
    threshold: Threshold,
    length: T.Ref,
) -> None:
    """Follows a `prefetch` from `cursor`.

    `cursor` advances to `end`, or if the shortlist fills up to the first column that did not fit.
    """
    held = T.alloc_local((32,), T.float32)
    first, turn, entry = (T.alloc_var(T.int32) for _ in range(3))
    passing = T.alloc_var(T.uint32)
    thread = T.get_thread_binding()
    first = cursor // 32 * 32
    turn = 0
    # A score must be greater than one of these. The second lies just below, so that ties pass.
    without_ties = score_of(threshold.key)
    with_ties = score_of(T.min(threshold.key, NAN_KEY - 1) + 1)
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
            bound = materialize(T.Select(threshold.passes_ties(own_first), with_ties, without_ties))
            passing = _greater(held, bound, row.digits)
            if T.isnan(bound):
                passing = T.Select(threshold.passes_nan(own_first), ALL_BITS, _numbers(held))
            passing &= radix.column_range(own_first, cursor, end)
        count = materialize(popcount(passing))
        whole_packs = materialize(popcount(T.cast(T.ballot(count == 32), T.uint32)))
        prefix = warp_prefix_sum(count)
        totals = share_among_warps(shortlist.warp_tables, prefix, turn)
        turn ^= 1
        before = materialize(length + prefix - count + T.warp_reduce_sum(of_lower_warps(totals)))
        length += T.warp_reduce_sum(totals)
        fits = materialize(before + count <= shortlist.capacity)
        if whole_packs > _MAX_WHOLE_PACKS:
            _append_by_lanes(
                shortlist, row, own_first, T.Select(fits, passing, T.uint32(0)), before
            )
        elif count > 0 and fits:
            entry = before
            for i in T.unroll(32):
                if passing >> i & 1 != 0:
                    shortlist.scores[entry] = held[i]
                    shortlist.columns[entry] = own_first + i
                    entry += 1
        if before <= shortlist.capacity and not fits:
            shortlist.overflow[0] = own_first
            shortlist.overflow[1] = before
    await_all_fetches()
    full = materialize(length > shortlist.capacity)
    cursor = T.Select(full, T.max(shortlist.overflow[0], cursor), end)
    length = T.Select(full, shortlist.overflow[1], length)


@T.macro
def _append_by_lanes(
    shortlist: Shortlist, row: ScoreRow, own_first: Expr, passing: Expr, before: Expr
) -> None:
    """The warp appends a pack at a time, and each lane fetches one score of it again."""
    lane = lane_index()
    for quarter in T.serial(4):
        for i in T.unroll(8):
            pack = quarter * 8 + i
            members = materialize(T.shfl_sync(passing, pack))
            entry = materialize(T.shfl_sync(before, pack) + popcount(members & bits_below(lane)))
            column = materialize(own_first + (pack - lane) * 32 + lane)
            if members >> lane & 1 != 0:
                index = (row.offset * 4 + column,)
                tiles.fetch_elements(row.scores, index, shortlist.scores, (entry,), 1, None)
                shortlist.columns[entry] = column


@T.macro
def _numbers(held: Buffer) -> Expr:
    """The set of a pack's scores that are not NaN. No bound would let minus infinity pass."""
    numbers = T.alloc_var(T.uint32)
    numbers = 0
    for i in T.unroll(32):
        numbers |= T.Select(T.isnan(held[i]), T.uint32(0), T.uint32(1) << i)
    return numbers


@T.macro
def _greater(held: Buffer, bound: Expr, digits: int) -> Expr:
    """The set of a pack's scores above `bound`, gathered from the sign bits of `bound - score`.

    That difference is never negative if either is NaN.
    """
    halves = T.alloc_local((2,), T.uint32)
    for half in T.unroll(2):
        halves[half] = 0
    for i in T.unroll(16):
        for half in T.unroll(2):
            score = rounded(held[16 * half + 15 - i], digits)
            difference = T.reinterpret(T.ieee_sub(bound, score), T.uint32)
            halves[half] = T.call_extern(T.uint32, "__funnelshift_l", difference, halves[half], 1)
    return halves[1] << 16 | halves[0]
