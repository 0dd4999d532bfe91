"""The three-stage estimate's softmax statistics.

`partial_stats` takes one chunk of keys, with `j` over the columns up to `diagonal + i`:

    maxima[i] = max over j of scale * scores[i, j]
    totals[i] = sum over j of 2^(scale * scores[i, j] - maxima[i])

`merge_stats` then combines those of all chunks `c`:

    maxima[i] = max over c of chunk_maxima[c, i]
    totals[i] = sum over c of chunk_totals[c, i] * 2^(chunk_maxima[c, i] - maxima[i])
"""

import tilelang.language as T

from cann_ops_tilelang._cuda import softmax
from cann_ops_tilelang._cuda.primitives import lane_index, materialize, warp_index
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang.attention.xattention.cuda import weights

_THREADS = 128
_WARPS = _THREADS // 32
# The number of loads that a lane has in flight.
_BATCH = 16


def partial_stats_program() -> Program:
    """Each warp has a row, and each lane keeps an online softmax of its own columns."""
    all_rows, columns = T.dynamic("all_rows, columns")

    @T.prim_func
    def xattn_partial_stats(
        scores: T.Tensor((all_rows, columns), T.float32),
        maxima: T.Tensor((all_rows,), T.float32),
        totals: T.Tensor((all_rows,), T.float32),
        scale: T.float32,
        head_rows: T.int32,  # the rows of one head
        diagonal: T.int32,
    ) -> None:
        with T.Kernel(T.ceildiv(all_rows, _WARPS), threads=_THREADS) as cta:
            softmax.fast_exponentials()
            logits = T.alloc_local((_BATCH,), T.float32)
            lane_max = T.alloc_var(T.float32)
            total = T.alloc_var(T.float32)
            batch_total = T.alloc_var(T.float32)
            column = T.alloc_var(T.int32)
            lane = lane_index()
            row = materialize(cta * _WARPS + warp_index())
            if row < all_rows:
                seen = materialize(T.min(diagonal + T.truncmod(row, head_rows) + 1, columns))
                lane_max = weights.MASKED
                total = 0
                column = lane
                while column < seen:
                    earlier_max = materialize(lane_max)
                    for i in T.unroll(_BATCH):
                        logits[i] = scores[row, T.min(column + 32 * i, seen - 1)]
                    for i in T.unroll(_BATCH):
                        logit = weights.logit(logits[i], scale)
                        logits[i] = T.Select(column + 32 * i < seen, logit, weights.MASKED)
                        lane_max = T.max(lane_max, logits[i])
                    origin = materialize(softmax.max_or_zero(lane_max))
                    batch_total = 0
                    for i in T.unroll(_BATCH):
                        batch_total += T.exp2(logits[i] - origin)
                    total = total * T.exp2(earlier_max - origin) + batch_total
                    column += 32 * _BATCH

                row_max = materialize(T.warp_reduce_max(lane_max))
                total = T.warp_reduce_sum(total * T.exp2(lane_max - softmax.max_or_zero(row_max)))
                if lane == 0:
                    maxima[row] = row_max
                    totals[row] = total

    return xattn_partial_stats


def merge_stats_program() -> Program:
    """Each thread has a row."""
    chunks, rows = T.dynamic("chunks, rows")

    @T.prim_func
    def xattn_merge_stats(
        chunk_maxima: T.Tensor((chunks, rows), T.float32),
        chunk_totals: T.Tensor((chunks, rows), T.float32),
        maxima: T.Tensor((rows,), T.float32),
        totals: T.Tensor((rows,), T.float32),
    ) -> None:
        with T.Kernel(T.ceildiv(rows, _THREADS), threads=_THREADS) as cta:
            softmax.fast_exponentials()
            row_max = T.alloc_var(T.float32)
            total = T.alloc_var(T.float32)
            row = materialize(cta * _THREADS + T.get_thread_binding())
            if row < rows:
                row_max = weights.MASKED
                for chunk in T.serial(chunks):
                    row_max = T.max(row_max, chunk_maxima[chunk, row])
                total = 0
                for chunk in T.serial(chunks):
                    rescale = T.exp2(chunk_maxima[chunk, row] - softmax.max_or_zero(row_max))
                    total += chunk_totals[chunk, row] * rescale
                maxima[row] = row_max
                totals[row] = total

    return xattn_merge_stats
