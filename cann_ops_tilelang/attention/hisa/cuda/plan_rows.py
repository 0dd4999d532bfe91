"""The first kernel of a chunk: fills the row table, and clears the counters of later kernels.

    table[START, m], table[END, m] = row m's window, clamped to its sequence or request
    table[COST_BEFORE, m]          = sum of group_cost(g) over the segment's row groups g before m

A thread plans one row, and a CTA one segment. `row_table` explains every field.
"""

from dataclasses import dataclass
from functools import partial

import tilelang.language as T

from cann_ops_tilelang._cuda import tiles
from cann_ops_tilelang._cuda.barriers import FIRST_FREE_BARRIER, NamedBarrier
from cann_ops_tilelang._cuda.primitives import (
    Buffer,
    Expr,
    bits_below,
    lowest_bit,
    materialize,
    of_lower_warps,
    pdl_wait,
    search,
    share_among_warps,
    warp_prefix_max,
    warp_prefix_sum,
)
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang.attention.hisa.contract import Settings
from cann_ops_tilelang.attention.hisa.cuda import row_table
from cann_ops_tilelang.attention.hisa.cuda.candidates.shapes import STEP_ROWS
from cann_ops_tilelang.attention.hisa.cuda.row_table import line
from cann_ops_tilelang.attention.hisa.cuda.shapes import (
    BLOCK_STAGE,
    COUNTER_STRIDE,
    LONG_STAGE,
    SEGMENT_ROWS,
    TABLE_LINES,
    TILE,
    TOKEN_STAGE,
)
from cann_ops_tilelang.attention.hisa.cuda.window import Window

_WARPS = SEGMENT_ROWS // 32
_CLEARED_PER_THREAD = 8
_sync = NamedBarrier(FIRST_FREE_BARRIER, SEGMENT_ROWS).sync


@dataclass(frozen=True)
class ChunkWindows:
    """What a chunk's plan is made from.

    With pages, `window_start` is None, and `offsets` divides the rows into requests. Without, it
    divides the keys into sequences, and goes to `boundaries` once clamped and made ascending.
    With pages, `window_end` may have an entry for each request in place of each row. Then
    `per_request_rows` is the number of rows in the whole call, and otherwise it is 0.

    A row that drops blocks and tokens is scored key-major if at least `min_listed_rows` rows have
    its keys. If that is 0, no row is. With `candidate_topk`, the same goes for the long rows that
    are left to `candidates.filter`.

    In the exact mode, a row with more than `max_short_keys` keys goes to the long stage, whose row
    groups have up to `long_group_rows` rows. If that is 0, the long stage's lines are not written.
    """

    window_start: Buffer
    window_end: Buffer
    per_request_rows: Expr
    offsets: Buffer
    offset_count: Expr
    max_keys: Expr
    first_row: Expr
    rows: Expr
    group_rows: Expr
    min_listed_rows: Expr
    boundaries: Buffer
    max_short_keys: Expr = None
    long_group_rows: Expr = None

    def max_group_rows(self, stage: int) -> Expr:
        is_long = self.max_short_keys is not None and stage == LONG_STAGE
        return self.long_group_rows if is_long else self.group_rows

    def context_length(self, row: Expr, request: "_Request") -> Expr:
        """The keys that a row of the call sees, if it belongs to `request`."""
        per_request = self.per_request_rows > 0
        entry = T.Select(per_request, T.clamp(request.number, 0, self.offset_count - 2), row)
        later_rows = T.Select(per_request, request.end_row - 1 - row, 0)
        return T.clamp(T.max(self.window_end[entry], 0) - later_rows, 0, self.max_keys)


@dataclass(frozen=True)
class _Request:
    number: Expr
    first_row: Expr
    end_row: Expr


