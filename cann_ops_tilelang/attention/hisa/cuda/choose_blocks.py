"""The blocks that each row keeps, for many rows. One warp takes one row.

A row may see any number of blocks, so only the bit planes of its first *step* stay in registers.
The others overwrite the scores that they were made from, and each pass reads them back.
"""

import tilelang.language as T

from cann_ops_tilelang._cuda.primitives import (
    Buffer,
    Expr,
    materialize,
    warp_prefix_sum,
)
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang.attention.hisa.contract import Settings
from cann_ops_tilelang.attention.hisa.cuda import radix
from cann_ops_tilelang.attention.hisa.cuda.geometry import load_window
from cann_ops_tilelang.attention.hisa.cuda.shapes import SCORE_SPAN, TABLE_LINES

_WARPS = 4
# With 32 warps an SM, a chunk of 4,096 rows is one wave on an H100.
_CTAS_PER_SM = 8
_STEP_SLOTS = 32 * 32
_DIGITS = 8  # of a BF16

# A lane loads its 32 scores as 8 vectors. It stores its 16 planes in the last 4, and in the first
# the set of its scores that belong to inner blocks.
_PLANE_VECTORS = 4, 8


def choose_program(settings: Settings) -> Program:
    columns, chunk_rows, spans = T.dynamic("columns, chunk_rows, spans")
    block_topk = settings.block_topk or 2

    @T.prim_func
    def hisa_choose(
        table: T.Tensor((TABLE_LINES, columns), T.int32),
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
            cut = T.alloc_local((_DIGITS, 2), T.uint32)
            wanted = T.alloc_var(T.int32, init=block_topk - 2)
            thread = T.get_thread_binding()
            row = materialize(cta * _WARPS + thread // 32)
            if row < rows:
                window = load_window(table, row, settings)
                if window.drops_blocks:
                    origin = materialize(window.first_scored_block)
                    end_slot = materialize(window.inner_blocks[1])
                    bounds = materialize(window.inner_blocks[0]), end_slot
                    _store_later_steps(bits, row, bounds)
                    sets = _search(bits, row, bounds, cut, wanted)
                    _list_inner_blocks(chosen, bits, row, end_slot, cut, wanted, origin, sets)
                    if thread % 32 == 0:
                        chosen[row, 0] = window.first_block
                        chosen[row, block_topk - 1] = window.last_block

    return hisa_choose


def _first_slot(step: Expr) -> Expr:
    """Where the 256 scores begin that this lane loads together with seven others."""
    return step * _STEP_SLOTS + T.get_thread_binding() % 32 // 8 * 256


def _vector_slot(step: Expr, vector: Expr) -> Expr:
    return _first_slot(step) + vector * 32 + T.get_thread_binding() % 8 * 4


@T.macro
def _load(planes: Buffer, bits: Buffer, row: Expr, step: Expr, vectors: tuple[int, int]) -> None:
    for vector in T.unroll(*vectors):
        for i in T.vectorized(4):
            planes[0, 4 * vector + i] = bits[row, _vector_slot(step, vector) + i]


@T.macro
def _slice(planes: Buffer, bits: Buffer, row: Expr, step: Expr, bounds: tuple[Expr, Expr]) -> Expr:
    """Load a step's scores, rounded to BF16, as bit planes. Returns the set of its inner blocks."""
    first = step * _STEP_SLOTS + T.get_thread_binding() % 32 * 32
    for i in T.unroll(32):
        planes[0, i] = 0
    if _first_slot(step) < bounds[1]:
        _load(planes, bits, row, step, (0, 8))
    inner = radix.regroup(radix.slot_range(first, *bounds))
    radix.slice_rounded(planes, 0)
    return inner


@T.macro
def _store_later_steps(bits: Buffer, row: Expr, bounds: tuple[Expr, Expr]) -> None:
    planes = T.alloc_local((1, 32), T.uint32)
    for earlier in T.serial((bounds[1] - 1) // _STEP_SLOTS):
        step = earlier + 1
        inner = _slice(planes, bits, row, step, bounds)
        if _first_slot(step) < bounds[1]:
            bits[row, _vector_slot(step, 0)] = inner
            for vector in T.unroll(*_PLANE_VECTORS):
                for i in T.vectorized(4):
                    bits[row, _vector_slot(step, vector) + i] = planes[0, 4 * vector + i]


@T.macro
def _compare(
    planes: Buffer, bits: Buffer, row: Expr, step: Expr, end_slot: Expr, cut: Buffer, digits: int
) -> tuple[Expr, Expr]:
    """Load one step's planes. Returns `above` and `level`, by the first `digits` of the cut."""
    above = T.alloc_var(T.uint32, init=0)
    level = T.alloc_var(T.uint32, init=0)
    if _first_slot(step) < end_slot:
        level = bits[row, _vector_slot(step, 0)]
        _load(planes, bits, row, step, _PLANE_VECTORS)
    for digit in tuple(range(digits)):
        high, low = radix.digit_planes(planes, 0, digit)
        radix.narrow(above, level, high, low, cut[digit, 0], cut[digit, 1])
    return above, level


@T.macro
def _search(
    bits: Buffer, row: Expr, bounds: tuple[Expr, Expr], cut: Buffer, wanted: T.Ref
) -> tuple[Expr, Expr]:
    """Returns the first step's `above` and `level`."""
    held, planes = T.alloc_local((1, 32), T.uint32), T.alloc_local((1, 32), T.uint32)
    counts = T.alloc_local((3,), T.int32)
    above, level = T.alloc_var(T.uint32, init=0), T.alloc_var(T.uint32)
    step = T.alloc_var(T.int32)
    level = _slice(held, bits, row, 0, bounds)
    for digit in tuple(range(_DIGITS)):
        for i in T.unroll(3):
            counts[i] = 0
        radix.count_digits(counts, level, *radix.digit_planes(held, 0, digit))
        step = 1
        while step * _STEP_SLOTS < bounds[1]:
            sets = _compare(planes, bits, row, step, bounds[1], cut, digit)
            step += 1
            radix.count_digits(counts, sets[1], *radix.digit_planes(planes, 0, digit))
        for i in T.unroll(3):
            counts[i] = T.warp_reduce_sum(counts[i])
        cut[digit, 0], cut[digit, 1] = radix.settle_digit(counts, wanted)
        high, low = radix.digit_planes(held, 0, digit)
        radix.narrow(above, level, high, low, cut[digit, 0], cut[digit, 1])
    return above, level


@T.macro
def _list_inner_blocks(
    chosen: Buffer,
    bits: Buffer,
    row: Expr,
    end_slot: Expr,
    cut: Buffer,
    wanted: Expr,
    origin: Expr,
    first_sets: tuple[Expr, Expr],
) -> None:
    planes = T.alloc_local((1, 32), T.uint32)
    sets = T.alloc_local((2,), T.uint32)
    above_before = T.alloc_var(T.int32, init=1)  # the row's first block
    level_before = T.alloc_var(T.int32, init=0)
    lane = T.get_thread_binding() % 32
    for step in T.serial(T.ceildiv(end_slot, _STEP_SLOTS)):
        sets[0], sets[1] = first_sets
        if step > 0:
            sets[0], sets[1] = _compare(planes, bits, row, step, end_slot, cut, _DIGITS)
        above, level = radix.regroup(sets[0]), radix.regroup(sets[1])
        own = radix.tally(above, level)
        running = warp_prefix_sum(own)
        lower = radix.untally(running - own)
        before = above_before + lower[0], level_before + lower[1]
        first_block = origin + step * _STEP_SLOTS + lane * 32
        radix.emit(chosen, row, above, level, *before, wanted, first_block)
        whole = T.shfl_sync(running, 31)
        above_before += radix.untally(whole)[0]
        level_before += radix.untally(whole)[1]
