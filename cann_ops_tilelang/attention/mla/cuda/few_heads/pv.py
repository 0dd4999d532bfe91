"""The second GEMM, which is transposed: the columns are its M, and eight heads are its N.

    O^T[column, head] += sum over a tile's keys of V^T[column, key] * P^T[key, head]

So eight heads take half the registers and half the MMAs of 16. The scores' accumulator has just the
layout that this GEMM asks of P^T. But where a quad has one head of the scores, each of its lanes
has two heads of the output.
"""

from dataclasses import dataclass

import tilelang.language as T

from cann_ops_tilelang._cuda import VECTOR, mma, panels, tiles
from cann_ops_tilelang._cuda.mma import WARP_ROWS
from cann_ops_tilelang._cuda.panels import PANEL, Tile
from cann_ops_tilelang._cuda.primitives import Buffer, Expr, materialize
from cann_ops_tilelang.attention.mla.cuda.few_heads.shape import HALF_HEADS
from cann_ops_tilelang.attention.mla.cuda.keys import TeamPanels

# Left to itself, ptxas may read only one step ahead when registers are short.
_STEPS_AHEAD = 4


@dataclass(frozen=True)
class Output:
    """A warp's columns, in *steps* of 16."""

    sums: Buffer
    halves: tuple[int, ...]
    columns: TeamPanels

    @property
    def steps(self) -> int:
        return self.columns.count * PANEL // WARP_ROWS

    def register(self, half: int, octet: Expr, i: Expr = 0) -> Expr:
        """That of the lane's column in an octet of the warp's, and head `i` of its two."""
        return (half * self.steps * 2 + octet) * 2 + i

    def head(self, half: int, i: Expr) -> Expr:
        return tiles.own_column(half, i)


@T.macro
def allocate(halves: int, columns: TeamPanels) -> Output:
    sums = T.alloc_local((halves * HALF_HEADS * columns.count * PANEL // 32,), T.float32)
    mma.clear(sums)
    return Output(sums, tuple(range(halves)), columns)


@T.macro
def read_ahead(output: Output, tile: Tile) -> list[Buffer]:
    """The operands of the first steps, which can arrive during the softmax."""
    return [_read(output, tile, step) for step in range(_STEPS_AHEAD)]


@T.macro
def _read(output: Output, tile: Tile, step: int) -> Buffer:
    operand, values = T.alloc_local((VECTOR,), T.bfloat16), tile.panel(output.columns.first)
    mma.ldmatrix_a(values.transpose().from_column(step * WARP_ROWS), operand)
    return operand


@T.macro
def add(output: Output, probabilities: Buffer, tile: Tile, ahead: list[Buffer]) -> None:
    own_keys, operands = int(probabilities.shape[1]), list(ahead)
    rounded = T.alloc_local((len(output.halves) * own_keys,), T.bfloat16)
    for half in output.halves:
        for n in T.vectorized(own_keys):
            rounded[half * own_keys + n] = probabilities[half, n]
    for step in tuple(range(output.steps)):
        for half in output.halves:
            sums = output.sums, output.register(half, 2 * step)
            mma.mma_sync(operands[step], 0, rounded, half * own_keys, *sums)
        if len(operands) < output.steps:
            operands.append(_read(output, tile, len(operands)))


@T.macro
def rescale(output: Output, half: int, factor: Expr) -> None:
    """Each quad gives the `factor` of its head of the scores."""
    factors = [materialize(T.shfl_sync(factor, 4 * output.head(0, i))) for i in (0, 1)]
    for octet in T.unroll(2 * output.steps):
        for i in (0, 1):
            output.sums[output.register(half, octet, i)] *= factors[i]


@T.macro
def write(output: Output, stage: Tile, out: Buffer, query: Expr) -> None:
    """`stmatrix` transposes it into the warp's own panels of a stage, from where rows are read."""
    own, lane = stage.panel(output.columns.first), panels.lane()
    vector = T.alloc_local((VECTOR,), T.bfloat16)
    words = T.view(vector, (4,), T.int32)
    T.sync_warp()
    for half in output.halves:
        for octet in tuple(range(0, 2 * output.steps, 4)):
            for i in T.vectorized(VECTOR):
                vector[i] = output.sums[output.register(half, octet) + i]
            target = (
                own.from_row(half * HALF_HEADS).from_column(octet * 8).pointer(lane & 7, lane >> 3)
            )
            T.call_extern(
                "handle", "tl::ptx_stmatrix_m8n8_x4_trans", target, *(words[i] for i in range(4))
            )
    corner = query, 0, output.columns.first * PANEL
    mma.store_staged(own, len(output.halves) * HALF_HEADS, 2 * output.steps, out, corner)


@T.macro
def write_split(
    output: Output, partial_out: Buffer, first_row: Expr, heads: Expr, split: Expr
) -> None:
    """In FP32, straight from the registers. Eight lanes fill a sector."""
    column = output.columns.first * PANEL + mma.own_row(0)
    for half in output.halves:
        for i in (0, 1):
            if output.head(half, i) < heads:
                row = materialize(first_row + output.head(half, i))
                for octet in T.unroll(2 * output.steps):
                    value = output.sums[output.register(half, octet, i)]
                    partial_out[row, split, column + 8 * octet] = value
