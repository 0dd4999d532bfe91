"""What both losses accept of the indexer, and the shapes of their results."""

import torch
from torch import Tensor

from cann_ops_tilelang._torch.arguments import (
    require_device,
    require_dtype,
    require_one_of,
    require_range,
    require_rank,
    require_shape,
)
from cann_ops_tilelang.attention.hisa.contract import HEAD_DIMS, MAX_HEADS, MAX_KEYS
from cann_ops_tilelang.attention.mla.cache import float_dtypes, has_kernel_limits

# The loss, and its gradients by `q`, `k` and `weights`.
Results = tuple[Tensor, Tensor, Tensor, Tensor]


def check_indexer(q: Tensor, k: Tensor, weights: Tensor, row_weights: Tensor | None) -> None:
    require_device("q", q, k=k, weights=weights, row_weights=row_weights)
    limited = has_kernel_limits(q)
    require_dtype("q", q, *float_dtypes(q))
    require_dtype("k", k, q.dtype)
    require_dtype("weights", weights, torch.bfloat16, torch.float32)
    require_rank("q", q, "T", "H", "D")
    require_rank("k", k, "N", "D")
    tokens, heads, dim = q.shape
    if limited:
        require_range("H, the second size of q,", heads, 1, MAX_HEADS)
        require_one_of("D, the last size of q,", dim, HEAD_DIMS)
    require_range("N, the first size of k,", k.shape[0], 0, MAX_KEYS)
    require_shape("k", k, "[N, D]", k.shape[0], dim)
    require_shape("weights", weights, "[T, H]", tokens, heads)
    if row_weights is not None:
        require_dtype("row_weights", row_weights, torch.float32)
        require_shape("row_weights", row_weights, "[T]", tokens)


def new_results(
    q: Tensor, k: Tensor, weights: Tensor, query_gradients: bool, key_gradients: bool
) -> Results:
    """A gradient that is not wanted has no elements. Those of `q` and `weights` come together.

    Those of `k` and `weights` are FP32 until the backward pass has scaled them, so that the keys'
    is its own accumulator.
    """
    return (
        q.new_empty((), dtype=torch.float32),
        q.new_empty(q.shape if query_gradients else 0),
        q.new_empty(k.shape if key_gradients else 0, dtype=torch.float32),
        q.new_empty(weights.shape if query_gradients else 0, dtype=torch.float32),
    )
