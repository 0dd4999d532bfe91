"""Quantises rows to E4M3. A few lanes share a row, and each takes vectors of it."""

import math
from typing import NamedTuple

import tilelang.language as T

from cann_ops_tilelang._cuda.primitives import (
    Buffer,
    Expr,
    follow_previous_kernel,
    max_over_lanes,
    pinned,
)
from cann_ops_tilelang._programs import Program
from cann_ops_tilelang._sizes import ceil_div
from cann_ops_tilelang.quantize.contract import E4M3_MAX, MIN_ABSMAX

THREADS = 256
_MANTISSA = 2**23 - 1


class Split(NamedTuple):
    """How lanes share a row."""

    vector: int
    lanes: int
    sweeps: int

    @classmethod
    def of(cls, dim: int) -> "Split":
        vector = math.gcd(dim, 16)
        lanes = min(1 << (dim // vector - 1).bit_length(), 32)
        return cls(vector, lanes, ceil_div(dim, vector * lanes))


def quantize_program(dim: int, dtype: str, arch: str) -> Program:
    rows = T.dynamic("rows", T.int64)
    vector, lanes, sweeps = Split.of(dim)

    @T.prim_func
    def quantize_fp8(
        values: T.Tensor((rows, dim), T.float8_e4m3fn),
        scales: T.Tensor((rows,), T.float32),
        x: T.Tensor((rows, dim), dtype),
        power_of_two: T.int32,
    ) -> None:
        with T.Kernel(T.cast(T.ceildiv(rows, THREADS // lanes), T.int32), threads=THREADS) as cta:
            held = T.alloc_local((vector,), T.float32)
            packed = T.alloc_local((vector,), T.float8_e4m3fn)
            peak = T.alloc_var(T.int32, init=0)
            thread = T.get_thread_binding()
            row = pinned(T.cast(cta, T.int64) * (THREADS // lanes) + thread // lanes)
            follow_previous_kernel(arch)

            for sweep in T.serial(sweeps):
                column = (sweep * lanes + thread % lanes) * vector
                if row < rows and column < dim:
                    load(held, x, row, column)
                    raise_peak(peak, held)
            scale = scale_of(peak, lanes, power_of_two)
            for sweep in T.serial(sweeps):
                column = (sweep * lanes + thread % lanes) * vector
                if row < rows and column < dim:
                    if sweeps > 1:
                        load(held, x, row, column)
                    divide(packed, held, scale, power_of_two)
                    for i in T.vectorized(vector):
                        values[row, column + i] = packed[i]
            if row < rows and thread % lanes == 0:
                scales[row] = scale

    return quantize_fp8


@T.macro
def load(held: Buffer, x: Buffer, row: Expr, column: Expr) -> None:
    loaded = T.alloc_local(held.shape, x.dtype)
    for i in T.vectorized(held.shape[0]):
        loaded[i] = x[row, column + i]
    for i in T.unroll(held.shape[0]):
        held[i] = loaded[i]


@T.macro
def raise_peak(peak: T.Ref, held: Buffer) -> None:
    """`peak` is the bits of a magnitude. As integers, NaN's are the largest."""
    for i in T.unroll(held.shape[0]):
        peak = T.max(peak, T.reinterpret(held[i], T.int32) & 0x7FFFFFFF)


@T.macro
def scale_of(peak: T.Ref, lanes: int, power_of_two: Expr, min_absmax: float = MIN_ABSMAX) -> Expr:
    """The whole warp calls this."""
    max_over_lanes(peak, lanes)
    floor = T.reinterpret(T.float32(min_absmax), T.int32)
    scale = pinned(T.reinterpret(T.max(peak, floor), T.float32) / E4M3_MAX)
    # Any mantissa but zero carries into the exponent.
    bits = T.reinterpret(scale, T.uint32) + _MANTISSA & ~T.uint32(_MANTISSA)
    rounds = T.And(power_of_two != 0, T.Not(T.isnan(scale)))
    return pinned(T.Select(rounds, T.reinterpret(bits, T.float32), scale))


@T.macro
def divide(packed: Buffer, held: Buffer, scale: Expr, power_of_two: Expr) -> None:
    if power_of_two != 0:
        reciprocal = pinned(1 / scale)  # exact
        for i in T.unroll(held.shape[0]):
            held[i] *= reciprocal
    else:
        for i in T.unroll(held.shape[0]):
            held[i] /= scale
    for i in T.vectorized(held.shape[0]):
        packed[i] = held[i]
