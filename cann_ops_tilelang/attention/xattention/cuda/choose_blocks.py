"""Turns rows of block sums into rows of the mask, a warp a row and without sorting.

A block joins while the mass taken before it is below the target. Equally, it is dropped if it and
everything after it fit into the *slack*, the total less the target. So the warp searches, bit by
bit, for the value at which the lighter blocks stop fitting. To keep a fixed number of blocks, each
weighs 1. Masses are added in FP64, which leaves the sums' own rounding as the only one.
"""

from dataclasses import dataclass

import tilelang.language as T

from cann_ops_tilelang._cuda.primitives import (
    Buffer,
    Expr,
    bits_below,
    materialize,
    popcount,
    sum_over_lanes,
)
from cann_ops_tilelang._jit.programs import Program

_THREADS = 128
_WARPS = _THREADS // 32

_Range = tuple[Expr, Expr]


@dataclass(frozen=True)
class _Row:
    """The blocks `first <= block < end` compete."""

    sums: Buffer
    index: Expr
    first: Expr
    end: Expr
    by_count: Expr

    def rank(self, block: Expr) -> Expr:
        """Integers order like the floats that they spell. NaN and negative sums rank as zero."""
        value = self.sums[self.index, block]
        return T.Select(value > 0, T.reinterpret(value, T.int32), 0)

    def weight(self, rank: Expr) -> Expr:
        return T.cast(T.Select(self.by_count, 1.0, T.reinterpret(rank, T.float32)), T.float64)


def choose_program() -> Program:
    all_rows, blocks, heads = T.dynamic("all_rows, blocks, heads")

    @T.prim_func
    def xattn_choose_blocks(
        sums: T.Tensor((all_rows, blocks), T.float32),
        thresholds: T.Tensor((heads,), T.float64),
        mask: T.Tensor((all_rows, blocks), T.uint8),
        rows: T.int32,
        count: T.int32,  # negative to choose by threshold
        first_diagonal: T.int32,
        diagonal_blocks: T.int32,  # in a row: two, if its queries straddle two blocks of keys
        causal: T.int32,
        keep_sink: T.int32,
        keep_recent: T.int32,
    ) -> None:
        with T.Kernel(T.ceildiv(all_rows, _WARPS), threads=_THREADS) as cta:
            index = materialize(cta * _WARPS + T.get_thread_binding() // 32)
            if index < all_rows:
                diagonal = materialize(first_diagonal + T.truncmod(index, rows))
                end = materialize(T.Select(causal != 0, T.min(diagonal, blocks), blocks))
                beyond = diagonal + diagonal_blocks
                visible = materialize(T.Select(causal != 0, T.min(beyond, blocks), blocks))
                row = _Row(sums, index, causal, end, count >= 0)

                threshold = thresholds[materialize(T.truncmod(T.truncdiv(index, rows), heads))]
                total = _sum(sums, index, 0, blocks)
                # What lies in the future counts in the total, but can never be taken.
                future = _sum(sums, index, visible, blocks)
                spare = total - T.ieee_mul(threshold, total) - future
                # Blocks whose sums underflowed would fit into a slack of zero.
                spare_mass = T.Select(threshold >= 1, T.float64(-1), spare)
                slack = materialize(
                    T.Select(row.by_count, T.cast(visible - count, T.float64), spare_mass)
                )

                also = [(0, keep_sink), (diagonal, T.Select(keep_recent != 0, beyond, 0))]
                _write(row, slack, visible, also, mask)

    return xattn_choose_blocks


def _within(block: Expr, blocks: _Range) -> Expr:
    return (block >= blocks[0]) & (block < blocks[1])


@T.macro
def _sum(sums: Buffer, index: Expr, first: Expr, end: Expr) -> Expr:
    total = T.alloc_var(T.float64)
    block = T.alloc_var(T.int32)
    total = 0
    block = first + T.get_thread_binding() % 32
    while block < end:
        total += T.cast(sums[index, block], T.float64)
        block += 32
    return _over_warp(total)


@T.macro
def _weight_below(row: _Row, cut: Expr) -> Expr:
    total = T.alloc_var(T.float64)
    block = T.alloc_var(T.int32)
    total = 0
    block = row.first + T.get_thread_binding() % 32
    while block < row.end:
        rank = materialize(row.rank(block))
        if rank < cut:
            total += row.weight(rank)
        block += 32
    return _over_warp(total)


@T.macro
def _over_warp(value: Expr) -> Expr:
    total = T.alloc_var(T.float64)
    total = value
    sum_over_lanes(total, 32)
    return total


@T.macro
def _write(row: _Row, slack: Expr, visible: Expr, also: list[_Range], mask: Buffer) -> None:
    """Nothing fits into a slack of NaN, so a row with NaN or infinity keeps all that it sees.

    The two ranges of blocks in `also` are kept in any case.
    """
    cut = T.alloc_var(T.int32)
    dropped = T.alloc_var(T.float64)
    cut = 0
    dropped = 0
    for step in T.serial(31):
        trial = materialize(cut | 1 << 30 - step)
        lighter = _weight_below(row, trial)
        if lighter <= slack:
            cut = trial
            dropped = lighter

    # From the end of the row, since ties are dropped from there.
    lane = T.get_thread_binding() % 32
    last = T.alloc_var(T.int32)
    rank = T.alloc_var(T.int32)
    later_ties = T.alloc_var(T.int32)
    later_ties = 0
    last = mask.shape[1] - 1
    while last >= 0:
        block = materialize(last - lane)
        competes = block >= row.first and block < row.end
        rank = -1
        if competes:
            rank = row.rank(block)
        ties = materialize(T.cast(T.ballot_sync(rank == cut), T.uint32))
        with_later = later_ties + popcount(ties & bits_below(lane + 1))
        fits = dropped + T.cast(with_later, T.float64) * row.weight(cut) <= slack
        loses = competes and (rank < cut or (rank == cut and fits))
        if block >= 0:
            forced = _within(block, also[0]) or _within(block, also[1])
            kept = (block < visible and not loses) or forced
            mask[row.index, block] = T.cast(kept, T.uint8)
        later_ties += popcount(ties)
        last -= 32
