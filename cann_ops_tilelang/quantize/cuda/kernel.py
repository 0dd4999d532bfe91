"""Quantises rows to E4M3.

    scale[r]     = max(max_i |x[r, i]|, 1e-4) / 448, rounded up to a power of two if asked
    values[r, i] = x[r, i] / scale[r], rounded to nearest even

A few lanes of a warp share a row, and each loads vectors of it. A row that they cover in one sweep
stays in registers, and a longer one is read twice.
"""

import tilelang.language as T

from cann_ops_tilelang._cuda.fp8_rows import THREADS, RowLanes, divide, load, raise_absmax, scale_of
from cann_ops_tilelang._cuda.primitives import materialize, pdl_wait
from cann_ops_tilelang._jit.programs import Program


def quantize_program(dim: int, dtype: str, arch: str) -> Program:
    rows = T.dynamic("rows", T.int64)
    vector, lanes, sweeps = RowLanes.of(dim)

    @T.prim_func
    def quantize_fp8(
        values: T.Tensor((rows, dim), T.float8_e4m3fn),
        scale: T.Tensor((rows,), T.float32),
        x: T.Tensor((rows, dim), dtype),
        power_of_two: T.int32,
    ) -> None:
        with T.Kernel(T.cast(T.ceildiv(rows, THREADS // lanes), T.int32), threads=THREADS) as cta:
            held = T.alloc_local((vector,), T.float32)
            packed = T.alloc_local((vector,), T.float8_e4m3fn)
            absmax = T.alloc_var(T.int32, init=0)
            thread = T.get_thread_binding()
            row = materialize(T.cast(cta, T.int64) * (THREADS // lanes) + thread // lanes)
            pdl_wait(arch)

            for sweep in T.serial(sweeps):
                column = (sweep * lanes + thread % lanes) * vector
                if row < rows and column < dim:
                    load(held, x, row, column)
                    raise_absmax(absmax, held)
            row_scale = scale_of(absmax, lanes, power_of_two)
            for sweep in T.serial(sweeps):
                column = (sweep * lanes + thread % lanes) * vector
                if row < rows and column < dim:
                    if sweeps > 1:
                        load(held, x, row, column)
                    divide(packed, held, row_scale, power_of_two)
                    for i in T.vectorized(vector):
                        values[row, column + i] = packed[i]
            if row < rows and thread % lanes == 0:
                scale[row] = row_scale

    return quantize_fp8
