"""The best tokens of each row's kept blocks, for many rows. One CTA takes one row.

    out[m] = the topk_tokens kept keys of row m with the best scores, ascending, then -1

A row whose kept keys all fit needs no scores. Any other runs the radix select with its scores in
registers: four warps hold the default 8,192, and other settings get as many warps as they need.
"""

from functools import partial

import tilelang.language as T

from cann_ops_tilelang._cuda.primitives import Buffer, Expr, lane_index, materialize, warp_index
from cann_ops_tilelang._cuda.topk import radix, radix_select
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang._sizes import ceil_div
from cann_ops_tilelang.attention.hisa.contract import Settings
from cann_ops_tilelang.attention.hisa.cuda.select.output import Output, keep_all, value_of
from cann_ops_tilelang.attention.hisa.cuda.shapes import SCORE_SPAN, TABLE_LINES
from cann_ops_tilelang.attention.hisa.cuda.window import load_window

_PACKS = SCORE_SPAN // radix_select.SPAN
_WARP_COLUMNS = 4 * SCORE_SPAN
# This leaves each thread 96 registers, of which the bit planes take 64.
_THREADS_PER_SM = 640
_LINE_COLUMNS = 32  # the scores in a cache line

_PRELUDE = f"""{radix.PRELUDE}
__device__ __forceinline__ void l2_discard(const void* line) {{
  asm volatile("discard.global.L2 [%0], 128;" :: "l"(line) : "memory");
}}
"""


def select_program(settings: Settings, slots: bool) -> Program:
    """Without `slots`, `block_table` is not read."""
    all_rows, chunk_rows, spans, table_rows = T.dynamic("all_rows, chunk_rows, spans, table_rows")
    requests, table_width = T.dynamic("requests, table_width")
    threads = 32 * _warps(settings)

    @T.prim_func
    def hisa_select(
        out: T.Tensor((all_rows, settings.topk_tokens), T.int32),
        first_row: T.int32,
        block_table: T.Tensor((requests, table_width), T.int32),
        pages: T.int32,
        chosen: T.Tensor((chunk_rows, settings.block_topk), T.int32),
        scores: T.Tensor((chunk_rows, spans * SCORE_SPAN), T.float32),
        table: T.Tensor((TABLE_LINES, table_rows), T.int32),
        rows: T.int32,
    ) -> None:
        with T.Kernel(rows, threads=threads, prelude=_PRELUDE, name="hisa_select_tokens") as cta:
            T.annotate_min_blocks_per_sm(min(_THREADS_PER_SM // threads, 16))
            # Last rows first: their scores are the ones still in L2.
            row = materialize(rows - 1 - cta)
            window = load_window(table, row, settings)
            output = Output(
                out=out,
                out_row=first_row + row,
                window=window,
                table=table,
                row=row,
                chosen=chosen,
                block_table=block_table if slots else None,
                pages=pages,
            )
            if window.drops_tokens:
                _keep_best(output, scores)
            else:
                keep_all(output, threads)

    return hisa_select


def _warps(settings: Settings) -> int:
    return ceil_div(settings.max_kept_keys, _WARP_COLUMNS)


@T.macro
def _keep_best(output: Output, scores: Buffer) -> None:
    window, vector = output.window, output.vector
    topk = window.settings.topk_tokens
    planes = T.alloc_local((_PACKS, 32), T.uint32)
    picks = T.alloc_shared((1, topk), T.int32)
    cursor = T.alloc_var(T.int32)
    thread = T.get_thread_binding()
    end = materialize(window.end_column)
    live_warps = materialize(T.ceildiv(end, _WARP_COLUMNS))

    if thread // 32 < live_warps:
        radix_select.load(
            planes, lambda column: scores[output.row, column], end, radix_select.FP32_DIGITS
        )
        selection = radix_select.Selection(
            topk=topk,
            digits=radix_select.FP32_DIGITS,
            warps=_warps(window.settings),
            live_warps=live_warps,
            after_loads=partial(_discard, scores, output.row, end),
        )
        radix_select.select(
            picks, planes, window.first_column, end, partial(value_of, output), selection
        )
        cursor = thread
        while cursor < topk // vector:
            number = cursor
            for i in T.vectorized(vector):
                output.out[output.out_row, number * vector + i] = output.final(
                    picks[0, number * vector + i]
                )
            cursor += 32 * live_warps


@T.macro
def _discard(scores: Buffer, row: Expr, end: Expr) -> None:
    """The scores are dead once loaded. L2 need not write back those that it still holds."""
    warp, lane = warp_index(), lane_index()
    for first in tuple(range(0, _WARP_COLUMNS, 32 * _LINE_COLUMNS)):
        column = materialize(warp * _WARP_COLUMNS + first + lane * _LINE_COLUMNS)
        if column < end:
            T.call_extern(
                "handle", "l2_discard", T.access_ptr(scores[row, column], "r", _LINE_COLUMNS)
            )
