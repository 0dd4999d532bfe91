"""The best scores of a row of any length, in one pass over the row.

A sample suggests a bar that about twice as many scores pass as are wanted. The sieve lists those,
and the radix search cuts the list to size. A row that is no longer than a list is cut as it is.

The sample decides the speed and never the result. A list that fills up is cut there and then, which
raises the bar for the rest of the row. One that ends too short is made again without a bar.

With few rows, several CTAs each sift a *part* of one, and the last to finish joins their lists.
"""

from collections.abc import Callable
from dataclasses import dataclass

import tilelang.language as T

from cann_ops_tilelang._cuda import tiles
from cann_ops_tilelang._cuda.primitives import NAN, Buffer, Expr, pinned, warp_running_sum
from cann_ops_tilelang.attention.hisa.cuda import cut, sieve
from cann_ops_tilelang.attention.hisa.cuda.plan import PART_HEADER, UNSHARED_STEPS
from cann_ops_tilelang.attention.hisa.cuda.sieve import Row, Sieve


@dataclass(frozen=True)
class Parts:
    """A row's CTAs, which are at most 32. Each has a line of `lists`: a count, scores and slots."""

    number: Expr
    count: Expr
    lists: Buffer
    first_line: Expr
    counters: Buffer
    counter: tuple[Expr, Expr]  # starts at zero


@T.macro
def find_best(
    best: Sieve, row: Row, value_of: Callable[[Expr], Expr], parts: Parts | None = None
) -> tuple[Buffer, Expr]:
    """The values of the row's best `count` slots, in their order, and whether this CTA has them.

    The row must have more than that. Values must be consecutive within each run of 32 slots.
    """
    planes = T.alloc_local((1, 32), T.uint32)
    picks = T.alloc_shared((1, best.count), T.int32)
    bar = T.alloc_var(T.float32)
    cursor, listed = T.alloc_var(T.int32), T.alloc_var(T.int32)
    finishes, pending = T.alloc_var(T.bool), T.alloc_var(T.bool)
    long = pinned(row.end > best.room)
    T.sync_threads()
    cursor = row.begin
    listed = 0
    finishes = parts is None or parts.number == 0
    if parts is not None:  # noqa: SIM102, known when tracing
        shared = pinned(parts.count > 1 and row.end > UNSHARED_STEPS * best.room)
    else:
        shared = False
    if pinned(long and (shared or finishes)):
        bar = sieve.guess_bar(best, row)
    if shared:
        _sift_part(best, row, parts, bar, cursor, listed, finishes)

    pending = finishes
    while pending:
        if pinned(long and cursor < row.end):
            sieve.sift(best, row, cursor, row.end, bar, listed)
            cursor = T.Select(listed > best.room, best.slots[best.room - 1] + 1, row.end)
        if pinned(long and listed < best.count):
            bar = NAN
            cursor = row.begin
            listed = 0
        else:
            begin = pinned(T.Select(long, 0, row.begin))
            end = pinned(T.Select(long, T.min(listed, best.room), row.end))
            live_warps = pinned(T.ceildiv(end, 32 * 32))
            if T.get_thread_binding() // 32 < live_warps:
                if long:
                    cut.load(planes, lambda place: best.scores[place], end, row.digits)
                else:
                    cut.load(planes, row.__getitem__, end, row.digits)
                search = live_warps, best.threads // 32, row.digits
                cut.keep_best(
                    picks, planes, begin, end, lambda slot: _value(long, slot, value_of), *search
                )
            T.sync_threads()
            pending = long and cursor < row.end
            if pending:
                bar = _relist(best, row, picks)
                listed = best.count
    if long and finishes:
        _name_picks(best, picks, value_of)
    return picks, finishes


@T.macro
def _value(long: Expr, slot: Expr, value_of: Callable[[Expr], Expr]) -> Expr:
    """The picks of a list are places in it, for now."""
    value = T.alloc_var(T.int32)
    value = slot
    if not long:
        value = value_of(slot)
    return value


def own_places(best: Sieve) -> tuple[tuple[Expr, Expr], ...]:
    """This thread's places among the picks, and whether each is its own or repeats the last."""
    places = (first + T.get_thread_binding() for first in range(0, best.count, best.threads))
    return tuple((T.min(place, best.count - 1), place < best.count) for place in places)


