"""The plan: each row's window as blocks and columns, worked out once for all the later kernels.

A row's blocks are counted from the first that its window touches. Its kept blocks, laid end to end,
are the columns of its row of scores. Here a row keeps blocks 0, 2 and 4 of five:

    keys     |..xxxx|xxxxxx|xxxxxx|xxxxxx|xxx...|     x is in the window
    columns  |..xxxx|xxxxxx|xxx...|
                ^FIRST_COLUMN

The columns marked x are the row's candidates. The first and last block are always kept, so the
candidates are contiguous.

With `candidate_topk`, a long row keeps all its blocks, and those are the columns of its estimates.
Its columns of scores are the chosen candidates, from column 0.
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
from cann_ops_tilelang.attention.hisa.contract import EXACT_KEYS_PER_CANDIDATE

# The plan is an int32 [FIELDS, rows].
FIELDS = 11
ORIGIN = 0  # where the row's blocks begin: a key of the buffer, or a row of the block table
FIRST_MEAN = 1  # the index of its first block's mean
FIRST_COLUMN = 2  # of its first candidate
CANDIDATES = 3  # how many it has
BLOCKS_TO_SCORE = 4  # all but the last, which may be partial, or 0 if the row keeps them all
COLUMNS_TO_SCORE = 5  # up to the last candidate, or 0 if the row keeps all its candidates
GROUP_BLOCKS, GROUP_COLUMNS = 6, 7  # the maxima of those two over the row's group
PAGES = 8  # the blocks that its window touches
FIRST_ESTIMATE = 9  # the column of a long row's first estimate
COLUMNS_TO_ESTIMATE = 10  # up to the end of its window, or 0 if the row is not long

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


class Counts(NamedTuple):
    """What a row keeps. A mode that lacks `block_topk` or `candidate_topk` has `MAX_KEYS` there."""

    block_topk: Scalar
    topk_tokens: Scalar
    candidate_topk: Scalar


class Planner:
    """Plans 64 rows at a time, one in each lane. Call `fill` inside `filling`, then `write`."""

    def __init__(self, plan: Buffer, block: BlockSize, counts: Counts) -> None:
        self.plan, self.block, self.counts = plan, block, counts
        self.fields = T.alloc_shared((FIELDS, LANES), "int32")

    def filling(self) -> Any:
        """The scope of the vector function that calls `fill`."""
        return on_pipe("V", WINDOWS, _PLAN)

    @inline
    def fill(
        self, row: Scalar, origin: Vector, first_mean: Vector, first_column: Vector, length: Vector
    ) -> None:
        """Plan the rows from `row` on, whose windows have `length` keys: 0 or less if empty."""
        shift, counts = self.block.shift, self.counts
        has_keys = S.vcmps(length, 0, below(row, self.plan.shape[1]), "gt")  # masked lanes give 0
        last_block = S.vshrs(S.vadds(S.vadd(first_column, length), -1), shift, has_keys)
        drops_blocks = S.vcmps(last_block, counts.block_topk, op="ge")
        dropped_blocks = S.vadds(last_block, 1 - counts.block_topk, drops_blocks)
        candidates = S.vsub(length, S.vshls(dropped_blocks, shift), has_keys)
        drops_keys = S.vcmps(candidates, counts.topk_tokens, op="gt")
        columns_to_score = S.vadd(first_column, candidates, drops_keys)

        is_long = S.vcmps(length, EXACT_KEYS_PER_CANDIDATE * counts.candidate_topk, has_keys, "gt")
        zero, chosen = S.vdup(0, "int32"), S.vdup(counts.candidate_topk, "int32")

        S.vsts(self.fields[ORIGIN, 0], origin)
        S.vsts(self.fields[FIRST_MEAN, 0], first_mean)
        S.vsts(self.fields[FIRST_COLUMN, 0], S.vsel(zero, first_column, is_long))
        S.vsts(self.fields[CANDIDATES, 0], S.vsel(chosen, candidates, is_long))
        self._store_with_group_max(
            BLOCKS_TO_SCORE, GROUP_BLOCKS, S.vadds(last_block, 0, drops_blocks)
        )
        self._store_with_group_max(
            COLUMNS_TO_SCORE, GROUP_COLUMNS, S.vsel(zero, columns_to_score, is_long)
        )
        S.vsts(self.fields[PAGES, 0], S.vadds(last_block, 1, has_keys))
        S.vsts(self.fields[FIRST_ESTIMATE, 0], first_column)
        S.vsts(self.fields[COLUMNS_TO_ESTIMATE, 0], S.vadd(first_column, length, is_long))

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
