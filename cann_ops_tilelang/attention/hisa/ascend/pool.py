"""Pools each whole block of keys into its mean, as one E4M3 key and its scale.

    average    = sum(k[j] * k_scale[j] for j in the block) / block_size
    mean_scale = max(max |average| / 448, MIN_POOLED_SCALE)
    mean       = average / mean_scale, rounded to E4M3

Each vector core keeps two blocks in flight:  GM -MTE2-> UB -V-> UB -MTE3-> GM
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
_KEYS, _MEAN = 0, STAGES  # mutexes, one a stage


class Pooler:
    """Pools one block at a time: call `fetch`, and then `write` with the same stage.

    Each channel is summed by itself, key by key, so padding the keys with zeros changes no bit.

    An average that holds NaN or infinity becomes zeros, with a scale of NaN or infinity. Its scores
    are NaN all the same, and no NaN reaches the cube.
    """

    def __init__(self, dim: int, block_size: int, min_scale: float = MIN_POOLED_SCALE) -> None:
        self.dim, self.block_size, self.registers = dim, block_size, ceil_div(dim, LANES)
        self.min_scale = min_scale
        self.keys = T.alloc_shared((STAGES, block_size, self.registers * LANES), "float8_e4m3fn")
        self.scales = T.alloc_shared((STAGES, block_size), "float32")
        self.mean = T.alloc_shared((STAGES, self.registers * LANES), "float8_e4m3fn")
        self.mean_scale = T.alloc_shared((STAGES, 8), "float32")  # copies are 32-byte aligned

    @inline
    def fetch(self, stage: Scalar, keys: Buffer, scales: Buffer) -> None:
        """Load a whole block's keys and their scales from these regions of GM."""
        with on_pipe("MTE2", _KEYS + stage):
            T.copy(keys, self.keys[stage, :, : self.dim])
            T.copy(scales, self.scales[stage, :])

    @inline
    def write(self, stage: Scalar, mean: Buffer, mean_scale: Buffer | None) -> None:
        """Pool the block, and store its mean and the mean's scale to these regions of GM."""
        with on_pipe("V", _KEYS + stage, _MEAN + stage), T.SimdVF():
            average = S.alloc_local((self.registers,), "float32")
            self._average(average, stage)
            self._quantize(average, stage)
        with on_pipe("MTE3", _MEAN + stage):
            T.copy(self.mean[stage, : self.dim], mean, l2_cache_ctrl=KEEP_IN_L2)
            if mean_scale is not None:
                T.copy(self.mean_scale[stage, :1], mean_scale, l2_cache_ctrl=KEEP_IN_L2)

    @inline
    def _average(self, average: Buffer, stage: Scalar) -> None:
        channels = S.pset(32, "PAT_ALL" if self.dim >= LANES else f"PAT_VL{self.dim}")
        for i in T.unroll(self.registers, explicit=True):
            average[i] = S.vdup(0.0, "float32")
        for key in hardware_loop(self.block_size):
            scale = S.vld(self.scales[stage, key], "BRC_B32")
            for i in T.unroll(self.registers, explicit=True):
                unpacked = S.vld(self.keys[stage, key, i * LANES], "UNPK4_B8")
                S.vmula(average[i], S.vcvt(unpacked, "float32", channels), scale)
        for i in T.unroll(self.registers, explicit=True):
            average[i] = S.vmuls(average[i], 1 / self.block_size)  # a power of two

    @inline
    def _quantize(self, average: Buffer, stage: Scalar) -> None:
        lane_max, magnitude = S.alloc_var("uint32"), all_but_sign()
        lane_max = S.vdup(T.uint32(0), "uint32")
        for i in T.unroll(self.registers, explicit=True):
            lane_max = S.vmax(lane_max, S.vand(as_type(average[i], "uint32"), magnitude))
        absmax = S.vdupv(S.vcmax(lane_max))
        ratio = S.vdiv(as_type(absmax, "float32"), S.vdup(E4M3_MAX, "float32"), precision="exact")
        mean_scale = as_type(S.vmaxs(as_type(ratio, "uint32"), bits_of(self.min_scale)), "float32")
        S.vsts(self.mean_scale[stage, 0], mean_scale, dist="ONEPT_B32")

        # A kernel can't choose whether a conversion saturates, so only finite values are converted.
        is_finite = S.vcmps(absmax, T.uint32(INFINITY_BITS), op="lt")
        words = S.pset(32)
        for i in T.unroll(self.registers, explicit=True):
            scaled = S.vdiv(average[i], mean_scale, precision="exact")
            rounded = S.vcvt(scaled, "float8_e4m3fn", is_finite)
            S.vsts(self.mean[stage, i * LANES], rounded, words, "PK4_B32")


@functools.cache
def pool_keys(dim: int, block_size: int, cores: int) -> Program:
    """A partial block is always the last of a window, and is kept unscored, so it needs no mean.

    Blocks restart at each of the first `offset_count` of `offsets`, so they need not be aligned.
    Cut the buffer into aligned cells of `block_size` keys. Whole blocks don't overlap, so at most
    one begins in each cell. That block holds the cell's last key, and takes the cell's index.
    """
    keys, cells, offsets_size = T.dynamic("keys, cells, offsets_size")

    @T.prim_func
    def hisa_pool_keys(
        means: T.Tensor((cells, dim), "float8_e4m3fn"),
        mean_scales: T.Tensor((cells,), "float32"),
        k: T.Tensor((keys, dim), "float8_e4m3fn"),
        k_scale: T.Tensor((keys,), "float32"),
        offsets: T.Tensor((offsets_size,), "int32"),
        offset_count: T.int32,
    ) -> None:
        schedule_by_hand()
        with T.Kernel(cores) as core:
            pooler = Pooler(dim, block_size)
            passed, begin = T.alloc_var("int32", init=0), T.alloc_var("int32", init=0)
            for turn in T.serial(share(cells, core, cores)):
                cell, stage = turn * cores + core, turn % STAGES
                while passed < offset_count and offsets[passed] < (cell + 1) * block_size:
                    begin = T.max(begin, offsets[passed])
                    passed = passed + 1
                first = materialize(
                    T.min(cell * block_size + begin % block_size, keys - block_size)
                )
                block = slice(first, first + block_size)
                pooler.fetch(stage, k[block, :], k_scale[block])
                pooler.write(stage, means[cell, :], mean_scales[cell : cell + 1])

    return hisa_pool_keys
