"""The exact mode's long rows: all their rounds of scoring and selecting, in one launch.

    out[m] = the topk_tokens keys of row m with the best scores, ascending    for each long row m

The host can't know how many rounds there are, so this kernel is persistent, with one CTA for each
SM, and loops over them. Without a long row it ends at once.

    draw a ticket -> wait for the earlier phases -> score some tiles, or select from some rows
          ^                                                           |
          +-----------------------------------------------------------+

The scorer and the selector each need nearly all shared memory, so they lie over each other.
"""

import tilelang.language as T

from cann_ops_tilelang._cuda import hoisting, overlay
from cann_ops_tilelang._cuda.primitives import materialize, pdl_wait
from cann_ops_tilelang._cuda.topk import radix
from cann_ops_tilelang._cuda.topk.shapes import ShortlistShape
from cann_ops_tilelang._cuda.topk.shortlist import allocate_shortlist
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang.attention.hisa.contract import Settings
from cann_ops_tilelang.attention.hisa.cuda import long_rounds, row_table
from cann_ops_tilelang.attention.hisa.cuda.keys import Keys, Storage
from cann_ops_tilelang.attention.hisa.cuda.score.query_major import PRELUDE, KeySource, Shape, score
from cann_ops_tilelang.attention.hisa.cuda.select.output import Output
from cann_ops_tilelang.attention.hisa.cuda.select.streaming_tokens import select_row
from cann_ops_tilelang.attention.hisa.cuda.shapes import LONG_STAGE, TABLE_LINES
from cann_ops_tilelang.attention.hisa.cuda.window import load_window

_PRELUDE = PRELUDE + radix.PRELUDE + hoisting.PRELUDE


def long_rows_program(
    heads: int, dim: int, storage: Storage, settings: Settings, slots: bool, arch: str
) -> Program:
    """The chunk begins at `first_row` in `q` and `weights`, and at `first_out_row` in `out`."""
    all_rows, all_queries, table_rows = T.dynamic("all_rows, all_queries, table_rows")
    score_rows, width, requests, table_width = T.dynamic("score_rows, width, requests, table_width")
    chunk_rows, counter_count = T.dynamic("chunk_rows, counter_count")
    values_type, scales_type = storage.parameters()
    shape, topk = Shape.of(heads, dim, arch), settings.topk_tokens
    shortlist_shape = ShortlistShape.of(topk, True, arch)

    @overlay.enabled
    @T.prim_func
    def hisa_long_rows(
        out: T.Tensor((all_rows, topk), T.int32),
        first_out_row: T.int32,
        q: T.Tensor((all_queries, heads, dim), T.float8_e4m3fn),
        weights: T.Tensor((all_queries, heads), T.float32),
        first_row: T.int32,
        k: values_type(),
        k_scale: scales_type(),
        block_table: T.Tensor((requests, table_width), T.int32),
        chosen: T.Tensor((chunk_rows, 1), T.int32),
        scores: T.Tensor((score_rows, width), T.float32),
        ctas: T.int32,
        table: T.Tensor((TABLE_LINES, table_rows), T.int32),
        rows: T.int32,
        capacity: T.int32,
        group_rows: T.int32,
        max_short_keys: T.int32,
        counters: T.Tensor((1, counter_count), T.int32),
    ) -> None:
        with T.Kernel(ctas, threads=shape.threads, prelude=_PRELUDE):
            next_row = T.alloc_var(T.int32)
            source = KeySource(Keys(k, k_scale), storage, settings, block_table, chosen)
            rounds = row_table.Rounds(rows, LONG_STAGE, None, capacity, None, group_rows)
            tickets = long_rounds.allocate(table, rounds, ctas, counters)
            pdl_wait(arch)
            has_long_rows = long_rounds.has_rows(tickets)
            while has_long_rows:
                hoisting.stop()
                long_rounds.draw(tickets)
                if not tickets.has_work:
                    break
                share = long_rounds.load_share(tickets)
                if materialize(tickets.scores):
                    with overlay.phase():
                        score(
                            scores,
                            q,
                            weights,
                            first_row,
                            source,
                            table,
                            rounds,
                            share,
                            shape,
                            arch,
                        )
                else:
                    with overlay.phase():
                        shortlist = allocate_shortlist(topk, shortlist_shape, shape.threads)
                        next_row = share.round.first + share.index
                        while next_row < share.round.end:
                            row = materialize(next_row)
                            output = Output(
                                out=out,
                                out_row=first_out_row + row,
                                window=load_window(table, row, settings),
                                table=table,
                                row=row,
                                chosen=chosen,
                                block_table=block_table if slots else None,
                                pages=k.shape[0],
                            )
                            if materialize(output.window.is_long(max_short_keys)):
                                select_row(output, shortlist, scores, share.round)
                            next_row += ctas
                long_rounds.finish(tickets)

    return hisa_long_rows
