"""Lists the scores of a row that beat a *bar*, in their order, in shared memory.

A compare and a shift for each score is all that it takes, so a row is sifted as fast as it is read.
"""

from dataclasses import dataclass

import tilelang.language as T

from cann_ops_tilelang._cuda import tiles
from cann_ops_tilelang._cuda.primitives import (
    ALL_BITS,
    Buffer,
    Expr,
    bit,
    highest_bit,
    of_lower_warps,
    pinned,
    popcount,
    share_among_warps,
    warp_running_sum,
)
from cann_ops_tilelang.attention.hisa.cuda import cut, radix
from cann_ops_tilelang.attention.hisa.cuda.plan import list_room

# Samples lie so that a warp has two of the wanted scores among its own, on average. Each warp bids
# its fifth best, and the middle bid is the bar: 2.2 times as many pass as are wanted. Of independent
# scores, too few pass in about one row of 2,000.
_WANTED_SAMPLES, _BID_RANK = 2, 5
_LEAST_SAMPLED_COUNT = 1024
_SAMPLES_IN_FLIGHT = 5


@dataclass(frozen=True)
class Row:
    """The slots from `begin` to `end`. They may be read up to the next multiple of `cut.SPAN`."""

    scores: Buffer
    offset: Expr  # of slot 0, in vectors of four
    begin: Expr
    end: Expr
    digits: int

    def __getitem__(self, slot: Expr) -> Expr:
        return self.scores[self.offset * 4 + slot]


@dataclass(frozen=True)
class Sieve:
    """A list with `room` for 32 entries a thread, of which `count` are wanted."""

    count: int
    scores: Buffer
    slots: Buffer
    warp_tables: Buffer  # used in turn, so that a step needs one barrier

    @property
    def room(self) -> int:
        return list_room(self.count)

    @property
    def threads(self) -> int:
        return self.room // 32


