"""The one-call estimate's first kernel, which reduces the strided scores A in registers.

For each strided row `i`, tile of columns `t` and key block `b` of that tile:

    x[i, j]         = scale * A[i, j], after the softcap if any, or -inf where masked
    m[i, t]         = max over j in t of x[i, j]
    masses[i, t, b] = sum over j in b of 2^(x[i, j] - m[i, t])
    stats[i, t]     = m[i, t], and the sum over b of masses[i, t, b]

A row's softmax needs the whole row. To avoid a second GEMM, each tile uses its own maximum, and
`block_sums` rescales the masses. The pipeline is in `strided_gemm.py`.
"""

import functools
from typing import NamedTuple

import tilelang.language as T

from cann_ops_tilelang._cuda import softmax, tiles
from cann_ops_tilelang._cuda.primitives import (
    Buffer,
    Expr,
    fold,
    materialize,
    max_over_lanes,
    sum_over_lanes,
)
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang.attention.xattention.cuda import states, strided_gemm, weights
from cann_ops_tilelang.attention.xattention.cuda.plan import TILE_COLUMNS, Grid
from cann_ops_tilelang.attention.xattention.cuda.strided_gemm import OCTETS, Problem, Tile


class _Scales(NamedTuple):
    scale: Expr
    cap_scale: Expr | None  # None without a softcap


def block_masses_program(
    dtype: str, dim: int, stride: int, block_rows: int, capped: bool, arch: str
) -> Program:
    batch, heads, key_heads = T.dynamic("batch, heads, key_heads")
    q_length, k_length = T.dynamic("q_length, k_length")
    chunk_heads, chunk_rows, column_tiles = T.dynamic("chunk_heads, chunk_rows, column_tiles")
    tile_blocks = TILE_COLUMNS // block_rows

    @T.prim_func
    def xattn_block_masses(
        q: states.parameter("q", (batch, heads, q_length, dim), dtype),
        k: states.parameter("k", (batch, key_heads, k_length, dim), dtype),
        masses: T.Tensor((chunk_heads, chunk_rows, column_tiles, tile_blocks), T.float32),
        stats: T.Tensor((chunk_heads, chunk_rows, column_tiles, 2), T.float32),
        scale: T.float32,
        cap_scale: T.float32,
        ctas: T.int32,
        first_head: T.int32,
        first_row: T.int32,
        row_tiles: T.int32,
        diagonal: T.int32,
        head_tiles: T.int32,
        all_tiles: T.int32,
    ) -> None:
        with T.Kernel(ctas, threads=strided_gemm.threads(arch)) as cta:
            softmax.fast_exponentials()
            grid = Grid(first_head, first_row, row_tiles, diagonal, head_tiles, all_tiles)
            problem = Problem(q, k, stride, grid)
            scales = _Scales(scale, cap_scale if capped else None)
            epilogue = functools.partial(_reduce, problem, scales, masses, stats)
            strided_gemm.for_each_tile(problem, cta, ctas, arch, epilogue)

    return xattn_block_masses


@T.macro
def _reduce(
    problem: Problem, scales: _Scales, masses: Buffer, stats: Buffer, scores: Buffer, tile: Tile
) -> None:
    _to_logits(problem, scales, scores, tile)
    tile_blocks = int(masses.shape[3])
    quad_lane = T.get_thread_binding() % 4
    for half in tiles.HALVES:
        place = tile.head, materialize(tile.row + tiles.own_row(half)), tile.column // TILE_COLUMNS
        row_max = _maximum(scores, half)
        sums = _own_sums(scores, half, row_max, min(tile_blocks, OCTETS))
        total = T.alloc_var(T.float32)
        total = 0
        # Each group of four blocks ends with one block in each lane of the quad.
        for group in T.unroll(tile_blocks // 4):
            if tile_blocks > OCTETS:  # blocks of four columns, which two lanes share
                mass = materialize(fold(sums[2 * group], sums[2 * group + 1], quad_lane, 1))
                octet, side = quad_lane % 2, quad_lane // 2  # of this lane's block
                masses[(*place, 4 * group + 2 * octet + side)] = mass
                total += mass
            else:
                low = materialize(fold(sums[4 * group], sums[4 * group + 1], quad_lane, 1))
                high = materialize(fold(sums[4 * group + 2], sums[4 * group + 3], quad_lane, 1))
                mass = materialize(fold(low, high, quad_lane, 2))
                masses[(*place, 4 * group + quad_lane)] = mass
                total += mass
        sum_over_lanes(total, 4)
        if quad_lane < 2:
            stats[(*place, quad_lane)] = T.Select(quad_lane == 0, row_max, total)


@T.macro
def _to_logits(problem: Problem, scales: _Scales, scores: Buffer, tile: Tile) -> None:
    for half in tiles.HALVES:
        for octet in T.unroll(OCTETS):
            for i in T.unroll(2):
                score = softmax.capped(scores[half, octet, i], scales.cap_scale)
                scores[half, octet, i] = weights.logit(score, scales.scale)
    diagonal = problem.grid.diagonal + tile.row - tile.column
    last_column = (problem.k.shape[2] - 1) // problem.stride - tile.column
    if T.min(diagonal, last_column) < TILE_COLUMNS - 1:
        for half in tiles.HALVES:
            last = materialize(
                T.min(diagonal + tiles.own_row(half), last_column) - tiles.own_column(0)
            )
            for octet in T.unroll(OCTETS):
                for i in T.unroll(2):
                    if 8 * octet + i > last:
                        scores[half, octet, i] = weights.MASKED


@T.macro
def _maximum(logits: Buffer, half: int) -> Expr:
    row_max = T.alloc_var(T.float32)
    row_max = weights.MASKED
    for octet in T.unroll(OCTETS):
        row_max = T.max(row_max, T.max(logits[half, octet, 0], logits[half, octet, 1]))
    max_over_lanes(row_max, 4)
    return row_max


@T.macro
def _own_sums(logits: Buffer, half: int, row_max: Expr, count: int) -> Buffer:
    """The thread's weights of a row, summed over `count` equal groups of consecutive octets."""
    octets_per_sum = OCTETS // count
    sums = T.alloc_local((count,), T.float32)
    origin = materialize(softmax.max_or_zero(row_max))
    for octet in T.unroll(OCTETS):
        pair = T.exp2(logits[half, octet, 0] - origin) + T.exp2(logits[half, octet, 1] - origin)
        if octet % octets_per_sum == 0:
            sums[octet // octets_per_sum] = pair
        else:
            sums[octet // octets_per_sum] += pair
    return sums
