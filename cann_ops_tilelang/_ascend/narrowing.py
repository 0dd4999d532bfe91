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
    """Of two registers' 32-bit lanes, in order, as one register of BF16. It cuts FP32 short."""
    _, halves = S.vdintlv(as_type(first, "uint16"), as_type(second, "uint16"))
    return as_type(halves, "bfloat16")


def rounded_pair(first: Vector, second: Vector) -> Vector:
    """Two registers of FP32 as one of BF16, where NaN and infinity may be lost."""
    return high_halves(*(S.vcvt(values, "bfloat16", part=1) for values in (first, second)))


@T.macro
def narrowed_pair(first: Vector, second: Vector) -> Vector:
    """The same, where they are kept. What only rounding would overflow may stay finite.

    As an unsigned number, a rounded value is no less than one cut short, unless it saturated.
    """
    both = rounded_pair(first, second), high_halves(first, second)
    return as_type(S.vmax(*(as_type(each, "uint16") for each in both)), "bfloat16")
