"""Which tile each of a token's picks is, and which picks are not routed."""

import tilelang.language as T

from cann_ops_tilelang._cuda.primitives import Buffer, Expr, bit, lane_index, materialize
from cann_ops_tilelang.attention.nsa.cuda.shapes import TILE
from cann_ops_tilelang.attention.nsa.cuda.walk import DONE
from cann_ops_tilelang.attention.nsa.selected.cuda.plan import NEAR_TILES, Blocks, UnroutedArguments


def picked_tile(block_indices: Buffer, row: tuple[Expr, Expr], pick: Expr, blocks: Blocks) -> Expr:
    """The tile of one of a token's `blocks.picks`, or a negative number. `row` is (head, token)."""
    block = T.min(
        block_indices[(*row, pick // blocks.tiles_per_block)],
        DONE // TILE // blocks.tiles_per_block,
    )
    return T.max(block, -1) * blocks.tiles_per_block + pick % blocks.tiles_per_block


class Unrouted(UnroutedArguments):
    def includes(self, blocks: Blocks, tile: Expr, position: Expr) -> Expr:
        nearby = position - tile * blocks.tile_keys <= self.reach
        return nearby | (tile < self.first_tiles) | (position < self.first_positions)

    def excludes(self, blocks: Blocks, tile: Expr, position: Expr) -> Expr:
        return ~self.includes(blocks, tile, position)


def is_near(word: Expr, distance: Expr) -> Expr:
    """Whether a token's word of `near` has the tile that begins this far before the token."""
    behind = T.cast(distance // TILE, T.uint32)
    return (behind <= NEAR_TILES) & (T.cast(word, T.uint32) >> (behind & NEAR_TILES) & 1 != 0)


@T.macro
def near_word(listed: Buffer, position: Expr, unrouted: Unrouted, blocks: Blocks) -> Expr:
    """The word of `near` for the lane's token, whose picked tiles are in its row of `listed`.

    Bit `i` says that the token picks the `i`-th tile before its own, and that this is not routed.
    """
    word = T.alloc_var(T.uint32)
    word = 0
    for pick in T.serial(blocks.picks):
        tile = materialize(listed[lane_index(), pick])
        behind = position // blocks.tile_keys - tile
        if (tile >= 0) & (behind >= 0) & unrouted.includes(blocks, tile, position):
            word |= bit(behind)
    return T.cast(word, T.int32)
