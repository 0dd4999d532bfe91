"""Joins a back end's estimate and attention."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from cann_ops_tilelang.attention.xattention import contract


def run(
    estimate: Callable[..., None],
    attend: Callable[..., None],
    out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    block_size: int,
    stride: int,
    threshold: float,
    head_thresholds: Tensor | None,
    causal: bool,
    softmax_scale: float | None,
) -> None:
    shape = contract.mask_shape(q, k, block_size)
    sums, mask = q.new_empty(shape, dtype=torch.float32), q.new_empty(shape, dtype=torch.bool)
    norm = 1 if softmax_scale is None else 1 / (softmax_scale * math.sqrt(q.shape[3]))
    settings = block_size, stride, norm, threshold, head_thresholds, contract.CHUNK_SIZE, causal
    if mask.numel() > 0:
        estimate(sums, mask, q, k, *settings, keep_sink=False, keep_recent=False)
    attend(out, q, k, v, mask, block_size, causal, softmax_scale)
