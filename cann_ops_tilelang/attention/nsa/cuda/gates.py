"""Row-wise kernels: the gated sum of the branches, and the start of each backward pass."""

import tilelang.language as T

from cann_ops_tilelang._cuda import VECTOR
from cann_ops_tilelang._cuda.primitives import Buffer, Expr, pinned, sum_over_lanes
from cann_ops_tilelang._programs import Program
from cann_ops_tilelang.attention.nsa.contract import BRANCHES

_THREADS = 256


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
        with T.Kernel(T.ceildiv(rows, _THREADS // across), threads=_THREADS) as cta:
            row, column = _own_vector(cta, across)
            total = T.alloc_local((VECTOR,), T.float32)
            if row < rows:
                T.clear(total)
                for branch in T.unroll(BRANCHES):
                    values = _load(
                        T.reshape(branches, (BRANCHES, rows, dim)), (branch, row), column
                    )
                    gate = T.reshape(gates, (rows, BRANCHES))[row, branch]
                    for i in T.unroll(VECTOR):
                        total[i] += gate * T.cast(values[i], T.float32)
                for i in T.vectorized(VECTOR):
                    T.reshape(out, (rows, dim))[row, column + i] = total[i]

    return nsa_mix


def delta_program(dim: int, dtype: str, *, gated: bool) -> Program:
    """`delta` is each row's dot product of an output and its gradient.

    If `gated`, `grad_out` is that of the mixed output, and the kernel also gives the gradients of
    one branch and its gate.
    """
    tokens, heads = T.dynamic("tokens, heads")
    across = dim // VECTOR

    @T.prim_func
    def nsa_delta(
        out: T.Tensor((tokens, heads, dim), dtype),
        grad_out: T.Tensor((tokens, heads, dim), dtype),
        delta: T.Tensor((tokens, heads), T.float32),
        gates: T.Tensor((tokens, heads, BRANCHES), T.float32),
        branch: T.int32,
        grad_branch: T.Tensor((tokens, heads, dim), dtype),
        grad_gates: T.Tensor((tokens, heads, BRANCHES), T.float32),
    ) -> None:
        rows = tokens * heads
        with T.Kernel(T.ceildiv(rows, _THREADS // across), threads=_THREADS) as cta:
            own, column = _own_vector(cta, across)
            # Every lane takes part in the shuffles. Those past the end redo the last row.
            row = pinned(T.min(own, rows - 1))
            values = _load(T.reshape(out, (rows, dim)), (row,), column)
            gradients = _load(T.reshape(grad_out, (rows, dim)), (row,), column)
            if gated:
                gate = T.reshape(gates, (rows, BRANCHES))[row, branch]
                grad_gate = _dot(values, gradients, across)
                for i in T.unroll(VECTOR):
                    gradients[i] = gate * T.cast(gradients[i], T.float32)
                for i in T.vectorized(VECTOR):
                    T.reshape(grad_branch, (rows, dim))[row, column + i] = gradients[i]
                if column == 0:
                    T.reshape(grad_gates, (rows, BRANCHES))[row, branch] = grad_gate
            total = _dot(values, gradients, across)
            if column == 0:
                T.reshape(delta, (rows,))[row] = total

    return nsa_delta


def _own_vector(cta: Expr, across: int) -> tuple[Expr, Expr]:
    thread = T.get_thread_binding()
    return cta * (_THREADS // across) + thread // across, thread % across * VECTOR


@T.macro
def _load(source: Buffer, index: tuple[Expr, ...], column: Expr) -> Buffer:
    vector = T.alloc_local((VECTOR,), source.dtype)
    for i in T.vectorized(VECTOR):
        vector[i] = source[(*index, column + i)]
    return vector


@T.macro
def _dot(a: Buffer, b: Buffer, lanes: int) -> Expr:
    total = T.alloc_var(T.float32)
    total = 0
    for i in T.unroll(VECTOR):
        total += T.cast(a[i], T.float32) * T.cast(b[i], T.float32)
    sum_over_lanes(total, lanes)
    return total
