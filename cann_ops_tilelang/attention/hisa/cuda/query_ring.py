"""Brings the key-major scorer's queries and head weights into shared memory, ahead of their use.

Hopper loads them with TMA. Other GPUs use `cp.async`, one step ahead. A *slot* holds the queries of
a step, and a *stage* is the slots that are loaded and awaited together.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import tilelang.language as T
from tilelang.layout import make_swizzled_layout

from cann_ops_tilelang._cuda import HOPPER
from cann_ops_tilelang._cuda.barriers import Team
from cann_ops_tilelang._cuda.primitives import Buffer, Expr, materialize
from cann_ops_tilelang.attention.hisa.cuda.shapes import MAX_PIECE_ROWS, STEP_HEADS


class RingShape(NamedTuple):
    stages: int
    stage_steps: int
    # The keys pass through this many slots, from the last stage on, before that is first filled.
    key_slots: int

    @property
    def first_key_slot(self) -> int:
        return (self.stages - 1) * self.stage_steps

    @property
    def slots(self) -> int:
        return self.first_key_slot + max(self.stage_steps, self.key_slots)


@dataclass(frozen=True)
class Ring:
    """One team's stages. The shared buffers hold those of all the CTA's teams."""

    q: Buffer
    weights: Buffer
    team: Team
    shape: RingShape
    rows: Buffer  # [teams, entries]: which rows to load, in order
    queries: Buffer
    head_weights: Buffer
    landed: Buffer  # TMA's barriers, or None
    issues: Expr  # whether this warp issues the team's TMA
    parities: Buffer  # bit `stage` is the parity to wait for next

    @property
    def heads(self) -> int:
        return int(self.q.shape[1])

    @property
    def members(self) -> tuple[int, ...]:
        """The queries of a step."""
        return tuple(range(STEP_HEADS // self.heads))

    def slot(self, number: Expr) -> Expr:
        # A known range keeps the address simple.
        return self.team.index % self.team.count * self.shape.slots + number

    def barrier(self, stage: int) -> Expr:
        return self.landed[self.team.index * self.shape.stages + stage]


@T.macro
def allocate(q: Buffer, weights: Buffer, team: Team, shape: RingShape, arch: str) -> Ring:
    _, heads, dim = q.shape
    slots = team.count * shape.slots
    rows = T.alloc_shared((team.count, MAX_PIECE_ROWS), T.int32)
    queries = T.alloc_shared((slots, STEP_HEADS, dim), T.float8_e4m3fn)
    # Not `tiles.operand`: under its passes the ring's elections nest, and never end.
    T.annotate_layout({queries: make_swizzled_layout(queries)})
    # TMA writes to multiples of 128 bytes.
    head_weights = T.alloc_shared((slots, STEP_HEADS // heads, max(heads, 32)), T.float32)
    landed = T.alloc_barrier([1] * (team.count * shape.stages)) if arch == HOPPER else None
    # Each team's warp is on another of the SM's four schedulers.
    issues = materialize(T.shfl_sync(team.thread // 32, 0) == team.index % 4)
    parities = T.alloc_local((1,), T.int32)
    parities[0] = 0
    return Ring(q, weights, team, shape, rows, queries, head_weights, landed, issues, parities)


@T.macro
def fetch(ring: Ring, stage: int, step: Expr, steps: Expr) -> None:
    """Start to fill a stage from `step` on, if there is one. No warp may still be reading it."""
    if ring.landed is None:
        if step < steps:
            _copy(ring, stage, _rows(ring, step), T.async_copy, {})
    elif ring.issues and step < steps:
        rows = _rows(ring, step)
        if T.shuffle_elect(32):
            options = {"barrier": ring.barrier(stage), "leader_scope_threads": 32}
            _copy(ring, stage, rows, T.tma_copy, options)
            T.barrier_arrive(ring.barrier(stage))


def _rows(ring: Ring, step: Expr) -> list[Expr]:
    first, count = step * len(ring.members), ring.shape.stage_steps * len(ring.members)
    return [materialize(ring.rows[ring.team.index, first + i]) for i in range(count)]


@T.macro
def _copy(
    ring: Ring, stage: int, rows: list[Expr], copy: Callable[..., Expr], options: dict[str, Expr]
) -> None:
    for number, row in enumerate(rows):
        turn, member = divmod(number, len(ring.members))
        slot = ring.slot(stage * ring.shape.stage_steps + turn)
        heads = slice(member * ring.heads, (member + 1) * ring.heads)
        copy(ring.q[row, :, :], ring.queries[slot, heads, :], **options)
        copy(ring.weights[row, :], ring.head_weights[slot, member, : ring.heads], **options)


@T.macro
def wait(ring: Ring, stage: int) -> None:
    if ring.landed is None:
        T.ptx_wait_group(0)
        ring.team.sync()
    else:
        T.barrier_wait(ring.barrier(stage), ring.parities[0] >> stage & 1)
        ring.parities[0] ^= 1 << stage
