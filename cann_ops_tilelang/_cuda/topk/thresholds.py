"""Thresholds for the filter, and how to estimate a good one from a sample of the row.

    threshold = median over the sampling warps of (the 5th best of that warp's samples)

This is a sampled quantile. The row is sampled at a stride for which each of eight warps expects two
of the top k scores among its own samples. A warp's fifth best sample then estimates the score of
rank 2.5 k, and the median of the eight estimates is the threshold. So about 2.5 k scores pass it.
If the scores are independent, fewer than k pass in about one row of 50,000.

Ties go to the lower column, so a sample is ranked by its score and then by its column, and a
threshold is such a pair. No two of them tie, and all this holds however many scores are equal.
"""

from dataclasses import dataclass

import tilelang.language as T

from cann_ops_tilelang._cuda.primitives import (
    ALL_BITS,
    Expr,
    lane_index,
    materialize,
    share_among_warps,
    warp_index,
)
from cann_ops_tilelang._cuda.topk import radix
from cann_ops_tilelang._cuda.topk.radix_select import rounded
from cann_ops_tilelang._cuda.topk.shortlist import ScoreRow, Shortlist, await_own_fetches

_SAMPLING_WARPS, _EXPECTED_HITS, _SAMPLE_RANK = 8, 2, 5
# A smaller k is sampled as if it were this one, which bounds the number of samples.
_MIN_SAMPLED_TOPK = 1024
_SAMPLES_IN_FLIGHT = 6

NAN_KEY = ALL_BITS
# As a threshold's column, these let no score pass that ties with it, or every one.
NO_TIES, ALL_TIES = -1, 2**31 - 1


@dataclass(frozen=True)
class Threshold:
    """A score passes if its key is lower, or if it is equal and its pack begins by `column`.

    So whatever passes ranks before whatever does not.
    """

    key: Expr
    column: Expr

    def passes_ties(self, first_column: Expr) -> Expr:
        return first_column <= self.column

    def passes_nan(self, first_column: Expr) -> Expr:
        return T.And(self.key == NAN_KEY, self.passes_ties(first_column))


@T.macro
def key_of(score: Expr) -> Expr:
    """An unsigned sort key, which is lower for a better score and highest for NaN."""
    bits = materialize(radix.order_key(score))
    return materialize(bits ^ T.Select(bits >> 31 == 0, T.uint32(2**31), ALL_BITS))


@T.macro
def score_of(key: Expr) -> Expr:
    """The inverse of `key_of`. A zero comes out positive, as the filter's comparison needs."""
    bits = materialize(key ^ T.Select(key >> 31 == 0, ALL_BITS, T.uint32(2**31)))
    return materialize(T.ieee_sub(T.float32(0), T.reinterpret(bits, T.float32)))


@T.macro
def gather_warp_keys(shortlist: Shortlist, key: Expr) -> Expr:
    """Lane `i` gets the key of warp `i`, or 0. A barrier follows, so the table is free again."""
    gathered = share_among_warps(shortlist.warp_tables, T.cast(key, T.int32), 0)
    T.sync_threads()
    return materialize(T.cast(gathered, T.uint32))


@T.macro
def estimate(shortlist: Shortlist, row: ScoreRow) -> tuple[Expr, Expr]:
    """A threshold's key and column. The samples pass through the shortlist, which must be empty."""
    warps = min(shortlist.threads // 32, _SAMPLING_WARPS)
    key, column = T.alloc_var(T.uint32), T.alloc_var(T.int32)
    _best_of_lane(shortlist, row, warps, key, column)

    # Each warp takes out its best remaining sample, until it comes to the one of the wanted rank.
    for _ in tuple(range(_SAMPLE_RANK - 1)):
        taken = _best_of_warp(key, column)[1]
        key = T.Select(column == taken, NAN_KEY, key)
        column = T.Select(column == taken, ALL_TIES, column)
    return _median(shortlist, warps, *_best_of_warp(key, column))


@T.macro
def _best_of_lane(
    shortlist: Shortlist, row: ScoreRow, warps: int, best_key: T.Ref, best_column: T.Ref
) -> None:
    """Consecutive samples go to different warps. A lane keeps only the best of its own."""
    threads, thread = 32 * warps, T.get_thread_binding()
    stride = max(shortlist.topk, _MIN_SAMPLED_TOPK) // (warps * _EXPECTED_HITS)
    sample = T.alloc_var(T.int32)
    sample = thread % 32 * warps + thread // 32
    best_key = NAN_KEY
    best_column = _sampled_column(row, sample, stride)
    while thread < threads and row.begin + sample * stride < row.end:
        columns = [
            materialize(_sampled_column(row, sample + i * threads, stride))
            for i in range(_SAMPLES_IN_FLIGHT)
        ]
        for i, column in enumerate(columns):
            if column < row.end:
                row.fetch(column // 4, shortlist.scores, i * threads + thread)
        await_own_fetches()
        for i, column in enumerate(columns):
            key = key_of(
                rounded(shortlist.scores[(i * threads + thread) * 4 + column % 4], row.digits)
            )
            better = materialize(column < row.end and key < best_key)
            best_key = T.Select(better, key, best_key)
            best_column = T.Select(better, column, best_column)
        sample += _SAMPLES_IN_FLIGHT * threads


def _sampled_column(row: ScoreRow, number: Expr, stride: int) -> Expr:
    """The offset within a stride varies, so that no period of the scores falls in step with it."""
    return row.begin + number * stride + number * 37 % stride


@T.macro
def _best_of_warp(key: Expr, column: Expr) -> tuple[Expr, Expr]:
    best_key = materialize(T.warp_reduce_min(key))
    return best_key, materialize(T.warp_reduce_min(T.Select(key == best_key, column, ALL_TIES)))


@T.macro
def _median(shortlist: Shortlist, warps: int, key: Expr, column: Expr) -> tuple[Expr, Expr]:
    """Of the estimates of the first `warps` warps, the one that half of them beat."""
    rank = T.alloc_var(T.int32)
    if lane_index() == 0:
        shortlist.warp_tables[0, warp_index()] = T.cast(key, T.int32)
        shortlist.warp_tables[1, warp_index()] = column
    T.sync_threads()
    keys, columns = (materialize(part) for part in _estimate_of(shortlist, lane_index() % warps))
    rank = 0
    for other in T.unroll(warps):
        rank += T.cast(_joined(*_estimate_of(shortlist, other)) < _joined(keys, columns), T.int32)
    T.sync_threads()
    in_worse_half = materialize(rank >= warps // 2)
    return _best_of_warp(
        materialize(T.Select(in_worse_half, keys, NAN_KEY)),
        materialize(T.Select(in_worse_half, columns, ALL_TIES)),
    )


def _estimate_of(shortlist: Shortlist, warp: Expr) -> tuple[Expr, Expr]:
    return T.cast(shortlist.warp_tables[0, warp], T.uint32), shortlist.warp_tables[1, warp]


def _joined(key: Expr, column: Expr) -> Expr:
    """One number that is lower for a better sample."""
    return T.cast(key, T.uint64) << 32 | T.cast(T.cast(column, T.uint32), T.uint64)
