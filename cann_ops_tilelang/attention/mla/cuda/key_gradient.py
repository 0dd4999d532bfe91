"""Adds what one query's heads contribute to the gradients of a tile of keys.

    grad_keys[slots]^T += q^T @ grad_scores + grad_out^T @ probabilities

The GEMMs give it transposed, a panel at a time. It passes through shared memory on its way to the
atomics, because L2 adds 128 adjacent bytes much faster than 32.
"""

import tilelang.language as T

from cann_ops_tilelang._cuda import mma, tiles
from cann_ops_tilelang._cuda.barriers import Team
from cann_ops_tilelang._cuda.mma import WARP_ROWS
from cann_ops_tilelang._cuda.panels import PANEL, Tile, store_shared_unfenced
from cann_ops_tilelang._cuda.primitives import Buffer, Expr
from cann_ops_tilelang._cuda.tiles import HALVES, register
from cann_ops_tilelang.attention.mla.cuda import keys
from cann_ops_tilelang.attention.mla.cuda.backward_cta import Shared, Work
from cann_ops_tilelang.attention.mla.cuda.keys import ROPE_PANEL, TeamPanels
from cann_ops_tilelang.attention.mla.formats import LATENT_DIM

# The FP32 values in a vector of 16 bytes, and in a line of 128 bytes, which is a row of a panel.
_VECTOR, _LINE = 4, PANEL // 2


@T.macro
def add(work: Work, shared: Shared, tile: Tile, slots: list[Expr], grad_keys: Buffer) -> None:
    """Each team has half of the panels. One panel's GEMMs overlap the atomics of the one before.

    A team stages its results in its half of `tile`, whose keys are no longer needed. A result in
    FP32 fills two panels, so the half holds two results, which take turns. `slots` are those of
    `keys.rows_of_thread`.
    """
    team, own = work.team, TeamPanels(work.team.index, work.team.count)
    accumulator = T.alloc_local((tile.rows // 2,), T.float32)
    _start_gemms(work, shared, own.first, accumulator)
    work.cores.wait(accumulator)
    team.sync()
    for n in T.unroll(own.count):
        staged = tile.panel(own.first + n % 2 * 2)
        _store_transposed(accumulator, team, staged)
        if n < own.count - 1:
            _start_gemms(work, shared, own.first + n + 1, accumulator)
        _add_atomically(team, staged, slots, grad_keys, own.first + n)
        work.cores.wait(accumulator)
    if int(grad_keys.shape[1]) > LATENT_DIM and own.has_rope:
        _start_gemms(work, shared, ROPE_PANEL, accumulator, is_value=False)
        work.cores.wait(accumulator)
        _store_transposed(accumulator, team, tile.panel(own.first))
        _add_atomically(team, tile.panel(own.first), slots, grad_keys, ROPE_PANEL)


@T.macro
def _start_gemms(
    work: Work, shared: Shared, panel: Expr, accumulator: Buffer, is_value: bool = True
) -> None:
    """A warp has 16 of the panel's columns. RoPE's are no part of the value, so lack that term."""
    heads, column = work.shape.heads, work.team.thread // 32 * WARP_ROWS
    q, grad_out = (
        tile.panel(panel).within(column).transpose() for tile in (shared.q, shared.grad_out)
    )
    work.cores.gemm(q, shared.grad_scores.transpose(), accumulator, heads)
    if is_value:
        work.cores.gemm(grad_out, shared.probabilities.transpose(), accumulator, heads, add=True)


@T.macro
def _store_transposed(accumulator: Buffer, team: Team, staged: Tile) -> None:
    floats = staged.as_floats()
    for half in HALVES:
        column = team.thread // 32 * WARP_ROWS + mma.own_row(half)
        for octet in T.unroll(staged.rows // 8):
            for i in T.unroll(2):
                line = staged.panel(column // _LINE).from_row(octet * 8)
                vector = line.vector(tiles.own_column(0, i), column % _LINE // _VECTOR)
                store_shared_unfenced(
                    floats, (vector, column % _VECTOR), accumulator[register(half, octet, i)]
                )


@T.macro
def _add_atomically(
    team: Team, staged: Tile, slots: list[Expr], grad_keys: Buffer, panel: Expr
) -> None:
    floats, vectors = staged.as_floats(), T.alloc_local((len(slots), 2, _VECTOR), T.float32)
    team.sync()
    for n, row in enumerate(keys.rows_of_thread(staged.rows, team.threads)):
        for line in (0, 1):
            for i in T.vectorized(_VECTOR):
                vectors[n, line, i] = floats[staged.panel(line).vector(row, keys.row_lane()), i]
    for n, slot in enumerate(slots):
        if slot >= 0:
            for line in (0, 1):
                column = panel * PANEL + line * _LINE + keys.row_lane() * _VECTOR
                T.atomic_addx4(grad_keys[slot, column], vectors[n, line, 0])
