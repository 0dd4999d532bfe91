"""Scores the blocks' means for many rows, key-major, where the means make only a few tiles.

    scores[m, b - first_scored_block(m)] = score(m, means[b])    for each inner block b of row m

With so few tiles, the query-major scorer would spend a quarter of its time on starting row groups.
Here a work item is one tile and a *stripe* of consecutive rows, and a team scores those of them
that see the tile. `key_major` has the pipeline, and `dots` the score.
"""

import tilelang.language as T

from cann_ops_tilelang._cuda.primitives import (
    Buffer,
    Expr,
    bits_below,
    materialize,
    pdl_wait,
    popcount,
)
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang.attention.hisa.contract import Settings
from cann_ops_tilelang.attention.hisa.cuda.keys import Keys, Storage
from cann_ops_tilelang.attention.hisa.cuda.score import dots, key_major
from cann_ops_tilelang.attention.hisa.cuda.shapes import MAX_STRIPE_ROWS, TABLE_LINES, TILE
from cann_ops_tilelang.attention.hisa.cuda.window import load_window


def stripes_program(heads: int, dim: int, settings: Settings, arch: str) -> Program:
    all_rows, chunk_rows, width, table_rows = T.dynamic("all_rows, chunk_rows, width, table_rows")
    values_type, scales_type = Storage(dim).parameters()
    shape = key_major.Shape.of(heads, TILE, arch)

    @T.prim_func
    def hisa_score_stripes(
        q: T.Tensor((all_rows, heads, dim), T.float8_e4m3fn),
        weights: T.Tensor((all_rows, heads), T.float32),
        first_row: T.int32,
        means: values_type(),
        mean_scales: scales_type(),
        scores: T.Tensor((chunk_rows, width), T.float32),
        sms: T.int32,
        table: T.Tensor((TABLE_LINES, table_rows), T.int32),
        rows: T.int32,
        stripe_rows: T.int32,
    ) -> None:
        ctas = sms * shape.sm_ctas
        with T.Kernel(ctas, threads=shape.threads, prelude=dots.PRELUDE) as cta:
            scorer = key_major.allocate(scores, q, weights, Keys(means, mean_scales), shape)
            item = T.alloc_var(T.int32)
            stripes = materialize(T.truncdiv(rows + stripe_rows - 1, stripe_rows))

            pdl_wait(arch)
            item = scorer.team.index * ctas + cta
            while item < stripes * T.ceildiv(means.shape[0], TILE):
                tile = materialize(T.truncdiv(item, stripes))
                first = materialize((item - tile * stripes) * stripe_rows)
                stripe = first, materialize(T.min(first + stripe_rows, rows))
                count = _list_rows(scorer, table, settings, stripe, tile, first_row, width)
                if count > 0:
                    scale = key_major.fetch_keys(scorer, materialize(tile * TILE))
                    key_major.score(scorer, count, scale)
                    scorer.team.sync()
                item += ctas * shape.teams

    return hisa_score_stripes


@T.macro
def _list_rows(
    scorer: key_major.Scorer,
    table: Buffer,
    settings: Settings,
    stripe: tuple[Expr, Expr],
    tile: Expr,
    first_row: Expr,
    width: Expr,
) -> Expr:
    """Returns how many of the stripe's rows see the tile. The team's first warp lists them."""
    count = T.alloc_var(T.int32)
    lane, writes = scorer.team.thread % 32, scorer.team.thread < 32
    count = 0
    for first in tuple(range(0, MAX_STRIPE_ROWS, 32)):
        row = materialize(stripe[0] + first + lane)
        window = load_window(table, materialize(T.min(row, stripe[1] - 1)), settings)
        column = materialize(tile * TILE - window.first_scored_block)
        within = column >= 0 and column < window.end_block_column
        sees = materialize(row < stripe[1] and window.drops_blocks and within)
        seeing = materialize(T.cast(T.ballot(sees), T.uint32))
        if writes and sees:
            entry = count + popcount(seeing & bits_below(lane))
            key_major.set_entry(scorer, entry, first_row + row, row * width + column)
        count += popcount(seeing)
    T.sync_warp()
    if writes and count > 0:
        key_major.repeat_first_entry(scorer, count + lane)
    return count
