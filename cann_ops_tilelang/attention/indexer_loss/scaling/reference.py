"""The backward pass in plain PyTorch. This is also the CPU implementation."""

import torch
from torch import Tensor

from cann_ops_tilelang._sizes import chunks

_CHUNK_ELEMENTS = 2**21


def scale_gradient(scaled: Tensor, gradient: Tensor, factor: Tensor, _dtype: torch.dtype) -> None:
    source, target = gradient.flatten(), scaled.view(-1)
    for first, count in chunks(len(source), _CHUNK_ELEMENTS):
        target[first : first + count] = source[first : first + count].float() * factor
