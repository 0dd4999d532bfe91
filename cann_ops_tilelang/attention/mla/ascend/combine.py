"""Split-KV's second kernel, which combines a list's splits `s`, a head at a time.

    weight[s] = row_sum[s] * exp((row_max[s] - max_s row_max[s]) * scale)
    out = sum_s weight[s] * partial_out[s] / sum_s weight[s]

Each split has normalised its own `partial_out`. A sink adds its term to the denominator here.
"""

import functools
import math

import tilelang.ascend.language as T
from tilelang.ascend.language import simd as S

from cann_ops_tilelang._ascend.dialect import (
    LANES,
    Buffer,
    Scalar,
    Vector,
    hardware_loop,
    materialize,
    on_pipe,
    schedule_by_hand,
    share,
)
from cann_ops_tilelang._ascend.narrowing import narrowed_pair
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang.attention.mla.contract import LSE, PLANES
from cann_ops_tilelang.attention.mla.formats import LATENT_DIM
from cann_ops_tilelang.attention.mla.splitting import MAX_SPLITS

from . import row_stats
from .row_stats import LOWEST, ROW_MAX, ROW_SUM

_STAGES = 2
_INPUTS, _OUTPUTS = 0, _STAGES  # mutexes
_REGISTERS = LATENT_DIM // LANES
_BLOCK = 8  # a copy gives each FP32 that it takes from a row a block of its own


@T.macro
def _add_splits(
    partial_out: Buffer,
    partial_stats: Buffer,
    stage: Scalar,
    splits: Scalar,
    scale: Scalar,
    values: Buffer,
) -> tuple[Vector, Vector]:
    """The whole list's `row_max` and `row_sum`, in every lane. `values` are not yet normalised."""
    row_max, row_sum = S.alloc_var("float32"), S.alloc_var("float32")
    row_max = S.vdup(LOWEST, "float32")
    row_sum = S.vdup(0.0, "float32")
    for i in tuple(range(_REGISTERS)):
        values[i] = S.vdup(0.0, "float32")
    for split in hardware_loop(splits):
        row_max = S.vmax(row_max, S.vld(partial_stats[stage, ROW_MAX, split, 0], "BRC_B32"))
    for split in hardware_loop(splits):
        split_max, split_sum = (
            S.vld(partial_stats[stage, n, split, 0], "BRC_B32") for n in (ROW_MAX, ROW_SUM)
        )
        weight = S.vmul(split_sum, row_stats.exponential(split_max, row_max, scale))
        row_sum = S.vadd(row_sum, weight)
        for i in tuple(range(_REGISTERS)):
            S.vmula(values[i], S.vld(partial_out[stage, split, i * LANES]), weight)
    return row_max, row_sum


@functools.cache
def combine_program(cores: int) -> Program:
    queries, heads, splits, sink_count = T.dynamic("queries, heads, splits, sink_count")
    plane_stride = T.dynamic("plane_stride", "int64")

    @T.prim_func
    def mla_combine(
        out: T.Tensor((queries, heads, LATENT_DIM), "bfloat16"),
        statistics: T.StridedTensor((PLANES, queries, heads), (plane_stride, heads, 1), "float32"),
        partial_out: T.Tensor((queries, splits, heads, LATENT_DIM), "float32"),
        partial_stats: T.Tensor((PLANES, queries, splits, heads), "float32"),
        sinks: T.Tensor((sink_count,), "float32"),
        has_sinks: T.int32,
        scale: T.float32,
    ) -> None:
        schedule_by_hand()
        with T.Kernel(cores) as core:
            partial_out_ub = T.alloc_shared((_STAGES, MAX_SPLITS, LATENT_DIM), "float32")
            stats_ub = T.alloc_shared((_STAGES, PLANES, MAX_SPLITS, _BLOCK), "float32")
            out_ub = T.alloc_shared((_STAGES, LATENT_DIM), "bfloat16")
            statistics_ub = T.alloc_shared((_STAGES, PLANES, _BLOCK), "float32")

            for turn in T.serial(share(queries * heads, core, cores)):
                row, stage = turn * cores + core, turn % _STAGES
                query, head = (
                    materialize(T.truncdiv(row, heads)),
                    materialize(T.truncmod(row, heads)),
                )
                with on_pipe("MTE2", _INPUTS + stage):
                    T.copy(partial_out[query, :, head, :], partial_out_ub[stage, :splits, :])
                    for plane in (ROW_MAX, ROW_SUM):
                        T.copy(
                            partial_stats[plane, query, :, head : head + 1],
                            stats_ub[stage, plane, :splits, :1],
                        )
                sink = materialize(T.if_then_else(has_sinks != 0, sinks[head], -math.inf))

                with on_pipe("V", _INPUTS + stage, _OUTPUTS + stage), T.SimdVF():
                    values = S.alloc_local((_REGISTERS,), "float32")
                    row_max, row_sum = _add_splits(
                        partial_out_ub, stats_ub, stage, splits, scale, values
                    )
                    lse, norm = row_stats.finish(row_max, row_sum, S.vdup(sink, "float32"), scale)
                    for i in tuple(range(0, _REGISTERS, 2)):
                        both = narrowed_pair(S.vmul(values[i], norm), S.vmul(values[i + 1], norm))
                        S.vsts(out_ub[stage, i * LANES], both, dist="NORM_B16")
                    for plane, value in ((LSE, lse), (ROW_MAX, row_max), (ROW_SUM, row_sum)):
                        S.vsts(statistics_ub[stage, plane, 0], value, dist="ONEPT_B32")

                with on_pipe("MTE3", _OUTPUTS + stage):
                    T.copy(out_ub[stage, :], out[query, head, :])
                    T.copy(statistics_ub[stage, :, :1], statistics[:, query, head : head + 1])

    return mla_combine
