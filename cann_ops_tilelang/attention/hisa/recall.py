"""What the approximation costs: how much of the exact, flat top-k the indexer finds."""

from collections.abc import Sequence

import torch
from torch import Tensor

from cann_ops_tilelang.attention.hisa import reference

SAMPLED_ROWS = 64

# Keys scored at a time, which bounds the FP64 intermediates.
_STEP = 2**14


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
    for row in choosing[sample.round().long()].tolist():
        query = q[row : row + 1], weights[row : row + 1]
        window = slice(int(starts[row]), int(ends[row]))
        steps = zip(k[window].split(_STEP), k_scale.flatten()[window].split(_STEP), strict=True)
        scores = torch.cat([reference.score(*query, *keys) for keys in steps], dim=1)
        positions = torch.arange(scores.shape[1], device=q.device)[None]
        exact = reference.best(positions, positions >= 0, reference.rank_of(scores), topk)
        found += int(torch.isin(exact, picks[row]).sum())
    return found / (len(sample) * topk)
