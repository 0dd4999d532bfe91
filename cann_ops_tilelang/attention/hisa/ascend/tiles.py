"""The order in which the scorer visits rows and keys, and where it finds the keys.

A tile of keys takes longer to load than to multiply, so rows go in groups, and a tile stays on
chip for as long as the next row of the group needs the same keys.

A group is cut into pieces, which take turns at its tiles, and the pieces of all groups are dealt
to the cores in turn. So the lengths on the device decide how far a row is spread.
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
    FIRST_MEAN,
    GROUP,
    GROUP_BLOCKS,
    GROUP_SLOTS,
    ORIGIN,
    SLOTS_TO_SCORE,
)

TILE = 256  # keys; two tiles of dimension 128 fill L0B

_SPREAD_TILES = 32
_UNSHARED = -1  # in the place of an origin


class Run(NamedTuple):
    """Keys that lie together."""

    offset: Scalar  # in the tile
    count: Scalar
    keys: Buffer  # regions of GM
    scales: Buffer


class Reader(Protocol):
    def copy_run(self, load: Scalar, run: Run) -> None: ...

    def skip_page(self, load: Scalar, offset: Scalar, size: int) -> None:
        """The page at this offset of the tile is outside the cache."""


class Visitor(Reader, Protocol):
    """One core's part. `turn`, `load` and `step` count groups, key loads and scored tiles."""

    def load_group(self, turn: Scalar, first_row: Scalar) -> None: ...

    def load_tile(self, load: Scalar, read_runs: Callable[[], None]) -> None: ...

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
        reader.copy_run(load, Run(offset, count, self.keys[own, :], self.scales[own]))


def spread_for(rows: int, cores: int) -> int:
    """The pieces in 32 tiles of a group, so that groups of 16 tiles give every core a few.

    Each core that has a piece of a group loads the group's queries, so fewer pieces cost less.
    """
    return min(ceil_div(8 * cores, ceil_div(rows, GROUP)), _SPREAD_TILES)


class Tiles:
    """The keys of each row's slots or, with no `block_size`, the means of its blocks.

    Nothing after a row's last key is loaded for it: the cube must not meet a page's unused slots.
    """

    def __init__(
        self, plan: Buffer, kept_blocks: Buffer, storage: Storage, block_size: int | None
    ) -> None:
        self.plan, self.kept_blocks, self.storage = plan, kept_blocks, storage
        self.rows, self.block_size = plan.shape[1], block_size
        self.origin, self.count, self.longest = (
            (FIRST_MEAN, BLOCKS_TO_SCORE, GROUP_BLOCKS)
            if block_size is None
            else (ORIGIN, SLOTS_TO_SCORE, GROUP_SLOTS)
        )

    def _drops_blocks(self, row: Scalar) -> Scalar:
        return self.block_size is not None and self.plan[BLOCKS_TO_SCORE, row] > 0

    @inline
    def _read_runs(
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
        piece, tile = T.alloc_var("int32", init=core), T.alloc_var("int32")
        held_origin, held_count = T.alloc_var("int32"), T.alloc_var("int32", init=0)
        turn = T.alloc_var("int32", init=0)
        load, step = T.alloc_var("int32", init=0), T.alloc_var("int32", init=0)

        for group in T.serial(T.ceildiv(self.rows, GROUP)):
            first_row = group * GROUP
            tiles = materialize(T.ceildiv(self.plan[self.longest, first_row], TILE))
            pieces = materialize(T.ceildiv(tiles * spread, _SPREAD_TILES))
            if piece < pieces:
                members = materialize(T.min(GROUP, self.rows - first_row))
                turn = turn + 1
                visitor.load_group(turn, first_row)
                tile = piece
                while tile < tiles:
                    held_origin = _UNSHARED
                    for later in T.serial(members):
                        # Backwards, as the last of causal rows needs the most keys.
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
                                    load, partial(self._read_runs, visitor, load, *keys)
                                )
                            visitor.score_tile(turn, load, step, row, member, tile)
                            step = step + 1
                    tile = tile + T.min(pieces, cores)
            piece = (piece - pieces) % cores
