"""The scorer's work: for each tile of keys, a list of the rows that need it.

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
    pinned,
    popcount,
)
from cann_ops_tilelang.attention.hisa.cuda.plan import (
    COUNTER_HEADER,
    COUNTER_STRIDE,
)

# Long pieces load their keys less often, but would leave SMs idle at the end of a launch. So the
# last pieces, a few for each team, are handed out in parts.
_SPLIT_PIECES_PER_TEAM = 2
_PARTS = 4

_TICKET, _PIECE_COUNT = 0, COUNTER_HEADER // 2


@dataclass(frozen=True)
class Queue:
    """The last arguments of the kernels that fill the queue, and of the scorer.

    `counters` is `[2, groups, counters]`, and starts at zero. Stages use its halves in turn,
    each clearing the other. `slots` is `[groups, Plan.slots]`: the lists, then the pieces.
    """

    counters: Buffer
    slots: Buffer
    group_rows: Expr
    piece_rows: Expr
    half: Expr
    tiles: Expr

    def entry_slot(self, tile: Expr, place: Expr) -> Expr:
        return tile * self.group_rows + place

    def piece_slot(self, piece: Expr) -> Expr:
        return self.tiles * self.group_rows + piece

    def piece_count(self, group: Expr) -> Expr:
        return self.counters[self.half, group, _PIECE_COUNT]

    def length(self, group: Expr, tile: Expr) -> Expr:
        return self.counters[self.half, group, COUNTER_HEADER + tile * COUNTER_STRIDE]


@dataclass(frozen=True)
class Task:
    """`count` entries of one tile's list. A part of a short piece may have none."""

    group: Expr
    tile: Expr
    first_slot: Expr
    count: Expr


# An entry is a row and the tile's index among the row's tiles, of which there are at most 4,096.
# A piece is a tile and the piece's number in that tile's list.
def _pack(high: Expr, low: Expr) -> Expr:
    return high << 12 | low


def _unpack(packed: Expr) -> tuple[Expr, Expr]:
    return packed >> 12, packed & 0xFFF


@T.macro
def clear_other_half(queue: Queue, thread: Expr, threads: Expr) -> None:
    _, groups, width = queue.counters.shape
    flat = T.reshape(queue.counters, (2, groups * width))
    counter = T.alloc_var(T.int32)
    counter = thread * COUNTER_STRIDE
    while counter < groups * width:
        flat[1 - queue.half, counter] = 0
        counter += threads * COUNTER_STRIDE


@T.macro
def append(queue: Queue, row: Expr, tile: Expr, index: Expr) -> None:
    """List `row` under `tile`, which is the row's `index`-th, or nowhere if `tile` is negative.

    A whole warp calls this, with rows of one group. They often want the same tile, and then one
    atomic serves them all.
    """
    base = T.alloc_var(T.int32, init=0)
    lane = T.get_thread_binding() % 32
    group = pinned(T.truncdiv(row, queue.group_rows))
    peers = T.match_any_sync(tile)
    leader = highest_bit(peers)
    if tile >= 0 and lane == leader:
        base = T.atomic_add(queue.length(group, tile), popcount(peers), return_prev=True)
    place = T.shfl_sync(base, leader) + popcount(peers & bits_below(lane))
    if tile >= 0:
        queue.slots[group, queue.entry_slot(tile, place)] = _pack(row, index)
        number = pinned(T.truncdiv(place, queue.piece_rows))
        if place == number * queue.piece_rows:
            piece = T.atomic_add(queue.piece_count(group), 1, return_prev=True)
            queue.slots[group, queue.piece_slot(piece)] = _pack(tile, number)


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
    return teams + T.atomic_add(queue.counters[queue.half, 0, _TICKET], 1, return_prev=True)


@T.macro
def redeem(queue: Queue, ticket: Expr, pieces: Expr, teams: Expr) -> Task:
    piece = T.alloc_var(T.int32)
    group = T.alloc_var(T.int32)
    split = pinned(_split_pieces(pieces, teams))
    late = pinned(ticket - (pieces - split))
    # Every first part goes before any second one, so that the empty parts come last.
    part = pinned(T.truncdiv(T.max(late, 0), split))
    size = pinned(T.Select(late < 0, queue.piece_rows, queue.piece_rows // _PARTS))
    piece = ticket - part * split
    group = 0
    while piece >= queue.piece_count(group):
        piece -= queue.piece_count(group)
        group += 1
    packed = queue.slots[group, queue.piece_slot(piece)]
    tile, number = _unpack(packed)
    place = pinned(number * queue.piece_rows + part * size)
    count = pinned(T.min(queue.length(group, tile) - place, size))
    return Task(pinned(group), pinned(tile), pinned(queue.entry_slot(tile, place)), count)


@T.macro
def read_entry(queue: Queue, task: Task, number: Expr) -> tuple[Expr, Expr]:
    """A row, and the index of the task's tile among that row's. Past the end, the last repeats."""
    entry = queue.slots[task.group, pinned(task.first_slot + T.min(number, task.count - 1))]
    return _unpack(entry)
