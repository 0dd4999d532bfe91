"""What the approximation costs: how much of the exact, flat top-k the indexer finds."""

from collections.abc import Sequence

import torch
from torch import Tensor

from cann_ops_tilelang.attention.hisa import reference

SAMPLED_ROWS = 64

# Scores ranked at a time, and scores computed at a time: each has an FP64 term for every head.
_RANKED, _COMPUTED = 2**22, 2**16


def recall(inputs: Sequence[Tensor], picks: Tensor) -> float | None:
    """The share of the flat top-k that is in `picks`, over evenly spaced rows.

    Only rows that see more keys than they keep count. The result is None if there is no such row.
    """
    q, k, k_scale, weights, window_start, window_end = inputs
    topk = picks.shape[1]
    starts, ends = (bound.long().clamp(0, len(k)) for bound in (window_start, window_end))
    choosing = (ends - starts > topk).nonzero().flatten()
    if not len(choosing):
        return None
    sample = torch.linspace(0, len(choosing) - 1, min(SAMPLED_ROWS, len(choosing)))

    found = 0
    positions = torch.arange(len(k), device=q.device)
    for rows in choosing[sample.round().long()].split(max(1, _RANKED // len(k))):
        queries = q.view(torch.uint8)[rows].view(q.dtype), weights[rows]
        step = _COMPUTED // len(rows)
        steps = zip(k.split(step), k_scale.flatten().float().split(step), strict=True)
        scores = torch.cat([reference.score(*queries, *keys) for keys in steps], dim=1)
        start, end = starts[rows, None], ends[rows, None]
        visible = (start <= positions) & (positions < end)
        exact = reference.best(positions - start, visible, reference.rank_of(scores), topk)
        found += sum(int(torch.isin(*pair).sum()) for pair in zip(exact, picks[rows], strict=True))
    return found / (len(sample) * topk)
