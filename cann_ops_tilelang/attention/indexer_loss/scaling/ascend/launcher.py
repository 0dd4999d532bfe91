"""Launches the losses' backward pass."""

import torch
from torch import Tensor

from cann_ops_tilelang._ascend.chip import chip_of
from cann_ops_tilelang._sizes import chunks
from cann_ops_tilelang._torch.arguments import dtype_name
from cann_ops_tilelang._torch.layouts import as_aligned

from . import programs

_MAX_ELEMENTS = 2**30  # in one launch, which counts them in int32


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
            _scale(scaled, given, factor)


def _scale(scaled: Tensor, gradient: Tensor, factor: Tensor) -> None:
    kernels = chip_of(gradient.device).load(
        programs.scale, dtype_name(gradient), dtype_name(scaled)
    )
    source, target, factor = as_aligned(gradient).view(-1), scaled.view(-1), factor.view(1)
    for first, count in chunks(len(source), _MAX_ELEMENTS):
        part = slice(first, first + count)
        kernels.scale(scaled=target[part], gradient=source[part], factor=factor)
