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
from cann_ops_tilelang._cuda.primitives import NAN, Buffer, Expr, materialize, warp_prefix_sum
from cann_ops_tilelang._sizes import ceil_div
from cann_ops_tilelang.attention.hisa.cuda import cut, sieve
from cann_ops_tilelang.attention.hisa.cuda.shapes import PART_HEADER, UNSHARED_SLOTS, WARP_STEP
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

    The row must have more than that, and `SPARE_TILES` after it must be safe to read. Values must
    be consecutive within each run of 32 slots.
    """
    bar = T.alloc_var(T.float32)
    cursor, stop, listed = (T.alloc_var(T.int32) for _ in range(3))
    finishes, pending, sharing = (T.alloc_var(T.bool) for _ in range(3))
    # They take the place of the list's scores, once those are in registers.
    picks = T.view(best.scores, (1, best.room), T.int32)
    long = materialize(row.end > best.room)
    cursor = row.begin
    stop = row.end
    listed = 0
    finishes = True
    if parts is not None:
        sharing = parts.count > 1 and row.end > UNSHARED_SLOTS
        finishes = sharing or parts.number == 0
        if sharing:
            size = materialize(
                T.ceildiv(T.truncdiv(row.end, parts.count) + 1, WARP_STEP) * WARP_STEP
            )
            cursor = T.clamp(parts.number * size, row.begin, row.end)
            stop = T.min((parts.number + 1) * size, row.end)
    pending = finishes
    T.sync_threads()
    if long and pending:
        sieve.start(best, row, cursor, stop)
        bar = sieve.guess_bar(best, row)

    while pending:
        if long:
            sieve.sift(best, row, cursor, stop, bar, listed)
        if parts is not None:  # noqa: SIM102
            if materialize(sharing):
                finishes = _publish(best, parts, listed, cursor == stop)
                pending = finishes
                sharing = False
                stop = row.end
                if finishes:
                    _join(best, row, parts, cursor, listed)

        if materialize(pending and long and listed < best.count):
            bar = T.Select(cursor == row.end, NAN, bar)
            cursor = row.begin
            listed = 0
        elif materialize(pending):
            _cut(best, row, long, listed, picks, value_of)
            pending = long and cursor < row.end
            if pending:
                bar = _relist(best, row, picks)
                listed = best.count
        if pending:
            sieve.start(best, row, cursor, stop)
    if long and finishes:
        _name_picks(best, picks, value_of)
    return picks, finishes


@T.macro
def _cut(
    best: Sieve, row: Row, long: Expr, listed: Expr, picks: Buffer, value_of: Callable[[Expr], Expr]
) -> None:
    runs = ceil_div(best.room, best.threads * 32)
    planes = T.alloc_local((runs, 32), T.uint32)
    begin, end = (
        materialize(T.Select(long, 0, row.begin)),
        materialize(T.Select(long, listed, row.end)),
    )
    live_warps = materialize(T.ceildiv(end, runs * WARP_STEP))
    if T.get_thread_binding() // 32 < live_warps:
        if long:
            cut.load(planes, lambda place: best.scores[place], end, row.digits)
        else:
            cut.load(planes, row.__getitem__, end, row.digits)
        search = cut.Search(
            best.count, row.digits, best.threads // 32, live_warps, best.threads > 256
        )
        cut.keep_best(picks, planes, begin, end, lambda slot: _value(long, slot, value_of), search)
    T.sync_threads()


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
    values = [value_of(materialize(best.slots[picks[0, place]])) for place, _ in own_places(best)]
    values = [materialize(value) for value in values]
    if best.count % best.threads:
        T.sync_threads()
    for (place, own), value in zip(own_places(best), values, strict=True):
        if own:
            picks[0, place] = value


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
        best.scores[place] = row[materialize(best.slots[place])]
        worst = T.max(worst, sieve.key_of(cut.rounded(best.scores[place], row.digits)))
        place += best.threads
    worsts = sieve.share_keys(best, materialize(T.warp_reduce_max(worst)))
    return sieve.bar_of(materialize(T.warp_reduce_max(worsts)))


@T.macro
def _publish(best: Sieve, parts: Parts, listed: Expr, complete: Expr) -> Expr:
    """Returns whether this CTA is the last.

    The list is filled up with NaN to whole sectors. L2 would fetch the rest of a partial one.
    """
    own, arrived = T.alloc_var(T.int32), T.alloc_var(T.int32)
    thread = T.get_thread_binding()
    line = materialize(parts.first_line + parts.number)
    if thread < 7 and listed + thread < best.room:
        best.scores[listed + thread] = NAN
    T.sync_threads()
    own = thread
    while own // 2 * 8 < listed:
        number = own
        for half, source in enumerate((T.view(best.scores, dtype=T.int32), best.slots)):
            for i in T.vectorized(4):
                parts.lists[line, PART_HEADER + half * best.room + number * 4 + i] = source[
                    number * 4 + i
                ]
        own += best.threads
    if thread < 8:
        parts.lists[line, thread] = T.Select(complete, listed, best.room + 1)
    T.sync_threads()
    arrived = 0
    if thread == 0:
        arrived = T.atomic_add(parts.counters[parts.counter], 1, "acq_rel", return_prev=True)
    return materialize(T.syncthreads_or(arrived == parts.count - 1) != 0)


@T.macro
def _join(best: Sieve, row: Row, parts: Parts, cursor: T.Ref, listed: T.Ref) -> None:
    """If the lists together are too long or too short, this CTA starts on the row alone."""
    part, number = T.alloc_var(T.int32), T.alloc_var(T.int32)
    lane, warp = T.get_thread_binding() % 32, T.get_thread_binding() // 32
    count = materialize(
        T.if_then_else(lane < parts.count, parts.lists[parts.first_line + lane, 0], 0)
    )
    vectors = materialize(T.ceildiv(count, 4))
    running = warp_prefix_sum(vectors)
    total = materialize(4 * T.shfl_sync(running, 31))
    passed = materialize(T.warp_reduce_sum(count))
    cursor = row.begin
    listed = 0
    if passed >= best.count and total <= best.room:
        part = warp
        while part < parts.count:
            line = materialize(parts.first_line + part)
            size = materialize(T.shfl_sync(vectors, part))
            first = materialize(T.shfl_sync(running, part) - size)
            number = lane
            while number < size:
                place = ((first + number) * 4,)
                for half, target in enumerate((best.scores, best.slots)):
                    index = line, PART_HEADER + half * best.room + number * 4
                    tiles.fetch_elements(parts.lists, index, target, place, 4, None)
                number += 32
            part += best.threads // 32
        sieve.await_fetches()
        cursor = row.end  # noqa: F841, these are references
        listed = total  # noqa: F841
