"""Loads and stores a row's two softmax statistics in one access."""

import tilelang.language as T

from cann_ops_tilelang._cuda.primitives import Buffer, Expr
from cann_ops_tilelang._cuda.tiles import Index
from cann_ops_tilelang.attention.nsa.contract import LSE, ORIGIN, STATISTICS


@T.macro
def store(statistics: Buffer, index: Index, origin: Expr, lse: Expr) -> None:
    pair = T.alloc_local((STATISTICS,), T.float32)
    pair[ORIGIN] = origin
    pair[LSE] = lse
    for i in T.vectorized(STATISTICS):
        statistics[(*index, i)] = pair[i]


@T.macro
def load(statistics: Buffer, index: Index, exists: Expr, missing_lse: Expr) -> tuple[Expr, Expr]:
    """The origin and the log-sum-exp. A row that does not exist has the origin 0."""
    pair = T.alloc_local((STATISTICS,), T.float32)
    pair[ORIGIN] = 0
    pair[LSE] = missing_lse
    if exists:
        for i in T.vectorized(STATISTICS):
            pair[i] = statistics[(*index, i)]
    return pair[ORIGIN], pair[LSE]
