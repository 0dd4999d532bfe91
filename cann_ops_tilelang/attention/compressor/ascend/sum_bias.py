"""Adds up the parts of the bias's gradient, in a fixed order. The vector cores take turns.

grad_bias[i] = sum over p of bias_parts[p, i]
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
    share,
)
from cann_ops_tilelang._ascend.floats import store_floats
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang._sizes import ceil_div
from cann_ops_tilelang.attention.compressor.form import Form

from .plan import tile_of

_STAGES, _CHUNK = 2, 4 * LANES
_INPUTS, _OUTPUTS = 0, _STAGES  # mutexes


@functools.cache
def sum_bias_program(form: Form, cores: int) -> Program:
    parts, elements = tile_of(form).parts(cores), form.ratio * form.width

    @T.prim_func
    def compress_kv_sum_bias(
        bias_parts: T.Tensor((parts, elements), "float32"),
        grad_bias: T.Tensor((elements,), form.bias_dtype),
    ) -> None:
        schedule_by_hand()
        with T.Kernel(cores) as core:
            parts_ub = T.alloc_shared((_STAGES, parts, _CHUNK), "float32")
            sums_ub = T.alloc_shared((_STAGES, _CHUNK), form.bias_dtype)
            chunks = materialize(share(ceil_div(elements, _CHUNK), core, cores))
            for turn in T.serial(chunks):
                first, stage = materialize((turn * cores + core) * _CHUNK), turn % _STAGES
                count = materialize(T.min(elements - first, _CHUNK))
                with on_pipe("MTE2", _INPUTS + stage):
                    T.copy(bias_parts[:, first : first + count], parts_ub[stage, :, :count])
                with on_pipe("V", _INPUTS + stage, _OUTPUTS + stage), T.SimdVF():
                    words = S.pset(32)
                    total = S.alloc_var("float32")
                    for i in hardware_loop(_CHUNK // LANES):
                        total = S.vdup(0.0, "float32")
                        for part in hardware_loop(parts):
                            total = S.vadd(total, S.vld(parts_ub[stage, part, i * LANES]))
                        store_floats(sums_ub, (stage, i * LANES), total, words)
                with on_pipe("MTE3", _OUTPUTS + stage):
                    T.copy(sums_ub[stage, :count], grad_bias[first : first + count])

    return compress_kv_sum_bias
