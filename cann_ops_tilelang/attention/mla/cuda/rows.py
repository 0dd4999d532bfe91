"""The end of a head's softmax, and the statistics that it leaves for the backward pass.

Among the keys alone, a probability is `exp2((score - origin) * scale * LOG2_E - log_total)`. The
origin is a score near the largest, and is subtracted before any scaling, so that huge logits lose
nothing. A sink leaves the keys `share(sink_lead(...))` of the whole.
"""

import math
from dataclasses import dataclass

import tilelang.language as T

from cann_ops_tilelang._cuda import LOG2_E
from cann_ops_tilelang._cuda.primitives import Buffer, Expr, materialize
from cann_ops_tilelang._cuda.softmax import INFINITY
from cann_ops_tilelang.attention.mla.contract import LSE, PLANES

ORIGIN, LOG_TOTAL = 1, 2
# The two values of a split's state.
PEAK, TOTAL = 0, 1


def statistics_parameter(tokens: Expr, heads: Expr) -> Buffer:
    return T.Tensor((PLANES, tokens, heads), T.float32)


def sinks_parameter() -> Buffer:
    return T.Tensor((T.dynamic("sink_count"),), T.float32)


def origin_of(peak: Expr) -> Expr:
    """A row that has seen no key has the peak -inf."""
    return T.Select(peak == -INFINITY, 0.0, peak)


def sink_exponent(sink: Expr, origin: Expr, scale: Expr) -> Expr:
    return T.fma(-origin, scale, sink) * LOG2_E


def sink_lead(sink: Expr, statistics: Buffer, query: Expr, head: Expr, scale: Expr) -> Expr:
    """log2 of the sink's weight over that of all the keys."""
    exponent = sink_exponent(sink, statistics[ORIGIN, query, head], scale)
    return exponent - statistics[LOG_TOTAL, query, head]


def share(rivals_lead: Expr) -> Expr:
    """The minimum drops the NaN of a head with neither keys nor a sink, whose delta is 0."""
    return T.min(1 / (1 + T.exp2(rivals_lead)), 1.0)


@dataclass(frozen=True)
class Rows:
    statistics: Buffer
    sinks: Buffer
    has_sinks: Expr
    scale: Expr


@T.macro
def finish(rows: Rows, query: Expr, head: Expr, peak: Expr, total: Expr, records: Expr) -> Expr:
    """The factor that normalises a head's output. One thread `records` its statistics."""
    origin, whole = materialize(origin_of(peak)), T.alloc_var(T.float32)
    whole = total
    if rows.has_sinks != 0:
        whole += T.exp2(sink_exponent(rows.sinks[head], origin, rows.scale))
    if records:
        rows.statistics[LSE, query, head] = T.fma(origin, rows.scale, T.log2(total) * math.log(2))
        rows.statistics[ORIGIN, query, head] = origin
        rows.statistics[LOG_TOTAL, query, head] = T.log2(total)
    return materialize(T.Select(total == 0, 0.0, 1 / whole))
