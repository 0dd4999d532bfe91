"""Fills the forward pass's stages.

The loaders run on across items, so the next one's queries and keys arrive while this one ends.
"""

from dataclasses import dataclass

import tilelang.language as T

from cann_ops_tilelang._cuda import panels
from cann_ops_tilelang._cuda.barriers import Team
from cann_ops_tilelang._cuda.panels import ROW_LANES
from cann_ops_tilelang._cuda.primitives import Buffer, Expr, materialize
from cann_ops_tilelang.attention.mla.cuda import keys, lists
from cann_ops_tilelang.attention.mla.cuda.keys import Cache, Share
from cann_ops_tilelang.attention.mla.cuda.lists import Lists
from cann_ops_tilelang.attention.mla.cuda.stages import KEYS, Items, Ring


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

    @property
    def is_awaited(self) -> Expr:
        """Until it has handed on the step that ends the CTA, which may take one `refill` more."""
        lag = 0 if self.ring.alternates else self.sources.ctas
        return self.cursor[_ITEM] - lag < self.sources.items.count


# The registers of `Loader.cursor`.
_ITEM, _QUERY, _OFFSET, _TILE, _TILES_LEFT = range(5)


@T.macro
def start(ring: Ring, sources: Sources, team: Team, cta: Expr) -> Loader:
    counts = panels.table((team.count, team.threads // 32), T.int32)
    cursor = T.alloc_local((5,), T.int32)
    indices = T.alloc_local((ring.shape.keys * ROW_LANES // team.threads,), T.int32)
    cursor[_ITEM] = cta - sources.ctas
    cursor[_TILES_LEFT] = 0
    return Loader(ring, sources, team, counts, cursor, indices)


@T.macro
def refill(loader: Loader, stage: Expr, is_first: Expr) -> None:
    """Start the next step's fetch into a stage that this warp has done with, and hand one on."""
    ring, team = loader.ring, loader.team
    if team.count == 1:
        team.sync()
    elif loader.share.has_rope:
        # Its RoPE values will overwrite the probabilities, which the other team reads too.
        ring.weights_used(stage).sync()
    else:
        ring.weights_used(stage).arrive()
        team.sync()
    _fetch_step(loader, stage)
    if ring.alternates:
        T.cp_async_barrier_noinc(ring.landed[stage])
        T.sync_warp()
        if panels.lane() == 0:
            T.barrier_arrive(ring.landed[stage])
    elif not is_first:
        _publish_step(loader, ring.before(stage))


@T.macro
def _fetch_step(loader: Loader, stage: Expr) -> None:
    cursor = loader.cursor
    has_keys = materialize(cursor[_TILES_LEFT]) > 0
    if has_keys:
        _fetch_keys(loader, stage)
    else:
        cursor[_ITEM] += loader.sources.ctas
        if cursor[_ITEM] < loader.sources.items.count:
            _begin_item(loader, stage)
    T.ptx_commit_group()
    if loader.team.thread == 0:
        step = T.Select(has_keys, KEYS, cursor[_ITEM])
        panels.store_shared_unfenced(loader.ring.steps, (loader.team.index, stage), step)


@T.macro
def _begin_item(loader: Loader, stage: Expr) -> None:
    sources, cursor, shape, team = loader.sources, loader.cursor, loader.ring.shape, loader.team
    query, split, group = sources.items.decode(cursor[_ITEM])
    cursor[_QUERY] = query
    cursor[_TILE] = split
    cursor[_OFFSET] = lists.offset_of(sources.lists, cursor[_QUERY])
    _read_indices(loader)
    source = sources.q, cursor[_QUERY], materialize(group * shape.heads)
    keys.fetch_heads(*source, loader.ring.tile(stage), shape.heads, team.threads, loader.share)
    walk = cursor[_QUERY], shape.keys, cursor[_TILE], sources.items.splits
    cursor[_TILES_LEFT] = lists.count_tiles(sources.lists, *walk, team, loader.counts)
    following = cursor[_ITEM] + sources.ctas
    if following < sources.items.count:
        lists.prefetch(sources.lists, sources.items.decode(following)[0], team)


@T.macro
def _read_indices(loader: Loader) -> None:
    first = loader.cursor[_TILE] * loader.ring.shape.keys
    for i, row in enumerate(loader.rows):
        loader.indices[i] = loader.sources.lists.index(loader.cursor[_QUERY], first + row)


@T.macro
def _fetch_keys(loader: Loader, stage: Expr) -> None:
    ring, sources, cursor = loader.ring, loader.sources, loader.cursor
    count = len(loader.rows)
    slots = [sources.lists.slot(loader.indices[i], cursor[_OFFSET]) for i in range(count)]
    cursor[_TILE] += sources.items.splits
    cursor[_TILES_LEFT] -= 1
    _read_indices(loader)
    if loader.team.index == 0:
        bits = sum(T.Select(slot.exists, 1 << i, 0) for i, slot in enumerate(slots))
        panels.store_shared_unfenced(ring.exists, (stage, loader.team.thread // ROW_LANES), bits)
    keys.fetch(sources.cache, slots, ring.tile(stage), loader.rows, loader.share)


@T.macro
def _publish_step(loader: Loader, stage: Expr) -> None:
    """The fetch of the step after it stays in flight."""
    ring = loader.ring
    T.ptx_wait_group(1)
    if loader.sources.cache.quantized:
        T.sync_warp()
        step = materialize(ring.steps[loader.team.index, stage])
        if step == KEYS:
            # Beside WGMMA's output there are registers for one row.
            at_once = 1 if ring.shape.uses_wgmma else len(loader.rows)
            for first in tuple(range(0, len(loader.rows), at_once)):
                keys.expand(ring.tile(stage), loader.rows[first : first + at_once], loader.share)
    ring.cores.fence()
    ring.filled(stage).arrive()
