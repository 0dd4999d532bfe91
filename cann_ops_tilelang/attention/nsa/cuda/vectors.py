"""For kernels in which each thread has one 16-byte vector of a row."""

import tilelang.language as T

from cann_ops_tilelang._cuda import VECTOR
from cann_ops_tilelang._cuda.primitives import Buffer, Expr, materialize, sum_over_lanes
from cann_ops_tilelang._cuda.tiles import Index

THREADS = 256


@T.macro
def load_vector(source: Buffer, index: tuple[Expr, ...], column: Expr) -> Buffer:
    vector = T.alloc_local((VECTOR,), source.dtype)
    for i in T.vectorized(VECTOR):
        vector[i] = source[(*index, column + i)]
    return vector


@T.macro
def own_vector(cta: Expr, across: int, rows: Buffer) -> tuple[Index, Expr]:
    """The token and head of the thread's row, and its first column. `across` threads share a row.

    Every lane takes part in the shuffles of `dot`, so those past the end redo the last row.
    """
    thread, (tokens, heads, _) = T.get_thread_binding(), rows.shape
    own, column = cta * (THREADS // across) + thread // across, thread % across * VECTOR
    row = materialize(T.min(own, tokens * heads - 1))
    token = materialize(T.truncdiv(row, heads))
    return (token, materialize(row - token * heads)), column


@T.macro
def dot(a: Buffer, b: Buffer, lanes: int) -> Expr:
    """The dot product of two rows, each of which is spread over `lanes` neighbouring lanes."""
    total = T.alloc_var(T.float32)
    total = 0
    for i in T.unroll(VECTOR):
        total += T.cast(a[i], T.float32) * T.cast(b[i], T.float32)
    sum_over_lanes(total, lanes)
    return total
