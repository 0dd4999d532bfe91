"""Stage 4: the best tokens of each row's kept blocks. One CTA takes one row.

A row whose candidates all fit needs no scores. Any other runs the radix-4 search with its scores in
registers: four warps hold the default 8,192, and other settings get as many warps as they need.
"""

import math

import tilelang.language as T

from cann_ops_tilelang._cuda.barriers import FIRST_FREE_BARRIER, NamedBarrier
from cann_ops_tilelang._cuda.primitives import (
    Buffer,
    Expr,
    pinned,
    warp_running_sum,
)
from cann_ops_tilelang._programs import Program
from cann_ops_tilelang._sizes import ceil_div
from cann_ops_tilelang.attention.hisa.contract import Settings
from cann_ops_tilelang.attention.hisa.cuda import radix
from cann_ops_tilelang.attention.hisa.cuda.geometry import Chunk, Window, load_window
from cann_ops_tilelang.attention.hisa.cuda.plan import SCORE_SPAN

# A thread holds runs of 32 scores, and eight threads load a span together.
_RUNS = tuple(range(SCORE_SPAN // (8 * 32)))
_WARP_SLOTS = 4 * SCORE_SPAN
_DIGITS = 16  # of an FP32
# Leaves each 96 registers, of which the bit planes take 64.
_THREADS_PER_SM = 640


def select_program(settings: Settings) -> Program:
    all_rows, chunk_rows, spans = T.dynamic("all_rows, chunk_rows, spans")
    threads = 32 * _warps(settings)

    @T.prim_func
    def hisa_select(
        window_start: T.Tensor((all_rows,), T.int32),
        window_end: T.Tensor((all_rows,), T.int32),
        keys: T.int32,
        first_row: T.int32,
        rows: T.int32,
        chosen: T.Tensor((chunk_rows, settings.block_topk), T.int32),
        scores: T.Tensor((chunk_rows, spans * SCORE_SPAN), T.float32),
        out: T.Tensor((all_rows, settings.topk_tokens), T.int32),
    ) -> None:
        chunk = Chunk(window_start, window_end, keys, first_row, rows)
        with T.Kernel(
            rows, threads=threads, prelude=radix.PRELUDE, name="hisa_select_tokens"
        ) as cta:
            T.annotate_min_blocks_per_sm(min(_THREADS_PER_SM // threads, 16))
            # Last rows first: their scores are the ones still in L2.
            row = pinned(rows - 1 - cta)
            window = load_window(chunk, row, settings)
            if window.drops_tokens:
                _keep_best(out, first_row + row, scores, chosen, row, window)
            else:
                _keep_all(out, first_row + row, chosen, row, window)

    return hisa_select


def _warps(settings: Settings) -> int:
    return ceil_div(settings.candidates, _WARP_SLOTS)


def _store_width(settings: Settings) -> int:
    return math.gcd(settings.topk_tokens, 4)


def _barrier_of(live_warps: Expr) -> NamedBarrier:
    """Warps past the end of a row's scores have left."""
    return NamedBarrier(FIRST_FREE_BARRIER, 32 * live_warps)


def _slot_in_load_order(span: Expr, run: int, nibble: Expr) -> Expr:
    """The first of four scores that this thread loads. See `radix.regroup`."""
    return span * SCORE_SPAN + (nibble * len(_RUNS) + run) * 32 + T.get_thread_binding() % 8 * 4


@T.macro
def _keep_all(out: Buffer, out_row: Expr, chosen: Buffer, row: Expr, window: Window) -> None:
    topk, vector = window.settings.topk_tokens, _store_width(window.settings)
    threads = 32 * _warps(window.settings)
    values = T.alloc_local((vector,), T.int32)
    thread = T.get_thread_binding()
    count = pinned(window.candidates)
    # Not `T.serial(thread, ...)`: TileLang runs a loop of zero or one trips once, unguarded.
    for sweep in T.serial(T.ceildiv(topk, threads * vector)):
        first = (sweep * threads + thread) * vector
        if first < topk:
            for i in T.unroll(vector):
                values[i] = T.Select(first + i < count, first + i, -1)
            if window.drops_blocks:
                for i in T.unroll(vector):
                    if first + i < count:
                        values[i] = window.position(chosen, row, window.first_slot + first + i)
            for i in T.vectorized(vector):
                out[out_row, first + i] = values[i]


@T.macro
def _keep_best(
    out: Buffer, out_row: Expr, scores: Buffer, chosen: Buffer, row: Expr, window: Window
) -> None:
    topk, vector = window.settings.topk_tokens, _store_width(window.settings)
    loaded = T.alloc_local((4,), T.float32)
    planes = T.alloc_local((len(_RUNS), 32), T.uint32)
    above = T.alloc_local((len(_RUNS),), T.uint32)
    level = T.alloc_local((len(_RUNS),), T.uint32)
    positions = T.alloc_local((len(_RUNS),), T.int32)
    picks = T.alloc_shared((1, topk), T.int32)
    wanted = T.alloc_var(T.int32, init=topk)
    cursor = T.alloc_var(T.int32)
    thread = T.get_thread_binding()
    end_slot = pinned(window.first_slot + window.candidates)
    live_warps = pinned(T.ceildiv(end_slot, _WARP_SLOTS))

    if thread // 32 < live_warps:
        # Threads past the end load the last span again. Nothing of it gets into their `level`.
        span = pinned(T.min(thread // 8, (end_slot - 1) // SCORE_SPAN))
        for run in _RUNS:
            for j in T.unroll(8):
                first = _slot_in_load_order(span, run, j)
                for i in T.vectorized(4):
                    loaded[i] = scores[row, first + i]
                for i in T.unroll(4):
                    planes[run, 4 * j + i] = radix.order_key(loaded[i])
        for run in _RUNS:
            number = thread * len(_RUNS) + run
            safe_number = pinned(T.min(number, (end_slot - 1) // 32))
            positions[run] = window.position(chosen, row, safe_number * 32)
            level[run] = radix.regroup(radix.slot_range(number * 32, window.first_slot, end_slot))
            above[run] = 0
            radix.gather_bytes(planes, run)

        _search(planes, above, level, wanted, live_warps, _warps(window.settings))
        _list_picks(picks, above, level, positions, wanted, live_warps, _warps(window.settings))

        cursor = thread
        while cursor < topk // vector:
            number = cursor
            for i in T.vectorized(vector):
                out[out_row, number * vector + i] = picks[0, number * vector + i]
            cursor += 32 * live_warps


@T.macro
def _search(
    planes: Buffer, above: Buffer, level: Buffer, wanted: T.Ref, live_warps: Expr, warps: int
) -> None:
    """Settle digits until the picks are `above` and the first `wanted` members of `level`."""
    counts = T.alloc_local((3,), T.int32)
    warp_counts = T.alloc_shared((_DIGITS, 3, warps), T.int32)
    searching = T.alloc_var(T.bool, init=True)
    lane, warp = T.get_thread_binding() % 32, T.get_thread_binding() // 32
    for digit in tuple(range(_DIGITS)):
        if searching:
            for i in T.unroll(3):
                counts[i] = 0
            for run in _RUNS:
                if digit % 4 == 0:
                    radix.slice_byte(planes, run, 3 - digit // 4)
                radix.count_digits(counts, level[run], *radix.digit_planes(planes, run, digit))
            for i in T.unroll(3):
                counts[i] = T.warp_reduce_sum(counts[i])
            if lane == 0:
                for i in T.unroll(3):
                    warp_counts[digit, i, warp] = counts[i]
            _barrier_of(live_warps).sync()
            for i in T.unroll(3):
                own = T.if_then_else(lane < live_warps, warp_counts[digit, i, lane], 0)
                counts[i] = T.warp_reduce_sum(own)

            # Once the cut falls between two digits, all that is level with it is kept.
            searching = counts[0] != wanted and counts[1] != wanted and counts[2] != wanted
            cut = radix.settle_digit(counts, wanted)
            for run in _RUNS:
                radix.narrow(above[run], level[run], *radix.digit_planes(planes, run, digit), *cut)


@T.macro
def _list_picks(
    picks: Buffer,
    above: Buffer,
    level: Buffer,
    positions: Buffer,
    wanted: Expr,
    live_warps: Expr,
    warps: int,
) -> None:
    """Each thread counts the picks in lower slots, then writes its own after them."""
    warp_tallies = T.alloc_shared((warps,), T.uint32)
    tally = T.alloc_var(T.uint32, init=0)
    lane, warp = T.get_thread_binding() % 32, T.get_thread_binding() // 32
    for run in _RUNS:
        above[run] = radix.regroup(above[run])
        level[run] = radix.regroup(level[run])
        tally += radix.tally(above[run], level[run])
    running = warp_running_sum(tally)
    if lane == 31:
        warp_tallies[warp] = running
    _barrier_of(live_warps).sync()
    tally = (
        running
        - tally
        + T.warp_reduce_sum(T.if_then_else(lane < warp, warp_tallies[lane], T.uint32(0)))
    )
    for run in _RUNS:
        radix.emit(picks, 0, above[run], level[run], *radix.untally(tally), wanted, positions[run])
        tally += radix.tally(above[run], level[run])
    _barrier_of(live_warps).sync()
