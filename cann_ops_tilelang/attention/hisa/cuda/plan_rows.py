"""The first kernel of a chunk: fills the row table, and clears the counters of the work queue."""

from dataclasses import dataclass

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
from cann_ops_tilelang.attention.hisa.cuda.geometry import Window
from cann_ops_tilelang.attention.hisa.cuda.row_table import line
from cann_ops_tilelang.attention.hisa.cuda.shapes import (
    BAND_ROWS,
    BLOCK_STAGE,
    COUNTER_STRIDE,
    TABLE_LINES,
    TILE,
    TOKEN_STAGE,
)

_WARPS = BAND_ROWS // 32
_CLEARED_PER_THREAD = 8
_sync = NamedBarrier(FIRST_FREE_BARRIER, BAND_ROWS).sync


@dataclass(frozen=True)
class Rows:
    """A chunk. Without `window_start`, it has pages, and `offsets` cuts the rows into requests.

    With it, `offsets` cuts the keys into sequences, and its mended entries go to `boundaries`. A
    row that drops blocks is listed if at least `listed_rows` rows share its keys, unless that is 0.
    """

    window_start: Buffer
    window_end: Buffer
    offsets: Buffer
    offset_count: Expr
    keys: Expr
    first_row: Expr
    rows: Expr
    run_rows: Expr
    listed_rows: Expr
    boundaries: Buffer


def plan_program(settings: Settings, step_rows: int, paged: bool, arch: str) -> Program:
    all_rows, offsets_size, boundaries_size = T.dynamic("all_rows, offsets_size, boundaries_size")
    columns, groups, counter_count = T.dynamic("columns, groups, counter_count")
    counters_size = groups * counter_count

    @T.prim_func
    def hisa_plan_rows(
        window_start: T.Tensor((all_rows,), T.int32),
        window_end: T.Tensor((all_rows,), T.int32),
        offsets: T.Tensor((offsets_size,), T.int32),
        offset_count: T.int32,
        keys: T.int32,
        first_row: T.int32,
        rows: T.int32,
        run_rows: T.int32,
        listed_rows: T.int32,
        table: T.Tensor((TABLE_LINES, columns), T.int32),
        boundaries: T.Tensor((boundaries_size,), T.int32),
        counters: T.Tensor((groups, counter_count), T.int32),
    ) -> None:
        bands = T.ceildiv(rows, BAND_ROWS)
        cleared = BAND_ROWS * _CLEARED_PER_THREAD * COUNTER_STRIDE
        ctas = T.max(bands, T.ceildiv(counters_size, cleared))
        with T.Kernel(ctas, threads=BAND_ROWS) as band:
            tiles.set_passes()
            row = materialize(band * BAND_ROWS + T.get_thread_binding())
            lengths = offsets, offset_count, keys, first_row, rows, run_rows, listed_rows
            chunk = Rows(None if paged else window_start, window_end, *lengths, boundaries)
            pdl_wait(arch)
            if band < bands:
                plan_band(table, band, chunk, settings, step_rows)
            for sweep in T.unroll(_CLEARED_PER_THREAD):
                clear_counter(counters, sweep * ctas * BAND_ROWS + row)

    return hisa_plan_rows


