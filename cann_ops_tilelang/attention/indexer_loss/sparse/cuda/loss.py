"""A CTA has one query, and walks its list twice: for the loss, and then for the gradients.

    `scores.py`      I = relu(K Q^T) weights     loss     G = row_weight * (softmax(I) - p)
    `gradients.py`   A = G * [Q K^T > 0]         U += A K         grad_k[slots] += A^T (weights * Q)

G needs the whole list's softmax, and a list's keys don't fit on the chip, so they are gathered
again. The second walk takes four fifths of the time, and is bound by L2's atomic adds.
"""

import tilelang.language as T

from cann_ops_tilelang._cuda import HOPPER, fixed_point, l2, lists, panels
from cann_ops_tilelang._cuda.mma import TensorCores
from cann_ops_tilelang._cuda.primitives import materialize
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang.attention.indexer_loss.sparse.cuda import gradients, key_gradient, scores
from cann_ops_tilelang.attention.indexer_loss.sparse.cuda.cta import (
    HEAD_ROWS,
    STAGES,
    Cta,
    fetch_heads,
)
from cann_ops_tilelang.attention.indexer_loss.sparse.cuda.plan import (
    THREADS,
    TILE_KEYS,
    Form,
    KeyGradient,
)

# Hopper's shared memory holds three CTAs of 72 KiB, which leaves each thread 168 registers.
_CTAS_PER_SM = 3


def loss_program(form: Form, of_queries: bool, of_keys: KeyGradient, arch: str) -> Program:
    """A launch takes a chunk of the queries. An output that it does not make may be None."""
    tokens, chunk, grad_k_rows = T.dynamic("tokens, chunk, grad_k_rows", T.int64)
    token_stride, head_stride, key_stride = T.dynamic(
        "token_stride, head_stride, key_stride", T.int64
    )
    keys, heads, entries, width = T.dynamic("keys, heads, entries, width")
    sum_dtype = T.int64 if of_keys in (KeyGradient.BOUNDS, KeyGradient.FIXED_POINT) else T.float32
    adds = of_keys in (KeyGradient.FLOATS, KeyGradient.FIXED_POINT)

    @T.prim_func
    def indexer_loss(
        q: T.StridedTensor((tokens, heads, form.dim), (token_stride, head_stride, 1), T.bfloat16),
        k: T.StridedTensor((keys, form.dim), (key_stride, 1), T.bfloat16),
        weights: T.Tensor((tokens, heads), form.weights_dtype),
        indices: T.Tensor((tokens, entries), T.int32),
        offsets: lists.offsets_parameter(),
        words_per_offset: T.int32,
        target: T.Tensor((tokens, entries), T.float32),
        row_weights: T.Tensor((tokens,), T.float32),
        has_row_weights: T.int32,
        row_losses: T.Tensor((tokens,), T.float32),
        grad_q: T.Tensor((tokens, heads, form.dim), T.bfloat16),
        grad_weights: T.Tensor((tokens, heads), T.float32),
        grad_k: T.Tensor((grad_k_rows, form.dim), sum_dtype),
        bounds: fixed_point.bounds_parameter(grad_k_rows),
        slots: T.Tensor((chunk, width), T.int32),
        row_scores: T.Tensor((chunk, width), T.float32),
        first_query: T.int64,
        query_count: T.int32,
    ) -> None:
        with T.Kernel(query_count, threads=THREADS, prelude=l2.PRELUDE + panels.PRELUDE) as row:
            T.annotate_min_blocks_per_sm(_CTAS_PER_SM if arch == HOPPER else 1)
            query = materialize(first_query + row)
            cta = Cta(
                form,
                TensorCores(arch == HOPPER),
                query,
                k,
                weights,
                slots,
                row_scores,
                row,
                q=panels.allocate(HEAD_ROWS, form.columns),
                stages=panels.allocate(TILE_KEYS, STAGES * form.columns),
                staged_slots=panels.table((2 * STAGES, TILE_KEYS), T.int32),
            )
            fetch_heads(cta, q)
            factor = materialize(T.if_then_else(has_row_weights != 0, row_weights[query], 1.0))
            key_lists = lists.Lists(indices, offsets, words_per_offset, keys)
            count = scores.run(cta, key_lists, target, factor, row_losses)
            if of_keys is KeyGradient.BOUNDS:
                key_gradient.raise_bounds(cta, count, bounds)
            if of_queries or adds:
                adder = key_gradient.new_adder(cta, arch, grad_k, bounds) if adds else None
                summed_keys = gradients.run(cta, count, of_queries, adder)
                if of_queries:
                    gradients.finish(cta, count, summed_keys, grad_q, grad_weights)

    return indexer_loss
