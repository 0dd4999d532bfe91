"""The radix-4 search on scores that a CTA holds in registers, in a few runs of 32 a thread."""

from collections.abc import Callable
from dataclasses import dataclass

import tilelang.language as T

from cann_ops_tilelang._cuda.barriers import FIRST_FREE_BARRIER, NamedBarrier
from cann_ops_tilelang._cuda.primitives import Buffer, Expr, materialize, warp_prefix_sum
from cann_ops_tilelang.attention.hisa.cuda import radix

# Eight threads load this many scores together, for each run that a thread holds.
SPAN = 8 * 32
FP32_DIGITS, BF16_DIGITS = 16, 8


@dataclass(frozen=True)
class Search:
    count: int
    digits: int
    warps: int
    live_warps: Expr  # those past the end of the scores take no part
    hurried: bool = False  # this row's time counts, and not the work of many
    after_loads: Callable[[], None] | None = None  # once every warp holds its scores

    def sync(self) -> Expr:
        return NamedBarrier(FIRST_FREE_BARRIER, 32 * self.live_warps).sync()


def _runs(buffer: Buffer) -> tuple[int, ...]:
    return tuple(range(int(buffer.shape[0])))


@T.macro
def load(planes: Buffer, score_at: Callable[[Expr], Expr], end: Expr, digits: int) -> None:
    """Fill `planes`, which is `[runs, 32]`. Slots are read up to the end of the last span."""
    loaded = T.alloc_local((4,), T.float32)
    thread, runs = T.get_thread_binding(), len(_runs(planes))
    # Threads past the end load the last span again. Nothing of it gets into their `level`.
    span = materialize(T.min(thread // 8, (end - 1) // (runs * SPAN)))
    for run in _runs(planes):
        for nibble in T.unroll(8):
            # In load order. See `radix.regroup`.
            first = span * runs * SPAN + (nibble * runs + run) * 32 + thread % 8 * 4
            for i in T.vectorized(4):
                loaded[i] = score_at(first + i)
            for i in T.unroll(4):
                planes[run, 4 * nibble + i] = radix.order_key(rounded(loaded[i], digits))


def rounded(score: Expr, digits: int) -> Expr:
    return score if digits == FP32_DIGITS else T.cast(T.cast(score, T.bfloat16), T.float32)


@T.macro
def keep_best(
    picks: Buffer,
    planes: Buffer,
    begin: Expr,
    end: Expr,
    value_of: Callable[[Expr], Expr],
    search: Search,
) -> None:
    """Fill the first row of `picks` with the values of the best slots, in the slots' order.

    The live warps call this, and meet at its end. Values must be consecutive within a run.
    """
    runs = len(_runs(planes))
    above = T.alloc_local((runs,), T.uint32)
    level = T.alloc_local((runs,), T.uint32)
    positions = T.alloc_local((runs,), T.int32)
    wanted = T.alloc_var(T.int32)
    wanted = search.count
    for run in _runs(planes):
        number = T.get_thread_binding() * runs + run
        positions[run] = value_of(materialize(T.min(number, (end - 1) // 32)) * 32)
        level[run] = radix.regroup(radix.slot_range(number * 32, begin, end))
        above[run] = 0
        radix.gather_bytes(planes, run)
    _search(planes, above, level, wanted, search)
    _list_picks(picks, above, level, positions, wanted, search)


@T.macro
def _search(
    planes: Buffer,
    above: Buffer,
    level: Buffer,
    wanted: T.Ref,
    search: Search,
) -> None:
    """Settle digits until the picks are `above` and the first `wanted` members of `level`."""
    counts = T.alloc_local((3,), T.int32)
    warp_counts = T.alloc_shared((search.digits, search.warps, 2), T.int32)
    pair = T.alloc_local((2,), T.int32)
    searching = T.alloc_var(T.bool, init=True)
    lane, warp = T.get_thread_binding() % 32, T.get_thread_binding() // 32
    for digit in tuple(range(search.digits)):
        if searching:
            for i in T.unroll(3):
                counts[i] = 0
            for run in _runs(level):
                if digit % 4 == 0:
                    radix.slice_byte(planes, run, 3 - digit // 4)
                radix.count_digits(counts, level[run], *radix.digit_planes(planes, run, digit))
            # Two counts share a word.
            pair[0] = T.warp_reduce_sum(counts[0])
            pair[1] = T.warp_reduce_sum(counts[2] << 16 | counts[1])
            if lane == 0:
                for i in T.vectorized(2):
                    warp_counts[digit, warp, i] = pair[i]
            search.sync()
            if digit == 0 and search.after_loads is not None:
                search.after_loads()
            for i in T.vectorized(2):
                pair[i] = warp_counts[digit, T.min(lane, search.warps - 1), i]
            for i in T.unroll(2):
                pair[i] = T.warp_reduce_sum(T.Select(lane < search.live_warps, pair[i], 0))
            counts[0] = pair[0]
            counts[1] = pair[1] & 0xFFFF
            counts[2] = pair[1] >> 16 & 0xFFFF

            # Once the cut falls between two digits, all that is level with it is kept.
            searching = counts[0] != wanted and counts[1] != wanted and counts[2] != wanted
            cut = radix.settle_digit(counts, wanted)
            for run in _runs(level):
                radix.narrow(above[run], level[run], *radix.digit_planes(planes, run, digit), *cut)


@T.macro
def _list_picks(
    picks: Buffer,
    above: Buffer,
    level: Buffer,
    positions: Buffer,
    wanted: Expr,
    search: Search,
) -> None:
    """Each thread counts the picks in lower slots, then writes its own after them."""
    warp_tallies = T.alloc_shared((search.warps,), T.uint32)
    tally = T.alloc_var(T.uint32, init=0)
    lane, warp = T.get_thread_binding() % 32, T.get_thread_binding() // 32
    for run in _runs(level):
        above[run] = radix.regroup(above[run])
        level[run] = radix.regroup(level[run])
        tally += radix.tally(above[run], level[run])
    running = warp_prefix_sum(tally)
    if lane == 31:
        warp_tallies[warp] = running
    search.sync()
    tally = (
        running
        - tally
        + T.warp_reduce_sum(T.if_then_else(lane < warp, warp_tallies[lane], T.uint32(0)))
    )
    for run in _runs(level):
        sets = above[run], level[run], *radix.untally(tally)
        radix.emit(picks, 0, *sets, wanted, positions[run], search.hurried)
        tally += radix.tally(above[run], level[run])
    search.sync()
