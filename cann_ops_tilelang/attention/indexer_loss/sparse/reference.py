"""The sparse loss in plain PyTorch. This is also the CPU implementation."""

import torch
from torch import Tensor

from cann_ops_tilelang._sizes import chunks
from cann_ops_tilelang.attention.indexer_loss.reference import row_losses
from cann_ops_tilelang.attention.mla.reference import slots_of

# The most elements in a chunk's keys, queries or dot products, unless one row has more.
_CHUNK_ELEMENTS = 2**21


def indexer_loss(
    loss: Tensor,
    grad_q: Tensor,
    grad_k: Tensor,
    grad_weights: Tensor,
    q: Tensor,
    k: Tensor,
    weights: Tensor,
    indices: Tensor,
    target: Tensor,
    offsets: Tensor | None,
    row_weights: Tensor | None,
    query_gradients: bool,
    key_gradients: bool,
) -> None:
    (tokens, heads, dim), indices = q.shape, indices.flatten(1)
    step = max(_CHUNK_ELEMENTS // (max(indices.shape[1], heads, 1) * max(dim, heads, 1)), 1)
    total = q.new_zeros((), dtype=torch.float64)
    grad_k.zero_()
    for first, count in chunks(tokens, step):
        rows = slice(first, first + count)
        slots, valid = slots_of(indices, offsets, rows, len(k))
        factors = None if row_weights is None else row_weights[rows]
        keys = k.new_zeros((*valid.shape, dim))
        keys[valid] = k[slots[valid]]
        losses = row_losses(q[rows], keys, weights[rows], target[rows], valid, factors)
        total += losses.loss
        if query_gradients:
            grad_q[rows], grad_weights[rows] = losses.query_gradients()
        if key_gradients:
            grad_k.index_add_(0, slots[valid], losses.key_gradients()[valid])
    loss.copy_(total)
