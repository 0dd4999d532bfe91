"""Rounds FP32 to 16 bits as IEEE does, in either of the chip's saturation modes.

A conversion's own `sat=` is ignored. A control bit decides, which a kernel inherits and PTO can't
set. With it clear, NaN becomes 0, and infinity the largest finite value.
"""

import tilelang.ascend.language as T
from tilelang.ascend.language import simd as S

from cann_ops_tilelang._ascend.dialect import Vector, as_type

# Half a step above the largest finite value.
_OVERFLOW = {"bfloat16": 2.0**128 - 2.0**119, "float16": 2.0**16 - 2.0**4}
# The three bits by which FP32's exponent is longer than FP16's would fall into the fraction.
_FP16_SPECIAL_BITS = 0xFC7F


def narrowed(values: Vector, dtype: str) -> Vector:
    """`values` as BF16 or FP16, each in the low half of its lane, for a `PK_B32` store."""
    in_range = S.vcmps(S.vabs(values), _OVERFLOW[dtype], op="lt")
    # FP32's arithmetic never saturates, so this is infinity or NaN wherever it is used.
    special = S.vshrs(as_type(S.vmuls(values, 2.0**127), "uint32"), 16)
    if dtype == "float16":
        special = S.vand(special, S.vdup(_FP16_SPECIAL_BITS, "uint32"))
    return as_type(S.vsel(as_type(S.vcvt(values, dtype), "uint32"), special, in_range), dtype)


def high_halves(first: Vector, second: Vector) -> Vector:
    """The high halves of two registers' lanes, in order. This truncates FP32 to BF16."""
    _, halves = S.vdintlv(as_type(first, "uint16"), as_type(second, "uint16"))
    return as_type(halves, "bfloat16")


def rounded_pair(first: Vector, second: Vector) -> Vector:
    """Round two registers of FP32 into one of BF16. NaN and infinity may be lost."""
    return high_halves(*(S.vcvt(values, "bfloat16", part=1) for values in (first, second)))


@T.macro
def narrowed_pair(first: Vector, second: Vector) -> Vector:
    """Like `rounded_pair`, but NaN and infinity are kept.

    As an unsigned number, a rounded value is no less than the truncated one unless it saturated,
    so the larger of the two is taken. A finite value that rounds to infinity may stay finite.
    """
    both = rounded_pair(first, second), high_halves(first, second)
    return as_type(S.vmax(*(as_type(each, "uint16") for each in both)), "bfloat16")
