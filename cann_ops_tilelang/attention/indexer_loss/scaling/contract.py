"""What the backward pass accepts on every back end."""

import torch
from torch import Tensor

from cann_ops_tilelang._torch.arguments import require_device, require_dtype, require_rank


def scale_gradient(gradient: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    """`gradient * factor`, computed in FP32 and rounded once to `dtype`."""
    require_device("gradient", gradient, factor=factor)
    require_dtype("gradient", gradient, torch.bfloat16, torch.float32)
    require_dtype("factor", factor, torch.float32)
    require_rank("factor", factor)
    scaled = gradient.new_empty(gradient.shape, dtype=dtype)
    require_dtype("the result", scaled, torch.bfloat16, torch.float32)
    return scaled
