"""The forward pass. For each column `c` by itself, with `s` the tokens of entry `j`:

    entries[j, c] = sum over s of softmax(gates[s, c] + bias[s % ratio, c]) * values[s, c]

A vector core keeps one tile's bias, and its three pipes work on consecutive entries of its share:

    values, gates   GM -MTE2-> UB          entry n + 1
    entries         UB -V-> UB             entry n
    entries         UB -MTE3-> GM          entry n - 1
"""

import functools

import tilelang.ascend.language as T
from tilelang.ascend.language import simd as S

from cann_ops_tilelang._ascend.dialect import (
    KEEP_IN_L2,
    LANES,
    hardware_loop,
    materialize,
    on_pipe,
    schedule_by_hand,
    share,
)
from cann_ops_tilelang._ascend.floats import store_floats
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang.attention.compressor.form import Form

from .plan import STAGES, tile_of
from .pooling import Span, Terms, find_window

_INPUTS, _OUTPUTS, _BIAS = 0, STAGES, 2 * STAGES  # mutexes


@functools.cache
def forward_program(form: Form, cores: int) -> Program:
    """If the form has no bias, `bias` is not read."""
    tokens, bounds, capacity = T.dynamic("tokens, bounds, capacity")
    values_stride, gates_stride = T.dynamic("values_stride, gates_stride", "int64")
    tile = tile_of(form)
    parts = tile.parts(cores)

    @T.prim_func
    def compress_kv(
        values: T.StridedTensor((tokens, form.width), (values_stride, 1), form.values_dtype),
        gates: T.StridedTensor((tokens, form.width), (gates_stride, 1), form.gates_dtype),
        bias: T.Tensor((form.ratio, form.width), form.bias_dtype or "float32"),
        offsets: T.Tensor((bounds,), "int32"),
        cu_entries: T.Tensor((bounds,), "int32"),
        entries: T.Tensor((capacity, form.dim), form.values_dtype),
    ) -> None:
        schedule_by_hand()
        with T.Kernel(cores) as core:
            terms = Terms(form)
            entry_ub = T.alloc_shared((STAGES, terms.registers * LANES), form.values_dtype)
            used = materialize(cu_entries[bounds - 1])

            for job in T.serial(materialize(share(parts * tile.per_entry, core, cores))):
                span = Span(form, job * cores + core, parts)
                if form.has_bias:
                    with on_pipe("MTE2", _BIAS):
                        terms.load_bias(bias, span)

                for turn in T.serial(share(capacity, span.part, parts)):
                    entry, stage = materialize(turn * parts + span.part), turn % STAGES
                    if entry < used:
                        window = find_window(form, offsets, cu_entries, entry)
                        with on_pipe("MTE2", _INPUTS + stage):
                            terms.load(stage, values, gates, span, window)
                        with on_pipe("V", _INPUTS + stage, _OUTPUTS + stage, _BIAS), T.SimdVF():
                            words = S.pset(32)
                            for i in hardware_loop(terms.registers):
                                result = terms.softmax(stage, window, i * LANES).entry
                                store_floats(entry_ub, (stage, i * LANES), result, words)
                    else:
                        # It takes `_BIAS` too, as only another pipe orders two loads of the bias.
                        with on_pipe("V", _OUTPUTS + stage, _BIAS), T.SimdVF():
                            words = S.pset(32)
                            zero = S.vdup(0.0, "float32")
                            for i in hardware_loop(terms.registers):
                                store_floats(entry_ub, (stage, i * LANES), zero, words)
                    with on_pipe("MTE3", _OUTPUTS + stage):
                        T.copy(
                            entry_ub[stage, : span.width],
                            entries[entry, span.in_entry],
                            l2_cache_ctrl=KEEP_IN_L2,
                        )

    return compress_kv
