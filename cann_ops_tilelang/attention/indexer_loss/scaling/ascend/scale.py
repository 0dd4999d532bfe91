"""`scaled = gradient * factor`, computed in FP32 and rounded once. The vector cores take turns."""

import functools

import tilelang.ascend.language as T
from tilelang.ascend.language import simd as S

from cann_ops_tilelang._ascend.dialect import (
    LANES,
    hardware_loop,
    materialize,
    on_pipe,
    schedule_by_hand,
    share,
)
from cann_ops_tilelang._ascend.narrowing import narrowed
from cann_ops_tilelang._jit.programs import Program

_TILE, _STAGES = 8192, 2
_INPUTS, _OUTPUTS = 0, _STAGES  # mutexes


@functools.cache
def scale_program(from_dtype: str, to_dtype: str, cores: int) -> Program:
    size = T.dynamic("size")

    @T.prim_func
    def loss_scale(
        scaled: T.Tensor((size,), to_dtype),
        gradient: T.Tensor((size,), from_dtype),
        factor: T.Tensor((1,), "float32"),
    ) -> None:
        schedule_by_hand()
        with T.Kernel(cores) as core:
            gradient_ub = T.alloc_shared((_STAGES, _TILE), from_dtype)
            scaled_ub = T.alloc_shared((_STAGES, _TILE), to_dtype)
            scalar = materialize(factor[0])

            for turn in T.serial(share(T.ceildiv(size, _TILE), core, cores)):
                first, stage = materialize((turn * cores + core) * _TILE), turn % _STAGES
                count = materialize(T.min(size - first, _TILE))
                with on_pipe("MTE2", _INPUTS + stage):
                    T.copy(gradient[first : first + count], gradient_ub[stage, :count])
                with on_pipe("V", _INPUTS + stage, _OUTPUTS + stage), T.SimdVF():
                    values, words = S.alloc_var("float32"), S.pset(32)
                    for i in hardware_loop(T.ceildiv(count, LANES)):
                        if from_dtype == "float32":
                            values = S.vld(gradient_ub[stage, i * LANES])
                        else:
                            values = S.vcvt(
                                S.vld(gradient_ub[stage, i * LANES], "UNPK_B16"), "float32"
                            )
                        values = S.vmuls(values, scalar)
                        if to_dtype == "float32":
                            S.vsts(scaled_ub[stage, i * LANES], values, words)
                        else:
                            S.vsts(
                                scaled_ub[stage, i * LANES],
                                narrowed(values, to_dtype),
                                words,
                                "PK_B32",
                            )
                with on_pipe("MTE3", _OUTPUTS + stage):
                    T.copy(scaled_ub[stage, :count], scaled[first : first + count])

    return loss_scale
