"""Launches the forward pass, and is the back end for the others too."""

import math

from torch import Tensor

from cann_ops_tilelang._cuda import lists
from cann_ops_tilelang._cuda.gpu import gpu_of
from cann_ops_tilelang._torch.layouts import untracked_views
from cann_ops_tilelang.attention.mla.cache import as_pages, divider, rows_of
from cann_ops_tilelang.attention.mla.contract import LSE, query_dim
from cann_ops_tilelang.attention.mla.cuda import plan, programs
from cann_ops_tilelang.attention.mla.cuda.backward import sparse_mla_backward
from cann_ops_tilelang.attention.mla.cuda.operands import optional, query_parts
from cann_ops_tilelang.attention.mla.cuda.writer import store_mla_kv
from cann_ops_tilelang.attention.mla.formats import CacheFormat, format_of

__all__ = ["sparse_mla_backward", "sparse_mla_forward", "sparse_mla_into", "store_mla_kv"]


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
    extra_kv: Tensor | None,
    extra_indices: Tensor | None,
    _value_dim: int,
    cache_format: str | None,
    kv_scale: float,
) -> None:
    kv_format, (tokens, heads, _), dim = format_of(kv, cache_format), q.shape, query_dim(q, q_rope)
    gpu, has_extra = gpu_of(q), extra_kv is not None
    rows = plan.forward_heads(heads, gpu.arch)
    kernels = gpu.load(programs.forward, rows, dim, kv_format, has_extra)
    with untracked_views():
        first, second = _listed(kv, indices, kv_format), _listed(extra_kv, extra_indices, kv_format)
    if (either := first or second) is None:
        out.zero_()
        statistics.zero_()[LSE].fill_(-math.inf)
        return

    # A list that can name no key has no tiles, and the other one stands in for it.
    (latent, indices), (extra_kv, extra_indices) = either, second or either
    entries, extra_entries = indices.shape[1] if first else 0, second[1].shape[1] if second else 0
    work = plan.forward(tokens, heads, entries, extra_entries, gpu.arch, gpu.sms)
    scratch = work.workspace.allocate(q)
    with untracked_views():
        sinks, has_sinks = optional(sinks, scratch.partial_stats.view(-1))
        offsets, words_per_offset = lists.as_words(offsets, indices)
    extra_page_factor, extra_page_shift = divider(extra_kv.shape[1])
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
        extra_kv=extra_kv,
        extra_page_factor=extra_page_factor,
        extra_page_shift=extra_page_shift,
        extra_indices=extra_indices,
        first_tiles=work.first_tiles,
        tiles=work.tiles,
        kv_scale=kv_scale,
        sinks=sinks,
        has_sinks=has_sinks,
        scale=softmax_scale,
        out=out,
        statistics=statistics,
        partial_out=scratch.partial_out,
        partial_stats=scratch.partial_stats,
        group_heads=work.group_heads,
        groups=work.groups,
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


def _listed(
    cache: Tensor | None, indices: Tensor | None, kv_format: CacheFormat
) -> tuple[Tensor, Tensor] | None:
    """A cache and its lists as the kernel takes them, unless either is empty."""
    if cache is None or indices is None or not cache.numel() or not indices.numel():
        return None
    return rows_of(cache, kv_format), lists.as_matrix(indices)
