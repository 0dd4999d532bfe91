"""The gated sum of the branches."""

import tilelang.language as T

from cann_ops_tilelang._cuda import VECTOR
from cann_ops_tilelang._cuda.primitives import Buffer, Expr
from cann_ops_tilelang._programs import Program
from cann_ops_tilelang.attention.nsa.contract import BRANCHES

THREADS = 256


def mix_program(dim: int, dtype: str) -> Program:
    tokens, heads = T.dynamic("tokens, heads")
    across = dim // VECTOR

    @T.prim_func
    def nsa_mix(
        branches: T.Tensor((BRANCHES, tokens, heads, dim), dtype),
        gates: T.Tensor((tokens, heads, BRANCHES), T.float32),
        out: T.Tensor((tokens, heads, dim), dtype),
    ) -> None:
        rows = tokens * heads
        with T.Kernel(T.ceildiv(rows, THREADS // across), threads=THREADS) as cta:
            row, column = own_vector(cta, across)
            total = T.alloc_local((VECTOR,), T.float32)
            if row < rows:
                T.clear(total)
                for branch in T.unroll(BRANCHES):
                    values = load_vector(
                        T.reshape(branches, (BRANCHES, rows, dim)), (branch, row), column
                    )
                    gate = T.reshape(gates, (rows, BRANCHES))[row, branch]
                    for i in T.unroll(VECTOR):
                        total[i] += gate * T.cast(values[i], T.float32)
                for i in T.vectorized(VECTOR):
                    T.reshape(out, (rows, dim))[row, column + i] = total[i]

    return nsa_mix


def own_vector(cta: Expr, across: int) -> tuple[Expr, Expr]:
    thread = T.get_thread_binding()
    return cta * (THREADS // across) + thread // across, thread % across * VECTOR


@T.macro
def load_vector(source: Buffer, index: tuple[Expr, ...], column: Expr) -> Buffer:
    vector = T.alloc_local((VECTOR,), source.dtype)
    for i in T.vectorized(VECTOR):
        vector[i] = source[(*index, column + i)]
    return vector
