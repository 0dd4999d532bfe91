"""The end of a head's softmax, and the statistics that it leaves for the backward pass.

    probability = exp2((score - origin) * scale * LOG2_E - log_sum)

That is the probability among the keys alone. The *origin* is a score near the row's largest. It is
subtracted before any scaling, so that huge logits lose no precision. A sink takes some of the
softmax's mass, and leaves the keys the fraction `share(sink_lead(...))`.
"""

import math
from dataclasses import dataclass

import tilelang.language as T

from cann_ops_tilelang._cuda import LOG2_E, l2
from cann_ops_tilelang._cuda.primitives import Buffer, Expr, materialize
from cann_ops_tilelang._cuda.softmax import max_or_zero
from cann_ops_tilelang.attention.mla.contract import LSE, MAX_HEADS, PLANES

# The planes of `statistics` that follow the log-sum-exp.
ORIGIN, LOG_SUM = 1, 2
# The two values that a split leaves in `partial_stats`.
ROW_MAX, ROW_SUM = 0, 1


def statistics_parameter(tokens: Expr, heads: Expr) -> Buffer:
    return T.Tensor((PLANES, tokens, heads), T.float32)


def sinks_parameter() -> Buffer:
    """Its size is free, because without sinks any tensor stands in for them."""
    return T.Tensor((T.dynamic("sink_count"),), T.float32)


@dataclass(frozen=True)
class SoftmaxParams:
    """The parameters of a kernel that concern the softmax."""

    statistics: Buffer
    sinks: Buffer
    has_sinks: Expr
    scale: Expr


@T.macro
def prefetch_sinks(params: SoftmaxParams) -> None:
    """`finish` comes last in a kernel, where nothing would hide a read from memory."""
    head = T.get_thread_binding() % MAX_HEADS
    if params.has_sinks != 0 and head < params.sinks.shape[0]:
        l2.prefetch(params.sinks, (head,))


@dataclass(frozen=True)
class Results:
    """Where the forward pass leaves a whole list's result, and where a split's."""

    params: SoftmaxParams
    out: Buffer
    partial_out: Buffer
    partial_stats: Buffer


def read_sink(params: SoftmaxParams, head: Expr) -> Expr:
    return materialize(T.if_then_else(params.has_sinks != 0, params.sinks[head], 0.0))


def sink_exponent(sink: Expr, origin: Expr, scale: Expr) -> Expr:
    return T.fma(-origin, scale, sink) * LOG2_E


def sink_lead(sink: Expr, statistics: Buffer, query: Expr, head: Expr, scale: Expr) -> Expr:
    """log2 of the ratio of the sink's mass to that of all the keys."""
    exponent = sink_exponent(sink, statistics[ORIGIN, query, head], scale)
    return exponent - statistics[LOG_SUM, query, head]


def share(lead: Expr) -> Expr:
    """The fraction of the mass that the keys get if the sink has this `lead`, and vice versa.

    A head with no keys and a sink of -inf gives NaN, which the minimum replaces by 1. That does no
    harm, because the head's delta is 0.
    """
    return T.min(1 / (1 + T.exp2(lead)), 1.0)


@T.macro
def finish(
    params: SoftmaxParams,
    query: Expr,
    head: Expr,
    row_max: Expr,
    row_sum: Expr,
    is_writer: Expr,
    sink: Expr = None,
) -> Expr:
    """Return the factor that normalises a head's output. One thread writes its statistics.

    `sink` is the result of an earlier `read_sink`, if there was one.
    """
    origin, denominator = materialize(max_or_zero(row_max)), T.alloc_var(T.float32)
    denominator = row_sum
    if params.has_sinks != 0:
        denominator += T.exp2(
            sink_exponent(params.sinks[head] if sink is None else sink, origin, params.scale)
        )
    if is_writer:
        statistics = params.statistics
        statistics[LSE, query, head] = T.fma(origin, params.scale, T.log2(row_sum) * math.log(2))
        statistics[ORIGIN, query, head] = origin
        statistics[LOG_SUM, query, head] = T.log2(row_sum)
    return materialize(T.Select(row_sum == 0, 0.0, 1 / denominator))
