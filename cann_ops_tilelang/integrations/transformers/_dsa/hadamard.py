"""DeepSeek's rotation of the indexer's queries and keys, before they are rounded to FP8.

It changes no dot product. Where a few channels are large in both, it spreads them over all, so that
their rounding errors average out.
"""

import torch
from torch import Tensor

_KEPT: dict[tuple[int, torch.dtype, torch.device], Tensor] = {}


def hadamard(x: Tensor) -> Tensor:
    """Along the last axis, whose size is a power of two."""
    key = x.shape[-1], x.dtype, x.device
    if torch.compiler.is_compiling() or type(x) is not Tensor:
        return x @ _matrix(*key)
    if (matrix := _KEPT.get(key)) is None:
        matrix = _matrix(*key)
        # One that is made in a capture holds nothing until that graph is replayed.
        if not (x.is_cuda and torch.cuda.is_current_stream_capturing()):
            _KEPT[key] = matrix
    return x @ matrix


def _matrix(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Entry (i, j) is negative if i and j share an odd number of bits."""
    numbers, bits = (torch.arange(count, device=device) for count in (size, size.bit_length()))
    shared = ((numbers[:, None] & numbers)[..., None] >> bits & 1).sum(2)
    return ((1 - 2 * (shared & 1)) * size**-0.5).to(dtype)
