"""Zeros the gradients that `backward` leaves out, since no entry covers them:

    all columns      of a token that is in no complete group
    the first half   of a token in a sequence's last complete group, with overlap

Each vector core walks a contiguous share of the tokens, and leaps over those that are covered.
"""

import functools

import tilelang.ascend.language as T
from tilelang.ascend.language import simd as S

from cann_ops_tilelang._ascend.dialect import (
    LANES,
    hardware_loop,
    materialize,
    on_pipe,
    schedule_by_hand,
)
from cann_ops_tilelang._ascend.floats import store_floats
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang._sizes import ceil_div
from cann_ops_tilelang.attention.compressor.form import Form

from .pooling import last_at_or_before

_ZEROS = 0  # a mutex


@functools.cache
def clear_unused_program(form: Form, cores: int) -> Program:
    tokens, bounds = T.dynamic("tokens, bounds")
    registers = ceil_div(form.width, LANES)

    @T.prim_func
    def compress_kv_clear_unused(
        offsets: T.Tensor((bounds,), "int32"),
        grad_values: T.Tensor((tokens, form.width), form.values_dtype),
        grad_gates: T.Tensor((tokens, form.width), form.gates_dtype),
    ) -> None:
        schedule_by_hand()
        with T.Kernel(cores) as core:
            zero_values = T.alloc_shared((registers * LANES,), form.values_dtype)
            zero_gates = T.alloc_shared((registers * LANES,), form.gates_dtype)
            with on_pipe("V", _ZEROS), T.SimdVF():
                zero, words = S.vdup(0.0, "float32"), S.pset(32)
                for i in hardware_loop(registers):
                    store_floats(zero_values, (i * LANES,), zero, words)
                    store_floats(zero_gates, (i * LANES,), zero, words)

            token = T.alloc_var("int32")
            token = core * T.ceildiv(tokens, cores)
            stop = materialize(T.min(token + T.ceildiv(tokens, cores), tokens))
            while token < stop:
                sequence = last_at_or_before(offsets, token)
                first = materialize(offsets[sequence])
                groups = materialize(T.truncdiv(offsets[sequence + 1] - first, form.ratio))
                in_group = materialize((token >= first) & (token < first + groups * form.ratio))
                covered_end = materialize(first + (groups - int(form.overlap)) * form.ratio)
                is_covered = materialize(in_group & (token < covered_end))
                if not is_covered:
                    count = materialize(T.Select(in_group, form.dim, form.width))
                    with on_pipe("MTE3", _ZEROS):
                        T.copy(zero_values[:count], grad_values[token, :count])
                        T.copy(zero_gates[:count], grad_gates[token, :count])
                token = T.Select(is_covered, covered_end, token + 1)

    return compress_kv_clear_unused
