"""Divides a round's runs among the CTAs of `score_runs`, in equal shares of their cost.

The runs lie end to end on one axis of cost. A CTA takes the tiles that begin in its share, so one
long request is spread over all SMs, and many short ones are dealt out whole.
"""

from dataclasses import dataclass

import tilelang.language as T

from cann_ops_tilelang._cuda.primitives import Buffer, Expr, materialize, popcount, warp_prefix_sum
from cann_ops_tilelang.attention.hisa.cuda import row_table
from cann_ops_tilelang.attention.hisa.cuda.row_table import Round, Rounds, line
from cann_ops_tilelang.attention.hisa.cuda.shapes import BAND_ROWS

_FIELDS = (
    row_table.COST_BEFORE,
    row_table.TILES,
    row_table.RUN_ROWS,
    row_table.ORIGIN,
    row_table.SCATTERED,
)


@dataclass(frozen=True)
class Share:
    table: Buffer
    rounds: Rounds
    round: Round
    band_ends: Buffer  # the cost up to the end of this lane's band
    found: Buffer
    cursor: Buffer  # where the rest of the share begins, and where it ends

    @property
    def remains(self) -> Expr:
        return self.cursor[0] < self.cursor[1]


@dataclass(frozen=True)
class Piece:
    """Some tiles of one run."""

    first_row: Expr
    rows: Expr
    origin: Expr
    scattered: Expr
    first_tile: Expr
    end_tile: Expr


@T.macro
def take(table: Buffer, rounds: Rounds, cta: Expr, ctas: Expr) -> Share:
    band_ends = T.alloc_local((1,), T.int32)
    found = T.alloc_shared((len(_FIELDS) + 1,), T.int32)
    cursor = T.alloc_local((2,), T.int32)
    costs = row_table.load_bands(table, rounds, row_table.BAND_COST)
    current = row_table.load_round(table, rounds)
    band_ends[0] = warp_prefix_sum(costs)
    for i, row in enumerate((current.first, current.end)):
        cursor[i] = T.shfl_sync(band_ends[0], 31)
        if row < rounds.rows:
            cursor[i] = _band_start(band_ends, row // BAND_ROWS)
            if row > 0:
                cursor[i] += table[line(rounds.stage, row_table.COST_BEFORE), row]
    size = materialize(T.truncdiv(cursor[1] - cursor[0] + ctas - 1, ctas))
    cursor[0] += cta * size
    cursor[1] = T.min(cursor[0] + size, cursor[1])
    return Share(table, rounds, current, band_ends, found, cursor)


@T.macro
def _band_start(band_ends: Buffer, band: Expr) -> Expr:
    previous = materialize(T.shfl_sync(band_ends[0], T.max(band - 1, 0)))
    return materialize(T.Select(band > 0, previous, 0))


@T.macro
def next_piece(share: Share, step_rows: int) -> Piece:
    """The whole CTA calls this, and meets at a barrier. Another must come before the next call."""
    fields = T.alloc_local((len(_FIELDS),), T.int32)
    band = materialize(popcount(T.cast(T.ballot(share.band_ends[0] <= share.cursor[0]), T.uint32)))
    band_start = _band_start(share.band_ends, band)
    begin, end = (
        materialize(share.cursor[0] - band_start),
        materialize(share.cursor[1] - band_start),
    )
    row = materialize(band * BAND_ROWS + T.get_thread_binding())
    if T.get_thread_binding() < BAND_ROWS and row < share.rounds.rows:
        for i, field in enumerate(_FIELDS):
            fields[i] = share.table[line(share.rounds.stage, field), row]
        if fields[0] <= begin and begin < fields[0] + row_table.run_cost(
            fields[1], fields[2], step_rows
        ):
            for i in T.unroll(len(_FIELDS)):
                share.found[i] = fields[i]
            share.found[len(_FIELDS)] = row
    T.sync_threads()

    before, count, rows, origin, scattered, row = (
        materialize(share.found[i]) for i in range(len(_FIELDS) + 1)
    )
    cost = materialize(row_table.tile_cost(rows, step_rows))
    start = materialize(before + row_table.RUN_START_COST)
    first_tile = materialize(T.truncdiv(T.max(begin - start, 0) + cost - 1, cost))
    end_tile = materialize(T.min(T.truncdiv(T.max(end - start, 0) + cost - 1, cost), count))
    share.cursor[0] = band_start + start + count * cost
    return Piece(row, rows, origin, scattered != 0, first_tile, end_tile)
