"""Blocks and tokens chosen by `long_rows`.

It takes rows of any length, and gives a few rows their result sooner than the other selections do.
"""

from functools import partial

import tilelang.language as T

from cann_ops_tilelang._cuda import tiles
from cann_ops_tilelang._cuda.primitives import materialize, pdl_trigger, pdl_wait
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang.attention.hisa.contract import Settings
from cann_ops_tilelang.attention.hisa.cuda import cut, long_rows, picks, radix, row_table, sieve
from cann_ops_tilelang.attention.hisa.cuda.geometry import Window, load_window
from cann_ops_tilelang.attention.hisa.cuda.shapes import (
    AFTER_PLAN,
    COUNTER_STRIDE,
    TABLE_LINES,
    SieveShape,
    part_list_words,
)


def sift_blocks_program(settings: Settings, arch: str) -> Program:
    columns, chunk_rows, width = T.dynamic("columns, chunk_rows, width")
    inner = (settings.block_topk or 2) - 2
    shape = SieveShape.of(inner, False, arch)

    @T.prim_func
    def hisa_sift_blocks(
        table: T.Tensor((TABLE_LINES, columns), T.int32),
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
            # One CTA always waits, so that kernels end in their order.
            if row == 0 or window.drops_blocks:
                pdl_wait(arch)
            if window.drops_blocks:
                if inner > 0:
                    best = sieve.allocate(inner, shape)
                    origin = materialize(window.first_scored_block)
                    bounds = map(materialize, (row * (width // 4), *window.inner_blocks))
                    scored = sieve.Row(flat_scores, *bounds, digits=cut.BF16_DIGITS)
                    found, _ = long_rows.find_best(best, scored, lambda slot: origin + slot)
                    for place, own in long_rows.own_places(best):
                        if own:
                            chosen[row, 1 + place] = found[0, place]
                if T.get_thread_binding() == 0:
                    chosen[row, 0] = window.first_block
                    chosen[row, inner + 1] = window.last_block

    return hisa_sift_blocks


def sift_tokens_program(settings: Settings, slots: bool, few_rows: bool, arch: str) -> Program:
    """The CTAs take the round's rows in turn. Without `slots`, `block_table` is not read."""
    columns, chunk_rows, all_rows = T.dynamic("columns, chunk_rows, all_rows")
    score_rows, width, requests, table_width = T.dynamic("score_rows, width, requests, table_width")
    topk = settings.topk_tokens
    groups, counter_count, list_count = T.dynamic("groups, counter_count, list_count")
    shape = SieveShape.of(topk, few_rows, arch)
    threads, list_width = shape.threads, part_list_words(topk, arch)

    @T.prim_func
    def hisa_sift_tokens(
        out: T.Tensor((all_rows, topk), T.int32),
        first_row: T.int32,
        block_table: T.Tensor((requests, table_width), T.int32),
        pages: T.int32,
        chosen: T.Tensor((chunk_rows, settings.block_topk or 1), T.int32),
        scores: T.Tensor((score_rows, width), T.float32),
        ctas: T.int32,
        table: T.Tensor((TABLE_LINES, columns), T.int32),
        rows: T.int32,
        stage: T.int32,
        number: T.int32,
        room: T.int32,
        least_pitch: T.int32,
        run_rows: T.int32,
        after: T.int32,
        row_parts: T.int32,
        counters: T.Tensor((groups, counter_count), T.int32),
        lists: T.Tensor((list_count, list_width), T.int32),
    ) -> None:
        with T.Kernel(ctas, row_parts, threads=threads, prelude=radix.PRELUDE) as (cta, part):
            tiles.set_passes()
            T.annotate_min_blocks_per_sm(1 if shape.room > 8192 else 2)
            best = sieve.allocate(topk, shape)
            flat_scores = T.reshape(scores, (score_rows * width,))
            next_row, start, end = (T.alloc_var(T.int32) for _ in range(3))
            if after == AFTER_PLAN:
                pdl_wait(arch)
            rounds = row_table.Rounds(rows, stage, number, room, least_pitch, run_rows)
            # The first round's first row. Its window is read along with the round, not after it.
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
                paging = block_table if slots else None, pages
                output = picks.Output(out, first_row + row, window, table, row, chosen, *paging)
                pdl_wait(arch)
                if window.drops_tokens:
                    bounds = current.offset(row) // 4, window.first_slot, window.end_slot
                    scored = sieve.Row(
                        flat_scores, *map(materialize, bounds), digits=cut.FP32_DIGITS
                    )
                    counter = 0, row * COUNTER_STRIDE
                    parts = long_rows.Parts(
                        part, row_parts, lists, row * row_parts, counters, counter
                    )
                    value_of = partial(picks.value_of, output)
                    found, finishes = long_rows.find_best(
                        best, scored, value_of, parts if few_rows else None
                    )
                    for place, own in long_rows.own_places(best):
                        if finishes and own:
                            out[output.out_row, place] = output.final(found[0, place])
                elif part == 0:
                    picks.keep_all(output, threads)
                next_row += ctas
            pdl_wait(arch)

    return hisa_sift_tokens
