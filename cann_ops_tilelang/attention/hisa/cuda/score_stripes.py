"""Scores the pooled keys of many rows, key-major, where they make only a few tiles.

The query-major scorer would spend a quarter of its time on starting such short runs. Here a team
takes one tile and a *stripe* of consecutive rows, and scores those of them that see the tile.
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
from cann_ops_tilelang.attention.hisa.cuda import dots, key_major
from cann_ops_tilelang.attention.hisa.cuda.geometry import load_window
from cann_ops_tilelang.attention.hisa.cuda.keys import Keys, Storage
from cann_ops_tilelang.attention.hisa.cuda.shapes import MAX_STRIPE_ROWS, TABLE_LINES, TILE


def stripes_program(heads: int, dim: int, settings: Settings, arch: str) -> Program:
    all_rows, chunk_rows, width, columns = T.dynamic("all_rows, chunk_rows, width, columns")
    values_type, scales_type = Storage(dim).parameters()
    shape = key_major.Shape.of(heads, TILE, arch)

    @T.prim_func
    def hisa_score_stripes(
        q: T.Tensor((all_rows, heads, dim), T.float8_e4m3fn),
        weights: T.Tensor((all_rows, heads), T.float32),
        first_row: T.int32,
        pooled: values_type(),
        pooled_scale: scales_type(),
        scores: T.Tensor((chunk_rows, width), T.float32),
        sms: T.int32,
        table: T.Tensor((TABLE_LINES, columns), T.int32),
        rows: T.int32,
        stripe_rows: T.int32,
    ) -> None:
        ctas = sms * shape.sm_ctas
        with T.Kernel(ctas, threads=shape.threads, prelude=dots.PRELUDE) as cta:
            scorer = key_major.allocate(scores, q, weights, Keys(pooled, pooled_scale), shape)
            task = T.alloc_var(T.int32)
            stripes = materialize(T.truncdiv(rows + stripe_rows - 1, stripe_rows))

            pdl_wait(arch)
            task = scorer.team.index * ctas + cta
            while task < stripes * T.ceildiv(pooled.shape[0], TILE):
                tile = materialize(T.truncdiv(task, stripes))
                first = materialize((task - tile * stripes) * stripe_rows)
                stripe = first, materialize(T.min(first + stripe_rows, rows))
                count = _enter_rows(scorer, table, settings, stripe, tile, first_row, width)
                if count > 0:
                    scale = key_major.fetch_keys(scorer, materialize(tile * TILE))
                    key_major.score(scorer, count, scale)
                    scorer.team.sync()
                task += ctas * shape.teams

    return hisa_score_stripes


@T.macro
def _enter_rows(
    scorer: key_major.Scorer,
    table: Buffer,
    settings: Settings,
    stripe: tuple[Expr, Expr],
    tile: Expr,
    first_row: Expr,
    width: Expr,
) -> Expr:
    """Every warp counts the stripe's rows that see the tile. The first enters them."""
    count = T.alloc_var(T.int32)
    lane, enters = scorer.team.thread % 32, scorer.team.thread < 32
    count = 0
    for first in tuple(range(0, MAX_STRIPE_ROWS, 32)):
        row = materialize(stripe[0] + first + lane)
        window = load_window(table, materialize(T.min(row, stripe[1] - 1)), settings)
        slot = materialize(tile * TILE - window.first_scored_block)
        within = slot >= 0 and slot < window.inner_blocks[1]
        sees = materialize(row < stripe[1] and window.drops_blocks and within)
        seeing = materialize(T.cast(T.ballot(sees), T.uint32))
        if enters and sees:
            place = count + popcount(seeing & bits_below(lane))
            key_major.enter(scorer, place, first_row + row, row * width + slot)
        count += popcount(seeing)
    T.sync_warp()
    if enters and count > 0:
        key_major.repeat_first(scorer, count + lane)
    return count