@T.macro
def _name_picks(best: Sieve, picks: Buffer, value_of: Callable[[Expr], Expr]) -> None:
    for place, own in own_places(best):
        if own:
            picks[0, place] = value_of(pinned(best.slots[picks[0, place]]))


@T.macro
def _relist(best: Sieve, row: Row, picks: Buffer) -> Expr:
    """Make the picks the list. Returns the worst one's score, which any later slot must beat."""
    worst = T.alloc_var(T.uint32)
    place = T.alloc_var(T.int32)
    worst = 0
    _name_picks(best, picks, lambda slot: slot)
    T.sync_threads()
    place = T.get_thread_binding()
    while place < best.count:
        best.slots[place] = picks[0, place]
        best.scores[place] = row[pinned(best.slots[place])]
        worst = T.max(worst, sieve.key_of(cut.rounded(best.scores[place], row.digits)))
        place += best.threads
    worsts = sieve.share_keys(best, pinned(T.warp_reduce_max(worst)))
    return sieve.bar_of(pinned(T.warp_reduce_max(worsts)))


@T.macro
def _sift_part(
    best: Sieve, row: Row, parts: Parts, bar: Expr, cursor: T.Ref, listed: T.Ref, finishes: T.Ref
) -> None:
    """If the lists together are too long or too short, the last CTA starts on the row alone."""
    thread = T.get_thread_binding()
    steps = pinned(T.truncdiv(T.ceildiv(row.end, best.room) + parts.count - 1, parts.count))
    begin = pinned(T.max(parts.number * steps * best.room, row.begin))
    end = pinned(T.min((parts.number + 1) * steps * best.room, row.end))
    sieve.sift(best, row, begin, end, bar, listed)
    _publish(best, parts, listed)
    arrived = T.alloc_var(T.int32)
    arrived = 0
    if thread == 0:
        arrived = T.atomic_add(parts.counters[parts.counter], 1, "acq_rel", return_prev=True)
    finishes = T.syncthreads_or(arrived == parts.count - 1) != 0
    listed = 0
    if finishes:
        _join(best, row, parts, cursor, listed)


@T.macro
def _publish(best: Sieve, parts: Parts, listed: Expr) -> None:
    """Whole vectors, filled up with NaN. It ranks behind all that has passed a bar."""
    vector = T.alloc_local((4,), T.float32)
    own = T.alloc_var(T.int32)
    line = pinned(parts.first_line + parts.number)
    own = T.get_thread_binding()
    if own == 0:
        parts.lists[line, 0] = listed
    while own * 4 < T.min(listed, best.room):
        number = own
        for i in T.vectorized(4):
            vector[i] = best.scores[number * 4 + i]
        for i in T.unroll(4):
            vector[i] = T.Select(number * 4 + i < listed, vector[i], NAN)
        for i in T.vectorized(4):
            parts.lists[line, PART_HEADER + number * 4 + i] = T.reinterpret(vector[i], T.int32)
        for i in T.vectorized(4):
            parts.lists[line, PART_HEADER + best.room + number * 4 + i] = best.slots[number * 4 + i]
        own += best.threads
    T.sync_threads()


@T.macro
def _join(best: Sieve, row: Row, parts: Parts, cursor: T.Ref, listed: T.Ref) -> None:
    part, number = T.alloc_var(T.int32), T.alloc_var(T.int32)
    lane, warp = T.get_thread_binding() % 32, T.get_thread_binding() // 32
    count = pinned(T.if_then_else(lane < parts.count, parts.lists[parts.first_line + lane, 0], 0))
    vectors = pinned(T.ceildiv(count, 4))
    running = warp_running_sum(vectors)
    total = pinned(4 * T.shfl_sync(running, 31))
    passed = pinned(T.warp_reduce_sum(count))
    if passed >= best.count and total <= best.room:
        part = warp
        while part < parts.count:
            line = pinned(parts.first_line + part)
            size = pinned(T.shfl_sync(vectors, part))
            first = pinned(T.shfl_sync(running, part) - size)
            number = lane
            while number < size:
                place = ((first + number) * 4,)
                for half, target in enumerate((best.scores, best.slots)):
                    index = line, PART_HEADER + half * best.room + number * 4
                    tiles.fetch_elements(parts.lists, index, target, place, 4, None)
                number += 32
            part += best.threads // 32
        sieve.await_scores()
        cursor = row.end
        listed = total
