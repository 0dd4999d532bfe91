"""The walk over the union of the tiles that a CTA's tokens pick."""

from collections.abc import Callable
from dataclasses import dataclass

import tilelang.language as T
from tilelang.language.meta import inline

from cann_ops_tilelang._cuda.primitives import Buffer, Expr, fill_shared, lane_index, materialize
from cann_ops_tilelang._cuda.tiles import own_row
from cann_ops_tilelang._sizes import ceil_div
from cann_ops_tilelang.attention.nsa.cuda.packing import QueryTile
from cann_ops_tilelang.attention.nsa.cuda.shapes import Heads
from cann_ops_tilelang.attention.nsa.cuda.walk import DONE
from cann_ops_tilelang.attention.nsa.selected.cuda.picks import picked_tile
from cann_ops_tilelang.attention.nsa.selected.cuda.plan import Blocks

# Whether to visit a tile that a position picks.
Wanted = Callable[[Blocks, Expr, Expr], Expr]


@dataclass(frozen=True)
class UnionWalk:
    """Every warp does the same multiway merge of the tokens' sorted lists.

    A lane has one token of each *word* of 32.
    """

    upcoming: Buffer
    current: Buffer
    lists: Buffer  # [tokens, picks + 1], each ascending and then `DONE`
    cursors: Buffer  # one for each of the lane's tokens
    fronts: Buffer  # the tiles at those cursors
    choosers: Buffer  # a bit for each token that chose `current`
    queries: QueryTile
    group: int
    tile_keys: int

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
        end = self.queries.position(token) + 1 - self.current[0] * self.tile_keys
        return 0, materialize(T.Select(chose != 0, T.min(end, self.tile_keys), 0))


def _lane_token(word: int) -> Expr:
    return word * 32 + lane_index()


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
    tokens, picks, threads = 32 * words, blocks.picks, 2 * rows
    lists = T.alloc_shared((tokens, picks + 1), T.int32)
    _sort_lists(block_indices, blocks, wanted, kv_head, queries, lists, threads)
    upcoming, current = T.alloc_local((1,), T.int32), T.alloc_local((1,), T.int32)
    cursors, fronts = T.alloc_local((words,), T.int32), T.alloc_local((words,), T.int32)
    choosers = T.alloc_local((words,), T.uint32)
    for word in tuple(range(words)):
        cursors[word] = 0
        fronts[word] = lists[_lane_token(word), 0]
    walk = UnionWalk(
        upcoming, current, lists, cursors, fronts, choosers, queries, heads.group, blocks.tile_keys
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
    """Fill `lists` with the picks that are wanted and causally visible, in ascending order.

    A thread finds the rank of a pick by counting those that come before it.
    """
    fill_shared(lists, DONE, threads)
    T.sync_threads()
    index = T.alloc_var(T.int32)
    index = T.get_thread_binding()
    while index < queries.tokens * blocks.picks:
        token, pick = index // blocks.picks, index % blocks.picks
        row = kv_head, materialize(queries.first_token + token)
        tile = materialize(picked_tile(block_indices, row, pick, blocks))
        position = materialize(queries.position(token))
        last_key = T.min(position, queries.sequence.keys - 1)
        if (tile >= 0) & wanted(blocks, tile, position) & (tile * blocks.tile_keys <= last_key):
            rank = T.alloc_var(T.int32)
            rank = 0
            for other_pick in T.serial(blocks.picks):
                other = materialize(picked_tile(block_indices, row, other_pick, blocks))
                earlier = (other < tile) | ((other == tile) & (other_pick < pick))
                rank += T.cast((other >= 0) & wanted(blocks, other, position) & earlier, T.int32)
            lists[token, rank] = tile
        index += threads
    T.sync_threads()
