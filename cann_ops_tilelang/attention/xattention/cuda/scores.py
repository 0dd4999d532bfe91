"""The three-stage estimate's strided scores. With S the stride:

    out[i, j] = sum over s < S of q[i * S + S - 1 - s] . k[j * S + s], or 0 if j > diagonal + i

This is the GEMM of `strided_gemm.py`, with an epilogue that stores each tile.
"""

import functools

import tilelang.language as T

from cann_ops_tilelang._cuda import tiles
from cann_ops_tilelang._cuda.primitives import Buffer, materialize
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang.attention.xattention.cuda import states, strided_gemm
from cann_ops_tilelang.attention.xattention.cuda.plan import Grid
from cann_ops_tilelang.attention.xattention.cuda.strided_gemm import OCTETS, Problem, Tile


def scores_program(dtype: str, dim: int, stride: int, arch: str) -> Program:
    """Tiles that lie wholly above the diagonal are not written. The launcher zeroes them."""
    batch, heads, key_heads = T.dynamic("batch, heads, key_heads")
    q_length, k_length = T.dynamic("q_length, k_length")
    all_heads, rows, columns = T.dynamic("all_heads, rows, columns")

    @T.prim_func
    def xattn_scores(
        q: states.parameter("q", (batch, heads, q_length, dim), dtype),
        k: states.parameter("k", (batch, key_heads, k_length, dim), dtype),
        out: T.Tensor((all_heads, rows, columns), T.float32),
        ctas: T.int32,
        first_head: T.int32,
        first_row: T.int32,
        row_tiles: T.int32,
        diagonal: T.int32,
        head_tiles: T.int32,
        all_tiles: T.int32,
    ) -> None:
        with T.Kernel(ctas, threads=strided_gemm.threads(arch)) as cta:
            grid = Grid(first_head, first_row, row_tiles, diagonal, head_tiles, all_tiles)
            epilogue = functools.partial(_store, grid, out)
            strided_gemm.for_each_tile(Problem(q, k, stride, grid), cta, ctas, arch, epilogue)

    return xattn_scores


@T.macro
def _store(grid: Grid, out: Buffer, scores: Buffer, tile: Tile) -> None:
    all_heads, rows, columns = out.shape
    # A view for rows of even length, through which a pair of scores is one 8-byte store.
    paired = T.Tensor((all_heads, rows, columns // 2, 2), T.float32, out.data)
    head = materialize(grid.first_head + tile.head)
    first = materialize(tile.column + tiles.own_column(0))
    for half in tiles.HALVES:
        row = materialize(grid.first_row + tile.row + tiles.own_row(half))
        last_seen = materialize(grid.diagonal + row - grid.first_row - first)
        for octet in T.unroll(OCTETS):
            for i in T.unroll(2):
                if 8 * octet + i > last_seen:
                    scores[half, octet, i] = 0
        width = materialize(T.Select(row < rows, columns - first, 0))
        if columns % 2 == 0:
            for octet in T.unroll(OCTETS):
                if 8 * octet < width:
                    for i in T.vectorized(2):
                        paired[head, row, first // 2 + 4 * octet, i] = scores[half, octet, i]
        else:
            for octet in T.unroll(OCTETS):
                for i in T.unroll(2):
                    if 8 * octet + i < width:
                        out[head, row, first + 8 * octet + i] = scores[half, octet, i]
