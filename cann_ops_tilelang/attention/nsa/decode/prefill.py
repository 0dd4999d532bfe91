"""Attention to a cache by a back end of `native`, which takes the cache as packed keys."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from cann_ops_tilelang.attention.nsa.decode.contract import Contents
from cann_ops_tilelang.attention.nsa.native.contract import nsa_attention


class _Arguments(NamedTuple):
    """The parameters of `nsa_attention`, in its order."""

    q: Tensor
    k: Tensor
    v: Tensor
    k_compressed: Tensor
    v_compressed: Tensor
    gates: Tensor
    cu_seqlens: Tensor
    cu_seqlens_k: Tensor
    key_ends: Tensor
    settings: Sequence[int]
    softmax_scale: float | None
    schedule: str


def attend(
    back_end: Callable[..., None],
    out: Tensor,
    q: Tensor,
    gates: Tensor,
    cu_seqlens: Tensor,
    cache: Contents,
    max_length: int,
    settings: Sequence[int],
    softmax_scale: float | None,
    schedule: str,
) -> None:
    """Fill `out`. `q` is already rotated, and `cache.lengths` already counts its tokens."""
    sequences, capacity = cache.k.shape[:2]
    starts = torch.arange(sequences + 1, dtype=torch.int32, device=q.device) * capacity
    arguments = _Arguments(
        q=q,
        k=cache.k.flatten(0, 1),
        v=cache.v.flatten(0, 1),
        k_compressed=cache.k_compressed.flatten(0, 1),
        v_compressed=cache.v_compressed.flatten(0, 1),
        gates=gates,
        cu_seqlens=cu_seqlens,
        cu_seqlens_k=starts,
        key_ends=starts[:-1] + cache.lengths.clamp(0, max_length),
        settings=settings,
        softmax_scale=softmax_scale,
        schedule=schedule,
    )
    _, branches, statistics, block_indices, table = nsa_attention(*arguments)
    back_end(out, branches, statistics, block_indices, table, *arguments)
