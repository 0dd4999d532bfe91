"""What an op does under `torch.autocast`."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor

# The positions of the arguments to lower, or a function from the arguments to the lowered ones.
AutocastRule = Collection[int] | Callable[..., Sequence[Any]]

_AUTOCAST_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def lower(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """As autocast does, which leaves FP64, FP8 and integers alone."""
    return tensor.to(dtype) if tensor.dtype in _AUTOCAST_DTYPES else tensor


def autocast_kernel(op: Any, device_type: str, rule: AutocastRule) -> Callable[..., Any]:
    """Unlike `torch.library.register_autocast`, this follows the dtype that the user chose."""

    def kernel(*args: Any, **kwargs: Any) -> Any:
        dtype = torch.get_autocast_dtype(device_type)
        if callable(rule):
            lowered = rule(*args)
        else:
            lowered = [lower(arg, dtype) if i in rule else arg for i, arg in enumerate(args)]
        # A reference's own matmuls must keep their precision.
        with torch.autocast(device_type, enabled=False):
            return op(*lowered, **kwargs)

    return kernel
