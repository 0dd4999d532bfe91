"""Find the sequence that holds a key, or the request that holds a row."""

from typing import NamedTuple

import tilelang.ascend.language as T
from tilelang.ascend.language import simd as S
from tilelang.language.meta import inline

from cann_ops_tilelang._ascend.dialect import (
    LANES,
    Buffer,
    Scalar,
    Vector,
    hardware_loop,
    materialize,
    on_pipe,
)

SEGMENT = 8192  # edges in UB at a time

_EDGES = 31  # the last mutex; the others are the caller's
_POINT, _HIGHEST, _PASSED, _BEGIN, _END = range(5)


class Span(NamedTuple):
    """What lies between the edges on either side of each lane's point."""

    passed: Vector  # the number of edges up to the point
    begin: Vector
    end: Vector


class Edges:
    """The first `count` of `edges`, each raised to 0 and to the highest before it.

    As they may hold anything, a search reads them all, at a few cycles each for 64 points.
    """

    def __init__(self, edges: Buffer, count: Scalar) -> None:
        self.edges, self.count = edges, count
        self.segment = T.alloc_shared((SEGMENT,), "int32")
        self.state = T.alloc_shared((5, LANES), "int32")

    @inline
    def ask(self, points: Vector, limit: Scalar) -> None:
        """In a vector function. The points lie from 0 to `limit`, where the last span ends."""
        S.vsts(self.state[_POINT, 0], points)
        S.vsts(self.state[_END, 0], S.vdup(limit, "int32"))
        for field in (_HIGHEST, _PASSED, _BEGIN):
            S.vsts(self.state[field, 0], S.vdup(0, "int32"))

    @inline
    def search(self) -> None:
        for turn in T.serial(T.ceildiv(self.count, SEGMENT)):
            first = turn * SEGMENT
            size = materialize(T.min(SEGMENT, self.count - first))
            with on_pipe("MTE2", _EDGES):
                T.copy(self.edges[first : first + size], self.segment[:size])
            with on_pipe("V", _EDGES), T.SimdVF():
                self._pass_edges(size)

    @inline
    def _pass_edges(self, size: Scalar) -> None:
        held = S.alloc_local((5,), "int32")
        for field in T.unroll(5, explicit=True):
            held[field] = S.vld(self.state[field, 0])
        for i in hardware_loop(size):
            held[_HIGHEST] = S.vmax(held[_HIGHEST], S.vld(self.segment[i], "BRC_B32"))
            is_passed = S.vcmp(held[_HIGHEST], held[_POINT], op="le")
            held[_PASSED] = S.vadds(held[_PASSED], 1, is_passed, "MODE_MERGING")
            held[_BEGIN] = S.vsel(held[_HIGHEST], held[_BEGIN], is_passed)
            held[_END] = S.vsel(held[_END], S.vmin(held[_END], held[_HIGHEST]), is_passed)
        S.mem_bar("VLD_VST")
        for field in T.unroll(5, explicit=True):
            S.vsts(self.state[field, 0], held[field])

    def answer(self) -> Span:
        """In a vector function."""
        return Span(*(S.vld(self.state[field, 0]) for field in (_PASSED, _BEGIN, _END)))
