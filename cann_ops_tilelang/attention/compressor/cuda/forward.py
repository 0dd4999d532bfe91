"""The forward pass. For each column `c` by itself, with `s` the tokens of entry `j`:

    entries[j, c] = sum over s of softmax(gates[s, c] + bias[s % ratio, c]) * values[s, c]

A CTA has one tile of one entry. All its loads are in flight at once, and nothing is read twice.
"""

import tilelang.language as T

from cann_ops_tilelang._cuda.primitives import materialize, pdl_wait
from cann_ops_tilelang._cuda.softmax import fast_exponentials
from cann_ops_tilelang._cuda.vectors import store_floats
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang.attention.compressor.form import Form

from .plan import tile_of
from .pooling import Share, find_window, pool


def forward_program(form: Form, arch: str) -> Program:
    """`bias` is None if the form has none."""
    tokens, bounds, capacity = T.dynamic("tokens, bounds, capacity")
    values_stride, gates_stride = T.dynamic("values_stride, gates_stride", T.int64)
    tile = tile_of(form)

    @T.prim_func
    def compress_kv(
        values: T.StridedTensor((tokens, form.width), (values_stride, 1), form.values_dtype),
        gates: T.StridedTensor((tokens, form.width), (gates_stride, 1), form.gates_dtype),
        bias: T.Tensor((form.ratio, form.width), form.bias_dtype or "float32"),
        offsets: T.Tensor((bounds,), T.int32),
        cu_entries: T.Tensor((bounds,), T.int32),
        entries: T.Tensor((capacity, form.dim), form.values_dtype),
    ) -> None:
        fast_exponentials()
        with T.Kernel(capacity * tile.per_entry, threads=tile.threads) as cta:
            T.assume(values_stride % tile.vector == 0)
            T.assume(gates_stride % tile.vector == 0)
            entry, share = materialize(cta // tile.per_entry), Share.of(form, cta % tile.per_entry)
            result = T.alloc_local((tile.vector,), T.float32)
            for i in T.unroll(tile.vector):
                result[i] = 0
            pdl_wait(arch)
            used = materialize(cu_entries[bounds - 1])
            if entry < used:
                pooled = pool(find_window(share, offsets, cu_entries, entry), values, gates, bias)
                for i in T.unroll(tile.vector):
                    result[i] = pooled.entry[i]
            if share.has_columns and share.split == 0:
                store_floats(entries, (T.cast(entry, T.int64),), share.column, result)

    return compress_kv
