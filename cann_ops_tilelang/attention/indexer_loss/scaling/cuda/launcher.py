"""The losses' backward pass on a GPU."""

import torch
from torch import Tensor

from cann_ops_tilelang._cuda.gpu import gpu_of
from cann_ops_tilelang._torch.arguments import dtype_name
from cann_ops_tilelang._torch.layouts import as_aligned
from cann_ops_tilelang.attention.indexer_loss.scaling.cuda import programs


def scale_gradient(scaled: Tensor, gradient: Tensor, factor: Tensor, _dtype: torch.dtype) -> None:
    kernels = gpu_of(gradient).load(programs.scale, dtype_name(gradient), dtype_name(scaled))
    if gradient.numel():
        flat = as_aligned(gradient).view(-1)
        kernels.scale(gradient=flat, factor=factor.view(1), scaled=scaled.view(-1))
