"""Writes new tokens into their slots of the cache. A warp takes a token.

    cache[slot_mapping[t]] = (latent[t], rope[t])

A quantised row holds each group of latent values as `e4m3(values / scale)`, and that `scale`. It is
`max(absmax, min_absmax) / 448`, rounded up to a power of two.
"""

from functools import partial

import tilelang.language as T

from cann_ops_tilelang._cuda import VECTOR, fp8_rows
from cann_ops_tilelang._cuda.primitives import Buffer, Expr, materialize, pdl_wait
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang._torch.layouts import ALIGNMENT
from cann_ops_tilelang.attention.mla.formats import CacheFormat

_WARPS = 4


def store_program(cache_format: CacheFormat, index_dtype: str, arch: str) -> Program:
    """Without `has_rope`, `rope` is not read, and any RoPE values in a row are zeroed."""
    inputs, tokens, pages, page_size, width, rope_dim = T.dynamic(
        "inputs, tokens, pages, page_size, width, rope_dim"
    )
    latent_stride, rope_stride, page_stride, row_stride = T.dynamic(
        "latent_stride, rope_stride, page_stride, row_stride", T.int64
    )
    quantized, latent_dim = cache_format.quantized, cache_format.latent_dim
    lane_values = latent_dim // 32
    # `vector` and `rope_at` count elements of the cache's dtype.
    dtype = T.uint8 if quantized else T.bfloat16
    vector = ALIGNMENT if quantized else VECTOR
    rope_at = cache_format.rope_at // dtype.bytes
    write_latent = partial(_quantize_latent, cache_format) if quantized else _copy_latent

    @T.prim_func
    def mla_store_kv(
        latent: T.StridedTensor((inputs, latent_dim), (latent_stride, 1), T.bfloat16),
        rope: T.StridedTensor((inputs, rope_dim), (rope_stride, 1), T.bfloat16),
        cache: T.StridedTensor((pages, page_size, width), (page_stride, row_stride, 1), dtype),
        slot_mapping: T.Tensor((tokens,), index_dtype),
        has_rope: T.int32,
    ) -> None:
        with T.Kernel(T.ceildiv(tokens, _WARPS), threads=32 * _WARPS) as cta:
            own_latent = T.alloc_local((lane_values,), T.bfloat16)
            own_rope = T.alloc_local((VECTOR,), T.bfloat16)
            own_rope_as_stored = T.view(own_rope, (vector,), dtype)
            thread = T.get_thread_binding()
            token, lane = materialize(cta * _WARPS + thread // 32), thread % 32
            T.assume(latent_stride % VECTOR == 0)
            T.assume(rope_stride % VECTOR == 0)
            T.assume(page_stride % vector == 0)
            T.assume(row_stride % vector == 0)
            pdl_wait(arch)

            if token < tokens:
                # The token is loaded before its slot is checked, so no load waits for another.
                slot = materialize(T.cast(slot_mapping[token], T.int64))
                for i in T.vectorized(lane_values):
                    own_latent[i] = latent[token, lane * lane_values + i]
                for i in T.vectorized(VECTOR):
                    own_rope[i] = 0
                if has_rope != 0 and lane < cache_format.rope_dim // VECTOR:
                    for i in T.vectorized(VECTOR):
                        own_rope[i] = rope[token, lane * VECTOR + i]

                if slot >= 0 and slot < pages * page_size:
                    page = materialize(T.truncdiv(T.cast(slot, T.int32), page_size))
                    offset = materialize(T.cast(slot, T.int32) - page * page_size)
                    write_latent(cache, page, offset, own_latent, lane)
                    if rope_at + lane * vector < width:
                        for i in T.vectorized(vector):
                            cache[page, offset, rope_at + lane * vector + i] = own_rope_as_stored[i]

    return mla_store_kv


@T.macro
def _copy_latent(cache: Buffer, page: Expr, offset: Expr, own_latent: Buffer, lane: Expr) -> None:
    lane_values = int(own_latent.shape[0])
    for i in T.vectorized(lane_values):
        cache[page, offset, lane * lane_values + i] = own_latent[i]


@T.macro
def _quantize_latent(
    cache_format: CacheFormat,
    cache: Buffer,
    page: Expr,
    offset: Expr,
    own_latent: Buffer,
    lane: Expr,
) -> None:
    """The whole warp must call this, because the lanes of a group share their maximum."""
    lane_values = int(own_latent.shape[0])
    lanes = cache_format.scale_group // lane_values
    values = T.alloc_local((lane_values,), T.float32)
    packed = T.alloc_local((lane_values,), T.float8_e4m3fn)
    scale = T.alloc_local((1,), T.float32)
    packed_bytes, scale_bytes = T.view(packed, dtype=T.uint8), T.view(scale, (4,), T.uint8)
    absmax = T.alloc_var(T.int32, init=0)

    for i in T.unroll(lane_values):
        values[i] = own_latent[i]
    fp8_rows.raise_absmax(absmax, values)
    scale[0] = fp8_rows.scale_of(absmax, lanes, True, cache_format.min_absmax)
    fp8_rows.divide(packed, values, scale[0], True)
    for i in T.vectorized(lane_values):
        cache[page, offset, lane * lane_values + i] = packed_bytes[i]
    if lane % lanes == 0:
        for i in T.vectorized(4):
            cache[page, offset, cache_format.scales_at + lane // lanes * 4 + i] = scale_bytes[i]
