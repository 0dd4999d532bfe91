"""How a team of the forward pass's producer walks a query's lists, a tile at a time.

Each list is cut into tiles of its own, and those of the second are numbered after those of the
first. So a tile has keys from one cache only, and a split takes every `stride`-th tile of both.

Every warp reads all of a tile's indices, a step before it needs them. So all agree without a
barrier on whether the tile is empty, and only then search for the next one that is not.
"""

from dataclasses import dataclass

import tilelang.language as T

from cann_ops_tilelang._cuda import l2, lists, panels
from cann_ops_tilelang._cuda.barriers import Team
from cann_ops_tilelang._cuda.lists import Lists, Slot
from cann_ops_tilelang._cuda.panels import store_shared_unfenced
from cann_ops_tilelang._cuda.primitives import Buffer, Expr, address_of, materialize, widen
from cann_ops_tilelang._sizes import ceil_div

# The registers of `Walk.cursor`: the query, its offset, and the next tile.
_QUERY, _OFFSET, _TILE = range(3)
_READS_IN_FLIGHT = 8

# Given a branch around each read, nvcc would wait for one before it started the next.
PRELUDE = """
__device__ __forceinline__ int read_index(uint64_t list, int position, int entries) {
  int index = -1;
  asm volatile("{.reg .pred p; setp.lt.s32 p, %2, %3; @p ld.global.s32 %0, [%1];}"
      : "+r"(index) : "l"((const int*)list + position), "r"(position), "r"(entries));
  return index;
}
"""


@dataclass(frozen=True)
class TiledLists:
    """A list without tiles is not read."""

    first: Lists
    extra: Lists | None
    first_tiles: Expr
    tiles: Expr  # of both
    keys: int  # in a tile

    def index(self, query: Expr, tile: Expr, key: Expr) -> Expr:
        """Past the end of either list it is -1."""
        start, entries = _start_of(self.first, query), self.first.entries
        if self.extra is not None:
            in_first = tile < self.first_tiles
            start = T.Select(in_first, start, _start_of(self.extra, query))
            entries = T.Select(
                in_first, entries, T.Select(tile < self.tiles, self.extra.entries, 0)
            )
            tile = T.Select(in_first, tile, tile - self.first_tiles)
        return T.call_extern(T.int32, "read_index", start, tile * self.keys + key, entries)


def _start_of(key_lists: Lists, query: Expr) -> Expr:
    """The address of a query's list."""
    return address_of(key_lists.indices) + widen(query) * widen(4 * key_lists.entries)


@dataclass(frozen=True)
class Walk:
    lists: TiledLists
    stride: Expr
    team: Team
    nearest: Buffer  # [teams, warps] in shared memory, for `skip_empty_tiles`
    cursor: Buffer
    # Of the next tile. Lane `i` has those of the keys `i`, `32 + i` and so on, or else `i % 16`.
    indices: Buffer

    @property
    def has_tile(self) -> Expr:
        return self.cursor[_TILE] < self.lists.tiles

    @property
    def is_in_first(self) -> Expr:
        return self.cursor[_TILE] < self.lists.first_tiles

    def slot(self, key_lists: Lists, word: Expr = 0) -> Slot:
        """That of `indices[word]`, given the list that the next tile is in."""
        index = T.Select(word == 0, self.indices[0], self.indices[self.indices.shape[0] - 1])
        return key_lists.slot(index, self.cursor[_OFFSET] if key_lists is self.lists.first else 0)


@T.macro
def allocate(key_lists: TiledLists, stride: Expr, team: Team) -> Walk:
    """It has no tile until `begin`."""
    nearest = panels.table((team.count, team.threads // 32), T.int32)
    cursor = T.alloc_local((3,), T.int32)
    indices = T.alloc_local((ceil_div(key_lists.keys, 32),), T.int32)
    cursor[_TILE] = key_lists.tiles
    return Walk(key_lists, stride, team, nearest, cursor, indices)


@T.macro
def begin(walk: Walk, query: Expr, tile: Expr) -> None:
    walk.cursor[_QUERY] = query
    walk.cursor[_TILE] = tile
    _read_indices(walk)
    walk.cursor[_OFFSET] = lists.offset_of(walk.lists.first, walk.cursor[_QUERY])


@T.macro
def advance(walk: Walk) -> None:
    walk.cursor[_TILE] += walk.stride
    _read_indices(walk)


@T.macro
def _read_indices(walk: Walk) -> None:
    cursor = walk.cursor
    for i in T.unroll(walk.indices.shape[0]):
        key = 32 * i + (panels.lane() & walk.lists.keys - 1)
        walk.indices[i] = walk.lists.index(cursor[_QUERY], cursor[_TILE], key)


@T.macro
def skip_empty_tiles(walk: Walk) -> None:
    """Move on to the next tile with an index >= 0, or to the end. The whole team must call this."""
    none_listed = materialize(
        T.all_sync(walk.indices[0] & walk.indices[walk.indices.shape[0] - 1] < 0)
    )
    must_search = materialize(T.Select(walk.has_tile, none_listed, 0))
    if must_search != 0:
        _search(walk)
        _read_indices(walk)


@T.macro
def _search(walk: Walk) -> None:
    """In each round, the team reads the next `reach` tiles of its split."""
    team, cursor, keys = walk.team, walk.cursor, walk.lists.keys
    at_once, warps = team.threads // keys, team.threads // 32
    reach = _READS_IN_FLIGHT * at_once
    ahead = [n * at_once + team.thread // keys for n in range(_READS_IN_FLIGHT)]
    indices, empty_tiles = T.alloc_local((_READS_IN_FLIGHT,), T.int32), T.alloc_var(T.int32)
    empty_tiles = reach
    while (empty_tiles == reach) & walk.has_tile:
        for n, tiles_ahead in enumerate(ahead):
            tile = materialize(cursor[_TILE] + tiles_ahead * walk.stride)
            indices[n] = walk.lists.index(cursor[_QUERY], tile, team.thread % keys)
        for n, tiles_ahead in enumerate(ahead):
            empty_tiles = T.min(empty_tiles, T.Select(indices[n] >= 0, tiles_ahead, reach))
        place = team.index, team.thread // 32
        store_shared_unfenced(walk.nearest, place, T.warp_reduce_min(empty_tiles))
        team.sync()
        empty_tiles = T.warp_reduce_min(walk.nearest[team.index, team.thread % warps])
        team.sync()
        cursor[_TILE] += empty_tiles * walk.stride


@T.macro
def prefetch_lists(walk: Walk, query: Expr) -> None:
    """Prefetch the start of a query's lists into L2. Each thread asks for a line of 32 entries."""
    for key_lists in (walk.lists.first, walk.lists.extra):
        if key_lists is not None:
            entry = T.min(walk.team.thread * 32, key_lists.entries - 1)
            l2.prefetch_at(_start_of(key_lists, query) + widen(4 * entry))
