"""The quantiser in plain PyTorch. This is also the CPU implementation."""

import torch
from torch import Tensor

from cann_ops_tilelang._torch.fp8 import (
    E4M3_MAX,
    MIN_ABSMAX,
    NAN_SCALE_BITS,
    NAN_VALUE_BITS,
)

_MANTISSA = 2**23 - 1


def quantize_fp8(
    values: Tensor, scale: Tensor, x: Tensor, power_of_two: bool, min_absmax: float = MIN_ABSMAX
) -> None:
    x = x.float()
    exact = x.abs().amax(-1).clamp(min=min_absmax) / E4M3_MAX
    bits = exact.view(torch.int32)
    if power_of_two:
        bits = (bits + _MANTISSA) & ~_MANTISSA  # any mantissa but zero carries into the exponent
    scale.view(torch.int32).copy_(bits.masked_fill(exact.isnan(), NAN_SCALE_BITS))

    quotient = x / scale[..., None]
    values.copy_(quotient).view(torch.uint8).masked_fill_(quotient.isnan(), NAN_VALUE_BITS)
