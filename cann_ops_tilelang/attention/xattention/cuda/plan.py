"""How the strided score matrix is cut into tiles, and the estimate into chunks. Host side only."""

from collections.abc import Iterator
from typing import NamedTuple

from cann_ops_tilelang._sizes import ceil_div, even_share

TILE_ROWS, TILE_COLUMNS = 128, 256

_WORKSPACE_BYTES = 192 * 2**20
# Tiles run down a chunk's columns, so its queries must stay in L2: these are at most 16 MiB.
_MOST_ROW_TILES = 32


class Grid(NamedTuple):
    """The tiles of some rows and heads that hold a visible score. Kernels take these fields."""

    first_head: int  # counted through the batch
    first_row: int
    row_tiles: int
    diagonal: int  # the last column that the first row sees
    head_tiles: int  # visible tiles of one head
    tiles: int

    @classmethod
    def over(cls, heads: range, rows: range, columns: int, diagonal: int) -> "Grid":
        row_tiles = ceil_div(len(rows), TILE_ROWS)
        last_seen = (diagonal + (tile + 1) * TILE_ROWS - 1 for tile in range(row_tiles))
        head_tiles = sum(max(min(last, columns - 1) // TILE_COLUMNS + 1, 0) for last in last_seen)
        return cls(heads[0], rows[0], row_tiles, diagonal, head_tiles, head_tiles * len(heads))


class Chunk(NamedTuple):
    heads: range
    rows: range


class Plan(NamedTuple):
    """The shape of the estimate's workspace, which every chunk uses in turn."""

    heads: int
    rows: int
    column_tiles: int

    def chunks(self, all_heads: int, all_rows: int) -> Iterator[Chunk]:
        for row in range(0, all_rows, self.rows):
            for head in range(0, all_heads, self.heads):
                yield Chunk(
                    range(head, min(head + self.heads, all_heads)),
                    range(row, min(row + self.rows, all_rows)),
                )


def make_plan(heads: int, rows: int, columns: int, block_rows: int, chunk_rows: int) -> Plan:
    """A chunk is whole tiles, so that no result depends on where chunks end."""
    column_tiles = ceil_div(columns, TILE_COLUMNS)
    # For each row and tile: a mass for each block, a maximum and a sum.
    row_bytes = 4 * column_tiles * (TILE_COLUMNS // block_rows + 2)
    room = _WORKSPACE_BYTES // (TILE_ROWS * row_bytes)
    wanted = min(ceil_div(rows, TILE_ROWS), max(chunk_rows // TILE_ROWS, 1), _MOST_ROW_TILES)
    row_tiles = min(wanted, room)
    return Plan(even_share(heads, room // row_tiles), row_tiles * TILE_ROWS, column_tiles)
