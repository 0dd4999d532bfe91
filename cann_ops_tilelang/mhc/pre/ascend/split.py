"""Splits a matrix into two BF16 parts, as the cube is 16 times slower in FP32 than in BF16.

    parts[0] = matrix, truncated to BF16
    parts[1] = matrix - parts[0], rounded

Their sum has 16 bits of each value, and so all of an FP16. A work item is a tile of one row:

    matrix   GM -MTE2-> UB          item n + 1
    parts    UB -V-> UB             item n
    parts    UB -MTE3-> GM          item n - 1
"""

import functools

import tilelang.ascend.language as T
from tilelang.ascend.language import simd as S

from cann_ops_tilelang._ascend.dialect import (
    LANES,
    Buffer,
    Scalar,
    Vector,
    as_type,
    hardware_loop,
    materialize,
    on_pipe,
    schedule_by_hand,
    share,
)
from cann_ops_tilelang._ascend.floats import load_floats
from cann_ops_tilelang._jit.programs import Program

from .copies import write

_STAGES, _WIDTH = 2, 2048
_INPUTS, _OUTPUTS = 0, _STAGES  # the first of a mutex for each stage


@T.macro
def store_parts(high: Buffer, low: Buffer, first: Scalar, values: Vector) -> None:
    """Into two flat buffers. Truncation keeps NaN and infinity in either saturation mode."""
    words, top = S.pset(32), S.vshrs(as_type(values, "uint32"), 16)
    rest = S.vsub(values, as_type(S.vshls(top, 16), "float32"))
    S.vsts(high[first], as_type(top, "bfloat16"), words, "PK_B32")
    S.vsts(low[first], S.vcvt(rest, "bfloat16"), words, "PK_B32")


@functools.cache
def split_program(dtype: str, cores: int) -> Program:
    rows, depth = T.dynamic("rows, depth")

    @T.prim_func
    def mhc_split(
        parts: T.Tensor((2, rows, depth), "bfloat16"), matrix: T.Tensor((rows, depth), dtype)
    ) -> None:
        schedule_by_hand()
        with T.Kernel(cores) as core:
            staged = T.alloc_shared((_STAGES, _WIDTH), dtype)
            high = T.alloc_shared((_STAGES * _WIDTH,), "bfloat16")
            low = T.alloc_shared((_STAGES * _WIDTH,), "bfloat16")
            tiles = T.ceildiv(depth, _WIDTH)
            for turn in T.serial(share(rows * tiles, core, cores)):
                work_item, stage = turn * cores + core, turn % _STAGES
                row = materialize(T.truncdiv(work_item, tiles))
                first = materialize((work_item - row * tiles) * _WIDTH)
                width = materialize(T.min(_WIDTH, depth - first))
                columns, start = slice(first, first + width), stage * _WIDTH
                with on_pipe("MTE2", _INPUTS + stage):
                    T.copy(matrix[row, columns], staged[stage, :width])
                with on_pipe("V", _INPUTS + stage, _OUTPUTS + stage), T.SimdVF():
                    for i in hardware_loop(T.ceildiv(width, LANES)):
                        values = load_floats(staged, (stage, i * LANES))
                        store_parts(high, low, start + i * LANES, values)
                with on_pipe("MTE3", _OUTPUTS + stage):
                    for k, part in tuple(enumerate((high, low))):
                        write(part[start : start + width], parts[k, row, columns])

    return mhc_split
