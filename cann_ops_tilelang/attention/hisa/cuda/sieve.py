"""Lists the scores of a row that beat a *bar*, in their order, in shared memory.

A step takes a run of 32 scores for each thread. They come through shared memory, as do the samples:
beside these lists, L1 is too small to have enough plain loads in flight.
"""

from dataclasses import dataclass, field

import tilelang.language as T

from cann_ops_tilelang._cuda import tiles
from cann_ops_tilelang._cuda.primitives import (
    ALL_BITS,
    Buffer,
    Expr,
    materialize,
    of_lower_warps,
    popcount,
    share_among_warps,
    warp_prefix_sum,
)
from cann_ops_tilelang.attention.hisa.cuda import cut, radix
from cann_ops_tilelang.attention.hisa.cuda.shapes import WARP_STEP, SieveShape

# Samples lie so that each of eight warps has two of the wanted scores among its own, on average. It
# bids its fifth best, and the middle bid is the bar: 2.5 times as many pass as are wanted. Of
# independent scores, too few pass in about one row of 50,000.
_BIDDERS, _WANTED_SAMPLES, _BID_RANK = 8, 2, 5
_LEAST_SAMPLED_COUNT = 1024
_SAMPLES_IN_FLIGHT = 6


@dataclass(frozen=True)
class Row:
    """The slots from `begin` to `end`."""

    scores: Buffer
    offset: Expr  # of slot 0, in vectors of four
    begin: Expr
    end: Expr
    digits: int = field(kw_only=True)

    def __getitem__(self, slot: Expr) -> Expr:
        return self.scores[self.offset * 4 + slot]

    def fetch(self, vector: Expr, target: Buffer, place: Expr) -> Expr:
        index = (materialize(self.offset + vector) * 4,)
        return tiles.fetch_elements(self.scores, index, target, (place * 4,), 4, None)


@dataclass(frozen=True)
class Sieve:
    """A list, of whose entries `count` are wanted."""

    count: int
    threads: int
    room: int
    staged: Buffer
    scores: Buffer
    slots: Buffer
    warp_tables: Buffer  # used in turn, so that a step needs one barrier
    stopped: Buffer  # the first slot that found no room, and the entries before it


