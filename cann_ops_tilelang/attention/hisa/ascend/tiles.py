"""The order in which the scorer visits rows and keys, and where it finds the keys.

A tile of keys takes longer to load than to multiply. So rows are scored in groups, and a tile stays
on chip for as long as the next row of the group needs the same keys.

A row group's tiles are interleaved among some work items, and the work items of all groups go to
the cores round-robin. A group with more tiles gets more work items, so the lengths on the device
decide over how many cores a row is spread.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Protocol

import tilelang.ascend.language as T
from tilelang.language.meta import inline

from cann_ops_tilelang._ascend.dialect import Buffer, Scalar, materialize
from cann_ops_tilelang._sizes import ceil_div

from .plan import (
    BLOCKS_TO_SCORE,
    COLUMNS_TO_SCORE,
    FIRST_MEAN,
    GROUP_BLOCKS,
    GROUP_COLUMNS,
    ORIGIN,
    ROW_GROUP,
)

TILE = 256  # keys; two tiles of dimension 128 fill L0B

_SPREAD_TILES = 32  # `spread` is the number of work items for this many tiles
_UNSHARED = -1  # the origin of a tile on chip that no other row can reuse


class KeyRange(NamedTuple):
    """Keys of a tile that are contiguous in GM, and so take one copy."""

    offset: Scalar  # in the tile
    count: Scalar
    keys: Buffer  # regions of GM
    scales: Buffer


class Reader(Protocol):
    tile_keys: int

    def copy_range(self, load: Scalar, key_range: KeyRange) -> None: ...

    def skip_page(self, load: Scalar, offset: Scalar, size: int) -> None:
        """Stand in for a page that is outside the cache, at this offset of the tile."""


class Visitor(Reader, Protocol):
    """What one core does at each point of the walk.

    `turn` counts the row groups that the core has loaded, `load` its tiles of keys, and `step` the
    tiles that it has scored. Each picks a stage of the buffers that change at its rate.
    """

    def load_group(self, turn: Scalar, first_row: Scalar) -> None: ...

    def load_tile(self, load: Scalar, read_ranges: Callable[[], None]) -> None: ...

    def score_tile(
        self, turn: Scalar, load: Scalar, step: Scalar, row: Scalar, member: Scalar, tile: Scalar
    ) -> None: ...


class Storage(Protocol):
    """Where keys lie: `Contiguous`, or in pages."""

    is_paged: bool

    def read(
        self,
        reader: Reader,
        load: Scalar,
        origin: Scalar,
        first: Scalar,
        offset: Scalar,
        count: Scalar,
    ) -> None:
        """Have `count` keys, from the `first` after `origin`, copied to `offset` in the tile."""

    def read_span(
        self, reader: Reader, load: Scalar, origin: Scalar, first: Scalar, count: Scalar
    ) -> None:
        """The same to the tile's start, for keys that may fill several pages."""


class Contiguous:
    is_paged = False

    def __init__(self, keys: Buffer, scales: Buffer) -> None:
        self.keys, self.scales = keys, scales

    @inline
    def read(
        self,
        reader: Reader,
        load: Scalar,
        origin: Scalar,
        first: Scalar,
        offset: Scalar,
        count: Scalar,
    ) -> None:
        # Unless it can see that a copy ends inside the buffer, TileLang would pad the tile.
        start = materialize(origin + first)
        T.assume(count > 0 and start + count <= self.keys.shape[0])
        own = slice(start, start + count)
        reader.copy_range(load, KeyRange(offset, count, self.keys[own, :], self.scales[own]))

    def read_span(
        self, reader: Reader, load: Scalar, origin: Scalar, first: Scalar, count: Scalar
    ) -> None:
        self.read(reader, load, origin, first, 0, count)


def spread_for(rows: int, cores: int) -> int:
    """How many work items a row group gets for every 32 of its tiles.

    Groups of 16 tiles then give every core about four. More would cost more, as each core that has
    a work item of a group loads the group's queries.
    """
    return min(ceil_div(8 * cores, ceil_div(rows, ROW_GROUP)), _SPREAD_TILES)


