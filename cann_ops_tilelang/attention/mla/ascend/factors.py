"""The backward pass's first kernel. It reduces all that a head's gradient depends on to 3 numbers.

    delta = dO . O        E = exp((S - row_max) * scale)        P = E * norm
    dS = scale * (P * (dP - delta) + grad_lse * E / row_sum) = E * (scale * norm * dP + shift)

`norm` allows for the sink, whose own gradient is `-delta` times its probability. That term is a
fourth plane of the result. All planes are 0 past the last head, and for a query without keys.
"""

import functools
import math

import tilelang.ascend.language as T
from tilelang.ascend.language import simd as S

from cann_ops_tilelang._ascend.dialect import (
    BYPASS_L2,
    KEEP_IN_L2,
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
from cann_ops_tilelang._ascend.sparse.backward.exchange import GROUP
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang.attention.mla.contract import PLANES
from cann_ops_tilelang.attention.mla.formats import LATENT_DIM

from . import row_stats
from .row_stats import ROW_MAX, ROW_SUM

ORIGIN, NORM, SHIFT, GRAD_SINK = range(4)  # the planes of `factors`. The first is `row_max`.
FACTORS = 4

_HEADS = GROUP // 2  # that a vector core takes at once
_STAGES = 2
_INPUTS, _OUTPUTS = 0, _STAGES  # mutexes
_GRAD_LSE, _SINK = 0, PLANES  # rows in UB, beside those of the statistics


@T.macro
def _dot_products(rows: Buffer, stage: Scalar, count: Scalar, deltas: Buffer) -> None:
    total = S.alloc_var("float32")
    for head in hardware_loop(count):
        total = S.vdup(0.0, "float32")
        for first in tuple(range(0, LATENT_DIM, 2 * LANES)):
            out, grad_out = (S.vld(rows[stage, i, head, first]) for i in (0, 1))
            for part in (0, 1):
                S.vmula(total, *(S.vcvt(x, "float32", part=part) for x in (out, grad_out)))
        S.vsts(deltas[head], S.vcadd(total), dist="ONEPT_B32")


@T.macro
def _sink_probability(row_max: Vector, row_sum: Vector, sink: Vector, scale: Scalar) -> Vector:
    """In this form it is accurate near 0, and 1 for a sink of infinity."""
    lag, one = S.alloc_var("float32"), S.vdup(1.0, "float32")
    lag = S.vneg(sink)
    S.vaxpy(lag, row_max, scale)
    whole = S.vadd(one, S.vmul(row_sum, S.vexp(lag)))
    return S.vdiv(one, whole, S.vcmps(sink, -math.inf, op="ne"), precision="ftz_true")


@functools.cache
def factors_program(cores: int) -> Program:
    """`padded` is the number of heads, rounded up to whole groups."""
    queries, heads, padded, sink_count = T.dynamic("queries, heads, padded, sink_count")
    plane_stride = T.dynamic("plane_stride", "int64")

    @T.prim_func
    def mla_factors(
        factors: T.Tensor((queries, FACTORS, padded), "float32"),
        out: T.Tensor((queries, heads, LATENT_DIM), "bfloat16"),
        grad_out: T.Tensor((queries, heads, LATENT_DIM), "bfloat16"),
        statistics: T.StridedTensor((PLANES, queries, heads), (plane_stride, heads, 1), "float32"),
        grad_lse: T.Tensor((queries, heads), "float32"),
        has_grad_lse: T.int32,
        sinks: T.Tensor((sink_count,), "float32"),
        has_sinks: T.int32,
        scale: T.float32,
    ) -> None:
        schedule_by_hand()
        with T.Kernel(cores) as core:
            rows_ub = T.alloc_shared((_STAGES, 2, _HEADS, LATENT_DIM), "bfloat16")
            stats_ub = T.alloc_shared((_STAGES, PLANES + 1, LANES), "float32")
            deltas_ub = T.alloc_shared((LANES,), "float32")
            factors_ub = T.alloc_shared((_STAGES, FACTORS, LANES), "float32")

            with on_pipe("V", _INPUTS, _INPUTS + 1), T.SimdVF():
                for stage in tuple(range(_STAGES)):
                    S.vsts(stats_ub[stage, _GRAD_LSE, 0], S.vdup(0.0, "float32"))
                    S.vsts(stats_ub[stage, _SINK, 0], S.vdup(-math.inf, "float32"))

            for turn in T.serial(share(queries * (padded // _HEADS), core, cores)):
                item, stage = turn * cores + core, turn % _STAGES
                # Each core meets every part of the heads, of which some may be only padding.
                query = materialize(T.truncmod(item, queries))
                first = materialize(T.truncdiv(item, queries) * _HEADS)
                count = materialize(T.max(T.min(heads - first, _HEADS), 0))
                own = slice(first, first + count)
                if count > 0:
                    with on_pipe("MTE2", _INPUTS + stage):
                        T.copy(
                            out[query, own, :],
                            rows_ub[stage, 0, :count, :],
                            l2_cache_ctrl=BYPASS_L2,
                        )
                        T.copy(
                            grad_out[query, own, :],
                            rows_ub[stage, 1, :count, :],
                            l2_cache_ctrl=BYPASS_L2,
                        )
                        for plane in (ROW_MAX, ROW_SUM):
                            T.copy(statistics[plane, query, own], stats_ub[stage, plane, :count])
                        if has_grad_lse != 0:
                            T.copy(grad_lse[query, own], stats_ub[stage, _GRAD_LSE, :count])
                        if has_sinks != 0:
                            T.copy(sinks[own], stats_ub[stage, _SINK, :count])

                with on_pipe("V", _INPUTS + stage, _OUTPUTS + stage), T.SimdVF():
                    _dot_products(rows_ub, stage, count, deltas_ub)
                    S.mem_bar("VST_VLD")
                    of_lse, row_max, row_sum, sink = (
                        S.vld(stats_ub[stage, row, 0])
                        for row in (_GRAD_LSE, ROW_MAX, ROW_SUM, _SINK)
                    )
                    delta = S.vld(deltas_ub[0])
                    _, norm = row_stats.finish(row_max, row_sum, sink, scale)
                    through_lse = S.vdiv(of_lse, row_sum, precision="ftz_true")
                    shift = S.vmuls(S.vsub(through_lse, S.vmul(norm, delta)), scale)
                    of_sink = S.vmul(
                        _sink_probability(row_max, row_sum, sink, scale), S.vneg(delta)
                    )
                    counts = S.vcmps(row_sum, 0.0, S.update_mask(count), "ne")
                    for plane, values in enumerate((row_max, norm, shift, of_sink)):
                        kept = S.vsel(values, S.vdup(0.0, "float32"), counts)
                        S.vsts(factors_ub[stage, plane, 0], kept)

                with on_pipe("MTE3", _OUTPUTS + stage):
                    T.copy(
                        factors_ub[stage, :, :_HEADS],
                        factors[query, :, first : first + _HEADS],
                        l2_cache_ctrl=KEEP_IN_L2,
                    )

    return mla_factors
