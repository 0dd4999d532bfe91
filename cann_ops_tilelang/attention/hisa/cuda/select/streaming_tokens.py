"""The best tokens of each row, for few rows of any length, or for the exact mode's short rows.

    out[m] = the topk_tokens kept keys of row m with the best scores, ascending, then -1

The CTAs take the rows of a round in turn, and run the streaming top-k on each. With few rows, the
grid's second axis splits each row over several CTAs.
"""

from functools import partial

import tilelang.language as T

from cann_ops_tilelang._cuda import tiles
from cann_ops_tilelang._cuda.primitives import Buffer, materialize, pdl_wait
from cann_ops_tilelang._cuda.topk import radix, streaming
from cann_ops_tilelang._cuda.topk.radix_select import FP32_DIGITS
from cann_ops_tilelang._cuda.topk.shapes import ShortlistShape, split_list_words
from cann_ops_tilelang._cuda.topk.shortlist import ScoreRow, Shortlist, allocate_shortlist
from cann_ops_tilelang._cuda.topk.splits import Split
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang.attention.hisa.contract import Settings
from cann_ops_tilelang.attention.hisa.cuda import row_table
from cann_ops_tilelang.attention.hisa.cuda.select.output import Output, keep_all, value_of
from cann_ops_tilelang.attention.hisa.cuda.shapes import AFTER_PLAN, COUNTER_STRIDE, TABLE_LINES
from cann_ops_tilelang.attention.hisa.cuda.window import Window


def stream_tokens_program(settings: Settings, slots: bool, arch: str, few_rows: bool) -> Program:
    """Rows of over `max_short_keys` keys are skipped.

    Without `slots`, `block_table` is not read. `splits` may exceed 1 only for `few_rows` that
    keep all their blocks.
    """
    table_rows, chunk_rows, all_rows = T.dynamic("table_rows, chunk_rows, all_rows")
    score_rows, width, requests, table_width = T.dynamic("score_rows, width, requests, table_width")
    queue_count, counter_count, list_count = T.dynamic("queue_count, counter_count, list_count")
    topk = settings.topk_tokens
    shape = ShortlistShape.of(topk, few_rows, arch)
    # A row that drops blocks has too few scores to be split.
    splittable = few_rows and settings.block_topk is None
    threads, list_words = shape.threads, split_list_words(topk, arch)

    @T.prim_func
    def hisa_stream_tokens(
        out: T.Tensor((all_rows, topk), T.int32),
        first_row: T.int32,
        block_table: T.Tensor((requests, table_width), T.int32),
        pages: T.int32,
        chosen: T.Tensor((chunk_rows, settings.block_topk or 1), T.int32),
        scores: T.Tensor((score_rows, width), T.float32),
        ctas: T.int32,
        table: T.Tensor((TABLE_LINES, table_rows), T.int32),
        rows: T.int32,
        stage: T.int32,
        round_index: T.int32,
        capacity: T.int32,
        min_pitch: T.int32,
        group_rows: T.int32,
        max_short_keys: T.int32,
        after: T.int32,
        splits: T.int32,
        counters: T.Tensor((queue_count, counter_count), T.int32),
        split_lists: T.Tensor((list_count, list_words), T.int32),
    ) -> None:
        with T.Kernel(ctas, splits, threads=threads, prelude=radix.PRELUDE) as (cta, split_index):
            tiles.set_passes()
            T.annotate_min_blocks_per_sm(1 if shape.capacity > 8192 else 2)
            shortlist = allocate_shortlist(topk, shape)
            next_row, start, end = (T.alloc_var(T.int32) for _ in range(3))
            if after == AFTER_PLAN:
                pdl_wait(arch)
            rounds = row_table.Rounds(rows, stage, round_index, capacity, min_pitch, group_rows)
            # In the first round this CTA begins with row `cta`. Its window is loaded now, so that
            # the load does not have to wait for `load_round`.
            start = table[row_table.START, cta]
            end = table[row_table.END, cta]
            current = row_table.load_round(table, rounds)
            next_row = current.first + cta
            while next_row < current.end:
                row = materialize(next_row)
                if row != cta:
                    start = table[row_table.START, row]
                    end = table[row_table.END, row]
                window = Window(start, end, settings)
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
                pdl_wait(arch)
                if not window.drops_tokens:
                    if split_index == 0:
                        keep_all(output, threads)
                elif not window.is_long(max_short_keys):
                    split = Split(
                        index=split_index,
                        count=splits,
                        lists=split_lists,
                        first_list=row * splits,
                        counters=counters,
                        counter=(0, row * COUNTER_STRIDE),
                    )
                    select_row(output, shortlist, scores, current, split if splittable else None)
                next_row += ctas
            pdl_wait(arch)

    return hisa_stream_tokens


@T.macro
def select_row(
    output: Output,
    shortlist: Shortlist,
    scores: Buffer,
    current: row_table.Round,
    split: Split | None = None,
) -> None:
    """The whole CTA writes the picks of a row that drops tokens. It begins with a barrier."""
    scored = ScoreRow(
        T.reshape(scores, (scores.shape[0] * scores.shape[1],)),
        offset=materialize(current.offset(output.row) // 4),
        begin=materialize(output.window.first_column),
        end=materialize(output.window.end_column),
        digits=FP32_DIGITS,
    )
    picks, owns_row = streaming.select(shortlist, scored, partial(value_of, output), split)
    for position, own in streaming.own_positions(shortlist):
        if owns_row and own:
            output.out[output.out_row, position] = output.final(picks[0, position])
