"""Turns rows of block sums into rows of the mask. Each warp has a row, and nothing is sorted.

Take the forced blocks first, and then the others from the heaviest to the lightest:

    mask[b] = (the mass taken before b) < threshold * (the row's total)

Equivalently, a block is dropped if it and all that come after it fit into the *slack*, which is the
visible mass minus that target. So the warp does a radix select, a bit at a time, for the *cutoff*:
the largest value such that all lighter blocks fit. Blocks greater than the cutoff are kept, and
those equal to it are dropped from the end of the row while they still fit.

To keep a fixed number of blocks instead, each block weighs 1. Masses are added in FP64, so the only
rounding that matters is the one that the sums already have.
"""

from dataclasses import dataclass

import tilelang.language as T

from cann_ops_tilelang._cuda.primitives import (
    Buffer,
    Expr,
    bits_below,
    lane_index,
    materialize,
    popcount,
    sum_over_lanes,
    warp_index,
)
from cann_ops_tilelang._jit.programs import Program

_THREADS = 128
_WARPS = _THREADS // 32

_Range = tuple[Expr, Expr]


@dataclass(frozen=True)
class _Row:
    """A row of sums. Its blocks `first <= block < end` may be dropped."""

    sums: Buffer
    index: Expr
    first: Expr
    end: Expr
    by_count: Expr

    def sort_key(self, block: Expr) -> Expr:
        """The sum's bits, which order like a positive float. NaN and negative sums give zero."""
        value = self.sums[self.index, block]
        return T.Select(value > 0, T.reinterpret(value, T.int32), 0)

    def weight(self, sort_key: Expr) -> Expr:
        return T.cast(T.Select(self.by_count, 1.0, T.reinterpret(sort_key, T.float32)), T.float64)


def choose_program() -> Program:
    all_rows, blocks, heads = T.dynamic("all_rows, blocks, heads")

    @T.prim_func
    def xattn_choose_blocks(
        sums: T.Tensor((all_rows, blocks), T.float32),
        thresholds: T.Tensor((heads,), T.float64),
        mask: T.Tensor((all_rows, blocks), T.uint8),
        head_rows: T.int32,  # the rows of one head
        count: T.int32,  # negative to choose by threshold
        first_diagonal: T.int32,
        diagonal_blocks: T.int32,  # 2 if a row's queries straddle two blocks of keys, or else 1
        causal: T.int32,
        keep_sink: T.int32,
        keep_recent: T.int32,
    ) -> None:
        with T.Kernel(T.ceildiv(all_rows, _WARPS), threads=_THREADS) as cta:
            index = materialize(cta * _WARPS + warp_index())
            if index < all_rows:
                diagonal = materialize(first_diagonal + T.truncmod(index, head_rows))
                end = materialize(T.Select(causal != 0, T.min(diagonal, blocks), blocks))
                beyond = diagonal + diagonal_blocks
                visible = materialize(T.Select(causal != 0, T.min(beyond, blocks), blocks))
                # A causal row always keeps block 0, so its candidates start at block 1.
                row = _Row(sums, index, first=causal, end=end, by_count=count >= 0)

                threshold = thresholds[materialize(T.truncmod(T.truncdiv(index, head_rows), heads))]
                total = _sum(sums, index, 0, blocks)
                # What lies in the future counts in the total, but can never be taken.
                future = _sum(sums, index, visible, blocks)
                spare = total - T.ieee_mul(threshold, total) - future
                # Blocks whose sums underflowed would fit into a slack of zero.
                spare_mass = T.Select(threshold >= 1, T.float64(-1), spare)
                slack = materialize(
                    T.Select(row.by_count, T.cast(visible - count, T.float64), spare_mass)
                )

                forced_ranges = [(0, keep_sink), (diagonal, T.Select(keep_recent != 0, beyond, 0))]
                _write(row, slack, visible, forced_ranges, mask)

    return xattn_choose_blocks


def _within(block: Expr, blocks: _Range) -> Expr:
    return (block >= blocks[0]) & (block < blocks[1])


@T.macro
def _sum(sums: Buffer, index: Expr, first: Expr, end: Expr) -> Expr:
    total = T.alloc_var(T.float64)
    block = T.alloc_var(T.int32)
    total = 0
    block = first + lane_index()
    while block < end:
        total += T.cast(sums[index, block], T.float64)
        block += 32
    return _over_warp(total)


@T.macro
def _weight_below(row: _Row, cutoff: Expr) -> Expr:
    total = T.alloc_var(T.float64)
    block = T.alloc_var(T.int32)
    total = 0
    block = row.first + lane_index()
    while block < row.end:
        sort_key = materialize(row.sort_key(block))
        if sort_key < cutoff:
            total += row.weight(sort_key)
        block += 32
    return _over_warp(total)


@T.macro
def _over_warp(value: Expr) -> Expr:
    total = T.alloc_var(T.float64)
    total = value
    sum_over_lanes(total, 32)
    return total


@T.macro
def _write(
    row: _Row, slack: Expr, visible: Expr, forced_ranges: list[_Range], mask: Buffer
) -> None:
    """Find the cutoff, and write the row of the mask. Both `forced_ranges` are always kept.

    Nothing fits into a slack of NaN, so a row with NaN or infinity keeps all that it sees.
    """
    cutoff = T.alloc_var(T.int32)
    dropped = T.alloc_var(T.float64)
    cutoff = 0
    dropped = 0
    for step in T.serial(31):
        trial = materialize(cutoff | 1 << 30 - step)
        lighter = _weight_below(row, trial)
        if lighter <= slack:
            cutoff = trial
            dropped = lighter

    # Walk from the end of the row, since the later of equal blocks is dropped first.
    lane = lane_index()
    last = T.alloc_var(T.int32)
    sort_key = T.alloc_var(T.int32)
    later_ties = T.alloc_var(T.int32)
    later_ties = 0
    last = mask.shape[1] - 1
    while last >= 0:
        block = materialize(last - lane)
        competes = block >= row.first and block < row.end
        sort_key = -1
        if competes:
            sort_key = row.sort_key(block)
        ties = materialize(T.cast(T.ballot_sync(sort_key == cutoff), T.uint32))
        with_later = later_ties + popcount(ties & bits_below(lane + 1))
        fits = dropped + T.cast(with_later, T.float64) * row.weight(cutoff) <= slack
        loses = competes and (sort_key < cutoff or (sort_key == cutoff and fits))
        if block >= 0:
            forced = _within(block, forced_ranges[0]) or _within(block, forced_ranges[1])
            kept = (block < visible and not loses) or forced
            mask[row.index, block] = T.cast(kept, T.uint8)
        later_ties += popcount(ties)
        last -= 32
