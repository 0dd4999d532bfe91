"""Gathers the tokens that each compressed entry stands for, and adds their gradients up again.

unfold    windows[c, h, i] = x[starts[c] + i, h]      or 0 if that window is not inside `x`
fold      x[t, h] = the sum of windows[h, c, t - starts[c]] over the windows c that hold t
"""

import tilelang.language as T

from cann_ops_tilelang._cuda import VECTOR
from cann_ops_tilelang._cuda.primitives import materialize
from cann_ops_tilelang._jit.programs import Program

_THREADS = 128


def unfold_program(dim: int, dtype: str) -> Program:
    tokens, heads, entries, size = T.dynamic("tokens, heads, entries, size")
    across = dim // VECTOR

    @T.prim_func
    def nsa_unfold(
        x: T.Tensor((tokens, heads, dim), dtype),
        starts: T.Tensor((entries,), T.int32),
        windows: T.Tensor((entries, heads, size, dim), dtype),
    ) -> None:
        with T.Kernel(entries, heads, threads=_THREADS) as (entry, head):
            vector = T.alloc_local((VECTOR,), dtype)
            tap = T.alloc_var(T.int32)
            column = T.get_thread_binding() % across * VECTOR
            start = starts[entry]
            tap = T.get_thread_binding() // across
            while tap < size:
                T.clear(vector)
                if (start >= 0) & (start <= tokens - size):
                    for i in T.vectorized(VECTOR):
                        vector[i] = x[start + tap, head, column + i]
                for i in T.vectorized(VECTOR):
                    windows[entry, head, tap, column + i] = vector[i]
                tap += _THREADS // across

    return nsa_unfold


def fold_program(dim: int, dtype: str) -> Program:
    """Entry `c` must start in `[c * stride, (c + 1) * stride)`: that is how a token finds it."""
    tokens, heads, entries, size = T.dynamic("tokens, heads, entries, size")
    across = dim // VECTOR

    @T.prim_func
    def nsa_fold(
        windows: T.Tensor((heads, entries, size, dim), dtype),
        starts: T.Tensor((entries,), T.int32),
        stride: T.int32,
        x: T.Tensor((tokens, heads, dim), dtype),
    ) -> None:
        grid = T.ceildiv(tokens, _THREADS // across), heads
        with T.Kernel(*grid, threads=_THREADS) as (cta, head):
            total = T.alloc_local((VECTOR,), T.float32)
            entry = T.alloc_var(T.int32)
            token = materialize(cta * (_THREADS // across) + T.get_thread_binding() // across)
            column = T.get_thread_binding() % across * VECTOR
            if token < tokens:
                T.clear(total)
                entry = T.max(token - size, 0) // stride
                while entry <= T.min(token // stride, entries - 1):
                    start = starts[entry]
                    if (start >= 0) & (start <= token) & (token - start < size):
                        for i in T.vectorized(VECTOR):
                            total[i] += windows[head, entry, token - start, column + i]
                    entry += 1
                for i in T.vectorized(VECTOR):
                    x[token, head, column + i] = total[i]

    return nsa_fold
