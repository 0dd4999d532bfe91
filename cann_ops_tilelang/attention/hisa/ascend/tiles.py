"""The order in which the scorer visits rows and keys.

A tile of keys takes longer to load than to multiply, so rows go in groups, and a tile stays on
chip for as long as the next row of the group needs the same keys.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Protocol

import tilelang.ascend.language as T
from tilelang.language.meta import inline

from cann_ops_tilelang._ascend.dialect import Buffer, Scalar, share

from .plan import BLOCKS_TO_SCORE, FIRST_BLOCK, FIRST_KEY, GATHERED, SLOTS_TO_SCORE, block_start

TILE = 256  # keys; two tiles of dimension 128 fill L0B
GROUP = 4  # rows; two groups of 64 heads of dimension 128 fill L0A


class Visitor(Protocol):
    """One core's part. `turn`, `load` and `step` count groups, key loads and scored tiles."""

    def load_group(self, turn: Scalar, first_row: Scalar) -> None: ...

    def load_tile(self, load: Scalar, for_each_run: Callable[..., None]) -> None:
        """`for_each_run(copy)` calls `copy(load, offset in the tile, first key, count)`."""

    def score_tile(
        self, turn: Scalar, load: Scalar, step: Scalar, row: Scalar, member: Scalar, tile: Scalar
    ) -> None: ...


def cores_per_group(rows: int, cores: int) -> int:
    """With fewer groups than cores, several cores take turns at each group's tiles."""
    return max(cores // math.ceil(rows / GROUP), 1)


class Tiles:
    """The keys of each row's slots or, with no `block_size`, the pooled keys of its blocks."""

    def __init__(
        self, plan: Buffer, kept_blocks: Buffer, keys: Scalar, block_size: int | None
    ) -> None:
        self.plan, self.kept_blocks, self.keys = plan, kept_blocks, keys
        self.rows, self.block_topk = kept_blocks.shape
        self.block_size = block_size
        self.first, self.count = (
            (FIRST_BLOCK, BLOCKS_TO_SCORE) if block_size is None else (FIRST_KEY, SLOTS_TO_SCORE)
        )

    @inline
    def _for_each_run(
        self, load: Scalar, row: Scalar, tile: Scalar, start: Scalar, copy: Callable[..., None]
    ) -> None:
        size = self.block_size
        if size is None or start >= 0:
            copy(load, 0, start, T.min(TILE, self.keys - start))
        else:
            for i in T.serial(TILE // size):
                kept = tile * (TILE // size) + i
                if kept < self.block_topk:
                    first_key = block_start(self.kept_blocks[row, kept], size)
                    copy(load, i * size, first_key, T.min(size, self.keys - first_key))

    @inline
    def walk(self, core: Scalar, cores: int, splits: Scalar, visitor: Visitor) -> None:
        """Visit one AI core's tiles. Its three cores all walk here, so they agree on the order."""
        # Variables, not expressions, which TileLang would spell out again at every use.
        first_row, members = T.alloc_var("int32"), T.alloc_var("int32")
        tile, longest, start = T.alloc_var("int32"), T.alloc_var("int32"), T.alloc_var("int32")
        resident = T.alloc_var("int32", init=GATHERED)
        load, step = T.alloc_var("int32", init=0), T.alloc_var("int32", init=0)

        for turn in T.serial(share(T.ceildiv(self.rows, GROUP) * splits, core, cores)):
            first_row = T.truncdiv(turn * cores + core, splits) * GROUP
            members = T.min(GROUP, self.rows - first_row)
            tile = T.truncmod(turn * cores + core, splits)
            longest = 0
            for member in T.serial(members):
                longest = T.max(longest, self.plan[self.count, first_row + member])
            if tile * TILE < longest:
                visitor.load_group(turn, first_row)

            while tile * TILE < longest:
                for member in T.serial(members):
                    row = first_row + member
                    if tile * TILE < self.plan[self.count, row]:
                        start = self.plan[self.first, row]
                        if start >= 0:
                            start = start + tile * TILE
                        if start < 0 or start != resident:
                            load = load + 1
                            resident = start
                            runs = partial(self._for_each_run, load, row, tile, start)
                            visitor.load_tile(load, runs)
                        visitor.score_tile(turn, load, step, row, member, tile)
                        step = step + 1
                tile = tile + splits
