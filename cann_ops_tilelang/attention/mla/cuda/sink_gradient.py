"""Adds what a chunk of queries contributes to the sinks' gradient. A warp takes one head.

    grad_sinks[h] -= sum_t sink_probability[t, h] * delta[t, h]

This is the gradient of any logit whose value is 0. The sum always runs in the same order, so the
result is deterministic.
"""

import tilelang.language as T

from cann_ops_tilelang._cuda.primitives import materialize, sum_over_lanes
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang.attention.mla.cuda.row_stats import share, sink_lead, statistics_parameter


def sink_gradient_program() -> Program:
    tokens, chunk = T.dynamic("tokens, chunk", T.int64)
    heads = T.dynamic("heads")

    @T.prim_func
    def mla_sink_gradient(
        sinks: T.Tensor((heads,), T.float32),
        grad_sinks: T.Tensor((heads,), T.float32),
        statistics: statistics_parameter(tokens, heads),
        deltas: T.Tensor((chunk, heads), T.float32),
        scale: T.float32,
        first_query: T.int32,
        query_count: T.int32,
    ) -> None:
        with T.Kernel(heads, threads=32) as head:
            total, in_chunk = T.alloc_var(T.float32), T.alloc_var(T.int32)
            total = 0
            in_chunk = T.get_thread_binding()
            while in_chunk < query_count:
                lead = materialize(
                    sink_lead(sinks[head], statistics, first_query + in_chunk, head, scale)
                )
                total -= share(-lead) * deltas[in_chunk, head]
                in_chunk += 32
            sum_over_lanes(total, 32)
            if T.get_thread_binding() == 0:
                grad_sinks[head] += total

    return mla_sink_gradient
