"""Writes new tokens into their slots of the cache, a range of consecutive slots at a time.

cache[slot_mapping[t]] = latent[t] and rope[t], in the cache's format

BF16    GM -MTE2-> UB -MTE3-> GM
FP8     GM -MTE2-> UB -V-> UB -MTE3-> GM
"""

import functools

import tilelang.ascend.language as T
from tilelang.ascend.language import simd as S
from tilelang.language.meta import inline

from cann_ops_tilelang._ascend.dialect import (
    KEEP_IN_L2,
    LANES,
    Buffer,
    Scalar,
    hardware_loop,
    on_pipe,
    schedule_by_hand,
)
from cann_ops_tilelang._ascend.fp8_rows import (
    FREE_MUTEX,
    INPUTS,
    OUTPUTS,
    STAGES,
    TILE_VALUES,
    Tile,
)
from cann_ops_tilelang._ascend.slots import SlotList
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang.attention.mla.formats import LATENT_DIM, ROPE_DIM, CacheFormat

_RANGE = TILE_VALUES // LATENT_DIM  # tokens
_ROPE = FREE_MUTEX  # one a stage


class _Copied:
    """The latent values of a BF16 cache. They only pass through UB."""

    def __init__(self) -> None:
        self.latent = T.alloc_shared((STAGES, _RANGE, LATENT_DIM), "bfloat16")

    @inline
    def write(
        self, stage: Scalar, cache: Buffer, page: Scalar, slots: slice, count: Scalar
    ) -> None:
        with on_pipe("MTE3", INPUTS + stage):
            _copy_rows(self.latent, stage, count, cache, page, slots, 0)


class _Quantized:
    """The latent values of an FP8 cache. Each group that shares a scale is a row of the tile."""

    def __init__(self, cache_format: CacheFormat) -> None:
        self.groups, self.scales_at = cache_format.scale_count, cache_format.scales_at
        self.tile = Tile(cache_format.scale_group, "bfloat16", cache_format.min_absmax)
        self.latent = T.view(self.tile.x, (STAGES, _RANGE, LATENT_DIM))
        self.values = T.view(self.tile.values, (STAGES, _RANGE, LATENT_DIM))
        self.scales = T.view(self.tile.scales, (STAGES, _RANGE, self.groups))

    @inline
    def write(
        self, stage: Scalar, cache: Buffer, page: Scalar, slots: slice, count: Scalar
    ) -> None:
        self.tile.quantize(stage, count * self.groups, power_of_two=1)
        with on_pipe("MTE3", OUTPUTS + stage):
            _copy_rows(self.values, stage, count, cache, page, slots, 0)
            _copy_rows(self.scales, stage, count, cache, page, slots, self.scales_at)


@T.macro
def _copy_rows(
    source: Buffer, stage: Scalar, count: Scalar, cache: Buffer, page: Scalar, slots: slice, at: int
) -> None:
    """Copy into the cache's rows, starting at their byte `at`."""
    size = int(source.shape[2]) * source.dtype.bits // 8
    as_bytes = T.view(source, (STAGES, _RANGE, size), "uint8")
    T.copy(as_bytes[stage, :count, :], cache[page, slots, at : at + size], l2_cache_ctrl=KEEP_IN_L2)


class _TokenWriter:
    def __init__(
        self,
        cache_format: CacheFormat,
        latent: Buffer,
        rope: Buffer,
        cache: Buffer,
        has_rope: Scalar,
    ) -> None:
        self.latent, self.rope, self.cache, self.has_rope = latent, rope, cache, has_rope
        self.latent_writer = _Quantized(cache_format) if cache_format.quantized else _Copied()
        self.rope_at = cache_format.rope_at
        self.rope_ub = T.alloc_shared((STAGES, _RANGE, ROPE_DIM), "bfloat16")

    @inline
    def zero_rope(self) -> None:
        words = T.view(self.rope_ub, (STAGES * _RANGE * ROPE_DIM // 2,), "int32")
        with on_pipe("V", *range(_ROPE, _ROPE + STAGES)), T.SimdVF():
            zero = S.vdup(0, "int32")
            for i in hardware_loop(words.shape[0] // LANES):
                S.vsts(words[i * LANES], zero)

    @inline
    def fetch(self, turn: Scalar, first: Scalar, count: Scalar) -> None:
        stage, tokens = turn % STAGES, slice(first, first + count)
        with on_pipe("MTE2", INPUTS + stage):
            T.copy(self.latent[tokens, :], self.latent_writer.latent[stage, :count, :])
        if self.has_rope != 0:
            with on_pipe("MTE2", _ROPE + stage):
                T.copy(self.rope[tokens, :], self.rope_ub[stage, :count, :])

    @inline
    def write(self, turn: Scalar, page: Scalar, offset: Scalar, count: Scalar) -> None:
        stage, slots = turn % STAGES, slice(offset, offset + count)
        if self.cache.shape[2] > self.rope_at:
            with on_pipe("MTE3", _ROPE + stage):
                _copy_rows(self.rope_ub, stage, count, self.cache, page, slots, self.rope_at)
        self.latent_writer.write(stage, self.cache, page, slots, count)


@functools.cache
def store_program(cache_format: CacheFormat, index_dtype: str, cores: int) -> Program:
    """Without `has_rope`, `rope` is not read, and its place in a row is zeroed if there is one."""
    tokens, pages, page_size, row_bytes = T.dynamic("tokens, pages, page_size, row_bytes")
    latent_stride, rope_stride, page_stride, row_stride = T.dynamic(
        "latent_stride, rope_stride, page_stride, row_stride", "int64"
    )

    @T.prim_func
    def mla_store_kv(
        latent: T.StridedTensor((tokens, LATENT_DIM), (latent_stride, 1), "bfloat16"),
        rope: T.StridedTensor((tokens, ROPE_DIM), (rope_stride, 1), "bfloat16"),
        cache: T.StridedTensor(
            (pages, page_size, row_bytes), (page_stride, row_stride, 1), "uint8"
        ),
        slot_mapping: T.Tensor((tokens,), index_dtype),
        has_rope: T.int32,
    ) -> None:
        schedule_by_hand()
        with T.Kernel(cores) as core:
            writer = _TokenWriter(cache_format, latent, rope, cache, has_rope)
            if has_rope == 0:
                writer.zero_rope()
            SlotList(slot_mapping, core, cores).for_each_range(pages, page_size, _RANGE, writer)

    return mla_store_kv
