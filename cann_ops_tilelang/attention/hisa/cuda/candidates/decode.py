"""The picks of a decoding step with `candidate_topk`, after `plan_and_score`. A CTA takes a row.

    out[m] = the picks of `picks` if row m is long, or else those of the streaming top-k

With a query or two for each request, memory bounds the scorer, so every key's score comes free with
its estimate. A long row's shortlist then looks its scores up, and no key is read a second time.
The two selections lie over each other in shared memory.
"""

import tilelang.language as T

from cann_ops_tilelang._cuda import overlay, tiles
from cann_ops_tilelang._cuda.primitives import Buffer, Expr, materialize, pdl_wait
from cann_ops_tilelang._cuda.topk import radix
from cann_ops_tilelang._cuda.topk.shapes import ShortlistShape
from cann_ops_tilelang._cuda.topk.shortlist import allocate_shortlist
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang.attention.hisa.contract import Settings
from cann_ops_tilelang.attention.hisa.cuda import row_table
from cann_ops_tilelang.attention.hisa.cuda.candidates import picks, stored_lists, thresholds
from cann_ops_tilelang.attention.hisa.cuda.candidates.shapes import (
    ESTIMATE,
    FIELDS,
    SCORE,
    list_capacity,
)
from cann_ops_tilelang.attention.hisa.cuda.candidates.stored_lists import StoredRow
from cann_ops_tilelang.attention.hisa.cuda.select.output import Output, keep_all
from cann_ops_tilelang.attention.hisa.cuda.select.streaming_tokens import select_row
from cann_ops_tilelang.attention.hisa.cuda.shapes import TABLE_LINES, TILE, TOKEN_STAGE
from cann_ops_tilelang.attention.hisa.cuda.window import load_window

_PRELUDE = radix.PRELUDE + thresholds.PRELUDE
_ENTRIES_IN_FLIGHT = 21  # of a thread, which is usually all of them


def pick_step_program(settings: Settings, slots: bool, arch: str) -> Program:
    """All rows must be in one round. Without `slots`, `block_table` is not read."""
    table_rows, rows, capacity = T.dynamic("table_rows, rows, capacity")
    score_rows, requests, table_width = T.dynamic("score_rows, requests, table_width")
    topk = settings.topk_tokens
    shape = ShortlistShape.of(topk, True, arch)

    @overlay.enabled
    @T.prim_func
    def hisa_pick_step(
        out: T.Tensor((rows, topk), T.int32),
        block_table: T.Tensor((requests, table_width), T.int32),
        pages: T.int32,
        scores: T.Tensor((score_rows, TILE), T.float32),
        stored_estimates: T.Tensor((capacity, TILE), T.uint16),
        table: T.Tensor((TABLE_LINES, table_rows), T.int32),
    ) -> None:
        with T.Kernel(rows, threads=shape.threads, prelude=_PRELUDE) as row:
            tiles.set_passes()
            T.annotate_min_blocks_per_sm(1)
            pdl_wait(arch)
            window = load_window(table, row, settings)
            current = row_table.load_round(
                table, row_table.Rounds(rows, TOKEN_STAGE, 0, capacity, 1, 1)
            )
            output = Output(
                out=out,
                out_row=row,
                window=window,
                table=table,
                row=row,
                chosen=table,  # it is not read
                block_table=block_table if slots else None,
                pages=pages,
            )
            if materialize(window.is_long(settings.exact_keys)):
                with overlay.phase():
                    stored = stored_lists.locate(stored_estimates, current, row, window)
                    _pick_long_row(output, scores, stored, shape.threads)
            elif window.drops_tokens:
                with overlay.phase():
                    select_row(output, allocate_shortlist(topk, shape), scores, current)
            else:
                keep_all(output, shape.threads)

    return hisa_pick_step


@T.macro
def _pick_long_row(output: Output, scores: Buffer, row: StoredRow, threads: int) -> None:
    candidates = output.window.settings.candidates
    columns = T.alloc_shared((list_capacity(candidates),), T.int32)
    rescored = T.alloc_shared((1, len(FIELDS), list_capacity(candidates)), T.float32)
    with overlay.phase():
        length = stored_lists.find(columns, row, candidates, threads)
    _look_up(rescored, columns, length, scores, row, threads)
    T.sync_threads()
    with overlay.phase():
        picks.write(output, rescored, 0, length, lambda entry: columns[entry], threads)


@T.macro
def _look_up(
    rescored: Buffer, columns: Buffer, length: Expr, scores: Buffer, row: StoredRow, threads: int
) -> None:
    """A warp takes neighbouring entries, whose columns share cache lines."""
    flat_scores = T.reshape(scores, (scores.shape[0] * scores.shape[1],))
    first = T.alloc_var(T.int32)
    first = T.get_thread_binding()
    while first < length:
        entries = [first + i * threads for i in range(_ENTRIES_IN_FLIGHT)]
        places = [materialize(row.offset + columns[T.min(each, length - 1)]) for each in entries]
        estimates = [materialize(T.cast(row.flat[place], T.uint32)) for place in places]
        found = [materialize(flat_scores[place]) for place in places]
        for entry, estimate, score in zip(entries, estimates, found, strict=True):
            if entry < length:
                rescored[0, ESTIMATE, entry] = T.reinterpret(estimate << 16, T.float32)
                rescored[0, SCORE, entry] = score
        first += _ENTRIES_IN_FLIGHT * threads
