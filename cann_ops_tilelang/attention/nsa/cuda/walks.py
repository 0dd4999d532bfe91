"""The tiles of keys that a tile of queries visits, in ascending order.

A walk looks one tile ahead, so that a kernel can fetch `upcoming` while it works on `current`.
"""

from collections.abc import Callable
from dataclasses import dataclass

import tilelang.language as T
from tilelang.language.meta import inline

from cann_ops_tilelang._cuda.primitives import (
    Buffer,
    Expr,
    fill_shared,
    materialize,
)
from cann_ops_tilelang._cuda.tiles import HALVES, own_row
from cann_ops_tilelang._sizes import ceil_div
from cann_ops_tilelang.attention.nsa.cuda.geometry import Band, QueryTile
from cann_ops_tilelang.attention.nsa.cuda.plan import TILE, Blocks, Heads

# Later than any tile.
DONE = 2**31 - 1

# Whether to visit a tile that a position lists.
Wanted = Callable[[Blocks, Expr, Expr], Expr]


def listed_tile(block_indices: Buffer, row: tuple[Expr, Expr], slot: Expr, blocks: Blocks) -> Expr:
    """The tile in one of a token's `blocks.slots`, or a negative number."""
    block = T.min(block_indices[(*row, slot // blocks.parts)], DONE // TILE // blocks.parts)
    return T.max(block, -1) * blocks.parts + slot % blocks.parts


@dataclass(frozen=True)
class BandWalk:
    """The consecutive tiles that hold the queries' bands."""

    upcoming: Buffer
    current: Buffer
    end: Expr
    seen: list[tuple[Expr, Expr]]  # the keys that each of the thread's rows sees

    @inline
    def advance(self) -> None:
        self.current[0] = self.upcoming[0]
        self.upcoming[0] = T.Select(
            (self.current[0] + 1) * TILE < self.end, self.current[0] + 1, DONE
        )

    def visible(self, half: int) -> tuple[Expr, Expr]:
        begin, end = (key - self.current[0] * TILE for key in self.seen[half])
        return materialize(T.max(begin, 0)), materialize(T.min(end, TILE))


@T.macro
def walk_band(band: Band, queries: QueryTile, heads: Heads) -> BandWalk:
    upcoming, current = T.alloc_local((1,), T.int32), T.alloc_local((1,), T.int32)
    begin = materialize(band.begin(queries.position(0)))
    end = materialize(T.min(band.end(queries.position(queries.tokens - 1)), queries.sequence.keys))
    upcoming[0] = T.Select(begin < end, begin // TILE, DONE)
    positions = [queries.position(own_row(half) // heads.group) for half in HALVES]
    seen = [(materialize(band.begin(p)), materialize(band.end(p))) for p in positions]
    return BandWalk(upcoming, current, end, seen)


@dataclass(frozen=True)
class UnionWalk:
    """The union of the queries' blocks: every warp merges their sorted lists, a token in a lane."""

    upcoming: Buffer
    current: Buffer
    lists: Buffer  # [tokens, slots + 1], each ascending and then `DONE`
    cursors: Buffer  # one for each of the lane's tokens
    fronts: Buffer  # the tiles at those cursors
    choosers: Buffer  # a bit for each token that chose `current`
    queries: QueryTile
    group: int
    span: int

    @property
    def _words(self) -> tuple[int, ...]:
        return tuple(range(int(self.cursors.shape[0])))

    @inline
    def advance(self) -> None:
        self.current[0] = self.upcoming[0]
        for word in self._words:
            self.choosers[word] = T.cast(T.ballot(self.fronts[word] == self.current[0]), T.uint32)
            # A block that is listed twice counts once.
            while self.fronts[word] == self.current[0]:
                self.cursors[word] += 1
                self.fronts[word] = self.lists[_lane_token(word), self.cursors[word]]
        self.look_ahead()

    @inline
    def look_ahead(self) -> None:
        self.upcoming[0] = DONE
        for word in self._words:
            self.upcoming[0] = T.min(self.upcoming[0], self.fronts[word])
        self.upcoming[0] = T.warp_reduce_min(self.upcoming[0])

    def visible(self, half: int) -> tuple[Expr, Expr]:
        token = own_row(half) // self.group
        choosers = self.choosers[0]
        for word in self._words[1:]:
            choosers = T.Select(token // 32 == word, self.choosers[word], choosers)
        chose = choosers >> T.cast(token % 32, T.uint32) & 1
        end = self.queries.position(token) + 1 - self.current[0] * self.span
        return 0, materialize(T.Select(chose != 0, T.min(end, self.span), 0))


def _lane_token(word: int) -> Expr:
    return word * 32 + T.get_thread_binding() % 32


@T.macro
def walk_union(
    block_indices: Buffer,
    blocks: Blocks,
    wanted: Wanted,
    kv_head: Expr,
    queries: QueryTile,
    heads: Heads,
    rows: int,
) -> UnionWalk:
    # Rounded up, so that even a row beyond the last whole token has a bit, which is never set.
    words = ceil_div(rows, 32 * heads.group)
    tokens, slots, threads = 32 * words, blocks.slots, 2 * rows
    lists = T.alloc_shared((tokens, slots + 1), T.int32)
    _sort_lists(block_indices, blocks, wanted, kv_head, queries, lists, threads)
    upcoming, current = T.alloc_local((1,), T.int32), T.alloc_local((1,), T.int32)
    cursors, fronts = T.alloc_local((words,), T.int32), T.alloc_local((words,), T.int32)
    choosers = T.alloc_local((words,), T.uint32)
    for word in tuple(range(words)):
        cursors[word] = 0
        fronts[word] = lists[_lane_token(word), 0]
    walk = UnionWalk(
        upcoming, current, lists, cursors, fronts, choosers, queries, heads.group, blocks.span
    )
    walk.look_ahead()
    return walk


@T.macro
def _sort_lists(
    block_indices: Buffer,
    blocks: Blocks,
    wanted: Wanted,
    kv_head: Expr,
    queries: QueryTile,
    lists: Buffer,
    threads: int,
) -> None:
    """A thread finds the place of an entry by counting those that come before it."""
    fill_shared(lists, DONE, threads)
    T.sync_threads()
    entry = T.alloc_var(T.int32)
    entry = T.get_thread_binding()
    while entry < queries.tokens * blocks.slots:
        token, slot = entry // blocks.slots, entry % blocks.slots
        row = kv_head, materialize(queries.first_token + token)
        tile = materialize(listed_tile(block_indices, row, slot, blocks))
        position = materialize(queries.position(token))
        last_key = T.min(position, queries.sequence.keys - 1)
        if (tile >= 0) & wanted(blocks, tile, position) & (tile * blocks.span <= last_key):
            place = T.alloc_var(T.int32)
            place = 0
            for other_slot in T.serial(blocks.slots):
                other = materialize(listed_tile(block_indices, row, other_slot, blocks))
                earlier = (other < tile) | ((other == tile) & (other_slot < slot))
                place += T.cast((other >= 0) & wanted(blocks, other, position) & earlier, T.int32)
            lists[token, place] = tile
        entry += threads
    T.sync_threads()
