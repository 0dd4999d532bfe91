"""The rounds of the long rows, which the device lays out, and the order in which CTAs work on them.

A round is two *phases*, scoring and selecting, and a phase is one *share* for each CTA of the grid.
The shares are handed out in order, by a ticket:

    ticket    0 .. ctas - 1 | ctas .. 2 ctas - 1 | 2 ctas .. 3 ctas - 1 | ...
    phase     score round 0 | select round 0     | score round 1        | ...

A share starts once all shares of the earlier phases are finished. That acts as a barrier for the
grid, but a CTA waits only for tickets that running CTAs have drawn. So it can't deadlock, however
few of the CTAs are resident.
"""

from dataclasses import dataclass

import tilelang.language as T

from cann_ops_tilelang._cuda.primitives import (
    Buffer,
    Expr,
    lane_index,
    materialize,
    warp_index,
    warp_prefix_max,
)
from cann_ops_tilelang.attention.hisa.cuda import row_table
from cann_ops_tilelang.attention.hisa.cuda.row_table import Round, Rounds, Share, line
from cann_ops_tilelang.attention.hisa.cuda.shapes import COUNTER_STRIDE, SEGMENT_ROWS, TILE

_DRAWN, _FINISHED = (0, 0), (0, COUNTER_STRIDE)
_PHASE, _SHARE, _FIRST, _END, _PITCH = _FIELDS = range(5)


@dataclass(frozen=True)
class Tickets:
    table: Buffer
    rounds: Rounds  # its `index` and `min_pitch` have no meaning here
    ctas: Expr
    counters: Buffer  # of the tickets that are drawn and finished, which start at zero
    held: Buffer  # the `_FIELDS` of this CTA's ticket, in shared memory to spare registers

    @property
    def has_work(self) -> Expr:
        return self.held[_FIRST] < self.rounds.rows

    @property
    def scores(self) -> Expr:
        """Whether the ticket is for scoring. Otherwise it is for selecting."""
        return self.held[_PHASE] % 2 == 0


@T.macro
def allocate(table: Buffer, rounds: Rounds, ctas: Expr, counters: Buffer) -> Tickets:
    """The CTA begins after an empty round -1."""
    held = T.alloc_shared((32,), T.int32)  # 128 bytes, so that the buffers after it stay aligned
    thread = T.get_thread_binding()
    if thread < len(_FIELDS):
        held[thread] = T.Select(thread == _PHASE, -1, 0)
    T.sync_warp()
    return Tickets(table, rounds, ctas, counters, held)


@T.macro
def has_rows(tickets: Tickets) -> Expr:
    widest = row_table.load_segments(tickets.table, tickets.rounds, row_table.SEGMENT_TILES)
    return materialize(T.warp_reduce_max(widest) > 0)


@T.macro
def draw(tickets: Tickets) -> None:
    """Take the next share, and wait until it may start. The whole CTA calls this."""
    held, rows = tickets.held, tickets.rounds.rows
    ticket, number, first, end, pitch = (T.alloc_var(T.int32) for _ in range(5))
    if warp_index() == 0:
        ticket = 0
        if lane_index() == 0:
            ticket = T.atomic_add(tickets.counters[_DRAWN], 1, return_prev=True)
        ticket = T.shfl_sync(ticket, 0)
        phase = materialize(T.truncdiv(ticket, tickets.ctas))
        number = held[_PHASE] >> 1
        first = held[_FIRST]
        end = held[_END]
        pitch = held[_PITCH]
        while number < phase >> 1 and first < rows:
            _next_round(tickets, first, end, pitch)
            number += 1
        T.sync_warp()
        if lane_index() == 0:
            for field, value in enumerate(
                (phase, ticket - phase * tickets.ctas, first, end, pitch)
            ):
                held[field] = value
            if first < rows:
                while T.atomic_load(tickets.counters[_FINISHED], "acquire") < phase * tickets.ctas:
                    T.call_extern("handle", "__nanosleep", 50)
    T.sync_threads()


@T.macro
def finish(tickets: Tickets) -> None:
    """Publish what the whole CTA has written in its share."""
    T.sync_threads()
    if T.get_thread_binding() == 0:
        # Without `return_prev`, TileLang drops the memory order of an atomic on integers.
        T.atomic_add(tickets.counters[_FINISHED], 1, "release", return_prev=True)


@T.macro
def load_share(tickets: Tickets) -> Share:
    # The shuffles tell the compiler that these are uniform, and can live in uniform registers.
    index, first, end, pitch = (
        materialize(T.shfl_sync(tickets.held[field], 0)) for field in (_SHARE, _FIRST, _END, _PITCH)
    )
    return Share(index, tickets.ctas, Round(first, end, pitch))


@T.macro
def _next_round(tickets: Tickets, first: T.Ref, end: T.Ref, pitch: T.Ref) -> None:
    """From the first long row after the last round, as many rows as fit at the pitch they need.

    Lane `i` tries a round that ends in segment `i`. If no long row is left, `first` is `rows`.
    """
    rounds, ctas, lane = tickets.rounds, tickets.ctas, lane_index()
    widest = row_table.load_segments(tickets.table, rounds, row_table.SEGMENT_TILES)
    first = _first_long_row(tickets, widest, end)
    if materialize(first < rounds.rows):
        first &= -rounds.group_rows
        included = materialize(lane >= first // SEGMENT_ROWS)
        tiles = warp_prefix_max(T.Select(included, widest, 0))
        fitting = materialize(T.truncdiv(rounds.capacity, T.max(tiles, 1)))
        # A CTA selects from a row at a time, so the rows should make whole waves.
        in_waves = T.Select(fitting > ctas, fitting - T.truncmod(fitting, ctas), fitting)
        count = T.max(in_waves & -rounds.group_rows, rounds.group_rows)
        own_end = materialize(T.min(T.min(first + count, rounds.rows), (lane + 1) * SEGMENT_ROWS))
        reached = materialize(included and own_end > lane * SEGMENT_ROWS)
        end = T.warp_reduce_max(T.Select(reached, own_end, 0))
        pitch = T.warp_reduce_max(T.Select(reached, tiles, 0)) * TILE  # noqa: F841, a reference


@T.macro
def _first_long_row(tickets: Tickets, widest: Expr, begin: Expr) -> Expr:
    """From row `begin` on. Lane `i` has the tiles of the `widest` row of segment `i`."""
    rounds = tickets.rounds
    found, segment = T.alloc_var(T.int32), T.alloc_var(T.int32)
    found = rounds.rows
    segment = begin // SEGMENT_ROWS
    while found == rounds.rows and segment * SEGMENT_ROWS < rounds.rows:
        if materialize(T.shfl_sync(widest, segment)) > 0:
            for sweep in T.unroll(SEGMENT_ROWS // 32):
                row = materialize(segment * SEGMENT_ROWS + sweep * 32 + lane_index())
                tiles = materialize(tickets.table[line(rounds.stage, row_table.TILES), row])
                found = T.min(found, T.Select(tiles > 0 and row >= begin, row, rounds.rows))
            found = T.warp_reduce_min(found)
        segment += 1
    return found
