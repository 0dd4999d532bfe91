"""The steps of a forward CTA, and the loader that fills a ring of stages with them.

Each of the CTA's items is one step of queries, and then one for each tile of keys. The loader runs on
across items, so the next one's queries and keys arrive while this one ends.
"""

from dataclasses import dataclass

import tilelang.language as T

from cann_ops_tilelang._cuda.barriers import FIRST_FREE_BARRIER, NamedBarrier
from cann_ops_tilelang._cuda.primitives import Buffer, Expr, pinned
from cann_ops_tilelang.attention.mla.cache import KEY_DIM
from cann_ops_tilelang.attention.mla.cuda import keys, lists, panels
from cann_ops_tilelang.attention.mla.cuda.keys import Cache
from cann_ops_tilelang.attention.mla.cuda.lists import Lists
from cann_ops_tilelang.attention.mla.cuda.panels import PANEL, Cores, Tile
from cann_ops_tilelang.attention.mla.cuda.plan import Shape

SCORER_THREADS = 128
# Any other step is the number of the item whose queries it holds. One past the items ends the CTA.
KEYS = -1


def loader_threads(shape: Shape) -> int:
    """They come first in the CTA, and each copies a part of two rows."""
    return 4 * shape.keys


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
    steps: Buffer  # [stages]
    exists: Buffer  # [stages, keys]
    factors: Buffer  # [stages, heads], from the scorers

    @property
    def cores(self) -> Cores:
        return Cores(self.shape.heads == 64)

    def tile(self, stage: Expr) -> Tile:
        return self.tiles.panel(stage * (KEY_DIM // PANEL))

    def weights(self, stage: Expr) -> Tile:
        """Once a tile is scored, its probabilities take the place of its RoPE values."""
        return self.tile(stage).panel(keys.ROPE_PANEL)

    def after(self, stage: Expr) -> Expr:
        return T.Select(stage == self.shape.stages - 1, 0, stage + 1)

    def before(self, stage: Expr) -> Expr:
        return T.Select(stage == 0, self.shape.stages - 1, stage - 1)

    @property
    def loaders(self) -> NamedBarrier:
        return NamedBarrier(FIRST_FREE_BARRIER, loader_threads(self.shape))

    @property
    def scorers(self) -> NamedBarrier:
        return NamedBarrier(FIRST_FREE_BARRIER + 1, SCORER_THREADS)

    def filled(self, stage: Expr) -> NamedBarrier:
        threads = loader_threads(self.shape) + SCORER_THREADS
        return NamedBarrier(FIRST_FREE_BARRIER + 2 + stage, threads)

    def scored(self, stage: Expr) -> NamedBarrier:
        return self.filled(self.shape.stages + stage)


@T.macro
def allocate(shape: Shape) -> Ring:
    tiles = panels.allocate(shape.keys, shape.stages * KEY_DIM)
    steps = panels.table((shape.stages,), T.int32)
    exists = panels.table((shape.stages, shape.keys), T.uint8)
    factors = panels.table((shape.stages, shape.heads), T.float32)
    return Ring(shape, tiles, steps, exists, factors)


@dataclass(frozen=True)
class Loader:
    ring: Ring
    q: Buffer
    cache: Cache
    lists: Lists
    items: Items
    ctas: Expr
    counts: Buffer  # shared, for `count_tiles`
    cursor: Buffer
    indices: Buffer  # of the next tile, read a step ahead

    @property
    def rows(self) -> tuple[Expr, ...]:
        return keys.rows_of_thread(self.ring.shape.keys, loader_threads(self.ring.shape))


# The registers of `Loader.cursor`.
_ITEM, _QUERY, _OFFSET, _TILE, _TILES_LEFT = range(5)


@T.macro
def start_loader(
    ring: Ring, q: Buffer, cache: Cache, picks: Lists, items: Items, cta: Expr, ctas: Expr
) -> Loader:
    counts = panels.table((1, loader_threads(ring.shape) // 32), T.int32)
    cursor, indices = T.alloc_local((5,), T.int32), T.alloc_local((2,), T.int32)
    cursor[_ITEM] = cta - ctas
    cursor[_TILES_LEFT] = 0
    return Loader(ring, q, cache, picks, items, ctas, counts, cursor, indices)


@T.macro
def advance(loader: Loader, stage: Expr, is_first: Expr) -> None:
    """Start to fill a stage that no warp reads any more, and hand the scorers the one before."""
    _fetch_step(loader, stage)
    _publish_step(loader, loader.ring.before(stage), T.Not(is_first))
    # Any earlier, the fence would wait for them.
    if loader.ring.steps[stage] == KEYS:
        _read_indices(loader)


@T.macro
def _fetch_step(loader: Loader, stage: Expr) -> None:
    cursor = loader.cursor
    has_keys = pinned(cursor[_TILES_LEFT]) > 0
    if has_keys:
        _fetch_keys(loader, stage)
    else:
        cursor[_ITEM] += loader.ctas
        if cursor[_ITEM] < loader.items.count:
            _begin_item(loader, stage)
    T.ptx_commit_group()
    # Every thread writes it, so that each can read it back without a barrier.
    loader.ring.steps[stage] = T.Select(has_keys, KEYS, cursor[_ITEM])


@T.macro
def _begin_item(loader: Loader, stage: Expr) -> None:
    ring, cursor, shape = loader.ring, loader.cursor, loader.ring.shape
    query, split, group = loader.items.decode(cursor[_ITEM])
    cursor[_QUERY] = query
    cursor[_TILE] = split
    cursor[_OFFSET] = lists.offset_of(loader.lists, cursor[_QUERY])
    _read_indices(loader)
    corner = cursor[_QUERY], pinned(group * shape.heads), 0
    sizes = shape.heads, loader.cache.dim, loader_threads(shape)
    keys.fetch_heads(loader.q, corner, ring.tile(stage), *sizes)
    walk = shape.keys, cursor[_TILE], loader.items.splits
    count = lists.count_tiles(loader.lists, cursor[_QUERY], *walk, loader.counts, ring.loaders.sync)
    cursor[_TILES_LEFT] = count
    ring.loaders.sync()


@T.macro
def _read_indices(loader: Loader) -> None:
    first = loader.cursor[_TILE] * loader.ring.shape.keys
    for i, row in enumerate(loader.rows):
        loader.indices[i] = loader.lists.index(loader.cursor[_QUERY], first + row)


@T.macro
def _fetch_keys(loader: Loader, stage: Expr) -> None:
    ring, cursor = loader.ring, loader.cursor
    for i, row in enumerate(loader.rows):
        slot = pinned(loader.lists.slot(loader.indices[i], cursor[_OFFSET]))
        keys.fetch(loader.cache, slot, ring.tile(stage), row)
        ring.exists[stage, row] = T.cast(slot >= 0, T.uint8)
    cursor[_TILE] += loader.items.splits
    cursor[_TILES_LEFT] -= 1


@T.macro
def _publish_step(loader: Loader, stage: Expr, exists: Expr) -> None:
    ring = loader.ring
    T.ptx_wait_group(1)
    if loader.cache.quantized:
        step = pinned(T.if_then_else(exists, ring.steps[stage], 0))
        if step == KEYS:
            for row in loader.rows:
                keys.expand(ring.tile(stage), row)
    ring.cores.publish()
    if exists:
        ring.filled(stage).arrive()
