"""The three-stage estimate's block sums, from stored scores and their rows' merged statistics:

    sums[I, J] = sum over i in I and j in J of 2^(scale * scores[i, j] - maxima[i]) / totals[i]

Rows from `real_rows` on are left out, and so are the entries with `j > diagonal + i`.
"""

import tilelang.language as T

from cann_ops_tilelang._cuda import softmax
from cann_ops_tilelang._cuda.primitives import materialize, sum_over_lanes
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang.attention.xattention.cuda import weights

_THREADS = 128


def normalise_program(block_rows: int) -> Program:
    """A CTA has one row of blocks. Each thread sums a column, and a block's lanes add those up."""
    all_heads, rows, columns = T.dynamic("all_heads, rows, columns")
    q_blocks, k_blocks = T.dynamic("q_blocks, k_blocks")

    @T.prim_func
    def xattn_normalise(
        scores: T.Tensor((all_heads, rows, columns), T.float32),
        maxima: T.Tensor((all_heads, rows), T.float32),
        totals: T.Tensor((all_heads, rows), T.float32),
        sums: T.Tensor((all_heads, q_blocks, k_blocks), T.float32),
        scale: T.float32,
        real_rows: T.int32,
        diagonal: T.int32,
    ) -> None:
        with T.Kernel(all_heads * q_blocks, threads=_THREADS) as cta:
            softmax.fast_exponentials()
            origins = T.alloc_shared((block_rows,), T.float32)
            factors = T.alloc_shared((block_rows,), T.float32)
            loaded = T.alloc_local((block_rows,), T.float32)
            total = T.alloc_var(T.float32)
            first = T.alloc_var(T.int32)
            thread = T.get_thread_binding()
            head = materialize(T.truncdiv(cta, q_blocks))
            q_block = materialize(cta - head * q_blocks)
            top = q_block * block_rows

            if thread < block_rows:
                row = materialize(T.min(top + thread, rows - 1))
                origins[thread] = softmax.max_or_zero(maxima[head, row])
                factors[thread] = weights.reciprocal(totals[head, row])
            T.sync_threads()

            first = 0
            while first < columns:
                column = materialize(first + thread)
                total = 0
                if column < T.min(columns, diagonal + top + block_rows):
                    for i in T.unroll(block_rows):
                        loaded[i] = scores[head, materialize(T.min(top + i, rows - 1)), column]
                    for i in T.unroll(block_rows):
                        share = T.exp2(weights.logit(loaded[i], scale) - origins[i]) * factors[i]
                        counts = top + i < real_rows and column <= diagonal + top + i
                        total += T.Select(counts, share, T.float32(0))
                sum_over_lanes(total, block_rows)
                if column < columns and thread % block_rows == 0:
                    sums[head, q_block, column // block_rows] = total
                first += _THREADS

    return xattn_normalise
