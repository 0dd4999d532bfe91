"""The picks of a decoding step with `candidate_topk`, after `plan_and_score`. A CTA takes a row.

    out[m] = the picks of `stored` if row m is too long to be exact, or else of the streaming top-k

The two lie over each other in shared memory, so that rows of both kinds take one launch.
"""

import tilelang.language as T

from cann_ops_tilelang._cuda import overlay, tiles
from cann_ops_tilelang._cuda.primitives import materialize, pdl_wait
from cann_ops_tilelang._cuda.topk import radix
from cann_ops_tilelang._cuda.topk.shapes import ShortlistShape
from cann_ops_tilelang._cuda.topk.shortlist import allocate_shortlist
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang.attention.hisa.contract import EXACT_KEYS_PER_CANDIDATE, Settings
from cann_ops_tilelang.attention.hisa.cuda import row_table
from cann_ops_tilelang.attention.hisa.cuda.candidates import stored
from cann_ops_tilelang.attention.hisa.cuda.candidates.shapes import FIELDS, list_capacity
from cann_ops_tilelang.attention.hisa.cuda.select.output import Output, keep_all
from cann_ops_tilelang.attention.hisa.cuda.select.streaming_tokens import select_row
from cann_ops_tilelang.attention.hisa.cuda.shapes import TABLE_LINES, TOKEN_STAGE
from cann_ops_tilelang.attention.hisa.cuda.window import load_window


def pick_few_rows_program(settings: Settings, slots: bool, arch: str) -> Program:
    """All rows must be in one round. Without `slots`, `block_table` is not read."""
    table_rows, rows, list_count = T.dynamic("table_rows, rows, list_count")
    score_rows, width, requests, table_width = T.dynamic("score_rows, width, requests, table_width")
    topk, candidates = settings.topk_tokens, settings.candidate_topk
    assert candidates is not None
    shape = ShortlistShape.of(topk, True, arch)

    @overlay.enabled
    @T.prim_func
    def hisa_pick_few_rows(
        out: T.Tensor((rows, topk), T.int32),
        block_table: T.Tensor((requests, table_width), T.int32),
        pages: T.int32,
        scores: T.Tensor((score_rows, width), T.float32),
        table: T.Tensor((TABLE_LINES, table_rows), T.int32),
        capacity: T.int32,
        shortlists: T.Tensor((list_count, FIELDS, list_capacity(candidates)), T.float32),
    ) -> None:
        with T.Kernel(rows, threads=shape.threads, prelude=radix.PRELUDE + stored.PRELUDE) as row:
            tiles.set_passes()
            T.annotate_min_blocks_per_sm(1)
            pdl_wait(arch)
            window = load_window(table, row, settings)
            rounds = row_table.Rounds(rows, TOKEN_STAGE, 0, capacity, 1, 1)
            current = row_table.load_round(table, rounds)
            output = Output(
                out=out,
                out_row=row,
                window=window,
                table=table,
                row=row,
                chosen=table,
                block_table=block_table if slots else None,
                pages=pages,
            )
            if materialize(window.is_long(EXACT_KEYS_PER_CANDIDATE * candidates)):
                with overlay.phase():
                    stored.pick(output, scores, current, capacity, shortlists, arch)
            elif window.drops_tokens:
                with overlay.phase():
                    select_row(output, allocate_shortlist(topk, shape), scores, current)
            else:
                keep_all(output, shape.threads)

    return hisa_pick_few_rows
