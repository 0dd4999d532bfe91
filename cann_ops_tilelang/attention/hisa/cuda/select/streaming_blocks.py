"""The blocks that each row keeps, for few rows. One CTA takes one row.

    chosen[m] = [first block, the best block_topk - 2 inner blocks in ascending order, last block]

Scores are compared as BF16. The result is that of `blocks`, but the streaming top-k puts a whole
CTA to work on a row, and so gives a few rows their result sooner.
"""

import tilelang.language as T

from cann_ops_tilelang._cuda import tiles
from cann_ops_tilelang._cuda.primitives import materialize, pdl_trigger, pdl_wait
from cann_ops_tilelang._cuda.topk import radix, streaming
from cann_ops_tilelang._cuda.topk.radix_select import BF16_DIGITS
from cann_ops_tilelang._cuda.topk.shapes import ShortlistShape
from cann_ops_tilelang._cuda.topk.shortlist import ScoreRow, allocate_shortlist
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang.attention.hisa.contract import Settings
from cann_ops_tilelang.attention.hisa.cuda.shapes import AFTER_PLAN, TABLE_LINES
from cann_ops_tilelang.attention.hisa.cuda.window import load_window


def stream_blocks_program(settings: Settings, arch: str) -> Program:
    table_rows, chunk_rows, width = T.dynamic("table_rows, chunk_rows, width")
    inner = (settings.block_topk or 2) - 2
    shape = ShortlistShape.of(inner, False, arch)

    @T.prim_func
    def hisa_stream_blocks(
        table: T.Tensor((TABLE_LINES, table_rows), T.int32),
        rows: T.int32,
        scores: T.Tensor((chunk_rows, width), T.float32),
        chosen: T.Tensor((chunk_rows, inner + 2), T.int32),
        after: T.int32,
    ) -> None:
        with T.Kernel(rows, threads=shape.threads, prelude=radix.PRELUDE) as row:
            tiles.set_passes()
            flat_scores = T.reshape(scores, (chunk_rows * width,))
            if after == AFTER_PLAN:
                pdl_wait(arch)
            else:
                pdl_trigger(arch)
            window = load_window(table, row, settings)
            # One CTA always waits, so that this kernel can't end before the previous one.
            if row == 0 or window.drops_blocks:
                pdl_wait(arch)
            if window.drops_blocks:
                if inner > 0:
                    shortlist = allocate_shortlist(inner, shape)
                    origin = materialize(window.first_scored_block)
                    scored = ScoreRow(
                        flat_scores,
                        offset=materialize(row * (width // 4)),
                        begin=materialize(window.first_block_column),
                        end=materialize(window.end_block_column),
                        digits=BF16_DIGITS,
                    )
                    picks, _ = streaming.select(shortlist, scored, lambda column: origin + column)
                    for position, own in streaming.own_positions(shortlist):
                        if own:
                            chosen[row, 1 + position] = picks[0, position]
                if T.get_thread_binding() == 0:
                    chosen[row, 0] = window.first_block
                    chosen[row, inner + 1] = window.last_block

    return hisa_stream_blocks
