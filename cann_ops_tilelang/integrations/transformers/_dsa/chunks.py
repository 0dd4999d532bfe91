"""Takes a layer's queries a few thousand at a time.

With 128 heads a query and its result take 320 KiB, which is 40 GiB for 131,072 of them.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from cann_ops_tilelang._sizes import ceil_div
from cann_ops_tilelang.integrations.transformers._dsa.projections import obstacle

_TOKENS = 4096
# Up to this many keep what their backward pass needs, 1.4 GiB each, which is quicker.
_KEPT_CHUNKS = 2

Stage = Callable[[Tensor], Tensor]


def in_chunks(function: Callable[..., Any], *tensors: Any, recompute: bool = False) -> Any:
    """`function` on slices of `[batch, tokens, ...]` tensors. The first has the whole batch.

    Any other may be None. It returns such a tensor, or a tuple of them. With `recompute`, autograd
    keeps only its arguments if there are many tokens, and the backward pass calls it again.
    """
    if _is_one_chunk(tensors[0]):
        return function(*tensors)
    batch, tokens = tensors[0].shape[:2]
    if recompute and torch.is_grad_enabled() and not is_short(tensors[0]):
        function = functools.partial(checkpoint, function, use_reentrant=False)
    size = max(_TOKENS // batch, 1)
    parts = ([None] * ceil_div(tokens, size) if x is None else x.split(size, 1) for x in tensors)
    results = [function(*chunk) for chunk in zip(*parts, strict=True)]
    if isinstance(results[0], Tensor):
        return torch.cat(results, 1)
    return tuple(torch.cat(parts, 1) for parts in zip(*results, strict=True))


def place(projection: nn.Module, tokens: Tensor) -> tuple[Stage, Stage]:
    """A stage for each chunk of the `tokens`, and one for all at once. One is the projection.

    An adapter that counts from the end of its input, as activated LoRA does, must see all of it.
    """
    if _is_one_chunk(tokens) or obstacle(projection) is None:
        return projection, _unchanged
    return _unchanged, projection


def is_short(tokens: Tensor) -> bool:
    """Whether autograd would keep all their chunks."""
    return tokens.shape[0] * tokens.shape[1] <= _KEPT_CHUNKS * _TOKENS


def _is_one_chunk(tokens: Tensor) -> bool:
    return tokens.shape[0] * tokens.shape[1] <= _TOKENS


def _unchanged(x: Tensor) -> Tensor:
    return x
