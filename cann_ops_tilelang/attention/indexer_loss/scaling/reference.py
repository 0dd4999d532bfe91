"""The backward pass in plain PyTorch. This is also the CPU implementation."""

import torch
from torch import Tensor

_CHUNK_ELEMENTS = 2**21


def scale_gradients(
    scaled_q: Tensor,
    scaled_k: Tensor,
    scaled_weights: Tensor,
    factor: Tensor,
    grad_q: Tensor | None,
    grad_k: Tensor | None,
    grad_weights: Tensor | None,
    _dtype: torch.dtype,
    _weights_dtype: torch.dtype,
) -> None:
    for scaled, given in (scaled_q, grad_q), (scaled_k, grad_k), (scaled_weights, grad_weights):
        if given is not None:
            parts = (each.flatten().split(_CHUNK_ELEMENTS) for each in (scaled, given))
            for target, source in zip(*parts, strict=True):
                target.copy_(source.float() * factor)
