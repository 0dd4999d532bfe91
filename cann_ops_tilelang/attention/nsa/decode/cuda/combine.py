"""Combines the splits of each branch, and adds up the branches under their gates.

    weight[s] = exp(scale * (row_max[s] - the highest row_max of the branch))
    branch    = sum_s weight[s] * partials[s] / sum_s weight[s] * row_sum[s]
    out       = sum_b gates[b] * branch[b]

A CTA has one head of one token, and a warp for each branch.
"""

import tilelang.language as T

from cann_ops_tilelang._cuda import LOG2_E, softmax, tiles
from cann_ops_tilelang._cuda.primitives import (
    Buffer,
    Expr,
    lane_index,
    materialize,
    max_over_lanes,
    pdl_wait,
    sum_over_lanes,
    warp_index,
)
from cann_ops_tilelang._cuda.softmax import INFINITY, max_or_zero
from cann_ops_tilelang._cuda.tiles import Index
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang.attention.nsa.contract import BRANCHES
from cann_ops_tilelang.attention.nsa.decode.cuda.plan import MAX_SPLITS, ROW_MAX, ROW_SUM

# The loads that a thread has in flight.
_BATCH = 8


def combine_splits_program(dim: int, dtype: str, arch: str) -> Program:
    tokens, heads, all_splits = T.dynamic("tokens, heads, all_splits")
    width = dim // 32

    @T.prim_func
    def nsa_combine_splits(
        split_stats: T.Tensor((tokens, heads, all_splits, 2), T.float32),
        partials: T.Tensor((tokens, heads, all_splits, dim), T.float32),
        gates: T.Tensor((tokens, heads, BRANCHES), dtype),
        scale: T.float32,
        compressed_splits: T.int32,
        selected_splits: T.int32,
        sliding_splits: T.int32,
        out: T.Tensor((tokens, heads, dim), dtype),
    ) -> None:
        with T.Kernel(heads, tokens, threads=32 * BRANCHES) as (head, token):
            softmax.fast_exponentials()
            tiles.set_passes()
            gated = T.alloc_shared((BRANCHES, dim), T.float32)
            vectors = T.alloc_local((_BATCH, width), T.float32)
            maxima = T.alloc_local((_BATCH,), T.float32)
            total = T.alloc_local((width,), T.float32)
            done = T.alloc_var(T.int32)
            branch, column = warp_index(), lane_index() * width
            ends = compressed_splits, compressed_splits + selected_splits
            first = materialize(T.Select(branch == 0, 0, T.Select(branch == 1, *ends)))
            later = T.Select(branch == 1, selected_splits, sliding_splits)
            count = materialize(T.Select(branch == 0, compressed_splits, later))

            pdl_wait(arch)
            row_max, factor = combine_split_stats(
                split_stats, (token, head), first, count, scale * LOG2_E
            )
            T.clear(total)
            done = 0
            while done < count:
                for i in T.unroll(_BATCH):
                    split = materialize(first + T.min(done + i, count - 1))
                    maxima[i] = T.Select(
                        done + i < count, split_stats[token, head, split, ROW_MAX], -INFINITY
                    )
                    for j in T.vectorized(width):
                        vectors[i, j] = partials[token, head, split, column + j]
                for i in T.unroll(_BATCH):
                    weight = materialize(T.exp2((maxima[i] - row_max) * (scale * LOG2_E)))
                    for j in T.unroll(width):
                        total[j] += weight * vectors[i, j]
                done += _BATCH
            gate = materialize(T.cast(gates[token, head, branch], T.float32) * factor)
            for j in T.vectorized(width):
                gated[branch, column + j] = gate * total[j]
            T.sync_threads()
            if branch == 0:
                for j in T.vectorized(width):
                    at = column + j
                    out[token, head, at] = gated[0, at] + gated[1, at] + gated[2, at]

    return nsa_combine_splits


@T.macro
def combine_split_stats(
    split_stats: Buffer, index: Index, first: Expr, count: Expr, scale: Expr
) -> tuple[Expr, Expr]:
    """The highest `row_max` of `count` splits from `first` on, and the inverse of their joint sum.

    A whole warp calls it. A row that saw no key gets two zeros.
    """
    maxima, sums = (T.alloc_local((MAX_SPLITS // 32,), T.float32) for _ in range(2))
    row_max, total = T.alloc_var(T.float32), T.alloc_var(T.float32)
    row_max = -INFINITY
    for i in T.unroll(MAX_SPLITS // 32):
        split = 32 * i + lane_index()
        maxima[i] = T.if_then_else(
            split < count, split_stats[(*index, first + split, ROW_MAX)], -INFINITY
        )
        sums[i] = T.if_then_else(split < count, split_stats[(*index, first + split, ROW_SUM)], 0.0)
        row_max = T.max(row_max, maxima[i])
    max_over_lanes(row_max, 32)
    row_max = max_or_zero(row_max)
    total = 0
    for i in T.unroll(MAX_SPLITS // 32):
        total += sums[i] * T.exp2((maxima[i] - row_max) * scale)
    sum_over_lanes(total, 32)
    return row_max, materialize(T.Select(total == 0, 0.0, 1 / total))
