"""A ring of shared-memory stages for warp specialisation on Hopper, like CUTLASS's TMA pipeline.

One producer warp fills the stages by TMA, and consumer warpgroups multiply them. Both sides visit
the stages in the same order, and each stage has two mbarriers:

    producer   producer_acquire -> load ... -> producer_commit
                      ^                               |
                empty |                               | full
                      |                               v
    consumers  consumer_release <-- GEMMs <--- consumer_wait
"""

from dataclasses import dataclass

import tilelang.language as T

from cann_ops_tilelang._cuda.primitives import Buffer, Expr, lane_index, materialize

# `setmaxnreg` hands registers over by warpgroup, so the producer warp comes with three idle ones.
PRODUCER_THREADS = 128


@dataclass(frozen=True)
class Ring:
    """The mbarriers of the stages, and this thread's progress. The caller owns the stages' data."""

    stages: int
    full: Buffer
    empty: Buffer
    waits: Buffer  # how many stages this thread has waited for, which gives its stage and parity


@T.macro
def allocate(stages: int, consumer_threads: int) -> Ring:
    full = T.alloc_barrier([1] * stages)
    empty = T.alloc_barrier([consumer_threads // 32] * stages)
    waits = T.alloc_local((1,), T.int32)
    waits[0] = 0
    return Ring(stages, full, empty, waits)


@T.macro
def producer_acquire(ring: Ring) -> Expr:
    """Wait until the next stage is empty, and return its number. All stages start empty."""
    return _wait(ring, ring.empty, 1)


@T.macro
def load(ring: Ring, stage: Expr, source: Buffer, staged: Buffer) -> None:
    """Start a TMA copy into `staged[stage]`, whose bytes the stage's full mbarrier awaits."""
    # The modulo changes nothing, but the known range lets TileLang simplify the address.
    target = staged[stage % ring.stages, :, :]
    T.tma_copy(source, target, barrier=ring.full[stage], leader_scope_threads=32)


@T.macro
def producer_commit(ring: Ring, stage: Expr) -> None:
    """Call this after a stage's last `load`. The stage is full once the copies have landed."""
    if T.shuffle_elect(32):
        T.barrier_arrive(ring.full[stage])


@T.macro
def consumer_wait(ring: Ring) -> Expr:
    """Wait until the next stage is full, and return its number."""
    return _wait(ring, ring.full, 0)


@T.macro
def consumer_release(ring: Ring, age: int = 0) -> None:
    """Give back the stage that was waited for last, or the one `age` waits before it."""
    if lane_index() == 0:
        T.barrier_arrive(ring.empty[(ring.waits[0] - 1 - age) % ring.stages])


@T.macro
def _wait(ring: Ring, mbarriers: Buffer, first_parity: int) -> Expr:
    stage = materialize(ring.waits[0] % ring.stages) if ring.stages > 1 else 0
    T.barrier_wait(mbarriers[stage], ring.waits[0] // ring.stages % 2 ^ first_parity)
    ring.waits[0] += 1
    return stage
