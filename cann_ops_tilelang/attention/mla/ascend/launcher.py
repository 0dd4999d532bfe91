"""Launches the forward pass. Only shapes decide what runs."""

import math

import torch
from torch import Tensor

from cann_ops_tilelang._ascend.chip import chip_of
from cann_ops_tilelang._sizes import ceil_div, chunks, even_share
from cann_ops_tilelang._torch.layouts import as_aligned
from cann_ops_tilelang.attention.mla.contract import LSE, PLANES, query_dim
from cann_ops_tilelang.attention.mla.formats import LATENT_DIM
from cann_ops_tilelang.attention.mla.splitting import best_splits
from cann_ops_tilelang.attention.mla.two_lists import lists_to_walk

from . import plan, programs
from .backward import sparse_mla_backward
from .lists import BothLists
from .plan import TILE
from .support import supported_format
from .writer import store_mla_kv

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
    _kv_scale: float,
) -> None:
    kv_format = supported_format("sparse_mla", kv, cache_format)
    chip, (tokens, heads, _), dim = chip_of(q.device), q.shape, query_dim(q, q_rope)
    group, has_extra = plan.head_group(heads), extra_kv is not None
    kernels = chip.load(programs.forward, group, dim, kv_format, has_extra)
    if not (walked := lists_to_walk(kv, indices, offsets, extra_kv, extra_indices)):
        out.zero_()
        statistics.zero_()[LSE].fill_(-math.inf)
        return

    lists = BothLists(kernels, walked, rope, has_extra)
    tiles = sum(ceil_div(each.indices.shape[-1], TILE) for each in walked)
    chunk = even_share(tokens, plan.max_queries(lists.words()))
    splits = best_splits(tokens * ceil_div(heads, group), tiles, chip.cube_cores)
    is_split = splits > 1  # only if the call is one chunk
    # A kernel can't take None, so it gets some tensor for the partial results and for the sinks.
    partial_out = chip.empty((tokens * splits if is_split else 1, heads, LATENT_DIM), torch.float32)
    has_sinks = int(sinks is not None)
    sinks = partial_out[0, 0] if sinks is None else as_aligned(sinks)

    for first, count in chunks(tokens, chunk):
        queries = slice(first, first + count)
        places, lengths, extra_places, extra_lengths = lists.places(queries)
        q_chunk = as_aligned(
            q[queries] if q_rope is None else torch.cat((q[queries], q_rope[queries]), 2)
        )
        stats = (
            chip.empty((PLANES, tokens * splits, heads), torch.float32)
            if is_split
            else statistics[:, queries]
        )
        kernels.attend(
            out=out[queries],
            partial_out=partial_out,
            statistics=stats,
            q=q_chunk,
            latent=lists.first.latent.by_place,
            rope=lists.first.rope.by_place,
            places=places,
            lengths=lengths,
            extra_kv=lists.second.latent.by_place,
            extra_places=extra_places,
            extra_lengths=extra_lengths,
            sinks=sinks,
            has_sinks=0 if is_split else has_sinks,
            scale=softmax_scale,
            splits=splits,
        )
        if is_split:
            kernels.combine(
                out=out,
                statistics=statistics,
                partial_out=partial_out.unflatten(0, (tokens, -1)),
                partial_stats=stats.unflatten(1, (tokens, -1)),
                sinks=sinks,
                has_sinks=has_sinks,
                scale=softmax_scale,
            )


sparse_mla_into = sparse_mla_forward
