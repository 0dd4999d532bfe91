"""Divides the row groups of a round among the CTAs of the query-major scorer, as Stream-K does.

The row groups lie end to end on one axis of cost, of which every CTA is assigned an equal range:

    row groups   |start  tile  tile  tile  tile  tile  tile|start  tile|start  tile|
    CTAs         |       0       |       1       |       2       |        3        |

A CTA takes the tiles that begin in its range. So one long request is spread over all SMs, and many
short ones are dealt out whole.
"""

from dataclasses import dataclass

import tilelang.language as T

from cann_ops_tilelang._cuda.primitives import Buffer, Expr, materialize, popcount, warp_prefix_sum
from cann_ops_tilelang.attention.hisa.cuda import row_table
from cann_ops_tilelang.attention.hisa.cuda.row_table import Round, Rounds, Share, line
from cann_ops_tilelang.attention.hisa.cuda.shapes import SEGMENT_ROWS

_FIELDS = (
    row_table.COST_BEFORE,
    row_table.TILES,
    row_table.GROUP_ROWS,
    row_table.ORIGIN,
    row_table.SCATTERED,
)
_COST_BEFORE, _TILES, _GROUP_ROWS = range(3)  # their indices in `_FIELDS`


@dataclass(frozen=True)
class Assignment:
    """One CTA's range of the axis of cost."""

    table: Buffer
    rounds: Rounds
    round: Round
    segment_ends: Buffer  # in lane `i`, the cost up to the end of segment `i`
    found: Buffer  # shared: the `_FIELDS` and the first row of the next row group
    cursor: Buffer  # where the rest of the range begins, and where it ends

    @property
    def has_work(self) -> Expr:
        return self.cursor[0] < self.cursor[1]


@dataclass(frozen=True)
class WorkItem:
    """Some consecutive tiles of one row group."""

    first_row: Expr
    rows: Expr
    origin: Expr
    scattered: Expr
    first_tile: Expr
    end_tile: Expr
    tiles: Expr  # of the whole row group


@T.macro
def assign(table: Buffer, rounds: Rounds, share: Share) -> Assignment:
    segment_ends = T.alloc_local((1,), T.int32)
    found = T.alloc_shared((len(_FIELDS) + 1,), T.int32)
    cursor = T.alloc_local((2,), T.int32)
    costs = row_table.load_segments(table, rounds, row_table.SEGMENT_COST)
    current = row_table.load_round(table, rounds) if share.round is None else share.round
    segment_ends[0] = warp_prefix_sum(costs)
    # First the range of the whole round, and then this CTA's part of it.
    for i, row in enumerate((current.first, current.end)):
        cursor[i] = T.shfl_sync(segment_ends[0], 31)
        if row < rounds.rows:
            cursor[i] = _segment_start(segment_ends, row // SEGMENT_ROWS)
            if row > 0:
                cursor[i] += table[line(rounds.stage, row_table.COST_BEFORE), row]
    size = materialize(T.truncdiv(cursor[1] - cursor[0] + share.count - 1, share.count))
    cursor[0] += share.index * size
    cursor[1] = T.min(cursor[0] + size, cursor[1])
    return Assignment(table, rounds, current, segment_ends, found, cursor)


@T.macro
def _segment_start(segment_ends: Buffer, segment: Expr) -> Expr:
    previous = materialize(T.shfl_sync(segment_ends[0], T.max(segment - 1, 0)))
    return materialize(T.Select(segment > 0, previous, 0))


@T.macro
def next_item(work: Assignment, step_rows: int) -> WorkItem:
    """The whole CTA calls this, and meets at a barrier. Another must come before the next call."""
    fields = T.alloc_local((len(_FIELDS),), T.int32)
    segment = materialize(
        popcount(T.cast(T.ballot(work.segment_ends[0] <= work.cursor[0]), T.uint32))
    )
    segment_start = _segment_start(work.segment_ends, segment)
    begin, end = (
        materialize(work.cursor[0] - segment_start),
        materialize(work.cursor[1] - segment_start),
    )
    # Each thread looks at one row of the segment. The one whose row group holds `begin` tells all.
    row = materialize(segment * SEGMENT_ROWS + T.get_thread_binding())
    if T.get_thread_binding() < SEGMENT_ROWS and row < work.rounds.rows:
        for i, field in enumerate(_FIELDS):
            fields[i] = work.table[line(work.rounds.stage, field), row]
        if fields[_COST_BEFORE] <= begin and begin < fields[_COST_BEFORE] + row_table.group_cost(
            fields[_TILES], fields[_GROUP_ROWS], step_rows
        ):
            for i in T.unroll(len(_FIELDS)):
                work.found[i] = fields[i]
            work.found[len(_FIELDS)] = row
    T.sync_threads()

    cost_before, tiles, rows, origin, scattered, row = (
        materialize(work.found[i]) for i in range(len(_FIELDS) + 1)
    )
    cost = materialize(row_table.tile_cost(rows, step_rows))
    start = materialize(cost_before + row_table.GROUP_START_COST)
    first_tile = materialize(T.truncdiv(T.max(begin - start, 0) + cost - 1, cost))
    end_tile = materialize(T.min(T.truncdiv(T.max(end - start, 0) + cost - 1, cost), tiles))
    work.cursor[0] = segment_start + start + tiles * cost
    return WorkItem(row, rows, origin, scattered != 0, first_tile, end_tile, tiles)
