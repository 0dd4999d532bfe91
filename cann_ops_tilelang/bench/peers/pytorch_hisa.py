"""The indexer as one would first write it: BF16 matmuls, a gather and `topk`, in chunks of rows.

It does less than the op: ties fall anyhow, picks are not sorted, and a summed query stays in BF16.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from cann_ops_tilelang.attention.hisa.contract import Settings

# Scores computed at a time. Each has a BF16 term for every head.
_SCORES = 2**21


class Inputs(NamedTuple):
    q: Tensor
    k: Tensor
    k_scale: Tensor
    weights: Tensor
    window_start: Tensor
    window_end: Tensor


def in_pytorch(inputs: Inputs, settings: Settings) -> Tensor:
    block_size, block_topk, topk, candidate_topk = settings
    k = inputs.k.bfloat16() * inputs.k_scale[:, None].bfloat16()
    if block_topk is not None:
        scored = _kept(inputs, k, block_size, block_topk)
    elif candidate_topk is not None and len(k) > settings.exact_keys:
        scored = _candidates(inputs, k, candidate_topk)
    else:
        scored = _all_keys(inputs, k)
    picks = []
    for scores, tokens, start, end in scored:
        scores.masked_fill_((tokens < start) | (tokens >= end), -torch.inf)
        best, slots = scores.topk(min(topk, tokens.shape[1]), sorted=False)
        picks.append((tokens.gather(1, slots) - start).masked_fill_(best == -torch.inf, -1).int())
    return torch.cat(picks)


def _all_keys(inputs: Inputs, k: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Each chunk's scores, the tokens that have them, and its windows."""
    tokens = torch.arange(len(k), device=k.device)
    for q, weights, start, end in _chunks(inputs, len(k)):
        yield _scores(q, weights, k), tokens.expand(len(q), -1), start, end


def _kept(inputs: Inputs, k: Tensor, size: int, block_topk: int) -> Iterator[tuple[Tensor, ...]]:
    """The same for the tokens of each row's best blocks."""
    blocked = torch.nn.functional.pad(k, (0, 0, 0, -len(k) % size)).unflatten(0, (-1, size))
    pooled = blocked.mean(1)
    blocks = torch.arange(len(pooled), device=k.device)
    offsets = torch.arange(size, device=k.device)
    for q, weights, start, end in _chunks(inputs, max(len(pooled), block_topk * size)):
        first, last = start // size, (end - 1) // size
        scores = _scores(q, weights, pooled)
        scores.masked_fill_((blocks < first) | (blocks > last), -torch.inf)
        scores.masked_fill_((blocks == first) | (blocks == last), torch.inf)
        kept = scores.topk(min(block_topk, len(pooled)), sorted=False).indices
        tokens = (kept[:, :, None] * size + offsets).flatten(1)
        yield _scores(q, weights, blocked[kept].flatten(1, 2)), tokens, start, end


def _candidates(inputs: Inputs, k: Tensor, count: int) -> Iterator[tuple[Tensor, ...]]:
    """The same for the keys of each row's best estimates, even if the op would score all."""
    keys = torch.arange(len(k), device=k.device)
    for q, weights, start, end in _chunks(inputs, max(len(k) // inputs.q.shape[1], count)):
        estimates = (weights @ q)[:, 0] @ k.mT
        estimates.masked_fill_((keys < start) | (keys >= end), -torch.inf)
        tokens = estimates.topk(count, sorted=False).indices
        yield _scores(q, weights, k[tokens]), tokens, start, end


def _chunks(inputs: Inputs, scores_a_row: int) -> Iterator[tuple[Tensor, ...]]:
    step = max(1, _SCORES // scores_a_row)
    for first_row in range(0, len(inputs.q), step):
        rows = slice(first_row, first_row + step)
        q, weights = inputs.q[rows].bfloat16(), inputs.weights[rows, None].bfloat16()
        yield q, weights, inputs.window_start[rows, None], inputs.window_end[rows, None]


def _scores(q: Tensor, weights: Tensor, keys: Tensor) -> Tensor:
    return (weights @ (q @ keys.mT).relu_())[:, 0]
