"""The blocks that each row keeps, for many rows. One warp takes one row.

    chosen[m] = [first block, the best block_topk - 2 inner blocks in ascending order, last block]

This is a radix select on the scores rounded to BF16. A *step* is the 1,024 scores that a warp holds
at a time. A row may see any number of blocks, so only the bit planes of its first step stay in
registers. The others overwrite the scores that they were made from, and each pass reads them back.
"""

from typing import NamedTuple

import tilelang.language as T

from cann_ops_tilelang._cuda.primitives import (
    Buffer,
    Expr,
    lane_index,
    materialize,
    warp_prefix_sum,
)
from cann_ops_tilelang._cuda.topk import radix
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang.attention.hisa.contract import Settings
from cann_ops_tilelang.attention.hisa.cuda.shapes import SCORE_SPAN, TABLE_LINES
from cann_ops_tilelang.attention.hisa.cuda.window import load_window

_WARPS = 4
# With 32 warps an SM, a chunk of 4,096 rows is one wave on an H100.
_CTAS_PER_SM = 8
_STEP_COLUMNS = 32 * 32
_DIGITS = 8  # of a BF16

# A lane loads its 32 scores as 8 vectors. It stores its 16 planes in the last 4, and in the first
# the set of its scores that belong to inner blocks.
_PLANE_VECTORS = 4, 8


class _Columns(NamedTuple):
    """Where a row's inner blocks lie among its block scores."""

    begin: Expr
    end: Expr


