"""A cursor over the tiles of keys in the blocks that one row of the mask keeps.

Each warp has its own, so warps need no barrier to advance. It loads the mask's entries for 32 tiles
at once, one in each lane, and a ballot turns them into a bit mask.
"""

from dataclasses import dataclass

import tilelang.language as T

from cann_ops_tilelang._cuda.primitives import Buffer, Expr, lane_index, materialize


@dataclass(frozen=True)
class Cursor:
    mask: Buffer
    row: Expr
    block_tiles: int  # the number of tiles in a block
    end: Expr  # the first tile that no query sees
    unread: Buffer  # the first tile whose entry has not been loaded
    pending: Buffer  # a bit for each of the 32 tiles before that, set if it is kept and unvisited
    current: Buffer

    @property
    def tile(self) -> Expr:
        """The tile at which `advance` stopped, or -1 after the last kept one."""
        return self.current[0]


@T.macro
def start(mask: Buffer, row: Expr, block_tiles: int, end: Expr) -> Cursor:
    unread = T.alloc_local((1,), T.int32)
    pending = T.alloc_local((1,), T.uint32)
    current = T.alloc_local((1,), T.int32)
    unread[0] = 0
    pending[0] = 0
    return Cursor(mask, row, block_tiles, end, unread, pending, current)


@T.macro
def advance(cursor: Cursor) -> None:
    unread, pending = cursor.unread, cursor.pending
    while pending[0] == 0 and unread[0] < cursor.end:
        tile = materialize(unread[0] + lane_index())
        block = materialize(T.min(tile, cursor.end - 1) // cursor.block_tiles)
        kept = materialize(cursor.mask[cursor.row, block])
        pending[0] = T.cast(T.ballot_sync(kept != 0 and tile < cursor.end), T.uint32)
        unread[0] += 32
    lowest = T.__ffs(pending[0]) - 1
    cursor.current[0] = T.Select(pending[0] == 0, -1, unread[0] - 32 + lowest)
    pending[0] &= pending[0] - 1
