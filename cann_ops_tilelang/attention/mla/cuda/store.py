"""Writes new tokens into their slots of the cache. A warp takes a token."""

import tilelang.language as T

from cann_ops_tilelang._cuda import VECTOR, fp8_rows
from cann_ops_tilelang._cuda.primitives import Buffer, Expr, materialize, pdl_wait
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang._torch.layouts import ALIGNMENT
from cann_ops_tilelang.attention.mla.cache import (
    GROUP,
    LATENT_DIM,
    MIN_ABSMAX,
    ROPE_AT,
    ROPE_DIM,
    SCALES_AT,
)

_WARPS = 4
_LANE_VALUES = LATENT_DIM // 32


def store_program(quantized: bool, index_dtype: str, arch: str) -> Program:
    """Without `has_rope`, `rope` is not read, and its place in a row is zeroed if there is one."""
    inputs, tokens, pages, page_size, width, rope_dim = T.dynamic(
        "inputs, tokens, pages, page_size, width, rope_dim"
    )
    latent_stride, rope_stride, page_stride, row_stride = T.dynamic(
        "latent_stride, rope_stride, page_stride, row_stride", T.int64
    )
    dtype = T.uint8 if quantized else T.bfloat16
    vector = ALIGNMENT if quantized else VECTOR
    rope_at = ROPE_AT if quantized else LATENT_DIM
    write_latent = _quantize_latent if quantized else _copy_latent

    @T.prim_func
    def mla_store_kv(
        latent: T.StridedTensor((inputs, LATENT_DIM), (latent_stride, 1), T.bfloat16),
        rope: T.StridedTensor((inputs, rope_dim), (rope_stride, 1), T.bfloat16),
        cache: T.StridedTensor((pages, page_size, width), (page_stride, row_stride, 1), dtype),
        slot_mapping: T.Tensor((tokens,), index_dtype),
        has_rope: T.int32,
    ) -> None:
        with T.Kernel(T.ceildiv(tokens, _WARPS), threads=32 * _WARPS) as cta:
            held = T.alloc_local((_LANE_VALUES,), T.bfloat16)
            rotary = T.alloc_local((VECTOR,), T.bfloat16)
            rotary_as_stored = T.view(rotary, (vector,), dtype)
            thread = T.get_thread_binding()
            token, lane = materialize(cta * _WARPS + thread // 32), thread % 32
            T.assume(latent_stride % VECTOR == 0)
            T.assume(rope_stride % VECTOR == 0)
            T.assume(page_stride % vector == 0)
            T.assume(row_stride % vector == 0)
            pdl_wait(arch)

            if token < tokens:
                # None of the loads waits for the slot.
                slot = materialize(T.cast(slot_mapping[token], T.int64))
                for i in T.vectorized(_LANE_VALUES):
                    held[i] = latent[token, lane * _LANE_VALUES + i]
                for i in T.vectorized(VECTOR):
                    rotary[i] = 0
                if has_rope != 0 and lane < ROPE_DIM // VECTOR:
                    for i in T.vectorized(VECTOR):
                        rotary[i] = rope[token, lane * VECTOR + i]

                if slot >= 0 and slot < pages * page_size:
                    page = materialize(T.truncdiv(T.cast(slot, T.int32), page_size))
                    offset = materialize(T.cast(slot, T.int32) - page * page_size)
                    write_latent(cache, page, offset, held, lane)
                    if rope_at + lane * vector < width:
                        for i in T.vectorized(vector):
                            cache[page, offset, rope_at + lane * vector + i] = rotary_as_stored[i]

    return mla_store_kv


@T.macro
def _copy_latent(cache: Buffer, page: Expr, offset: Expr, held: Buffer, lane: Expr) -> None:
    for i in T.vectorized(_LANE_VALUES):
        cache[page, offset, lane * _LANE_VALUES + i] = held[i]


@T.macro
def _quantize_latent(cache: Buffer, page: Expr, offset: Expr, held: Buffer, lane: Expr) -> None:
    """The whole warp calls this."""
    lanes = GROUP // _LANE_VALUES
    values = T.alloc_local((_LANE_VALUES,), T.float32)
    packed = T.alloc_local((_LANE_VALUES,), T.float8_e4m3fn)
    scale = T.alloc_local((1,), T.float32)
    packed_bytes, scale_bytes = T.view(packed, dtype=T.uint8), T.view(scale, (4,), T.uint8)
    absmax = T.alloc_var(T.int32, init=0)

    for i in T.unroll(_LANE_VALUES):
        values[i] = held[i]
    fp8_rows.raise_absmax(absmax, values)
    scale[0] = fp8_rows.scale_of(absmax, lanes, True, MIN_ABSMAX)
    fp8_rows.divide(packed, values, scale[0], True)
    for i in T.vectorized(_LANE_VALUES):
        cache[page, offset, lane * _LANE_VALUES + i] = packed_bytes[i]
    if lane % lanes == 0:
        for i in T.vectorized(4):
            cache[page, offset, SCALES_AT + lane // lanes * 4 + i] = scale_bytes[i]
