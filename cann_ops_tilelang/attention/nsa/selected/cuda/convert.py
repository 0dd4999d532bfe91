"""Rounds the FP32 gradients of some KV heads to the dtype of K and V.

grad_k[:, first_head + h] = grad_kv_accum[0, :, h]
grad_v[:, first_head + h] = grad_kv_accum[1, :, h]
"""

import tilelang.language as T

from cann_ops_tilelang._cuda import VECTOR
from cann_ops_tilelang._jit.programs import Program

_THREADS = 128


def convert_program(dim: int, dtype: str) -> Program:
    tokens, accum_heads, kv_heads = T.dynamic("tokens, accum_heads, kv_heads")
    across = dim // VECTOR

    @T.prim_func
    def nsa_convert_key_gradients(
        grad_kv_accum: T.Tensor((2, tokens, accum_heads, dim), T.float32),
        first_head: T.int32,
        chunk_heads: T.int32,
        grad_k: T.Tensor((tokens, kv_heads, dim), dtype),
        grad_v: T.Tensor((tokens, kv_heads, dim), dtype),
    ) -> None:
        grid = T.ceildiv(tokens, _THREADS // across), chunk_heads
        with T.Kernel(*grid, threads=_THREADS) as (cta, head):
            token = cta * (_THREADS // across) + T.get_thread_binding() // across
            column = T.get_thread_binding() % across * VECTOR
            if token < tokens:
                for i in T.vectorized(VECTOR):
                    grad_k[token, first_head + head, column + i] = grad_kv_accum[
                        0, token, head, column + i
                    ]
                for i in T.vectorized(VECTOR):
                    grad_v[token, first_head + head, column + i] = grad_kv_accum[
                        1, token, head, column + i
                    ]

    return nsa_convert_key_gradients
