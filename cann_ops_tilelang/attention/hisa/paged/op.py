"""The public functions and their registration."""

from types import ModuleType

from torch import Tensor

from cann_ops_tilelang._torch.arguments import (
    require_flags,
    require_integers,
    require_optional_integer,
    require_optional_tensors,
    require_tensors,
    require_types,
)
from cann_ops_tilelang._torch.library import define
from cann_ops_tilelang._torch.written_views import check_written_views
from cann_ops_tilelang.attention.hisa.contract import DEFAULTS
from cann_ops_tilelang.attention.hisa.paged import contract, reference, tracing

_FORMAT_TYPES = str, type(None)


def store_index_keys(
    k: Tensor,
    cache: Tensor,
    slot_mapping: Tensor,
    page_means: Tensor | None = None,
    *,
    k_scale: Tensor | None = None,
    power_of_two: bool = True,
    scale_format: str | None = None,
) -> None:
    """Quantise keys as `quantize_fp8` does, and write them into a paged cache, in place.

    For `torch.compile`, give each layer's cache an allocation of its own, and take any view of
    another dtype outside the graph. Views that it would copy or misplace are refused.

    Args:
        k: ``[T, D]`` bfloat16, float16 or float32 keys. Rows past `slot_mapping` are ignored.
        cache: Pages of 32, 64 or 128 keys, ``stride(0)`` apart. Either uint8
            ``[pages, page, D + 4]``, where a page holds all its keys and then all its scales, or
            float8_e4m3fn ``[pages, page, D]``. It may have an axis of size 1 before the last.
        slot_mapping: ``[T]`` int32 or int64 slot of each key: ``page * page size + offset``. Slots
            outside the cache are skipped. What a slot holds is unspecified if it is named twice.
        page_means: ``[pages, D + 16]`` uint8. The rows of the pages written are computed anew.
        k_scale: ``[pages, page]`` float32 scales of a float8_e4m3fn cache, perhaps with one or two
            more axes of size 1.
        power_of_two: Round each scale up to a power of two, as vLLM does.
        scale_format: ``"fp32"``, the only format, states that the cache's scales are float32. On
            compute capability 10 a uint8 cache needs it, as vLLM's there has the same shape and
            E8M0 scales.
    """
    require_tensors(k=k, cache=cache, slot_mapping=slot_mapping)
    require_optional_tensors(page_means=page_means, k_scale=k_scale)
    (power_of_two,) = require_flags(power_of_two=power_of_two)
    require_types(_FORMAT_TYPES, scale_format=scale_format)
    tensors = k, cache, slot_mapping, page_means, k_scale
    _STORE(*tensors, power_of_two=power_of_two, scale_format=scale_format)


def pool_index_pages(
    cache: Tensor,
    page_means: Tensor,
    pages: Tensor,
    *,
    k_scale: Tensor | None = None,
    scale_format: str | None = None,
    slots: bool = False,
) -> None:
    """Compute the means of some pages anew: after another writer, a page copy or a transfer.

    Args:
        cache: As in `store_index_keys`.
        page_means: ``[pages, D + 16]`` uint8, with a row stride that is a multiple of 16. A row
            gets the page's mean key in E4M3, then its float32 factor. The rest is never written.
        pages: ``[L]`` int32 or int64 pages. Those outside the cache, such as -1, are skipped.
        k_scale: As in `store_index_keys`.
        scale_format: Likewise.
        slots: `pages` holds slots, such as another writer's `slot_mapping`. Pool their pages.
    """
    require_tensors(cache=cache, page_means=page_means, pages=pages)
    require_optional_tensors(k_scale=k_scale)
    require_types(_FORMAT_TYPES, scale_format=scale_format)
    (slots,) = require_flags(slots=slots)
    _POOL(cache, page_means, pages, k_scale, scale_format=scale_format, slots=slots)


