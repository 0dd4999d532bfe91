"""What `plan_rows` works out about a chunk's rows, and every later kernel reads.

The table has a line for each field and a column for each row. Only `plan_rows` knows of sequences
and requests: to the others, a row is a window on a grid of blocks.

A *run* is some neighbouring rows that score the same tiles of keys. Its first row describes it. A
*band* is the rows of one CTA of `plan_rows`, within which the runs' costs are summed.
"""

from dataclasses import dataclass

import tilelang.language as T

from cann_ops_tilelang._cuda.primitives import Buffer, Expr, materialize
from cann_ops_tilelang.attention.hisa.cuda.shapes import (
    BAND_ROWS,
    MAX_BANDS,
    ROW_FIELDS,
    STAGE_FIELDS,
    TILE,
)

# The window, moved down by `SHIFT` so that its sequence begins on the grid. `SOURCE` is the
# sequence or the request. `LISTED_FROM` is negative unless the row goes on the scorer's lists.
START, END, SHIFT, SOURCE, LISTED_FROM = range(ROW_FIELDS)
# For each stage. `ORIGIN` is the run's first key, or with pages its request. A `SCATTERED` run is
# one row, which scores the blocks that it chose.
COST_BEFORE, TILES, RUN_ROWS, ORIGIN, SCATTERED, BAND_COST, BAND_TILES = range(STAGE_FIELDS)

# Memory brings an SM a tile in the time that three steps take to score it.
_FEWEST_STEPS = 3
# To drain one run and begin the next takes as long as this many steps.
RUN_START_COST = 12


def line(stage: Expr, field: int) -> Expr:
    return ROW_FIELDS + stage * STAGE_FIELDS + field


def tile_cost(run_rows: Expr, step_rows: int) -> Expr:
    return T.max(T.ceildiv(run_rows, step_rows), _FEWEST_STEPS)


def run_cost(tiles: Expr, run_rows: Expr, step_rows: int) -> Expr:
    return T.Select(tiles > 0, RUN_START_COST + tiles * tile_cost(run_rows, step_rows), 0)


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
    """How to cut a chunk into rounds: consecutive arguments of the kernels that take one.

    The host launches as many as the widest possible rows would need. The real ones set the pitch,
    so short rows fill the first rounds and leave the others empty.
    """

    rows: Expr
    stage: Expr
    number: Expr
    room: Expr  # in tiles
    least_pitch: Expr  # in tiles
    run_rows: Expr  # no run crosses a multiple of this


@T.macro
def load_bands(table: Buffer, rounds: Rounds, field: int) -> Expr:
    """A band's figure in each lane, or 0."""
    assert MAX_BANDS == 32
    lane = T.get_thread_binding() % 32
    exists = lane * BAND_ROWS < rounds.rows
    return materialize(T.if_then_else(exists, table[line(rounds.stage, field), lane], 0))


@T.macro
def load_round(table: Buffer, rounds: Rounds) -> Round:
    widest = T.warp_reduce_max(load_bands(table, rounds, BAND_TILES))
    pitch = materialize(T.max(widest, rounds.least_pitch))
    runs = T.truncdiv(rounds.room, pitch * rounds.run_rows)
    count = materialize(T.min(runs * rounds.run_rows, rounds.rows))
    first = materialize(T.min(rounds.number * count, rounds.rows))
    return Round(first, materialize(T.min(first + count, rounds.rows)), materialize(pitch * TILE))
