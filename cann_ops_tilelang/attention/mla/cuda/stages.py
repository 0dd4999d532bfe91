"""The ring of stages in which a forward CTA's loaders and scorers meet.

Each of the CTA's items is one *step* of queries, and then one for each tile of keys. A stage holds
a step. It goes from the loaders to the scorers, and back to each team of loaders.
"""

from dataclasses import dataclass

import tilelang.language as T

from cann_ops_tilelang._cuda import panels
from cann_ops_tilelang._cuda.barriers import FIRST_FREE_BARRIER, NamedBarrier
from cann_ops_tilelang._cuda.mma import TensorCores
from cann_ops_tilelang._cuda.panels import PANEL, ROW_LANES, Tile
from cann_ops_tilelang._cuda.primitives import Buffer, Expr
from cann_ops_tilelang.attention.mla.cache import KEY_DIM
from cann_ops_tilelang.attention.mla.cuda.keys import ROPE_PANEL
from cann_ops_tilelang.attention.mla.cuda.plan import Shape

SCORER_THREADS = 128
# Any other step is the number of the item whose queries it holds. One past the items ends the CTA.
KEYS = -1


def loader_threads(shape: Shape) -> int:
    """They come first in the CTA."""
    return 4 * shape.keys


def loader_teams(shape: Shape) -> int:
    """Two warpgroups each keep their own columns, so that one can fetch while one multiplies."""
    return 2 if shape.uses_wgmma else 1


@dataclass(frozen=True)
class Items:
    """Neighbouring CTAs get the head groups of one list, so that L2 answers both at once."""

    tokens: Expr
    groups: Expr
    splits: Expr

    @property
    def count(self) -> Expr:
        return self.tokens * self.groups * self.splits

    def decode(self, item: Expr) -> tuple[Expr, Expr, Expr]:
        """Its query, split and group."""
        number, groups, splits = (T.cast(x, T.uint32) for x in (item, self.groups, self.splits))
        parts = number // groups // splits, number // groups % splits, number % groups
        query, split, group = (T.cast(part, T.int32) for part in parts)
        return query, split, group


@dataclass(frozen=True)
class Ring:
    shape: Shape
    tiles: Tile
    steps: Buffer  # [teams, stages]
    exists: Buffer  # a bit for each key, in a byte for the rows of each eight loaders
    factors: Buffer  # [stages, heads], from the scorers
    landed: Buffer  # only if it `alternates`, in the place of `filled`

    @property
    def alternates(self) -> bool:
        """Whether the scores' product and the values' take turns on the tensor cores.

        For that a stage is released late, and its next fetch announces its own end. It pays only
        where those cores are the limit: with WGMMA, and keys that need no expanding.
        """
        return self.landed is not None

    @property
    def cores(self) -> TensorCores:
        return TensorCores(self.shape.uses_wgmma)

    @property
    def teams(self) -> int:
        return loader_teams(self.shape)

    def tile(self, stage: Expr) -> Tile:
        return self.tiles.panel(stage * (KEY_DIM // PANEL))

    def weights(self, stage: Expr) -> Tile:
        """Once a tile is scored, its probabilities take the place of its RoPE values."""
        return self.tile(stage).panel(ROPE_PANEL)

    def is_skipped(self, stage: Expr, key: Expr) -> Expr:
        width = self.exists.shape[1]
        return (T.cast(self.exists[stage, key % width], T.int32) >> key // width) & 1 == 0

    def after(self, stage: Expr) -> Expr:
        return T.Select(stage == self.shape.stages - 1, 0, stage + 1)

    def before(self, stage: Expr) -> Expr:
        return T.Select(stage == 0, self.shape.stages - 1, stage - 1)

    @property
    def scorers(self) -> NamedBarrier:
        """It follows those of the teams."""
        return NamedBarrier(FIRST_FREE_BARRIER + self.teams, SCORER_THREADS)

    def filled(self, stage: Expr) -> NamedBarrier:
        return self._barrier(0, stage, loader_threads(self.shape) + SCORER_THREADS)

    def scored(self, team: Expr, stage: Expr) -> NamedBarrier:
        threads = loader_threads(self.shape) // self.teams + SCORER_THREADS
        return self._barrier(1 + team, stage, threads)

    def weights_used(self, stage: Expr) -> NamedBarrier:
        return self._barrier(1 + self.teams, stage, loader_threads(self.shape))

    def _barrier(self, kind: Expr, stage: Expr, threads: int) -> NamedBarrier:
        return NamedBarrier(self.scorers.number + 1 + kind * self.shape.stages + stage, threads)


@T.macro
def allocate(shape: Shape, quantized: bool) -> Ring:
    loaders, teams = loader_threads(shape), loader_teams(shape)
    tiles = panels.allocate(shape.keys, shape.stages * KEY_DIM)
    steps = panels.table((teams, shape.stages), T.int32)
    exists = panels.table((shape.stages, loaders // teams // ROW_LANES), T.uint8)
    factors = panels.table((shape.stages, shape.heads), T.float32)
    alternates = shape.uses_wgmma and not quantized
    # Each thread's copies arrive by themselves, and each warp for what it has noted.
    landed = T.alloc_barrier([loaders + loaders // 32] * shape.stages) if alternates else None
    return Ring(shape, tiles, steps, exists, factors, landed)


# The registers of `Reader.cursor`.
_STAGE, _PHASE, _STEP, _FLAGS = range(4)


@dataclass(frozen=True)
class Reader:
    """The scorers' place in the ring."""

    ring: Ring
    cursor: Buffer

    @property
    def stage(self) -> Expr:
        return self.cursor[_STAGE]

    @property
    def step(self) -> Expr:
        return self.cursor[_STEP]

    def none_skipped(self) -> Expr:
        bits = self.ring.shape.keys // int(self.ring.exists.shape[1])
        return T.all_sync(self.cursor[_FLAGS] == 2**bits - 1)


@T.macro
def start_reader(ring: Ring) -> Reader:
    reader = Reader(ring, T.alloc_local((4,), T.int32))
    reader.cursor[_STAGE] = ring.shape.stages - 1
    reader.cursor[_PHASE] = 1
    _await_next(reader)
    return reader


@T.macro
def advance(reader: Reader) -> None:
    """If the ring alternates, `release_previous` must follow for each team."""
    if reader.ring.alternates:
        _await_next(reader)
        reader.ring.cores.fence()
    else:
        release(reader)
        _await_next(reader)


@T.macro
def release(reader: Reader) -> None:
    reader.ring.cores.fence()
    for team in tuple(range(reader.ring.teams)):
        reader.ring.scored(team, reader.stage).arrive()


@T.macro
def release_previous(reader: Reader, team: int) -> None:
    if reader.ring.alternates:
        reader.ring.scored(team, reader.ring.before(reader.stage)).arrive()


@T.macro
def _await_next(reader: Reader) -> None:
    ring, cursor = reader.ring, reader.cursor
    cursor[_STAGE] = ring.after(cursor[_STAGE])
    if ring.alternates:
        cursor[_PHASE] ^= T.cast(cursor[_STAGE] == 0, T.int32)
        T.barrier_wait(ring.landed[cursor[_STAGE]], cursor[_PHASE])
    else:
        ring.filled(cursor[_STAGE]).sync()
    cursor[_STEP] = ring.steps[0, cursor[_STAGE]]
    cursor[_FLAGS] = ring.exists[cursor[_STAGE], panels.lane() % ring.exists.shape[1]]
