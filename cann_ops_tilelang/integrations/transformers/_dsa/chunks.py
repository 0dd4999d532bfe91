"""Takes a layer's queries a few thousand at a time.

With 128 heads a query and its result take 320 KiB, which is 40 GiB for 131,072 of them.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from cann_ops_tilelang.integrations.transformers._dsa.projections import obstacle

_TOKENS = 4096

Step = Callable[[Tensor], Tensor]


def in_chunks(function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    """`function` on slices of `[batch, tokens, ...]` tensors. The first has the whole batch."""
    if _is_one_chunk(tensors[0]):
        return function(*tensors)
    parts = (tensor.split(max(_TOKENS // len(tensors[0]), 1), 1) for tensor in tensors)
    return torch.cat([function(*chunk) for chunk in zip(*parts, strict=True)], 1)


def place(projection: nn.Module, tokens: Tensor) -> tuple[Step, Step]:
    """A step for each chunk of the `tokens`, and one for all at once. One is the projection.

    An adapter that counts from the end of its input, as activated LoRA does, must see all of it.
    """
    if _is_one_chunk(tokens) or obstacle(projection) is None:
        return projection, _unchanged
    return _unchanged, projection


def _is_one_chunk(tokens: Tensor) -> bool:
    return tokens.shape[0] * tokens.shape[1] <= _TOKENS


def _unchanged(x: Tensor) -> Tensor:
    return x
