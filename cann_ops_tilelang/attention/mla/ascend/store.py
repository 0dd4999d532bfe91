"""Writes new tokens into their slots of the cache, a run of neighbouring slots at a time."""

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
from cann_ops_tilelang.attention.mla.cache import (
    GROUP,
    LATENT_DIM,
    MIN_ABSMAX,
    ROPE_AT,
    ROPE_DIM,
    SCALES_AT,
)

_GROUPS = LATENT_DIM // GROUP
_RUN = TILE_VALUES // LATENT_DIM  # tokens
_ROPE = FREE_MUTEX  # one a stage


class _Copied:
    """The latent values of a BF16 cache. They only pass through UB."""

    rope_at = 2 * LATENT_DIM

    def __init__(self) -> None:
        self.latent = T.alloc_shared((STAGES, _RUN, LATENT_DIM), "bfloat16")

    @inline
    def write(self, stage: Scalar, cache: Buffer, page: Scalar, run: slice, count: Scalar) -> None:
        with on_pipe("MTE3", INPUTS + stage):
            _copy_rows(self.latent, stage, count, cache, page, run, 0)


class _Quantized:
    """The latent values of a 656-byte cache. Each group is a row of the tile."""

    rope_at = ROPE_AT

    def __init__(self) -> None:
        self.tile = Tile(GROUP, "bfloat16", MIN_ABSMAX)
        self.latent = T.view(self.tile.x, (STAGES, _RUN, LATENT_DIM))
        self.values = T.view(self.tile.values, (STAGES, _RUN, LATENT_DIM))
        self.scales = T.view(self.tile.scales, (STAGES, _RUN, _GROUPS))

    @inline
    def write(self, stage: Scalar, cache: Buffer, page: Scalar, run: slice, count: Scalar) -> None:
        self.tile.quantize(stage, count * _GROUPS, power_of_two=1)
        with on_pipe("MTE3", OUTPUTS + stage):
            _copy_rows(self.values, stage, count, cache, page, run, 0)
            _copy_rows(self.scales, stage, count, cache, page, run, SCALES_AT)


@T.macro
def _copy_rows(
    source: Buffer, stage: Scalar, count: Scalar, cache: Buffer, page: Scalar, run: slice, at: int
) -> None:
    """Into the cache's rows, from their byte `at`."""
    size = int(source.shape[2]) * source.dtype.bits // 8
    as_bytes = T.view(source, (STAGES, _RUN, size), "uint8")
    T.copy(as_bytes[stage, :count, :], cache[page, run, at : at + size], l2_cache_ctrl=KEEP_IN_L2)


class _TokenWriter:
    def __init__(
        self, quantized: bool, latent: Buffer, rope: Buffer, cache: Buffer, has_rope: Scalar
    ) -> None:
        self.latent, self.rope, self.cache, self.has_rope = latent, rope, cache, has_rope
        self.form = _Quantized() if quantized else _Copied()
        self.rope_ub = T.alloc_shared((STAGES, _RUN, ROPE_DIM), "bfloat16")

    @inline
    def zero_rope(self) -> None:
        words = T.view(self.rope_ub, (STAGES * _RUN * ROPE_DIM // 2,), "int32")
        with on_pipe("V", *range(_ROPE, _ROPE + STAGES)), T.SimdVF():
            zero = S.vdup(0, "int32")
            for i in hardware_loop(words.shape[0] // LANES):
                S.vsts(words[i * LANES], zero)

    @inline
    def fetch(self, turn: Scalar, first: Scalar, count: Scalar) -> None:
        stage, tokens = turn % STAGES, slice(first, first + count)
        with on_pipe("MTE2", INPUTS + stage):
            T.copy(self.latent[tokens, :], self.form.latent[stage, :count, :])
        if self.has_rope != 0:
            with on_pipe("MTE2", _ROPE + stage):
                T.copy(self.rope[tokens, :], self.rope_ub[stage, :count, :])

    @inline
    def write(self, turn: Scalar, page: Scalar, offset: Scalar, count: Scalar) -> None:
        stage, run = turn % STAGES, slice(offset, offset + count)
        if self.cache.shape[2] > self.form.rope_at:
            with on_pipe("MTE3", _ROPE + stage):
                _copy_rows(self.rope_ub, stage, count, self.cache, page, run, self.form.rope_at)
        self.form.write(stage, self.cache, page, run, count)


@functools.cache
def store_program(quantized: bool, index_dtype: str, cores: int) -> Program:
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
            writer = _TokenWriter(quantized, latent, rope, cache, has_rope)
            if has_rope == 0:
                writer.zero_rope()
            SlotList(slot_mapping, core, cores).for_each_range(pages, page_size, _RUN, writer)

    return mla_store_kv
