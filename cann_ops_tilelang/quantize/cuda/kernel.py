"""Quantises rows to E4M3. A few lanes share a row, and each takes vectors of it."""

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
        scales: T.Tensor((rows,), T.float32),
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
            scale = scale_of(absmax, lanes, power_of_two)
            for sweep in T.serial(sweeps):
                column = (sweep * lanes + thread % lanes) * vector
                if row < rows and column < dim:
                    if sweeps > 1:
                        load(held, x, row, column)
                    divide(packed, held, scale, power_of_two)
                    for i in T.vectorized(vector):
                        values[row, column + i] = packed[i]
            if row < rows and thread % lanes == 0:
                scales[row] = scale

    return quantize_fp8
