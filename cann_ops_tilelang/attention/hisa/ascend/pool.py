"""Pool each block of keys into one E4M3 key and its factor."""

import functools

import tilelang.ascend.language as T
from tilelang.ascend.language import simd as S
from tilelang.language.meta import inline

from cann_ops_tilelang._ascend.dialect import (
    KEEP_IN_L2,
    LANES,
    Buffer,
    Scalar,
    as_type,
    hardware_loop,
    materialize,
    on_pipe,
    schedule_by_hand,
    share,
)
from cann_ops_tilelang._ascend.fp8_rows import INFINITY_BITS, all_but_sign, bits_of
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang._sizes import ceil_div
from cann_ops_tilelang._torch.fp8 import E4M3_MAX
from cann_ops_tilelang.attention.hisa.contract import MIN_POOLED_SCALE

STAGES = 2
_KEYS, _POOLED = 0, STAGES  # mutexes, one a stage


class Pooler:
    """Each column is summed by itself, key by key, so zeros that widen the keys change no bit.

    A mean with NaN or infinity becomes zeros with such a factor. Its scores are NaN all the same,
    and no NaN reaches the cube.
    """

    def __init__(self, dim: int, block_size: int) -> None:
        self.dim, self.block_size, self.registers = dim, block_size, ceil_div(dim, LANES)
        self.keys = T.alloc_shared((STAGES, block_size, self.registers * LANES), "float8_e4m3fn")
        self.scales = T.alloc_shared((STAGES, block_size), "float32")
        self.pooled = T.alloc_shared((STAGES, self.registers * LANES), "float8_e4m3fn")
        self.factor = T.alloc_shared((STAGES, 8), "float32")  # a DMA starts at 32 bytes

    @inline
    def fetch(self, stage: Scalar, keys: Buffer, scales: Buffer) -> None:
        """From the regions of GM that hold a whole block's keys and their scales."""
        with on_pipe("MTE2", _KEYS + stage):
            T.copy(keys, self.keys[stage, :, : self.dim])
            T.copy(scales, self.scales[stage, :])

    @inline
    def write(self, stage: Scalar, pooled: Buffer, factor: Buffer) -> None:
        """To regions of GM."""
        with on_pipe("V", _KEYS + stage, _POOLED + stage), T.SimdVF():
            mean = S.alloc_local((self.registers,), "float32")
            self._average(mean, stage)
            self._quantize(mean, stage)
        with on_pipe("MTE3", _POOLED + stage):
            T.copy(self.pooled[stage, : self.dim], pooled, l2_cache_ctrl=KEEP_IN_L2)
            T.copy(self.factor[stage, :1], factor, l2_cache_ctrl=KEEP_IN_L2)

    @inline
    def _average(self, mean: Buffer, stage: Scalar) -> None:
        columns = S.pset(32, "PAT_ALL" if self.dim >= LANES else f"PAT_VL{self.dim}")
        for i in T.unroll(self.registers, explicit=True):
            mean[i] = S.vdup(0.0, "float32")
        for key in hardware_loop(self.block_size):
            scale = S.vld(self.scales[stage, key], "BRC_B32")
            for i in T.unroll(self.registers, explicit=True):
                spread = S.vld(self.keys[stage, key, i * LANES], "UNPK4_B8")
                S.vmula(mean[i], S.vcvt(spread, "float32", columns), scale)
        for i in T.unroll(self.registers, explicit=True):
            mean[i] = S.vmuls(mean[i], 1 / self.block_size)  # a power of two

    @inline
    def _quantize(self, mean: Buffer, stage: Scalar) -> None:
        peak, magnitude = S.alloc_var("uint32"), all_but_sign()
        peak = S.vdup(T.uint32(0), "uint32")
        for i in T.unroll(self.registers, explicit=True):
            peak = S.vmax(peak, S.vand(as_type(mean[i], "uint32"), magnitude))
        absmax = S.vdupv(S.vcmax(peak))
        ratio = S.vdiv(as_type(absmax, "float32"), S.vdup(E4M3_MAX, "float32"), precision="exact")
        factor = as_type(S.vmaxs(as_type(ratio, "uint32"), bits_of(MIN_POOLED_SCALE)), "float32")
        S.vsts(self.factor[stage, 0], factor, dist="ONEPT_B32")

        # Whether a conversion saturates is not the kernel's choice, so it gets only what fits.
        is_finite = S.vcmps(absmax, T.uint32(INFINITY_BITS), op="lt")
        words = S.pset(32)
        for i in T.unroll(self.registers, explicit=True):
            scaled = S.vdiv(mean[i], factor, precision="exact")
            rounded = S.vcvt(scaled, "float8_e4m3fn", is_finite)
            S.vsts(self.pooled[stage, i * LANES], rounded, words, "PK4_B32")


@functools.cache
def pool_keys(dim: int, block_size: int, cores: int) -> Program:
    """Pools whole blocks only. A partial one is the last of any window, so is never scored.

    Blocks restart at the first `entries` of `offsets`. Whole blocks don't overlap, so at most one
    begins in each cell of the buffer's grid. It holds the cell's last key, and takes its number.
    """
    keys, cells, size = T.dynamic("keys, cells, size")

    @T.prim_func
    def hisa_pool_keys(
        pooled: T.Tensor((cells, dim), "float8_e4m3fn"),
        pooled_scale: T.Tensor((cells,), "float32"),
        k: T.Tensor((keys, dim), "float8_e4m3fn"),
        k_scale: T.Tensor((keys,), "float32"),
        offsets: T.Tensor((size,), "int32"),
        entries: T.int32,
    ) -> None:
        schedule_by_hand()
        with T.Kernel(cores) as core:
            pooler = Pooler(dim, block_size)
            passed, begin = T.alloc_var("int32", init=0), T.alloc_var("int32", init=0)
            for turn in T.serial(share(cells, core, cores)):
                cell, stage = turn * cores + core, turn % STAGES
                while passed < entries and offsets[passed] < (cell + 1) * block_size:
                    begin = T.max(begin, offsets[passed])
                    passed = passed + 1
                first = materialize(
                    T.min(cell * block_size + begin % block_size, keys - block_size)
                )
                block = slice(first, first + block_size)
                pooler.fetch(stage, k[block, :], k_scale[block])
                pooler.write(stage, pooled[cell, :], pooled_scale[cell : cell + 1])

    return hisa_pool_keys
