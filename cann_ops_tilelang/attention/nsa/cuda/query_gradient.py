"""The main loop for the gradient of the queries. It is query-major.

For each tile of keys, with the row constants of `row_constants.py`:

    P           = sign * exp2((Q K^T - origin) * scale * log2(e) - lse)
    grad_scores = P * (grad_out V^T - delta)
    grad_q     += grad_scores K                 (the caller multiplies the sum by `scale`)

Q and grad_out stay in shared memory. K and V pass through two stages, where the GPU has room:

    cp.async       | K and V of the next tile, into the other stage                  |
    tensor cores   | Q K^T, grad_out V^T |                | grad_q += grad_scores K |
    CUDA cores     |                     | P, grad_scores |                         |
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import tilelang.language as T

from cann_ops_tilelang._cuda import LOG2_E, softmax, tiles
from cann_ops_tilelang._cuda.primitives import Buffer, Expr, materialize
from cann_ops_tilelang._cuda.softmax import INFINITY
from cann_ops_tilelang._cuda.tiles import HALVES, own, own_row
from cann_ops_tilelang.attention.nsa.cuda.query_tiles import KeyStream, QueryRows
from cann_ops_tilelang.attention.nsa.cuda.row_constants import (
    DELTA,
    LSE,
    ORIGIN,
    SIGN,
    boost,
    load_constants,
)
from cann_ops_tilelang.attention.nsa.cuda.shapes import ROW_CONSTANTS, TILE, WARPGROUP
from cann_ops_tilelang.attention.nsa.cuda.walk import DONE

# Gives the constants of one of the thread's two rows, as they hold for the current tile of keys.
ConstantsOf = Callable[[int], list[Expr]]


@dataclass(frozen=True)
class HeldQueries:
    q: Buffer
    grad_out: Buffer
    grad_q: Buffer  # the accumulator, not yet multiplied by `scale`


@T.macro
def hold_queries(q: Buffer, grad_out: Buffer, rows: QueryRows) -> HeldQueries:
    softmax.fast_exponentials()
    q_tile = tiles.operand(1, TILE, rows.heads.dim, rows.heads.dtype)
    grad_out_tile = tiles.operand(1, TILE, rows.heads.dim, rows.heads.dtype)
    tiles.fetch(q, rows.locate, q_tile, 0, WARPGROUP)
    tiles.fetch(grad_out, rows.locate, grad_out_tile, 0, WARPGROUP)
    return HeldQueries(q_tile, grad_out_tile, tiles.accumulator(TILE, rows.heads.dim))


def load_own_constants(
    row_constants: Buffer, outer: tuple[int, ...], rows: QueryRows, first_head: Expr = 0
) -> list[list[Expr]]:
    """Those of the thread's two rows. `row_constants` starts at the query head `first_head`."""
    located = [rows.locate(own_row(half)) for half in HALVES]
    loaded = [
        load_constants(row_constants, (*outer, token, head - first_head), exists)
        for (token, head), exists in located
    ]
    return [[held[i] for i in range(ROW_CONSTANTS)] for held in loaded]


@T.macro
def accumulate(
    held: HeldQueries,
    keys: KeyStream,
    pipeline: tiles.Pipeline,
    constants_of: ConstantsOf,
    all_constants: list[list[Expr]],
    scale: Expr,
) -> None:
    """Add the tiles that are left of a walk to `held.grad_q`.

    `all_constants` has every row's constants that `constants_of` may give. If none of them has an
    origin, which is the usual case, the warp skips the subtraction.
    """
    arch, tile_keys, dtype = pipeline.arch, int(keys.k.shape[1]), keys.rows.heads.dtype
    scores, grad_scores = tiles.accumulator(TILE, tile_keys), tiles.accumulator(TILE, tile_keys)
    grad_scores_16 = T.alloc_fragment((TILE, tile_keys), dtype)
    has_origins = materialize(
        T.any_sync(functools.reduce(T.Or, [x[ORIGIN] != 0 for x in all_constants]))
    )
    while keys.walk.upcoming[0] != DONE:
        keys.walk.advance()
        pipeline.begin_step()
        stage = pipeline.stage
        tiles.start_dots(held.q[0, :, :], keys.k[stage, :, :], scores, arch)
        tiles.start_dots(held.grad_out[0, :, :], keys.v[stage, :, :], grad_scores, arch)
        pipeline.behind_gemms()
        visible = [keys.walk.visible(half) for half in HALVES]
        constants = [constants_of(half) for half in HALVES]
        tiles.finish_gemms(arch, scores, grad_scores)
        softmax.mask_edges(scores, visible)
        if has_origins != 0:
            for half, (low, high) in enumerate(visible):
                origin = T.Select(low < high, constants[half][ORIGIN], 0.0)
                softmax.subtract_from_row(scores, half, origin)
        for half, (low, high) in enumerate(visible):
            shift = T.Select(low < high, constants[half][LSE], INFINITY)
            softmax.exponentiate(scores, half, scale * LOG2_E, shift)
            factor = materialize(constants[half][SIGN] / boost(dtype))
            offset = materialize(-constants[half][SIGN] * constants[half][DELTA])
            for octet in T.unroll(tile_keys // 8):
                for i in T.unroll(2):
                    at = own(half, octet, i)
                    grad_scores[at] = scores[at] * T.fma(grad_scores[at], factor, offset)
        T.copy(grad_scores, grad_scores_16)
        tiles.start_gemm(grad_scores_16, keys.k[stage, :, :], held.grad_q, arch)
        tiles.finish_gemms(arch, held.grad_q)
        pipeline.end_step()
