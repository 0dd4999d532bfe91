"""What the indexer accepts on every back end, and the shape of its result."""

from typing import NamedTuple

import torch
from torch import Tensor

from cann_ops_tilelang._torch.arguments import (
    FLOAT_DTYPES,
    INDEX_DTYPES,
    remembered,
    require_device,
    require_dtype,
    require_one_of,
    require_range,
    require_rank,
    require_shape,
)

MAX_HEADS = 64
HEAD_DIMS = (32, 64, 128)
BLOCK_SIZES = (32, 64, 128, 256)
MAX_KEPT_KEYS = 32_768
MAX_TOPK_TOKENS = 8_192
MAX_CANDIDATE_TOPK = 16_384
MAX_KEYS = 2**24
MAX_SEQUENCES = 2**16

MIN_POOLED_SCALE = 1e-10

# A row that sees at most this many times `candidate_topk` keys is exact. Up to about that length,
# scoring every key is quicker than gathering some.
EXACT_KEYS_PER_CANDIDATE = 4


class Settings(NamedTuple):
    """The op's keyword arguments. Kernels are compiled for these, never for a length."""

    block_size: int = 128
    block_topk: int | None = 64  # None keeps every block
    topk_tokens: int = 2048
    candidate_topk: int | None = None  # None makes no first pass with the summed query

    @property
    def max_kept_keys(self) -> int:
        """The most tokens that a row's kept blocks can hold."""
        return MAX_KEYS if self.block_topk is None else self.block_topk * self.block_size

    @property
    def candidates(self) -> int:
        """`candidate_topk`, or 0 without it."""
        return self.candidate_topk or 0

    @property
    def exact_keys(self) -> int:
        """With `candidate_topk`, the most keys that a row may see and still be exact."""
        return EXACT_KEYS_PER_CANDIDATE * self.candidates


DEFAULTS = Settings()


def hisa_indexer(
    q: Tensor,
    k: Tensor,
    k_scale: Tensor,
    weights: Tensor,
    cu_seqlen_ks: Tensor,
    cu_seqlen_ke: Tensor,
    sequence_offsets: Tensor | None = None,
    *,
    k_block_size: int = DEFAULTS.block_size,
    block_topk: int | None = DEFAULTS.block_topk,
    topk_tokens: int = DEFAULTS.topk_tokens,
    candidate_topk: int | None = None,
) -> Tensor:
    windows = cu_seqlen_ks, cu_seqlen_ke, sequence_offsets
    settings = k_block_size, block_topk, topk_tokens, candidate_topk
    _check(q, k, k_scale, weights, *windows, settings)
    return q.new_empty(q.shape[0], topk_tokens, dtype=torch.int32)


@remembered
def _check(
    q: Tensor,
    k: Tensor,
    k_scale: Tensor,
    weights: Tensor,
    cu_seqlen_ks: Tensor,
    cu_seqlen_ke: Tensor,
    sequence_offsets: Tensor | None,
    settings: tuple[int, int | None, int, int | None],
) -> None:
    check_queries(q, weights)
    require_dtype("k", k, torch.float8_e4m3fn)
    require_dtype("k_scale", k_scale, torch.float32, torch.float8_e8m0fnu)
    require_dtype("cu_seqlen_ks", cu_seqlen_ks, *INDEX_DTYPES)
    require_dtype("cu_seqlen_ke", cu_seqlen_ke, *INDEX_DTYPES)
    require_device(
        "q",
        q,
        k=k,
        k_scale=k_scale,
        cu_seqlen_ks=cu_seqlen_ks,
        cu_seqlen_ke=cu_seqlen_ke,
        sequence_offsets=sequence_offsets,
    )

    require_rank("k", k, "N", "D")
    (rows, _, dim), keys = q.shape, k.shape[0]
    require_range("N, the first size of k,", keys, 0, MAX_KEYS)
    require_shape("k", k, "[N, D]", keys, dim)
    if k_scale.dim() == 2:
        require_shape("k_scale", k_scale, "[N] or [N, 1]", keys, 1)
    else:
        require_shape("k_scale", k_scale, "[N, 1] or [N]", keys)
    require_shape("cu_seqlen_ks", cu_seqlen_ks, "[M]", rows)
    require_shape("cu_seqlen_ke", cu_seqlen_ke, "[M]", rows)
    if sequence_offsets is not None:
        require_dtype("sequence_offsets", sequence_offsets, torch.int32)
        require_rank("sequence_offsets", sequence_offsets, "S + 1")
        entries = sequence_offsets.shape[0]
        require_range("S + 1, the size of sequence_offsets,", entries, 1, MAX_SEQUENCES + 1)
    check_settings(*settings)


def check_queries(q: Tensor, weights: Tensor) -> None:
    require_dtype("q", q, torch.float8_e4m3fn)
    require_dtype("weights", weights, *FLOAT_DTYPES)
    require_device("q", q, weights=weights)
    require_rank("q", q, "M", "H", "D")
    rows, heads, dim = q.shape
    require_range("H, the second size of q,", heads, 1, MAX_HEADS)
    require_one_of("D, the last size of q,", dim, HEAD_DIMS)
    require_shape("weights", weights, "[M, H]", rows, heads)


def check_settings(
    block_size: int,
    block_topk: int | None,
    topk_tokens: int,
    candidate_topk: int | None,
    size_name: str = "k_block_size",
) -> None:
    require_one_of(size_name, block_size, BLOCK_SIZES)
    if block_topk is not None:
        why = f" (block_topk * {size_name} is at most {MAX_KEPT_KEYS})"
        require_range("block_topk", block_topk, 2, MAX_KEPT_KEYS // block_size, why)
    require_range("topk_tokens", topk_tokens, 1, MAX_TOPK_TOKENS)
    if candidate_topk is not None:
        if block_topk is not None:
            raise ValueError(
                f"block_topk must be None beside candidate_topk, got {int(block_topk)}: "
                "pass block_topk=None"
            )
        why = " (it is at least topk_tokens)"
        require_range("candidate_topk", candidate_topk, topk_tokens, MAX_CANDIDATE_TOPK, why)
