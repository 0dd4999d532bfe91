"""Takes a layer's queries a few thousand at a time.

With 128 heads a query and its result take 320 KiB, which is 40 GiB for 131,072 of them.
"""

from collections.abc import Callable

import torch
from torch import Tensor

_TOKENS = 4096


def in_chunks(function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    """`function` on slices of `[batch, tokens, ...]` tensors. The first has the whole batch."""
    batch, length = tensors[0].shape[:2]
    if batch * length <= _TOKENS:
        return function(*tensors)
    parts = (tensor.split(max(_TOKENS // batch, 1), 1) for tensor in tensors)
    return torch.cat([function(*chunk) for chunk in zip(*parts, strict=True)], 1)
