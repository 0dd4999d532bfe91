"""What the quantiser accepts on every back end, and the shapes of its results."""

import torch
from torch import Tensor

from cann_ops_tilelang._torch.arguments import FLOAT_DTYPES, require_dtype


def quantize_fp8(x: Tensor, power_of_two: bool) -> tuple[Tensor, Tensor]:
    require_dtype("x", x, *FLOAT_DTYPES)
    if x.dim() == 0 or x.shape[-1] == 0:
        raise ValueError(f"x must have shape [..., D] with D at least 1, got {list(x.shape)}")
    values = x.new_empty(x.shape, dtype=torch.float8_e4m3fn)
    return values, x.new_empty(x.shape[:-1], dtype=torch.float32)
