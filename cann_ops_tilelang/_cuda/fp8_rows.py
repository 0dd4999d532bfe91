"""Quantises rows to E4M3, for every op that does. A few lanes share a row."""

import math
from typing import NamedTuple

import tilelang.language as T

from cann_ops_tilelang._cuda.primitives import (
    Buffer,
    Expr,
    materialize,
    max_over_lanes,
)
from cann_ops_tilelang._sizes import ceil_div
from cann_ops_tilelang._torch.fp8 import E4M3_MAX, MIN_ABSMAX

THREADS = 256
_MANTISSA = 2**23 - 1


class RowLanes(NamedTuple):
    """How lanes share a row."""

    vector: int
    lanes: int
    sweeps: int

    @classmethod
    def of(cls, dim: int) -> "RowLanes":
        vector = math.gcd(dim, 16)
        lanes = min(1 << (dim // vector - 1).bit_length(), 32)
        return cls(vector, lanes, ceil_div(dim, vector * lanes))


@T.macro
def load(held: Buffer, x: Buffer, row: Expr, column: Expr) -> None:
    loaded = T.alloc_local(held.shape, x.dtype)
    for i in T.vectorized(held.shape[0]):
        loaded[i] = x[row, column + i]
    for i in T.unroll(held.shape[0]):
        held[i] = loaded[i]


@T.macro
def raise_absmax(absmax: T.Ref, held: Buffer) -> None:
    """`absmax` is the bits of a magnitude. As integers, NaN's are the largest."""
    for i in T.unroll(held.shape[0]):
        absmax = T.max(absmax, T.reinterpret(held[i], T.int32) & 0x7FFFFFFF)


@T.macro
def scale_of(absmax: T.Ref, lanes: int, power_of_two: Expr, min_absmax: float = MIN_ABSMAX) -> Expr:
    """The whole warp calls this."""
    max_over_lanes(absmax, lanes)
    floor = T.reinterpret(T.float32(min_absmax), T.int32)
    scale = materialize(T.reinterpret(T.max(absmax, floor), T.float32) / E4M3_MAX)
    # Any mantissa but zero carries into the exponent.
    bits = T.reinterpret(scale, T.uint32) + _MANTISSA & ~T.uint32(_MANTISSA)
    rounds = T.And(power_of_two != 0, T.Not(T.isnan(scale)))
    return materialize(T.Select(rounds, T.reinterpret(bits, T.float32), scale))


@T.macro
def divide(packed: Buffer, held: Buffer, scale: Expr, power_of_two: Expr) -> None:
    if power_of_two != 0:
        reciprocal = materialize(1 / scale)  # exact
        for i in T.unroll(held.shape[0]):
            held[i] *= reciprocal
    else:
        for i in T.unroll(held.shape[0]):
            held[i] /= scale
    for i in T.vectorized(held.shape[0]):
        packed[i] = held[i]
