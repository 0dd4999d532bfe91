"""The indexer's loss as one would first write it. Every index must be valid."""

import torch
from torch import Tensor

from cann_ops_tilelang._sizes import ceil_div, chunks

# Keys gathered at a time: 1.1 GiB of the attention's.
_GATHERED = 2**20


def sparse_gradients(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    lse: Tensor,
    softmax_scale: float,
    index_q: Tensor,
    index_k: Tensor,
    weights: Tensor,
) -> tuple[Tensor, ...]:
    """By the last three. Gathers, BF16 matmuls and autograd, in chunks of queries."""
    grad_k, by_chunk = torch.zeros_like(index_k, dtype=torch.float32), []
    for first, count in chunks(len(q), ceil_div(_GATHERED, indices.shape[1])):
        rows = slice(first, first + count)
        listed = indices[rows]
        logits = (q[rows] @ kv[listed].mT).float() * softmax_scale
        mass = (logits - lse[rows, :, None]).exp().sum(1)
        queries, keys, factors = leaves = index_q[rows], index_k[listed], weights[rows]
        scores = (factors[..., None] * (queries @ keys.mT).relu()).sum(1)
        target = mass / mass.sum(1, keepdim=True)
        loss = torch.nn.functional.kl_div(scores.log_softmax(1), target, reduction="sum")
        grad_q, grad_keys, grad_weights = torch.autograd.grad(loss, leaves)
        grad_k.index_add_(0, listed.flatten(), grad_keys.flatten(0, 1).float())
        by_chunk.append((grad_q, grad_weights))
    grad_q, grad_weights = map(torch.cat, zip(*by_chunk, strict=True))
    return grad_q, grad_k.to(index_k.dtype), grad_weights
