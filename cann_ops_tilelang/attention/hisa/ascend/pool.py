"""Pool each block of keys into one E4M3 key and its factor."""

import functools

import tilelang.ascend.language as T
from tilelang.ascend.language import simd as S

from cann_ops_tilelang._ascend.dialect import (
    KEEP_IN_L2,
    LANES,
    hardware_loop,
    on_pipe,
    schedule_by_hand,
    share,
)
from cann_ops_tilelang._programs import Program
from cann_ops_tilelang.attention.hisa.contract import MIN_POOLED_SCALE
from cann_ops_tilelang.quantize.contract import E4M3_MAX

from .plan import block_start

_STAGES = 2
_KEYS, _POOLED = 0, _STAGES  # mutexes, one a stage


@functools.cache
def pool_keys(dim: int, block_size: int, cores: int) -> Program:
    keys, blocks = T.dynamic("keys"), T.dynamic("blocks")
    registers = dim // LANES

    @T.prim_func
    def hisa_pool_keys(
        pooled: T.Tensor((blocks, dim), "float8_e4m3fn"),
        pooled_scale: T.Tensor((blocks,), "float32"),
        k: T.Tensor((keys, dim), "float8_e4m3fn"),
        k_scale: T.Tensor((keys,), "float32"),
    ) -> None:
        schedule_by_hand()
        with T.Kernel(cores) as core:
            k_ub = T.alloc_shared((_STAGES, block_size, dim), "float8_e4m3fn")
            scale_ub = T.alloc_shared((_STAGES, block_size), "float32")
            pooled_ub = T.alloc_shared((_STAGES, dim), "float8_e4m3fn")
            factor_ub = T.alloc_shared((_STAGES, 8), "float32")  # a DMA starts at 32 bytes

            for turn in T.serial(share(blocks, core, cores)):
                block = turn * cores + core
                stage = turn % _STAGES
                start = block_start(block, block_size)
                count = T.min(block_size, keys - start)
                with on_pipe("MTE2", _KEYS + stage):
                    T.copy(k[start : start + count, :], k_ub[stage, :count, :])
                    T.copy(k_scale[start : start + count], scale_ub[stage, :count])

                with on_pipe("V", _KEYS + stage, _POOLED + stage), T.SimdVF():
                    mean = S.alloc_local((registers,), "float32")
                    for i in T.unroll(registers, explicit=True):
                        mean[i] = S.vdup(0.0, "float32")
                    for key in hardware_loop(count):
                        scale = S.vld(scale_ub[stage, key], "BRC_B32")
                        for i in T.unroll(registers, explicit=True):
                            spread = S.vld(k_ub[stage, key, i * LANES], "UNPK4_B8")
                            S.vmula(mean[i], S.vcvt(spread, "float32"), scale)

                    divisor = S.vcvt(S.vdup(count, "int32"), "float32")
                    peak = S.alloc_var("float32")
                    peak = S.vdup(0.0, "float32")
                    for i in T.unroll(registers, explicit=True):
                        mean[i] = S.vdiv(mean[i], divisor, precision="exact")
                        peak = S.vmax(peak, S.vabs(mean[i]))
                    absmax = S.vdupv(S.vcmax(peak))
                    ratio = S.vdiv(absmax, S.vdup(E4M3_MAX, "float32"), precision="exact")
                    factor = S.vmaxs(ratio, MIN_POOLED_SCALE)
                    S.vsts(factor_ub[stage, 0], factor, dist="ONEPT_B32")
                    words = S.pset(32)
                    for i in T.unroll(registers, explicit=True):
                        scaled = S.vdiv(mean[i], factor, precision="exact")
                        rounded = S.vcvt(scaled, "float8_e4m3fn", words)
                        S.vsts(pooled_ub[stage, i * LANES], rounded, words, "PK4_B32")

                with on_pipe("MTE3", _POOLED + stage):
                    T.copy(pooled_ub[stage, :], pooled[block, :], l2_cache_ctrl=KEEP_IN_L2)
                    T.copy(
                        factor_ub[stage, :1],
                        pooled_scale[block : block + 1],
                        l2_cache_ctrl=KEEP_IN_L2,
                    )

    return hisa_pool_keys
