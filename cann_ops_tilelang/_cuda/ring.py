"""Hopper's warp specialisation: one warp fills stages by TMA, and warpgroups multiply them."""

from dataclasses import dataclass

import tilelang.language as T

from cann_ops_tilelang._cuda.primitives import Buffer, Expr, materialize

# Registers are handed over by warpgroup, so the loading warp comes with three idle ones.
LOADER_THREADS = 128


@dataclass(frozen=True)
class Ring:
    """The barriers of some stages, which the loader and the readers go round in the same order."""

    stages: int
    filled: Buffer
    emptied: Buffer
    turns: Buffer  # how many stages this thread has waited for


@T.macro
def allocate(stages: int, reader_threads: int) -> Ring:
    filled = T.alloc_barrier([1] * stages)
    emptied = T.alloc_barrier([reader_threads // 32] * stages)
    turns = T.alloc_local((1,), T.int32)
    turns[0] = 0
    return Ring(stages, filled, emptied, turns)


@T.macro
def wait_for_room(ring: Ring) -> Expr:
    return _wait(ring, ring.emptied, 1)


@T.macro
def load(ring: Ring, stage: Expr, source: Buffer, staged: Buffer) -> None:
    target = staged[stage % ring.stages, :, :]  # a known range keeps the address simple
    T.tma_copy(source, target, barrier=ring.filled[stage], leader_scope_threads=32)


@T.macro
def publish(ring: Ring, stage: Expr) -> None:
    """Follows a stage's last `load`."""
    if T.shuffle_elect(32):
        T.barrier_arrive(ring.filled[stage])


@T.macro
def wait_for_data(ring: Ring) -> Expr:
    return _wait(ring, ring.filled, 0)


@T.macro
def release(ring: Ring, age: int = 0) -> None:
    """Give back the stage that was waited for last, or the one `age` turns before it."""
    if T.get_thread_binding() % 32 == 0:
        T.barrier_arrive(ring.emptied[(ring.turns[0] - 1 - age) % ring.stages])


@T.macro
def _wait(ring: Ring, barriers: Buffer, first_parity: int) -> Expr:
    stage = materialize(ring.turns[0] % ring.stages) if ring.stages > 1 else 0
    T.barrier_wait(barriers[stage], ring.turns[0] // ring.stages % 2 ^ first_parity)
    ring.turns[0] += 1
    return stage