def plan_program(settings: Settings, step_rows: int, paged: bool, arch: str) -> Program:
    all_rows, offsets_size, boundaries_size = T.dynamic("all_rows, offsets_size, boundaries_size")
    table_rows, queue_count, counter_count = T.dynamic("table_rows, queue_count, counter_count")
    counters_size = queue_count * counter_count

    @T.prim_func
    def hisa_plan_rows(
        window_start: T.Tensor((all_rows,), T.int32),
        window_end: T.Tensor((all_rows,), T.int32),
        per_request_rows: T.int32,
        offsets: T.Tensor((offsets_size,), T.int32),
        offset_count: T.int32,
        max_keys: T.int32,
        first_row: T.int32,
        rows: T.int32,
        group_rows: T.int32,
        min_listed_rows: T.int32,
        max_short_keys: T.int32,
        long_group_rows: T.int32,
        table: T.Tensor((TABLE_LINES, table_rows), T.int32),
        boundaries: T.Tensor((boundaries_size,), T.int32),
        counters: T.Tensor((queue_count, counter_count), T.int32),
    ) -> None:
        segments = T.ceildiv(rows, SEGMENT_ROWS)
        cleared = SEGMENT_ROWS * _CLEARED_PER_THREAD * COUNTER_STRIDE
        ctas = T.max(segments, T.ceildiv(counters_size, cleared))
        with T.Kernel(ctas, threads=SEGMENT_ROWS) as segment:
            tiles.set_passes()
            row = materialize(segment * SEGMENT_ROWS + T.get_thread_binding())
            chunk = ChunkWindows(
                window_start=None if paged else window_start,
                window_end=window_end,
                per_request_rows=per_request_rows if paged else 0,
                offsets=offsets,
                offset_count=offset_count,
                max_keys=max_keys,
                first_row=first_row,
                rows=rows,
                group_rows=group_rows,
                min_listed_rows=min_listed_rows,
                boundaries=boundaries,
                max_short_keys=max_short_keys if settings.block_topk is None else None,
                long_group_rows=long_group_rows,
            )
            pdl_wait(arch)
            if segment < segments:
                plan_segment(table, segment, chunk, settings, step_rows)
            for sweep in T.unroll(_CLEARED_PER_THREAD):
                clear_counter(counters, sweep * ctas * SEGMENT_ROWS + row)

    return hisa_plan_rows


