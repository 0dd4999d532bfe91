"""The one-call estimate's first kernel: scores, reduced in registers to a mass for each key block.

A row's softmax needs the whole row. Instead of multiplying twice, each tile weighs its scores
against its own maximum, and `block_sums` rescales what it leaves.
"""

import functools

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
from cann_ops_tilelang.attention.xattention.cuda.strided_gemm import OCTETS, Product, Tile

# Of a logit, and inside the softcap if there is one.
_Scales = tuple[Expr, Expr | None]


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
            product = Product(q, k, stride, grid)
            scales = scale, cap_scale if capped else None
            epilogue = functools.partial(_reduce, product, scales, masses, stats)
            strided_gemm.for_each_tile(product, cta, ctas, arch, epilogue)

    return xattn_block_masses


@T.macro
def _reduce(
    product: Product, scales: _Scales, masses: Buffer, stats: Buffer, scores: Buffer, tile: Tile
) -> None:
    _to_logits(product, scales, scores, tile)
    tile_blocks = int(masses.shape[3])
    quad = T.get_thread_binding() % 4
    for half in tiles.HALVES:
        place = tile.head, materialize(tile.row + tiles.own_row(half)), tile.column // TILE_COLUMNS
        peak = _maximum(scores, half)
        sums = _own_sums(scores, half, peak, min(tile_blocks, OCTETS))
        total = T.alloc_var(T.float32)
        total = 0
        # Each group of four blocks ends with one block in each lane of the quad.
        for group in T.unroll(tile_blocks // 4):
            if tile_blocks > OCTETS:  # blocks of four columns, which two lanes share
                mass = materialize(fold(sums[2 * group], sums[2 * group + 1], quad, 1))
                octet, side = quad % 2, quad // 2  # where the fold leaves this lane's block
                masses[(*place, 4 * group + 2 * octet + side)] = mass
                total += mass
            else:
                low = materialize(fold(sums[4 * group], sums[4 * group + 1], quad, 1))
                high = materialize(fold(sums[4 * group + 2], sums[4 * group + 3], quad, 1))
                mass = materialize(fold(low, high, quad, 2))
                masses[(*place, 4 * group + quad)] = mass
                total += mass
        sum_over_lanes(total, 4)
        if quad < 2:
            stats[(*place, quad)] = T.Select(quad == 0, peak, total)


@T.macro
def _to_logits(product: Product, scales: _Scales, scores: Buffer, tile: Tile) -> None:
    scale, cap_scale = scales
    for half in tiles.HALVES:
        for octet in T.unroll(OCTETS):
            for i in T.unroll(2):
                score = softmax.capped(scores[half, octet, i], cap_scale)
                scores[half, octet, i] = weights.logit(score, scale)
    diagonal = product.grid.diagonal + tile.row - tile.column
    last_column = (product.k.shape[2] - 1) // product.stride - tile.column
    if T.min(diagonal, last_column) < TILE_COLUMNS - 1:
        for half in tiles.HALVES:
            last = materialize(
                T.min(diagonal + tiles.own_row(half), last_column) - tiles.own_column(0)
            )
            for octet in T.unroll(OCTETS):
                for i in T.unroll(2):
                    if 8 * octet + i > last:
                        scores[half, octet, i] = weights.HIDDEN


@T.macro
def _maximum(logits: Buffer, half: int) -> Expr:
    peak = T.alloc_var(T.float32)
    peak = weights.HIDDEN
    for octet in T.unroll(OCTETS):
        peak = T.max(peak, T.max(logits[half, octet, 0], logits[half, octet, 1]))
    max_over_lanes(peak, 4)
    return peak


@T.macro
def _own_sums(logits: Buffer, half: int, peak: Expr, count: int) -> Buffer:
    """The thread's weights of a row, summed over `count` equal runs of octets."""
    run = OCTETS // count
    sums = T.alloc_local((count,), T.float32)
    origin = materialize(weights.origin_of(peak))
    for octet in T.unroll(OCTETS):
        pair = T.exp2(logits[half, octet, 0] - origin) + T.exp2(logits[half, octet, 1] - origin)
        if octet % run == 0:
            sums[octet // run] = pair
        else:
            sums[octet // run] += pair
    return sums
