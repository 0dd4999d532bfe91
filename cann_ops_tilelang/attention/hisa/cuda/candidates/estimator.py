"""Lets the query-major scorer of a decoding step store each key's estimate beside its score.

    estimates[m, t * TILE + j] = estimate(m, key j of tile t)    for each row m of a work item

This takes one more GEMM for a tile, with the summed queries of the whole row group.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import tilelang.language as T

from cann_ops_tilelang._cuda import tiles
from cann_ops_tilelang._cuda.primitives import Buffer, Expr, materialize, warp_index
from cann_ops_tilelang.attention.hisa.cuda.candidates import estimates, storage
from cann_ops_tilelang.attention.hisa.cuda.candidates.storage import StoredEstimates
from cann_ops_tilelang.attention.hisa.cuda.candidates.sum_queries import sum_query
from cann_ops_tilelang.attention.hisa.cuda.row_table import Round
from cann_ops_tilelang.attention.hisa.cuda.score import dots
from cann_ops_tilelang.attention.hisa.cuda.score.tile_scheduler import WorkItem


@dataclass(frozen=True)
class Estimator:
    stored: StoredEstimates
    summed: Buffer
    accumulators: list[Buffer]
    threads: int
    arch: str


@T.macro
def allocate(
    stored: StoredEstimates, group_rows: int, dim: int, threads: int, arch: str
) -> Estimator:
    summed = tiles.operand(1, group_rows, dim, T.float8_e4m3fn)
    accumulators = [tiles.accumulator(threads // 2, group_rows) for _ in range(2)]
    return Estimator(stored, summed, accumulators, threads, arch)


@T.macro
def sum_queries(
    estimator: Estimator, q: Buffer, weights: Buffer, first_row: Expr, rows: Expr
) -> None:
    """The warps take the group's rows in turn. A fence and a barrier must follow."""
    member = T.alloc_var(T.int32)
    member = T.shfl_sync(warp_index(), 0)
    while member < rows:
        sum_query(estimator.summed, (0, member), q, weights, materialize(first_row + member))
        member += estimator.threads // 32


@T.macro
def store_tile(
    estimator: Estimator,
    slabs: Sequence[Buffer],
    scale: Expr,
    current: Round,
    item: WorkItem,
    tile: Expr,
) -> None:
    """A team calls this."""
    for accumulator in estimator.accumulators:
        T.clear(accumulator)  # or its registers would be kept through the scorer's own GEMMs
    dots.start_gemms(slabs, estimator.summed, 0, estimator.accumulators, estimator.arch)
    scales = estimates.quad_scales(scale)
    tiles.finish_gemms(estimator.arch, *estimator.accumulators)
    storage.store_tile(estimator.stored, estimator.accumulators, scales, current, item, tile)
