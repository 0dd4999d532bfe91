"""Scales the three gradients by a factor on the device, in one launch.

    scaled = round(gradient * factor)

PyTorch's product either rounds the factor to BF16 or, with mixed dtypes, loses its vector accesses
and takes more than three times as long.
"""

import tilelang.language as T

from cann_ops_tilelang._cuda import VECTOR
from cann_ops_tilelang._cuda.primitives import Buffer, Expr, materialize
from cann_ops_tilelang._jit.programs import Program

_THREADS = 512


def scale_program(given: tuple[bool, bool, bool], dtype: str, weights_dtype: str) -> Program:
    """A gradient that is not `given` may be None, and so may its result."""
    q_size, k_size, weights_size = T.dynamic("q_size, k_size, weights_size", T.int64)

    @T.prim_func
    def indexer_loss_scale(
        factor: T.Tensor((1,), T.float32),
        grad_q: T.Tensor((q_size,), dtype),
        grad_k: T.Tensor((k_size,), T.float32),
        grad_weights: T.Tensor((weights_size,), T.float32),
        scaled_q: T.Tensor((q_size,), dtype),
        scaled_k: T.Tensor((k_size,), dtype),
        scaled_weights: T.Tensor((weights_size,), weights_dtype),
        largest_size: T.int64,
    ) -> None:
        with T.Kernel(T.ceildiv(largest_size, _THREADS * VECTOR), threads=_THREADS) as cta:
            vector = materialize(T.cast(cta, T.int64) * _THREADS + T.get_thread_binding())
            by = materialize(factor[0])
            if given[0]:
                _scale_vector(grad_q, by, scaled_q, vector)
            if given[1]:
                _scale_vector(grad_k, by, scaled_k, vector)
            if given[2]:
                _scale_vector(grad_weights, by, scaled_weights, vector)

    return indexer_loss_scale


@T.macro
def _scale_vector(source: Buffer, by: Expr, target: Buffer, vector: Expr) -> None:
    """It may lie partly or wholly past the end."""
    values = T.alloc_local((VECTOR,), T.float32)
    if (vector + 1) * VECTOR <= source.shape[0]:
        for i in T.vectorized(VECTOR):
            values[i] = source[vector * VECTOR + i]
        for i in T.unroll(VECTOR):
            values[i] *= by
        for i in T.vectorized(VECTOR):
            target[vector * VECTOR + i] = values[i]
    elif vector * VECTOR < source.shape[0]:
        for i in T.unroll(VECTOR - 1):
            if vector * VECTOR + i < source.shape[0]:
                target[vector * VECTOR + i] = T.cast(source[vector * VECTOR + i], T.float32) * by
