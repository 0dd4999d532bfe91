"""Stage 1: each block's mean key, quantised again to E4M3."""

import tilelang.language as T

from cann_ops_tilelang._cuda.primitives import follow_previous_kernel
from cann_ops_tilelang._programs import Program
from cann_ops_tilelang.attention.hisa.contract import E4M3_MAX, MIN_POOLED_SCALE
from cann_ops_tilelang.attention.hisa.cuda.geometry import block_start

_THREADS = 128
_VECTOR = 16


def pool_program(dim: int, block_size: int, arch: str) -> Program:
    """Pools whole blocks only. A partial one is the last of any window, so is never scored."""
    keys, blocks = T.dynamic("keys"), T.dynamic("blocks")
    columns = dim // _VECTOR
    stripes = _THREADS // columns

    @T.prim_func
    def hisa_pool(
        k: T.Tensor((keys, dim), T.float8_e4m3fn),
        k_scale: T.Tensor((keys,), T.float32),
        pooled: T.Tensor((blocks, dim), T.float8_e4m3fn),
        pooled_scale: T.Tensor((blocks,), T.float32),
    ) -> None:
        with T.Kernel(blocks, threads=_THREADS, name="hisa_pool_keys") as block:
            follow_previous_kernel(arch)
            packed = T.alloc_local((_VECTOR,), T.float8_e4m3fn)
            values = T.alloc_local((_VECTOR,), T.float32)
            total = T.alloc_local((_VECTOR,), T.float32)
            partial = T.alloc_shared((stripes, dim), T.float32)
            mean = T.alloc_local((dim // 32,), T.float32)
            peak = T.alloc_var(T.float32, init=0)
            thread = T.get_thread_binding()
            stripe = thread // columns
            column = thread % columns * _VECTOR

            # Each thread sums 16 columns over a stripe of the block's keys.
            for i in T.unroll(_VECTOR):
                total[i] = 0
            for step in T.unroll(block_size // stripes):
                key = block_start(block, block_size) + step * stripes + stripe
                scale = k_scale[key]
                for i in T.vectorized(_VECTOR):
                    packed[i] = k[key, column + i]
                for i in T.vectorized(_VECTOR):
                    values[i] = packed[i]
                for i in T.unroll(_VECTOR):
                    total[i] += values[i] * scale
            for i in T.vectorized(_VECTOR):
                partial[stripe, column + i] = total[i]
            T.sync_threads()

            # One warp sums the stripes and quantises.
            if thread < 32:
                for i in T.unroll(dim // 32):
                    mean[i] = 0
                    for other in T.unroll(stripes):
                        mean[i] += partial[other, i * 32 + thread]
                    mean[i] /= block_size
                    peak = T.max(peak, T.abs(mean[i]))
                factor = T.max(T.warp_reduce_max(peak) / E4M3_MAX, MIN_POOLED_SCALE)
                for i in T.unroll(dim // 32):
                    pooled[block, i * 32 + thread] = mean[i] / factor
                if thread == 0:
                    pooled_scale[block] = factor

    return hisa_pool