class Tiles:
    """The keys of each row's columns or, with no `block_size`, the means of its blocks.

    Nothing after a row's last key is loaded for it. A page's unused slots may hold NaN, which must
    not reach the cube.
    """

    def __init__(
        self, plan: Buffer, kept_blocks: Buffer, storage: Storage, block_size: int | None
    ) -> None:
        self.plan, self.kept_blocks, self.storage = plan, kept_blocks, storage
        self.rows, self.block_size = plan.shape[1], block_size
        self.origin, self.count, self.longest = (
            (FIRST_MEAN, BLOCKS_TO_SCORE, GROUP_BLOCKS)
            if block_size is None
            else (ORIGIN, COLUMNS_TO_SCORE, GROUP_COLUMNS)
        )

    def _drops_blocks(self, row: Scalar) -> Scalar:
        return self.block_size is not None and self.plan[BLOCKS_TO_SCORE, row] > 0

    @inline
    def _read_ranges(
        self,
        reader: Reader,
        load: Scalar,
        row: Scalar,
        origin: Scalar,
        is_gathered: Scalar,
        tile: Scalar,
        count: Scalar,
    ) -> None:
        size = self.block_size
        if size is None:
            self.storage.read(reader, load, origin, tile * TILE, 0, T.min(TILE, count))
        elif self.storage.is_paged or is_gathered:
            block = T.alloc_var("int32")
            for i in T.serial(TILE // size):
                if i * size < count:
                    block = tile * (TILE // size) + i
                    if is_gathered:
                        block = self.kept_blocks[row, block]
                    keys = T.min(size, count - i * size)
                    self.storage.read(reader, load, origin, block * size, i * size, keys)
        else:
            self.storage.read(reader, load, origin, tile * TILE, 0, T.min(TILE, count))

    @inline
    def walk(self, core: Scalar, cores: int, spread: Scalar, visitor: Visitor) -> None:
        """Visit one AI core's tiles. Its three cores all walk here, so they agree on the order."""
        # Variables, not expressions, which TileLang would spell out again at every use.
        work_item, tile = T.alloc_var("int32", init=core), T.alloc_var("int32")
        held_origin, held_count = T.alloc_var("int32"), T.alloc_var("int32", init=0)
        turn = T.alloc_var("int32", init=0)
        load, step = T.alloc_var("int32", init=0), T.alloc_var("int32", init=0)

        for row_group in T.serial(T.ceildiv(self.rows, ROW_GROUP)):
            first_row = row_group * ROW_GROUP
            tiles = materialize(T.ceildiv(self.plan[self.longest, first_row], TILE))
            work_items = materialize(T.ceildiv(tiles * spread, _SPREAD_TILES))
            if work_item < work_items:
                members = materialize(T.min(ROW_GROUP, self.rows - first_row))
                turn = turn + 1
                visitor.load_group(turn, first_row)
                tile = work_item
                while tile < tiles:
                    held_origin = _UNSHARED
                    for later in T.serial(members):
                        # Backwards: under a causal mask, the last row's keys cover the others'.
                        member = materialize(members - 1 - later)
                        row = first_row + member
                        count = materialize(T.min(TILE, self.plan[self.count, row] - tile * TILE))
                        if count > 0:
                            origin = materialize(self.plan[self.origin, row])
                            is_gathered = self._drops_blocks(row)
                            if is_gathered or origin != held_origin or count > held_count:
                                load = load + 1
                                held_origin = T.if_then_else(is_gathered, _UNSHARED, origin)
                                held_count = count
                                keys = row, origin, is_gathered, tile, count
                                visitor.load_tile(
                                    load, partial(self._read_ranges, visitor, load, *keys)
                                )
                            visitor.score_tile(turn, load, step, row, member, tile)
                            step = step + 1
                    tile = tile + T.min(work_items, cores)
            work_item = (work_item - work_items) % cores
