"""Radix select on scores that a CTA holds in registers, in a few packs of 32 for each thread.

    picks = [value_of(c) for the topk columns c of [begin, end) with the best scores, ascending]

Ties go to the lower column, and NaN ranks last. Each digit takes one barrier, at which the warps
add up their counts. `radix` explains the method.
"""

from collections.abc import Callable
from dataclasses import dataclass

import tilelang.language as T

from cann_ops_tilelang._cuda.barriers import FIRST_FREE_BARRIER, NamedBarrier
from cann_ops_tilelang._cuda.primitives import (
    Buffer,
    Expr,
    lane_index,
    materialize,
    warp_index,
    warp_prefix_sum,
)
from cann_ops_tilelang._cuda.topk import radix

# Eight threads load this many scores together, for each pack that a thread holds.
SPAN = 8 * 32
FP32_DIGITS, BF16_DIGITS = 16, 8


@dataclass(frozen=True)
class Selection:
    topk: Expr
    digits: int  # of two bits each, which says whether scores are compared as FP32 or as BF16
    warps: int
    live_warps: Expr  # warps past the end of the scores take no part
    low_latency: bool = False  # spend more instructions to finish this one row sooner
    after_loads: Callable[[], None] | None = None  # is called once every warp holds its scores
    upper_half: Expr = None  # whether the FP32 scores are all BF16 values, if that can vary

    def sync(self) -> Expr:
        return NamedBarrier(FIRST_FREE_BARRIER, 32 * self.live_warps).sync()


def _packs(buffer: Buffer) -> tuple[int, ...]:
    return tuple(range(int(buffer.shape[0])))