@T.macro
def allocate(count: int) -> Sieve:
    scores = T.alloc_shared((list_room(count),), T.float32)
    slots = T.alloc_shared((list_room(count),), T.int32)
    warp_tables = T.alloc_shared((2, list_room(count) // 1024), T.int32)
    return Sieve(count, scores, slots, warp_tables)


@T.macro
def key_of(score: Expr) -> Expr:
    """Lower for a better score, and highest for NaN."""
    bits = pinned(radix.order_key(score))
    return pinned(bits ^ T.Select(bits >> 31 == 0, T.uint32(2**31), ALL_BITS))


@T.macro
def bar_of(key: Expr) -> Expr:
    """The score of a key. Zero is positive, as `_passing` needs."""
    bits = pinned(key ^ T.Select(key >> 31 == 0, ALL_BITS, T.uint32(2**31)))
    return pinned(T.ieee_sub(T.float32(0), T.reinterpret(bits, T.float32)))


@T.macro
def share_keys(sieve: Sieve, key: Expr) -> Expr:
    """`share_among_warps`, between two barriers."""
    shared = share_among_warps(sieve.warp_tables, T.cast(key, T.int32), 0)
    T.sync_threads()
    return pinned(T.cast(shared, T.uint32))


@T.macro
def guess_bar(sieve: Sieve, row: Row) -> Expr:
    warps = sieve.threads // 32
    stride = max(sieve.count, _LEAST_SAMPLED_COUNT) // (warps * _WANTED_SAMPLES)
    loaded = T.alloc_local((_SAMPLES_IN_FLIGHT,), T.float32)
    best, bid = T.alloc_var(T.uint32), T.alloc_var(T.uint32)
    sample, rank = T.alloc_var(T.int32), T.alloc_var(T.int32)
    lane, warp = T.get_thread_binding() % 32, T.get_thread_binding() // 32
    best = ALL_BITS
    sample = lane * warps + warp
    while row.begin + sample * stride < row.end:
        for i in T.unroll(_SAMPLES_IN_FLIGHT):
            number = sample + i * sieve.threads
            # The place in a stride varies, so that no period of the scores falls in step with it.
            slot = pinned(row.begin + number * stride + number * 37 % stride)
            loaded[i] = T.if_then_else(slot < row.end, row[slot], -T.infinity(T.float32))
        for i in T.unroll(_SAMPLES_IN_FLIGHT):
            best = T.min(best, key_of(cut.rounded(loaded[i], row.digits)))
        sample += _SAMPLES_IN_FLIGHT * sieve.threads
    for _ in T.unroll(_BID_RANK):
        bid = T.warp_reduce_min(best)
        best = T.Select(best == bid, ALL_BITS, best)

    bids = share_keys(sieve, bid)
    rank = 0
    for other in T.unroll(warps):
        rank += T.cast(T.shfl_sync(bids, other) < bids, T.int32)
    middle = pinned(T.warp_reduce_max(T.Select(rank < warps // 2, bids, T.uint32(0))))
    # Just below it, so that the scores that equal it pass.
    return bar_of(T.min(middle, ALL_BITS - 1) + 1)


@T.macro
def sift(sieve: Sieve, row: Row, begin: Expr, end: Expr, bar: Expr, listed: T.Ref) -> None:
    """Add the slots of a range to the list if they beat `bar`, or all if it is NaN.

    It stops early if they don't fit. The list is then full, and `listed` is more than its room.
    """
    held = T.alloc_local((32,), T.float32)
    first, fetched, turn, place = (T.alloc_var(T.int32) for _ in range(4))
    passing = T.alloc_var(T.uint32)
    first = begin // cut.SPAN * cut.SPAN
    fetched = listed
    turn = 0
    _load(held, row, first, end)
    while first < end and listed <= sieve.room:
        own_first = pinned(first + T.get_thread_binding() * 32)
        passing = _passing(held, bar, row.digits) & radix.slot_range(own_first, begin, end)
        first += sieve.room
        _load(held, row, first, end)

        running = warp_running_sum(popcount(passing))
        totals = share_among_warps(sieve.warp_tables, running, turn)
        turn ^= 1
        _fetch_scores(sieve, row, fetched, listed)
        place = listed + running + T.warp_reduce_sum(of_lower_warps(totals))
        while passing != 0:
            top = highest_bit(passing)
            passing ^= bit(top)
            place -= 1
            if place < sieve.room:
                sieve.slots[place] = own_first + top
        listed += T.warp_reduce_sum(totals)
    T.sync_threads()
    _fetch_scores(sieve, row, fetched, pinned(T.min(listed, sieve.room)))
    await_scores()


@T.macro
def await_scores() -> None:
    T.ptx_commit_group()
    T.ptx_wait_group(0)
    T.sync_threads()


@T.macro
def _load(held: Buffer, row: Row, first: Expr, end: Expr) -> None:
    """In the load order of `radix.regroup`. Past the end, the last span repeats."""
    thread = T.get_thread_binding()
    span = pinned(T.min(first // cut.SPAN + thread // 8, (end - 1) // cut.SPAN))
    place = pinned(row.offset + span * (cut.SPAN // 4) + thread % 8)
    for vector in T.unroll(8):
        for i in T.vectorized(4):
            held[4 * vector + i] = row.scores[place * 4 + vector * 32 + i]


@T.macro
def _passing(held: Buffer, bar: Expr, digits: int) -> Expr:
    """A score beats the bar if `bar - score` is negative, which NaN never is."""
    signs = T.alloc_var(T.uint32)
    signs = 0
    for i in T.unroll(32):
        lack = T.reinterpret(T.ieee_sub(bar, cut.rounded(held[31 - i], digits)), T.uint32)
        signs = T.call_extern(T.uint32, "__funnelshift_l", lack, signs, 1)
    return radix.regroup(T.Select(T.isnan(bar), ALL_BITS, signs))


@T.macro
def _fetch_scores(sieve: Sieve, row: Row, fetched: T.Ref, listed: Expr) -> None:
    """Registers can't be indexed, so the listed scores are read again, while caches hold them."""
    place = T.alloc_var(T.int32)
    place = fetched + T.get_thread_binding()
    while place < listed:
        index = pinned(row.offset * 4 + sieve.slots[place])
        tiles.fetch_elements(row.scores, (index,), sieve.scores, (place,), 1, None)
        place += sieve.threads
    fetched = listed
