"""The quantiser's definition in NumPy. It shares no code with the package."""

import ml_dtypes
import numpy as np
import torch


@np.errstate(invalid="ignore")
def quantize(x, power_of_two):
    """The bytes of the values, and the bits of the scales."""
    x = x.detach().cpu().float().numpy()
    scale = np.maximum(np.abs(x).max(-1, keepdims=True), np.float32(1e-4)) / np.float32(448)
    if power_of_two:
        scale = np.exp2(np.ceil(np.log2(scale.astype(np.float64)))).astype(np.float32)
    quotient = x / scale
    values = np.where(
        np.isnan(quotient), 0x7F, quotient.astype(ml_dtypes.float8_e4m3fn).view(np.uint8)
    )
    bits = np.where(np.isnan(scale), 0x7FFFFFFF, scale.view(np.int32))
    return torch.tensor(values, dtype=torch.uint8), torch.tensor(bits, dtype=torch.int32)[..., 0]
