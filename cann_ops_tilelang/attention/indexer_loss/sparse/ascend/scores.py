"""The indexer's score of each listed key, in the order of the slots.

    scores[s] = sum_h weights[h] * relu(q[h] . k[s])

`_ascend/sparse/head_sums.py` has the pipeline and its diagram.
"""

import functools

import tilelang.ascend.language as T
from tilelang.ascend.language import simd as S

from cann_ops_tilelang._ascend.dialect import Vector, schedule_by_hand
from cann_ops_tilelang._ascend.sparse.head_sums import CubeCore, Exchange, VectorCore
from cann_ops_tilelang._ascend.sparse.keys import rows_parameter
from cann_ops_tilelang._ascend.sparse.operands import heads_parameter
from cann_ops_tilelang._ascend.sparse.steps import WorkItems, walk
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang.attention.hisa.contract import MAX_HEADS

from .fetched import key_loader

_TILE = 128


def _weighted(dots: Vector, weights: Vector, heads: Vector) -> Vector:
    return S.vmul(S.vmaxs(dots, 0.0), weights, heads)


@functools.cache
def scores_program(dim: int, cores: int) -> Program:
    queries, heads, width = T.dynamic("queries, heads, width")

    @T.prim_func
    def loss_scores(
        scores: T.Tensor((queries, width), "float32"),
        q: heads_parameter("q", queries, heads, dim),
        k: rows_parameter("k"),
        weights: T.Tensor((queries, heads), "float32"),
        slots: T.Tensor((queries, 1, width), "uint32"),
        lengths: T.Tensor((queries,), "int32"),
    ) -> None:
        schedule_by_hand()
        with T.Kernel(cores) as core:
            exchange, items = Exchange(_TILE, dim, MAX_HEADS), WorkItems(lengths, _TILE)
            cube = CubeCore(exchange, [q], cores)

            with T.Cube():
                cube.start()
                walk(items, core, cores, cube)
                cube.end()

            with T.Vector() as half:
                loader = key_loader(half, k, slots, exchange.keys)
                vector = VectorCore(exchange, loader, _weighted, weights, scores)
                vector.start()
                walk(items, core, cores, vector)

    return loss_scores
