"""Quantises new keys into their slots of the cache.

    page, offset               = divmod(slot_mapping[t], page_size)
    cache_scales[page, offset] = the scale that `quantize_fp8` gives k[t]
    cache_keys[page, offset]   = e4m3(k[t] / that scale)

A token whose slot lies outside the cache is skipped.
"""

import tilelang.language as T

from cann_ops_tilelang._cuda import fp8_rows
from cann_ops_tilelang._cuda.primitives import materialize, pdl_wait
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang._torch.layouts import ALIGNMENT
from cann_ops_tilelang.attention.hisa.cuda.keys import Storage


def store_program(dim: int, page_size: int, dtype: str, index_dtype: str, arch: str) -> Program:
    k_rows, tokens = T.dynamic("k_rows, tokens", T.int64)
    values_type, scales_type = Storage(dim, page_size).parameters()
    vector, lanes, _ = fp8_rows.RowLanes.of(dim)
    cta_tokens = fp8_rows.THREADS // lanes

    @T.prim_func
    def hisa_store_keys(
        k: T.Tensor((k_rows, dim), dtype),
        slot_mapping: T.Tensor((tokens,), index_dtype),
        cache_keys: values_type(),
        cache_scales: scales_type(),
        power_of_two: T.int32,
    ) -> None:
        with T.Kernel(
            T.cast(T.ceildiv(tokens, cta_tokens), T.int32), threads=fp8_rows.THREADS
        ) as cta:
            held = T.alloc_local((vector,), T.float32)
            packed = T.alloc_local((vector,), T.float8_e4m3fn)
            as_bytes = T.view(packed, dtype=T.uint8)
            absmax = T.alloc_var(T.int32, init=0)
            slot = T.alloc_var(T.int64, init=-1)
            thread = T.get_thread_binding()
            token = materialize(T.cast(cta, T.int64) * cta_tokens + thread // lanes)
            column = thread % lanes * vector
            T.assume(cache_keys.strides[0] % ALIGNMENT == 0)
            pdl_wait(arch)

            if token < tokens:
                slot = slot_mapping[token]
                fp8_rows.load(held, k, token, column)
                fp8_rows.raise_absmax(absmax, held)
            scale = fp8_rows.scale_of(absmax, lanes, power_of_two)
            page, offset = slot // page_size, slot % page_size
            if slot >= 0 and page < cache_scales.shape[0]:
                fp8_rows.divide(packed, held, scale, power_of_two)
                for i in T.vectorized(vector):
                    cache_keys[page, offset, column + i] = as_bytes[i]
                if column == 0:
                    cache_scales[page, offset] = scale

    return hisa_store_keys
