"""The one-call estimate's second kernel, which turns the results of `block_masses` into block sums.

With `m[i, t]` and `l[i, t]` the two `stats` of strided row `i` in tile `t`:

    M[i]                  = max over t of m[i, t]
    Z[i]                  = sum over t of l[i, t] * 2^(m[i, t] - M[i])
    sums[q_block, (t, b)] = sum over i in q_block of masses[i, t, b] * 2^(m[i, t] - M[i]) / Z[i]

A CTA has one block of queries of one head.
"""

import tilelang.language as T

from cann_ops_tilelang._cuda import softmax
from cann_ops_tilelang._cuda.primitives import materialize, max_over_lanes, sum_over_lanes
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang.attention.xattention.cuda import weights
from cann_ops_tilelang.attention.xattention.cuda.plan import TILE_COLUMNS

_THREADS = 128


def block_sums_program(block_rows: int) -> Program:
    chunk_heads, chunk_rows, column_tiles = T.dynamic("chunk_heads, chunk_rows, column_tiles")
    all_heads, q_blocks, k_blocks = T.dynamic("all_heads, q_blocks, k_blocks")
    tile_blocks = TILE_COLUMNS // block_rows
    row_lanes = _THREADS // block_rows

    @T.prim_func
    def xattn_block_sums(
        masses: T.Tensor((chunk_heads, chunk_rows, column_tiles, tile_blocks), T.float32),
        stats: T.Tensor((chunk_heads, chunk_rows, column_tiles, 2), T.float32),
        sums: T.Tensor((all_heads, q_blocks, k_blocks), T.float32),
        first_head: T.int32,
        heads: T.int32,
        first_row: T.int32,
        rows: T.int32,
        diagonal: T.int32,
    ) -> None:
        with T.Kernel(heads, T.ceildiv(rows, block_rows), threads=_THREADS) as (head, q_block):
            softmax.fast_exponentials()
            origins = T.alloc_shared((block_rows,), T.float32)
            factors = T.alloc_shared((block_rows,), T.float32)
            row_max = T.alloc_var(T.float32)
            total = T.alloc_var(T.float32)
            index = T.alloc_var(T.int32)
            thread = T.get_thread_binding()
            top = q_block * block_rows
            last_seen = diagonal + top + block_rows - 1
            seen_blocks = materialize(T.min(last_seen // block_rows + 1, k_blocks))
            seen_tiles = T.ceildiv(seen_blocks, tile_blocks)

            # A few lanes share a row, and combine its tiles' statistics into M and Z.
            row = top + thread // row_lanes
            row_max = weights.MASKED
            index = thread % row_lanes
            while index < seen_tiles:
                row_max = T.max(row_max, stats[head, row, index, 0])
                index += row_lanes
            max_over_lanes(row_max, row_lanes)
            row_max = softmax.max_or_zero(row_max)
            total = 0
            index = thread % row_lanes
            while index < seen_tiles:
                total += stats[head, row, index, 1] * T.exp2(stats[head, row, index, 0] - row_max)
                index += row_lanes
            sum_over_lanes(total, row_lanes)
            if thread % row_lanes == 0:
                origins[thread // row_lanes] = row_max
                factors[thread // row_lanes] = weights.reciprocal(total)
            T.sync_threads()

            # Then each thread sums whole key blocks.
            index = thread
            while index < k_blocks:
                total = 0
                if index < seen_blocks:
                    for i in T.unroll(block_rows):
                        place = head, top + i, index // tile_blocks
                        mass = masses[(*place, index % tile_blocks)]
                        share = mass * T.exp2(stats[(*place, 0)] - origins[i]) * factors[i]
                        total += T.Select(top + i < rows, share, T.float32(0))
                sums[first_head + head, first_row // block_rows + q_block, index] = total
                index += _THREADS

    return xattn_block_sums
