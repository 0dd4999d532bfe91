"""A rank is a uint32 that orders as its FP32 score does, so that a radix select can work on it.

From the lowest, the order is:  no candidate < NaN < -inf < ... < -0.0 = 0.0 < ... < inf
"""

import tilelang.ascend.language as T
from tilelang.ascend.language import simd as S

from cann_ops_tilelang._ascend.dialect import Vector, as_type

_MAGNITUDE = 0x7FFFFFFF
_INFINITY = 0x7F800000
_SIGN = -(1 << 31)
_NAN_RANK = 1 << 16  # between `absent` and -inf, even when only the top two bytes are compared


def absent() -> Vector:
    """The rank of an entry that holds no candidate."""
    return S.vdup(T.uint32(0), "uint32")


@T.macro
def rank_of(score: Vector, bfloat16: bool = False) -> Vector:
    """The ranks of a register of FP32 scores, which are first rounded to BF16 if asked.

    This is integer arithmetic, so the core's saturation and flush-to-zero modes don't matter.
    """
    bits = as_type(score, "int32")
    exact = S.vand(bits, S.vdup(_MAGNITUDE, "int32"))
    if bfloat16:
        is_odd = S.vand(S.vshrs(exact, 16), S.vdup(1, "int32"))
        magnitude = S.vand(S.vadd(S.vadds(exact, 0x7FFF), is_odd), S.vdup(-(1 << 16), "int32"))
    else:
        magnitude = exact
    ordered = S.vsel(S.vneg(magnitude), magnitude, S.vcmps(bits, 0, op="lt"))
    rank = S.vxor(ordered, S.vdup(_SIGN, "int32"))
    is_nan = S.vcmps(exact, _INFINITY, op="gt")
    return as_type(S.vsel(S.vdup(_NAN_RANK, "int32"), rank, is_nan), "uint32")


@T.macro
def short_ranks_of(first: Vector, second: Vector) -> Vector:
    """Round two registers of FP32 to BF16, and rank them in one register of 16-bit lanes.

    The lanes are typed int16, and order as uint16. NaN ranks 0, and must be quiet, as arithmetic
    leaves it: only its high half is looked at.
    """
    low, high = S.vdintlv(as_type(first, "int16"), as_type(second, "int16"))
    truncated = S.vand(high, S.vdup(T.int16(_MAGNITUDE >> 16), "int16"))
    # An odd high half lifts a low half that is exactly halfway, so ties go to even.
    rest = as_type(S.vor(low, S.vand(high, S.vdup(T.int16(1), "int16"))), "uint16")
    rounds_up = S.vcmps(rest, T.uint16(1 << 15), op="gt")
    magnitude = S.vsel(S.vadds(truncated, T.int16(1)), truncated, rounds_up)
    ordered = S.vsel(S.vneg(magnitude), magnitude, S.vcmps(high, T.int16(0), op="lt"))
    is_number = S.vcmps(truncated, T.int16(_INFINITY >> 16), op="le")
    return S.vxor(ordered, S.vdup(T.int16(_SIGN >> 16), "int16"), is_number)
