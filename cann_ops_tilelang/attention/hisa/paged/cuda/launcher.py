"""The paged ops on a GPU."""

import functools

import torch
from torch import Tensor

from cann_ops_tilelang._cuda.gpu import Gpu, gpu_of
from cann_ops_tilelang._jit.loader import Kernels
from cann_ops_tilelang._sizes import ceil_div
from cann_ops_tilelang._torch.arguments import dtype_name
from cann_ops_tilelang._torch.layouts import ALIGNMENT, as_aligned, untracked_views
from cann_ops_tilelang.attention.hisa.contract import Settings
from cann_ops_tilelang.attention.hisa.cuda.plan import Schedule, Sizes
from cann_ops_tilelang.attention.hisa.cuda.planners import make_plan
from cann_ops_tilelang.attention.hisa.cuda.programs import indexer
from cann_ops_tilelang.attention.hisa.cuda.stages import Call, Stages
from cann_ops_tilelang.attention.hisa.paged.cache import mean_views, sizes, views
from cann_ops_tilelang.attention.hisa.paged.cuda import programs
from cann_ops_tilelang.attention.hisa.widening import Widths

_DEFAULT_SCHEDULE = Schedule()
_POOLING_CTAS_PER_SM = 4


def store_index_keys(
    k: Tensor,
    cache: Tensor,
    slot_mapping: Tensor,
    page_means: Tensor | None,
    k_scale: Tensor | None,
    power_of_two: bool,
    scale_format: str | None,
) -> None:
    gpu, (pages, page_size, dim) = _gpu_for(cache, scale_format), sizes(cache)
    kernels = gpu.load(programs.writer, dim, page_size, dtype_name(k), dtype_name(slot_mapping))
    if not pages or not slot_mapping.shape[0]:
        return
    with untracked_views():
        keys, scales = views(cache, k_scale)
    slots = slot_mapping.contiguous()
    kernels.store_keys(
        k=as_aligned(k),
        slot_mapping=slots,
        cache_keys=keys,
        cache_scales=scales,
        power_of_two=int(power_of_two),
    )
    if page_means is not None:
        _pool(gpu, kernels, keys, scales, page_means, slots, page_size, after_store=True)


def pool_index_pages(
    cache: Tensor,
    page_means: Tensor,
    pages: Tensor,
    k_scale: Tensor | None,
    scale_format: str | None,
    slots: bool,
) -> None:
    gpu, (page_count, page_size, dim) = _gpu_for(cache, scale_format), sizes(cache)
    kernels = gpu.load(programs.pooler, dim, page_size, dtype_name(pages))
    if page_count and pages.shape[0]:
        (keys, scales), per_page = views(cache, k_scale), page_size if slots else 1
        _pool(gpu, kernels, keys, scales, page_means, pages.contiguous(), per_page)


def _gpu_for(cache: Tensor, scale_format: str | None) -> Gpu:
    gpu = gpu_of(cache)
    if scale_format is None and gpu.arch.startswith("sm_10") and cache.dtype == torch.uint8:
        raise ValueError(
            "scale_format must be 'fp32' for a uint8 cache on compute capability 10, got None. "
            "There vLLM keeps E8M0 scales in a cache of the same shape, and these ops would "
            "misread them: pass 'fp32' only if the scales are FP32, as store_index_keys writes them"
        )
    return gpu


def _pool(
    gpu: Gpu,
    kernels: Kernels,
    keys: Tensor,
    scales: Tensor,
    page_means: Tensor,
    indices: Tensor,
    indices_per_page: int,
    after_store: bool = False,
) -> None:
    """`indices` are slots or pages."""
    means, mean_scales = mean_views(page_means)
    kernels.pool_pages(
        indices=indices,
        page_shift=indices_per_page.bit_length() - 1,
        after_store=int(after_store),
        cta_entries=min(ceil_div(indices.shape[0], _POOLING_CTAS_PER_SM * gpu.sms), 32),
        cache_keys=keys,
        cache_scales=scales,
        means=means,
        mean_scales=mean_scales,
    )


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
    scale_format: str | None,
    candidate_topk: int | None,
    per_request: bool,
    schedule: Schedule = _DEFAULT_SCHEDULE,
) -> None:
    gpu, (pages, page_size, _) = _gpu_for(cache, scale_format), sizes(cache)
    stages = _prepare(
        gpu,
        q.shape,
        block_table.shape,
        weights.dtype,
        page_size,
        block_topk,
        topk_tokens,
        candidate_topk,
        slots,
        schedule,
    )
    if stages is None or not pages:
        out.fill_(-1)
        return

    in_place = out.is_contiguous() and out.data_ptr() % ALIGNMENT == 0
    result = out if in_place else out.new_empty(out.shape)
    with untracked_views():
        means, mean_scales = keys, scales = views(cache, k_scale)
        if page_means is not None and stages.plan.drops_blocks:
            means, mean_scales = mean_views(page_means)
    lengths = context_lens.contiguous()
    call = Call(
        out=result,
        q=q,
        weights=weights,
        window_start=lengths,
        window_end=lengths,
        offsets=cu_seqlens_q.contiguous(),
        boundaries=None,
        k=keys,
        k_scale=scales,
        means=means,
        mean_scales=mean_scales,
        block_table=block_table.contiguous(),
        scratch=stages.plan.workspace.allocate(result),
        per_request_rows=stages.sizes.rows if per_request else 0,
    )
    stages.run(call)
    if not in_place:
        out.copy_(result)


hisa_indexer_paged_into = hisa_indexer_paged


@functools.lru_cache(maxsize=256)
def _prepare(
    gpu: Gpu,
    q_shape: torch.Size,
    table_shape: torch.Size,
    weights_dtype: torch.dtype,
    page_size: int,
    block_topk: int | None,
    topk_tokens: int,
    candidate_topk: int | None,
    slots: bool,
    schedule: Schedule,
) -> Stages | None:
    """Loads the kernels, even for a call with no rows or an empty table, which has no stages."""
    (rows, heads, dim), (requests, width) = q_shape, table_shape
    settings = Settings(page_size, block_topk, topk_tokens, candidate_topk)
    # Narrow keys are widened as they are read.
    widths = Widths.of(heads, dim, torch.float32, weights_dtype)._replace(k=False)
    kernels = gpu.load(indexer, widths.heads, widths.dim, settings, dim, slots)
    if not (rows and requests and width):
        return None
    lengths = Sizes(rows, width * page_size, requests + 1, paged=True)
    plan = make_plan(lengths, widths, settings, schedule, gpu.arch, gpu.sms)
    return Stages(kernels, gpu.sms, lengths, widths, plan)
