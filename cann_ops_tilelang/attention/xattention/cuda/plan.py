"""How the scores are cut into tiles, and the estimate into chunks. Host side only."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from cann_ops_tilelang._cuda import AMPERE, HOPPER, is_data_centre
from cann_ops_tilelang._cuda.workspace import Workspace
from cann_ops_tilelang._sizes import ceil_div, even_share

TILE_ROWS, TILE_COLUMNS = 128, 256

_WORKSPACE_BYTES = 192 * 2**20
# Tiles run down a chunk's columns, so its queries must stay in L2: these are at most 16 MiB.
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
        """A whole block, unless wide heads leave room for only a part of it at a time."""
        shared_kib = 163 if arch == AMPERE else 226 if is_data_centre(arch) else 99
        room = shared_kib * 1024 // self.ctas_per_sm // 2 - self.block_size * self.dim
        most = room // (self.stages(arch) * (self.dim + self.value_dim))
        most = min(most, 64 if self.is_wide else self.block_size)
        return next((keys for keys in (128, 64) if keys <= most), 32)


class Grid(NamedTuple):
    """The tiles of some rows and heads that hold a visible score. Kernels take these fields."""

    first_head: int  # counted through the batch
    first_row: int
    row_tiles: int
    diagonal: int  # the last column that the first row sees
    head_tiles: int  # visible tiles of one head
    tiles: int

    @classmethod
    def over(
        cls, heads: tuple[int, int], rows: tuple[int, int], columns: int, diagonal: int
    ) -> "Grid":
        """`heads` and `rows` are each a first index and a count."""
        row_tiles = ceil_div(rows[1], TILE_ROWS)
        last_seen = (diagonal + (tile + 1) * TILE_ROWS - 1 for tile in range(row_tiles))
        head_tiles = sum(max(min(last, columns - 1) // TILE_COLUMNS + 1, 0) for last in last_seen)
        return cls(heads[0], rows[0], row_tiles, diagonal, head_tiles, head_tiles * heads[1])


class Scratch(NamedTuple):
    masses: Tensor
    stats: Tensor


class Plan(NamedTuple):
    """The estimate takes this many heads and rows at a time."""

    heads: int
    rows: int
    workspace: Workspace  # for each row and tile: the blocks' masses; their maximum and sum


@functools.lru_cache(maxsize=64)
def make_plan(heads: int, rows: int, columns: int, block_rows: int, chunk_rows: int) -> Plan:
    """A chunk is whole tiles, so that no result depends on where chunks end."""
    column_tiles = ceil_div(columns, TILE_COLUMNS)
    row_bytes = 4 * column_tiles * (TILE_COLUMNS // block_rows + 2)
    room = _WORKSPACE_BYTES // (TILE_ROWS * row_bytes)
    wanted = min(ceil_div(rows, TILE_ROWS), max(chunk_rows // TILE_ROWS, 1), _MOST_ROW_TILES)
    row_tiles = min(wanted, room)
    tiles = even_share(heads, room // row_tiles), row_tiles * TILE_ROWS, column_tiles
    masses, stats = (((*tiles, width), torch.float32) for width in (TILE_COLUMNS // block_rows, 2))
    return Plan(*tiles[:2], Workspace(Scratch, masses=masses, stats=stats, limit=_WORKSPACE_BYTES))
