"""The paged indexer on an NPU. It also exports the launchers of `writers.py`."""

from typing import NamedTuple

import torch
from torch import Tensor

from cann_ops_tilelang._ascend.chip import chip_of
from cann_ops_tilelang._jit.loader import Kernels
from cann_ops_tilelang._torch.layouts import as_aligned
from cann_ops_tilelang.attention.hisa.ascend.programs import for_any_storage
from cann_ops_tilelang.attention.hisa.ascend.stages import (
    MAX_BATCH,
    Candidates,
    Chunk,
    Means,
    Sizes,
    Stages,
    widths_of,
)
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
    candidate_topk: int | None,
    per_request: bool,
) -> None:
    (page_count, page_size, dim), (requests, table_width) = sizes(cache), block_table.shape
    settings = Settings(page_size, block_topk, topk_tokens, candidate_topk)
    widths = widths_of(q, weights)
    chip = chip_of(q.device)
    kernels = chip.load(programs.indexer, widths.heads, dim, settings, slots)
    shared_kernels = chip.load(for_any_storage, widths.heads, dim, settings)
    if not (len(q) and page_count and requests and table_width):
        out.fill_(-1)
        return

    # The workspace holds the means of `capacity` requests. Only those of one batch are held at a
    # time, and a batch has no more requests than rows.
    capacity = _MEAN_BYTES // (table_width * (dim + SCALE_BYTES))
    batch = MAX_BATCH if block_topk is None or requests <= capacity else min(capacity, MAX_BATCH)
    longest = table_width * page_size
    lengths = Sizes(rows=len(q), longest=longest, keys=requests * longest, batch=batch)
    stages = Stages(chip, shared_kernels, settings, widths, lengths)

    in_place = out.stride(1) == 1
    result = out if in_place else chip.empty(out.shape, out.dtype)
    block_table = as_aligned(block_table)
    cu_seqlens_q, context_lens = as_aligned(cu_seqlens_q), as_aligned(context_lens)
    k, k_scale = views(cache, k_scale)
    keys = _PagedKeys(kernels, k.view(q.dtype), k_scale, block_table, page_count, slots)
    means = None
    if stages.may_drop_blocks:
        means = Means.empty(chip, min(requests, batch, len(q)) * table_width, dim)

    for rows, plan in stages.batches():
        kernels.plan_requests(
            plan=plan,
            context_lens=context_lens,
            cu_seqlens_q=cu_seqlens_q,
            per_request=int(per_request),
            first_row=rows.start,
            total_rows=len(q),
            table_width=table_width,
            page_size=stages.block.keys,
            page_bits=stages.block.bits,
            block_topk=stages.counts.block_topk,
            topk_tokens=topk_tokens,
            candidate_topk=stages.counts.candidate_topk,
        )
        if means is not None:
            kernels.gather_means(
                means=means.keys.view(torch.uint8),
                mean_scales=means.scales,
                plan=plan,
                page_means=page_means,
                block_table=block_table,
            )
        stages.run(result[rows], q[rows], weights[rows], plan, keys, means)
    if not in_place:
        out.copy_(result)


hisa_indexer_paged_into = hisa_indexer_paged


class _PagedKeys(NamedTuple):
    kernels: Kernels
    k: Tensor
    k_scale: Tensor
    block_table: Tensor
    page_count: int
    slots: bool  # whether the result holds slots of the cache, or positions in the request

    def score_candidates(self, chunk: Chunk, candidates: Candidates) -> None:
        self.kernels.estimate_pages(
            ranks=candidates.ranks,
            summed=candidates.summed,
            plan=chunk.plan,
            k=self.k,
            k_scale=self.k_scale,
            block_table=self.block_table,
        )
        self.kernels.choose_in_pages(
            positions=chunk.kept_blocks,
            slots=candidates.slots,
            scales=candidates.scales,
            ranks=candidates.ranks,
            plan=chunk.plan,
            k=self.k,
            k_scale=self.k_scale,
            block_table=self.block_table,
        )
        self.kernels.rescore(
            scores=chunk.score_lines,
            weights=chunk.weights,
            q=chunk.q,
            plan=chunk.plan,
            slots=candidates.slots,
            scales=candidates.scales,
            k=self.k.view(torch.uint8),
        )

    def score_tokens(self, chunk: Chunk) -> None:
        self.kernels.score_pages(
            scores=chunk.score_lines,
            weights=chunk.weights,
            q=chunk.q,
            plan=chunk.plan,
            kept_blocks=chunk.kept_blocks,
            spread=chunk.spread,
            k=self.k,
            k_scale=self.k_scale,
            block_table=self.block_table,
        )

    def select_tokens(self, chunk: Chunk) -> None:
        if self.slots:
            self.kernels.select_slots(
                out=chunk.out,
                partials=chunk.partials,
                max_splits=chunk.max_splits,
                scores=chunk.scores,
                plan=chunk.plan,
                kept_blocks=chunk.kept_blocks,
                page_size=chunk.block.keys,
                page_bits=chunk.block.bits,
                block_table=self.block_table,
                page_count=self.page_count,
            )
        else:
            self.kernels.select_tokens(
                out=chunk.out,
                partials=chunk.partials,
                max_splits=chunk.max_splits,
                scores=chunk.scores,
                plan=chunk.plan,
                kept_blocks=chunk.kept_blocks,
                block_size=chunk.block.keys,
                block_bits=chunk.block.bits,
            )
