"""Joins a back end's estimate and attention."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from cann_ops_tilelang._cuda.workspace import Workspace
from cann_ops_tilelang.attention.xattention import contract, definitions


class _Estimate(NamedTuple):
    sums: Tensor
    mask: Tensor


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
    softcap: float | None,
    sinks: Tensor | None,
) -> None:
    shape = definitions.mask_shape(q, k, block_size)
    workspace = Workspace(_Estimate, sums=(shape, torch.float32), mask=(shape, torch.bool))
    sums, mask = workspace.allocate(q)
    norm = definitions.norm_for(softmax_scale, q.shape[3])
    settings = block_size, stride, norm, threshold, head_thresholds, contract.CHUNK_SIZE, causal
    estimate(sums, mask, q, k, *settings, keep_sink=False, keep_recent=False, softcap=softcap)
    attend(out, q, k, v, mask, block_size, causal, softmax_scale, softcap, sinks)
