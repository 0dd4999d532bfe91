"""Writes new tokens into their slots of the cache. A warp takes a token.

    cache[slot_mapping[t]] = (latent[t], rope[t])

A format with scales holds each group of latent values as `e4m3(values / scale)`, and that `scale`
or its exponent. It is `max(absmax, min_absmax) / 448`, rounded up to a power of two. A quantised
format without them holds `e4m3(values / kv_scale)`, which saturates.
"""

from dataclasses import dataclass

import tilelang.language as T

from cann_ops_tilelang._cuda import VECTOR, fp8_rows
from cann_ops_tilelang._cuda.primitives import Buffer, Expr, lane_index, materialize, pdl_wait
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang._torch.layouts import ALIGNMENT
from cann_ops_tilelang.attention.mla.formats import LATENT_DIM, CacheFormat

_WARPS = 4
_LANE_VALUES = LATENT_DIM // 32


@dataclass(frozen=True)
class _Row:
    """A token's part of a tensor ``[pages, page, width]``."""

    pages: Buffer
    page: Expr
    offset: Expr


def store_program(cache_format: CacheFormat, index_dtype: str, arch: str) -> Program:
    """`with_scales` is the pages' tails if they have any, and otherwise `cache` again.

    Without `has_rope`, `rope` is not read, and any RoPE values in a row are zeroed.
    """
    inputs, tokens, pages, page_size = T.dynamic("inputs, tokens, pages, page_size")
    rope_dim, width, scales_width = T.dynamic("rope_dim, width, scales_width")
    latent_stride, rope_stride, page_stride, row_stride, scales_stride = T.dynamic(
        "latent_stride, rope_stride, page_stride, row_stride, scales_stride", T.int64
    )
    latent_dim, dtype = cache_format.latent_dim, T.uint8 if cache_format.quantized else T.bfloat16
    vector = ALIGNMENT // dtype.bytes

    @T.prim_func
    def mla_store_kv(
        latent: T.StridedTensor((inputs, latent_dim), (latent_stride, 1), T.bfloat16),
        rope: T.StridedTensor((inputs, rope_dim), (rope_stride, 1), T.bfloat16),
        cache: T.StridedTensor((pages, page_size, width), (page_stride, row_stride, 1), dtype),
        with_scales: T.StridedTensor(
            (pages, page_size, scales_width), (page_stride, scales_stride, 1), dtype
        ),
        slot_mapping: T.Tensor((tokens,), index_dtype),
        has_rope: T.int32,
        kv_scale: T.float32,
    ) -> None:
        with T.Kernel(T.ceildiv(tokens, _WARPS), threads=32 * _WARPS) as cta:
            token = materialize(cta * _WARPS + T.get_thread_binding() // 32)
            T.assume(latent_stride % VECTOR == 0)
            T.assume(rope_stride % VECTOR == 0)
            T.assume(page_stride % vector == 0)
            T.assume(row_stride % vector == 0)
            T.assume(scales_stride % 4 == 0)
            pdl_wait(arch)

            if token < tokens:
                # The token is loaded before its slot is checked, so no load waits for another.
                slot = materialize(T.cast(slot_mapping[token], T.int64))
                own_latent = _load(latent, token, _LANE_VALUES, latent_dim)
                own_rope = _load(rope, token, VECTOR, has_rope * cache_format.rope_dim)
                if slot >= 0 and slot < pages * page_size:
                    page = materialize(T.truncdiv(T.cast(slot, T.int32), page_size))
                    offset = materialize(T.cast(slot, T.int32) - page * page_size)
                    row, scales = _Row(cache, page, offset), _Row(with_scales, page, offset)
                    _write_latent(cache_format, own_latent, kv_scale, row, scales)
                    _write_rope(cache_format, own_rope, kv_scale, row)

    return mla_store_kv


@T.macro
def _load(source: Buffer, token: Expr, count: int, width: Expr) -> Buffer:
    """Each lane gets `count` consecutive values of a row, or zeros past `width`."""
    own = T.alloc_local((count,), T.bfloat16)
    for i in T.vectorized(count):
        own[i] = 0
    if lane_index() * count < width:
        for i in T.vectorized(count):
            own[i] = source[token, lane_index() * count + i]
    return own


@T.macro
def _write_latent(
    cache_format: CacheFormat, own: Buffer, kv_scale: Expr, row: _Row, scales: _Row
) -> None:
    """The whole warp must call this, because the lanes of a group share their maximum."""
    if cache_format.scale_group > 0:
        values, absmax = _as_floats(own), T.alloc_var(T.int32, init=0)
        fp8_rows.raise_absmax(absmax, values)
        lanes = cache_format.scale_group // _LANE_VALUES
        scale = fp8_rows.scale_of(absmax, lanes, True, cache_format.min_absmax)
        if lane_index() % lanes == 0:
            _write_scale(cache_format, scale, lane_index() // lanes, scales)
        _write_values(cache_format, _quotients(values, scale, True), row)
    elif cache_format.quantized:
        _write_values(cache_format, _quotients(_as_floats(own), kv_scale, False), row)
    else:
        _write_values(cache_format, own, row)


@T.macro
def _write_values(cache_format: CacheFormat, own: Buffer, row: _Row) -> None:
    if lane_index() * _LANE_VALUES < cache_format.latent_dim:
        _write(own, row, 0, lane_index())


@T.macro
def _write_scale(cache_format: CacheFormat, scale: Expr, group: Expr, scales: _Row) -> None:
    if cache_format.scale_bytes == 1:
        # The group past the last writes the zero that ends a tail.
        exponent = T.alloc_local((1,), T.uint8)
        exponent[0] = T.Select(
            group < cache_format.scale_count, T.reinterpret(scale, T.uint32) >> 23, T.uint32(0)
        )
        _write(exponent, scales, cache_format.scales_at, group)
    else:
        whole = T.alloc_local((1,), T.float32)
        whole[0] = scale
        _write(whole, scales, cache_format.scales_at, group)


@T.macro
def _write_rope(cache_format: CacheFormat, own: Buffer, kv_scale: Expr, row: _Row) -> None:
    has_room = cache_format.rope_at < row.pages.shape[2] * row.pages.dtype.bytes
    if has_room and lane_index() < cache_format.rope_dim // VECTOR:
        if cache_format.quantized_rope:
            stored = _quotients(_as_floats(own), kv_scale, False)
            _write(stored, row, cache_format.rope_at, lane_index())
        else:
            _write(own, row, cache_format.rope_at, lane_index())


@T.macro
def _as_floats(own: Buffer) -> Buffer:
    values = T.alloc_local(own.shape, T.float32)
    for i in T.unroll(own.shape[0]):
        values[i] = own[i]
    return values


@T.macro
def _quotients(values: Buffer, scale: Expr, power_of_two: bool) -> Buffer:
    packed = T.alloc_local(values.shape, T.float8_e4m3fn)
    fp8_rows.divide(packed, values, scale, power_of_two)
    return packed


@T.macro
def _write(own: Buffer, row: _Row, first_byte: int, number: Expr) -> None:
    """From `first_byte` on, the row has pieces of the size of `own`. This is piece `number`."""
    dtype = row.pages.dtype
    count = int(own.shape[0]) * own.dtype.bytes // dtype.bytes
    as_stored = T.view(own, (count,), dtype)
    for i in T.vectorized(count):
        row.pages[row.page, row.offset, first_byte // dtype.bytes + number * count + i] = as_stored[
            i
        ]
