"""A call's scratch tensors, as one allocation of one of a few sizes.

PyTorch keeps every block that it has ever handed out, and can't use one for a larger request. So a
workspace that follows the lengths would leave a useless block behind at each new longest call.
"""

import math
from typing import Any

import torch
from torch import Tensor

# Inductor's `as_strided`, which skips the dispatcher and so takes half the time.
from torch._C._dynamo.guards import _reinterpret_tensor  # type: ignore[attr-defined]

from cann_ops_tilelang._sizes import ceil_div

Part = tuple[tuple[int, ...], torch.dtype]

_ALIGNMENT = 256


def bytes_of(*parts: Part | None) -> int:
    return sum(math.prod(shape) * dtype.itemsize for shape, dtype in filter(None, parts))


class Workspace:
    """Where the parts lie. It is worked out with a plan, and cached with it.

    Its size is rounded up by at most half, and not past `limit`.
    """

    def __init__(self, *parts: Part | None, limit: int = 2**62) -> None:
        self.ends: list[int] = []  # of each part, in vectors of 16 bytes, as `clear` takes them
        self._places: dict[torch.dtype, list[Any]] = {}
        end = 0
        for number, part in enumerate(parts):
            if part is not None:
                shape, dtype = part
                strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
                place = 1 + number, shape, strides, end // dtype.itemsize
                self._places.setdefault(dtype, []).append(place)
                end += ceil_div(bytes_of(part), _ALIGNMENT) * _ALIGNMENT
            self.ends.append(end // 16)
        self.nbytes = max(min(_rounded(end), limit // _ALIGNMENT * _ALIGNMENT), end)

    def allocate(self, like: Tensor) -> list[Any]:
        """The whole block as int32, and then each part, or None. Nothing is initialised."""
        block = like.new_empty(self.nbytes // 4, dtype=torch.int32)
        tensors = [block] + [None] * len(self.ends)
        for dtype, places in self._places.items():
            typed = block if dtype is torch.int32 else block.view(dtype)
            for position, shape, strides, offset in places:
                tensors[position] = _reinterpret_tensor(typed, shape, strides, offset)
        return tensors


def new_rounded(like: Tensor, *shape: int) -> Tensor:
    """`new_empty` on a block of one of those sizes, for scratch that must outlive the call."""
    if type(like) is not Tensor or not like.is_cuda:  # such as a fake, whose sizes may be symbolic
        return like.new_empty(shape)
    return like.new_empty(_rounded(math.prod(shape))).resize_(shape)


def _rounded(size: int) -> int:
    """2^n or 1.5 * 2^n. All such sizes up to one add up to at most 3.5 times that one."""
    step = max(2 ** size.bit_length() // 4, _ALIGNMENT)
    return ceil_div(size, step) * step
