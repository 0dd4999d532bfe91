"""What one row sees of the grid of blocks, and where its scores lie."""

from dataclasses import dataclass

import tilelang.language as T

from cann_ops_tilelang._cuda.primitives import Buffer, Expr
from cann_ops_tilelang.attention.hisa.contract import Settings
from cann_ops_tilelang.attention.hisa.cuda import row_table
from cann_ops_tilelang.attention.hisa.cuda.shapes import TILE


@dataclass(frozen=True)
class Window:
    """One row's clamped window, `start <= end`.

    The row's token scores lie kept block after kept block, and a *column* is an index into them.
    The first and the last block are always kept, so only the *inner* blocks between them need a
    score. The row's block scores begin at the tile of means that holds its first inner block.
    """

    start: Expr
    end: Expr
    settings: Settings

    @property
    def first_block(self) -> Expr:
        return self.start // self.settings.block_size

    @property
    def last_block(self) -> Expr:
        return (self.end - 1) // self.settings.block_size

    @property
    def visible_blocks(self) -> Expr:
        """Meaningless for an empty window, but then at most 1."""
        return self.last_block - self.first_block + 1

    @property
    def drops_blocks(self) -> Expr:
        if self.settings.block_topk is None:
            return T.bool(False)
        return self.visible_blocks > self.settings.block_topk

    @property
    def kept_blocks(self) -> Expr:
        return T.Select(self.drops_blocks, self.settings.block_topk or 0, self.visible_blocks)

    @property
    def kept_keys(self) -> Expr:
        """The number of visible tokens in the kept blocks."""
        dropped = self.visible_blocks - self.kept_blocks
        return self.end - self.start - dropped * self.settings.block_size

    @property
    def drops_tokens(self) -> Expr:
        return self.kept_keys > self.settings.topk_tokens

    def is_long(self, max_short_keys: Expr) -> Expr:
        """Whether it is left out of the rounds that the host launches."""
        return self.end - self.start > max_short_keys

    @property
    def first_column(self) -> Expr:
        return self.start - self.first_block * self.settings.block_size

    @property
    def end_column(self) -> Expr:
        return self.first_column + self.kept_keys

    @property
    def first_scored_block(self) -> Expr:
        return (self.first_block + 1) // TILE * TILE

    @property
    def first_block_column(self) -> Expr:
        """Where the inner blocks begin among the row's block scores."""
        return self.first_block + 1 - self.first_scored_block

    @property
    def end_block_column(self) -> Expr:
        return self.last_block - self.first_scored_block

    def kept_block(self, chosen: Buffer, row: Expr, index: Expr) -> Expr:
        """The row's `index`-th kept block. Only rows that drop blocks have a row in `chosen`."""
        return T.if_then_else(self.drops_blocks, chosen[row, index], self.first_block + index)

    def position(self, chosen: Buffer, row: Expr, column: Expr) -> Expr:
        """The position of a column's token, relative to the start of the window."""
        size = self.settings.block_size
        return self.kept_block(chosen, row, column // size) * size + column % size - self.start


@T.macro
def load_window(table: Buffer, row: Expr, settings: Settings) -> Window:
    start = table[row_table.START, row]
    end = table[row_table.END, row]
    return Window(start, end, settings)
