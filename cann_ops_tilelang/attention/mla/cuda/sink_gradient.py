"""Adds a chunk's share to the sinks' gradient, always in the same order."""

import tilelang.language as T

from cann_ops_tilelang._cuda.primitives import materialize, sum_over_lanes
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang.attention.mla.cuda import rows


def sink_gradient_program() -> Program:
    """A sink has no value, so its gradient is its probability times minus the head's delta."""
    tokens, chunk = T.dynamic("tokens, chunk", T.int64)
    heads = T.dynamic("heads")

    @T.prim_func
    def mla_sink_gradient(
        sinks: T.Tensor((heads,), T.float32),
        grad_sinks: T.Tensor((heads,), T.float32),
        statistics: rows.statistics_parameter(tokens, heads),
        deltas: T.Tensor((chunk, heads), T.float32),
        scale: T.float32,
        first: T.int32,
        count: T.int32,
    ) -> None:
        with T.Kernel(heads, threads=32) as head:
            total, own = T.alloc_var(T.float32), T.alloc_var(T.int32)
            total = 0
            own = T.get_thread_binding()
            while own < count:
                lead = materialize(
                    rows.sink_lead(sinks[head], statistics, first + own, head, scale)
                )
                total -= rows.share(-lead) * deltas[own, head]
                own += 32
            sum_over_lanes(total, 32)
            if T.get_thread_binding() == 0:
                grad_sinks[head] += total

    return mla_sink_gradient
