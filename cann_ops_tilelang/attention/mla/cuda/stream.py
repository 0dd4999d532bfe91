"""The steps of a forward CTA, and the loaders that fill a ring of stages with them.

Each of the CTA's items is one step of queries, and then one for each tile of keys. The loaders run
on across items, so the next one's queries and keys arrive while this one ends.
"""

from dataclasses import dataclass

import tilelang.language as T

from cann_ops_tilelang._cuda.barriers import FIRST_FREE_BARRIER, NamedBarrier, Team
from cann_ops_tilelang._cuda.primitives import Buffer, Expr, pinned
from cann_ops_tilelang.attention.mla.cache import KEY_DIM
from cann_ops_tilelang.attention.mla.cuda import keys, lists, panels
from cann_ops_tilelang.attention.mla.cuda.keys import Cache, Share
from cann_ops_tilelang.attention.mla.cuda.lists import Lists
from cann_ops_tilelang.attention.mla.cuda.panels import PANEL, Cores, Tile
from cann_ops_tilelang.attention.mla.cuda.plan import Shape

SCORER_THREADS = 128
# Any other step is the number of the item whose queries it holds. One past the items ends the CTA.
KEYS = -1


def loader_threads(shape: Shape) -> int:
    """They come first in the CTA."""
    return 4 * shape.keys


