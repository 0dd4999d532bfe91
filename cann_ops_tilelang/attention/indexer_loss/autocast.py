"""What both losses do with the indexer's tensors under `torch.autocast`."""

from typing import Any

import torch
from torch import Tensor

from cann_ops_tilelang._torch.autocast import lower


def lower_indexer(q: Tensor, k: Tensor, weights: Tensor, *others: Any) -> tuple[Any, ...]:
    """Lower to BF16 whatever autocast's dtype, since no kernel takes another."""
    weights = weights.float() if weights.dtype == torch.float16 else weights
    return lower(q, torch.bfloat16), lower(k, torch.bfloat16), weights, *others
