"""What the indexer accepts, on every back end."""

from dataclasses import dataclass

import torch
from torch import Tensor

from cann_ops_tilelang._arguments import (
    require_device,
    require_dtype,
    require_one_of,
    require_range,
    require_rank,
    require_shape,
)

HEAD_COUNTS = (16, 32, 64)
HEAD_DIMS = (64, 128)
BLOCK_SIZES = (32, 64, 128, 256)
MAX_CANDIDATES = 32_768
MAX_TOPK_TOKENS = 8_192
MAX_KEYS = 2**24

E4M3_MAX = 448.0
MIN_POOLED_SCALE = 1e-10


@dataclass(frozen=True)
class Settings:
    """The op's keyword arguments. Kernels are compiled for these, never for a length."""

    block_size: int = 128
    block_topk: int = 64
    topk_tokens: int = 2048

    @property
    def candidates(self) -> int:
        """The most tokens that a row's kept blocks can hold."""
        return self.block_topk * self.block_size


def check(
    q: Tensor,
    k: Tensor,
    k_scale: Tensor,
    weights: Tensor,
    window_start: Tensor,
    window_end: Tensor,
    settings: Settings,
) -> None:
    """Raise ``TypeError`` or ``ValueError`` unless the call is within the contract."""
    require_dtype("q", q, torch.float8_e4m3fn)
    require_dtype("k", k, torch.float8_e4m3fn)
    require_dtype("k_scale", k_scale, torch.float32)
    require_dtype("weights", weights, torch.float32)
    require_dtype("cu_seqlen_ks", window_start, torch.int32, torch.int64)
    require_dtype("cu_seqlen_ke", window_end, torch.int32, torch.int64)
    require_device(
        "q",
        q,
        k=k,
        k_scale=k_scale,
        weights=weights,
        cu_seqlen_ks=window_start,
        cu_seqlen_ke=window_end,
    )

    require_rank("q", q, "M", "H", "D")
    require_rank("k", k, "N", "D")
    rows, heads, dim = q.shape
    keys = k.shape[0]
    require_one_of("H, the second size of q,", heads, HEAD_COUNTS)
    require_one_of("D, the last size of q,", dim, HEAD_DIMS)
    require_range("N, the first size of k,", keys, 0, MAX_KEYS)
    require_shape("k", k, "[N, D]", keys, dim)
    if k_scale.dim() == 2:
        require_shape("k_scale", k_scale, "[N] or [N, 1]", keys, 1)
    else:
        require_shape("k_scale", k_scale, "[N, 1] or [N]", keys)
    require_shape("weights", weights, "[M, H]", rows, heads)
    require_shape("cu_seqlen_ks", window_start, "[M]", rows)
    require_shape("cu_seqlen_ke", window_end, "[M]", rows)
    check_settings(settings)


def check_settings(settings: Settings) -> None:
    require_one_of("k_block_size", settings.block_size, BLOCK_SIZES)
    require_range(
        "block_topk",
        settings.block_topk,
        2,
        MAX_CANDIDATES // settings.block_size,
        f" (block_topk * k_block_size is at most {MAX_CANDIDATES})",
    )
    require_range("topk_tokens", settings.topk_tokens, 1, MAX_TOPK_TOKENS)