def choose_program(settings: Settings) -> Program:
    table_rows, chunk_rows, spans = T.dynamic("table_rows, chunk_rows, spans")
    block_topk = settings.block_topk or 2

    @T.prim_func
    def hisa_choose(
        table: T.Tensor((TABLE_LINES, table_rows), T.int32),
        rows: T.int32,
        scores: T.Tensor((chunk_rows, spans * SCORE_SPAN), T.float32),
        chosen: T.Tensor((chunk_rows, block_topk), T.int32),
    ) -> None:
        with T.Kernel(
            T.ceildiv(rows, _WARPS),
            threads=32 * _WARPS,
            prelude=radix.PRELUDE,
            name="hisa_choose_blocks",
        ) as cta:
            T.annotate_min_blocks_per_sm(_CTAS_PER_SM)
            bits = T.view(scores, dtype=T.uint32)
            pivot = T.alloc_local((_DIGITS, 2), T.uint32)
            wanted = T.alloc_var(T.int32, init=block_topk - 2)
            thread = T.get_thread_binding()
            row = materialize(cta * _WARPS + thread // 32)
            if row < rows:
                window = load_window(table, row, settings)
                if window.drops_blocks:
                    origin = materialize(window.first_scored_block)
                    end_column = materialize(window.end_block_column)
                    bounds = _Columns(materialize(window.first_block_column), end_column)
                    _store_later_steps(bits, row, bounds)
                    sets = _find_pivot(bits, row, bounds, pivot, wanted)
                    _write_inner_blocks(chosen, bits, row, end_column, pivot, wanted, origin, sets)
                    if thread % 32 == 0:
                        chosen[row, 0] = window.first_block
                        chosen[row, block_topk - 1] = window.last_block

    return hisa_choose


def _first_column(step: Expr) -> Expr:
    """Where the 256 scores begin that this lane loads together with seven others."""
    return step * _STEP_COLUMNS + lane_index() // 8 * 256


def _vector_column(step: Expr, vector: Expr) -> Expr:
    return _first_column(step) + vector * 32 + T.get_thread_binding() % 8 * 4


@T.macro
def _load(planes: Buffer, bits: Buffer, row: Expr, step: Expr, vectors: tuple[int, int]) -> None:
    for vector in T.unroll(*vectors):
        for i in T.vectorized(4):
            planes[0, 4 * vector + i] = bits[row, _vector_column(step, vector) + i]


@T.macro
def _load_planes(planes: Buffer, bits: Buffer, row: Expr, step: Expr, bounds: _Columns) -> Expr:
    """Load a step's scores, rounded to BF16, as bit planes. Returns the set of its inner blocks."""
    first = step * _STEP_COLUMNS + lane_index() * 32
    for i in T.unroll(32):
        planes[0, i] = 0
    if _first_column(step) < bounds.end:
        _load(planes, bits, row, step, (0, 8))
    inner = radix.regroup(radix.column_range(first, bounds.begin, bounds.end))
    radix.slice_rounded(planes, 0)
    return inner


@T.macro
def _store_later_steps(bits: Buffer, row: Expr, bounds: _Columns) -> None:
    planes = T.alloc_local((1, 32), T.uint32)
    for earlier in T.serial((bounds.end - 1) // _STEP_COLUMNS):
        step = earlier + 1
        inner = _load_planes(planes, bits, row, step, bounds)
        if _first_column(step) < bounds.end:
            bits[row, _vector_column(step, 0)] = inner
            for vector in T.unroll(*_PLANE_VECTORS):
                for i in T.vectorized(4):
                    bits[row, _vector_column(step, vector) + i] = planes[0, 4 * vector + i]


@T.macro
def _compare(
    planes: Buffer,
    bits: Buffer,
    row: Expr,
    step: Expr,
    end_column: Expr,
    pivot: Buffer,
    digits: int,
) -> tuple[Expr, Expr]:
    """Load a step's planes. Returns its `greater` and `equal`, by the pivot's first `digits`."""
    greater = T.alloc_var(T.uint32, init=0)
    equal = T.alloc_var(T.uint32, init=0)
    if _first_column(step) < end_column:
        equal = bits[row, _vector_column(step, 0)]
        _load(planes, bits, row, step, _PLANE_VECTORS)
    for digit in tuple(range(digits)):
        high, low = radix.digit_planes(planes, 0, digit)
        radix.narrow(greater, equal, high, low, pivot[digit, 0], pivot[digit, 1])
    return greater, equal


@T.macro
def _find_pivot(
    bits: Buffer, row: Expr, bounds: _Columns, pivot: Buffer, wanted: T.Ref
) -> tuple[Expr, Expr]:
    """Fill `pivot`, a digit in each pass. Returns the first step's `greater` and `equal`."""
    held, planes = T.alloc_local((1, 32), T.uint32), T.alloc_local((1, 32), T.uint32)
    counts = T.alloc_local((3,), T.int32)
    greater, equal = T.alloc_var(T.uint32, init=0), T.alloc_var(T.uint32)
    step = T.alloc_var(T.int32)
    equal = _load_planes(held, bits, row, 0, bounds)
    for digit in tuple(range(_DIGITS)):
        for i in T.unroll(3):
            counts[i] = 0
        radix.count_digits(counts, equal, *radix.digit_planes(held, 0, digit))
        step = 1
        while step * _STEP_COLUMNS < bounds.end:
            sets = _compare(planes, bits, row, step, bounds.end, pivot, digit)
            step += 1
            radix.count_digits(counts, sets[1], *radix.digit_planes(planes, 0, digit))
        for i in T.unroll(3):
            counts[i] = T.warp_reduce_sum(counts[i])
        pivot[digit, 0], pivot[digit, 1] = radix.settle_digit(counts, wanted)
        high, low = radix.digit_planes(held, 0, digit)
        radix.narrow(greater, equal, high, low, pivot[digit, 0], pivot[digit, 1])
    return greater, equal


@T.macro
def _write_inner_blocks(
    chosen: Buffer,
    bits: Buffer,
    row: Expr,
    end_column: Expr,
    pivot: Buffer,
    wanted: Expr,
    origin: Expr,
    first_sets: tuple[Expr, Expr],
) -> None:
    planes = T.alloc_local((1, 32), T.uint32)
    sets = T.alloc_local((2,), T.uint32)
    greater_before = T.alloc_var(T.int32, init=1)  # the row's first block
    equal_before = T.alloc_var(T.int32, init=0)
    lane = lane_index()
    for step in T.serial(T.ceildiv(end_column, _STEP_COLUMNS)):
        sets[0], sets[1] = first_sets
        if step > 0:
            sets[0], sets[1] = _compare(planes, bits, row, step, end_column, pivot, _DIGITS)
        greater, equal = radix.regroup(sets[0]), radix.regroup(sets[1])
        own = radix.set_sizes(greater, equal)
        prefix = warp_prefix_sum(own)
        lower = radix.unpack_sizes(prefix - own)
        before = greater_before + lower[0], equal_before + lower[1]
        first_block = origin + step * _STEP_COLUMNS + lane * 32
        radix.emit(chosen, row, greater, equal, *before, wanted, first_block)
        step_sizes = T.shfl_sync(prefix, 31)
        greater_before += radix.unpack_sizes(step_sizes)[0]
        equal_before += radix.unpack_sizes(step_sizes)[1]
