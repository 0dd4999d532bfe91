"""The paged ops on an NPU."""

import torch
from torch import Tensor

from cann_ops_tilelang._ascend.chip import chip_of
from cann_ops_tilelang._torch.layouts import as_aligned
from cann_ops_tilelang.attention.hisa.ascend.stages import MAX_BATCH, Sizes, Stages, widths_of
from cann_ops_tilelang.attention.hisa.contract import Settings
from cann_ops_tilelang.attention.hisa.paged.cache import SCALE_BYTES, sizes, views

from . import programs
from .writers import pool_index_pages as pool_index_pages
from .writers import store_index_keys as store_index_keys

_MEAN_BYTES = 96 << 20  # of the workspace, for the means of a batch's requests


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
) -> None:
    (pages, page_size, dim), (requests, width) = sizes(cache), block_table.shape
    settings, widths = Settings(page_size, block_topk, topk_tokens), widths_of(q, weights)
    chip = chip_of(q.device)
    kernels = chip.load(programs.indexer, widths.heads, dim, settings, slots)
    if not (len(q) and pages and requests and width):
        out.fill_(-1)
        return

    # Only a batch's requests need room for their means, and it has no more of them than rows.
    room = _MEAN_BYTES // (width * (dim + SCALE_BYTES))
    batch = MAX_BATCH if block_topk is None or requests <= room else min(room, MAX_BATCH)
    longest = width * page_size
    lengths = Sizes(len(q), longest, requests * longest, batch)
    stages = Stages(chip, kernels, settings, widths, lengths)

    in_place = out.stride(1) == 1
    result = out if in_place else chip.empty(out.shape, out.dtype)
    table, edges, context_lens = (
        as_aligned(block_table),
        as_aligned(cu_seqlens_q),
        as_aligned(context_lens),
    )
    values, scales = views(cache, k_scale)
    keys, to_slots = (values.view(q.dtype), scales, table), (table, pages) if slots else ()
    means: tuple[Tensor, ...] = ()
    if stages.may_drop_blocks:
        places = min(requests, batch, len(q)) * width
        means = chip.empty((places, dim), q.dtype), chip.empty((places,), torch.float32)

    for rows, plan in stages.batches():
        kernels.plan_rows(plan, context_lens[rows], edges, rows.start, width, *stages.limits)
        if page_means is not None and means:
            kernels.gather_means(means[0].view(torch.uint8), means[1], plan, page_means, table)
        stages.run(result[rows], q[rows], weights[rows], plan, keys, means, to_slots)
    if not in_place:
        out.copy_(result)


hisa_indexer_paged_into = hisa_indexer_paged
