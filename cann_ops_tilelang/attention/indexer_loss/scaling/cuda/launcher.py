"""The losses' backward pass on a GPU."""

import torch
from torch import Tensor

from cann_ops_tilelang._cuda.gpu import gpu_of
from cann_ops_tilelang._torch.arguments import DTYPE_NAMES
from cann_ops_tilelang._torch.layouts import as_aligned, untracked_views
from cann_ops_tilelang.attention.indexer_loss.scaling.cuda import programs


def scale_gradients(
    scaled_q: Tensor,
    scaled_k: Tensor,
    scaled_weights: Tensor,
    factor: Tensor,
    grad_q: Tensor | None,
    grad_k: Tensor | None,
    grad_weights: Tensor | None,
    dtype: torch.dtype,
    weights_dtype: torch.dtype,
) -> None:
    pairs = (grad_q, scaled_q), (grad_k, scaled_k), (grad_weights, scaled_weights)
    given = tuple(gradient is not None for gradient, _ in pairs)
    dtypes = DTYPE_NAMES[dtype], DTYPE_NAMES[weights_dtype]
    kernels = gpu_of(factor).load(programs.scale, given, *dtypes)
    sizes = [gradient.numel() for gradient, _ in pairs if gradient is not None]
    if not min(sizes, default=0):  # Without queries or without keys, nothing has a gradient.
        for _, scaled in pairs:
            scaled.zero_()
        return
    with untracked_views():
        q, k, weights = (_flat(*pair) for pair in pairs)
    kernels.scale(
        factor=factor.view(1),
        grad_q=q[0],
        grad_k=k[0],
        grad_weights=weights[0],
        scaled_q=q[1],
        scaled_k=k[1],
        scaled_weights=weights[1],
        largest_size=max(sizes),
    )


def _flat(gradient: Tensor | None, scaled: Tensor) -> tuple[Tensor | None, Tensor | None]:
    return (None, None) if gradient is None else (as_aligned(gradient).view(-1), scaled.view(-1))
