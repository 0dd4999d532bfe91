"""The arithmetic that both forms of the estimate share, so that they round alike."""

import math

import tilelang.language as T

from cann_ops_tilelang._cuda.primitives import Expr

HIDDEN = T.float32(-math.inf)


def logit(score: Expr, scale: Expr) -> Expr:
    """Never fused with the subtraction that follows, whose other operand differs between forms."""
    return T.ieee_mul(score, scale)


def origin_of(maximum: Expr) -> Expr:
    """What to subtract from a row's logits. A row that sees nothing then gets zeros, not NaN."""
    return T.Select(maximum == HIDDEN, T.float32(0), maximum)


def reciprocal(total: Expr) -> Expr:
    return T.Select(total == 0, T.float32(0), 1 / total)
