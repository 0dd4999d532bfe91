"""Joins the splits of each list, a head at a time."""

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
from cann_ops_tilelang.attention.mla.cache import LATENT_DIM
from cann_ops_tilelang.attention.mla.contract import LSE, PLANES
from cann_ops_tilelang.attention.mla.splitting import MAX_SPLITS

from . import rows
from .rows import LOWEST, PEAK, TOTAL

_STAGES = 2
_INPUTS, _OUTPUTS = 0, _STAGES  # mutexes
_REGISTERS = LATENT_DIM // LANES
_BLOCK = 8  # a copy gives each FP32 that it takes from a row a block of its own


@T.macro
def _add_splits(
    partials: Buffer, states: Buffer, stage: Scalar, splits: Scalar, scale: Scalar, values: Buffer
) -> tuple[Vector, Vector]:
    """The whole list's peak and total, in every lane. `values` are not yet normalised."""
    peak, total = S.alloc_var("float32"), S.alloc_var("float32")
    peak = S.vdup(LOWEST, "float32")
    total = S.vdup(0.0, "float32")
    for i in tuple(range(_REGISTERS)):
        values[i] = S.vdup(0.0, "float32")
    for split in hardware_loop(splits):
        peak = S.vmax(peak, S.vld(states[stage, PEAK, split, 0], "BRC_B32"))
    for split in hardware_loop(splits):
        own_peak, own_total = (S.vld(states[stage, n, split, 0], "BRC_B32") for n in (PEAK, TOTAL))
        weight = S.vmul(own_total, rows.exponential(own_peak, peak, scale))
        total = S.vadd(total, weight)
        for i in tuple(range(_REGISTERS)):
            S.vmula(values[i], S.vld(partials[stage, split, i * LANES]), weight)
    return peak, total


@functools.cache
def merge_program(cores: int) -> Program:
    queries, heads, splits, sink_count = T.dynamic("queries, heads, splits, sink_count")
    plane_stride = T.dynamic("plane_stride", "int64")

    @T.prim_func
    def mla_merge(
        out: T.Tensor((queries, heads, LATENT_DIM), "bfloat16"),
        statistics: T.StridedTensor((PLANES, queries, heads), (plane_stride, heads, 1), "float32"),
        partials: T.Tensor((queries, splits, heads, LATENT_DIM), "float32"),
        states: T.Tensor((PLANES, queries, splits, heads), "float32"),
        sinks: T.Tensor((sink_count,), "float32"),
        has_sinks: T.int32,
        scale: T.float32,
    ) -> None:
        schedule_by_hand()
        with T.Kernel(cores) as core:
            partials_ub = T.alloc_shared((_STAGES, MAX_SPLITS, LATENT_DIM), "float32")
            states_ub = T.alloc_shared((_STAGES, PLANES, MAX_SPLITS, _BLOCK), "float32")
            out_ub = T.alloc_shared((_STAGES, LATENT_DIM), "bfloat16")
            statistics_ub = T.alloc_shared((_STAGES, PLANES, _BLOCK), "float32")

            for turn in T.serial(share(queries * heads, core, cores)):
                row, stage = turn * cores + core, turn % _STAGES
                query, head = (
                    materialize(T.truncdiv(row, heads)),
                    materialize(T.truncmod(row, heads)),
                )
                with on_pipe("MTE2", _INPUTS + stage):
                    T.copy(partials[query, :, head, :], partials_ub[stage, :splits, :])
                    for plane in (PEAK, TOTAL):
                        T.copy(
                            states[plane, query, :, head : head + 1],
                            states_ub[stage, plane, :splits, :1],
                        )
                sink = materialize(T.if_then_else(has_sinks != 0, sinks[head], -math.inf))

                with on_pipe("V", _INPUTS + stage, _OUTPUTS + stage), T.SimdVF():
                    values = S.alloc_local((_REGISTERS,), "float32")
                    peak, total = _add_splits(partials_ub, states_ub, stage, splits, scale, values)
                    lse, norm = rows.finish(peak, total, S.vdup(sink, "float32"), scale)
                    for i in tuple(range(0, _REGISTERS, 2)):
                        both = narrowed_pair(S.vmul(values[i], norm), S.vmul(values[i + 1], norm))
                        S.vsts(out_ub[stage, i * LANES], both, dist="NORM_B16")
                    for plane, value in ((LSE, lse), (PEAK, peak), (TOTAL, total)):
                        S.vsts(statistics_ub[stage, plane, 0], value, dist="ONEPT_B32")

                with on_pipe("MTE3", _OUTPUTS + stage):
                    T.copy(out_ub[stage, :], out[query, head, :])
                    T.copy(statistics_ub[stage, :, :1], statistics[:, query, head : head + 1])

    return mla_merge
