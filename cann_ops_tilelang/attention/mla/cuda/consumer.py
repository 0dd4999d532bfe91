"""The consumer's side of the forward pass's ring: the QK warps wait for stages and release them."""

from dataclasses import dataclass

import tilelang.language as T

from cann_ops_tilelang._cuda import panels
from cann_ops_tilelang._cuda.primitives import Buffer, Expr
from cann_ops_tilelang.attention.mla.cuda.stages import Ring

# The registers of `Consumer.cursor`: the current stage, its mbarrier's phase, its entry in
# `Ring.steps`, and this lane's byte of `Ring.exists`.
_STAGE, _PHASE, _STEP, _EXISTS = range(4)


@dataclass(frozen=True)
class Consumer:
    ring: Ring
    cursor: Buffer

    @property
    def stage(self) -> Expr:
        return self.cursor[_STAGE]

    @property
    def step(self) -> Expr:
        return self.cursor[_STEP]

    def none_skipped(self) -> Expr:
        """Whether every key of the tile exists. The whole warp must call this."""
        bits = self.ring.shape.keys // int(self.ring.exists.shape[1])
        return T.all_sync(self.cursor[_EXISTS] == 2**bits - 1)


@T.macro
def start_consumer(ring: Ring) -> Consumer:
    """It returns when the first stage is filled."""
    consumer = Consumer(ring, T.alloc_local((4,), T.int32))
    consumer.cursor[_STAGE] = ring.shape.stages - 1
    consumer.cursor[_PHASE] = 1
    _wait_for_next(consumer)
    return consumer


@T.macro
def advance(consumer: Consumer) -> None:
    """Release the current stage, and wait for the next.

    With `Ring.ping_pong` the release is left to `release_previous`, which must follow for each
    team.
    """
    if consumer.ring.ping_pong:
        _wait_for_next(consumer)
        consumer.ring.cores.fence()
    else:
        release(consumer)
        _wait_for_next(consumer)


@T.macro
def release(consumer: Consumer) -> None:
    """Hand the current stage to every PV team."""
    consumer.ring.cores.fence()
    for team in tuple(range(consumer.ring.teams)):
        consumer.ring.scored(team, consumer.stage).arrive()


@T.macro
def release_previous(consumer: Consumer, team: int) -> None:
    """Hand the stage before to one PV team. Without `Ring.ping_pong`, `advance` has done so."""
    if consumer.ring.ping_pong:
        consumer.ring.scored(team, consumer.ring.before(consumer.stage)).arrive()


@T.macro
def _wait_for_next(consumer: Consumer) -> None:
    ring, cursor = consumer.ring, consumer.cursor
    cursor[_STAGE] = ring.after(cursor[_STAGE])
    if ring.ping_pong:
        cursor[_PHASE] ^= T.cast(cursor[_STAGE] == 0, T.int32)
        T.barrier_wait(ring.filled_mbarriers[cursor[_STAGE]], cursor[_PHASE])
    else:
        ring.filled(cursor[_STAGE]).sync()
    cursor[_STEP] = ring.steps[0, cursor[_STAGE]]
    cursor[_EXISTS] = ring.exists[cursor[_STAGE], panels.lane() % ring.exists.shape[1]]
