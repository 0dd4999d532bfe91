"""The plan: each row's window as blocks and columns, worked out once for all the later kernels.

A row's blocks are counted from the first that its window touches. Its kept blocks, laid end to end,
are the columns of its row of scores. Here a row keeps blocks 0, 2 and 4 of five:

    keys     |..xxxx|xxxxxx|xxxxxx|xxxxxx|xxx...|     x is in the window
    columns  |..xxxx|xxxxxx|xxx...|
                ^FIRST_COLUMN

The columns marked x are the row's candidates. The first and last block are always kept, so the
candidates are contiguous.
"""

from typing import Any, NamedTuple

import tilelang.ascend.language as T
from tilelang.ascend.language import simd as S
from tilelang.language.meta import inline

from cann_ops_tilelang._ascend.dialect import (
    KEEP_IN_L2,
    LANES,
    Buffer,
    Scalar,
    Vector,
    below,
    on_pipe,
)

# The plan is an int32 [FIELDS, rows].
FIELDS = 8
ORIGIN = 0  # where the row's blocks begin: a key of the buffer, or a row of the block table
FIRST_MEAN = 1  # the index of its first block's mean
FIRST_COLUMN = 2  # of its first candidate
CANDIDATES = 3  # how many it has
BLOCKS_TO_SCORE = 4  # all but the last, which may be partial, or 0 if the row keeps them all
COLUMNS_TO_SCORE = 5  # up to the last candidate, or 0 if the row keeps all its candidates
GROUP_BLOCKS, GROUP_COLUMNS = 6, 7  # the maxima of those two over the row's group

ROW_GROUP = 4  # rows that the scorer takes together; two groups of 64 heads of 128 fill L0A

WINDOWS, _PLAN = range(2)  # mutexes


def plan_type(rows: Scalar) -> Any:
    """The type of a chunk's plan, which is a slice of its batch's plan."""
    return T.StridedTensor((FIELDS, rows), (T.dynamic("plan_stride"), 1), "int32")


class BlockSize(NamedTuple):
    """A block's size and its log2. Kernels get both, as PTO shifts a scalar only by a constant."""

    keys: Scalar
    bits: Scalar

    @property
    def shift(self) -> Scalar:
        return T.cast(self.bits, "int16")

    def remainder(self, positions: Vector) -> Vector:
        return S.vand(positions, S.vdup(self.keys - 1, "int32"))


class Planner:
    """Plans 64 rows at a time, one in each lane. Call `fill` inside `filling`, then `write`."""

    def __init__(self, plan: Buffer, block: BlockSize, block_topk: Scalar, topk: Scalar) -> None:
        self.plan, self.block, self.block_topk, self.topk = plan, block, block_topk, topk
        self.fields = T.alloc_shared((FIELDS, LANES), "int32")

    def filling(self) -> Any:
        """The scope of the vector function that calls `fill`."""
        return on_pipe("V", WINDOWS, _PLAN)

    @inline
    def fill(
        self, row: Scalar, origin: Vector, first_mean: Vector, first_column: Vector, length: Vector
    ) -> None:
        """Plan the rows from `row` on, whose windows have `length` keys: 0 or less if empty."""
        shift = self.block.shift
        has_keys = S.vcmps(length, 0, below(row, self.plan.shape[1]), "gt")  # masked lanes give 0
        last_block = S.vshrs(S.vadds(S.vadd(first_column, length), -1), shift, has_keys)
        drops_blocks = S.vcmps(last_block, self.block_topk, op="ge")
        dropped_blocks = S.vadds(last_block, 1 - self.block_topk, drops_blocks)
        candidates = S.vsub(length, S.vshls(dropped_blocks, shift), has_keys)
        drops_keys = S.vcmps(candidates, self.topk, op="gt")
        S.vsts(self.fields[ORIGIN, 0], origin)
        S.vsts(self.fields[FIRST_MEAN, 0], first_mean)
        S.vsts(self.fields[FIRST_COLUMN, 0], first_column)
        S.vsts(self.fields[CANDIDATES, 0], candidates)
        self._store_with_group_max(
            BLOCKS_TO_SCORE, GROUP_BLOCKS, S.vadds(last_block, 0, drops_blocks)
        )
        self._store_with_group_max(
            COLUMNS_TO_SCORE, GROUP_COLUMNS, S.vadd(first_column, candidates, drops_keys)
        )

    @inline
    def _store_with_group_max(self, own_field: int, group_field: int, work: Vector) -> None:
        most, lane = S.alloc_var("int32"), S.vci(0, "int32")
        most = work
        for distance in (1, ROW_GROUP // 2):
            most = S.vmax(most, S.vselr(most, S.vxor(lane, S.vdup(distance, "int32"))))
        S.vsts(self.fields[own_field, 0], work)
        S.vsts(self.fields[group_field, 0], most)

    @inline
    def write(self, row: Scalar) -> None:
        with on_pipe("MTE3", _PLAN):
            T.copy(self.fields, self.plan[0, row], l2_cache_ctrl=KEEP_IN_L2)
