"""The consumer's side of the forward pass's ring: the QK warps wait for stages and release them."""

from dataclasses import dataclass

import tilelang.language as T

from cann_ops_tilelang._cuda.primitives import Buffer, Expr
from cann_ops_tilelang.attention.mla.cuda.stages import Ring

# The registers of `Consumer.cursor`: the current stage, its mbarrier's phase, its entry in
# `Ring.steps`, the AND of its words of `Ring.exists`, and whether the stage before is still held.
_STAGE, _PHASE, _STEP, _EXISTS, _HOLDS_PREVIOUS = range(5)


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

    @property
    def any_skipped(self) -> Expr:
        return self.cursor[_EXISTS] != -1


@T.macro
def start_consumer(ring: Ring) -> Consumer:
    """It returns when the first stage is filled."""
    consumer = Consumer(ring, T.alloc_local((5,), T.int32))
    consumer.cursor[_STAGE] = ring.shape.stages - 1
    consumer.cursor[_PHASE] = 1
    _wait_for_next(consumer)
    return consumer


@T.macro
def advance(consumer: Consumer, hold: bool) -> None:
    """Release the current stage, and wait for the next.

    With `hold` and `Ring.ping_pong`, the release is left to `release_previous`, which must follow
    for each team.
    """
    consumer.cursor[_HOLDS_PREVIOUS] = int(hold)
    if not (consumer.ring.ping_pong and hold):
        release(consumer)
    _wait_for_next(consumer)
    if consumer.ring.ping_pong:
        consumer.ring.cores.fence()


@T.macro
def release(consumer: Consumer) -> None:
    """Hand the current stage to every PV team."""
    consumer.ring.cores.fence()
    for team in tuple(range(consumer.ring.teams)):
        consumer.ring.scored(team, consumer.stage).arrive()


@T.macro
def release_previous(consumer: Consumer, team: int) -> None:
    """Hand the stage before to one PV team. Unless it was held, `advance` has done so."""
    if consumer.ring.ping_pong and consumer.cursor[_HOLDS_PREVIOUS] != 0:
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
    first, last = (ring.exists[cursor[_STAGE], word] for word in (0, ring.exists.shape[1] - 1))
    cursor[_EXISTS] = T.cast(first & last, T.int32)
