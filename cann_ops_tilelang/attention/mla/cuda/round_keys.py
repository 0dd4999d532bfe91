"""Rounds the FP32 sums of the keys' gradient to BF16, with their columns in order again.

    out[slot, c] = grad_keys[slot, stored_column(first_column + c)]

Columns of `kv` that the queries lack get a gradient of 0. A warp takes one key.
"""

import tilelang.language as T

from cann_ops_tilelang._cuda.primitives import lane_index, materialize, warp_index
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang.attention.mla.cuda.key_gradient import stored_column
from cann_ops_tilelang.attention.mla.formats import KEY_DIM

_WARPS = 8


def round_keys_program() -> Program:
    slots, (dim, width) = T.dynamic("slots", T.int64), T.dynamic("dim, width")

    @T.prim_func
    def mla_round_keys(
        grad_keys: T.Tensor((slots, dim), T.float32),
        out: T.Tensor((slots, width), T.bfloat16),
        first_column: T.int32,
    ) -> None:
        with T.Kernel(T.ceildiv(slots, _WARPS), threads=32 * _WARPS) as cta:
            slot = materialize(T.cast(cta, T.int64) * _WARPS + warp_index())
            values = T.alloc_local((KEY_DIM // 32,), T.float32)
            if slot < slots:
                for n in T.unroll(KEY_DIM // 32):
                    column = materialize(first_column + n * 32 + lane_index())
                    values[n] = T.if_then_else(
                        column < dim, grad_keys[slot, stored_column(column)], 0.0
                    )
                for n in T.unroll(KEY_DIM // 32):
                    if n * 32 < width:
                        out[slot, n * 32 + lane_index()] = values[n]

    return mla_round_keys
