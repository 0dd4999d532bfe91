"""The ring of stages in shared memory, and the work that passes through it.

A *work item* is a query, a group of its heads, and every `stride`-th tile of the query's list. It
passes through the ring as *steps*, one to a stage: first its heads, and then each tile that has a
key. The producer and the consumers visit the same work items in the same order.
"""

from dataclasses import dataclass

import tilelang.language as T

from cann_ops_tilelang._cuda import HOPPER, panels
from cann_ops_tilelang._cuda.mma import TensorCores
from cann_ops_tilelang._cuda.panels import PANEL, Tile
from cann_ops_tilelang._cuda.primitives import Buffer, Expr, materialize
from cann_ops_tilelang.attention.mla.mass.cuda.plan import TEAM_THREADS, Shape

PRODUCER_THREADS = 128
# In `Ring.positions`, for a step that is no tile of keys.
NO_KEYS = -1

# TileLang's own mbarriers need Hopper. These are the instructions that Ampere has too.
PRELUDE = "#include <tl_templates/cuda/barrier.h>\n"


@dataclass(frozen=True)
class WorkItems:
    """CTA `c` takes the items `c`, `c + ctas`, and so on. See `plan.Waves`."""

    lists: Expr
    groups: Expr
    ctas: Expr
    whole_lists: Expr
    splits: Expr

    @property
    def count(self) -> Expr:
        return self.whole_lists + (self.lists - self.whole_lists) * self.splits

    def decode(self, item: Expr) -> tuple[Expr, Expr, Expr, Expr]:
        """A work item's query, group, first tile and stride."""
        beyond = T.max(item - self.whole_lists, 0)
        number = materialize(T.min(item, self.whole_lists) + T.truncdiv(beyond, self.splits))
        return (
            materialize(T.cast(T.truncdiv(number, self.groups), T.int64)),
            materialize(T.truncmod(number, self.groups)),
            materialize(T.truncmod(beyond, self.splits)),
            materialize(T.Select(item < self.whole_lists, 1, self.splits)),
        )


@dataclass(frozen=True)
class Ring:
    shape: Shape
    dim: int
    arch: str
    tiles: Tile
    positions: Buffer  # [stages]: where in its list a tile starts
    exists: Buffer  # [stages, keys / 32]: a bit for each key
    full: Buffer  # [stages] mbarriers
    empty: Buffer
    cursor: Buffer  # this thread's stage, and the parity of its lap

    @property
    def cores(self) -> TensorCores:
        return TensorCores(self.arch == HOPPER)

    @property
    def stage(self) -> Expr:
        return self.cursor[0]

    @property
    def tile(self) -> Tile:
        return self.tiles.panel(self.stage * (self.dim // PANEL))


@T.macro
def allocate(shape: Shape, dim: int, arch: str) -> Ring:
    """It includes a barrier for the whole CTA."""
    tiles = panels.allocate(shape.keys, shape.stages * dim)
    positions = panels.table((shape.stages,), T.int32)
    exists = panels.table((shape.stages, shape.keys // 32), T.uint32)
    full, empty = panels.table((shape.stages,), T.uint64), panels.table((shape.stages,), T.uint64)
    if T.get_thread_binding() < shape.stages:
        # A producer thread arrives twice: for its copies, and for itself.
        _mbarrier("init", full, T.get_thread_binding(), 2 * PRODUCER_THREADS)
        _mbarrier("init", empty, T.get_thread_binding(), shape.teams * TEAM_THREADS)
    T.sync_threads()
    cursor = T.alloc_local((2,), T.int32)
    cursor[0] = shape.stages - 1
    cursor[1] = 1
    return Ring(shape, dim, arch, tiles, positions, exists, full, empty, cursor)


@T.macro
def producer_acquire(ring: Ring) -> None:
    """Go on to the next stage, and wait until it is empty. All stages start so."""
    _wait_for_next(ring, ring.empty, 1)


@T.macro
def producer_commit(ring: Ring, position: Expr, exists: tuple[Expr, ...] = ()) -> None:
    """The stage is full once the copies that have been started have landed."""
    _mbarrier("cp_async_arrive_noinc", ring.full, ring.stage)
    if T.get_thread_binding() % PRODUCER_THREADS == 0:
        panels.store_shared_unfenced(ring.positions, (ring.stage,), position)
        for word, bits in enumerate(exists):
            panels.store_shared_unfenced(ring.exists, (ring.stage, word), bits)
    _mbarrier("arrive", ring.full, ring.stage)


@T.macro
def consumer_wait(ring: Ring) -> None:
    """Go on to the next stage, and wait until it is full."""
    _wait_for_next(ring, ring.full, 0)
    ring.cores.fence()


@T.macro
def consumer_release(ring: Ring) -> None:
    _mbarrier("arrive", ring.empty, ring.stage)


@T.macro
def _wait_for_next(ring: Ring, mbarriers: Buffer, first_parity: int) -> None:
    ring.cursor[0] = T.Select(ring.stage == ring.shape.stages - 1, 0, ring.stage + 1)
    ring.cursor[1] ^= T.cast(ring.stage == 0, T.int32)
    wait = "wait" if ring.arch == HOPPER else "test_wait"
    _mbarrier(wait, mbarriers, ring.stage, ring.cursor[1] ^ first_parity)


def _mbarrier(verb: str, mbarriers: Buffer, stage: Expr, *arguments: Expr) -> Expr:
    return T.call_extern("handle", f"tl::mbarrier_{verb}", mbarriers[stage], *arguments)
