"""The gradients of a tile's scores.

    grad_score = scale * probability * (share * (grad_out . value - delta) + grad_lse)

The probability is that among the keys alone, as the log-sum-exp is. A sink leaves the keys the
fraction `share` of the softmax's mass. The P team recomputes the probabilities, and hands them to
the dS team, which has meanwhile computed `grad_out . value`.
"""

from dataclasses import dataclass

import tilelang.language as T

from cann_ops_tilelang._cuda import LOG2_E, panels, softmax, tiles
from cann_ops_tilelang._cuda.mma import WARP_ROWS
from cann_ops_tilelang._cuda.panels import Tile
from cann_ops_tilelang._cuda.primitives import Buffer, Expr, materialize
from cann_ops_tilelang._cuda.tiles import register
from cann_ops_tilelang.attention.mla.cuda import row_stats
from cann_ops_tilelang.attention.mla.cuda.backward_cta import HANDED_OVER, Shared, Work
from cann_ops_tilelang.attention.mla.cuda.row_stats import LOG_SUM, ORIGIN, SoftmaxParams
from cann_ops_tilelang.attention.mla.formats import LATENT_DIM


@dataclass(frozen=True)
class HeadTerms:
    """Those of one head. `row_stats.py` defines the first two."""

    origin: Expr
    log_sum: Expr
    share: Expr
    grad_lse: Expr  # times the scale


@T.macro
def load_head_terms(
    work: Work, params: SoftmaxParams, grad_lse: Buffer, has_grad_lse: Expr, half: int
) -> HeadTerms:
    """A head past the last has a `grad_out` of zeros, and gets a `grad_lse` of 0."""
    statistics, query = params.statistics, work.query
    exists = work.first_head + work.own_head(half) < statistics.shape[2]
    head = materialize(T.min(work.first_head + work.own_head(half), statistics.shape[2] - 1))
    lead = row_stats.sink_lead(params.sinks[head], statistics, query, head, params.scale)
    # A query without keys may get a `grad_lse` of NaN. It has no tile, so that is never used.
    scaled = grad_lse[query, head] * work.scale
    return HeadTerms(
        origin=materialize(statistics[ORIGIN, query, head]),
        log_sum=materialize(statistics[LOG_SUM, query, head]),
        share=materialize(T.if_then_else(params.has_sinks != 0, row_stats.share(lead), 1.0)),
        grad_lse=materialize(T.if_then_else(exists & (has_grad_lse != 0), scaled, 0.0)),
    )


@T.macro
def recompute_probabilities(
    work: Work, shared: Shared, step: Expr, heads: list[HeadTerms]
) -> Buffer:
    """The P team's work on a tile. `hand_over` must follow."""
    values = _times_keys(work, shared, shared.q, step, work.cache.dim)
    keys_left = materialize(work.length - step * work.shape.keys - work.part * work.keys)
    for octet in T.unroll(work.keys // 8):
        for i in T.unroll(2):
            exists = tiles.own_column(octet, i) < keys_left
            for half, head in enumerate(heads):
                own = register(half, octet, i)
                exponent = (values[own] - head.origin) * (work.scale * LOG2_E) - head.log_sum
                values[own] = T.exp2(T.Select(exists, T.min(exponent, 0.0), -softmax.INFINITY))
    return values


@T.macro
def hand_over(work: Work, shared: Shared, step: Expr, probabilities: Buffer) -> None:
    for octet in T.unroll(work.keys // 8):
        place = _handover(work, shared, step, octet)
        panels.store_floats_unfenced(shared.scores, place, probabilities, octet * 4)
    HANDED_OVER.arrive()


@T.macro
def compute_grad_scores(
    work: Work, shared: Shared, step: Expr, heads: list[HeadTerms], deltas: list[Expr]
) -> tuple[Buffer, Buffer]:
    """The dS team's work on a tile. It also gives the probabilities, times the keys' share."""
    values = _times_keys(work, shared, shared.grad_out, step, LATENT_DIM)
    probabilities = T.alloc_local((work.keys // 2,), T.float32)
    HANDED_OVER.sync()
    for octet in T.unroll(work.keys // 8):
        for i in T.vectorized(4):
            place = _handover(work, shared, step, octet)
            probabilities[octet * 4 + i] = shared.scores.as_floats()[place, i]
    for octet in T.unroll(work.keys // 8):
        for half, head in enumerate(heads):
            for i in T.unroll(2):
                own = register(half, octet, i)
                centred = values[own] - deltas[half]
                multiplier = T.fma(centred, head.share * work.scale, head.grad_lse)
                values[own] = multiplier * probabilities[own]
                probabilities[own] *= head.share
    return values, probabilities


@T.macro
def store(
    work: Work, shared: Shared, step: Expr, grad_scores: Buffer, probabilities: Buffer
) -> None:
    """Round both to BF16. They overwrite the handover, which the whole warp must have read."""
    T.sync_warp()
    work.cores.store_shared(_own_part(work, shared.grad_scores(step)), grad_scores)
    work.cores.store_shared(_own_part(work, shared.probabilities(step)), probabilities)


def _own_part(work: Work, tile: Tile) -> Tile:
    """The warp's part of a `[heads, keys]` tile."""
    return tile.from_row(work.warp_head).within(work.part * work.keys)


def _handover(work: Work, shared: Shared, step: Expr, octet: Expr) -> Expr:
    """The vector through which a thread of the P team gives four FP32 values to its twin.

    Shared memory has no room to spare. But a warp's P in FP32 is just as large as its dS and P in
    BF16, so it borrows their place.
    """
    own = _own_part(work, shared.grad_scores(step))
    half = own.within(panels.lane() // WARP_ROWS * work.shape.keys)
    return half.vector(panels.lane() % WARP_ROWS, octet)


@T.macro
def _times_keys(work: Work, shared: Shared, heads: Tile, step: Expr, depth: int) -> Buffer:
    """The warp's part of `heads @ keys^T`, over their first `depth` columns."""
    accumulator = T.alloc_local((work.keys // 2,), T.float32)
    own_keys = shared.tile(step).from_row(work.part * work.keys)
    work.cores.gemm(heads.from_row(work.warp_head), own_keys, accumulator, depth)
    work.cores.wait(accumulator)
    return accumulator
