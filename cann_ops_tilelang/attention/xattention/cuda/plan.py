"""How the scores are cut into tiles, and the estimate into chunks. It needs no GPU."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from cann_ops_tilelang._cuda import AMPERE, HOPPER, is_data_centre
from cann_ops_tilelang._cuda.workspace import Workspace
from cann_ops_tilelang._sizes import ceil_div, even_share

TILE_ROWS, TILE_COLUMNS = 128, 256

_WORKSPACE_BYTES = 192 * 2**20
# Tiles are visited column by column, so a chunk's queries are read once for each column and must
# stay in L2. With this many row tiles they take at most 16 MiB.
_MOST_ROW_TILES = 32


class AttentionForm(NamedTuple):
    """What an attention kernel is compiled for."""

    dtype: str
    dim: int
    value_dim: int
    block_size: int
    capped: bool

    @property
    def is_wide(self) -> bool:
        """Whether the output takes so many registers that the rest must make do with fewer."""
        return self.value_dim > 160

    @property
    def ctas_per_sm(self) -> int:
        return 1 if self.is_wide else 128 // self.block_size

    def stages(self, arch: str) -> int:
        return 2 if arch == HOPPER else 1

    def tile_keys(self, arch: str) -> int:
        """A whole block, unless wide heads leave shared memory or registers for only a part."""
        shared_kib = 163 if arch == AMPERE else 226 if is_data_centre(arch) else 99
        # In 16-bit elements, and after the queries have had their share.
        capacity = shared_kib * 1024 // self.ctas_per_sm // 2 - self.block_size * self.dim
        most = capacity // (self.stages(arch) * (self.dim + self.value_dim))
        most = min(most, 64 if self.is_wide else self.block_size)
        return next((keys for keys in (128, 64) if keys <= most), 32)


class Grid(NamedTuple):
    """The tiles of a chunk of heads and rows that hold a visible score, as the GEMM takes them."""

    first_head: int  # an index into `batch * H`
    first_row: int
    row_tiles: int
    diagonal: int  # the last column that the first row sees
    head_tiles: int  # visible tiles of one head
    tiles: int  # visible tiles of all heads

    @classmethod
    def over(
        cls,
        heads: int,
        rows: int,
        columns: int,
        diagonal: int,
        first_head: int = 0,
        first_row: int = 0,
    ) -> "Grid":
        row_tiles = ceil_div(rows, TILE_ROWS)
        last_seen = (diagonal + (tile + 1) * TILE_ROWS - 1 for tile in range(row_tiles))
        head_tiles = sum(max(min(last, columns - 1) // TILE_COLUMNS + 1, 0) for last in last_seen)
        return cls(first_head, first_row, row_tiles, diagonal, head_tiles, head_tiles * heads)


class Scratch(NamedTuple):
    """What `block_masses` leaves for `block_sums`, for each head, row and tile of columns."""

    masses: Tensor  # the mass of each of the tile's blocks
    stats: Tensor  # the row's largest logit in the tile, and the sum of those masses


class Plan(NamedTuple):
    """The estimate takes this many heads and rows at a time."""

    heads: int
    rows: int
    workspace: Workspace[Scratch]


@functools.lru_cache(maxsize=64)
def make_plan(heads: int, rows: int, columns: int, block_rows: int, chunk_rows: int) -> Plan:
    """A chunk consists of whole tiles, so that no result depends on where chunks end."""
    column_tiles, tile_blocks = ceil_div(columns, TILE_COLUMNS), TILE_COLUMNS // block_rows
    row_bytes = 4 * column_tiles * (tile_blocks + 2)
    capacity = _WORKSPACE_BYTES // (TILE_ROWS * row_bytes)  # in row tiles, over all heads
    wanted = min(ceil_div(rows, TILE_ROWS), max(chunk_rows // TILE_ROWS, 1), _MOST_ROW_TILES)
    row_tiles = min(wanted, capacity)
    plan_heads, plan_rows = even_share(heads, capacity // row_tiles), row_tiles * TILE_ROWS
    workspace = Workspace(
        Scratch,
        masses=((plan_heads, plan_rows, column_tiles, tile_blocks), torch.float32),
        stats=((plan_heads, plan_rows, column_tiles, 2), torch.float32),
        limit=_WORKSPACE_BYTES,
    )
    return Plan(plan_heads, plan_rows, workspace)
