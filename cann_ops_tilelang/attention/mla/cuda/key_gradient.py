"""Adds one query's share to the gradients of a tile of keys.

A share is `q^T @ slopes + grad_out^T @ probabilities`. It comes out transposed, a panel at a time,
and passes through shared memory, because L2 adds 128 adjacent bytes much faster than 32.
"""

from dataclasses import dataclass

import tilelang.language as T

from cann_ops_tilelang._cuda import mma, panels, tiles
from cann_ops_tilelang._cuda.barriers import Team
from cann_ops_tilelang._cuda.mma import WARP_ROWS, TensorCores
from cann_ops_tilelang._cuda.panels import PANEL, Tile
from cann_ops_tilelang._cuda.primitives import Buffer, Expr
from cann_ops_tilelang._cuda.tiles import HALVES, register
from cann_ops_tilelang.attention.mla.cache import LATENT_DIM
from cann_ops_tilelang.attention.mla.cuda import keys
from cann_ops_tilelang.attention.mla.cuda.keys import ROPE_PANEL, Share

# The FP32 values of a vector, and of a panel's row.
_VECTOR, _LINE = 4, PANEL // 2


@dataclass(frozen=True)
class Factors:
    cores: TensorCores
    q: Tile
    grad_out: Tile
    slopes: Tile
    probabilities: Tile


@T.macro
def add(factors: Factors, team: Team, spent: Tile, slots: list[Expr], grad_keys: Buffer) -> None:
    """A team has half of the panels, and overwrites its half of the `spent` keys.

    `slots` are those of `keys.rows_of_thread`.
    """
    share = Share(team.index, team.count)
    values = T.alloc_local((spent.rows // 2,), T.float32)
    _start(factors, team, share.first, values)
    factors.cores.wait(values)
    team.sync()
    for n in T.unroll(share.panels):
        staged = spent.panel(share.first + n % 2 * 2)
        _stage(values, team, staged)
        if n < share.panels - 1:
            _start(factors, team, share.first + n + 1, values)
        _send(team, staged, slots, grad_keys, share.first + n)
        factors.cores.wait(values)
    if int(grad_keys.shape[1]) > LATENT_DIM and share.has_rope:
        _start(factors, team, ROPE_PANEL, values, has_values=False)
        factors.cores.wait(values)
        _stage(values, team, spent.panel(share.first))
        _send(team, spent.panel(share.first), slots, grad_keys, ROPE_PANEL)


@T.macro
def _start(
    factors: Factors, team: Team, panel: Expr, values: Buffer, has_values: bool = True
) -> None:
    heads, column = factors.q.rows, team.thread // 32 * WARP_ROWS
    q, grad_out = (
        tile.panel(panel).within(column).transpose() for tile in (factors.q, factors.grad_out)
    )
    factors.cores.gemm(q, factors.slopes.transpose(), values, heads)
    if has_values:
        factors.cores.gemm(grad_out, factors.probabilities.transpose(), values, heads, add=True)


@T.macro
def _stage(values: Buffer, team: Team, staged: Tile) -> None:
    floats = staged.as_floats()
    for half in HALVES:
        column = team.thread // 32 * WARP_ROWS + mma.own_row(half)
        for octet in T.unroll(staged.rows // 8):
            for i in T.unroll(2):
                line = staged.panel(column // _LINE).from_row(octet * 8)
                place = line.vector(tiles.own_column(0, i), column % _LINE // _VECTOR)
                panels.store_shared_unfenced(
                    floats, (place, column % _VECTOR), values[register(half, octet, i)]
                )


@T.macro
def _send(team: Team, staged: Tile, slots: list[Expr], grad_keys: Buffer, panel: Expr) -> None:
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
