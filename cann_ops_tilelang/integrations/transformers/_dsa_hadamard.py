"""DeepSeek's rotation of the indexer's queries and keys, before they are rounded to FP8.

It changes no dot product. Where a few channels are large in both, it spreads them over all, so that
their rounding errors average out.
"""

import functools

import torch
from torch import Tensor


def hadamard(x: Tensor) -> Tensor:
    """Along the last axis, whose size is a power of two."""
    traced = torch.compiler.is_compiling() or type(x) is not Tensor
    return x @ (_matrix if traced else _kept_matrix)(x.shape[-1], x.dtype, x.device)


def _matrix(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Entry (i, j) is negative if i and j share an odd number of bits."""
    numbers, bits = (torch.arange(count, device=device) for count in (size, size.bit_length()))
    shared = ((numbers[:, None] & numbers)[..., None] >> bits & 1).sum(2)
    return ((1 - 2 * (shared & 1)) * size**-0.5).to(dtype)


_kept_matrix = functools.cache(_matrix)
