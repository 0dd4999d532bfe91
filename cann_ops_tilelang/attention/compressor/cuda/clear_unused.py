"""Zeros the gradients that `backward` leaves out, since no entry covers them:

    all columns      of a token that is in no complete group
    the first half   of a token in a sequence's last complete group, with overlap

Each lane looks one token up, and the CTA then clears those tokens' columns together.
"""

import tilelang.language as T

from cann_ops_tilelang._cuda.primitives import lane_index, materialize, pdl_wait, search
from cann_ops_tilelang._cuda.vectors import store_floats
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang._sizes import ceil_div
from cann_ops_tilelang.attention.compressor.form import Form

from .plan import tile_of

_THREADS = 128


def clear_unused_program(form: Form, arch: str) -> Program:
    tokens, bounds = T.dynamic("tokens, bounds")
    vector = tile_of(form).vector

    @T.prim_func
    def compress_kv_clear_unused(
        offsets: T.Tensor((bounds,), T.int32),
        grad_values: T.Tensor((tokens, form.width), form.values_dtype),
        grad_gates: T.Tensor((tokens, form.width), form.gates_dtype),
    ) -> None:
        with T.Kernel(T.ceildiv(tokens, 32), threads=_THREADS) as cta:
            zeros = T.alloc_local((vector,), T.float32)
            unused = T.alloc_var(T.int32, init=0)
            T.clear(zeros)
            pdl_wait(arch)

            token = materialize(cta * 32 + lane_index())
            sequence = search(bounds - 1, lambda s: offsets[s], token)
            first = materialize(offsets[sequence])
            end = materialize(first + (offsets[sequence + 1] - first) // form.ratio * form.ratio)
            if token < tokens:
                if token < first or token >= end:
                    unused = form.width // vector
                elif form.overlap and token >= end - form.ratio:
                    unused = form.dim // vector

            for lane in T.serial(32):
                count = materialize(T.shfl_sync(unused, lane))
                row = (T.cast(cta * 32 + lane, T.int64),)
                for turn in T.serial(ceil_div(form.width, _THREADS * vector)):
                    index = turn * _THREADS + T.get_thread_binding()
                    if index < count:
                        store_floats(grad_values, row, index * vector, zeros)
                        store_floats(grad_gates, row, index * vector, zeros)

    return compress_kv_clear_unused
