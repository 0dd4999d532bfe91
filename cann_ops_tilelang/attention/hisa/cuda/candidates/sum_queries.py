"""Each long row's summed query. One warp takes one row.

    total[m]  = sum over h of weights[m, h] * q[m, h]
    summed[m] = e4m3(total[m] / scale), with the scale of `quantize_fp8`

The scale is not kept, as it changes the order of no row's estimates.
"""

import tilelang.language as T

from cann_ops_tilelang._cuda import fp8_rows
from cann_ops_tilelang._cuda.primitives import (
    Buffer,
    Expr,
    fold,
    lane_index,
    materialize,
    pdl_trigger,
    pdl_wait,
    warp_index,
)
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang.attention.hisa.contract import Settings
from cann_ops_tilelang.attention.hisa.cuda.shapes import TABLE_LINES
from cann_ops_tilelang.attention.hisa.cuda.window import load_window

_WARPS, _VECTOR = 4, 16
# So few rows are all summed while `plan_rows` runs, without waiting to learn which are long.
_FEW_ROWS = 256


def sum_queries_program(heads: int, dim: int, settings: Settings, arch: str) -> Program:
    all_rows, table_rows, chunk_rows = T.dynamic("all_rows, table_rows, chunk_rows")

    @T.prim_func
    def hisa_sum_queries(
        q: T.Tensor((all_rows, heads, dim), T.float8_e4m3fn),
        weights: T.Tensor((all_rows, heads), T.float32),
        first_row: T.int32,
        table: T.Tensor((TABLE_LINES, table_rows), T.int32),
        rows: T.int32,
        summed_queries: T.Tensor((chunk_rows, dim), T.float8_e4m3fn),
    ) -> None:
        with T.Kernel(T.ceildiv(rows, _WARPS), threads=32 * _WARPS) as cta:
            wanted = T.alloc_var(T.bool)
            row = materialize(cta * _WARPS + warp_index())
            wanted = row < rows
            if rows <= _FEW_ROWS:
                pdl_trigger(arch)
            else:
                pdl_wait(arch)
                window = load_window(table, T.min(row, rows - 1), settings)
                wanted &= window.is_long(settings.exact_keys)
            if wanted:
                sum_query(summed_queries, (row,), q, weights, materialize(first_row + row))
            pdl_wait(arch)

    return hisa_sum_queries


@T.macro
def sum_query(
    target: Buffer, target_row: tuple[Expr, ...], q: Buffer, weights: Buffer, row: Expr
) -> None:
    """A lane sums 16 columns over some of the heads, and then gets a few columns' totals."""
    heads, dim = int(q.shape[1]), int(q.shape[2])
    across, own = dim // _VECTOR, dim // 32
    loaded = T.alloc_local((_VECTOR,), T.float8_e4m3fn)
    values = T.alloc_local((_VECTOR,), T.float32)
    partial = T.alloc_local((_VECTOR,), T.float32)
    total = T.alloc_local((own,), T.float32)
    packed = T.alloc_local((own,), T.float8_e4m3fn)
    absmax, column = T.alloc_var(T.int32), T.alloc_var(T.int32)
    lane = lane_index()
    column = lane % across * _VECTOR
    for i in T.unroll(_VECTOR):
        partial[i] = 0
    for sweep in T.unroll(heads * across // 32):
        head = sweep * (32 // across) + lane // across
        weight = weights[row, head]
        for i in T.vectorized(_VECTOR):
            loaded[i] = q[row, head, lane % across * _VECTOR + i]
        for i in T.vectorized(_VECTOR):
            values[i] = loaded[i]
        for i in T.unroll(_VECTOR):
            partial[i] = T.fma(values[i], weight, partial[i])
    for distance, count in ((16, 8), (8, 4), (4, 2)):
        if distance >= across:
            for i in T.unroll(count):
                partial[i] = fold(partial[i], partial[count + i], lane, distance)
            column += T.Select(lane & distance == 0, 0, count)
    for i in T.unroll(own):
        total[i] = partial[i]

    absmax = 0
    fp8_rows.raise_absmax(absmax, total)
    fp8_rows.divide(packed, total, fp8_rows.scale_of(absmax, 32, 0), 0)
    vector = materialize(column // own)
    for i in T.vectorized(own):
        target[(*target_row, vector * own + i)] = packed[i]
