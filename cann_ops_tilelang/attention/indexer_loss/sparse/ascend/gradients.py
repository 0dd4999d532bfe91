"""The gradients of the queries, the weights and the keys, given G, that of the scores.

    A[h, s] = G[s] * [q[h] . k[s] > 0]        U = A K
    dq[h] = weights[h] * U[h]                 dweights[h] = q[h] . U[h]
    dk[s] += sum_h weights[h] * A[h, s] * q[h]

`_ascend/sparse/backward` has the pipeline and its diagram. There X is A, Y is the weighted A,
and dQ is U.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import tilelang.ascend.language as T
from tilelang.ascend.language import simd as S
from tilelang.language.meta import inline

from cann_ops_tilelang._ascend.dialect import (
    LANES,
    Buffer,
    Scalar,
    Vector,
    below,
    hardware_loop,
    materialize,
    on_pipe,
    schedule_by_hand,
)
from cann_ops_tilelang._ascend.sparse.backward.cube import CubeCore
from cann_ops_tilelang._ascend.sparse.backward.exchange import GROUP, TILE, Exchange, Wanted
from cann_ops_tilelang._ascend.sparse.backward.vector import (
    FREE_MUTEX,
    GradScores,
    KeyGradient,
    VectorCore,
)
from cann_ops_tilelang._ascend.sparse.keys import rows_parameter
from cann_ops_tilelang._ascend.sparse.operands import heads_parameter
from cann_ops_tilelang._ascend.sparse.steps import Heads, Step, WorkItems, walk
from cann_ops_tilelang._jit.programs import Program

from .fetched import key_loader

_ROWS, _GRAD_WEIGHTS = FREE_MUTEX, FREE_MUTEX + 1  # mutexes
_FINISHING = 2  # the stage of the weights that follows those of the steps


@dataclass(frozen=True)
class _Tensors:
    q: Buffer
    weights: Buffer
    grad_scores: Buffer
    grad_weights: Buffer


class _Relu:
    """A padded head has a query of zeros. So its A is 0, whatever stands in for its weight."""

    def __init__(self, heads: Heads, tensors: _Tensors) -> None:
        self.tensors, self.dim = tensors, int(tensors.q.shape[2])
        self.first, self.count = heads.first(0), heads.count(0)
        self.g = T.alloc_shared((2, TILE), "float32")
        self.weights = T.alloc_shared((_FINISHING + 1, heads.rows), "float32")
        self.q = T.alloc_shared((heads.rows, max(self.dim, LANES)), "bfloat16")
        self.grad_weights = T.alloc_shared((heads.rows,), "float32")

    @inline
    def fetch(self, step: Step, stage: Scalar) -> None:
        query, first = materialize(step.item), materialize(step.first_key)
        T.copy(self.tensors.grad_scores[query, first : first + TILE], self.g[stage, :])
        count = materialize(self.count)
        if count > 0:
            own = slice(self.first, self.first + count)
            T.copy(self.tensors.weights[query, own], self.weights[stage, :count])

    @inline
    def grad_scores(
        self, stage: Scalar, head: Scalar, scores: Sequence[Vector], listed: Vector
    ) -> tuple[Vector, Vector]:
        is_active, g = S.vcmps(scores[0], 0.0, listed, "gt"), S.vld(self.g[stage, 0])
        weight = S.vld(self.weights[stage, head], "BRC_B32")
        return S.vmuls(g, 1.0, is_active), S.vmul(g, weight, is_active)

    @inline
    def finish(self, step: Step, grad_q: Buffer) -> None:
        query, count = materialize(step.item), materialize(self.count)
        own = slice(self.first, self.first + count)
        if count > 0:
            with on_pipe("MTE2", _ROWS):
                T.copy(self.tensors.q[query, own, :], self.q[:count, : self.dim])
                T.copy(self.tensors.weights[query, own], self.weights[_FINISHING, :count])
            with on_pipe("V", _ROWS, _GRAD_WEIGHTS), T.SimdVF():
                total, inside = S.alloc_var("float32"), below(0, self.dim)
                for head in hardware_loop(count):
                    weight = S.vld(self.weights[_FINISHING, head], "BRC_B32")
                    total = S.vdup(0.0, "float32")
                    for first in tuple(range(0, self.dim, LANES)):
                        u = S.vld(grad_q[0, head, first])
                        S.vmula(total, S.vcvt(S.vld(self.q[head, first], "UNPK_B16"), "float32"), u)
                        S.vsts(grad_q[0, head, first], S.vmul(u, weight))
                    S.vsts(self.grad_weights[head], S.vcadd(total, inside), dist="ONEPT_B32")
            with on_pipe("MTE3", _GRAD_WEIGHTS):
                T.copy(self.grad_weights[:count], self.tensors.grad_weights[query, own])


@functools.cache
def gradients_program(dim: int, cores: int) -> Program:
    """It adds to `grad_k`, and leaves `grad_weights` alone in a row of length 0."""
    queries, heads, width = T.dynamic("queries, heads, width")
    keys = T.dynamic("keys", "int64")

    @T.prim_func
    def loss_gradients(
        grad_q: heads_parameter("grad_q", queries, heads, dim),
        grad_k: T.Tensor((keys, dim), "float32"),
        grad_weights: T.Tensor((queries, heads), "float32"),
        q: heads_parameter("q", queries, heads, dim),
        k: rows_parameter("k"),
        weights: T.Tensor((queries, heads), "float32"),
        grad_scores: T.Tensor((queries, width), "float32"),
        slots: T.Tensor((queries, 1, width), "uint32"),
        lengths: T.Tensor((queries,), "int32"),
        query_gradients: T.int32,
        key_gradients: T.int32,
    ) -> None:
        schedule_by_hand()
        with T.Kernel(cores) as core:
            exchange = Exchange(dim, False, Wanted(query_gradients != 0, key_gradients != 0))
            items, cube = WorkItems(lengths, TILE), CubeCore(exchange, [q], None, cores)

            with T.Cube():
                cube.start()
                walk(items, core, cores, cube)
                cube.end()

            with T.Vector() as half:
                own = Heads(half, GROUP, heads)
                relu = _Relu(own, _Tensors(q, weights, grad_scores, grad_weights))
                vector = VectorCore(
                    key_loader(half, k, slots, exchange.keys),
                    GradScores(own, exchange, relu),
                    [grad_q],
                    KeyGradient(half, exchange, slots, grad_k),
                )
                vector.start()
                walk(items, core, cores, vector)
                vector.end()

    return loss_gradients
