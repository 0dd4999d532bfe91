"""The layouts that kernels can address. Other inputs are copied, but a cache is refused."""

import math
from contextlib import nullcontext
from typing import overload

import torch
from torch import Tensor

# Of a vector load, and of TMA.
ALIGNMENT = 16
# Of a contiguous input. It also covers Ascend's 32-byte DMA blocks.
_CONTIGUOUS_ALIGNMENT = 64

# Autograd does not record the views made in this context, which nearly halves the time for each.
untracked_views = getattr(torch._C, "_AutoDispatchBelowADInplaceOrView", nullcontext)


def as_aligned(tensor: Tensor, strided: bool = False) -> Tensor:
    """The tensor itself if it is contiguous and aligned, otherwise such a copy.

    With `strided`, the kernel takes strides. Then only each row must be contiguous and aligned, as
    those of a slice are. A broadcast is still copied, since TMA can't take a stride of 0.
    """
    if strided:
        *outer, inner = tensor.stride()
        starts = math.gcd(*outer) * tensor.itemsize | tensor.data_ptr()
        if inner == 1 and starts % ALIGNMENT == 0 and 0 not in outer:
            return tensor
    elif tensor.is_contiguous() and tensor.data_ptr() % _CONTIGUOUS_ALIGNMENT == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


@overload
def by_token(tensor: Tensor, leading: int) -> Tensor: ...
@overload
def by_token(tensor: None, leading: int) -> None: ...
def by_token(tensor: Tensor | None, leading: int) -> Tensor | None:
    """The tensor, contiguous, with its `leading` dimensions flattened into one of tokens."""
    if tensor is None:
        return None
    tensor = as_aligned(tensor)
    return tensor if leading == 1 else tensor.view(-1, *tensor.shape[leading:])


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
    if not is_fake(tensor) and (excess := tensor.data_ptr() % ALIGNMENT):
        raise ValueError(
            f"{name} is used in place, so its address must be a multiple of {ALIGNMENT} bytes, "
            f"got one that is {excess} past"
        )


def is_fake(tensor: Tensor) -> bool:
    return type(tensor) is not Tensor and isinstance(tensor, torch._subclasses.FakeTensor)


def describe_layout(tensor: Tensor) -> str:
    return f"shape {list(tensor.shape)} with strides {list(tensor.stride())}"
