"""Lets the query-major scorer store each key's estimate beside its score.

    estimates[m, t * TILE + j] = estimate(m, key j of tile t)    for each row m of a work item

This takes one more GEMM for a tile, with the summed queries of the whole row group. The estimates
lie as the scores do, in the third of the workspace that follows the scores' `capacity`.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import tilelang.language as T

from cann_ops_tilelang._cuda import tiles
from cann_ops_tilelang._cuda.primitives import Buffer, Expr, materialize, warp_index
from cann_ops_tilelang.attention.hisa.cuda.candidates import estimates
from cann_ops_tilelang.attention.hisa.cuda.score import dots
from cann_ops_tilelang.attention.hisa.cuda.shapes import TILE


def first_estimate(capacity: Expr) -> Expr:
    """Its place in the workspace, counted in estimates."""
    return 2 * capacity * TILE


@dataclass(frozen=True)
class Estimator:
    summed: Buffer
    accumulators: list[Buffer]
    workspace: Buffer  # as pairs of estimates
    capacity: Expr
    threads: int
    arch: str


@T.macro
def allocate(
    scores: Buffer, capacity: Expr, group_rows: int, dim: int, threads: int, arch: str
) -> Estimator:
    members = max(group_rows, 8)
    summed = tiles.operand(1, members, dim, T.float8_e4m3fn)
    accumulators = [tiles.accumulator(threads // 2, members) for _ in range(2)]
    workspace = T.view(scores, (scores.shape[0] * scores.shape[1],), T.uint32)
    return Estimator(summed, accumulators, workspace, capacity, threads, arch)


@T.macro
def sum_queries(
    estimator: Estimator, q: Buffer, weights: Buffer, first_row: Expr, rows: Expr
) -> None:
    """The warps take the group's rows in turn. A fence and a barrier must follow."""
    member = T.alloc_var(T.int32)
    member = T.shfl_sync(warp_index(), 0)
    while member < rows:
        packed, column, writes = estimates.sum_query(q, weights, materialize(first_row + member))
        if writes:
            estimates.put(estimator.summed, (0, member), column, packed)
        member += estimator.threads // 32


@T.macro
def store_tile(
    estimator: Estimator,
    slabs: Sequence[Buffer],
    scale: Expr,
    offset: Expr,
    pitch: Expr,
    rows: Expr,
) -> None:
    """A team calls this. `offset` is that of the score of this thread's key for the first row."""
    pair = T.alloc_local((2,), T.uint32)
    for accumulator in estimator.accumulators:
        T.clear(accumulator)  # or its registers would be kept through the scorer's own GEMMs
    dots.start_gemms(slabs, estimator.summed, 0, estimator.accumulators, estimator.arch)
    scales = estimates.quad_scales(scale)
    tiles.finish_gemms(estimator.arch, *estimator.accumulators)
    for octet in T.unroll(estimator.summed.shape[1] // 8):
        for i in T.unroll(2):
            member = tiles.own_column(octet, i)
            if member < rows:
                for j, word in enumerate(
                    estimates.quad_words(estimator.accumulators, scales, octet, i)
                ):
                    pair[j] = word
                place = first_estimate(estimator.capacity) + offset + member * pitch
                quad = materialize(place // 4)
                for j in T.vectorized(2):
                    estimator.workspace[quad * 2 + j] = pair[j]
