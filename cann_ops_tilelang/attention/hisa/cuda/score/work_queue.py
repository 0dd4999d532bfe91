"""The work of `lists`: for each block, a list of the rows that kept it.

Every `queue_rows` rows of a chunk have a *queue* of their own, whose lists are divided into *work
items* of up to `item_rows` entries. `route` fills the queues. The scorer's teams then draw tickets
for the work items, queue after queue, so that one queue's queries stay in L2. Atomics decide the
order inside a list and among the work items; no score depends on either.
"""

from dataclasses import dataclass

import tilelang.language as T

from cann_ops_tilelang._cuda.primitives import (
    Buffer,
    Expr,
    bits_below,
    highest_bit,
    lane_index,
    materialize,
    popcount,
)
from cann_ops_tilelang.attention.hisa.cuda.shapes import COUNTER_HEADER, COUNTER_STRIDE

# Long work items load their keys less often, but would leave SMs idle at the end of a launch. So
# the last ones, a few for each team, are split, and each split has a ticket of its own.
_SPLIT_ITEMS_PER_TEAM = 2
_SPLITS, _MIN_SPLIT_ROWS = 4, 8

# The counters in a queue's header, and the fields of each list after it.
_TICKET, _ITEM_COUNT = 0, COUNTER_HEADER // 2
_LENGTH, _FIRST_ENTRY, _BASE = range(3)


@dataclass(frozen=True)
class Queues:
    """Both tensors have a row for each queue.

    A row of `counters` starts at zero. A row of `entries` holds the lists, in `regions` regions of
    `queue_rows` entries, and then an entry for each work item.
    """

    counters: Buffer
    entries: Buffer
    queue_rows: Expr
    item_rows: Expr
    regions: Expr

    def item_entry(self, item: Expr) -> Expr:
        return self.regions * self.queue_rows + item

    def item_count(self, queue: Expr) -> Expr:
        return self.counters[queue, _ITEM_COUNT]

    def counter(self, list_number: Expr, field: int) -> Expr:
        return COUNTER_HEADER + list_number * COUNTER_STRIDE + field


@dataclass(frozen=True)
class List:
    """One block's list in a queue. `base` names the block's keys, as `Keys` takes them."""

    number: Expr
    first_entry: Expr
    base: Expr


@dataclass(frozen=True)
class WorkItem:
    """`count` entries of one list. For a split of a short work item, it may be 0 or negative."""

    queue: Expr
    base: Expr
    first_entry: Expr
    count: Expr


# A list's entry is a row and the block's index among the row's blocks, which are at most 1,024.
# A work item's entry is a list and the item's number in that list.
def _pack(high: Expr, low: Expr) -> Expr:
    return high << 10 | low


def _unpack(packed: Expr) -> tuple[Expr, Expr]:
    return packed >> 10, packed & 0x3FF


@T.macro
def append(queues: Queues, queue: Expr, target: List, row: Expr, index: Expr) -> None:
    """List `row` under its `index`-th block, or nowhere if the list's number is negative.

    A whole warp calls this, with rows of one queue. They often want the same list, and then one
    atomic serves them all.
    """
    before = T.alloc_var(T.int32, init=0)
    lane = lane_index()
    peers = T.match_any_sync(target.number)
    leader = highest_bit(peers)
    if target.number >= 0 and lane == leader:
        before = T.atomic_add(
            queues.counters[queue, queues.counter(target.number, _LENGTH)],
            popcount(peers),
            return_prev=True,
        )
    position = T.shfl_sync(before, leader) + popcount(peers & bits_below(lane))
    if target.number >= 0:
        queues.entries[queue, target.first_entry + position] = _pack(row, index)
        # The first row of a work item adds it to the queue, and the first of a list describes it.
        number = materialize(T.truncdiv(position, queues.item_rows))
        if position == number * queues.item_rows:
            item = T.atomic_add(queues.item_count(queue), 1, return_prev=True)
            queues.entries[queue, queues.item_entry(item)] = _pack(target.number, number)
        if position == 0:
            queues.counters[queue, queues.counter(target.number, _FIRST_ENTRY)] = target.first_entry
            queues.counters[queue, queues.counter(target.number, _BASE)] = target.base


@T.macro
def count_items(queues: Queues) -> Expr:
    total = T.alloc_var(T.int32, init=0)
    for queue in T.serial(queues.entries.shape[0]):
        total += queues.item_count(queue)
    return total


def count_tickets(items: Expr, teams: Expr) -> Expr:
    return items + _split_items(items, teams) * (_SPLITS - 1)


def _split_items(items: Expr, teams: Expr) -> Expr:
    return T.min(items, _SPLIT_ITEMS_PER_TEAM * teams)


def draw_ticket(queues: Queues, teams: Expr) -> Expr:
    """A team's first ticket is its own index. It draws the later ones."""
    return teams + T.atomic_add(queues.counters[0, _TICKET], 1, return_prev=True)


@T.macro
def item_of(queues: Queues, ticket: Expr, items: Expr, teams: Expr) -> WorkItem:
    item = T.alloc_var(T.int32)
    queue = T.alloc_var(T.int32)
    split_items = materialize(_split_items(items, teams))
    # Negative for a work item that is handed out whole.
    split_ticket = materialize(ticket - (items - split_items))
    # Every first split goes before any second one, so that the empty splits come last.
    split = materialize(T.truncdiv(T.max(split_ticket, 0), split_items))
    item = ticket - split * split_items
    queue = 0
    while item >= queues.item_count(queue):
        item -= queues.item_count(queue)
        queue += 1
    packed = queues.entries[queue, queues.item_entry(item)]
    list_number, number = _unpack(packed)
    length, first_entry, base = (
        materialize(queues.counters[queue, queues.counter(list_number, field)])
        for field in (_LENGTH, _FIRST_ENTRY, _BASE)
    )
    before = materialize(number * queues.item_rows)
    count = materialize(T.min(length - before, queues.item_rows))
    # An even number of rows fills the stages of the scorer's ring.
    split_rows = T.max(2 * T.ceildiv(count, 2 * _SPLITS), _MIN_SPLIT_ROWS)
    size = materialize(T.Select(split_ticket < 0, count, split_rows))
    first = materialize(first_entry + before + split * size)
    return WorkItem(materialize(queue), base, first, materialize(T.min(count - split * size, size)))


@T.macro
def read_entry(queues: Queues, item: WorkItem, number: Expr) -> tuple[Expr, Expr]:
    """A row, and the index of the item's block among that row's. Past the end, the last repeats."""
    entry = queues.entries[
        item.queue, materialize(item.first_entry + T.min(number, item.count - 1))
    ]
    return _unpack(entry)