@T.macro
def allocate(count: int, shape: SieveShape) -> Sieve:
    staged = T.alloc_shared((shape.threads * 32,), T.float32)
    scores = T.alloc_shared((shape.room,), T.float32)
    slots = T.alloc_shared((shape.room,), T.int32)
    warp_tables = T.alloc_shared((2, shape.threads // 32), T.int32)
    stopped = T.alloc_shared((2,), T.int32)
    return Sieve(count, *shape, staged, scores, slots, warp_tables, stopped)


@T.macro
def key_of(score: Expr) -> Expr:
    """Lower for a better score, and highest for NaN."""
    bits = materialize(radix.order_key(score))
    return materialize(bits ^ T.Select(bits >> 31 == 0, T.uint32(2**31), ALL_BITS))


@T.macro
def bar_of(key: Expr) -> Expr:
    """The score of a key. Zero is positive, as `_passing` needs."""
    bits = materialize(key ^ T.Select(key >> 31 == 0, ALL_BITS, T.uint32(2**31)))
    return materialize(T.ieee_sub(T.float32(0), T.reinterpret(bits, T.float32)))


@T.macro
def share_keys(sieve: Sieve, key: Expr) -> Expr:
    """`share_among_warps`, between two barriers."""
    shared = share_among_warps(sieve.warp_tables, T.cast(key, T.int32), 0)
    T.sync_threads()
    return materialize(T.cast(shared, T.uint32))


@T.macro
def guess_bar(sieve: Sieve, row: Row) -> Expr:
    """The list must be empty."""
    bidders = min(sieve.threads // 32, _BIDDERS)
    threads = 32 * bidders
    stride = max(sieve.count, _LEAST_SAMPLED_COUNT) // (bidders * _WANTED_SAMPLES)
    best, bid = T.alloc_var(T.uint32), T.alloc_var(T.uint32)
    sample, rank = T.alloc_var(T.int32), T.alloc_var(T.int32)
    thread = T.get_thread_binding()
    best = ALL_BITS
    sample = thread % 32 * bidders + thread // 32
    while thread < threads and row.begin + sample * stride < row.end:
        # The place in a stride varies, so that no period of the scores falls in step with it.
        numbers = [sample + i * threads for i in range(_SAMPLES_IN_FLIGHT)]
        slots = [
            materialize(row.begin + number * stride + number * 37 % stride) for number in numbers
        ]
        for i, slot in enumerate(slots):
            if slot < row.end:
                row.fetch(slot // 4, sieve.scores, i * threads + thread)
        _await_own_fetches()
        for i, slot in enumerate(slots):
            key = key_of(
                cut.rounded(sieve.scores[(i * threads + thread) * 4 + slot % 4], row.digits)
            )
            best = T.min(best, T.Select(slot < row.end, key, ALL_BITS))
        sample += _SAMPLES_IN_FLIGHT * threads
    for _ in T.unroll(_BID_RANK):
        bid = T.warp_reduce_min(best)
        best = T.Select(best == bid, ALL_BITS, best)

    bids = share_keys(sieve, bid)
    rank = 0
    for other in T.unroll(bidders):
        rank += T.cast(T.shfl_sync(bids, other) < bids, T.int32)
    counted = T.And(thread % 32 < bidders, rank <= bidders // 2)
    middle = materialize(T.warp_reduce_max(T.Select(counted, bids, T.uint32(0))))
    # Just below it, so that the scores that equal it pass.
    return bar_of(T.min(middle, ALL_BITS - 1) + 1)


@T.macro
def start(sieve: Sieve, row: Row, begin: Expr, end: Expr) -> None:
    """Start to fetch the step from the run that holds `begin`. Each warp fetches its own scores."""
    lane, warp = T.get_thread_binding() % 32, T.get_thread_binding() // 32
    first = materialize(begin // 32 * 8 + warp * (WARP_STEP // 4) + lane)
    for sweep in T.unroll(8):
        if (first + sweep * 32) * 4 < end:
            run = warp * 32 + sweep * 4 + lane // 8
            row.fetch(first + sweep * 32, sieve.staged, _staged_vector(run, lane % 8))


def _staged_vector(run: Expr, vector: Expr) -> Expr:
    """Swizzled, so that eight threads can read the same vector of their runs at once."""
    return run * 8 + (vector ^ run % 8)


@T.macro
def sift(sieve: Sieve, row: Row, cursor: T.Ref, end: Expr, bar: Expr, listed: T.Ref) -> None:
    """After `start`: add the slots from `cursor` on that beat `bar`, or all if it is NaN.

    `cursor` ends at `end`, or sooner if the list is full.
    """
    held = T.alloc_local((32,), T.float32)
    first, turn, place = (T.alloc_var(T.int32) for _ in range(3))
    passing = T.alloc_var(T.uint32)
    thread = T.get_thread_binding()
    first = cursor // 32 * 32
    turn = 0
    while first < end and listed <= sieve.room:
        own_first = materialize(first + thread * 32)
        first += sieve.threads * 32
        _await_own_fetches()
        T.sync_warp()
        for vector in T.unroll(8):
            source = materialize(_staged_vector(thread, vector))
            for i in T.vectorized(4):
                held[4 * vector + i] = sieve.staged[source * 4 + i]
        T.sync_warp()
        start(sieve, row, first, end)

        passing = _passing(held, bar, row.digits) & radix.slot_range(own_first, cursor, end)
        count = materialize(popcount(passing))
        running = warp_prefix_sum(count)
        totals = share_among_warps(sieve.warp_tables, running, turn)
        turn ^= 1
        before = materialize(listed + running - count + T.warp_reduce_sum(of_lower_warps(totals)))
        listed += T.warp_reduce_sum(totals)
        if count > 0 and before + count <= sieve.room:
            place = before
            for i in T.unroll(32):
                if passing >> i & 1 != 0:
                    sieve.scores[place] = held[i]
                    sieve.slots[place] = own_first + i
                    place += 1
        elif before <= sieve.room and before + count > sieve.room:
            sieve.stopped[0] = own_first
            sieve.stopped[1] = before
    await_fetches()
    full = materialize(listed > sieve.room)
    cursor = T.Select(full, T.max(sieve.stopped[0], cursor), end)
    listed = T.Select(full, sieve.stopped[1], listed)


@T.macro
def _await_own_fetches() -> None:
    T.ptx_commit_group()
    T.ptx_wait_group(0)


@T.macro
def await_fetches() -> None:
    _await_own_fetches()
    T.sync_threads()


@T.macro
def _passing(held: Buffer, bar: Expr, digits: int) -> Expr:
    """A score beats the bar if `bar - score` is negative, which NaN never is."""
    halves = T.alloc_local((2,), T.uint32)
    for half in T.unroll(2):
        halves[half] = 0
    for i in T.unroll(16):
        for half in T.unroll(2):
            score = cut.rounded(held[16 * half + 15 - i], digits)
            lack = T.reinterpret(T.ieee_sub(bar, score), T.uint32)
            halves[half] = T.call_extern(T.uint32, "__funnelshift_l", lack, halves[half], 1)
    return T.Select(T.isnan(bar), ALL_BITS, halves[1] << 16 | halves[0])
