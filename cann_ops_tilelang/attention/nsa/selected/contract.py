"""What `selected_attention` accepts, and the shapes of its results."""

import torch
from torch import Tensor

from cann_ops_tilelang._cuda import LOG2_E
from cann_ops_tilelang._torch.arguments import (
    INDEX_DTYPES,
    remembered,
    require_device,
    require_dtype,
    require_one_of,
    require_range,
    require_rank,
    require_shape,
)
from cann_ops_tilelang.attention.nsa.contract import (
    BLOCK_SIZES,
    LSE,
    MAX_TOPK,
    ORIGIN,
    STATISTICS,
    check_attention,
    new_table,
    scale_of,
)


def selected_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    block_indices: Tensor,
    block_size: int,
    cu_seqlens: Tensor,
    softmax_scale: float | None,
    schedule: str,
    cu_seqlens_k: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The output, its rows' statistics, and the table of sequences."""
    _check_selected(
        q, k, v, block_indices, block_size, cu_seqlens, cu_seqlens_k, softmax_scale, schedule
    )
    tokens, heads, _ = q.shape
    statistics = q.new_empty(tokens, heads, STATISTICS, dtype=torch.float32)
    return q.new_empty(q.shape), statistics, new_table(cu_seqlens)


def selected_attention_backward(
    grad_out: Tensor,
    grad_statistics: Tensor | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    block_indices: Tensor,
    out: Tensor,
    statistics: Tensor,
    sequences: Tensor,
    block_size: int,
    softmax_scale: float | None,
    schedule: str,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of `q`, `k` and `v`.

    Of `grad_statistics`, only the log-sum-exp's is read, as the origin counts as a constant. It is
    ignored for a row without keys, to which a caller that combines results may give a NaN gradient.
    """
    return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)


def log_sum_exp(statistics: Tensor, q: Tensor, softmax_scale: float | None) -> Tensor:
    """Each row's log-sum-exp in base 2, as one number."""
    return statistics[..., ORIGIN] * (scale_of(q, softmax_scale) * LOG2_E) + statistics[..., LSE]


@remembered
def _check_selected(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    block_indices: Tensor,
    block_size: int,
    cu_seqlens: Tensor,
    cu_seqlens_k: Tensor | None,
    softmax_scale: float | None,
    schedule: str,
) -> None:
    check_attention(q, k, v, cu_seqlens, cu_seqlens_k, softmax_scale, schedule)
    require_one_of("block_size", block_size, BLOCK_SIZES)
    require_device("q", q, block_indices=block_indices)
    require_dtype("block_indices", block_indices, *INDEX_DTYPES)
    require_rank("block_indices", block_indices, "Hkv", "T", "n")
    tokens, topk = q.shape[0], block_indices.shape[2]
    require_shape("block_indices", block_indices, "[Hkv, T, n]", k.shape[1], tokens, topk)
    require_range("block_indices' last dimension", topk, 1, MAX_TOPK)
