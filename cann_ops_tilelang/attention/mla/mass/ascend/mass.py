"""The mass of each listed key, in the order of the places.

    sums[s] = sum_h exp(scale * q[h] . K[s] - lse[h])

`_ascend/sparse/head_sums.py` has the pipeline and its diagram. A key is read once for all heads.
"""

import functools

import tilelang.ascend.language as T
from tilelang.ascend.language import simd as S

from cann_ops_tilelang._ascend.dialect import Scalar, Vector, schedule_by_hand
from cann_ops_tilelang._ascend.sparse.head_sums import CubeCore, Exchange, VectorCore
from cann_ops_tilelang._ascend.sparse.keys import Cache, KeyLoader, rows_parameter
from cann_ops_tilelang._ascend.sparse.operands import heads_parameter
from cann_ops_tilelang._ascend.sparse.steps import WorkItems, walk
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang.attention.mla.ascend.fetched import Fetched
from cann_ops_tilelang.attention.mla.formats import BF16, LATENT_DIM, ROPE_DIM

# Three tiles and two queries of 128 heads fill L1.
_TILE = 64


def _probability(scale: Scalar, scores: Vector, lse: Vector, heads: Vector) -> Vector:
    return S.vexp(S.vsub(S.vmuls(scores, scale), lse), heads)


@functools.cache
def mass_program(group: int, dim: int, cores: int) -> Program:
    queries, heads, parts, width = T.dynamic("queries, heads, parts, width")
    used = slice(1 + (dim > LATENT_DIM))  # of the queries' two parts

    @T.prim_func
    def mla_mass(
        sums: T.Tensor((queries, width), "float32"),
        q: heads_parameter("q", queries, heads, LATENT_DIM),
        q_rope: heads_parameter("q_rope", queries, heads, ROPE_DIM),
        lse: T.Tensor((queries, heads), "float32"),
        latent: rows_parameter("latent"),
        rope: rows_parameter("rope"),
        places: T.Tensor((queries, parts, width), "uint32"),
        lengths: T.Tensor((queries,), "int32"),
        scale: T.float32,
    ) -> None:
        schedule_by_hand()
        with T.Kernel(cores) as core:
            exchange, items = Exchange(_TILE, dim, group), WorkItems(lengths, _TILE)
            cube = CubeCore(exchange, (q, q_rope)[used], cores)

            with T.Cube():
                cube.start()
                walk(items, core, cores, cube)
                cube.end()

            with T.Vector() as half:
                fetched = Fetched(_TILE // 2, dim, BF16)
                loader = KeyLoader(half, Cache(latent, rope, places), fetched, [exchange.keys])
                term = functools.partial(_probability, scale)
                vector = VectorCore(exchange, loader, term, lse, sums)
                vector.start()
                walk(items, core, cores, vector)

    return mla_mass
