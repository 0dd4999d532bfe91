"""What `plan_rows` works out about a chunk's rows, and every later kernel reads.

`table[line, row]` has a line for each field. Only `plan_rows` knows of sequences and requests: to
the others, a row is a window on a grid of blocks.

A *row group* is some neighbouring rows that score the same tiles of keys. Its first row describes
it. A *segment* is the rows of one CTA of `plan_rows`, within which the groups' costs are summed.
"""

from dataclasses import dataclass

import tilelang.language as T

from cann_ops_tilelang._cuda.primitives import Buffer, Expr, lane_index, materialize
from cann_ops_tilelang.attention.hisa.cuda.shapes import (
    MAX_SEGMENTS,
    ROW_FIELDS,
    SEGMENT_ROWS,
    STAGE_FIELDS,
    TILE,
)

# START, END: the window, moved down by SHIFT so that its sequence begins on the grid of blocks.
# SOURCE: the sequence or the request.
# LISTED_FROM: negative unless the row is scored key-major, from the lists of `score.work_queue`.
#     With pages it is then the first row of its request in this chunk, and otherwise 0.
#     With `candidate_topk` it is negative unless the row is left to the filter, which sweeps the
#     keys once for the rows that have the same value.
START, END, SHIFT, SOURCE, LISTED_FROM = range(ROW_FIELDS)

# Each of the two stages has these fields.
# COST_BEFORE: the cost of the earlier row groups of the segment.
# TILES, GROUP_ROWS: the size of the row group that begins at this row. Other rows have no tiles.
# ORIGIN: the group's first key, or with pages its request.
# SCATTERED: the group is a single row, which scores the blocks that it chose.
# SEGMENT_COST, SEGMENT_TILES: by segment and not by row, its total cost and its longest row.
COST_BEFORE, TILES, GROUP_ROWS, ORIGIN, SCATTERED, SEGMENT_COST, SEGMENT_TILES = range(STAGE_FIELDS)

# Costs are counted in steps of the scorer. Memory brings an SM a tile in the time of three.
_MIN_TILE_COST = 3
# To drain one row group and begin the next takes as long as this many steps.
GROUP_START_COST = 12


def line(stage: Expr, field: int) -> Expr:
    return ROW_FIELDS + stage * STAGE_FIELDS + field


def tile_cost(group_rows: Expr, step_rows: int) -> Expr:
    return T.max(T.ceildiv(group_rows, step_rows), _MIN_TILE_COST)


def group_cost(tiles: Expr, group_rows: Expr, step_rows: int) -> Expr:
    return T.Select(tiles > 0, GROUP_START_COST + tiles * tile_cost(group_rows, step_rows), 0)


@dataclass(frozen=True)
class Round:
    """The rows whose scores are in the workspace together, `pitch` apart."""

    first: Expr
    end: Expr
    pitch: Expr

    def offset(self, row: Expr) -> Expr:
        return (row - self.first) * self.pitch


@dataclass(frozen=True)
class Rounds:
    """How a chunk is divided into rounds, whose scores fit the workspace, and which one this is.

    The host does not know the windows, and launches as many rounds as the stage's longest possible
    rows would need. The real ones set the pitch, so shorter rows fill the first rounds and leave
    the others empty. The long stage has no such bound, and gets its rounds from `long_rounds`.
    """

    rows: Expr
    stage: Expr
    index: Expr
    capacity: Expr  # of the workspace, in tiles of scores
    min_pitch: Expr  # in tiles
    group_rows: Expr  # no row group crosses a multiple of this


@dataclass(frozen=True)
class Share:
    """One of `count` equal parts of a round's work."""

    index: Expr
    count: Expr
    round: Round | None = None  # None for the one that `load_round` gives


@T.macro
def load_segments(table: Buffer, rounds: Rounds, field: int) -> Expr:
    """Lane `i` gets the `field` of segment `i`, or 0."""
    assert MAX_SEGMENTS == 32
    lane = lane_index()
    exists = lane * SEGMENT_ROWS < rounds.rows
    return materialize(T.if_then_else(exists, table[line(rounds.stage, field), lane], 0))


@T.macro
def load_round(table: Buffer, rounds: Rounds) -> Round:
    widest = T.warp_reduce_max(load_segments(table, rounds, SEGMENT_TILES))
    pitch = materialize(T.max(widest, rounds.min_pitch))
    groups = T.truncdiv(rounds.capacity, pitch * rounds.group_rows)
    count = materialize(T.min(groups * rounds.group_rows, rounds.rows))
    first = materialize(T.min(rounds.index * count, rounds.rows))
    return Round(first, materialize(T.min(first + count, rounds.rows)), materialize(pitch * TILE))