def loader_teams(shape: Shape) -> int:
    """Two warpgroups work in turn, so that one fetches while the other multiplies."""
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
    """A stage goes from the loaders to the scorers, and then back to each team in turn."""

    shape: Shape
    tiles: Tile
    steps: Buffer  # [teams, stages]
    exists: Buffer  # [stages, keys]
    factors: Buffer  # [stages, heads], from the scorers

    @property
    def cores(self) -> Cores:
        return Cores(self.shape.uses_wgmma)

    def tile(self, stage: Expr) -> Tile:
        return self.tiles.panel(stage * (KEY_DIM // PANEL))

    def weights(self, stage: Expr) -> Tile:
        """Once a tile is scored, its probabilities take the place of its RoPE values."""
        return self.tile(stage).panel(keys.ROPE_PANEL)

    def after(self, stage: Expr) -> Expr:
        return T.Select(stage == self.shape.stages - 1, 0, stage + 1)

    def before(self, stage: Expr) -> Expr:
        return T.Select(stage == 0, self.shape.stages - 1, stage - 1)

    # Each team of loaders has a barrier of its own, and these follow.
    @property
    def scorers(self) -> NamedBarrier:
        return NamedBarrier(FIRST_FREE_BARRIER + loader_teams(self.shape), SCORER_THREADS)

    def filled(self, stage: Expr) -> NamedBarrier:
        threads = loader_threads(self.shape) + SCORER_THREADS
        return NamedBarrier(self.scorers.number + 1 + stage, threads)

    def turn(self, team: Expr, stage: Expr) -> NamedBarrier:
        threads = loader_threads(self.shape) // loader_teams(self.shape) + SCORER_THREADS
        return NamedBarrier(self.filled((1 + team) * self.shape.stages + stage).number, threads)


@T.macro
def allocate(shape: Shape) -> Ring:
    tiles = panels.allocate(shape.keys, shape.stages * KEY_DIM)
    steps = panels.table((loader_teams(shape), shape.stages), T.int32)
    exists = panels.table((shape.stages, shape.keys), T.uint8)
    factors = panels.table((shape.stages, shape.heads), T.float32)
    return Ring(shape, tiles, steps, exists, factors)


@dataclass(frozen=True)
class Sources:
    q: Buffer
    cache: Cache
    lists: Lists
    items: Items
    ctas: Expr


@dataclass(frozen=True)
class Loader:
    ring: Ring
    sources: Sources
    team: Team
    counts: Buffer  # shared, for `count_tiles`
    cursor: Buffer
    indices: Buffer  # of the next tile, read a step ahead

    @property
    def share(self) -> Share:
        return Share(self.team.index, self.team.count)

    @property
    def rows(self) -> tuple[Expr, ...]:
        return keys.rows_of_thread(self.ring.shape.keys, self.team.threads)


# The registers of `Loader.cursor`.
_ITEM, _QUERY, _OFFSET, _TILE, _TILES_LEFT = range(5)


@T.macro
def start_loader(ring: Ring, sources: Sources, team: Team, cta: Expr) -> Loader:
    counts = panels.table((team.count, team.threads // 32), T.int32)
    cursor = T.alloc_local((5,), T.int32)
    indices = T.alloc_local((len(keys.rows_of_thread(ring.shape.keys, team.threads)),), T.int32)
    cursor[_ITEM] = cta - sources.ctas
    cursor[_TILES_LEFT] = 0
    return Loader(ring, sources, team, counts, cursor, indices)


@T.macro
def fetch_step(loader: Loader, stage: Expr) -> None:
    """Start to fill the team's share of a stage, which no warp reads any more."""
    cursor = loader.cursor
    has_keys = pinned(cursor[_TILES_LEFT]) > 0
    if has_keys:
        _fetch_keys(loader, stage)
    else:
        cursor[_ITEM] += loader.sources.ctas
        if cursor[_ITEM] < loader.sources.items.count:
            _begin_item(loader, stage)
    T.ptx_commit_group()
    # Every thread writes it, so that each can read it back without a barrier.
    loader.ring.steps[loader.team.index, stage] = T.Select(has_keys, KEYS, cursor[_ITEM])


@T.macro
def _begin_item(loader: Loader, stage: Expr) -> None:
    sources, cursor, shape, team = loader.sources, loader.cursor, loader.ring.shape, loader.team
    query, split, group = sources.items.decode(cursor[_ITEM])
    cursor[_QUERY] = query
    cursor[_TILE] = split
    cursor[_OFFSET] = lists.offset_of(sources.lists, cursor[_QUERY])
    _read_indices(loader)
    source = sources.q, cursor[_QUERY], pinned(group * shape.heads)
    keys.fetch_heads(*source, loader.ring.tile(stage), shape.heads, team.threads, loader.share)
    walk = shape.keys, cursor[_TILE], sources.items.splits
    cursor[_TILES_LEFT] = lists.count_tiles(sources.lists, cursor[_QUERY], *walk, team, loader.counts)


@T.macro
def _read_indices(loader: Loader) -> None:
    first = loader.cursor[_TILE] * loader.ring.shape.keys
    for i, row in enumerate(loader.rows):
        loader.indices[i] = loader.sources.lists.index(loader.cursor[_QUERY], first + row)


@T.macro
def _fetch_keys(loader: Loader, stage: Expr) -> None:
    ring, sources, cursor = loader.ring, loader.sources, loader.cursor
    for i, row in enumerate(loader.rows):
        slot = pinned(sources.lists.slot(loader.indices[i], cursor[_OFFSET]))
        keys.fetch(sources.cache, slot, ring.tile(stage), row, loader.share)
        if loader.team.index == 0:
            ring.exists[stage, row] = T.cast(slot >= 0, T.uint8)
    cursor[_TILE] += sources.items.splits
    cursor[_TILES_LEFT] -= 1
    _read_indices(loader)


@T.macro
def publish_step(loader: Loader, stage: Expr, later_steps: int) -> None:
    """Hand a stage to the scorers. The fetches of `later_steps` stay in flight."""
    ring = loader.ring
    T.ptx_wait_group(later_steps)
    if loader.sources.cache.quantized:
        T.sync_warp()
        step = pinned(ring.steps[loader.team.index, stage])
        if step == KEYS:
            for row in loader.rows:
                keys.expand(ring.tile(stage), row, loader.share)
    ring.cores.publish()
    ring.filled(stage).arrive()
