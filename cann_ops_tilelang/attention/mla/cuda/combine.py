"""Split-KV's second kernel, which combines the partial results of a list's splits `s`.

    weight[s] = exp((row_max[s] - max_s row_max[s]) * scale)
    out = sum_s weight[s] * partial_out[s] / sum_s weight[s] * row_sum[s]

A sink adds its own term to the denominator. The sums always run in the same order, so the result
is deterministic.
"""

import tilelang.language as T

from cann_ops_tilelang._cuda import LOG2_E, softmax
from cann_ops_tilelang._cuda.primitives import (
    Buffer,
    Expr,
    materialize,
    max_over_lanes,
    pdl_wait,
    sum_over_lanes,
)
from cann_ops_tilelang._cuda.softmax import INFINITY, max_or_zero
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang.attention.mla.cuda import row_stats
from cann_ops_tilelang.attention.mla.cuda.row_stats import ROW_MAX, ROW_SUM
from cann_ops_tilelang.attention.mla.formats import LATENT_DIM

_COLUMNS = 4  # for each thread
_THREADS = LATENT_DIM // _COLUMNS
_READS_IN_FLIGHT = 8


def combine_program(arch: str) -> Program:
    """A CTA has one head of one query. In each warp, lane `s` computes the weight of split `s`."""
    tokens, heads = T.dynamic("tokens", T.int64), T.dynamic("heads")
    split_rows, splits = T.dynamic("split_rows, splits")

    @T.prim_func
    def mla_combine(
        sinks: row_stats.sinks_parameter(),
        has_sinks: T.int32,
        scale: T.float32,
        out: T.Tensor((tokens, heads, LATENT_DIM), T.bfloat16),
        statistics: row_stats.statistics_parameter(tokens, heads),
        partial_out: T.Tensor((split_rows, splits, LATENT_DIM), T.float32),
        partial_stats: T.Tensor((split_rows, splits, 2), T.float32),
    ) -> None:
        with T.Kernel(heads, T.cast(tokens, T.int32), threads=_THREADS) as (head, query):
            softmax.fast_exponentials()
            thread = T.get_thread_binding()
            row, lane, column = materialize(query * heads + head), thread % 32, thread * _COLUMNS
            loaded = T.alloc_local((_READS_IN_FLIGHT, _COLUMNS), T.float32)
            combined = T.alloc_local((_COLUMNS,), T.float32)
            row_max, row_sum = T.alloc_var(T.float32), T.alloc_var(T.float32)
            params = row_stats.SoftmaxParams(statistics, sinks, has_sinks, scale)
            pdl_wait(arch)

            # The first partial results arrive while the weights are computed.
            _read_splits(partial_out, row, 0, column, loaded)
            own_max = materialize(
                T.if_then_else(lane < splits, partial_stats[row, lane, ROW_MAX], -INFINITY)
            )
            row_sum = T.if_then_else(lane < splits, partial_stats[row, lane, ROW_SUM], 0.0)
            sink = row_stats.read_sink(params, head)
            row_max = own_max
            max_over_lanes(row_max, 32)
            own_weight = materialize(T.exp2((own_max - max_or_zero(row_max)) * (scale * LOG2_E)))
            row_sum *= own_weight
            sum_over_lanes(row_sum, 32)

            T.clear(combined)
            first = T.alloc_var(T.int32, init=0)
            while first < splits:
                for n in T.unroll(_READS_IN_FLIGHT):
                    weight = materialize(T.shfl_sync(own_weight, first + n))
                    if first + n < splits:
                        for i in T.unroll(_COLUMNS):
                            combined[i] += loaded[n, i] * weight
                first += _READS_IN_FLIGHT
                _read_splits(partial_out, row, first, column, loaded)

            factor = row_stats.finish(params, query, head, row_max, row_sum, thread == 0, sink)
            for i in T.vectorized(_COLUMNS):
                out[query, head, column + i] = combined[i] * factor

    return mla_combine


@T.macro
def _read_splits(partial_out: Buffer, row: Expr, first: Expr, column: Expr, loaded: Buffer) -> None:
    for n in T.unroll(loaded.shape[0]):
        if first + n < partial_out.shape[1]:
            for i in T.vectorized(_COLUMNS):
                loaded[n, i] = partial_out[row, first + n, column + i]
