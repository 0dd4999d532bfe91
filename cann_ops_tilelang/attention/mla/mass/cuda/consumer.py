"""The consumers' warps. Each holds 16 heads of a query in registers, and scores every tile."""

from dataclasses import dataclass

import tilelang.language as T

from cann_ops_tilelang._cuda import LOG2_E, mma, panels, tiles
from cann_ops_tilelang._cuda.barriers import Team
from cann_ops_tilelang._cuda.mma import WARP_ROWS
from cann_ops_tilelang._cuda.primitives import (
    Buffer,
    Expr,
    fold,
    lane_index,
    materialize,
    warp_index,
)
from cann_ops_tilelang._cuda.softmax import INFINITY
from cann_ops_tilelang._cuda.tiles import HALVES, register
from cann_ops_tilelang.attention.mla.mass.cuda.plan import TEAM_THREADS
from cann_ops_tilelang.attention.mla.mass.cuda.stages import (
    NO_KEYS,
    Ring,
    WorkItems,
    consumer_release,
    consumer_wait,
)

_TEAM_WARPS = TEAM_THREADS // 32


@dataclass(frozen=True)
class _Warp:
    ring: Ring
    team: Team
    q: Buffer
    shifts: Buffer  # the log-sum-exps of this thread's two heads
    scale: Expr  # with `LOG2_E`
    sums: Buffer  # shared [2, warps, keys]. Tiles alternate, so that each needs only one barrier.
    parity: Buffer


@T.macro
def run(
    ring: Ring, items: WorkItems, cta: Expr, team: Team, lse: Buffer, scale: Expr, mass: Buffer
) -> None:
    shape, item, position = ring.shape, T.alloc_var(T.int32), T.alloc_var(T.int32)
    q, shifts = T.alloc_local((ring.dim // 2,), T.bfloat16), T.alloc_local((2,), T.float32)
    sums = panels.table((2, shape.teams * _TEAM_WARPS, shape.keys), T.float32)
    parity = T.alloc_local((1,), T.int32)
    warp = _Warp(ring, team, q, shifts, materialize(scale * LOG2_E), sums, parity)
    parity[0] = 0
    consumer_wait(ring)
    item = cta
    while item < items.count:
        query, group, _, _ = items.decode(item)
        _load_heads(warp, lse, query, group)
        position = ring.positions[ring.stage]
        while position != NO_KEYS:
            _score(warp, mass, query, position)
            consumer_wait(ring)
            position = ring.positions[ring.stage]
        item += items.ctas


@T.macro
def _load_heads(warp: _Warp, lse: Buffer, query: Expr, group: Expr) -> None:
    """Go through the steps of a work item's heads. One past the last gets a mass of 0."""
    ring, first_head = warp.ring, warp_index() * WARP_ROWS
    for half in HALVES:
        head = group * ring.shape.heads + first_head + mma.own_row(half)
        warp.shifts[half] = T.if_then_else(head < lse.shape[1], lse[query, head], INFINITY)
    for step in T.serial(ring.shape.query_steps):
        if first_head // ring.shape.keys == step:
            mma.ldmatrix_a(ring.tile.from_row(first_head % ring.shape.keys), warp.q)
        consumer_release(ring)
        consumer_wait(ring)


@T.macro
def _score(warp: _Warp, mass: Buffer, query: Expr, position: Expr) -> None:
    ring, team, keys = warp.ring, warp.team, warp.ring.shape.keys
    scores = T.alloc_local((keys // 2,), T.float32)
    ring.cores.gemm(warp.q, ring.tile, scores, ring.dim)
    exists = materialize(ring.exists[ring.stage, team.thread % keys // 32])
    ring.cores.wait(scores)
    consumer_release(ring)
    _sum_over_warp(warp, scores)
    team.sync()
    if (team.thread < keys) & ((exists >> T.cast(lane_index(), T.uint32)) & 1 != 0):
        first = team.index * _TEAM_WARPS
        parts = [warp.sums[warp.parity[0], first + n, team.thread] for n in range(_TEAM_WARPS)]
        T.atomic_add(mass[query, position + team.thread], sum(parts[1:], parts[0]))
    warp.parity[0] ^= 1


@T.macro
def _sum_over_warp(warp: _Warp, scores: Buffer) -> None:
    """Leave each key's mass from this warp's 16 heads in `warp.sums`.

    Eight lanes share a thread's columns. Each of three rounds of shuffles halves those it keeps.
    """
    columns = int(scores.shape[0]) // 2
    own = T.alloc_local((columns,), T.float32)
    shifts = [materialize(warp.shifts[half] * -LOG2_E) for half in HALVES]
    for n in T.unroll(columns):
        upper, lower = (scores[register(half, n // 2, n % 2)] * warp.scale for half in HALVES)
        own[n] = T.exp2(upper + shifts[0]) + T.exp2(lower + shifts[1])
    for distance, kept in ((16, columns // 2), (8, columns // 4), (4, columns // 8)):
        for n in T.unroll(kept):
            own[n] = fold(own[n], own[kept + n], lane_index(), distance)
    for n in T.unroll(columns // 8):
        number = lane_index() // 4 * (columns // 8) + n
        place = warp.parity[0], warp_index(), tiles.own_column(number // 2, number % 2)
        panels.store_shared_unfenced(warp.sums, place, own[n])
