"""Radix select: the exact top-k of a list of ranks in UB.

    threshold = the k-th highest rank
    result    = the entries greater than the threshold, and the first k - #greater equal to it

`find_threshold` settles one byte, or digit, of the threshold at a time, from the top. `compact`
then copies the result out in the list's order.

All of this runs inside one `T.SimdVF`. What would be scalars are held in every lane of a register,
so the vector unit never waits for the scalar unit. A list's length is a number of groups.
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

GROUP = BYTE_LANES  # entries whose digits fill one register
REGISTERS = GROUP // LANES  # of ranks, in a group

_EVERY_BYTE = 0x01010101

# `digit_by_radix4` or `digit_by_histogram`.
DigitSearch = Callable[[Buffer, Scalar, Vector], tuple[Vector, Vector]]


class Entries(NamedTuple):
    ranks: Buffer  # uint32
    columns: Buffer  # int32: where each score stands in its row


class Search(NamedTuple):
    """What `find_threshold` looks for, and how."""

    k: Scalar
    rank_bytes: int  # searched, from the top; the other bytes must be 0 in every rank
    find_digit: DigitSearch


def _constant(value: Scalar) -> Vector:
    return S.vdup(T.cast(value, "uint32"), "uint32")


@T.macro
def _widened(narrow: Vector) -> Vector:
    """The sums of pairs of lanes, in lanes twice as wide."""
    return S.vadd(S.vunpack(narrow, 0), S.vunpack(narrow, 1))


@T.macro
def digit_by_radix4(digits: Buffer, groups: Scalar, wanted: Vector) -> tuple[Vector, Vector]:
    """The `wanted`-th highest digit, and how many digits are greater.

    Each of four passes settles two bits, by counting the digits that reach each of three bounds.
    The counts are kept in byte lanes, so there may be at most 255 groups.
    """
    digit, greater, step = S.alloc_var("uint32"), S.alloc_var("uint32"), S.alloc_var("uint32")
    bounds = S.alloc_local((3,), "uint32")
    bound_bytes = S.alloc_local((3,), "uint8")
    counts = S.alloc_local((3,), "uint8")
    digit = _constant(0)
    greater = _constant(0)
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
                counts[i] = S.vsel(S.vadds(counts[i], T.uint8(1)), counts[i], reaches)
        for i in T.unroll(3, explicit=True):
            count = lane_sum(_widened(_widened(counts[i])))
            is_enough = S.vcmp(count, wanted, op="ge")
            digit = S.vsel(bounds[i], digit, is_enough)
            greater = S.vsel(greater, S.vmax(greater, count), is_enough)
        step = S.vshrs(step, 2)
    return digit, greater


@T.macro
def digit_by_histogram(digits: Buffer, groups: Scalar, wanted: Vector) -> tuple[Vector, Vector]:
    """The same as `digit_by_radix4`, in one pass, from a cumulative histogram.

    Its bins have 16 bits, so there may be at most 255 groups.
    """
    at_most = S.alloc_local((2,), "uint16")
    for half in T.unroll(2, explicit=True):
        at_most[half] = S.vdup(T.uint16(0), "uint16")
    for group in hardware_loop(groups):
        group_digits = S.vld(digits[group * GROUP])
        S.chistv2(at_most[0], group_digits, bin=0)
        S.chistv2(at_most[1], group_digits, bin=1)

    quarters = S.alloc_local((REGISTERS,), "uint32")
    for quarter in (0, 1, 2, 3):
        quarters[quarter] = S.vunpack(at_most[quarter // 2], quarter % 2)
    return digit_of_bins(quarters, _constant(groups * GROUP), wanted)


@T.macro
def digit_of_bins(at_most: Buffer, total: Vector, wanted: Vector) -> tuple[Vector, Vector]:
    """The same from four registers of uint32, the cumulative histogram of `total` digits."""
    bins_below, greater = S.alloc_var("uint32"), S.alloc_var("uint32")
    bins_below = _constant(0)
    greater = _constant(0)
    for quarter in T.unroll(REGISTERS, explicit=True):
        # A bin is below the digit if at least `wanted` digits are greater than the bin.
        count = S.vsub(total, at_most[quarter])
        is_enough = S.vcmp(count, wanted, op="ge")
        bins_below = S.vsel(S.vadds(bins_below, T.uint32(1)), bins_below, is_enough)
        greater = S.vsel(greater, S.vmax(greater, count), is_enough)
    return lane_sum(bins_below), S.vdupv(S.vcmax(greater))


@T.macro
def find_threshold(
    ranks: Buffer, digits: Buffer, groups: Scalar, search: Search
) -> tuple[Vector, Vector]:
    """The `k`-th highest rank, and how many of the ranks equal to it belong to the top `k`.

    `digits` is scratch, with one byte for each entry.
    """
    threshold, prefix_mask, wanted = (
        S.alloc_var("uint32"),
        S.alloc_var("uint32"),
        S.alloc_var("uint32"),
    )
    threshold = _constant(0)
    prefix_mask = _constant(0)
    wanted = _constant(search.k)
    words = S.pset(32)
    for byte in hardware_loop(search.rank_bytes):
        shift = T.cast(24 - 8 * byte, "int16")
        S.mem_bar("VV_ALL")
        for i in hardware_loop(groups * REGISTERS):
            # A rank whose higher bytes differ from the threshold's gets the digit 0. A search only
            # counts digits that are greater than another, so it never counts that one.
            rank = S.vld(ranks[i * LANES])
            is_equal = S.vcmp(S.vand(rank, prefix_mask), threshold, op="eq")
            S.vsts(
                digits[i * LANES],
                as_type(S.vshrs(rank, shift, is_equal), "uint8"),
                words,
                "PK4_B32",
            )
        S.mem_bar("VST_VLD")
        digit, greater = search.find_digit(digits, groups, wanted)
        threshold = S.vor(threshold, S.vshls(digit, shift))
        prefix_mask = S.vor(prefix_mask, S.vshls(_constant(0xFF), shift))
        wanted = S.vsub(wanted, greater)
    return threshold, wanted


@T.macro
def compact(
    source: Entries, target: Entries, groups: Scalar, threshold: Vector, ties: Vector
) -> None:
    """Copy, in order, the entries greater than the threshold and the first `ties` equal to it."""
    equal_seen, taken = S.alloc_var("int32"), S.alloc_var("int32")
    equal_seen = S.vdup(0, "int32")
    taken = S.vdup(0, "int32")
    ones, words = S.vdup(1, "int32"), S.pset(32)
    for i in hardware_loop(groups * REGISTERS):
        rank = S.vld(source.ranks[i * LANES])
        is_equal = S.vcmp(rank, threshold, op="eq")
        is_wanted = S.vcmp(
            S.vadd(equal_seen, S.vusqz(is_equal)), as_type(ties, "int32"), is_equal, "lt"
        )
        is_taken = S.por(S.vcmp(rank, threshold, op="gt"), is_wanted, words)
        position = as_type(S.vadd(taken, S.vusqz(is_taken)), "uint32")
        S.vscatter(rank, target.ranks[0], position, is_taken)
        S.vscatter(S.vld(source.columns[i * LANES]), target.columns[0], position, is_taken)
        equal_seen = S.vadd(equal_seen, lane_sum(ones, is_equal))
        taken = S.vadd(taken, lane_sum(ones, is_taken))
