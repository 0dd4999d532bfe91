"""The indexer on an NPU, for keys in one buffer."""

from typing import NamedTuple

import torch
from torch import Tensor

from cann_ops_tilelang._ascend.chip import Chip, chip_of
from cann_ops_tilelang._jit.loader import Kernels
from cann_ops_tilelang._torch.layouts import as_aligned
from cann_ops_tilelang.attention.hisa.contract import DEFAULTS, Settings

from . import programs
from .stages import MAX_BATCH, Candidates, Chunk, Means, Sizes, Stages, widths_of


def hisa_indexer(
    out: Tensor,
    q: Tensor,
    k: Tensor,
    k_scale: Tensor,
    weights: Tensor,
    cu_seqlen_ks: Tensor,
    cu_seqlen_ke: Tensor,
    sequence_offsets: Tensor | None,
    k_block_size: int,
    block_topk: int | None,
    topk_tokens: int,
    candidate_topk: int | None,
) -> None:
    if block_topk is None:
        k_block_size = DEFAULTS.block_size  # it then only aligns windows, so that they share tiles
    settings = Settings(k_block_size, block_topk, topk_tokens, candidate_topk)
    widths, (key_count, dim) = widths_of(q, weights), k.shape
    window_words = cu_seqlen_ks.itemsize // 4, cu_seqlen_ke.itemsize // 4
    chip = chip_of(q.device)
    kernels = chip.load(programs.indexer, widths.heads, dim, settings, window_words)
    if not len(q) or not key_count:
        out.fill_(-1)
        return

    sizes = Sizes(rows=len(q), longest=key_count, keys=key_count, batch=MAX_BATCH)
    stages = Stages(chip, kernels, settings, widths, sizes)
    keys = _ContiguousKeys(kernels, k=as_aligned(k), k_scale=_in_fp32(chip, k_scale.flatten()))
    window_start, window_end = as_aligned(cu_seqlen_ks), as_aligned(cu_seqlen_ke)
    if sequence_offsets is None:
        offsets, offset_count = out[0], 0  # any int32 vector will do, as none of it is read
    else:
        offsets, offset_count = as_aligned(sequence_offsets), len(sequence_offsets)

    means = None
    if stages.may_drop_blocks:
        means = Means.empty(chip, key_count // k_block_size, dim)
        kernels.pool_keys(
            means=means.keys,
            mean_scales=means.scales,
            k=keys.k,
            k_scale=keys.k_scale,
            offsets=offsets,
            offset_count=offset_count,
        )
    for rows, plan in stages.batches():
        kernels.plan_rows(
            plan=plan,
            window_start=window_start[rows].view(torch.int32),
            window_end=window_end[rows].view(torch.int32),
            offsets=offsets,
            offset_count=offset_count,
            key_count=key_count,
            block_size=stages.block.keys,
            block_bits=stages.block.bits,
            block_topk=stages.counts.block_topk,
            topk_tokens=topk_tokens,
            candidate_topk=stages.counts.candidate_topk,
        )
        stages.run(out[rows], q[rows], weights[rows], plan, keys, means)


class _ContiguousKeys(NamedTuple):
    kernels: Kernels
    k: Tensor
    k_scale: Tensor

    def score_candidates(self, chunk: Chunk, candidates: Candidates) -> None:
        self.kernels.estimate_keys(
            ranks=candidates.ranks,
            summed=candidates.summed,
            plan=chunk.plan,
            k=self.k,
            k_scale=self.k_scale,
        )
        self.kernels.choose_candidates(
            positions=chunk.kept_blocks,
            slots=candidates.slots,
            scales=candidates.scales,
            ranks=candidates.ranks,
            plan=chunk.plan,
            k=self.k,
            k_scale=self.k_scale,
        )
        self.kernels.rescore(
            scores=chunk.score_lines,
            weights=chunk.weights,
            q=chunk.q,
            plan=chunk.plan,
            slots=candidates.slots,
            scales=candidates.scales,
            k=self.k.view(torch.uint8).unsqueeze(1),  # as pages of one key
        )

    def score_tokens(self, chunk: Chunk) -> None:
        self.kernels.score_tokens(
            scores=chunk.score_lines,
            weights=chunk.weights,
            q=chunk.q,
            plan=chunk.plan,
            kept_blocks=chunk.kept_blocks,
            spread=chunk.spread,
            k=self.k,
            k_scale=self.k_scale,
        )

    def select_tokens(self, chunk: Chunk) -> None:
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


def _in_fp32(chip: Chip, k_scale: Tensor) -> Tensor:
    """An NPU has no conversion from E8M0, whose byte is FP32's exponent."""
    if k_scale.dtype == torch.float32:
        return as_aligned(k_scale)
    bits = chip.empty(k_scale.shape, torch.int32).copy_(k_scale.view(torch.uint8)).mul_(1 << 23)
    # The ends of the range are 2^-127 and NaN. Both need the fraction's first bit.
    for end in (0, 255 << 23):
        bits.masked_fill_(bits == end, end | 1 << 22)
    return bits.view(torch.float32)
