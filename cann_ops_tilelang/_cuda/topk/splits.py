"""Splits one long row over several CTAs, for a call with too few rows to fill the GPU.

    shortlist of the row = the shortlists of its splits, end to end

Every CTA samples the whole row, so all filter by the same threshold. Each writes its shortlist to
global memory and adds one to the row's counter. The last to arrive combines the lists.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import tilelang.language as T

from cann_ops_tilelang._cuda import tiles
from cann_ops_tilelang._cuda.primitives import (
    NAN,
    Buffer,
    Expr,
    lane_index,
    materialize,
    warp_index,
    warp_prefix_sum,
)
from cann_ops_tilelang._cuda.topk.shapes import SPLIT_HEADER, WARP_COLUMNS
from cann_ops_tilelang._cuda.topk.shortlist import await_all_fetches


@dataclass(frozen=True)
class Split:
    """This CTA's place among the CTAs of one row."""

    index: Expr
    count: Expr  # at most 32
    lists: Buffer  # [lists, `SPLIT_HEADER` and each field's capacity]
    first_list: Expr  # that of the row's first split
    counters: Buffer
    counter: tuple[Expr, Expr]  # the index of the row's counter, which starts at zero


@dataclass(frozen=True)
class Entries:
    """A shortlist in shared memory. Its first field is what it was filtered by, in FP32."""

    fields: Sequence[tuple[Buffer, int]]  # each a buffer of words, and the place of entry 0 in it
    capacity: int
    least: int  # the entries that a whole row must have
    threads: int


@T.macro
def take_columns(split: Split, begin: T.Ref, end: T.Ref) -> None:
    """Narrow `[begin, end)` from the columns of the row to those of this split."""
    size = materialize(T.ceildiv(T.truncdiv(end, split.count) + 1, WARP_COLUMNS) * WARP_COLUMNS)
    begin = T.clamp(split.index * size, begin, end)
    end = T.min((split.index + 1) * size, end)


@T.macro
def write_list(shortlist: Entries, split: Split, length: Expr, usable: Expr) -> Expr:
    """Write this split's shortlist to global memory. Returns whether this CTA is the last to.

    The list is padded with NaN to whole sectors, as L2 would fetch the rest of a partial one. One
    that is not `usable` gets a length that `combine` will refuse.
    """
    own, arrived = T.alloc_var(T.int32), T.alloc_var(T.int32)
    thread = T.get_thread_binding()
    own_list = materialize(split.first_list + split.index)
    if thread < 7 and length + thread < shortlist.capacity:
        words, first = shortlist.fields[0]
        words[first + length + thread] = T.reinterpret(NAN, T.int32)
    T.sync_threads()
    own = thread
    while own // 2 * 8 < length:
        vector = own
        for field, (source, start) in enumerate(shortlist.fields):
            first_word = SPLIT_HEADER + field * shortlist.capacity
            for i in T.vectorized(4):
                split.lists[own_list, first_word + vector * 4 + i] = source[start + vector * 4 + i]
        own += shortlist.threads
    if thread < 8:
        split.lists[own_list, thread] = T.Select(usable, length, shortlist.capacity + 1)
    T.sync_threads()
    arrived = 0
    if thread == 0:
        arrived = T.atomic_add(split.counters[split.counter], 1, "acq_rel", return_prev=True)
    return materialize(T.syncthreads_or(arrived == split.count - 1) != 0)


@T.macro
def combine(shortlist: Entries, split: Split, length: T.Ref) -> None:
    """Load the lists of all splits, as if this CTA had filtered the whole row.

    If together they are too short, or do not fit, `length` is 0.
    """
    other, vector = T.alloc_var(T.int32), T.alloc_var(T.int32)
    lane, warp = lane_index(), warp_index()
    count = materialize(
        T.if_then_else(lane < split.count, split.lists[split.first_list + lane, 0], 0)
    )
    vectors = materialize(T.ceildiv(count, 4))
    prefix = warp_prefix_sum(vectors)
    padded_total = materialize(4 * T.shfl_sync(prefix, 31))
    total = materialize(T.warp_reduce_sum(count))
    length = 0
    if total >= shortlist.least and padded_total <= shortlist.capacity:
        other = warp
        while other < split.count:
            other_list = materialize(split.first_list + other)
            size = materialize(T.shfl_sync(vectors, other))
            first = materialize(T.shfl_sync(prefix, other) - size)
            vector = lane
            while vector < size:
                for field, (target, start) in enumerate(shortlist.fields):
                    index = other_list, SPLIT_HEADER + field * shortlist.capacity + vector * 4
                    entry = (start + (first + vector) * 4,)
                    tiles.fetch_elements(split.lists, index, target, entry, 4, None)
                vector += 32
            other += shortlist.threads // 32
        await_all_fetches()
        length = padded_total  # noqa: F841, a reference
