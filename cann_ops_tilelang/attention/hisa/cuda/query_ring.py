"""Brings the scorer's queries and head weights into shared memory, a few steps ahead of their use.

Hopper loads them with TMA. Other GPUs use `cp.async`, one step ahead.
"""

from collections.abc import Callable
from dataclasses import dataclass

import tilelang.language as T

from cann_ops_tilelang._cuda import HOPPER
from cann_ops_tilelang._cuda.barriers import Team
from cann_ops_tilelang._cuda.primitives import Buffer, Expr
from cann_ops_tilelang.attention.hisa.cuda.shapes import MAX_PIECE_ROWS, STEP_HEADS

# What Hopper has room for beside the keys.
_MOST_SLOTS = 18


@dataclass(frozen=True)
class Ring:
    """One team's stages. The shared buffers hold those of all the CTA's teams."""

    q: Buffer
    weights: Buffer
    team: Team
    stages: int
    rows: Buffer  # [teams, entries]: which rows to load, in order
    queries: Buffer
    head_weights: Buffer
    landed: Buffer  # TMA's barriers, or None
    parities: Buffer  # bit `stage` is the parity to wait for next

    @property
    def heads(self) -> int:
        return int(self.q.shape[1])

    @property
    def members(self) -> tuple[int, ...]:
        """The queries of a step."""
        return tuple(range(STEP_HEADS // self.heads))

    def slot(self, stage: int) -> Expr:
        return self.team.index * self.stages + stage


@T.macro
def allocate(q: Buffer, weights: Buffer, team: Team, arch: str) -> Ring:
    _, heads, dim = q.shape
    stages = min(4, _MOST_SLOTS // team.count) if arch == HOPPER else 2
    slots = team.count * stages
    rows = T.alloc_shared((team.count, MAX_PIECE_ROWS), T.int32)
    queries = T.alloc_shared((slots, STEP_HEADS, dim), T.float8_e4m3fn)
    # TMA writes to multiples of 128 bytes.
    head_weights = T.alloc_shared((slots, STEP_HEADS // heads, max(heads, 32)), T.float32)
    landed = T.alloc_barrier([1] * slots) if arch == HOPPER else None
    parities = T.alloc_local((1,), T.int32)
    parities[0] = 0
    return Ring(q, weights, team, stages, rows, queries, head_weights, landed, parities)


@T.macro
def fetch(ring: Ring, stage: int, step: Expr) -> None:
    """Start to load the queries of a step. No warp may still be reading the stage."""
    if ring.landed is None:
        _copy(ring, stage, step, T.async_copy, {})
    elif T.shuffle_elect(ring.team.threads):
        options = {
            "barrier": ring.landed[ring.slot(stage)],
            "leader_scope_threads": ring.team.threads,
        }
        _copy(ring, stage, step, T.tma_copy, options)
        T.barrier_arrive(ring.landed[ring.slot(stage)])


@T.macro
def _copy(
    ring: Ring, stage: int, step: Expr, copy: Callable[..., Expr], options: dict[str, Expr]
) -> None:
    for member in ring.members:
        row = ring.rows[ring.team.index, step * len(ring.members) + member]
        heads = slice(member * ring.heads, (member + 1) * ring.heads)
        copy(ring.q[row, :, :], ring.queries[ring.slot(stage), heads, :], **options)
        copy(
            ring.weights[row, :],
            ring.head_weights[ring.slot(stage), member, : ring.heads],
            **options,
        )


@T.macro
def wait(ring: Ring, stage: int) -> None:
    if ring.landed is None:
        T.ptx_wait_group(0)
        ring.team.sync()
    else:
        T.barrier_wait(ring.landed[ring.slot(stage)], ring.parities[0] >> stage & 1)
        ring.parities[0] ^= 1 << stage
