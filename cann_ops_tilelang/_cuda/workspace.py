"""A call's scratch tensors, as one allocation of one of a few sizes.

PyTorch keeps every block that it has ever handed out, and can't use one for a larger request. So a
workspace that follows the lengths would leave a useless block behind at each new longest call.
"""

import math
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from cann_ops_tilelang._sizes import ceil_div
from cann_ops_tilelang._torch.layouts import untracked_views

Part = tuple[tuple[int, ...], torch.dtype]  # a shape and a dtype

_Scratch = TypeVar("_Scratch", bound=NamedTuple)

_ALIGNMENT = 256
_WHOLE = "whole"


class Overlay(NamedTuple):
    """A part that lies within an earlier one, for a time when that is not in use."""

    part: Part
    within: str
    offset: int = 0  # in bytes, a multiple of 16


def bytes_of(*parts: Part | None) -> int:
    return sum(math.prod(shape) * dtype.itemsize for shape, dtype in filter(None, parts))


class Workspace(Generic[_Scratch]):
    """Where the parts lie. It is worked out with a plan, and cached with it.

    Args:
        scratch: A `NamedTuple` of tensors, in the order in which they lie. A field named `whole`
            is no part: it gets the whole allocation, as int32.
        limit: The size is rounded up by at most half, and not past this many bytes.
        parts: One for each field, or None for a field that this call does not need.
    """

    def __init__(
        self, scratch: type[_Scratch], *, limit: int = 2**62, **parts: Part | Overlay | None
    ) -> None:
        fields = scratch._fields
        if wrong := parts.keys() ^ set(fields) - {_WHOLE}:
            raise TypeError(f"the parts and the fields of {scratch.__name__} differ in {wrong}")
        self._scratch = scratch
        self._whole = fields.index(_WHOLE) if _WHOLE in fields else None
        self.ends: dict[str, int] = {}  # of each part, in vectors of 16 bytes, as `clear` counts
        self._places: dict[torch.dtype, list[Any]] = {}
        starts, end = {}, 0
        for position, name in enumerate(fields):
            starts[name] = end
            if isinstance(part := parts.get(name), Overlay):
                start = starts[part.within] + part.offset
                assert start + bytes_of(part.part) <= 16 * self.ends[part.within]
                self._place(position, part.part, start)
            elif part is not None:
                self._place(position, part, end)
                end += ceil_div(bytes_of(part), _ALIGNMENT) * _ALIGNMENT
            self.ends[name] = end // 16
        self.nbytes = max(min(_rounded(end), limit // _ALIGNMENT * _ALIGNMENT), end)

    def _place(self, position: int, part: Part, start: int) -> None:
        shape, dtype = part
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        self._places.setdefault(dtype, []).append(
            (position, shape, strides, start // dtype.itemsize)
        )

    def allocate(self, like: Tensor) -> _Scratch:
        """On the device of `like`. Nothing is initialised."""
        tensors: list[Tensor | None] = [None] * len(self.ends)
        with untracked_views():
            whole = like.new_empty(self.nbytes // 4, dtype=torch.int32)
            for dtype, places in self._places.items():
                view = (whole if dtype is torch.int32 else whole.view(dtype)).as_strided
                for position, shape, strides, offset in places:
                    tensors[position] = view(shape, strides, offset)
        if self._whole is not None:
            tensors[self._whole] = whole
        return tuple.__new__(self._scratch, tensors)


def new_rounded(like: Tensor, *shape: int) -> Tensor:
    """`new_empty` on a block of one of those sizes, for scratch that must outlive the call."""
    if type(like) is not Tensor or not like.is_cuda:  # such as a fake, whose sizes may be symbolic
        return like.new_empty(shape)
    return like.new_empty(_rounded(math.prod(shape))).resize_(shape)


def _rounded(size: int) -> int:
    """2^n or 1.5 * 2^n. All such sizes up to one add up to at most 3.5 times that one."""
    step = max(2 ** size.bit_length() // 4, _ALIGNMENT)
    return ceil_div(size, step) * step
