"""The four numbers that the gradient kernels need for each row, which a preprocess kernel writes.

    P           = sign * exp2((q . k - origin) * scale * log2(e) - lse)
    grad_v     += P * grad_out
    grad_scores = P * (grad_out . v - delta)

`origin` and `lse` come from the forward pass's statistics, and `delta` is `grad_out . out`, as in
FlashAttention. A branch's gate is folded into `P`: its magnitude into `lse`, and its sign into
`sign`. So all branches read the same `grad_out`.

`P` is also multiplied by `boost`. The stored `delta` is divided by it, and the kernels divide
`grad_out . v` and the finished `grad_v` by it.
"""

import math
from dataclasses import dataclass

import tilelang.language as T

from cann_ops_tilelang._cuda.primitives import Buffer, Expr
from cann_ops_tilelang._cuda.tiles import Index
from cann_ops_tilelang.attention.nsa.cuda.shapes import ROW_CONSTANTS

ORIGIN, SIGN, LSE, DELTA = range(ROW_CONSTANTS)


def boost(dtype: str) -> float:
    """The factor on `P`, without which FP16 would lose the probabilities under a small gate.

    Before this factor, `P` is below 4, so it can't overflow.
    """
    return 2.0**13 if dtype == "float16" else 1.0


@dataclass(frozen=True)
class BranchRow:
    """What one branch knows of one row, before its gate is folded in."""

    origin: Expr
    lse: Expr
    gate: Expr
    delta: Expr


@T.macro
def load_constants(row_constants: Buffer, index: Index, exists: Expr) -> Buffer:
    """A row that does not exist has zeros."""
    held = T.alloc_local((ROW_CONSTANTS,), T.float32)
    for i in T.vectorized(ROW_CONSTANTS):
        held[i] = 0
    if exists:
        for i in T.vectorized(ROW_CONSTANTS):
            held[i] = row_constants[(*index, i)]
    return held


@T.macro
def store_constants(row_constants: Buffer, index: Index, row: BranchRow, dtype: str) -> None:
    held = T.alloc_local((ROW_CONSTANTS,), T.float32)
    held[ORIGIN] = row.origin
    held[SIGN] = T.Select(row.gate < 0, -1.0, 1.0)
    held[LSE] = row.lse - (T.log2(T.abs(row.gate)) + math.log2(boost(dtype)))
    held[DELTA] = row.delta / boost(dtype)
    for i in T.vectorized(ROW_CONSTANTS):
        row_constants[(*index, i)] = held[i]
