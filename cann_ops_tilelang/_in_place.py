"""What a tensor must satisfy for kernels to use it where it lies, as they do a cache."""

import math

import torch
from torch import Tensor
from torch._subclasses import FakeTensor

# Of a vector load, and of TMA.
ALIGNMENT = 16


def stride_of(tensor: Tensor, axis: int, otherwise: int) -> int:
    """With fewer than two entries on that axis, the tensor's own may be anything."""
    return tensor.stride(axis) if tensor.shape[axis] > 1 else otherwise


def require_aligned(name: str, tensor: Tensor, *axes: int) -> None:
    """Its address, and its strides along those axes."""
    for axis in axes:
        if (stride := stride_of(tensor, axis, 0) * tensor.itemsize) % ALIGNMENT != 0:
            raise ValueError(
                f"{name} is used in place, so its stride({axis}) must be a multiple of "
                f"{ALIGNMENT} bytes, got {stride}"
            )
    # A fake has no address. The real call is checked when the graph runs.
    if not isinstance(tensor, FakeTensor) and (excess := tensor.data_ptr() % ALIGNMENT):
        raise ValueError(
            f"{name} is used in place, so its address must be a multiple of {ALIGNMENT} bytes, "
            f"got one that is {excess} past"
        )


def aligned_rows(tensor: Tensor) -> Tensor:
    """The tensor itself if its rows are dense and aligned, however far apart, otherwise a copy."""
    *between, within = tensor.stride()
    if within == 1 and (math.gcd(*between) * tensor.itemsize | tensor.data_ptr()) % ALIGNMENT == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def describe_layout(tensor: Tensor) -> str:
    return f"shape {list(tensor.shape)} with strides {list(tensor.stride())}"
