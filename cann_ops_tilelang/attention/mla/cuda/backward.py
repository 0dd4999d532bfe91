"""Launches the backward pass."""

import torch
from torch import Tensor

from cann_ops_tilelang._cuda import fixed_point, lists
from cann_ops_tilelang._cuda.gpu import gpu_of
from cann_ops_tilelang._sizes import chunks
from cann_ops_tilelang._torch.layouts import as_aligned
from cann_ops_tilelang.attention.mla.cache import as_pages, divider, slot_count
from cann_ops_tilelang.attention.mla.contract import LSE, query_dim
from cann_ops_tilelang.attention.mla.cuda import plan, programs
from cann_ops_tilelang.attention.mla.cuda.operands import optional, query_parts
from cann_ops_tilelang.attention.mla.formats import LATENT_DIM
from cann_ops_tilelang.attention.mla.two_lists import gradients_to_fill, lists_to_walk


def sparse_mla_backward(
    grad_q: Tensor,
    grad_kv: Tensor,
    grad_rope: Tensor,
    grad_sinks: Tensor,
    grad_q_rope: Tensor,
    grad_extra_kv: Tensor,
    grad_out: Tensor,
    grad_lse: Tensor | None,
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    softmax_scale: float,
    rope: Tensor | None,
    offsets: Tensor | None,
    sinks: Tensor | None,
    q_rope: Tensor | None,
    extra_kv: Tensor | None,
    extra_indices: Tensor | None,
    out: Tensor,
    statistics: Tensor,
    key_gradients: bool,
) -> None:
    # Only the keys' gradient is added in an order that varies.
    deterministic = key_gradients and torch.are_deterministic_algorithms_enabled()
    gpu, (tokens, heads, _), dim = gpu_of(q), q.shape, query_dim(q, q_rope)
    group_heads, has_extra = plan.group_heads(heads, gpu.arch), extra_kv is not None
    kernels = gpu.load(programs.backward, group_heads, dim, has_extra, deterministic)
    key_lists = lists_to_walk(kv, indices, offsets, extra_kv, extra_indices)
    of_caches = gradients_to_fill(key_lists, grad_kv, grad_extra_kv)
    if not key_lists:
        for gradient in (grad_q, grad_rope, grad_sinks, grad_q_rope):
            gradient.zero_()
        return

    work = plan.backward(tokens, heads, sum(each.indices.shape[-1] for each in key_lists))
    scratch, slots = work.workspace.allocate(q), key_lists[-1].slots.stop
    if deterministic:
        grad_keys, bounds = fixed_point.new_sums(q, slots, dim)
    else:
        grad_keys = q.new_zeros((slots if key_gradients else 1, dim), dtype=torch.float32)
        bounds = q.new_empty((1, 2), dtype=torch.int64)  # it is not read
    matrices = [lists.as_matrix(each.indices) for each in key_lists]
    words = [lists.as_words(each.offsets, x) for each, x in zip(key_lists, matrices, strict=True)]
    grad_q_rope = grad_q if q_rope is None else grad_q_rope
    (q, q_rope), grad_out = query_parts(q, q_rope), as_aligned(grad_out, strided=True)
    latent, extra = as_pages(key_lists[0].kv), as_pages(key_lists[-1].kv)
    rope_pages = latent if rope is None else as_pages(rope)
    page_factor, page_shift = divider(latent.shape[1])
    extra_factor, extra_shift = divider(extra.shape[1])
    grad_lse, has_grad_lse = optional(grad_lse, statistics[LSE])
    sinks, has_sinks = optional(sinks, scratch.deltas.view(-1))
    grad_sinks.zero_()

    def order(first_query: int, query_count: int) -> None:
        for each, matrix, (offset_words, per_offset) in zip(
            key_lists, matrices, words, strict=True
        ):
            kernels.order(
                indices=matrix,
                offsets=offset_words,
                words_per_offset=per_offset,
                slot_count=slot_count(each.kv),
                first_slot=each.slots.start,
                ordered=scratch.ordered,
                lengths=scratch.lengths,
                first_query=first_query,
                query_count=query_count,
            )

    # The keys' scales depend on every query, so all chunks are bounded before any is added.
    for first_query, query_count in chunks(tokens, work.chunk) if deterministic else ():
        order(first_query, query_count)
        kernels.key_bounds(
            q=q,
            q_rope=q_rope,
            latent=latent,
            rope=rope_pages,
            page_factor=page_factor,
            page_shift=page_shift,
            extra=extra,
            extra_factor=extra_factor,
            extra_shift=extra_shift,
            out=out,
            grad_out=grad_out,
            grad_lse=grad_lse,
            has_grad_lse=has_grad_lse,
            sinks=sinks,
            has_sinks=has_sinks,
            bounds=bounds,
            ordered=scratch.ordered,
            lengths=scratch.lengths,
            statistics=statistics,
            scale=softmax_scale,
            first_query=first_query,
            query_count=query_count,
        )
    is_ordered = deterministic and work.chunk >= tokens
    for first_query, query_count in chunks(tokens, work.chunk):
        if not is_ordered:
            order(first_query, query_count)
        kernels.gradients(
            q=q,
            q_rope=q_rope,
            latent=latent,
            rope=rope_pages,
            page_factor=page_factor,
            page_shift=page_shift,
            extra=extra,
            extra_factor=extra_factor,
            extra_shift=extra_shift,
            out=out,
            grad_out=grad_out,
            grad_lse=grad_lse,
            has_grad_lse=has_grad_lse,
            sinks=sinks,
            has_sinks=has_sinks,
            grad_q=grad_q,
            grad_q_rope=grad_q_rope,
            grad_keys=grad_keys,
            bounds=bounds,
            key_gradients=int(key_gradients),
            ordered=scratch.ordered,
            lengths=scratch.lengths,
            statistics=statistics,
            deltas=scratch.deltas,
            scale=softmax_scale,
            first_query=first_query,
            query_count=query_count,
        )
        if has_sinks:
            kernels.sink_gradient(
                sinks=sinks,
                grad_sinks=grad_sinks,
                statistics=statistics,
                deltas=scratch.deltas,
                scale=softmax_scale,
                first_query=first_query,
                query_count=query_count,
            )
    parts = [(gradient, own, 0) for gradient, own in of_caches]
    if rope is not None:
        parts.append((grad_rope, key_lists[0].slots, LATENT_DIM))
    for part, own, first_column in parts if key_gradients else ():
        sums, rows = grad_keys[own], part.flatten(0, -2)
        if deterministic:
            kernels.round_sums(sums=sums, bounds=bounds[own], out=rows, first_column=first_column)
        else:
            kernels.round_keys(grad_keys=sums, out=rows, first_column=first_column)
