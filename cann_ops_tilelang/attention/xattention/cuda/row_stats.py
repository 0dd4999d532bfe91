"""The three-stage form's softmax statistics: of one chunk of keys, and merged over chunks."""

import tilelang.language as T

from cann_ops_tilelang._cuda import softmax
from cann_ops_tilelang._cuda.primitives import materialize
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang.attention.xattention.cuda import weights

_THREADS = 128
_WARPS = _THREADS // 32
# Loads that a lane has in flight.
_BATCH = 16


def partial_stats_program() -> Program:
    """A warp a row."""
    all_rows, columns = T.dynamic("all_rows, columns")

    @T.prim_func
    def xattn_partial_stats(
        scores: T.Tensor((all_rows, columns), T.float32),
        maxima: T.Tensor((all_rows,), T.float32),
        totals: T.Tensor((all_rows,), T.float32),
        scale: T.float32,
        rows: T.int32,
        diagonal: T.int32,
    ) -> None:
        with T.Kernel(T.ceildiv(all_rows, _WARPS), threads=_THREADS) as cta:
            softmax.fast_exponentials()
            logits = T.alloc_local((_BATCH,), T.float32)
            peak = T.alloc_var(T.float32)
            total = T.alloc_var(T.float32)
            batch_total = T.alloc_var(T.float32)
            column = T.alloc_var(T.int32)
            lane = T.get_thread_binding() % 32
            row = materialize(cta * _WARPS + T.get_thread_binding() // 32)
            if row < all_rows:
                seen = materialize(T.min(diagonal + T.truncmod(row, rows) + 1, columns))
                peak = weights.HIDDEN
                total = 0
                column = lane
                while column < seen:
                    earlier_peak = materialize(peak)
                    for i in T.unroll(_BATCH):
                        logits[i] = scores[row, T.min(column + 32 * i, seen - 1)]
                    for i in T.unroll(_BATCH):
                        logit = weights.logit(logits[i], scale)
                        logits[i] = T.Select(column + 32 * i < seen, logit, weights.HIDDEN)
                        peak = T.max(peak, logits[i])
                    origin = materialize(weights.origin_of(peak))
                    batch_total = 0
                    for i in T.unroll(_BATCH):
                        batch_total += T.exp2(logits[i] - origin)
                    total = total * T.exp2(earlier_peak - origin) + batch_total
                    column += 32 * _BATCH

                row_peak = materialize(T.warp_reduce_max(peak))
                total = T.warp_reduce_sum(total * T.exp2(peak - weights.origin_of(row_peak)))
                if lane == 0:
                    maxima[row] = row_peak
                    totals[row] = total

    return xattn_partial_stats


def merge_stats_program() -> Program:
    """A thread a row."""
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
            peak = T.alloc_var(T.float32)
            total = T.alloc_var(T.float32)
            row = materialize(cta * _THREADS + T.get_thread_binding())
            if row < rows:
                peak = weights.HIDDEN
                for chunk in T.serial(chunks):
                    peak = T.max(peak, chunk_maxima[chunk, row])
                total = 0
                for chunk in T.serial(chunks):
                    rescale = T.exp2(chunk_maxima[chunk, row] - weights.origin_of(peak))
                    total += chunk_totals[chunk, row] * rescale
                maxima[row] = peak
                totals[row] = total

    return xattn_merge_stats
