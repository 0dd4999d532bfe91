"""Exact top-k of a list in UB, in SIMD: rank the scores, find the cut, list the slots above it.

A rank is a uint32 that orders as its score does. Rank 0 marks a slot that holds no candidate. All
of this runs inside one `T.SimdVF`, with what would be scalars held in every lane of a register, so
the vector unit never waits for the scalar unit. Lists are handled in groups of 256 slots.
"""

from collections.abc import Callable
from typing import NamedTuple

import tilelang.ascend.language as T
from tilelang.ascend.language import simd as S

from cann_ops_tilelang._ascend.dialect import (
    BYTE_LANES,
    LANES,
    Buffer,
    Scalar,
    Vector,
    as_type,
    hardware_loop,
    lane_sum,
)

GROUP = BYTE_LANES
REGISTERS = GROUP // LANES  # of ranks, in a group

_MAGNITUDE = 0x7FFFFFFF
_INFINITY = 0x7F800000
_SIGN = -(1 << 31)
_NAN_RANK = 1 << 16  # above no candidate, below -inf, and still so in the top two bytes alone
_EVERY_BYTE = 0x01010101

Search = Callable[[Buffer, Scalar, Vector], tuple[Vector, Vector]]


class Entries(NamedTuple):
    ranks: Buffer  # uint32
    slots: Buffer  # int32


def _constant(value: Scalar) -> Vector:
    return S.vdup(T.cast(value, "uint32"), "uint32")


def absent() -> Vector:
    return _constant(0)


