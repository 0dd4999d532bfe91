"""The end of a head's softmax, and the statistics that it leaves."""

import math

import tilelang.ascend.language as T
from tilelang.ascend.language import simd as S

from cann_ops_tilelang._ascend.dialect import Scalar, Vector

# The planes of the statistics after the log-sum-exp: the highest score, before any scaling, and the
# sum of the exponentials below it. The merge reads them.
PEAK, TOTAL = 1, 2

# The peak of a head that has seen no key. From -inf, a difference would be NaN.
LOWEST = -(2.0**128 - 2.0**104)


def exponential(score: Vector, peak: Vector, scale: Scalar, mask: Vector = None) -> Vector:
    """It subtracts before it scales, so that huge logits lose nothing."""
    return S.vexp(S.vmuls(S.vsub(score, peak), scale), mask)


@T.macro
def finish(peak: Vector, total: Vector, sink: Vector, scale: Scalar) -> tuple[Vector, Vector]:
    """The log-sum-exp, and the factor that normalises the output. No sink is one of -inf."""
    lse, lead = S.alloc_var("float32"), S.alloc_var("float32")
    lse = S.vln(total)
    S.vaxpy(lse, peak, scale)
    lead = sink
    S.vaxpy(lead, S.vneg(peak), scale)
    whole = S.vadd(total, S.vexp(lead, S.vcmps(sink, -math.inf, op="ne")))
    has_keys = S.vcmps(total, 0.0, op="ne")
    return lse, S.vdiv(S.vdup(1.0, "float32"), whole, has_keys, precision="ftz_true")
