"""The backward pass: the gradients of the queries and of the keys.

    E = exp((S - origin) * scale)        P = E * norm        dS = E * (scale * norm * dP + shift)
    dQ = dS K                            dK = dS^T Q + P^T dO

`factors.py` has left `origin`, `norm` and `shift`. `_ascend/sparse/backward` has the pipeline and
its diagram. There X is dS, and Y is P.
"""

import functools
from collections.abc import Sequence

import tilelang.ascend.language as T
from tilelang.ascend.language import simd as S
from tilelang.language.meta import inline

from cann_ops_tilelang._ascend.dialect import Buffer, Scalar, Vector, materialize, schedule_by_hand
from cann_ops_tilelang._ascend.sparse.backward.cube import CubeCore
from cann_ops_tilelang._ascend.sparse.backward.exchange import GROUP, TILE, Exchange, Wanted
from cann_ops_tilelang._ascend.sparse.backward.vector import GradScores, KeyGradient, VectorCore
from cann_ops_tilelang._ascend.sparse.keys import Cache, KeyLoader, rows_parameter
from cann_ops_tilelang._ascend.sparse.operands import heads_parameter
from cann_ops_tilelang._ascend.sparse.steps import Heads, Step, WorkItems, walk
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang.attention.mla.formats import BF16, LATENT_DIM, ROPE_DIM

from . import row_stats
from .factors import FACTORS, GRAD_SINK, NORM, ORIGIN, SHIFT
from .fetched import Fetched


class _Softmax:
    def __init__(self, heads: Heads, factors: Buffer, scale: Scalar) -> None:
        self.heads, self.factors, self.scale = heads, factors, scale
        self.own = T.alloc_shared((2, GRAD_SINK, heads.rows), "float32")

    @inline
    def fetch(self, step: Step, stage: Scalar) -> None:
        query = materialize(step.items.query(step.item))
        first = materialize(self.heads.first(step.items.group(step.item)))
        own = slice(first, first + self.heads.rows)
        T.copy(self.factors[query, :GRAD_SINK, own], self.own[stage, :, :])

    @inline
    def grad_scores(
        self, stage: Scalar, head: Scalar, scores: Sequence[Vector], listed: Vector
    ) -> tuple[Vector, Vector]:
        origin, norm, shift = (
            S.vld(self.own[stage, plane, head], "BRC_B32") for plane in (ORIGIN, NORM, SHIFT)
        )
        exponential = row_stats.exponential(scores[0], origin, self.scale, listed)
        slope = S.vadd(S.vmul(scores[1], S.vmuls(norm, self.scale)), shift)
        return S.vmul(exponential, slope), S.vmul(exponential, norm)

    def finish(self, step: Step, grad_q: Buffer) -> None:
        """dQ is final as it is."""


@functools.cache
def gradients_program(dim: int, has_extra: bool, cores: int) -> Program:
    """It adds to `grad_keys`, which has a row for each slot, unless `key_gradients` is 0.

    With `has_extra`, those of the second cache start at `first_extra`.
    """
    queries, heads, padded, parts, width = T.dynamic("queries, heads, padded, parts, width")
    slot_parts, extra_parts, extra_width = T.dynamic("slot_parts, extra_parts, extra_width")
    slot_count = T.dynamic("slot_count", "int64")
    used = slice(1 + (dim > LATENT_DIM))  # of the queries' two parts

    @T.prim_func
    def mla_gradients(
        grad_q: heads_parameter("grad_q", queries, heads, LATENT_DIM),
        grad_q_rope: heads_parameter("grad_q_rope", queries, heads, ROPE_DIM),
        grad_keys: T.Tensor((slot_count, dim), "float32"),
        q: heads_parameter("q", queries, heads, LATENT_DIM),
        q_rope: heads_parameter("q_rope", queries, heads, ROPE_DIM),
        grad_out: T.Tensor((queries, heads, LATENT_DIM), "bfloat16"),
        factors: T.Tensor((queries, FACTORS, padded), "float32"),
        latent: rows_parameter("latent"),
        rope: rows_parameter("rope"),
        places: T.Tensor((queries, parts, width), "uint32"),
        slots: T.Tensor((queries, slot_parts, width), "uint32"),
        lengths: T.Tensor((queries,), "int32"),
        extra_kv: rows_parameter("extra_kv"),
        extra_places: T.Tensor((queries, extra_parts, extra_width), "uint32"),
        extra_slots: T.Tensor((queries, slot_parts, extra_width), "uint32"),
        extra_lengths: T.Tensor((queries,), "int32"),
        first_extra: T.int32,
        key_gradients: T.int32,
        scale: T.float32,
    ) -> None:
        schedule_by_hand()
        with T.Kernel(cores) as core:
            exchange = Exchange(dim, True, Wanted(queries=True, keys=key_gradients != 0))
            items = WorkItems(
                lengths,
                TILE,
                T.ceildiv(heads, GROUP),
                extra_lengths=extra_lengths if has_extra else None,
            )
            cube = CubeCore(exchange, (q, q_rope)[used], grad_out, cores)

            with T.Cube():
                cube.start()
                walk(items, core, cores, cube)
                cube.end()

            with T.Vector() as half:
                own, cache = Heads(half, GROUP, heads), Cache(latent, rope, places)
                second = Cache(extra_kv, extra_kv, extra_places) if has_extra else None
                of_extra = (extra_slots, first_extra) if has_extra else ()
                vector = VectorCore(
                    KeyLoader(half, cache, Fetched(TILE // 2, dim, BF16), [exchange.keys], second),
                    GradScores(own, exchange, _Softmax(own, factors, scale)),
                    (grad_q, grad_q_rope)[used],
                    KeyGradient(half, exchange, slots, grad_keys, *of_extra),
                )
                vector.start()
                walk(items, core, cores, vector)
                vector.end()

    return mla_gradients
