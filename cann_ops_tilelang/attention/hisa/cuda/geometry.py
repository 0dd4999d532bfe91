"""Where blocks lie, and what one row sees of them. No other kernel file knows the block grid."""

from dataclasses import dataclass

import tilelang.language as T

from cann_ops_tilelang._cuda.primitives import Buffer, Expr
from cann_ops_tilelang.attention.hisa.contract import Settings
from cann_ops_tilelang.attention.hisa.cuda.plan import POOLED_TILE


def block_start(block: Expr, block_size: int) -> Expr:
    return block * block_size


def block_of(position: Expr, block_size: int) -> Expr:
    return position // block_size


@dataclass(frozen=True)
class Chunk:
    """Some rows and their windows: the first arguments of the kernels that take a row at a time."""

    window_start: Buffer
    window_end: Buffer
    keys: Expr
    first_row: Expr
    rows: Expr


@dataclass(frozen=True)
class Window:
    """One row's clamped window, `start <= end`.

    The row's token scores lie kept block after kept block, and a *slot* is an index into them.
    Its block scores begin at the pooled tile that holds its first inner block.
    """

    start: Expr
    end: Expr
    settings: Settings

    @property
    def first_block(self) -> Expr:
        return block_of(self.start, self.settings.block_size)

    @property
    def last_block(self) -> Expr:
        return block_of(self.end - 1, self.settings.block_size)

    @property
    def visible_blocks(self) -> Expr:
        """Meaningless for an empty window, but then at most 1."""
        return self.last_block - self.first_block + 1

    @property
    def drops_blocks(self) -> Expr:
        return self.visible_blocks > self.settings.block_topk

    @property
    def kept_blocks(self) -> Expr:
        return T.min(self.visible_blocks, self.settings.block_topk)

    @property
    def candidates(self) -> Expr:
        dropped = self.visible_blocks - self.kept_blocks
        return self.end - self.start - dropped * self.settings.block_size

    @property
    def drops_tokens(self) -> Expr:
        return self.candidates > self.settings.topk_tokens

    @property
    def first_slot(self) -> Expr:
        return self.start - block_start(self.first_block, self.settings.block_size)

    @property
    def first_pooled_tile(self) -> Expr:
        return (self.first_block + 1) // POOLED_TILE

    @property
    def pooled_tiles(self) -> Expr:
        """Tiles that hold the inner blocks. The first and last block are kept without a score."""
        return (self.last_block - 1) // POOLED_TILE - self.first_pooled_tile + 1

    def kept_block(self, chosen: Buffer, row: Expr, index: Expr) -> Expr:
        """The row's `index`-th kept block. Only rows that drop blocks have a row in `chosen`."""
        return T.if_then_else(self.drops_blocks, chosen[row, index], self.first_block + index)

    def position(self, chosen: Buffer, row: Expr, slot: Expr) -> Expr:
        """A slot's position, relative to the start of the window."""
        size = self.settings.block_size
        block = self.kept_block(chosen, row, slot // size)
        return block_start(block, size) + slot % size - self.start


@T.macro
def load_window(chunk: Chunk, row: Expr, settings: Settings) -> Window:
    start = T.clamp(chunk.window_start[chunk.first_row + row], 0, chunk.keys)
    end = T.clamp(chunk.window_end[chunk.first_row + row], start, chunk.keys)
    return Window(start, end, settings)
