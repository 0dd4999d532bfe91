"""What XAttention's settings mean, worked out once for every back end."""

import math

import torch
from torch import Tensor

from cann_ops_tilelang._sizes import ceil_div


def mask_shape(q: Tensor, k: Tensor, block_size: int) -> tuple[int, ...]:
    return *q.shape[:2], ceil_div(q.shape[2], block_size), ceil_div(k.shape[2], block_size)


def logit_scale(dim: int, stride: int, norm: float) -> float:
    """The factor that turns a strided score into a base-2 logit."""
    return math.log2(math.e) / (math.sqrt(dim) * stride * norm)


def norm_for(softmax_scale: float | None, dim: int) -> float:
    """The estimate's temperature that weighs blocks as attention with this scale will."""
    return 1 if softmax_scale is None else 1 / (softmax_scale * math.sqrt(dim))


def diagonal(offset: int, causal: bool, rows: int, columns: int) -> int:
    """The last column that the first row sees, clamped to fit 32 bits. Row i sees i more."""
    return min(max(offset, -rows), columns) if causal else columns


def diagonal_blocks(offset: int, block_size: int) -> range:
    """The key blocks that hold the first block of queries, if that starts at key `offset`.

    There are two, unless `offset` is a multiple of the block size. Each later block of queries has
    its own one block further on.
    """
    return range(offset // block_size, ceil_div(offset, block_size) + 1)


def choice(
    blocks: int, num_to_choose: int | None, decoding: bool, mode: str, causal: bool
) -> tuple[int | None, bool]:
    """How many blocks a row keeps (None if the threshold decides), and whether it is causal."""
    if decoding and mode == "prefill":
        return blocks, False
    if not decoding and mode == "decode":
        return blocks, causal
    return num_to_choose, causal


def head_thresholds(like: Tensor, threshold: float, per_head: Tensor | None) -> Tensor:
    """One FP64 threshold for each head of `like`."""
    thresholds = like.new_empty(like.shape[1], dtype=torch.float64)
    return thresholds.fill_(threshold) if per_head is None else thresholds.copy_(per_head)
