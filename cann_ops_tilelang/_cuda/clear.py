"""Zeroes the first parts of a workspace. It takes less of the host's time than one `zero_`."""

import tilelang.language as T

from cann_ops_tilelang._cuda.primitives import pdl_wait
from cann_ops_tilelang._jit.programs import Program

_THREADS = 256
_SWEEPS = 4


def clear_program(arch: str) -> Program:
    """`vectors` counts 16 bytes each, like `Workspace.ends`."""
    words = T.dynamic("words", T.int64)

    @T.prim_func
    def clear_workspace(block: T.Tensor((words,), T.int32), vectors: T.int32) -> None:
        with T.Kernel(T.ceildiv(vectors, _SWEEPS * _THREADS), threads=_THREADS) as cta:
            pdl_wait(arch)
            for sweep in T.unroll(_SWEEPS):
                vector = (cta * _SWEEPS + sweep) * _THREADS + T.get_thread_binding()
                if vector < vectors:
                    for i in T.vectorized(4):
                        block[T.cast(vector, T.int64) * 4 + i] = 0

    return clear_workspace
