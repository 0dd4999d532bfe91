"""`xattention_prefill` for any back end: its estimate, followed by its attention."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from cann_ops_tilelang._cuda.workspace import Workspace
from cann_ops_tilelang.attention.xattention import contract, definitions


class _Scratch(NamedTuple):
    sums: Tensor
    mask: Tensor


def make_prefill(
    xattn_estimate: Callable[..., None], block_sparse_attention: Callable[..., None]
) -> Callable[..., None]:
    def xattention_prefill(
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
        workspace = Workspace(_Scratch, sums=(shape, torch.float32), mask=(shape, torch.bool))
        scratch = workspace.allocate(q)
        xattn_estimate(
            scratch.sums,
            scratch.mask,
            q,
            k,
            block_size,
            stride,
            definitions.norm_for(softmax_scale, q.shape[3]),
            threshold,
            head_thresholds,
            contract.CHUNK_SIZE,
            causal=causal,
            keep_sink=False,
            keep_recent=False,
            softcap=softcap,
        )
        block_sparse_attention(
            out, q, k, v, scratch.mask, block_size, causal, softmax_scale, softcap, sinks
        )

    return xattention_prefill