@T.macro
def clear_counter(counters: Buffer, number: Expr) -> None:
    """Clear its whole sector, or L2 would have to fetch the rest before the first atomic."""
    flat = T.reshape(counters, (counters.shape[0] * counters.shape[1],))
    if number * COUNTER_STRIDE < flat.shape[0]:
        for half in T.unroll(COUNTER_STRIDE // 4):
            for i in T.vectorized(4):
                flat[number * COUNTER_STRIDE + half * 4 + i] = 0


@T.macro
def plan_segment(
    table: Buffer,
    segment: Expr,
    chunk: ChunkWindows,
    settings: Settings,
    step_rows: int,
    both_stages: Expr = True,
) -> None:
    """The CTA's first `SEGMENT_ROWS` threads call this, and each plans one row.

    Without `both_stages`, row groups are formed only for the first stage that scores.
    """
    start, end = T.alloc_var(T.int32, init=0), T.alloc_var(T.int32, init=0)
    row = materialize(segment * SEGMENT_ROWS + T.get_thread_binding())
    own = chunk.first_row + row
    if row < chunk.rows and chunk.per_request_rows == 0:
        end = chunk.window_end[own]
        if chunk.window_start is not None:
            start = T.clamp(chunk.window_start[own], 0, chunk.max_keys)
    if chunk.window_start is None:
        per_request = chunk.per_request_rows > 0
        all_rows = T.Select(per_request, chunk.per_request_rows, chunk.window_end.shape[0])
        count, lower, upper = _locate(own, chunk, materialize(all_rows), None)
        request = _Request(count - 1, lower, upper)
        if row < chunk.rows and per_request:
            end = chunk.context_length(own, request)
        end = T.Select(count > 0 and count < chunk.offset_count, T.clamp(end, 0, chunk.max_keys), 0)
        shift, source, sibling_rows = 0, count - 1, upper - lower
        listed_from = source if settings.candidates else T.max(lower - chunk.first_row, 0)
    else:
        count, lower, upper = _locate(start, chunk, chunk.max_keys, chunk.boundaries)
        shift, source, sibling_rows = lower % settings.block_size, count, chunk.min_listed_rows
        request = None
        # The windows of long rows that start this close to each other overlap.
        listed_from = materialize(start // settings.exact_keys) if settings.candidates else 0
        end = T.clamp(end, start, upper) - shift
        start -= shift

    window = Window(start, end, settings)
    if settings.candidates:
        has_siblings = _has_long_neighbours(chunk, row, window, start + shift, request)
    listed = chunk.min_listed_rows > 0 and (
        has_siblings
        if settings.candidates
        else window.drops_blocks and window.drops_tokens and sibling_rows >= chunk.min_listed_rows
    )
    table[row_table.START, row] = start
    table[row_table.END, row] = end
    table[row_table.SHIFT, row] = shift
    table[row_table.SOURCE, row] = source
    table[row_table.LISTED_FROM, row] = T.Select(listed, listed_from, -1)

    form_groups = partial(_form_row_groups, table, segment, chunk)
    if settings.block_topk is not None:
        scored = T.Select(window.drops_blocks, window.end_block_column, 0)
        origin = source if chunk.window_start is None else window.first_scored_block
        form_groups(step_rows, BLOCK_STAGE, scored, origin, scattered=T.bool(False))
    if settings.block_topk is None or both_stages:
        scored = T.Select(window.drops_tokens and not listed, window.end_column, 0)
        first_key = T.Select(window.drops_blocks, 0, start - window.first_column) + shift
        origin = source if chunk.window_start is None else first_key
        long = False if chunk.max_short_keys is None else window.is_long(chunk.max_short_keys)
        form_groups(
            step_rows, TOKEN_STAGE, T.Select(long, 0, scored), origin, scattered=window.drops_blocks
        )
        if chunk.max_short_keys is not None and chunk.long_group_rows > 0:
            long_step = STEP_ROWS if settings.candidates else step_rows
            form_groups(
                long_step, LONG_STAGE, T.Select(long, scored, 0), origin, scattered=T.bool(False)
            )


@T.macro
def _has_long_neighbours(
    chunk: ChunkWindows, row: Expr, window: Window, first_key: Expr, request: _Request | None
) -> Expr:
    """Whether this row is long, and `min_listed_rows` long rows around it have its keys.

    It looks at the nearest eight rows of a grid, of which so many rows would include four. All rows
    of a prefill then come to the same answer. Without pages there is no `request`.
    """
    found, limit = T.alloc_var(T.int32), window.settings.exact_keys
    found = 0
    if chunk.min_listed_rows > 0 and window.is_long(limit):
        stride = materialize(T.ceildiv(chunk.min_listed_rows, 4))
        nearest = materialize(row - T.truncmod(row, stride))
        for step in T.unroll(8):
            other = materialize(nearest + (step - 3) * stride)
            exists = other >= 0 and other < chunk.rows
            own = materialize(chunk.first_row + T.clamp(other, 0, chunk.rows - 1))
            if request is not None:
                end = chunk.context_length(own, request)
                in_request = request.first_row <= own and own < request.end_row
                found += T.cast(exists and in_request and end > limit, T.int32)
            else:
                end = T.clamp(chunk.window_end[own], 0, chunk.max_keys)
                start = T.clamp(chunk.window_start[own], 0, chunk.max_keys)
                overlaps = start > first_key - limit and start < first_key + limit
                found += T.cast(exists and overlaps and end - start > limit, T.int32)
    return found >= 4


@T.macro
def _locate(
    value: Expr, chunk: ChunkWindows, limit: Expr, boundaries: Buffer
) -> tuple[Expr, Expr, Expr]:
    """How many offsets are at most `value`, the last of them or 0, and the next one or `limit`.

    Offsets are clamped to `[0, limit]`, and each is raised to the largest before it. The first CTA
    writes them to `boundaries`, unless that is None.
    """
    staged = T.alloc_shared((SEGMENT_ROWS,), T.int32)
    warp_table = T.alloc_shared((1, _WARPS), T.int32)
    count, lower = T.alloc_var(T.int32, init=0), T.alloc_var(T.int32, init=0)
    upper = T.alloc_var(T.int32)
    first, largest = T.alloc_var(T.int32, init=0), T.alloc_var(T.int32, init=0)
    thread = T.get_thread_binding()
    upper = limit
    while first < chunk.offset_count:
        offset = chunk.offsets[materialize(T.min(first + thread, chunk.offset_count - 1))]
        prefix = warp_prefix_max(T.clamp(offset, largest, limit))
        warp_maxima = share_among_warps(warp_table, prefix, 0, _sync)
        staged[thread] = T.max(prefix, T.warp_reduce_max(of_lower_warps(warp_maxima)))
        largest = T.warp_reduce_max(warp_maxima)
        _sync()

        present = materialize(T.min(chunk.offset_count - first, SEGMENT_ROWS))
        passed = search(present + 1, lambda number: staged[number - 1], value)
        count += passed
        if passed > 0:
            lower = staged[passed - 1]
        if passed < present:
            upper = T.min(upper, staged[passed])
        if boundaries is not None:  # noqa: SIM102, known when tracing
            if T.get_block_binding() == 0 and thread < present:
                boundaries[first + thread] = staged[thread]
        first += SEGMENT_ROWS
    return count, lower, upper


@T.macro
def _form_row_groups(
    table: Buffer,
    segment: Expr,
    chunk: ChunkWindows,
    step_rows: int,
    stage: int,
    keys: Expr,
    origin: Expr,
    scattered: Expr,
) -> None:
    """Each thread's row scores `keys` keys from `origin`. Neighbours that agree form a group."""
    warp_costs = T.alloc_shared((1, _WARPS), T.int32)
    warp_tiles = T.alloc_shared((1, _WARPS), T.int32)
    thread = T.get_thread_binding()
    lane, row = thread % 32, segment * SEGMENT_ROWS + thread
    count = materialize(T.ceildiv(keys, TILE))
    # A scattered row gets an origin that no other row has.
    identity = materialize(T.Select(scattered, -2 - lane, origin))
    changes = materialize((T.shfl_up(count, 1) ^ count) | (T.shfl_up(identity, 1) ^ identity))
    leads = materialize(lane & chunk.max_group_rows(stage) - 1 == 0 or changes != 0)
    later_leaders = materialize(T.cast(T.ballot(leads), T.uint32) & ~bits_below(lane + 1))
    members = materialize(T.Select(later_leaders == 0, 32, lowest_bit(later_leaders)) - lane)
    cost = materialize(T.Select(leads, row_table.group_cost(count, members, step_rows), 0))
    prefix = warp_prefix_sum(cost)
    warp_widest = materialize(T.warp_reduce_max(count))
    lower_costs = of_lower_warps(share_among_warps(warp_costs, prefix, 0, _sync))
    before = materialize(prefix - cost + T.warp_reduce_sum(lower_costs))
    widest = T.warp_reduce_max(share_among_warps(warp_tiles, warp_widest, 0, _sync))

    table[line(stage, row_table.COST_BEFORE), row] = before
    table[line(stage, row_table.TILES), row] = T.Select(leads, count, 0)
    table[line(stage, row_table.GROUP_ROWS), row] = members
    table[line(stage, row_table.ORIGIN), row] = origin
    table[line(stage, row_table.SCATTERED), row] = T.cast(scattered, T.int32)
    if thread == SEGMENT_ROWS - 1:
        table[line(stage, row_table.SEGMENT_COST), segment] = before + cost
        table[line(stage, row_table.SEGMENT_TILES), segment] = widest
