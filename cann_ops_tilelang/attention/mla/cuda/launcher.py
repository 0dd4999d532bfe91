"""Sparse MLA and its writer on a GPU."""

import math

import torch
from torch import Tensor

from cann_ops_tilelang._cuda import fixed_point, lists
from cann_ops_tilelang._cuda.gpu import gpu_of
from cann_ops_tilelang._sizes import chunks
from cann_ops_tilelang._torch.arguments import dtype_name
from cann_ops_tilelang._torch.layouts import as_aligned, untracked_views
from cann_ops_tilelang.attention.mla.cache import as_pages, divider, slot_count
from cann_ops_tilelang.attention.mla.contract import LSE, query_dim
from cann_ops_tilelang.attention.mla.cuda import plan, programs
from cann_ops_tilelang.attention.mla.formats import LATENT_DIM, format_of


def sparse_mla_forward(
    out: Tensor,
    statistics: Tensor,
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    softmax_scale: float,
    rope: Tensor | None,
    offsets: Tensor | None,
    sinks: Tensor | None,
    q_rope: Tensor | None,
    _value_dim: int,
) -> None:
    cache_format, (tokens, heads, _), dim = format_of(kv), q.shape, query_dim(q, q_rope)
    gpu = gpu_of(q)
    kernels = gpu.load(programs.forward, plan.group_heads(heads, gpu.arch), dim, cache_format)
    if not indices.numel() or not kv.numel():
        out.zero_()
        statistics.zero_()[LSE].fill_(-math.inf)
        return

    work = plan.forward(tokens, heads, indices.shape[-1], gpu.arch, gpu.sms)
    scratch = work.workspace.allocate(q)
    with untracked_views():
        sinks, has_sinks = _optional(sinks, scratch.partial_stats.view(-1))
        latent, indices = as_pages(kv), lists.as_matrix(indices)
        offsets, words_per_offset = lists.as_words(offsets, indices)
    page_factor, page_shift = divider(latent.shape[1])
    q, q_rope = query_parts(q, q_rope)
    kernels.attend(
        q=q,
        q_rope=q_rope,
        latent=latent,
        rope=latent if rope is None else as_pages(rope),
        page_factor=page_factor,
        page_shift=page_shift,
        indices=indices,
        offsets=offsets,
        words_per_offset=words_per_offset,
        sinks=sinks,
        has_sinks=has_sinks,
        scale=softmax_scale,
        out=out,
        statistics=statistics,
        partial_out=scratch.partial_out,
        partial_stats=scratch.partial_stats,
        ctas=work.ctas,
        read_once=int(work.read_once),
    )
    if work.splits > 1:
        kernels.combine(
            sinks=sinks,
            has_sinks=has_sinks,
            scale=softmax_scale,
            out=out,
            statistics=statistics,
            partial_out=scratch.partial_out,
            partial_stats=scratch.partial_stats,
        )


sparse_mla_into = sparse_mla_forward


def sparse_mla_backward(
    grad_q: Tensor,
    grad_kv: Tensor,
    grad_rope: Tensor,
    grad_sinks: Tensor,
    grad_q_rope: Tensor,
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
    out: Tensor,
    statistics: Tensor,
    key_gradients: bool,
) -> None:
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
    grad_lse, has_grad_lse = _optional(grad_lse, statistics[LSE])
    sinks, has_sinks = _optional(sinks, scratch.deltas.view(-1))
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


def store_mla_kv(latent: Tensor, rope: Tensor | None, cache: Tensor, slot_mapping: Tensor) -> None:
    cache_format = format_of(cache)
    gpu = gpu_of(cache)
    kernels = gpu.load(programs.writer, cache_format, dtype_name(slot_mapping))
    if not cache.numel() or not slot_mapping.shape[0]:
        return
    latent = as_aligned(latent, strided=True)
    kernels.store(
        latent=latent,
        rope=latent if rope is None else as_aligned(rope, strided=True),
        cache=as_pages(cache),
        slot_mapping=slot_mapping.contiguous(),
        has_rope=int(rope is not None),
    )


def query_parts(q: Tensor, q_rope: Tensor | None) -> tuple[Tensor, Tensor]:
    """The kernels take the RoPE values from the end of the second, which may be the first again."""
    q = as_aligned(q, strided=True)
    return q, q if q_rope is None else as_aligned(q_rope, strided=True)


def _optional(tensor: Tensor | None, stand_in: Tensor) -> tuple[Tensor, int]:
    """A kernel can't take None. It gets a tensor of the right rank, and whether to read it."""
    return (stand_in, 0) if tensor is None else (tensor.contiguous(), 1)
