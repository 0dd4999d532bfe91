"""Quantises rows to E4M3.

    scale[r]     = max(max_i |x[r, i]|, 1e-4) / 448, rounded up to a power of two if asked
    values[r, i] = x[r, i] / scale[r], rounded to nearest even

The vector cores take tiles of whole rows round-robin or, if a row is longer than a tile, single
rows. Each core keeps two tiles in flight:  GM -MTE2-> UB -V-> UB -MTE3-> GM
"""

import functools

import tilelang.ascend.language as T

from cann_ops_tilelang._ascend.dialect import (
    KEEP_IN_L2,
    Buffer,
    Scalar,
    materialize,
    on_pipe,
    schedule_by_hand,
    share,
)
from cann_ops_tilelang._ascend.fp8_rows import INPUTS, OUTPUTS, STAGES, TILE_VALUES, Tile
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang._sizes import ceil_div


@functools.cache
def quantize_program(dim: int, dtype: str, cores: int) -> Program:
    rows = T.dynamic("rows")
    sweep = _short_rows if dim <= TILE_VALUES else _long_rows

    @T.prim_func
    def quantize_fp8(
        values: T.Tensor((rows, dim), "float8_e4m3fn"),
        scale: T.Tensor((rows,), "float32"),
        x: T.Tensor((rows, dim), dtype),
        power_of_two: T.int32,
    ) -> None:
        schedule_by_hand()
        with T.Kernel(cores) as core:
            sweep(Tile(min(dim, TILE_VALUES), dtype), core, cores, values, scale, x, power_of_two)

    return quantize_fp8


@T.macro
def _short_rows(
    tile: Tile,
    core: Scalar,
    cores: int,
    values: Buffer,
    scale: Buffer,
    x: Buffer,
    power_of_two: Scalar,
) -> None:
    rows, dim = x.shape[0], tile.dim
    height = materialize(T.min(T.ceildiv(rows, cores), tile.rows))
    for turn in T.serial(share(T.truncdiv(rows + height - 1, height), core, cores)):
        first, stage = materialize((turn * cores + core) * height), turn % STAGES
        count = materialize(T.min(height, rows - first))
        own = slice(first, first + count)
        with on_pipe("MTE2", INPUTS + stage):
            T.copy(x[own, :], tile.x[stage, :count, :dim])
        tile.quantize(stage, count, power_of_two)
        with on_pipe("MTE3", OUTPUTS + stage):
            T.copy(tile.values[stage, :count, :dim], values[own, :], l2_cache_ctrl=KEEP_IN_L2)
            T.copy(tile.scales[stage, :count], scale[own], l2_cache_ctrl=KEEP_IN_L2)


@T.macro
def _long_rows(
    tile: Tile,
    core: Scalar,
    cores: int,
    values: Buffer,
    scale: Buffer,
    x: Buffer,
    power_of_two: Scalar,
) -> None:
    """Each row is read twice, a segment at a time: for its absmax, and then for its values."""
    rows, dim = x.shape[0], int(x.shape[1])
    for turn in T.serial(share(rows, core, cores)):
        row = materialize(turn * cores + core)
        for segment in T.serial(ceil_div(dim, tile.dim)):
            stage, _, width = _fetch_segment(tile, x, row, segment)
            carried = materialize(T.min(segment, 1))
            with on_pipe("V", INPUTS + stage), T.SimdVF():
                tile.find_absmax(stage, 1, width, carried)

        with on_pipe("V", OUTPUTS), T.SimdVF():
            tile.choose_scales(0, power_of_two)
        with on_pipe("MTE3", OUTPUTS):
            T.copy(tile.scales[0, :1], scale[row : row + 1], l2_cache_ctrl=KEEP_IN_L2)

        for segment in T.serial(ceil_div(dim, tile.dim)):
            stage, columns, width = _fetch_segment(tile, x, row, segment)
            with on_pipe("V", INPUTS + stage, OUTPUTS + stage):
                tile.encode(stage, 1, width, power_of_two)
            with on_pipe("MTE3", OUTPUTS + stage):
                T.copy(
                    tile.values[stage, 0, :width], values[row, columns], l2_cache_ctrl=KEEP_IN_L2
                )


@T.macro
def _fetch_segment(
    tile: Tile, x: Buffer, row: Scalar, segment: Scalar
) -> tuple[Scalar, slice, Scalar]:
    """Start to load a segment of a row, and return its stage, its columns and their number."""
    first, stage = segment * tile.dim, segment % STAGES
    width = materialize(T.min(tile.dim, x.shape[1] - first))
    columns = slice(first, first + width)
    with on_pipe("MTE2", INPUTS + stage):
        T.copy(x[row, columns], tile.x[stage, 0, :width])
    return stage, columns, width
