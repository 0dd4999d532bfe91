"""Runs the three-stage estimate over a whole prompt, and measures how far two masks agree."""

from dataclasses import dataclass

import torch
from torch import Tensor

from cann_ops_tilelang._sizes import ceil_div
from cann_ops_tilelang.attention.xattention import definitions
from cann_ops_tilelang.attention.xattention.contract import Threshold
from cann_ops_tilelang.attention.xattention.ops import stages

MAX_DENSITY_GAP = 1e-6
MAX_DIFFERING_SHARE = 1e-3


@dataclass(frozen=True)
class Comparison:
    densities: tuple[float, float]
    differing: int
    entries: int

    @classmethod
    def of(cls, first: Tensor, second: Tensor) -> "Comparison":
        return cls((density(first), density(second)), int((first != second).sum()), first.numel())

    @property
    def agrees(self) -> bool:
        gap = abs(self.densities[0] - self.densities[1])
        return gap < MAX_DENSITY_GAP and self.differing / self.entries < MAX_DIFFERING_SHARE


def density(mask: Tensor) -> float:
    """The kept share of the causal blocks, when the queries are the last positions."""
    rows, blocks = mask.shape[2:]
    causal = mask.new_ones(rows, blocks).tril_(blocks - rows).expand_as(mask)
    return int((mask & causal).sum()) / int(causal.sum())


def estimate_in_stages(
    q: Tensor, k: Tensor, block_size: int, stride: int, threshold: Threshold, chunk_size: int
) -> tuple[Tensor, Tensor]:
    """A causal `xattn_estimate` that holds the scores of one pair of chunks at a time.

    `chunk_size` is a multiple of `block_size`.
    """
    blocks = ceil_div(k.shape[2], block_size)
    start = k.shape[2] - q.shape[2]
    all_sums, masks = [], []
    for queries in q.split(min(chunk_size, q.shape[2]), 2):
        end = start + queries.shape[2]
        sums = _last_rows(queries, k[:, :, :end], block_size // stride, stride, chunk_size)
        all_sums.append(torch.nn.functional.pad(sums, (0, blocks - sums.shape[3])))
        masks.append(stages.find_blocks_chunked(all_sums[-1], start // block_size, threshold))
        start = end
    return torch.cat(all_sums, 2), torch.cat(masks, 2)


def _last_rows(q: Tensor, k: Tensor, size: int, stride: int, chunk_size: int) -> Tensor:
    """The block sums of one chunk of queries. Each chunk of keys is scored twice."""
    scale = definitions.logit_scale(q.shape[3], stride, 1)
    row, end = (k.shape[2] - q.shape[2]) // stride, ceil_div(k.shape[2], stride)
    columns = range(0, end, chunk_size // stride)

    def scores(column: int) -> Tensor:
        keys = k[:, :, column * stride : min(column * stride + chunk_size, k.shape[2])]
        return stages.flat_group_gemm_fuse_reshape(q, keys, stride, row - column, end - column)

    stats = [
        stages.softmax_compute_partial_stats(scores(column), size, size, scale, row, column, True)
        for column in columns
    ]
    chunk_maxima, chunk_totals = zip(*stats, strict=True)
    maxima, totals = stages.merge_softmax_stats(chunk_maxima, chunk_totals)
    chunk_sums = [
        stages.softmax_normalize_and_block_sum(
            scores(column), maxima, totals, size, size, row, end, scale, column, True
        )
        for column in columns
    ]
    return torch.cat(chunk_sums, 3)
