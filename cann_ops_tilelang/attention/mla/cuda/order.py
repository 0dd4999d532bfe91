"""Puts each list's slots roughly in order for the backward pass. A CTA takes one query.

    ordered[t] = the valid slots among indices[t] + offsets[t], by bucket, and then -1
    lengths[t] = the number of valid slots

A second launch appends the list of a second cache, whose slots it numbers from `first_slot` on.

CTAs that walk such lists at the same time sweep the keys together, so their atomic adds find the
gradient's rows in L2. On lists in random order, those adds take 1.5 times as long.

The buckets divide the range from the list's least slot to its greatest. This is one pass of a radix
sort, in which each warp has a consecutive part of the list. It is stable, so the result, and with
it the order in which dQ is summed, is the same in every run.
"""

from dataclasses import dataclass

import tilelang.language as T

from cann_ops_tilelang._cuda import lists
from cann_ops_tilelang._cuda.primitives import (
    Buffer,
    Expr,
    bits_below,
    highest_bit,
    lane_index,
    materialize,
    of_lower_warps,
    popcount,
    share_among_warps,
    warp_index,
    warp_prefix_sum,
)
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang.attention.mla.cache import MAX_SLOTS
from cann_ops_tilelang.attention.mla.contract import MAX_INDICES

_BUCKET_BITS = 8
_THREADS = 2**_BUCKET_BITS  # one for each bucket
_WARPS = _THREADS // 32


@dataclass(frozen=True)
class _List:
    source: lists.Lists
    query: Expr
    offset: Expr

    @property
    def rounds(self) -> Expr:
        return (self.source.entries + _THREADS - 1) // _THREADS

    def slot(self, round_: Expr) -> Expr:
        """That of this thread's entry in a round, or -1."""
        position = (warp_index() * self.rounds + round_) * 32 + lane_index()
        slot = self.source.slot(materialize(self.source.index(self.query, position)), self.offset)
        return materialize(T.Select(slot.exists, T.cast(slot.number, T.int32), -1))


@dataclass(frozen=True)
class _Buckets:
    least: Expr
    shift: Expr

    def of(self, slot: Expr) -> Expr:
        return materialize(T.Select(slot >= 0, (slot - self.least) >> self.shift, -1))


def order_program() -> Program:
    tokens, chunk = T.dynamic("tokens, chunk", T.int64)
    entries, capacity = T.dynamic("entries, capacity")

    @T.prim_func
    def mla_order(
        indices: T.Tensor((tokens, entries), T.int32),
        offsets: lists.offsets_parameter(),
        words_per_offset: T.int32,
        slot_count: T.int32,
        first_slot: T.int32,
        ordered: T.Tensor((chunk, capacity), T.int32),
        lengths: T.Tensor((chunk,), T.int32),
        first_query: T.int32,
        query_count: T.int32,
    ) -> None:
        with T.Kernel(query_count, threads=_THREADS) as in_chunk:
            source = lists.Lists(indices, offsets, words_per_offset, slot_count)
            query, thread = materialize(first_query + in_chunk), T.get_thread_binding()
            listed = _List(source, query, lists.offset_of(source, query))
            start = materialize(T.if_then_else(first_slot > 0, lengths[in_chunk], 0))
            # For each warp and bucket: first a count, and then where the next such slot goes.
            places = T.alloc_shared((_WARPS, _THREADS), T.int32)
            table = T.alloc_shared((MAX_INDICES,), T.int32)
            for warp in T.unroll(_WARPS):
                places[warp, thread] = 0
            buckets = _choose_buckets(listed)
            for round_ in T.serial(listed.rounds):
                bucket = buckets.of(listed.slot(round_))
                if bucket >= 0:
                    T.atomic_add(places[warp_index(), bucket], 1)
            length = _counts_to_places(places)
            for round_ in T.serial(listed.rounds):
                _place(listed.slot(round_), buckets, places, table)
            T.sync_threads()
            for position in T.serial(thread, capacity - start, _THREADS):
                ordered[in_chunk, start + position] = T.if_then_else(
                    position < length, first_slot + table[position], -1
                )
            if thread == 0:
                lengths[in_chunk] = start + length

    return mla_order


@T.macro
def _choose_buckets(listed: _List) -> _Buckets:
    """This holds a barrier. Counted down from `MAX_SLOTS`, the least slot is a maximum too."""
    tables = T.alloc_shared((2, _WARPS), T.int32)
    greatest, lowest = T.alloc_var(T.int32), T.alloc_var(T.int32)
    greatest = 0
    lowest = 0
    for round_ in T.serial(listed.rounds):
        slot = listed.slot(round_)
        greatest = T.max(greatest, slot)
        lowest = T.max(lowest, T.Select(slot >= 0, MAX_SLOTS - T.max(slot, 0), 0))
    greatest = T.warp_reduce_max(
        share_among_warps(tables, materialize(T.warp_reduce_max(greatest)))
    )
    lowest = T.warp_reduce_max(share_among_warps(tables, materialize(T.warp_reduce_max(lowest)), 1))
    least = materialize(MAX_SLOTS - lowest)
    span_bits = highest_bit(T.max(greatest - least, 1)) + 1
    return _Buckets(least, materialize(T.max(span_bits - _BUCKET_BITS, 0)))


@T.macro
def _counts_to_places(places: Buffer) -> Expr:
    """An exclusive prefix sum, by bucket and then by warp, between barriers. It gives the total."""
    tables, bucket = T.alloc_shared((1, _WARPS), T.int32), T.get_thread_binding()
    T.sync_threads()
    counts = [materialize(places[warp, bucket]) for warp in range(_WARPS)]
    size = materialize(sum(counts))
    end = warp_prefix_sum(size)
    of_warps = share_among_warps(tables, end)
    first = materialize(T.warp_reduce_sum(of_lower_warps(of_warps)) + end - size)
    for warp in tuple(range(_WARPS)):
        places[warp, bucket] = first + sum(counts[:warp])
    T.sync_threads()
    return materialize(T.warp_reduce_sum(of_warps))


@T.macro
def _place(slot: Expr, buckets: _Buckets, places: Buffer, table: Buffer) -> None:
    """The lanes that have the same bucket take its next places in their own order."""
    bucket = buckets.of(slot)
    peers = materialize(T.match_any_sync(bucket))
    rank = popcount(peers & bits_below(lane_index()))
    first = materialize(places[warp_index(), T.max(bucket, 0)])
    T.sync_warp()
    if bucket >= 0:
        table[first + rank] = slot
        if rank == 0:
            places[warp_index(), bucket] = first + popcount(peers)
    T.sync_warp()
