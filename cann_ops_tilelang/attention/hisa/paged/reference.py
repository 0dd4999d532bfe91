"""The paged ops in plain PyTorch. This is also the CPU implementation."""

import functools
import itertools

import torch
from torch import Tensor

from cann_ops_tilelang._sizes import ceil_div
from cann_ops_tilelang.attention.hisa.contract import Settings
from cann_ops_tilelang.attention.hisa.paged.cache import mean_views, sizes, views
from cann_ops_tilelang.attention.hisa.reference import Keys, pick, pool
from cann_ops_tilelang.quantize.reference import quantize_fp8

# Pages pooled at a time, and rows whose positions become slots at a time.
_STEP = 256


def store_index_keys(
    k: Tensor,
    cache: Tensor,
    slot_mapping: Tensor,
    page_means: Tensor | None,
    k_scale: Tensor | None,
    power_of_two: bool,
    _scale_format: str | None,
) -> None:
    (keys, scales), (pages, page_size, _) = views(cache, k_scale), sizes(cache)
    slots = slot_mapping.long()
    inside = (slots >= 0) & (slots < pages * page_size)
    k, slots = k[: len(slots)][inside], slots[inside]

    values, scale = keys.new_empty(k.shape), scales.new_empty(len(k))
    quantize_fp8(values.view(torch.float8_e4m3fn), scale, k, power_of_two)
    page, offset = slots // page_size, slots % page_size
    keys[page, offset], scales[page, offset] = values, scale
    if page_means is not None:
        pool_index_pages(cache, page_means, page, k_scale, None, slots=False)


def pool_index_pages(
    cache: Tensor,
    page_means: Tensor,
    pages: Tensor,
    k_scale: Tensor | None,
    _scale_format: str | None,
    slots: bool,
) -> None:
    (keys, scales), (means, factors) = views(cache, k_scale), mean_views(page_means)
    pages = pages // keys.shape[1] if slots else pages
    pages = pages[(pages >= 0) & (pages < len(keys))].unique()
    for part in pages.split(_STEP):
        k = keys[part].flatten(0, 1).view(torch.float8_e4m3fn)
        mean, factor = pool(k, scales[part].flatten(), keys.shape[1])
        means[part, 0], factors[part, 0] = mean.view(torch.uint8), factor


def hisa_indexer_paged(
    out: Tensor,
    q: Tensor,
    cache: Tensor,
    weights: Tensor,
    block_table: Tensor,
    cu_seqlens_q: Tensor,
    context_lens: Tensor,
    page_means: Tensor | None,
    k_scale: Tensor | None,
    block_topk: int | None,
    topk_tokens: int,
    slots: bool,
    _scale_format: str | None,
    candidate_topk: int | None,
    per_request: bool,
) -> None:
    (keys, scales), (pages, page_size, _) = views(cache, k_scale), sizes(cache)
    settings = Settings(page_size, block_topk, topk_tokens, candidate_topk)
    out.fill_(-1)
    edges = cu_seqlens_q.clamp(0, len(q)).cummax(0).values.long()
    end = _lengths_of_rows(context_lens, edges, len(q)) if per_request else context_lens.long()
    end = end.clamp(0, block_table.shape[1] * page_size if pages else 0)
    start = torch.zeros_like(end)

    for request, (first, last) in enumerate(itertools.pairwise(edges.tolist())):
        rows = first + end[first:last].nonzero().flatten()
        if not len(rows):
            continue
        table = block_table[request, : ceil_div(int(end[rows].max()), page_size)].long()
        table = table.where((table >= 0) & (table < pages), -1)
        means = None
        if page_means is not None and block_topk is not None:
            means = _read(*mean_views(page_means), table, 0)
        fetch = functools.partial(_fetch, keys, scales, table)
        pick(out, rows, q, weights, start, end, fetch, means, settings)
        if slots:
            for part in rows.split(_STEP):
                out[part] = _slots(out[part], table, page_size)


hisa_indexer_paged_into = hisa_indexer_paged


def _lengths_of_rows(request_lengths: Tensor, edges: Tensor, rows: int) -> Tensor:
    lengths = torch.arange(1, rows + 1)
    lengths[edges[0] : edges[-1]] += (request_lengths - edges[1:]).repeat_interleave(edges.diff())
    return lengths


def _fetch(keys: Tensor, scales: Tensor, table: Tensor, positions: Tensor) -> Keys:
    page_size = keys.shape[1]
    return _read(keys, scales, table[positions // page_size], positions % page_size)


def _read(keys: Tensor, factors: Tensor, page: Tensor, offset: Tensor | int) -> Keys:
    """Page -1 is not in the cache. Its factors are NaN, so it ranks last whatever is read."""
    index = page, offset
    return keys[index].view(torch.float8_e4m3fn), factors[index].where(page >= 0, torch.nan)


def _slots(positions: Tensor, table: Tensor, page_size: int) -> Tensor:
    page = table[positions // page_size].where(positions >= 0, -1)
    return (page * page_size + positions % page_size).where(page >= 0, -1).int()
