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
    if extra_kv is not None:
        raise NotImplementedError("sparse_mla has no CUDA kernel for the gradients with extra_kv")
    # Only the keys' gradient is added in an order that varies.
    deterministic = key_gradients and torch.are_deterministic_algorithms_enabled()
    gpu, (tokens, heads, _), dim = gpu_of(q), q.shape, query_dim(q, q_rope)
    kernels = gpu.load(programs.backward, plan.group_heads(heads, gpu.arch), dim, deterministic)
    if not indices.numel() or not kv.numel():
        for gradient in (grad_q, grad_kv, grad_rope, grad_sinks, grad_q_rope):
            gradient.zero_()
        return

    work, slots = plan.backward(tokens, heads, indices.shape[-1]), slot_count(kv)
    scratch = work.workspace.allocate(q)
    if deterministic:
        grad_keys, bounds = fixed_point.new_sums(q, slots, dim)
    else:
        grad_keys = q.new_zeros((slots if key_gradients else 1, dim), dtype=torch.float32)
        bounds = q.new_empty((1, 2), dtype=torch.int64)  # it is not read
    indices = lists.as_matrix(indices)
    offsets, words_per_offset = lists.as_words(offsets, indices)
    grad_q_rope = grad_q if q_rope is None else grad_q_rope
    (q, q_rope), grad_out = query_parts(q, q_rope), as_aligned(grad_out, strided=True)
    latent = as_pages(kv)
    rope_pages = latent if rope is None else as_pages(rope)
    page_factor, page_shift = divider(latent.shape[1])
    grad_lse, has_grad_lse = optional(grad_lse, statistics[LSE])
    sinks, has_sinks = optional(sinks, scratch.deltas.view(-1))
    grad_sinks.zero_()

    def order(first_query: int, query_count: int) -> None:
        kernels.order(
            indices=indices,
            offsets=offsets,
            words_per_offset=words_per_offset,
            slot_count=slots,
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
    parts = [(grad_kv, 0)] if rope is None else [(grad_kv, 0), (grad_rope, LATENT_DIM)]
    for part, first_column in parts if key_gradients else ():
        rows = part.flatten(0, -2)
        if deterministic:
            kernels.round_sums(sums=grad_keys, bounds=bounds, out=rows, first_column=first_column)
        else:
            kernels.round_keys(grad_keys=grad_keys, out=rows, first_column=first_column)
