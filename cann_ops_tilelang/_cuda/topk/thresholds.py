"""Thresholds for the filter, and how to estimate a good one from a sample of the row.

    threshold = median over the sampling warps of (the 5th best of that warp's samples)

This is a sampled quantile. The row is sampled at a stride for which each of eight warps expects two
of the top k scores among its own samples. A warp's fifth best sample then estimates the score of
rank 2.5 k, and the median of the eight estimates is the threshold. So about 2.5 k scores pass it.
If the scores are independent, fewer than k pass in about one row of 50,000.
"""

import tilelang.language as T

from cann_ops_tilelang._cuda.primitives import ALL_BITS, Expr, materialize, share_among_warps
from cann_ops_tilelang._cuda.topk import radix
from cann_ops_tilelang._cuda.topk.radix_select import rounded
from cann_ops_tilelang._cuda.topk.shortlist import ScoreRow, Shortlist, await_own_fetches

_SAMPLING_WARPS, _EXPECTED_HITS, _SAMPLE_RANK = 8, 2, 5
# A smaller k is sampled as if it were this one, which bounds the number of samples.
_MIN_SAMPLED_TOPK = 1024
_SAMPLES_IN_FLIGHT = 6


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
def estimate(shortlist: Shortlist, row: ScoreRow) -> Expr:
    """The samples pass through the shortlist, which must be empty."""
    warps = min(shortlist.threads // 32, _SAMPLING_WARPS)
    threads = 32 * warps
    stride = max(shortlist.topk, _MIN_SAMPLED_TOPK) // (warps * _EXPECTED_HITS)
    lane_best, quantile = T.alloc_var(T.uint32), T.alloc_var(T.uint32)
    sample, rank = T.alloc_var(T.int32), T.alloc_var(T.int32)
    thread = T.get_thread_binding()

    # Consecutive samples go to different warps. A lane keeps only the best of its own.
    lane_best = ALL_BITS
    sample = thread % 32 * warps + thread // 32
    while thread < threads and row.begin + sample * stride < row.end:
        # The offset within a stride varies, so that no period of the scores falls in step with it.
        numbers = [sample + i * threads for i in range(_SAMPLES_IN_FLIGHT)]
        columns = [
            materialize(row.begin + number * stride + number * 37 % stride) for number in numbers
        ]
        for i, column in enumerate(columns):
            if column < row.end:
                row.fetch(column // 4, shortlist.scores, i * threads + thread)
        await_own_fetches()
        for i, column in enumerate(columns):
            key = key_of(
                rounded(shortlist.scores[(i * threads + thread) * 4 + column % 4], row.digits)
            )
            lane_best = T.min(lane_best, T.Select(column < row.end, key, ALL_BITS))
        sample += _SAMPLES_IN_FLIGHT * threads

    # Each warp takes out its best remaining key, until it comes to the one of the wanted rank.
    for _ in T.unroll(_SAMPLE_RANK):
        quantile = T.warp_reduce_min(lane_best)
        lane_best = T.Select(lane_best == quantile, ALL_BITS, lane_best)

    # The median is the worst of the warps' estimates that at most half of them beat.
    quantiles = gather_warp_keys(shortlist, quantile)
    rank = 0
    for other in T.unroll(warps):
        rank += T.cast(T.shfl_sync(quantiles, other) < quantiles, T.int32)
    in_better_half = T.And(thread % 32 < warps, rank <= warps // 2)
    median = materialize(T.warp_reduce_max(T.Select(in_better_half, quantiles, T.uint32(0))))
    # The threshold lies just below the median, so that the scores that equal it pass.
    return score_of(T.min(median, ALL_BITS - 1) + 1)
