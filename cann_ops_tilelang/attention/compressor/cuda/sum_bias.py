"""Adds up the parts of the bias's gradient, in a fixed order.

    grad_bias[i] = sum over p of bias_parts[p, i]

There may be more parts than elements, so a CTA's threads share both.
"""

import tilelang.language as T

from cann_ops_tilelang._cuda.primitives import materialize, pdl_wait
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang.attention.compressor.form import Form

from .plan import tile_of

_THREADS = 512


def sum_bias_program(form: Form, arch: str) -> Program:
    parts, elements = T.dynamic("parts"), form.ratio * form.width
    # The parts' size in all is about constant, so a small bias has many.
    splits = 32 if tile_of(form).splits * tile_of(form).per_entry < 16 else 2
    lanes = _THREADS // splits

    @T.prim_func
    def compress_kv_sum_bias(
        bias_parts: T.Tensor((parts, form.ratio, form.width), T.float32),
        grad_bias: T.Tensor((form.ratio, form.width), form.bias_dtype),
    ) -> None:
        with T.Kernel(T.ceildiv(elements, lanes), threads=_THREADS) as cta:
            by_split = T.alloc_shared((splits, lanes), T.float32)
            split, lane = T.get_thread_binding() // lanes, T.get_thread_binding() % lanes
            element = materialize(T.min(cta * lanes + lane, elements - 1))
            place, column = element // form.width, element % form.width
            total, part = T.alloc_var(T.float32, init=0), T.alloc_var(T.int32)
            pdl_wait(arch)
            part = split
            while part < parts:
                total += bias_parts[part, place, column]
                part += splits
            by_split[split, lane] = total
            T.sync_threads()
            if split == 0 and cta * lanes + lane < elements:
                for other in T.unroll(1, splits):
                    total += by_split[other, lane]
                grad_bias[place, column] = total

    return compress_kv_sum_bias