@T.macro
def load(planes: Buffer, score_at: Callable[[Expr], Expr], end: Expr, digits: int) -> None:
    """Fill `planes`, which is `[packs, 32]`. Columns are read up to the end of the last span."""
    loaded = T.alloc_local((4,), T.float32)
    thread, packs = T.get_thread_binding(), len(_packs(planes))
    # Threads past the end load the last span again. Nothing of it gets into their `equal`.
    span = materialize(T.min(thread // 8, (end - 1) // (packs * SPAN)))
    for pack in _packs(planes):
        for nibble in T.unroll(8):
            # In load order. See `radix.regroup`.
            first = span * packs * SPAN + (nibble * packs + pack) * 32 + thread % 8 * 4
            for i in T.vectorized(4):
                loaded[i] = score_at(first + i)
            for i in T.unroll(4):
                planes[pack, 4 * nibble + i] = radix.order_key(rounded(loaded[i], digits))


def rounded(score: Expr, digits: int) -> Expr:
    return score if digits == FP32_DIGITS else T.cast(T.cast(score, T.bfloat16), T.float32)


@T.macro
def select(
    picks: Buffer,
    planes: Buffer,
    begin: Expr,
    end: Expr,
    value_of: Callable[[Expr], Expr],
    selection: Selection,
) -> None:
    """Fill the first row of `picks` with the values of the best columns, in the columns' order.

    `value_of` gives the value of a pack's first column, and the others must follow consecutively.
    The live warps call this, and meet at a barrier at its end.
    """
    packs = len(_packs(planes))
    greater = T.alloc_local((packs,), T.uint32)
    equal = T.alloc_local((packs,), T.uint32)
    first_values = T.alloc_local((packs,), T.int32)
    wanted = T.alloc_var(T.int32)
    wanted = selection.topk
    for pack in _packs(planes):
        number = T.get_thread_binding() * packs + pack
        first_values[pack] = value_of(materialize(T.min(number, (end - 1) // 32)) * 32)
        _begin(planes, greater, equal, pack, radix.column_range(number * 32, begin, end))
    _find_pivot(planes, greater, equal, wanted, selection)

    before = T.alloc_var(T.uint32)
    _count_lower_columns(before, greater, equal, selection)
    for pack in _packs(equal):
        radix.emit(
            picks,
            0,
            greater[pack],
            equal[pack],
            *radix.unpack_sizes(before),
            wanted,
            first_values[pack],
            unrolled=selection.low_latency,
        )
        before += radix.set_sizes(greater[pack], equal[pack])
    selection.sync()


@T.macro
def keep_best(members: Buffer, position: T.Ref, planes: Buffer, selection: Selection) -> None:
    """Narrow `members`, a set of columns for each of the thread's packs, to the best of the row.

    `position` gets the number of those that lie in lower threads.
    """
    packs = len(_packs(planes))
    greater = T.alloc_local((packs,), T.uint32)
    equal = T.alloc_local((packs,), T.uint32)
    wanted, before = T.alloc_var(T.int32), T.alloc_var(T.uint32)
    wanted = selection.topk
    for pack in _packs(planes):
        _begin(planes, greater, equal, pack, members[pack])
    _find_pivot(planes, greater, equal, wanted, selection)

    _count_lower_columns(before, greater, equal, selection)
    greater_before, equal_before = radix.unpack_sizes(before)
    position = greater_before + T.min(equal_before, wanted)  # noqa: F841, a reference
    for pack in _packs(equal):
        quota = materialize(wanted - radix.unpack_sizes(before)[1])
        radix.take_picks(members[pack], greater[pack], equal[pack], quota)
        before += radix.set_sizes(greater[pack], equal[pack])


@T.macro
def _begin(planes: Buffer, greater: Buffer, equal: Buffer, pack: int, members: Expr) -> None:
    equal[pack] = radix.regroup(members)
    greater[pack] = 0
    radix.gather_bytes(planes, pack)


@T.macro
def _find_pivot(
    planes: Buffer,
    greater: Buffer,
    equal: Buffer,
    wanted: T.Ref,
    selection: Selection,
) -> None:
    """Settle digits until the picks are `greater` and the first `wanted` members of `equal`."""
    counts = T.alloc_local((3,), T.int32)
    warp_counts = T.alloc_shared((selection.digits, selection.warps, 2), T.int32)
    pair = T.alloc_local((2,), T.int32)
    searching = T.alloc_var(T.bool, init=True)
    lane, warp = lane_index(), warp_index()
    for digit in tuple(range(selection.digits)):
        if searching:
            for i in T.unroll(3):
                counts[i] = 0
            for pack in _packs(equal):
                if digit % 4 == 0:
                    radix.slice_byte(planes, pack, 3 - digit // 4)
                radix.count_digits(counts, equal[pack], *radix.digit_planes(planes, pack, digit))
            # Two counts share a word.
            pair[0] = T.warp_reduce_sum(counts[0])
            pair[1] = T.warp_reduce_sum(counts[2] << 16 | counts[1])
            if lane == 0:
                for i in T.vectorized(2):
                    warp_counts[digit, warp, i] = pair[i]
            selection.sync()
            if digit == 0 and selection.after_loads is not None:
                selection.after_loads()
            for i in T.vectorized(2):
                pair[i] = warp_counts[digit, T.min(lane, selection.warps - 1), i]
            for i in T.unroll(2):
                pair[i] = T.warp_reduce_sum(T.Select(lane < selection.live_warps, pair[i], 0))
            counts[0] = pair[0]
            counts[1] = pair[1] & 0xFFFF
            counts[2] = pair[1] >> 16 & 0xFFFF

            # If the picks end exactly where a digit ends, all of `equal` is kept, and the
            # later digits do not matter.
            searching = counts[0] != wanted and counts[1] != wanted and counts[2] != wanted
            if selection.upper_half is not None and digit == BF16_DIGITS - 1:
                searching = searching and not selection.upper_half
            pivot = radix.settle_digit(counts, wanted)
            for pack in _packs(equal):
                radix.narrow(
                    greater[pack], equal[pack], *radix.digit_planes(planes, pack, digit), *pivot
                )


@T.macro
def _count_lower_columns(
    sizes: T.Ref, greater: Buffer, equal: Buffer, selection: Selection
) -> None:
    """Bring both sets back to column order, and sum the lower threads' `radix.set_sizes`."""
    warp_totals = T.alloc_shared((selection.warps,), T.uint32)
    lane, warp = lane_index(), warp_index()
    sizes = 0
    for pack in _packs(equal):
        greater[pack] = radix.regroup(greater[pack])
        equal[pack] = radix.regroup(equal[pack])
        sizes += radix.set_sizes(greater[pack], equal[pack])
    prefix = warp_prefix_sum(sizes)
    if lane == 31:
        warp_totals[warp] = prefix
    selection.sync()
    sizes = (
        prefix
        - sizes
        + T.warp_reduce_sum(T.if_then_else(lane < warp, warp_totals[lane], T.uint32(0)))
    )
