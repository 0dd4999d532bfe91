"""The dense warm-up's loss as one would first write it, for one causal document at a time."""

import torch
from torch import Tensor

from cann_ops_tilelang._sizes import ceil_div, chunks

# Logits held at a time: 1 GiB in FP32.
_LOGITS = 2**28


def gradients(
    indexer: tuple[Tensor, ...],
    teacher_q: Tensor,
    teacher_k: Tensor,
    softmax_scale: float,
    lse: Tensor | None,
    length: int,
) -> tuple[Tensor, ...]:
    """By the indexer's `q`, `k` and `weights`. BF16 matmuls and autograd, in chunks of queries."""
    (q, k, weights), heads = indexer, teacher_q.shape[1]
    teacher_k = teacher_k.view(len(k), -1, teacher_k.shape[-1])
    grad_q, grad_weights = torch.empty_like(q), torch.empty_like(weights)
    grad_k = torch.zeros_like(k, dtype=torch.float32)
    for start in range(0, len(q), length):
        for first, count in chunks(length, ceil_div(_LOGITS, length * max(heads, q.shape[1]))):
            end = start + first + count
            rows, seen = slice(end - count, end), slice(start, end)
            hidden = q.new_ones(count, end - start, dtype=torch.bool).triu(first + 1)
            grouped = teacher_q[rows].unflatten(1, (teacher_k.shape[1], -1))
            logits = torch.einsum("tghd,sgd->tghs", grouped, teacher_k[seen]).flatten(1, 2)
            logits = (logits.float() * softmax_scale).masked_fill_(hidden[:, None], -torch.inf)
            shifts = logits.logsumexp(2) if lse is None else lse[rows]
            mass = (logits - shifts[..., None]).exp().sum(1)
            queries, keys, factors = leaves = q[rows], k[seen], weights[rows]
            scores = (factors[..., None] * (queries @ keys.T).relu()).sum(1)
            log_predicted = scores.masked_fill(hidden, -torch.inf).log_softmax(1)
            target = mass / mass.sum(1, keepdim=True)
            loss = torch.nn.functional.kl_div(
                log_predicted.masked_fill(hidden, 0), target, reduction="sum"
            )
            grad_q[rows], grad_keys, grad_weights[rows] = torch.autograd.grad(loss, leaves)
            grad_k[seen] += grad_keys
    return grad_q, grad_k.to(k.dtype), grad_weights
