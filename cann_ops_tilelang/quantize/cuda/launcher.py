"""The quantiser on a GPU."""

from torch import Tensor

from cann_ops_tilelang._cuda.gpu import gpu_of
from cann_ops_tilelang._torch.arguments import dtype_name
from cann_ops_tilelang._torch.layouts import as_aligned
from cann_ops_tilelang.quantize.cuda import programs


def quantize_fp8(values: Tensor, scale: Tensor, x: Tensor, power_of_two: bool) -> None:
    dim = x.shape[-1]
    kernels = gpu_of(x).load(programs.quantizer, dim, dtype_name(x))
    if x.numel():
        kernels.rows(
            values=values.view(-1, dim),
            scale=scale.view(-1),
            x=as_aligned(x).view(-1, dim),
            power_of_two=int(power_of_two),
        )
