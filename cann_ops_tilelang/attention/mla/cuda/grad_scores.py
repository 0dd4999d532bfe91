"""The gradients of a tile's scores.

    grad_score = scale * probability * (share * (grad_out . value - delta) + grad_lse)

The probability is that among the keys alone, as the log-sum-exp is. A sink leaves the keys the
fraction `share` of the softmax's mass. Team 0 recomputes the probabilities, and hands them to
team 1, which has meanwhile computed `grad_out . value`.
"""

from typing import NamedTuple

import tilelang.language as T

from cann_ops_tilelang._cuda import LOG2_E, VECTOR, mma, softmax, tiles
from cann_ops_tilelang._cuda.barriers import FIRST_FREE_BARRIER, NamedBarrier
from cann_ops_tilelang._cuda.panels import PANEL, ROW_LANES, Tile
from cann_ops_tilelang._cuda.primitives import Buffer, Expr, materialize, sum_over_lanes
from cann_ops_tilelang._cuda.tiles import HALVES, register
from cann_ops_tilelang.attention.mla.cuda import keys, row_stats
from cann_ops_tilelang.attention.mla.cuda.backward_cta import THREADS, Shared, Work
from cann_ops_tilelang.attention.mla.cuda.keys import LATENT_PANELS
from cann_ops_tilelang.attention.mla.cuda.row_stats import LOG_SUM, ORIGIN, SoftmaxParams
from cann_ops_tilelang.attention.mla.formats import LATENT_DIM

# Its number follows those of the two teams' own barriers.
_HANDED_OVER = NamedBarrier(FIRST_FREE_BARRIER + 2, THREADS)


class SavedSoftmax(NamedTuple):
    """What the forward pass has saved for one head. `row_stats.py` defines both."""

    origin: Expr
    log_sum: Expr


def load_softmax(work: Work, statistics: Buffer, half: int) -> SavedSoftmax:
    head = T.min(work.first_head + work.warp_head + mma.own_row(half), statistics.shape[2] - 1)
    return SavedSoftmax(
        origin=materialize(statistics[ORIGIN, work.query, head]),
        log_sum=materialize(statistics[LOG_SUM, work.query, head]),
    )


@T.macro
def load_head_terms(
    work: Work, shared: Shared, params: SoftmaxParams, grad_lse: Buffer, has_grad_lse: Expr
) -> None:
    """Put each head's `share` and `grad_lse` in shared memory."""
    row, heads = T.get_thread_binding(), params.statistics.shape[2]
    head = materialize(work.first_head + row)
    if row < work.shape.heads:
        shared.shares[row] = 1
        shared.grad_lse[row] = 0
        if head < heads and params.has_sinks != 0:
            lead = row_stats.sink_lead(
                params.sinks[head], params.statistics, work.query, head, params.scale
            )
            shared.shares[row] = row_stats.share(lead)
        # A query without keys may get a `grad_lse` of NaN. It has no tile, so that is never used.
        if head < heads and has_grad_lse != 0:
            shared.grad_lse[row] = grad_lse[work.query, head] * work.scale


@T.macro
def compute_deltas(work: Work, shared: Shared, out: Buffer, deltas: Buffer, in_chunk: Expr) -> None:
    """A head's delta is `out . grad_out`. It also goes to `deltas`, for `sink_gradient.py`."""
    values = T.alloc_local((LATENT_PANELS, VECTOR), T.bfloat16)
    grads = T.alloc_local((VECTOR,), T.bfloat16)
    for row in keys.rows_of_thread(work.shape.heads, THREADS):
        if row < work.shape.heads:
            head, delta = work.first_head + row, T.alloc_var(T.float32)
            for panel in T.unroll(LATENT_PANELS):
                for i in T.vectorized(VECTOR):
                    column = panel * PANEL + keys.row_lane() * VECTOR + i
                    values[panel, i] = out[work.query, T.min(head, out.shape[1] - 1), column]
            # A thread reads only the part of `grad_out` that it fetched, so it needs no barrier.
            T.ptx_commit_group()
            T.ptx_wait_group(0)
            delta = 0
            for panel in T.unroll(LATENT_PANELS):
                vector = shared.grad_out.panel(panel).vector(row, keys.row_lane())
                for i in T.vectorized(VECTOR):
                    grads[i] = shared.grad_out.vectors[vector, i]
                for i in T.unroll(VECTOR):
                    delta += T.cast(values[panel, i], T.float32) * T.cast(grads[i], T.float32)
            sum_over_lanes(delta, ROW_LANES)
            if keys.row_lane() == 0:
                shared.deltas[row] = T.Select(head < out.shape[1], delta, 0.0)
                if head < out.shape[1]:
                    deltas[in_chunk, head] = delta


@T.macro
def recompute_probabilities(
    work: Work, shared: Shared, stage: Expr, softmaxes: list[SavedSoftmax]
) -> None:
    """Team 0's work on a tile."""
    values = _times_keys(work, shared, shared.q, stage, work.cache.dim)
    for octet in T.unroll(work.keys // 8):
        for i in T.unroll(2):
            exists = shared.slots[stage, work.part * work.keys + tiles.own_column(octet, i)] >= 0
            for half, (origin, log_sum) in enumerate(softmaxes):
                own = register(half, octet, i)
                exponent = T.min((values[own] - origin) * (work.scale * LOG2_E) - log_sum, 0.0)
                values[own] = T.exp2(T.Select(exists, exponent, -softmax.INFINITY))
        for i in T.vectorized(4):
            shared.handover[octet, work.team.thread, i] = values[octet * 4 + i]
    _HANDED_OVER.arrive()
    for half, share in enumerate(_of_own_heads(work, shared.shares)):
        for octet in T.unroll(work.keys // 8):
            for i in T.unroll(2):
                values[register(half, octet, i)] *= share
    work.cores.store_shared(work.scores_part(shared.probabilities), values)


@T.macro
def compute_grad_scores(work: Work, shared: Shared, stage: Expr) -> None:
    """Team 1's work on a tile."""
    values = _times_keys(work, shared, shared.grad_out, stage, LATENT_DIM)
    deltas, grad_lse = _of_own_heads(work, shared.deltas), _of_own_heads(work, shared.grad_lse)
    factors = [materialize(share * work.scale) for share in _of_own_heads(work, shared.shares)]
    probabilities = T.alloc_local((4,), T.float32)
    _HANDED_OVER.sync()
    for octet in T.unroll(work.keys // 8):
        for i in T.vectorized(4):
            probabilities[i] = shared.handover[octet, work.team.thread, i]
        for half in HALVES:
            for i in T.unroll(2):
                own, probability = register(half, octet, i), probabilities[register(half, 0, i)]
                multiplier = T.fma(values[own] - deltas[half], factors[half], grad_lse[half])
                values[own] = multiplier * probability
    work.cores.store_shared(work.scores_part(shared.grad_scores), values)


def _of_own_heads(work: Work, table: Buffer) -> list[Expr]:
    return [materialize(table[work.warp_head + mma.own_row(half)]) for half in HALVES]


@T.macro
def _times_keys(work: Work, shared: Shared, heads: Tile, stage: Expr, depth: int) -> Buffer:
    """The warp's part of `heads @ keys^T`, over their first `depth` columns."""
    accumulator = T.alloc_local((work.keys // 2,), T.float32)
    own_keys = shared.tile(stage, work.cache.dim).from_row(work.part * work.keys)
    work.cores.gemm(heads.from_row(work.warp_head), own_keys, accumulator, depth)
    work.cores.wait(accumulator)
    return accumulator
