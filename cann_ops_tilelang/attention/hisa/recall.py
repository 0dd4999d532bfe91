"""What the approximation costs: how much of the exact top-k the indexer finds."""

import torch
from torch import Tensor

from cann_ops_tilelang._torch.arguments import (
    INDEX_DTYPES,
    require_device,
    require_dtype,
    require_rank,
    require_shape,
    require_tensors,
)

# Entries compared at a time. Each takes some 30 bytes.
_STEP_ELEMENTS = 2**21


def hisa_recall(picks: Tensor, exact: Tensor) -> float:
    """The share of the entries of `exact`, other than -1, that stand in the same row of `picks`.

    A row may be in any order, so slots do as well as positions. If `exact` has no such entry,
    nothing was missed, and the result is 1.0. Unlike the ops, this waits for the device.

    Args:
        picks: ``[M, K]`` int32 or int64 result of a call with `block_topk` or `candidate_topk`.
        exact: That of the same call with both None. Its width may differ.
    """
    require_tensors(picks=picks, exact=exact)
    for name, tensor in (("picks", picks), ("exact", exact)):
        require_dtype(name, tensor, *INDEX_DTYPES)
        require_rank(name, tensor, "M", "K")
    require_device("picks", picks, exact=exact)
    require_shape("exact", exact, "[M, K]", len(picks), exact.shape[1])

    step = max(1, _STEP_ELEMENTS // (1 + max(picks.shape[1], exact.shape[1])))
    found, wanted = exact.new_zeros(2, dtype=torch.int64)
    for got, best in zip(picks.split(step), exact.split(step), strict=True):
        # The padding gives even a row without picks an entry to compare with.
        got = torch.nn.functional.pad(got, (1, 0), value=-1).contiguous().sort(dim=1).values
        place = torch.searchsorted(got, best.contiguous()).clamp_(max=picks.shape[1])
        counts = best != -1
        found += (counts & (got.gather(1, place) == best)).sum()
        wanted += counts.sum()
    return int(found) / int(wanted) if wanted else 1.0
