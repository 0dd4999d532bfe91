"""The second walk, which turns G into the gradients.

A = G * [Q K^T > 0]        U += A K        grad_k[slots]^T += (weights * Q)^T A
grad_q = weights * U       grad_weights = the sums of the rows of Q * U

--------- __syncthreads: the tile has arrived ---------
Q K^T                      start to fetch the next tile
A to shared memory
-------------------- __syncthreads --------------------
U += A K                   in registers
(weights * Q)^T A          by atomics, `key_gradient.py`
"""

import tilelang.language as T

from cann_ops_tilelang._cuda import mma, panels, tiles
from cann_ops_tilelang._cuda.mma import WARP_ROWS
from cann_ops_tilelang._cuda.panels import Tile
from cann_ops_tilelang._cuda.primitives import (
    Buffer,
    Expr,
    materialize,
    sum_over_lanes,
    warp_index,
)
from cann_ops_tilelang._cuda.tiles import HALVES, register
from cann_ops_tilelang.attention.indexer_loss.sparse.cuda import key_gradient
from cann_ops_tilelang.attention.indexer_loss.sparse.cuda.cta import (
    HEAD_ROWS,
    STAGES,
    Cta,
    Walk,
    await_fetches,
    fetch_entries,
    fetch_tile,
    own_rows,
    start_walk,
)
from cann_ops_tilelang.attention.indexer_loss.sparse.cuda.key_gradient import Adder
from cann_ops_tilelang.attention.indexer_loss.sparse.cuda.plan import TILE_KEYS


@T.macro
def run(cta: Cta, count: Expr, of_queries: bool, adder: Adder | None) -> Buffer:
    """Returns U, if `of_queries`."""
    gated = panels.allocate(HEAD_ROWS, TILE_KEYS)
    grad_scores = panels.table((STAGES, TILE_KEYS), T.float32)
    summed_keys = T.alloc_local((cta.form.dim // 2,), T.float32)
    walk = start_walk(cta, count, ahead=1)
    _fetch(walk, grad_scores, 0)
    if adder is not None:
        key_gradient.weigh_queries(adder)
    mma.clear(summed_keys)
    for number in T.serial(count):
        await_fetches(cta)
        if adder is not None:
            key_gradient.load_scales(adder, number)
        _gate(walk, grad_scores, number, gated)
        cta.cores.fence()
        T.sync_threads()
        if of_queries:
            keys = cta.tile(number).transpose()
            cta.cores.gemm(own_rows(gated), keys, summed_keys, TILE_KEYS, add=True)
        if adder is not None:
            key_gradient.add(adder, gated, number)
        if of_queries:
            cta.cores.wait(summed_keys)
    return summed_keys


@T.macro
def _fetch(walk: Walk, grad_scores: Buffer, number: Expr) -> None:
    fetch_tile(walk, number)
    fetch_entries(walk, walk.cta.scores, grad_scores, number)


@T.macro
def _gate(walk: Walk, grad_scores: Buffer, number: Expr, gated: Tile) -> None:
    """Write a tile's A. The next fetch starts behind its GEMM."""
    cta = walk.cta
    dots, pair = T.alloc_local((TILE_KEYS // 2,), T.float32), T.alloc_local((2,), T.float32)
    cta.cores.gemm(own_rows(cta.q), cta.tile(number), dots, cta.form.dim)
    _fetch(walk, grad_scores, number + 1)
    cta.cores.wait(dots)
    for octet in T.unroll(TILE_KEYS // 8):
        for i in T.vectorized(2):
            pair[i] = grad_scores[number % STAGES, tiles.own_column(octet, i)]
        for half in HALVES:
            for i in T.unroll(2):
                own = register(half, octet, i)
                dots[own] = T.Select(dots[own] > 0, pair[i], 0.0)
    cta.cores.store_shared(own_rows(gated), dots)


@T.macro
def finish(
    cta: Cta, count: Expr, summed_keys: Buffer, grad_q: Buffer, grad_weights: Buffer
) -> None:
    """Write the gradients of the query and its weights. The first leaves by way of Q's tile.

    A row that does not count gets zeros, even if it holds NaN.
    """
    q, dot = T.alloc_local(summed_keys.shape, T.bfloat16), T.alloc_var(T.float32)
    mma.ldmatrix_a(own_rows(cta.q), q)  # which gives an accumulator's layout
    for half in HALVES:
        head = tiles.own_row(half)
        weight = materialize(T.Select(count > 0, cta.weight(head), 0.0))
        dot = 0
        for octet in T.unroll(cta.form.dim // 8):
            for i in T.unroll(2):
                own = register(half, octet, i)
                dot += T.cast(q[own], T.float32) * summed_keys[own]
                summed_keys[own] *= weight
        sum_over_lanes(dot, 4)
        if (head < cta.weights.shape[1]) & tiles.is_first_in_quad():
            grad_weights[cta.query, head] = T.Select(count > 0, dot, 0.0)
    T.sync_threads()
    corner = cta.query, warp_index() * WARP_ROWS, 0
    mma.store_global(cta.cores, summed_keys, own_rows(cta.q), grad_q, corner)
