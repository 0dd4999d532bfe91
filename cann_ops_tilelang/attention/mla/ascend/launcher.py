"""Launches the forward pass. Only shapes decide what runs."""

import math

import torch
from torch import Tensor

from cann_ops_tilelang._ascend.chip import chip_of
from cann_ops_tilelang._sizes import ceil_div, chunks, even_share
from cann_ops_tilelang._torch.layouts import as_aligned
from cann_ops_tilelang.attention.mla.cache import (
    LATENT_DIM,
    as_pages,
    divider,
    is_quantized,
    slot_count,
)
from cann_ops_tilelang.attention.mla.contract import LSE, PLANES
from cann_ops_tilelang.attention.mla.splitting import best_splits

from . import plan, programs
from .plan import TILE, Rows
from .writer import store_mla_kv

__all__ = ["sparse_mla_forward", "sparse_mla_into", "store_mla_kv"]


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
    _value_dim: int,
) -> None:
    chip, (tokens, heads, dim) = chip_of(q.device), q.shape
    group = plan.head_group(heads)
    kernels = chip.load(programs.forward, group, dim, is_quantized(kv))
    if not indices.numel() or not kv.numel():
        out.zero_()
        statistics.zero_()[LSE].fill_(-math.inf)
        return

    latent = Rows.of("kv", kv)
    rotary = latent if rope is None else Rows.of("rope", rope)
    addressing = slot_count(kv), *divider(as_pages(kv).shape[1]), *latent[1:], *rotary[1:]
    parts, tiles = 1 if rope is None else 2, ceil_div(indices.shape[-1], TILE)
    chunk = even_share(tokens, plan.most_queries(parts * tiles * TILE))
    splits = best_splits(tokens * ceil_div(heads, group), tiles, chip.cube_cores)
    all_places = chip.empty((chunk, parts, tiles * TILE), torch.uint32)
    all_lengths = chip.empty((chunk,), torch.int32)
    # Lists are split only if they make one chunk. Otherwise the kernel is still handed the buffer.
    partials = chip.empty((tokens * splits if splits > 1 else 1, heads, LATENT_DIM), torch.float32)
    sinks_or_any = partials[0, 0] if sinks is None else as_aligned(sinks)
    ends = sinks_or_any, int(sinks is not None), softmax_scale

    for first, count in chunks(tokens, chunk):
        part, lists = slice(first, first + count), (all_places[:count], all_lengths[:count])
        listed = as_aligned(indices[part].flatten(1))
        kernels.lists(*lists, listed, *_words(offsets, part, listed), *addressing)
        inputs = as_aligned(q[part]), latent.by_place, rotary.by_place, *lists
        if splits == 1:
            kernels.attend(out[part], partials, statistics[:, part], *inputs, *ends, 1)
        else:
            states = chip.empty((PLANES, tokens * splits, heads), torch.float32)
            kernels.attend(out, partials, states, *inputs, sinks_or_any, 0, softmax_scale, splits)
            by_split = partials.unflatten(0, (tokens, -1)), states.unflatten(1, (tokens, -1))
            kernels.merge(out, statistics, *by_split, *ends)


sparse_mla_into = sparse_mla_forward


def _words(offsets: Tensor | None, part: slice, otherwise: Tensor) -> tuple[Tensor, int]:
    """Some offsets as int32, and how many of those make one."""
    if offsets is None:
        return otherwise[0], 0
    own = as_aligned(offsets[part])
    return own.as_strided(own.shape, (1,)).view(torch.int32), offsets.itemsize // 4
