"""Each block's mean key, quantised again to E4M3. One CTA takes one block.

mean           = sum(k[n] * k_scale[n] for n in block b) / block_size
mean_scales[b] = max(max(abs(mean)) / 448, MIN_POOLED_SCALE)
means[b]       = e4m3(mean / mean_scales[b])
"""

import tilelang.language as T

from cann_ops_tilelang._cuda import e4m3, has_fp8
from cann_ops_tilelang._cuda.primitives import (
    Buffer,
    materialize,
    pdl_trigger,
    pdl_wait,
    search,
)
from cann_ops_tilelang._cuda.tiles import Index
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang._torch.fp8 import E4M3_MAX
from cann_ops_tilelang.attention.hisa.contract import MIN_POOLED_SCALE
from cann_ops_tilelang.attention.hisa.cuda.keys import Storage
from cann_ops_tilelang.attention.hisa.widening import KERNEL_DIMS

THREADS = 128
_VECTOR = 16


def pool_program(dim: int, block_size: int, arch: str) -> Program:
    """Pools whole blocks only. A partial one is the last of any window, so is never scored.

    Whole blocks don't overlap, so at most one begins in each cell of the buffer's grid. It holds
    the cell's last key, and takes the cell's number.
    """
    blocks, boundaries_size = T.dynamic("blocks, boundaries_size")
    values_type, scales_type = Storage(dim).parameters()

    @T.prim_func
    def hisa_pool_keys(
        k: values_type(),
        k_scale: scales_type(),
        boundaries: T.Tensor((boundaries_size,), T.int32),
        boundary_count: T.int32,
        means: T.Tensor((blocks, dim), T.float8_e4m3fn),
        mean_scales: T.Tensor((blocks,), T.float32),
    ) -> None:
        with T.Kernel(blocks, threads=THREADS) as block:
            # Only the boundaries come from `plan_rows`, which has waited for the keys. One CTA
            # always waits, so that this kernel can't end before that one.
            if boundary_count > 0 or block == 0:
                pdl_wait(arch)
            else:
                pdl_trigger(arch)
            last_key = (block + 1) * block_size - 1
            passed = search(boundary_count + 1, lambda number: boundaries[number - 1], last_key)
            shift = T.if_then_else(passed > 0, boundaries[passed - 1] % block_size, 0)
            first = materialize(T.min(block * block_size + shift, k.shape[0] - block_size))
            pool(k, k_scale, (first,), block_size, means, mean_scales, (block,), arch)

    return hisa_pool_keys


@T.macro
def pool(
    k: Buffer,
    k_scale: Buffer,
    first: Index,
    block_size: int,
    means: Buffer,
    mean_scales: Buffer,
    target: Index,
    arch: str,
) -> None:
    """A whole CTA pools one block.

    Keys narrower than `KERNEL_DIMS` are summed in the same order as their widened copies would be,
    so that both give the same bits.
    """
    dim = int(k.shape[-1])
    vectors = max(dim, KERNEL_DIMS[0]) // _VECTOR
    subsets = THREADS // vectors
    packed = T.alloc_local((_VECTOR,), k.dtype)
    values = T.alloc_local((_VECTOR,), T.float32)
    total = T.alloc_local((_VECTOR,), T.float32)
    partial = T.alloc_shared((subsets, vectors * _VECTOR), T.float32)
    mean = T.alloc_local((dim // 32,), T.float32)
    absmax = T.alloc_var(T.float32)
    as_fp8 = T.view(packed, dtype=T.float8_e4m3fn)
    thread = T.get_thread_binding()
    subset = thread // vectors
    column = thread % vectors * _VECTOR

    # Each thread sums 16 columns over a subset of the block's keys.
    for i in T.unroll(_VECTOR):
        total[i] = 0
    for step in T.unroll(block_size // subsets):
        key = *first[:-1], first[-1] + step * subsets + subset
        scale = k_scale[key]
        for i in T.vectorized(_VECTOR):
            packed[i] = k[(*key, column % dim + i)]
        if has_fp8(arch):
            for i in T.vectorized(_VECTOR):
                values[i] = as_fp8[i]
        else:
            words = T.view(packed, (_VECTOR // 4,), T.uint32)
            e4m3.to_floats(values, [words[i] for i in range(_VECTOR // 4)])
        for i in T.unroll(_VECTOR):
            total[i] = T.fma(values[i], scale, total[i])
    for i in T.vectorized(_VECTOR):
        partial[subset, column + i] = total[i]
    T.sync_threads()

    # One warp adds up the partial sums and quantises.
    if thread < 32:
        absmax = 0
        for i in T.unroll(dim // 32):
            mean[i] = 0
            for other in T.unroll(subsets):
                mean[i] += partial[other, i * 32 + thread]
            mean[i] /= block_size
            absmax = T.max(absmax, T.abs(mean[i]))
        mean_scale = T.max(T.warp_reduce_max(absmax) / E4M3_MAX, MIN_POOLED_SCALE)
        for i in T.unroll(dim // 32):
            as_fp8[i] = mean[i] / mean_scale
            means[(*target, i * 32 + thread)] = packed[i]
        if thread == 0:
            mean_scales[target] = mean_scale
