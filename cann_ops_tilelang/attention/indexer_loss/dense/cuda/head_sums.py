"""A tile of the teacher's masses or of the indexer's scores. Both are sums over heads:

    masses[t, s] = sum_j 2^(scale * teacher_q[t, j] . teacher_k[s] + shifts[t, j])
    scores[t, s] = sum_h weights[t, h] * relu(q[t, h] . k[s])

The CTA holds the tile's keys, and the row group's queries stream past them a head at a time. A
teacher with several kv heads has its held keys replaced after each one's heads. Nothing is masked.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import tilelang.language as T

from cann_ops_tilelang._cuda import mma, tiles
from cann_ops_tilelang._cuda.primitives import Buffer, Expr, materialize
from cann_ops_tilelang._cuda.tiles import HALVES, register
from cann_ops_tilelang.attention.indexer_loss.dense.cuda import streams
from cann_ops_tilelang.attention.indexer_loss.dense.cuda.groups import NOT_FINITE, Group
from cann_ops_tilelang.attention.indexer_loss.dense.cuda.streams import (
    DOTS,
    HELD_STEPS,
    OCTETS,
    STEP_ROWS,
    Ring,
    Stage,
    Stream,
)


@dataclass(frozen=True)
class Heads:
    """The teacher's or the indexer's."""

    q: Buffer
    k: Buffer
    factors: Buffer  # the shifts or the weights, by head

    @property
    def dim(self) -> int:
        return int(self.q.shape[2])

    @property
    def steps_per_key_head(self) -> Expr:
        return HELD_STEPS + T.truncdiv(self.q.shape[1], self.k.shape[1])


def key_major_stream(ring: Ring, heads: Heads, group: Group, tile: Expr) -> Stream:
    period = materialize(heads.steps_per_key_head)
    load = functools.partial(_load, heads, group, tile, period)
    return Stream(ring, heads.k.shape[1] * period, streams.panels_of(heads.q), load)


@T.macro
def _load(heads: Heads, group: Group, tile: Expr, period: Expr, step: Expr, stage: Stage) -> None:
    is_latent = isinstance(heads.k.shape[1], T.IntImm)
    key_head = 0 if is_latent else materialize(T.truncdiv(step, period))
    if step - key_head * period < HELD_STEPS:
        first_key = group.first_key(tile) + (step - key_head * period) * STEP_ROWS
        streams.copy_rows(stage, heads.k, first_key, key_head)
    else:
        head = step - (key_head + 1) * HELD_STEPS
        streams.copy_rows(stage, heads.q, group.first_row, head)
        streams.copy_factors(stage, heads.factors, group.index, head)


def own_key(ring: Ring, half: int) -> Expr:
    """One of this thread's two, among the tile's."""
    return ring.warpgroup * STEP_ROWS + ring.own_row(half)


@T.macro
def compute_masses(
    ring: Ring, teacher: Heads, scale: Expr, group: Group, tile: Expr, masses: Buffer
) -> None:
    sums = _sum_over_heads(ring, teacher, group, tile, functools.partial(_add_mass, scale))
    _store(ring, sums, 1.0, group, tile, masses)


def _add_mass(scale: Expr, total: Expr, dot: Expr, shift: Expr) -> Expr:
    return total + T.exp2(T.fma(dot, scale, shift))


@T.macro
def compute_scores(
    ring: Ring, indexer: Heads, group: Group, tile: Expr, scores: Buffer, state: Buffer
) -> None:
    """It also notes whether any query or key is not finite, for the gradients' sake."""
    sums = _sum_over_heads(ring, indexer, group, tile, _add_twice_the_score)
    _store(ring, sums, 0.5, group, tile, scores)
    probe = T.alloc_var(T.float32)
    probe = 0
    for i in T.unroll(DOTS):
        probe += sums[i]
    if not T.isfinite(probe):
        state[NOT_FINITE] = 1


def _add_twice_the_score(total: Expr, dot: Expr, weight: Expr) -> Expr:
    """An addition has twice the throughput of a maximum, and does not drop a NaN."""
    return T.fma(dot + T.abs(dot), weight, total)


@T.macro
def _sum_over_heads(
    ring: Ring, heads: Heads, group: Group, tile: Expr, add: Callable[[Expr, Expr, Expr], Expr]
) -> Buffer:
    held = T.alloc_local((heads.dim // 2,), T.bfloat16)
    dots, sums = T.alloc_local((DOTS,), T.float32), T.alloc_local((DOTS,), T.float32)
    stream = key_major_stream(ring, heads, group, tile)
    streams.start(stream)
    mma.clear(sums)
    period = materialize(heads.steps_per_key_head)
    for key_head in T.serial(heads.k.shape[1]):
        streams.hold(stream, key_head * period, held)
        for step in T.serial(key_head * period + HELD_STEPS, (key_head + 1) * period):
            stage = streams.wait(stream, step)
            streams.dot_products(stream, step, stage, held, dots)
            for octet in T.unroll(OCTETS):
                factors = streams.own_factors(stage, octet)
                for half in HALVES:
                    for i in (0, 1):
                        at = register(half, octet, i)
                        sums[at] = add(sums[at], dots[at], factors[i])
            streams.release(stream, step)
    return sums


@T.macro
def _store(ring: Ring, sums: Buffer, factor: float, group: Group, tile: Expr, out: Buffer) -> None:
    for octet in T.unroll(OCTETS):
        for i in (0, 1):
            row = tiles.own_column(octet, i)
            if row < group.height:
                for half in HALVES:
                    value = factor * sums[register(half, octet, i)]
                    out[group.strip(tile, row), own_key(ring, half)] = value
