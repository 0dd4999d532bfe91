"""The indexer on an NPU, for keys in one buffer."""

import torch
from torch import Tensor

from cann_ops_tilelang._ascend.chip import Chip, chip_of
from cann_ops_tilelang._torch.layouts import as_aligned
from cann_ops_tilelang.attention.hisa.contract import DEFAULTS, Settings

from . import programs
from .stages import MAX_BATCH, Sizes, Stages, widths_of


def hisa_indexer(
    out: Tensor,
    q: Tensor,
    k: Tensor,
    k_scale: Tensor,
    weights: Tensor,
    window_start: Tensor,
    window_end: Tensor,
    sequence_offsets: Tensor | None,
    block_size: int,
    block_topk: int | None,
    topk_tokens: int,
) -> None:
    if block_topk is None:
        block_size = DEFAULTS.block_size  # it then only aligns windows, so that they share tiles
    settings = Settings(block_size, block_topk, topk_tokens)
    widths, (keys, dim) = widths_of(q, weights), k.shape
    words = window_start.itemsize // 4, window_end.itemsize // 4
    chip = chip_of(q.device)
    kernels = chip.load(programs.indexer, widths.heads, dim, settings, words)
    if not len(q) or not keys:
        out.fill_(-1)
        return

    stages = Stages(chip, kernels, settings, widths, Sizes(len(q), keys, keys, MAX_BATCH))
    k, k_scale = as_aligned(k), _in_fp32(chip, k_scale.flatten())
    window_start, window_end = as_aligned(window_start), as_aligned(window_end)
    if sequence_offsets is None:
        offsets = out[0], 0  # any tensor of the right type stands for one that is not read
    else:
        offsets = as_aligned(sequence_offsets), len(sequence_offsets)

    means: tuple[Tensor, ...] = ()
    if stages.may_drop_blocks:
        blocks = keys // block_size
        means = chip.empty((blocks, dim), k.dtype), chip.empty((blocks,), torch.float32)
        kernels.pool_keys(*means, k, k_scale, *offsets)
    for rows, plan in stages.batches():
        windows = window_start[rows].view(torch.int32), window_end[rows].view(torch.int32)
        kernels.plan_rows(plan, *windows, *offsets, keys, *stages.limits)
        stages.run(out[rows], q[rows], weights[rows], plan, (k, k_scale), means)


def _in_fp32(chip: Chip, k_scale: Tensor) -> Tensor:
    """An NPU has no conversion from E8M0, whose byte is FP32's exponent."""
    if k_scale.dtype == torch.float32:
        return as_aligned(k_scale)
    bits = chip.empty(k_scale.shape, torch.int32).copy_(k_scale.view(torch.uint8)).mul_(1 << 23)
    # The ends of the range are 2^-127 and NaN. Both need the fraction's first bit.
    for end in (0, 255 << 23):
        bits.masked_fill_(bits == end, end | 1 << 22)
    return bits.view(torch.float32)
