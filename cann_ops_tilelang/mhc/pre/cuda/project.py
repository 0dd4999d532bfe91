"""The first of two passes. For each token, and each split of its n * C values `r`:

    partials[token, split, row]  = sum over the split of weight[row] * r
    partials[token, split, rows] = sum over the split of r * r

It is a split-K GEMM in TF32, whose operands go straight from memory into the MMA's registers. The
order of a sum is free, so a lane takes eight neighbouring values for its places in four MMAs.
"""

import tilelang.language as T

from cann_ops_tilelang._cuda import VECTOR, l2, mma, tf32
from cann_ops_tilelang._cuda.primitives import (
    Buffer,
    Expr,
    lane_index,
    materialize,
    pdl_wait,
    sum_over_lanes,
    warp_index,
)
from cann_ops_tilelang._cuda.tiles import HALVES, own_column, register
from cann_ops_tilelang._jit.programs import Program

from .gates import tree_sum
from .plan import SPLIT, Form

_WARPS = 4
_THREADS = 32 * _WARPS
_WARP_DEPTH = 4 * VECTOR  # the values of a row that a warp takes in one step
_STEP_DEPTH = _WARPS * _WARP_DEPTH
_STEPS = SPLIT // _STEP_DEPTH
_ACCUMULATOR_REGISTERS = 48