def hisa_indexer_paged(
    q: Tensor,
    cache: Tensor,
    weights: Tensor,
    block_table: Tensor,
    cu_seqlens_q: Tensor,
    context_lens: Tensor,
    page_means: Tensor | None = None,
    *,
    k_scale: Tensor | None = None,
    block_topk: int | None = None,
    topk_tokens: int = DEFAULTS.topk_tokens,
    candidate_topk: int | None = None,
    slots: bool = False,
    out: Tensor | None = None,
    scale_format: str | None = None,
    per_request: bool = False,
) -> Tensor:
    """`hisa_indexer` on a paged cache, for prefill, decoding and draft tokens in one call.

    On one device, a row's picks are bit for bit those of `hisa_indexer` on its request's keys
    alone, with `k_block_size` the page size, whatever the batch and wherever the pages lie.

    Args:
        q: ``[M, H, D]`` float8_e4m3fn queries. H is from 1 to 64, and D is 32, 64 or 128.
        cache: As in `store_index_keys`. It is read in place.
        weights: ``[M, H]`` float32, bfloat16 or float16 head weights, with the query's factor
            folded in.
        block_table: ``[R, P]`` int32 pages of each request, in order. The keys of a page outside
            the cache rank last, and have the slot -1.
        cu_seqlens_q: ``[R + 1]`` int32. Request r has the rows from entry r to entry r + 1. Entries
            are clamped to ``[0, M]``, and raised to the largest before them. Other rows give -1.
        context_lens: ``[M]`` int32 keys that each row sees, clamped to what the table holds.
        page_means: As `store_index_keys` or `pool_index_pages` left them. `block_topk` needs them.
        k_scale: As in `store_index_keys`.
        block_topk: Pages that a row keeps, from 2 to ``32768 // page size``, or None for all.
        topk_tokens: Tokens that a row keeps, from 1 to 8192.
        candidate_topk: Keys that a row scores, as in `hisa_indexer`. It needs no `page_means`.
            With neither this nor `block_topk`, the picks are exact.
        slots: Give each pick's slot in the cache, in the place of its position.
        out: ``[M, topk_tokens]`` int32 tensor to write and return.
        scale_format: As in `store_index_keys`.
        per_request: `context_lens` is ``[R]``, like an engine's sequence lengths. It has the keys
            that each request's last row sees, and each row before that sees one fewer.

    Returns:
        ``[M, topk_tokens]`` int32 positions in the request, ascending, then -1 to the end of the
        row.
    """
    require_tensors(
        q=q,
        cache=cache,
        weights=weights,
        block_table=block_table,
        cu_seqlens_q=cu_seqlens_q,
        context_lens=context_lens,
    )
    require_optional_tensors(page_means=page_means, k_scale=k_scale, out=out)
    block_topk = require_optional_integer("block_topk", block_topk)
    candidate_topk = require_optional_integer("candidate_topk", candidate_topk)
    (topk_tokens,) = require_integers(topk_tokens=topk_tokens)
    slots, per_request = require_flags(slots=slots, per_request=per_request)
    require_types(_FORMAT_TYPES, scale_format=scale_format)
    tensors = q, cache, weights, block_table, cu_seqlens_q, context_lens, page_means, k_scale
    if out is None:
        return _INDEX(
            *tensors,
            block_topk=block_topk,
            topk_tokens=topk_tokens,
            slots=slots,
            scale_format=scale_format,
            candidate_topk=candidate_topk,
            per_request=per_request,
        )
    _INDEX_INTO(
        out, *tensors, block_topk, topk_tokens, slots, scale_format, candidate_topk, per_request
    )
    return out


def _cuda_launcher() -> ModuleType:
    from cann_ops_tilelang.attention.hisa.paged.cuda import launcher

    return launcher


def _ascend_launcher() -> ModuleType:
    from cann_ops_tilelang.attention.hisa.paged.ascend import launcher

    return launcher


_STORE = define(
    contract.store_index_keys,
    cpu=reference,
    cuda=_cuda_launcher,
    ascend=_ascend_launcher,
    mutates=("cache", "page_means", "k_scale"),
)
_POOL = define(
    contract.pool_index_pages,
    cpu=reference,
    cuda=_cuda_launcher,
    ascend=_ascend_launcher,
    mutates=("page_means",),
)
_INDEX = define(
    contract.hisa_indexer_paged, cpu=reference, cuda=_cuda_launcher, ascend=_ascend_launcher
)
_INDEX_INTO = define(
    contract.hisa_indexer_paged_into,
    cpu=reference,
    cuda=_cuda_launcher,
    private=True,
    ascend=_ascend_launcher,
    mutates=("out",),
)
check_written_views(_STORE, _POOL, also=tracing.require_one_layer)
check_written_views(_INDEX_INTO)
