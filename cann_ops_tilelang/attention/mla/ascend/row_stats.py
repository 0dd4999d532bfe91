"""The end of a head's softmax, and the statistics that it leaves."""

import math

import tilelang.ascend.language as T
from tilelang.ascend.language import simd as S

from cann_ops_tilelang._ascend.dialect import Scalar, Vector

# The planes of the statistics after the log-sum-exp: the highest score, before any scaling, and the
# sum of the exponentials relative to it. `combine.py` reads them.
ROW_MAX, ROW_SUM = 1, 2

# The maximum of a head that has seen no key. With -inf, subtracting it would give NaN.
LOWEST = -(2.0**128 - 2.0**104)


def exponential(score: Vector, row_max: Vector, scale: Scalar, mask: Vector = None) -> Vector:
    """It subtracts before it scales, so that huge logits lose nothing."""
    return S.vexp(S.vmuls(S.vsub(score, row_max), scale), mask)


@T.macro
def finish(row_max: Vector, row_sum: Vector, sink: Vector, scale: Scalar) -> tuple[Vector, Vector]:
    """The log-sum-exp, and the factor that normalises the output. Without a sink, pass -inf."""
    lse, lead = S.alloc_var("float32"), S.alloc_var("float32")
    lse = S.vln(row_sum)
    S.vaxpy(lse, row_max, scale)
    lead = sink
    S.vaxpy(lead, S.vneg(row_max), scale)
    whole = S.vadd(row_sum, S.vexp(lead, S.vcmps(sink, -math.inf, op="ne")))
    has_keys = S.vcmps(row_sum, 0.0, op="ne")
    return lse, S.vdiv(S.vdup(1.0, "float32"), whole, has_keys, precision="ftz_true")
