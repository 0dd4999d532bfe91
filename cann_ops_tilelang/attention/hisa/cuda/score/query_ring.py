"""Brings the key-major scorer's queries and head weights into shared memory, ahead of their use.

A *substage* holds the queries of one step, and a *stage* is the one or two substages that are
loaded and awaited together.

On Hopper one warp of a team is also its producer: it fills a stage with TMA, and all the team's
warps consume it after waiting on the stage's mbarrier. On other GPUs every thread copies with
`cp.async`, one step ahead.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import tilelang.language as T
from tilelang.layout import make_swizzled_layout

from cann_ops_tilelang._cuda import HOPPER
from cann_ops_tilelang._cuda.barriers import Team
from cann_ops_tilelang._cuda.primitives import Buffer, Expr, materialize
from cann_ops_tilelang.attention.hisa.cuda.shapes import MAX_ITEM_ROWS, STEP_HEADS


class RingShape(NamedTuple):
    stages: int
    stage_steps: int
    # A tile of keys passes through this many substages on its way to registers. They begin at the
    # last stage, which is not yet filled then.
    key_substages: int

    @property
    def first_key_substage(self) -> int:
        return (self.stages - 1) * self.stage_steps

    @property
    def substages(self) -> int:
        return self.first_key_substage + max(self.stage_steps, self.key_substages)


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
    mbarriers: Buffer  # a stage's completes when its copies have landed; None without TMA
    is_producer: Expr  # whether this warp issues the team's TMA copies
    parities: Buffer  # bit `stage` is the phase parity of that mbarrier to wait for next

    @property
    def heads(self) -> int:
        return int(self.q.shape[1])

    @property
    def members(self) -> tuple[int, ...]:
        """The queries of a step."""
        return tuple(range(STEP_HEADS // self.heads))

    def substage(self, number: Expr) -> Expr:
        # The modulo changes nothing, but tells the compiler the range, which simplifies addresses.
        return self.team.index % self.team.count * self.shape.substages + number

    def mbarrier(self, stage: int) -> Expr:
        return self.mbarriers[self.team.index * self.shape.stages + stage]


@T.macro
def allocate(q: Buffer, weights: Buffer, team: Team, shape: RingShape, arch: str) -> Ring:
    _, heads, dim = q.shape
    substages = team.count * shape.substages
    rows = T.alloc_shared((team.count, MAX_ITEM_ROWS), T.int32)
    queries = T.alloc_shared((substages, STEP_HEADS, dim), T.float8_e4m3fn)
    # Not `tiles.operand`: with the passes that it sets, the `shuffle_elect` in `fetch` ends up
    # nested in another, and the kernel hangs.
    T.annotate_layout({queries: make_swizzled_layout(queries)})
    # TMA writes to multiples of 128 bytes.
    head_weights = T.alloc_shared((substages, STEP_HEADS // heads, max(heads, 32)), T.float32)
    mbarriers = T.alloc_barrier([1] * (team.count * shape.stages)) if arch == HOPPER else None
    # The teams' producer warps are spread over the SM's four schedulers.
    is_producer = materialize(T.shfl_sync(team.thread // 32, 0) == team.index % 4)
    parities = T.alloc_local((1,), T.int32)
    parities[0] = 0
    return Ring(
        q, weights, team, shape, rows, queries, head_weights, mbarriers, is_producer, parities
    )


@T.macro
def fetch(ring: Ring, stage: int, step: Expr, steps: Expr) -> None:
    """Start to fill a stage from `step` on, if there is one. No warp may still be reading it."""
    if ring.mbarriers is None:
        if step < steps:
            _copy(ring, stage, _rows(ring, step), T.async_copy, {})
    elif ring.is_producer and step < steps:
        rows = _rows(ring, step)
        if T.shuffle_elect(32):
            options = {"barrier": ring.mbarrier(stage), "leader_scope_threads": 32}
            _copy(ring, stage, rows, T.tma_copy, options)
            T.barrier_arrive(ring.mbarrier(stage))


def _rows(ring: Ring, step: Expr) -> list[Expr]:
    first, count = step * len(ring.members), ring.shape.stage_steps * len(ring.members)
    return [materialize(ring.rows[ring.team.index, first + i]) for i in range(count)]


@T.macro
def _copy(
    ring: Ring, stage: int, rows: list[Expr], copy: Callable[..., Expr], options: dict[str, Expr]
) -> None:
    for number, row in enumerate(rows):
        turn, member = divmod(number, len(ring.members))
        substage = ring.substage(stage * ring.shape.stage_steps + turn)
        heads = slice(member * ring.heads, (member + 1) * ring.heads)
        copy(ring.q[row, :, :], ring.queries[substage, heads, :], **options)
        copy(ring.weights[row, :], ring.head_weights[substage, member, : ring.heads], **options)


@T.macro
def wait(ring: Ring, stage: int) -> None:
    if ring.mbarriers is None:
        T.ptx_wait_group(0)
        ring.team.sync()
    else:
        T.barrier_wait(ring.mbarrier(stage), ring.parities[0] >> stage & 1)
        ring.parities[0] ^= 1 << stage
