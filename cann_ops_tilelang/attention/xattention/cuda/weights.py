"""The softmax arithmetic that both forms of the estimate share, so that they round alike."""

import math

import tilelang.language as T

from cann_ops_tilelang._cuda.primitives import Expr

MASKED = T.float32(-math.inf)


def logit(score: Expr, scale: Expr) -> Expr:
    """A product that is rounded by itself, and never fused into an FMA.

    The two estimates go on to subtract different maxima, so an FMA would round them differently.
    """
    return T.ieee_mul(score, scale)


def reciprocal(total: Expr) -> Expr:
    return T.Select(total == 0, T.float32(0), 1 / total)
