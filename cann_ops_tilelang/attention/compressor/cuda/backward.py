"""The backward pass. For each column, with `p[s]` the probability of token `s` in entry `j`:

    grad_values[s] = p[s] * grad_entries[j]
    grad_gates[s]  = grad_values[s] * (values[s] - entries[j])
    grad_bias[r]   = sum over the s with s % ratio == r of grad_gates[s]

A token's column belongs to at most one entry, so each gradient is written once. The softmax and the
entry are computed again, in FP32. CTA `part` of a tile takes the entries `part`, `part + parts` and
so on, and sums its part of the bias's gradient in registers.
"""

import tilelang.language as T

from cann_ops_tilelang._cuda.primitives import materialize, pdl_wait
from cann_ops_tilelang._cuda.softmax import fast_exponentials
from cann_ops_tilelang._cuda.vectors import load_floats, store_floats
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang.attention.compressor.form import Form

from .plan import RESIDENT_THREADS, tile_of
from .pooling import Share, find_window, pool


def backward_program(form: Form, arch: str) -> Program:
    """`bias` and `bias_parts` are None if the form has no bias."""
    tokens, bounds, capacity, stored_parts = T.dynamic("tokens, bounds, capacity, stored_parts")
    values_stride, gates_stride, grad_stride = T.dynamic(
        "values_stride, gates_stride, grad_stride", T.int64
    )
    tile = tile_of(form)

    @T.prim_func
    def compress_kv_backward(
        values: T.StridedTensor((tokens, form.width), (values_stride, 1), form.values_dtype),
        gates: T.StridedTensor((tokens, form.width), (gates_stride, 1), form.gates_dtype),
        bias: T.Tensor((form.ratio, form.width), form.bias_dtype or "float32"),
        grad_entries: T.StridedTensor((capacity, form.dim), (grad_stride, 1), form.values_dtype),
        offsets: T.Tensor((bounds,), T.int32),
        cu_entries: T.Tensor((bounds,), T.int32),
        parts: T.int32,
        grad_values: T.Tensor((tokens, form.width), form.values_dtype),
        grad_gates: T.Tensor((tokens, form.width), form.gates_dtype),
        bias_parts: T.Tensor((stored_parts, form.ratio, form.width), T.float32),
    ) -> None:
        fast_exponentials()
        with T.Kernel(parts * tile.per_entry, threads=tile.threads) as cta:
            T.annotate_min_blocks_per_sm(min(RESIDENT_THREADS // tile.threads, 16))
            T.assume(values_stride % tile.vector == 0)
            T.assume(gates_stride % tile.vector == 0)
            T.assume(grad_stride % tile.vector == 0)
            part, share = materialize(cta // tile.per_entry), Share.of(form, cta % tile.per_entry)
            grad_value = T.alloc_local((tile.vector,), T.float32)
            grad_gate = T.alloc_local((tile.vector,), T.float32)
            grad_bias = T.alloc_local((tile.rows, tile.vector), T.float32)
            T.clear(grad_bias)
            pdl_wait(arch)

            used, entry = materialize(cu_entries[bounds - 1]), T.alloc_var(T.int32)
            entry = part
            while entry < used:
                window = find_window(share, offsets, cu_entries, entry)
                own_row = (T.cast(entry, T.int64),)
                grad = load_floats(grad_entries, own_row, share.column, tile.vector)
                pooled = pool(window, values, gates, bias)
                for row in T.unroll(tile.rows):
                    if share.has_columns and window.has(row):
                        for i in T.unroll(tile.vector):
                            grad_value[i] = pooled.weights[row, i] * (pooled.scale[i] * grad[i])
                            grad_gate[i] = grad_value[i] * (pooled.terms[row, i] - pooled.entry[i])
                            grad_bias[row, i] += grad_gate[i]
                        token = (window.token(row),)
                        store_floats(grad_values, token, share.token_column(row), grad_value)
                        store_floats(grad_gates, token, share.token_column(row), grad_gate)
                entry += parts

            if form.has_bias:
                for row in T.unroll(tile.rows):
                    if share.has_columns and share.has_term(row):
                        for i in T.vectorized(tile.vector):
                            column = share.token_column(row) + i
                            bias_parts[part, share.place(row), column] = grad_bias[row, i]

    return compress_kv_backward
