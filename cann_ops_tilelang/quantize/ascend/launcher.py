"""The quantiser on an NPU."""

from torch import Tensor

from cann_ops_tilelang._ascend.chip import chip_of
from cann_ops_tilelang._sizes import chunks
from cann_ops_tilelang._torch.arguments import dtype_name
from cann_ops_tilelang._torch.layouts import as_aligned

from . import programs

_MAX_ROWS = 2**30  # in one launch, as TileLang computes a copy's bounds in 32 bits


def quantize_fp8(values: Tensor, scale: Tensor, x: Tensor, power_of_two: bool) -> None:
    dim = x.shape[-1]
    kernels = chip_of(x.device).load(programs.quantizer, dim, dtype_name(x))
    values, scale, x = values.view(-1, dim), scale.view(-1), as_aligned(x).view(-1, dim)
    for first, count in chunks(scale.numel(), _MAX_ROWS):
        own = slice(first, first + count)
        kernels.rows(values=values[own], scale=scale[own], x=x[own], power_of_two=int(power_of_two))
