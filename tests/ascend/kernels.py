"""Small kernels in the styles that other authors use, with TileLang placing the flags."""

import functools

import tilelang.ascend.language as T
from tilelang.ascend.language import simd as S

WIDTH = 256


@functools.cache
def running_sum():
    """out[r] = 2 * x[r] in its first register, and from then on adds the register before."""
    rows = T.dynamic("rows")

    @T.prim_func
    def running_sum(x: T.Tensor((rows, WIDTH), "float32"), out: T.Tensor((rows, WIDTH), "float32")):
        with T.Kernel(2) as core:
            x_ub = T.alloc_shared((WIDTH,), "float32")
            out_ub = T.alloc_shared((WIDTH,), "float32")
            for turn in T.Pipelined(T.ceildiv(rows - core, 2), num_stages=2):
                T.copy(x[2 * turn + core, :], x_ub)
                with T.SimdVF():
                    S.vsts(out_ub[0], S.vmuls(S.vld(x_ub[0]), 2.0))
                    for i in T.serial(1, WIDTH // 64):
                        S.mem_bar("VST_VLD")
                        total = S.vadd(S.vld(x_ub[64 * i]), S.vld(out_ub[64 * (i - 1)]))
                        S.vsts(out_ub[64 * i], total)
                T.copy(out_ub, out[2 * turn + core, :])

    return running_sum


@functools.cache
def gemm_relu(dtype, m, n, k):
    """relu(a @ b.T), with a ragged last step of k and a SIMT epilogue."""

    @T.prim_func
    def gemm_relu(
        a: T.Tensor((m, k), dtype), b: T.Tensor((n, k), dtype), out: T.Tensor((m, n), "float32")
    ):
        with T.Kernel(m // 64) as core:
            a_l1, b_l1 = T.alloc_l1((64, 64), dtype), T.alloc_l1((n, 64), dtype)
            out_l0 = T.alloc_l0c((64, n), "float32")
            out_ub = T.alloc_shared((32, n), "float32")
            for step in T.Pipelined(T.ceildiv(k, 64), num_stages=2):
                T.copy(a[64 * core, 64 * step], a_l1)
                T.copy(b[0, 64 * step], b_l1)
                T.gemm(a_l1, b_l1, out_l0, transpose_B=True, clear_accum=step == 0)
            T.dual_copy(out_l0, out_ub)
            with T.SimtVF(threads=128):
                for i, j in T.Parallel(32, n):
                    out_ub[i, j] = T.max(out_ub[i, j], 0)
            T.dual_copy(out_ub, out[64 * core : 64 * core + 64, :])

    return gemm_relu


@functools.cache
def scalar_lookup():
    """out[block] = table[index[block]] * factor, on the scalar unit and a grid of any size."""
    blocks = T.dynamic("blocks")

    @T.prim_func
    def scalar_lookup(
        table: T.Tensor((8,), "float32"),
        index: T.Tensor((blocks,), "int32"),
        factor: T.float32,
        out: T.Tensor((blocks,), "float32"),
    ):
        with T.Kernel(blocks) as block:
            table_ub = T.alloc_shared((8,), "float32")
            T.copy(table, table_ub)
            out[block] = table_ub[index[block]] * factor

    return scalar_lookup


@functools.cache
def on_registers(function, in_dtype, out_dtype, results=1):
    """Store the `results` registers of `function(a, b)`, for each row's pair of registers."""
    rows = T.dynamic("rows")
    in_lanes, out_lanes = 2048 // T.dtype(in_dtype).bits, 2048 // T.dtype(out_dtype).bits
    store = f"NORM_B{T.dtype(out_dtype).bits}"

    @T.prim_func
    def on_registers(
        pairs: T.Tensor((rows, 2, in_lanes), in_dtype),
        out: T.Tensor((rows, results, out_lanes), out_dtype),
    ):
        with T.Kernel(1):
            pair_ub = T.alloc_shared((2, in_lanes), in_dtype)
            out_ub = T.alloc_shared((results, out_lanes), out_dtype)
            for row in T.serial(rows):
                T.copy(pairs[row, :, :], pair_ub)
                with T.SimdVF():
                    a = S.vld(pair_ub[0, 0])
                    b = S.vld(pair_ub[1, 0])
                    for i, result in enumerate(function(a, b)):
                        S.vsts(out_ub[i, 0], result, dist=store)
                T.copy(out_ub, out[row, :, :])

    return on_registers
