"""The key-major scorer's work: for each block, a list of the rows that kept it.

Rows are listed in *groups*, and a group's lists are cut into *pieces*. `route` fills the queue,
and the scorer's teams draw tickets for its pieces, group after group. Atomics decide the order
inside a list and among the pieces; no score depends on either.
"""

from dataclasses import dataclass

import tilelang.language as T

from cann_ops_tilelang._cuda.primitives import (
    Buffer,
    Expr,
    bits_below,
    highest_bit,
    materialize,
    popcount,
)
from cann_ops_tilelang.attention.hisa.cuda.shapes import (
    COUNTER_HEADER,
    COUNTER_STRIDE,
)

# Long pieces load their keys less often, but would leave SMs idle at the end of a launch. So the
# last pieces, a few for each team, are handed out in parts.
_SPLIT_PIECES_PER_TEAM = 2
_PARTS, _FEWEST_PART_ROWS = 4, 8

_TICKET, _PIECE_COUNT = 0, COUNTER_HEADER // 2
_LENGTH, _FIRST_SLOT, _BASE = range(3)


@dataclass(frozen=True)
class Queue:
    """The last arguments of the kernel that fills the queue, and of the scorer.

    `counters` is `[groups, counters]`, and starts at zero. `slots` is `[groups, Plan.slots]`: the
    lists, in `columns` of `group_rows` slots, and then the pieces.
    """

    counters: Buffer
    slots: Buffer
    group_rows: Expr
    piece_rows: Expr
    columns: Expr

    def piece_slot(self, piece: Expr) -> Expr:
        return self.columns * self.group_rows + piece

    def piece_count(self, group: Expr) -> Expr:
        return self.counters[group, _PIECE_COUNT]

    def counter(self, number: Expr, field: int) -> Expr:
        return COUNTER_HEADER + number * COUNTER_STRIDE + field


@dataclass(frozen=True)
class List:
    """One block's list in a group. `base` names the block's keys, as `Keys` takes them."""

    number: Expr
    first_slot: Expr
    base: Expr


@dataclass(frozen=True)
class Task:
    """`count` entries of one list. A part of a short piece may have none."""

    group: Expr
    base: Expr
    first_slot: Expr
    count: Expr


# An entry is a row and the block's index among the row's blocks, of which there are at most 1,024.
# A piece is a list and the piece's number in that list.
def _pack(high: Expr, low: Expr) -> Expr:
    return high << 10 | low


def _unpack(packed: Expr) -> tuple[Expr, Expr]:
    return packed >> 10, packed & 0x3FF


@T.macro
def append(queue: Queue, group: Expr, target: List, row: Expr, index: Expr) -> None:
    """List `row` under its `index`-th block, or nowhere if the list's number is negative.

    A whole warp calls this, with rows of one group. They often want the same list, and then one
    atomic serves them all.
    """
    before = T.alloc_var(T.int32, init=0)
    lane = T.get_thread_binding() % 32
    peers = T.match_any_sync(target.number)
    leader = highest_bit(peers)
    if target.number >= 0 and lane == leader:
        before = T.atomic_add(
            queue.counters[group, queue.counter(target.number, _LENGTH)],
            popcount(peers),
            return_prev=True,
        )
    place = T.shfl_sync(before, leader) + popcount(peers & bits_below(lane))
    if target.number >= 0:
        queue.slots[group, target.first_slot + place] = _pack(row, index)
        number = materialize(T.truncdiv(place, queue.piece_rows))
        if place == number * queue.piece_rows:
            piece = T.atomic_add(queue.piece_count(group), 1, return_prev=True)
            queue.slots[group, queue.piece_slot(piece)] = _pack(target.number, number)
        if place == 0:
            queue.counters[group, queue.counter(target.number, _FIRST_SLOT)] = target.first_slot
            queue.counters[group, queue.counter(target.number, _BASE)] = target.base


@T.macro
def count_pieces(queue: Queue) -> Expr:
    total = T.alloc_var(T.int32, init=0)
    for group in T.serial(queue.slots.shape[0]):
        total += queue.piece_count(group)
    return total


def count_tickets(pieces: Expr, teams: Expr) -> Expr:
    return pieces + _split_pieces(pieces, teams) * (_PARTS - 1)


def _split_pieces(pieces: Expr, teams: Expr) -> Expr:
    return T.min(pieces, _SPLIT_PIECES_PER_TEAM * teams)


def draw_ticket(queue: Queue, teams: Expr) -> Expr:
    """A team's first ticket is its own index. It draws the later ones."""
    return teams + T.atomic_add(queue.counters[0, _TICKET], 1, return_prev=True)


@T.macro
def redeem(queue: Queue, ticket: Expr, pieces: Expr, teams: Expr) -> Task:
    piece = T.alloc_var(T.int32)
    group = T.alloc_var(T.int32)
    split = materialize(_split_pieces(pieces, teams))
    late = materialize(ticket - (pieces - split))
    # Every first part goes before any second one, so that the empty parts come last.
    part = materialize(T.truncdiv(T.max(late, 0), split))
    piece = ticket - part * split
    group = 0
    while piece >= queue.piece_count(group):
        piece -= queue.piece_count(group)
        group += 1
    packed = queue.slots[group, queue.piece_slot(piece)]
    target, number = _unpack(packed)
    length, first_slot, base = (
        materialize(queue.counters[group, queue.counter(target, field)])
        for field in (_LENGTH, _FIRST_SLOT, _BASE)
    )
    before = materialize(number * queue.piece_rows)
    count = materialize(T.min(length - before, queue.piece_rows))
    # An even number of rows fills the scorer's stages.
    part_rows = T.max(2 * T.ceildiv(count, 2 * _PARTS), _FEWEST_PART_ROWS)
    size = materialize(T.Select(late < 0, count, part_rows))
    first = materialize(first_slot + before + part * size)
    return Task(materialize(group), base, first, materialize(T.min(count - part * size, size)))


@T.macro
def read_entry(queue: Queue, task: Task, number: Expr) -> tuple[Expr, Expr]:
    """A row, and the index of the task's block among that row's. Past the end, the last repeats."""
    entry = queue.slots[task.group, materialize(task.first_slot + T.min(number, task.count - 1))]
    return _unpack(entry)
