"""What the sparse loss accepts on every back end."""

import torch
from torch import Tensor

from cann_ops_tilelang._torch.arguments import (
    remembered,
    require_device,
    require_dtype,
    require_shape,
)
from cann_ops_tilelang.attention.indexer_loss.contract import Results, check_indexer, new_results
from cann_ops_tilelang.attention.mla.contract import check_lists


def indexer_loss(
    q: Tensor,
    k: Tensor,
    weights: Tensor,
    indices: Tensor,
    target: Tensor,
    offsets: Tensor | None,
    row_weights: Tensor | None,
    query_gradients: bool,
    key_gradients: bool,
) -> Results:
    _check(q, k, weights, indices, target, offsets, row_weights)
    return new_results(q, k, weights, query_gradients, key_gradients)


@remembered
def _check(
    q: Tensor,
    k: Tensor,
    weights: Tensor,
    indices: Tensor,
    target: Tensor,
    offsets: Tensor | None,
    row_weights: Tensor | None,
) -> None:
    check_indexer(q, k, weights, row_weights)
    require_device("q", q, indices=indices, target=target, offsets=offsets)
    tokens = q.shape[0]
    check_lists(tokens, indices, offsets)
    require_dtype("target", target, torch.float32)
    require_shape("target", target, "[T, K]", tokens, indices.shape[-1])
