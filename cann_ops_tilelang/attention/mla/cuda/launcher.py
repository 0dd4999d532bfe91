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
from cann_ops_tilelang.attention.mla.formats import BF16, FP8_DS_MLA, format_of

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
    if kv_format not in (BF16, FP8_DS_MLA) or extra_kv is not None:
        raise NotImplementedError("sparse_mla has no CUDA kernel for this format, or for extra_kv")
    gpu = gpu_of(q)
    kernels = gpu.load(programs.forward, plan.group_heads(heads, gpu.arch), dim, kv_format)
    if not indices.numel() or not kv.numel():
        out.zero_()
        statistics.zero_()[LSE].fill_(-math.inf)
        return

    work = plan.forward(tokens, heads, indices.shape[-1], gpu.arch, gpu.sms)
    scratch = work.workspace.allocate(q)
    with untracked_views():
        sinks, has_sinks = optional(sinks, scratch.partial_stats.view(-1))
        latent, indices = rows_of(kv, kv_format), lists.as_matrix(indices)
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
