"""The public function and its registration."""

from types import ModuleType

from torch import Tensor

from cann_ops_tilelang._torch.arguments import require_flags, require_tensors
from cann_ops_tilelang._torch.autograd import refuse_backward
from cann_ops_tilelang._torch.library import define
from cann_ops_tilelang.quantize import contract, reference


def quantize_fp8(x: Tensor, *, power_of_two: bool = False) -> tuple[Tensor, Tensor]:
    """Quantise each vector of `x` to E4M3, with a factor of its own.

    ``scale = max(absmax, 1e-4) / 448``, and ``values = x / scale`` rounded to nearest even. A
    vector with NaN gets a NaN scale and NaN values, and one with infinity an infinite scale. A
    backward pass through the results raises: detach `x` to use them as constants.

    Args:
        x: ``[..., D]`` bfloat16, float16 or float32.
        power_of_two: Round the scale up to a power of two, as vLLM does.

    Returns:
        ``values``, ``[..., D]`` float8_e4m3fn, and ``scale``, ``[...]`` float32.
    """
    require_tensors(x=x)
    return _OP(x, *require_flags(power_of_two=power_of_two))


def _cuda_launcher() -> ModuleType:
    from cann_ops_tilelang.quantize.cuda import launcher

    return launcher


def _ascend_launcher() -> ModuleType:
    from cann_ops_tilelang.quantize.ascend import launcher

    return launcher


_OP = define(contract.quantize_fp8, cpu=reference, cuda=_cuda_launcher, ascend=_ascend_launcher)
refuse_backward(_OP)
