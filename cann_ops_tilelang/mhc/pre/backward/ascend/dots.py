"""A token's sums over its channels. With `s = sum over i of mix[i] * r[i]`, `u = grad_x * gains`:

    dots[i] = r[i] . u        dots[n + i] = r[i] . s        dots[2n] = s . s

A token stays on one vector core, whose pipes work on consecutive tiles:

    residual, grad_x, mix   GM -MTE2-> UB          tiles n + 1 and n + 2
    dots                    UB -V-> UB             tile n
    dots                    UB -MTE3-> GM          after the token's last tile
"""

import functools

import tilelang.ascend.language as T
from tilelang.ascend.language import simd as S

from cann_ops_tilelang._ascend.dialect import (
    LANES,
    Buffer,
    Scalar,
    hardware_loop,
    materialize,
    on_pipe,
    schedule_by_hand,
    share,
    short,
)
from cann_ops_tilelang._ascend.floats import load_floats
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang.mhc.pre.ascend.copies import write
from cann_ops_tilelang.mhc.pre.ascend.plan import Form, padded
from cann_ops_tilelang.mhc.pre.ascend.tiles import (
    FREE_MUTEX,
    GAINS,
    INPUTS,
    STAGES,
    Tiles,
    carried,
)

_TOTALS = FREE_MUTEX  # a mutex for each of two stages


def dot_count(streams: int) -> int:
    return 2 * streams + 1


@T.macro
def _add_tile(
    tiles: Tiles,
    grad_x: Buffer,
    totals: Buffer,
    slot: Scalar,
    tile: Scalar,
    stage: Scalar,
    width: Scalar,
) -> None:
    """With eight streams no registers are left for `mix`, so each step loads it again."""
    streams = len(tiles.each)
    entries = tuple(range(dot_count(streams)))
    sums, values = S.alloc_local((len(entries),), "float32"), S.alloc_local((streams,), "float32")
    s = S.alloc_var("float32")
    for k in entries:
        sums[k] = carried(totals[slot, k], tile)
    for i in hardware_loop(T.ceildiv(width, LANES)):
        inside = S.update_mask(width - i * LANES)
        for k in tiles.each:
            values[k] = tiles.values(stage, k, i, inside)
        s = S.vmul(values[0], tiles.weight(stage, 0))
        for k in tiles.each[1:]:
            S.vmula(s, values[k], tiles.weight(stage, k))
        u = S.vmul(load_floats(grad_x, (short(stage), i * LANES)), tiles.gain(tile, i), inside)
        for k in tiles.each:
            S.vmula(sums[k], values[k], u)
            S.vmula(sums[streams + k], values[k], s)
        S.vmula(sums[2 * streams], s, s)
    for k in entries:
        S.vsts(totals[slot, k], S.vcadd(sums[k]), dist="ONEPT_B32")


@functools.cache
def dots_program(streams: int, dtype: str, cores: int) -> Program:
    tokens, channels = T.dynamic("tokens, channels")
    count = dot_count(streams)

    @T.prim_func
    def mhc_dots(
        dots: T.Tensor((tokens, count), "float32"),
        residual: T.Tensor((tokens, streams, channels), dtype),
        grad_x: T.Tensor((tokens, channels), dtype),
        mix: T.Tensor((tokens, streams), "float32"),
        gains: T.Tensor((channels,), "float32"),
    ) -> None:
        schedule_by_hand()
        with T.Kernel(cores) as core:
            tiles = Tiles(Form(streams, dtype=dtype), residual, mix, gains)
            grad_x_ub = T.alloc_shared((STAGES, tiles.pitch), dtype)
            totals = T.alloc_shared((2, padded(count)), "float32")
            for turn in T.serial(share(tokens, core, cores)):
                token, slot = materialize(turn * cores + core), turn % 2
                for tile in T.serial(tiles.count):
                    width = tiles.width(tile)
                    tiles.fetch(token, tile, width)
                    stage = tiles.stage
                    with on_pipe("MTE2", INPUTS + stage):
                        T.copy(grad_x[token, tiles.columns(tile, width)], grad_x_ub[stage, :width])
                    tiles.fetch_gains(turn, tile, width)
                    with on_pipe("V", INPUTS + stage, GAINS, _TOTALS + slot), T.SimdVF():
                        _add_tile(tiles, grad_x_ub, totals, slot, tile, stage, width)
                with on_pipe("MTE3", _TOTALS + slot):
                    write(totals[slot, :count], dots[token, :])

    return mhc_dots
