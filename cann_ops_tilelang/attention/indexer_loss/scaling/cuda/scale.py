"""Scales a gradient by a factor on the device.

    scaled = round(gradient * factor)

PyTorch's product either rounds the factor to BF16 or, with mixed dtypes, loses its vector accesses
and takes four times as long.
"""

import tilelang.language as T

from cann_ops_tilelang._cuda import VECTOR
from cann_ops_tilelang._cuda.primitives import materialize
from cann_ops_tilelang._jit.programs import Program

_THREADS = 512


def scale_program(given_dtype: str, dtype: str) -> Program:
    size = T.dynamic("size", T.int64)

    @T.prim_func
    def indexer_loss_scale(
        gradient: T.Tensor((size,), given_dtype),
        factor: T.Tensor((1,), T.float32),
        scaled: T.Tensor((size,), dtype),
    ) -> None:
        with T.Kernel(T.ceildiv(size, _THREADS * VECTOR), threads=_THREADS) as cta:
            vector = materialize(T.cast(cta, T.int64) * _THREADS + T.get_thread_binding())
            values, by = T.alloc_local((VECTOR,), T.float32), materialize(factor[0])
            if (vector + 1) * VECTOR <= size:
                for i in T.vectorized(VECTOR):
                    values[i] = gradient[vector * VECTOR + i]
                for i in T.unroll(VECTOR):
                    values[i] *= by
                for i in T.vectorized(VECTOR):
                    scaled[vector * VECTOR + i] = values[i]
            else:
                for i in T.unroll(VECTOR - 1):
                    if vector * VECTOR + i < size:
                        last = T.cast(gradient[vector * VECTOR + i], T.float32)
                        scaled[vector * VECTOR + i] = last * by

    return indexer_loss_scale
