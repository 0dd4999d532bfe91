"""Merges the results of a list's splits, always in the same order."""

import tilelang.language as T

from cann_ops_tilelang._cuda import LOG2_E, softmax
from cann_ops_tilelang._cuda.primitives import (
    materialize,
    max_over_lanes,
    pdl_wait,
    sum_over_lanes,
)
from cann_ops_tilelang._cuda.softmax import INFINITY
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang.attention.mla.cache import LATENT_DIM
from cann_ops_tilelang.attention.mla.cuda import rows

_COLUMNS = 4
_READS_IN_FLIGHT = 8


def merge_program(arch: str) -> Program:
    """A CTA has one head of one query, and in each warp a lane weighs one split."""
    tokens, heads = T.dynamic("tokens", T.int64), T.dynamic("heads")
    split_rows, splits = T.dynamic("split_rows, splits")

    @T.prim_func
    def mla_merge(
        sinks: rows.sinks_parameter(),
        has_sinks: T.int32,
        scale: T.float32,
        out: T.Tensor((tokens, heads, LATENT_DIM), T.bfloat16),
        statistics: rows.statistics_parameter(tokens, heads),
        partials: T.Tensor((split_rows, splits, LATENT_DIM), T.float32),
        states: T.Tensor((split_rows, splits, 2), T.float32),
    ) -> None:
        with T.Kernel(heads, T.cast(tokens, T.int32), threads=LATENT_DIM // _COLUMNS) as (
            head,
            query,
        ):
            softmax.fast_exponentials()
            thread = T.get_thread_binding()
            row, lane, column = materialize(query * heads + head), thread % 32, thread * _COLUMNS
            read = T.alloc_local((_READS_IN_FLIGHT, _COLUMNS), T.float32)
            merged = T.alloc_local((_COLUMNS,), T.float32)
            peak, total = T.alloc_var(T.float32), T.alloc_var(T.float32)
            pdl_wait(arch)

            own_peak = materialize(
                T.if_then_else(lane < splits, states[row, lane, rows.PEAK], -INFINITY)
            )
            total = T.if_then_else(lane < splits, states[row, lane, rows.TOTAL], 0.0)
            peak = own_peak
            max_over_lanes(peak, 32)
            weight = materialize(T.exp2((own_peak - rows.origin_of(peak)) * (scale * LOG2_E)))
            total *= weight
            sum_over_lanes(total, 32)

            T.clear(merged)
            first = T.alloc_var(T.int32, init=0)
            while first < splits:
                for n in T.unroll(_READS_IN_FLIGHT):
                    if first + n < splits:
                        for i in T.vectorized(_COLUMNS):
                            read[n, i] = partials[row, first + n, column + i]
                for n in T.unroll(_READS_IN_FLIGHT):
                    share = materialize(T.shfl_sync(weight, first + n))
                    if first + n < splits:
                        for i in T.unroll(_COLUMNS):
                            merged[i] += read[n, i] * share
                first += _READS_IN_FLIGHT

            ends = rows.Rows(statistics, sinks, has_sinks, scale)
            factor = rows.finish(ends, query, head, peak, total, thread == 0)
            for i in T.vectorized(_COLUMNS):
                out[query, head, column + i] = merged[i] * factor

    return mla_merge
