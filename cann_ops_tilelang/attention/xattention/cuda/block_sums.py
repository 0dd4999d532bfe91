"""The one-call estimate's second kernel: normalise each row's masses, and sum a block's rows."""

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
            peak = T.alloc_var(T.float32)
            total = T.alloc_var(T.float32)
            index = T.alloc_var(T.int32)
            thread = T.get_thread_binding()
            top = q_block * block_rows
            last_seen = diagonal + top + block_rows - 1
            seen_blocks = materialize(T.min(last_seen // block_rows + 1, k_blocks))
            seen_tiles = T.ceildiv(seen_blocks, tile_blocks)

            # A few lanes merge the statistics of each row's tiles.
            row = top + thread // row_lanes
            peak = weights.HIDDEN
            index = thread % row_lanes
            while index < seen_tiles:
                peak = T.max(peak, stats[head, row, index, 0])
                index += row_lanes
            max_over_lanes(peak, row_lanes)
            peak = weights.origin_of(peak)
            total = 0
            index = thread % row_lanes
            while index < seen_tiles:
                total += stats[head, row, index, 1] * T.exp2(stats[head, row, index, 0] - peak)
                index += row_lanes
            sum_over_lanes(total, row_lanes)
            if thread % row_lanes == 0:
                origins[thread // row_lanes] = peak
                factors[thread // row_lanes] = weights.reciprocal(total)
            T.sync_threads()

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