@T.macro
def rank_of(score: Vector, bfloat16: bool = False) -> Vector:
    """Ranks of FP32 scores, rounded to BF16 if asked. -0.0 equals 0.0, and NaN is the lowest.

    Integer arithmetic, so that the core's saturation and flush-to-zero modes don't matter.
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
def _widened(narrow: Vector) -> Vector:
    """The sums of pairs of lanes, in lanes twice as wide."""
    return S.vadd(S.vunpack(narrow, 0), S.vunpack(narrow, 1))


@T.macro
def digit_by_radix4(digits: Buffer, groups: Scalar, wanted: Vector) -> tuple[Vector, Vector]:
    """The `wanted`-th highest digit and how many lie above it, two bits a pass.

    A pass counts the digits that reach each of three bounds, in byte lanes: at most 255 groups.
    """
    digit, above, step = S.alloc_var("uint32"), S.alloc_var("uint32"), S.alloc_var("uint32")
    bounds = S.alloc_local((3,), "uint32")
    bound_bytes = S.alloc_local((3,), "uint8")
    counts = S.alloc_local((3,), "uint8")
    digit = _constant(0)
    above = _constant(0)
    step = _constant(64)
    for _ in hardware_loop(4):
        for i in T.unroll(3, explicit=True):
            bounds[i] = S.vadd(digit, S.vmuls(step, T.cast(i + 1, "uint32")))
            bound_bytes[i] = as_type(S.vmuls(bounds[i], T.uint32(_EVERY_BYTE)), "uint8")
            counts[i] = S.vdup(T.uint8(0), "uint8")
        for group in hardware_loop(groups):
            group_digits = S.vld(digits[group * GROUP])
            for i in T.unroll(3, explicit=True):
                reaches = S.vcmp(group_digits, bound_bytes[i], op="ge")
                counts[i] = S.vadds(counts[i], T.uint8(1), reaches, "MODE_MERGING")
        for i in T.unroll(3, explicit=True):
            count = lane_sum(_widened(_widened(counts[i])))
            is_enough = S.vcmp(count, wanted, op="ge")
            digit = S.vsel(bounds[i], digit, is_enough)
            above = S.vsel(above, S.vmax(above, count), is_enough)
        step = S.vshrs(step, 2)
    return digit, above


@T.macro
def digit_by_histogram(digits: Buffer, groups: Scalar, wanted: Vector) -> tuple[Vector, Vector]:
    """The same in one pass, from a cumulative histogram in 16-bit lanes: at most 255 groups."""
    at_most = S.alloc_local((2,), "uint16")
    for half in T.unroll(2, explicit=True):
        at_most[half] = S.vdup(T.uint16(0), "uint16")
    for group in hardware_loop(groups):
        group_digits = S.vld(digits[group * GROUP])
        S.chistv2(at_most[0], group_digits, bin=0)
        S.chistv2(at_most[1], group_digits, bin=1)

    # A bin is below the digit if `wanted` digits or more lie above it.
    total = _constant(groups * GROUP)
    bins_below, above = S.alloc_var("uint32"), S.alloc_var("uint32")
    bins_below = _constant(0)
    above = _constant(0)
    quarters = S.alloc_local((2, 2), "uint32")
    for half in T.unroll(2, explicit=True):
        quarters[half, 0] = S.vunpack(at_most[half], 0)
        quarters[half, 1] = S.vunpack(at_most[half], 1)
        for part in T.unroll(2, explicit=True):
            count = S.vsub(total, quarters[half, part])
            is_enough = S.vcmp(count, wanted, op="ge")
            bins_below = S.vsel(S.vadds(bins_below, T.uint32(1)), bins_below, is_enough)
            above = S.vsel(above, S.vmax(above, count), is_enough)
    return lane_sum(bins_below), S.vdupv(S.vcmax(above))


@T.macro
def find_cut(
    ranks: Buffer,
    digits: Buffer,
    groups: Scalar,
    count: Scalar,
    rank_bytes: int,
    find_digit: Search,
) -> tuple[Vector, Vector]:
    """The `count`-th highest rank, and how many of its equals are among the `count`.

    It is found a byte at a time from the top, so ranks must be 0 below their top `rank_bytes`
    bytes. `digits` is scratch, a byte a slot.
    """
    cut, known, wanted = S.alloc_var("uint32"), S.alloc_var("uint32"), S.alloc_var("uint32")
    cut = _constant(0)
    known = _constant(0)
    wanted = _constant(count)
    words = S.pset(32)
    for byte in hardware_loop(rank_bytes):
        shift = T.cast(24 - 8 * byte, "int16")
        S.mem_bar("VV_ALL")
        for i in hardware_loop(groups * REGISTERS):
            # A rank that has parted from the cut gets the digit 0, which no search counts.
            rank = S.vld(ranks[i * LANES])
            is_tied = S.vcmp(S.vand(rank, known), cut, op="eq")
            S.vsts(
                digits[i * LANES], as_type(S.vshrs(rank, shift, is_tied), "uint8"), words, "PK4_B32"
            )
        S.mem_bar("VST_VLD")
        digit, above = find_digit(digits, groups, wanted)
        cut = S.vor(cut, S.vshls(digit, shift))
        known = S.vor(known, S.vshls(_constant(0xFF), shift))
        wanted = S.vsub(wanted, above)
    return cut, wanted


@T.macro
def take_best(source: Entries, target: Entries, groups: Scalar, cut: Vector, ties: Vector) -> None:
    """Copy, in order, the entries above the cut and the first `ties` that equal it."""
    tied, taken = S.alloc_var("int32"), S.alloc_var("int32")
    tied = S.vdup(0, "int32")
    taken = S.vdup(0, "int32")
    ones, words = S.vdup(1, "int32"), S.pset(32)
    for i in hardware_loop(groups * REGISTERS):
        rank = S.vld(source.ranks[i * LANES])
        is_tied = S.vcmp(rank, cut, op="eq")
        is_early = S.vcmp(S.vadd(tied, S.vusqz(is_tied)), as_type(ties, "int32"), is_tied, "lt")
        is_taken = S.por(S.vcmp(rank, cut, op="gt"), is_early, words)
        place = as_type(S.vadd(taken, S.vusqz(is_taken)), "uint32")
        S.vscatter(rank, target.ranks[0], place, is_taken)
        S.vscatter(S.vld(source.slots[i * LANES]), target.slots[0], place, is_taken)
        tied = S.vadd(tied, lane_sum(ones, is_tied))
        taken = S.vadd(taken, lane_sum(ones, is_taken))
