"""Moves a few neighbouring columns of a row between memory and FP32 registers, in one access."""

import tilelang.language as T

from cann_ops_tilelang._cuda.primitives import Buffer, Expr


@T.macro
def load_floats(source: Buffer, row: tuple[Expr, ...], column: Expr, count: int) -> Buffer:
    stored, floats = T.alloc_local((count,), source.dtype), T.alloc_local((count,), T.float32)
    for i in T.vectorized(count):
        stored[i] = source[(*row, column + i)]
    for i in T.unroll(count):
        floats[i] = stored[i]
    return floats


@T.macro
def store_floats(target: Buffer, row: tuple[Expr, ...], column: Expr, floats: Buffer) -> None:
    count = int(floats.shape[0])
    stored = T.alloc_local((count,), target.dtype)
    for i in T.vectorized(count):
        stored[i] = floats[i]
    for i in T.vectorized(count):
        target[(*row, column + i)] = stored[i]
