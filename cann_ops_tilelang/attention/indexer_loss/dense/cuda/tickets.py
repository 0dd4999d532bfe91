"""The order in which CTAs take a chunk's work items, and what each must wait for.

Items are handed out by a ticket. A round has three phases, and the next round follows it:

    ticket   | masses  scores | row losses | queries' gradients  keys' gradients | masses ...
    an item  | a tile  a tile | 8 rows     | 2 heads of a group  a tile          |

An item starts once all those of the earlier phases are finished. Also, the row groups add to the
gradient of a tile of keys in their own order, which makes that sum the same in every run. Either
way a CTA waits only for earlier tickets, which running CTAs hold, so it can't deadlock.
"""

from dataclasses import dataclass

import tilelang.language as T

from cann_ops_tilelang._cuda import panels
from cann_ops_tilelang._cuda.panels import store_shared_unfenced
from cann_ops_tilelang._cuda.primitives import Buffer, Expr, materialize
from cann_ops_tilelang.attention.indexer_loss.dense.cuda.groups import (
    DRAWN,
    FINISHED,
    FIRST_TILE,
    GROUPS,
    HEIGHT,
    ROUND_END,
    ROUND_FIRST,
    TILES,
    TILES_BEFORE,
    Group,
)
from cann_ops_tilelang.attention.indexer_loss.dense.cuda.plan import (
    GROUP_ROWS,
    MAX_GROUPS,
    TABLE_LINES,
    THREADS,
)
from cann_ops_tilelang.attention.indexer_loss.dense.cuda.streams import uniform

MASSES, SCORES, ROW_LOSSES, QUERY_GRADIENTS, KEY_GRADIENTS, NOTHING = range(6)

ITEM_ROWS = THREADS // 32
_ROW_ITEMS = GROUP_ROWS // ITEM_ROWS
_TICKET, _GROUPS, _HEIGHT = _FIELDS = range(3)


@dataclass(frozen=True)
class Tickets:
    table: Buffer  # a copy in shared memory
    fields: Buffer  # likewise, to spare registers
    state: Buffer
    head_pairs: Expr  # 0 if the queries' gradients are not wanted
    key_items: Expr  # for each tile: 1, or 0 if the keys' gradient is not wanted

    def tiles_through(self, group: Expr) -> Expr:
        return self.table[TILES_BEFORE, group] + self.table[TILES, group]

    def count(self, groups: Expr, tiles: Expr) -> Expr:
        """The tickets of so many groups with so many tiles."""
        return groups * (_ROW_ITEMS + self.head_pairs) + tiles * (2 + self.key_items)


@dataclass(frozen=True)
class Item:
    kind: Expr
    group: Group
    number: Expr  # of its tile, its 8 rows or its pair of heads, within the group


@T.macro
def allocate(table: Buffer, state: Buffer, head_pairs: Expr, key_items: Expr) -> Tickets:
    copy = panels.table((TABLE_LINES, MAX_GROUPS), T.int32)
    fields, thread = panels.table((len(_FIELDS),), T.int32), T.get_thread_binding()
    for line in T.unroll(TABLE_LINES):
        store_shared_unfenced(copy, (line, thread), table[line, thread])
    if thread == 0:
        store_shared_unfenced(fields, (_GROUPS,), state[GROUPS])
        store_shared_unfenced(fields, (_HEIGHT,), state[HEIGHT])
    return Tickets(copy, fields, state, head_pairs, key_items)


@T.macro
def draw(tickets: Tickets) -> Item:
    """Take the next item, and wait until it may start. The whole CTA calls this."""
    table, thread = tickets.table, T.get_thread_binding()
    kind, index, number, first_strip = (T.alloc_var(T.int32) for _ in range(4))
    if thread == 0:
        drawn = T.atomic_add(tickets.state[DRAWN], 1, return_prev=True)
        store_shared_unfenced(tickets.fields, (_TICKET,), drawn)
    T.sync_threads()
    ticket, groups, height = (uniform(tickets.fields[field]) for field in _FIELDS)
    # Were the tickets dealt group by group, this group would have it. It is of the right round.
    is_past = tickets.count(thread + 1, tickets.tiles_through(thread)) <= ticket
    some_group = materialize(T.syncthreads_count(is_past))
    kind = NOTHING
    index = 0
    number = 0
    first_strip = 0
    if some_group < groups:
        first, end = (uniform(table[line, some_group]) for line in (ROUND_FIRST, ROUND_END))
        first_tile = uniform(table[TILES_BEFORE, first])
        tiles, members = uniform(tickets.tiles_through(end - 1) - first_tile), end - first
        number = ticket - tickets.count(first, first_tile)
        counts = tiles, tiles, members * _ROW_ITEMS, members * tickets.head_pairs
        kind = MASSES
        phase_start = T.alloc_var(T.int32)
        phase_start = ticket - number
        for passed, count in enumerate(counts):
            if materialize(kind == passed and number >= count):
                kind = passed + 1
                number -= count
                if passed + 1 in (ROW_LOSSES, QUERY_GRADIENTS):
                    phase_start = ticket - number

        if materialize(kind >= ROW_LOSSES and kind <= QUERY_GRADIENTS):
            per_group = materialize(T.Select(kind == ROW_LOSSES, _ROW_ITEMS, tickets.head_pairs))
            index = first + T.truncdiv(number, per_group)
            number -= (index - first) * per_group
        else:
            index = T.syncthreads_count(tickets.tiles_through(thread) <= first_tile + number)
            number += first_tile - table[TILES_BEFORE, index]
        first_strip = (table[TILES_BEFORE, index] - first_tile) * height
        _wait_for(tickets.state, FINISHED, phase_start)
    first_key_tile, own_tiles = (uniform(table[line, index]) for line in (FIRST_TILE, TILES))
    group = Group(uniform(index), height, first_key_tile, own_tiles, uniform(first_strip))
    return Item(uniform(kind), group, uniform(number))


@T.macro
def finish(tickets: Tickets) -> None:
    _publish(tickets.state, FINISHED)


@T.macro
def wait_for_earlier_groups(tickets: Tickets, turns: Buffer, group: Group, tile: Expr) -> None:
    """Until all that have this tile of keys have added to its gradient."""
    other, key_tile = T.get_thread_binding(), group.first_tile + tile
    past_first = materialize(key_tile - tickets.table[FIRST_TILE, other])
    has_tile = past_first >= 0 and past_first < tickets.table[TILES, other]
    _wait_for(turns, key_tile, materialize(T.syncthreads_count(other < group.index and has_tile)))


@T.macro
def admit_later_groups(turns: Buffer, group: Group, tile: Expr) -> None:
    _publish(turns, group.first_tile + tile)


@T.macro
def _wait_for(counters: Buffer, index: Expr, count: Expr) -> None:
    if T.get_thread_binding() == 0:
        while T.atomic_load(counters[index], "acquire") < count:
            T.call_extern("handle", "__nanosleep", 50)
    T.sync_threads()


@T.macro
def _publish(counters: Buffer, index: Expr) -> None:
    """Count up, once all that the CTA has written can be seen."""
    T.sync_threads()
    # Not thread 0, which meanwhile draws the next ticket.
    if T.get_thread_binding() == 32:
        # Without `return_prev`, TileLang drops the memory order of an atomic on integers.
        T.atomic_add(counters[index], 1, "release", return_prev=True)
