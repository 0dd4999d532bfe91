"""The backward pass. For each column, with `p[s]` the probability of token `s` in entry `j`:

    grad_values[s] = p[s] * grad_entries[j]
    grad_gates[s]  = grad_values[s] * (values[s] - entries[j])
    grad_bias[r]   = sum over the s with s % ratio == r of grad_gates[s]

The cores share the work as in the forward pass. The two gradients replace the values and the gates
in UB, and each core sums its part of the bias's gradient there:

    values, gates, grad_entries   GM -MTE2-> UB          entry n + 1
    all three gradients           UB -V-> UB             entry n
    grad_values, grad_gates       UB -MTE3-> GM          entry n - 1
    bias_parts                    UB -MTE3-> GM          after the last entry
"""

import functools

import tilelang.ascend.language as T
from tilelang.ascend.language import simd as S

from cann_ops_tilelang._ascend.dialect import (
    KEEP_IN_L2,
    LANES,
    Buffer,
    Scalar,
    hardware_loop,
    materialize,
    on_pipe,
    schedule_by_hand,
    share,
)
from cann_ops_tilelang._ascend.floats import load_floats, store_floats
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang.attention.compressor.form import Form

from .plan import STAGES, tile_of
from .pooling import Span, Terms, Window, find_window

_TERMS, _BIAS = 0, STAGES  # mutexes; the second is also that of the bias's gradient
_write = functools.partial(T.copy, l2_cache_ctrl=KEEP_IN_L2)


@functools.cache
def backward_program(form: Form, cores: int) -> Program:
    """If the form has no bias, `bias` and `bias_parts` are not touched."""
    tokens, bounds, capacity, stored_parts = T.dynamic("tokens, bounds, capacity, stored_parts")
    values_stride, gates_stride, grad_stride = T.dynamic(
        "values_stride, gates_stride, grad_stride", "int64"
    )
    tile = tile_of(form)
    parts = tile.parts(cores)

    @T.prim_func
    def compress_kv_backward(
        values: T.StridedTensor((tokens, form.width), (values_stride, 1), form.values_dtype),
        gates: T.StridedTensor((tokens, form.width), (gates_stride, 1), form.gates_dtype),
        bias: T.Tensor((form.ratio, form.width), form.bias_dtype or "float32"),
        grad_entries: T.StridedTensor((capacity, form.dim), (grad_stride, 1), form.values_dtype),
        offsets: T.Tensor((bounds,), "int32"),
        cu_entries: T.Tensor((bounds,), "int32"),
        grad_values: T.Tensor((tokens, form.width), form.values_dtype),
        grad_gates: T.Tensor((tokens, form.width), form.gates_dtype),
        bias_parts: T.Tensor((stored_parts, form.ratio, form.width), "float32"),
    ) -> None:
        schedule_by_hand()
        with T.Kernel(cores) as core:
            terms = Terms(form)
            grad_ub = T.alloc_shared((STAGES, terms.registers * LANES), form.values_dtype)
            grad_bias = terms.alloc_like_bias("float32")
            used = materialize(cu_entries[bounds - 1])

            for job in T.serial(materialize(share(parts * tile.per_entry, core, cores))):
                span = Span(form, job * cores + core, parts)
                if form.has_bias:
                    with on_pipe("MTE2", _BIAS):
                        terms.load_bias(bias, span)
                    with on_pipe("V", _BIAS), T.SimdVF():
                        _clear(terms, grad_bias)

                for turn in T.serial(share(used, span.part, parts)):
                    entry, stage = materialize(turn * parts + span.part), turn % STAGES
                    window = find_window(form, offsets, cu_entries, entry)
                    with on_pipe("MTE2", _TERMS + stage):
                        terms.load(stage, values, gates, span, window)
                        T.copy(grad_entries[entry, span.in_entry], grad_ub[stage, : span.width])
                    with on_pipe("V", _TERMS + stage, _BIAS), T.SimdVF():
                        _differentiate(terms, stage, window, grad_ub, grad_bias)
                    with on_pipe("MTE3", _TERMS + stage):
                        for group in span.groups():
                            if group.back < window.terms:
                                source = stage, group.rows, slice(0, span.width)
                                target = group.tokens(window), group.columns
                                _write(terms.values[source], grad_values[target])
                                _write(terms.gates[source], grad_gates[target])

                if form.has_bias:
                    with on_pipe("MTE3", _BIAS):
                        for group in span.groups():
                            _write(
                                grad_bias[group.rows, : span.width],
                                bias_parts[span.part, :, group.columns],
                            )

    return compress_kv_backward


@T.macro
def _clear(terms: Terms, grad_bias: Buffer) -> None:
    zero, lanes = S.vdup(0.0, "float32"), terms.lanes()
    for term in hardware_loop(terms.form.terms):
        for i in hardware_loop(terms.registers):
            S.vsts(grad_bias[term, i * LANES], zero, lanes)


@T.macro
def _differentiate(
    terms: Terms, stage: Scalar, window: Window, grad_entry: Buffer, grad_bias: Buffer
) -> None:
    """Each store depends on every load from its place, so none needs a barrier."""
    lanes = terms.lanes()
    for i in hardware_loop(terms.registers):
        column = i * LANES
        softmax = terms.softmax(stage, window, column)
        scale = S.vmul(load_floats(grad_entry, (stage, column)), softmax.inverse_sum)
        for term in hardware_loop(window.terms):
            weight = S.vexp(S.vsub(terms.logit(stage, term, column), softmax.row_max))
            grad_value = S.vmul(weight, scale)
            grad_gate = S.vmul(grad_value, S.vsub(terms.value(stage, term, column), softmax.entry))
            store_floats(terms.values, (stage, term, column), grad_value, lanes)
            store_floats(terms.gates, (stage, term, column), grad_gate, lanes)
            if grad_bias is not None:
                total = S.vadd(S.vld(grad_bias[term, column]), grad_gate)
                S.vsts(grad_bias[term, column], total, lanes)
