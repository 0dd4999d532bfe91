"""FP8 quantisation as one would first write it."""

import torch
from torch import Tensor

from cann_ops_tilelang._torch.fp8 import E4M3_MAX, MIN_ABSMAX


def in_pytorch(x: Tensor, power_of_two: bool) -> tuple[Tensor, Tensor]:
    scale = x.abs().amax(-1).float().clamp(min=MIN_ABSMAX) / E4M3_MAX
    if power_of_two:
        scale = scale.log2().ceil().exp2()
    return (x / scale[..., None]).to(torch.float8_e4m3fn), scale
