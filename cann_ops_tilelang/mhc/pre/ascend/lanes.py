"""The gates' maths for a tile of 64 tokens, with a token in each lane.

So a sum along a row or a column of `comb` is a sum of registers, and no lane meets another. Lanes
past the last token hold anything.
"""

import functools
from typing import Any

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
    short,
)
from cann_ops_tilelang.mhc.pre.contract import gate_rows

from .copies import write
from .plan import padded


def reciprocal(values: Vector) -> Vector:
    return S.vdiv(S.vdup(1.0, "float32"), values, precision="ftz_true")


def sigmoid(logits: Vector) -> Vector:
    return reciprocal(S.vadds(S.vexp(S.vneg(logits)), 1.0))


def inverse_rms(squares: Vector, per_value: Scalar, rms_eps: Scalar) -> Vector:
    return reciprocal(S.vsqrt(S.vadds(S.vmuls(squares, per_value), rms_eps)))


def total(terms: list[Vector]) -> Vector:
    return functools.reduce(S.vadd, terms)


def flat_parameter(name: str) -> Any:
    """FP32 [tokens, width], flattened. It is empty if the call has no such tensor."""
    return T.Tensor((T.dynamic(f"{name}_size"),), "float32")


class ByToken:
    """A tile of a `flat_parameter` in UB. A gather or a scatter transposes it on the way."""

    def __init__(self, tensor: Buffer, width: int) -> None:
        self.tensor, self.width = tensor, width
        self.staged = T.alloc_shared((LANES * width,), "float32")

    def _index(self, column: Scalar) -> Vector:
        starts = S.vmuls(S.vci(0, "int32"), self.width)
        return as_type(S.vadds(starts, T.cast(column, "int32")), "uint32")

    def get(self, column: Scalar, mask: Vector = None) -> Vector:
        """Zero outside `mask`."""
        return S.vgather2(self.staged[0], self._index(column), mask)

    def put(self, column: Scalar, values: Vector) -> None:
        T.evaluate(S.vscatter(values, self.staged[0], self._index(column)))

    def _spans(self, first: Scalar, count: Scalar) -> tuple[Buffer, Buffer]:
        start, size = first * self.width, count * self.width
        return self.tensor[start : start + size], self.staged[:size]

    @inline
    def load(self, first: Scalar, count: Scalar) -> None:
        if self.tensor.shape[0] > 0:
            T.copy(*self._spans(first, count))

    @inline
    def store(self, first: Scalar, count: Scalar) -> None:
        if self.tensor.shape[0] > 0:
            write(*self._spans(first, count)[::-1])


class Logits:
    """`scale[gate] * m[row] + bias[row]`, with a register for each row."""

    def __init__(self, streams: int, gates: int) -> None:
        sizes = gate_rows(streams)[:gates]
        self.rows = sum(sizes)
        # Each gate's number, first row and number of rows.
        self.gates = tuple((gate, gate * streams, size) for gate, size in enumerate(sizes))
        self.scale = T.alloc_shared((8,), "float32")
        self.bias = T.alloc_shared((padded(self.rows),), "float32")
        self.values = T.alloc_shared((self.rows, LANES), "float32")

    @inline
    def load_parameters(self, scale: Buffer, bias: Buffer) -> None:
        T.copy(scale[:], self.scale[: len(self.gates)])
        T.copy(bias[:], self.bias[: self.rows])

    def factor(self, gate: int) -> Vector:
        return S.vld(self.scale[gate], "BRC_B32")

    def set(self, gate: int, row: Scalar, m: Vector) -> None:
        logits = S.vadd(S.vmul(m, self.factor(gate)), S.vld(self.bias[row], "BRC_B32"))
        T.evaluate(S.vsts(self.values[row, 0], logits))


class Sinkhorn:
    """A *step* divides each *line* of the matrix by its sum plus `eps`.

    The lines are the columns in an even step, and the rows in an odd one.
    """

    def __init__(self, streams: int, logits: Logits, eps: Scalar) -> None:
        self.streams, self.each, self.eps = streams, tuple(range(streams)), eps
        self.logits = logits.values
        self.matrix = T.alloc_shared((streams**2, LANES), "float32")

    def entry(self, step: Scalar, line: Scalar, k: int) -> Scalar:
        """Where a line's `k`-th entry lies in a matrix."""
        turned = step % 2 * (self.streams - 1)
        return short(line * (1 + turned) + k * (self.streams - turned))

    def in_logits(self, entry: Scalar) -> Buffer:
        return self.logits[2 * self.streams + entry, 0]

    @inline
    def softmax(self) -> None:
        """Of each row of `comb`'s logits, in their place."""
        terms = S.alloc_local((self.streams,), "float32")
        for row in hardware_loop(self.streams):
            for k in self.each:
                terms[k] = S.vld(self.in_logits(row * self.streams + k))
            row_max = functools.reduce(S.vmax, [terms[k] for k in self.each])
            for k in self.each:
                terms[k] = S.vexp(S.vsub(terms[k], row_max))
            factor = reciprocal(total([terms[k] for k in self.each]))
            for k in self.each:
                S.vsts(self.in_logits(row * self.streams + k), S.vmul(terms[k], factor))
        S.mem_bar("VV_ALL")

    @inline
    def start(self) -> None:
        for entry in hardware_loop(self.streams**2):
            S.vsts(self.matrix[entry, 0], S.vadds(S.vld(self.in_logits(entry)), self.eps))
        S.mem_bar("VV_ALL")

    @inline
    def run(self, steps: Scalar, divisors: Buffer = None) -> None:
        """Takes so many steps, from an even one on, and can keep each line's divisor."""
        terms = S.alloc_local((self.streams,), "float32")
        for step in hardware_loop(steps):
            for line in hardware_loop(self.streams):
                for k in self.each:
                    terms[k] = S.vld(self.matrix[self.entry(step, line, k), 0])
                divisor = S.vadds(total([terms[k] for k in self.each]), self.eps)
                if divisors is not None:
                    S.vsts(divisors[step, line, 0], divisor)
                factor = reciprocal(divisor)
                for k in self.each:
                    S.vsts(self.matrix[self.entry(step, line, k), 0], S.vmul(terms[k], factor))
            S.mem_bar("VV_ALL")
