"""Finds the sequence that holds a key, or the request that holds a row, for 64 of them at once."""

from typing import NamedTuple

import tilelang.ascend.language as T
from tilelang.ascend.language import simd as S
from tilelang.language.meta import inline

from cann_ops_tilelang._ascend.dialect import (
    LANES,
    Buffer,
    Scalar,
    Vector,
    as_type,
    hardware_loop,
    materialize,
    on_pipe,
)

SEGMENT = 8192  # boundaries in UB at a time

_MUTEX = 31  # the last mutex; the others are the caller's
_POINT, _HIGHEST, _PASSED, _BEGIN, _END = range(5)


class Span(NamedTuple):
    """The stretch between the two boundaries on either side of each lane's point."""

    passed: Vector  # the number of boundaries at or before the point
    begin: Vector
    end: Vector


class BoundarySearch:
    """Searches the first `count` of `boundaries`. Call `set_points`, `search` and `spans` in turn.

    The boundaries need not be sorted: each counts as the maximum of 0, itself and all before it.
    So a search reads them all, which takes a few cycles for each.
    """

    def __init__(self, boundaries: Buffer, count: Scalar) -> None:
        self.boundaries, self.count = boundaries, count
        self.segment = T.alloc_shared((SEGMENT,), "int32")
        self.state = T.alloc_shared((5, LANES), "int32")

    @inline
    def set_points(self, points: Vector, limit: Scalar) -> None:
        """Call this in `T.SimdVF`. The points lie from 0 to `limit`, where the last span ends."""
        S.vsts(self.state[_POINT, 0], points)
        S.vsts(self.state[_END, 0], S.vdup(limit, "int32"))
        for field in (_HIGHEST, _PASSED, _BEGIN):
            S.vsts(self.state[field, 0], S.vdup(0, "int32"))

    @inline
    def search(self) -> None:
        for turn in T.serial(T.ceildiv(self.count, SEGMENT)):
            first = turn * SEGMENT
            size = materialize(T.min(SEGMENT, self.count - first))
            with on_pipe("MTE2", _MUTEX):
                T.copy(self.boundaries[first : first + size], self.segment[:size])
            with on_pipe("V", _MUTEX), T.SimdVF():
                self._scan_segment(size)

    @inline
    def _scan_segment(self, size: Scalar) -> None:
        state = S.alloc_local((5,), "int32")
        for field in T.unroll(5, explicit=True):
            state[field] = S.vld(self.state[field, 0])
        for i in hardware_loop(size):
            state[_HIGHEST] = S.vmax(state[_HIGHEST], S.vld(self.segment[i], "BRC_B32"))
            is_passed = S.vcmp(state[_HIGHEST], state[_POINT], op="le")
            state[_PASSED] = S.vsel(S.vadds(state[_PASSED], 1), state[_PASSED], is_passed)
            state[_BEGIN] = S.vsel(state[_HIGHEST], state[_BEGIN], is_passed)
            state[_END] = S.vsel(state[_END], S.vmin(state[_END], state[_HIGHEST]), is_passed)
        S.mem_bar("VLD_VST")
        for field in T.unroll(5, explicit=True):
            S.vsts(self.state[field, 0], state[field])

    @inline
    def look_up(self, values: Buffer, found: Buffer) -> None:
        """After `search`, fill `found` with the entry of `values` for each lane's span.

        `values[i]` belongs to the span that begins at boundary i. A lane whose span has no entry is
        left as it was.
        """
        for turn in T.serial(T.ceildiv(values.shape[0], SEGMENT)):
            first = materialize(turn * SEGMENT)
            size = materialize(T.min(SEGMENT, values.shape[0] - first))
            with on_pipe("MTE2", _MUTEX):
                T.copy(values[first : first + size], self.segment[:size])
            with on_pipe("V", _MUTEX), T.SimdVF():
                entry = as_type(S.vadds(S.vld(self.state[_PASSED, 0]), -1 - first), "uint32")
                is_here = S.vcmps(entry, T.cast(size, "uint32"), op="lt")
                S.vsts(found[0], S.vgather2(self.segment[0], entry, is_here), is_here)

    def spans(self) -> Span:
        """Call this in `T.SimdVF`."""
        return Span(*(S.vld(self.state[field, 0]) for field in (_PASSED, _BEGIN, _END)))