def project_program(form: Form, aligned: bool, arch: str) -> Program:
    rows, octets = form.rows, form.octets
    # A CTA's tokens share one read of the weight, so it takes as many groups of 16 as fit.
    groups = min(max(_ACCUMULATOR_REGISTERS // (4 * octets), 1), 4)
    tile_tokens = groups * mma.WARP_ROWS
    tokens, splits = T.dynamic("tokens"), T.dynamic("splits")
    depth = T.dynamic("vectors") * VECTOR if aligned else T.dynamic("depth")

    @T.prim_func
    def mhc_project(
        streams: T.Tensor((tokens, depth), form.dtype),
        weight: T.Tensor((rows, depth), form.weight_dtype),
        partials: T.Tensor((tokens, splits, rows + 1), T.float32),
    ) -> None:
        ctas = T.ceildiv(tokens, tile_tokens) * splits
        with T.Kernel(ctas, threads=_THREADS, prelude=tf32.PRELUDE + l2.PRELUDE) as cta:
            by_warp = T.alloc_shared((_WARPS, tile_tokens, 8 * octets + 1), T.float32)
            dots = T.alloc_local((groups * octets * 4,), T.float32)
            squares = T.alloc_local((2 * groups,), T.float32)
            values = T.alloc_local((2 * groups, VECTOR), T.float32)
            weights = T.alloc_local((octets, VECTOR), T.float32)
            tile = materialize(T.truncdiv(cta, splits))
            split = materialize(cta - tile * splits)
            mma.clear(dots)
            mma.clear(squares)
            pdl_wait(arch)

            # No registers are left to load ahead into, so L2 takes their place.
            if tile == 0:
                _prefetch(weight, 0, rows, split * SPLIT, SPLIT)
            for step in T.serial(_STEPS):
                if step + 1 < _STEPS:
                    ahead = split * SPLIT + (step + 1) * _STEP_DEPTH
                    _prefetch(streams, tile * tile_tokens, tile_tokens, ahead, _STEP_DEPTH)
                piece = (step * _WARPS + warp_index()) * _WARP_DEPTH + lane_index() % 4 * VECTOR
                column = materialize(split * SPLIT + piece)
                _load_rows(streams, tile * tile_tokens, column, aligned, values)
                _load_rows(weight, 0, column, aligned, weights)
                for row in T.unroll(2 * groups):
                    for i in T.unroll(VECTOR):
                        squares[row] = T.fma(values[row, i], values[row, i], squares[row])
                _round(values, form.dtype)
                _round(weights, form.weight_dtype)
                _multiply(values, weights, dots)

            for group in T.unroll(groups):
                for half in HALVES:
                    token = group * mma.WARP_ROWS + mma.own_row(half)
                    for octet in T.unroll(octets):
                        for i in T.unroll(2):
                            dot = dots[register(half, group * octets + octet, i)]
                            by_warp[warp_index(), token, own_column(octet, i)] = dot
                    sum_over_lanes(squares[2 * group + half], 4)
                    if lane_index() % 4 == 0:
                        by_warp[warp_index(), token, 8 * octets] = squares[2 * group + half]
            T.sync_threads()
            _store_sums(by_warp, partials, tile * tile_tokens, split)

    return mhc_project


@T.macro
def _prefetch(matrix: Buffer, first_row: Expr, rows: int, first_column: Expr, columns: int) -> None:
    line = 8 * 128 // matrix.dtype.bits
    for done in T.unroll(0, rows * columns // line, _THREADS):
        index = done + T.get_thread_binding()
        row = materialize(first_row + index // (columns // line))
        column = materialize(first_column + index % (columns // line) * line)
        if row < T.min(first_row + rows, matrix.shape[0]) and column < matrix.shape[1]:
            l2.prefetch(matrix, (T.cast(row, T.int64), column))


@T.macro
def _load_rows(
    matrix: Buffer, first_row: Expr, column: Expr, aligned: bool, values: Buffer
) -> None:
    """A vector of every eighth row. Rows past the end repeat the last, and columns there are 0."""
    rows, depth = matrix.shape
    narrow = T.alloc_local(values.shape, matrix.dtype)
    for r in T.unroll(values.shape[0]):
        row = materialize(T.cast(T.min(first_row + 8 * r + lane_index() // 4, rows - 1), T.int64))
        if aligned:
            start = materialize(T.min(column, depth - VECTOR) // VECTOR)
            for i in T.vectorized(VECTOR):
                narrow[r, i] = matrix[row, start * VECTOR + i]
        else:
            for i in T.unroll(VECTOR):
                narrow[r, i] = matrix[row, T.min(column + i, depth - 1)]
    for r in T.unroll(values.shape[0]):
        for i in T.unroll(VECTOR):
            exists = (column if aligned else column + i) < depth
            values[r, i] = T.Select(exists, T.cast(narrow[r, i], T.float32), T.float32(0))


@T.macro
def _round(values: Buffer, dtype: str) -> None:
    """TF32 holds the other dtypes exactly."""
    if dtype == "float32":
        for r in T.unroll(values.shape[0]):
            for i in T.unroll(VECTOR):
                values[r, i] = tf32.rounded(values[r, i])


@T.macro
def _multiply(values: Buffer, weights: Buffer, dots: Buffer) -> None:
    octets = int(weights.shape[0])
    a = T.alloc_local((4,), T.float32)
    for pair in T.unroll(VECTOR // 2):
        for group in T.unroll(values.shape[0] // 2):
            for i in T.unroll(4):
                a[i] = values[2 * group + i % 2, 2 * pair + i // 2]
            for octet in T.unroll(octets):
                b_at, c_at = octet * VECTOR + 2 * pair, 4 * (group * octets + octet)
                tf32.mma(a, 0, weights, b_at, dots, c_at)


@T.macro
def _store_sums(by_warp: Buffer, partials: Buffer, first_token: Expr, split: Expr) -> None:
    _, tile_tokens, columns = map(int, by_warp.shape)
    sums = int(partials.shape[2])
    for step in T.serial(T.ceildiv(tile_tokens * sums, _THREADS)):
        index = step * _THREADS + T.get_thread_binding()
        token, row = materialize(index // sums), materialize(index % sums)
        if token < tile_tokens and first_token + token < partials.shape[0]:
            column = T.Select(row == sums - 1, columns - 1, row)
            total = tree_sum([by_warp[warp, token, column] for warp in range(_WARPS)])
            partials[T.cast(first_token + token, T.int64), split, row] = total
