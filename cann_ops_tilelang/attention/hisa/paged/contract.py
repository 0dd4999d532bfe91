"""What the paged ops accept on every back end, and the shape of the indexer's result."""

import math

import torch
from torch import Tensor

from cann_ops_tilelang._torch.arguments import (
    FLOAT_DTYPES,
    INDEX_DTYPES,
    remembered,
    require_device,
    require_dtype,
    require_range,
    require_rank,
    require_shape,
)
from cann_ops_tilelang.attention.hisa.contract import (
    DEFAULTS,
    MAX_KEYS,
    check_queries,
    check_settings,
)
from cann_ops_tilelang.attention.hisa.paged.cache import (
    check_layouts,
    check_scale_format,
    check_shapes,
    sizes,
)


def store_index_keys(
    k: Tensor,
    cache: Tensor,
    slot_mapping: Tensor,
    page_means: Tensor | None = None,
    k_scale: Tensor | None = None,
    *,
    power_of_two: bool = True,
    scale_format: str | None = None,
) -> None:
    check_scale_format(scale_format)
    _check_store(k, cache, slot_mapping, page_means, k_scale)
    check_layouts(cache, k_scale, page_means, writes_keys=True, writes_means=True)


@remembered
def _check_store(
    k: Tensor,
    cache: Tensor,
    slot_mapping: Tensor,
    page_means: Tensor | None,
    k_scale: Tensor | None,
) -> None:
    require_dtype("k", k, *FLOAT_DTYPES)
    require_dtype("slot_mapping", slot_mapping, *INDEX_DTYPES)
    require_device("k", k, cache=cache, slot_mapping=slot_mapping)
    check_shapes(cache, k_scale, page_means)
    require_rank("k", k, "T", "D")
    require_rank("slot_mapping", slot_mapping, "T")
    require_shape("k", k, "[T, the cache's D]", k.shape[0], sizes(cache)[2])
    why = " (the rows of k)"
    require_range("the size of slot_mapping", slot_mapping.shape[0], 0, k.shape[0], why)


def pool_index_pages(
    cache: Tensor,
    page_means: Tensor,
    pages: Tensor,
    k_scale: Tensor | None = None,
    *,
    scale_format: str | None = None,
    slots: bool = False,
) -> None:
    check_scale_format(scale_format)
    _check_pool(cache, page_means, pages, k_scale)
    check_layouts(cache, k_scale, page_means, writes_means=True)


@remembered
def _check_pool(cache: Tensor, page_means: Tensor, pages: Tensor, k_scale: Tensor | None) -> None:
    check_shapes(cache, k_scale, page_means)
    require_dtype("pages", pages, *INDEX_DTYPES)
    require_device("cache", cache, pages=pages)
    require_rank("pages", pages, "L")


def hisa_indexer_paged(
    q: Tensor,
    cache: Tensor,
    weights: Tensor,
    block_table: Tensor,
    cu_seqlens_q: Tensor,
    context_lens: Tensor,
    page_means: Tensor | None = None,
    k_scale: Tensor | None = None,
    *,
    block_topk: int | None = None,
    topk_tokens: int = DEFAULTS.topk_tokens,
    slots: bool = False,
    scale_format: str | None = None,
    candidate_topk: int | None = None,
    per_request: bool = False,
) -> Tensor:
    check_scale_format(scale_format)
    batch = block_table, cu_seqlens_q, context_lens, per_request
    counts = block_topk, topk_tokens, candidate_topk
    _check_indexer(q, cache, weights, *batch, page_means, k_scale, counts, None)
    check_layouts(cache, k_scale, page_means)
    return q.new_empty(q.shape[0], topk_tokens, dtype=torch.int32)


def hisa_indexer_paged_into(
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
    scale_format: str | None = None,
    candidate_topk: int | None = None,
    per_request: bool = False,
) -> None:
    check_scale_format(scale_format)
    batch = block_table, cu_seqlens_q, context_lens, per_request
    counts = block_topk, topk_tokens, candidate_topk
    _check_indexer(q, cache, weights, *batch, page_means, k_scale, counts, out)
    check_layouts(cache, k_scale, page_means)
    if _overlaps_itself(out):
        raise ValueError(
            "out is written, so its elements must not overlap, "
            f"got shape {list(out.shape)} with strides {list(out.stride())}"
        )


@remembered
def _check_indexer(
    q: Tensor,
    cache: Tensor,
    weights: Tensor,
    block_table: Tensor,
    cu_seqlens_q: Tensor,
    context_lens: Tensor,
    per_request: bool,
    page_means: Tensor | None,
    k_scale: Tensor | None,
    counts: tuple[int | None, int, int | None],
    out: Tensor | None,
) -> None:
    block_topk, topk_tokens, candidate_topk = counts
    check_queries(q, weights)
    batch = {"block_table": block_table, "cu_seqlens_q": cu_seqlens_q, "context_lens": context_lens}
    for name, tensor in batch.items():
        require_dtype(name, tensor, torch.int32)
    require_device("q", q, cache=cache, out=out, **batch)
    check_shapes(cache, k_scale, page_means)

    (rows, heads, _), (_, page, dim) = q.shape, sizes(cache)
    require_shape("q", q, "[M, H, the cache's D]", rows, heads, dim)
    require_rank("block_table", block_table, "R", "P")
    requests, width = block_table.shape
    why = f" (a request has at most {MAX_KEYS} keys)"
    require_range("P, the second size of block_table,", width, 0, MAX_KEYS // page, why)
    require_shape("cu_seqlens_q", cu_seqlens_q, "[R + 1]", requests + 1)
    if per_request:
        require_shape("context_lens", context_lens, "[R], with per_request,", requests)
    else:
        require_shape("context_lens", context_lens, "[M]", rows)

    check_settings(page, block_topk, topk_tokens, candidate_topk, "the page size")
    if block_topk is not None and page_means is None:
        raise ValueError("page_means must be given unless block_topk is None, got None")
    if out is not None:
        require_dtype("out", out, torch.int32)
        require_shape("out", out, "[M, topk_tokens]", rows, topk_tokens)


def _overlaps_itself(matrix: Tensor) -> bool:
    (rows, columns), (down, across) = matrix.shape, matrix.stride()
    # The usual case comes first, as `gcd` would fix a compiled graph's sizes.
    if (across > 0 and down >= columns * across) or rows == 0:
        return False
    if down == 0 or across == 0:
        return (down == 0 and rows > 1) or (across == 0 and columns > 1)
    unit = math.gcd(down, across)
    return across // unit < rows and down // unit < columns