@T.macro
def clear_counter(counters: Buffer, number: Expr) -> None:
    """Its whole sector, or L2 would have to fetch the rest before the first atomic."""
    flat = T.reshape(counters, (counters.shape[0] * counters.shape[1],))
    if number * COUNTER_STRIDE < flat.shape[0]:
        for half in T.unroll(COUNTER_STRIDE // 4):
            for i in T.vectorized(4):
                flat[number * COUNTER_STRIDE + half * 4 + i] = 0


@T.macro
def plan_band(
    table: Buffer, band: Expr, chunk: Rows, settings: Settings, step_rows: int, whole: Expr = True
) -> None:
    """The CTA's first `BAND_ROWS` threads call this. Unless `whole`, it plans one stage."""
    start, end = T.alloc_var(T.int32, init=0), T.alloc_var(T.int32, init=0)
    row = materialize(band * BAND_ROWS + T.get_thread_binding())
    own = chunk.first_row + row
    if row < chunk.rows:
        end = chunk.window_end[own]
        if chunk.window_start is not None:
            start = T.clamp(chunk.window_start[own], 0, chunk.keys)
    if chunk.window_start is None:
        count, below, above = _place(own, chunk, chunk.window_end.shape[0], None)
        end = T.Select(count > 0 and count < chunk.offset_count, T.clamp(end, 0, chunk.keys), 0)
        shift, source, sharing = 0, count - 1, above - below
        listed_from = T.max(below - chunk.first_row, 0)
    else:
        count, below, above = _place(start, chunk, chunk.keys, chunk.boundaries)
        shift, source, sharing = below % settings.block_size, count, chunk.listed_rows
        listed_from = 0
        end = T.clamp(end, start, above) - shift
        start -= shift

    window = Window(start, end, settings)
    listed = (
        window.drops_blocks
        and window.drops_tokens
        and sharing >= chunk.listed_rows
        and chunk.listed_rows > 0
    )
    table[row_table.START, row] = start
    table[row_table.END, row] = end
    table[row_table.SHIFT, row] = shift
    table[row_table.SOURCE, row] = source
    table[row_table.LISTED_FROM, row] = T.Select(listed, listed_from, -1)

    where = table, band, chunk.run_rows, step_rows
    if settings.block_topk is not None:
        scored = T.Select(window.drops_blocks, window.inner_blocks[1], 0)
        origin = source if chunk.window_start is None else window.first_scored_block
        _form_runs(*where, BLOCK_STAGE, scored, origin, T.bool(False))
    if settings.block_topk is None or whole:
        scored = T.Select(window.drops_tokens and not listed, window.end_slot, 0)
        first_key = T.Select(window.drops_blocks, 0, start - window.first_slot) + shift
        origin = source if chunk.window_start is None else first_key
        _form_runs(*where, TOKEN_STAGE, scored, origin, window.drops_blocks)


@T.macro
def _place(value: Expr, chunk: Rows, limit: Expr, mended: Buffer) -> tuple[Expr, Expr, Expr]:
    """How many offsets are at most `value`, the last of them or 0, and the next one or `limit`.

    Offsets are clamped to `[0, limit]`, and each is raised to the largest before it.
    """
    staged = T.alloc_shared((BAND_ROWS,), T.int32)
    warp_peaks = T.alloc_shared((1, _WARPS), T.int32)
    count, below = T.alloc_var(T.int32, init=0), T.alloc_var(T.int32, init=0)
    above = T.alloc_var(T.int32)
    first, peak = T.alloc_var(T.int32, init=0), T.alloc_var(T.int32, init=0)
    thread = T.get_thread_binding()
    above = limit
    while first < chunk.offset_count:
        offset = chunk.offsets[materialize(T.min(first + thread, chunk.offset_count - 1))]
        running = warp_prefix_max(T.clamp(offset, peak, limit))
        peaks = share_among_warps(warp_peaks, running, 0, _sync)
        staged[thread] = T.max(running, T.warp_reduce_max(of_lower_warps(peaks)))
        peak = T.warp_reduce_max(peaks)
        _sync()

        present = materialize(T.min(chunk.offset_count - first, BAND_ROWS))
        passed = search(present + 1, lambda number: staged[number - 1], value)
        count += passed
        if passed > 0:
            below = staged[passed - 1]
        if passed < present:
            above = T.min(above, staged[passed])
        if mended is not None:  # noqa: SIM102, known when tracing
            if T.get_block_binding() == 0 and thread < present:
                mended[first + thread] = staged[thread]
        first += BAND_ROWS
    return count, below, above


@T.macro
def _form_runs(
    table: Buffer,
    band: Expr,
    run_rows: Expr,
    step_rows: int,
    stage: int,
    keys: Expr,
    origin: Expr,
    scattered: Expr,
) -> None:
    """Each thread's row scores `keys` keys from `origin`. Rows that agree make a run."""
    warp_costs = T.alloc_shared((1, _WARPS), T.int32)
    warp_tiles = T.alloc_shared((1, _WARPS), T.int32)
    thread = T.get_thread_binding()
    lane, row = thread % 32, band * BAND_ROWS + thread
    count = materialize(T.ceildiv(keys, TILE))
    # A scattered row agrees with nobody.
    mark = materialize(T.Select(scattered, -2 - lane, origin))
    changes = materialize((T.shfl_up(count, 1) ^ count) | (T.shfl_up(mark, 1) ^ mark))
    leads = materialize(lane & run_rows - 1 == 0 or changes != 0)
    later_leaders = materialize(T.cast(T.ballot(leads), T.uint32) & ~bits_below(lane + 1))
    members = materialize(T.Select(later_leaders == 0, 32, lowest_bit(later_leaders)) - lane)
    cost = materialize(T.Select(leads, row_table.run_cost(count, members, step_rows), 0))
    running = warp_prefix_sum(cost)
    warp_widest = materialize(T.warp_reduce_max(count))
    lower_costs = of_lower_warps(share_among_warps(warp_costs, running, 0, _sync))
    before = materialize(running - cost + T.warp_reduce_sum(lower_costs))
    widest = T.warp_reduce_max(share_among_warps(warp_tiles, warp_widest, 0, _sync))

    table[line(stage, row_table.COST_BEFORE), row] = before
    table[line(stage, row_table.TILES), row] = T.Select(leads, count, 0)
    table[line(stage, row_table.RUN_ROWS), row] = members
    table[line(stage, row_table.ORIGIN), row] = origin
    table[line(stage, row_table.SCATTERED), row] = T.cast(scattered, T.int32)
    if thread == BAND_ROWS - 1:
        table[line(stage, row_table.BAND_COST), band] = before + cost
        table[line(stage, row_table.BAND_TILES), band] = widest
