"""How the rows of MLA's cache lie in a tensor. They are used in place, and never copied.

A token has one row, in one of the formats of `formats.py`. The tensor is ``[N, row]``,
``[pages, page, row]`` or ``[pages, page, 1, row]``, and a token's *slot* is the number of its row.
"""

import functools
import math

import torch
from torch import Tensor

from cann_ops_tilelang._ascend.chip import MODEL
from cann_ops_tilelang._torch.arguments import require_one_of, require_range
from cann_ops_tilelang._torch.layouts import describe_layout, require_aligned, stride_of
from cann_ops_tilelang.attention.mla.formats import FP8_DS_MLA, format_of

MAX_SLOTS = 2**31 - 1


def has_kernel_limits(tensor: Tensor) -> bool:
    """Whether a kernel will get the tensor, so that its dtype, widths and strides are limited.

    The CPU takes FP32, any widths and any strides too. A meta tensor may stand for one on the CPU,
    so it is not limited either.
    """
    return MODEL.get() is not None if tensor.is_cpu else not tensor.is_meta


def slot_count(cache: Tensor) -> int:
    return math.prod(cache.shape[:-1])


def as_pages(cache: Tensor) -> Tensor:
    """A view ``[pages, page, row]``, with aligned strides even on axes of size 1.

    Keys that are not paged become pages of one.
    """
    shape = cache.shape
    pages, page, row = shape[0], shape[1] if len(shape) > 2 else 1, shape[-1]
    if len(shape) == 3 and pages > 1 and page > 1:
        return cache
    strides = stride_of(cache, 0, row), cache.stride(1) if page > 1 else row, cache.stride(-1)
    return cache.as_strided((pages, page, row), strides)


@functools.cache
def divider(size: int) -> tuple[int, int]:
    """A 32-bit factor and a shift: `n // size` is `n * factor >> shift` for any int32 `n >= 0`."""
    shift = 31 + (size - 1).bit_length()
    return 2**shift // size + 1, shift


def refuse_other_byte_order(name: str, cache: Tensor) -> None:
    """Call this before the check of the dtype, whose message would suggest a view as uint8."""
    row_bytes = FP8_DS_MLA.row_bytes
    if cache.itemsize == 1 and cache.dtype != torch.uint8 and cache.shape[-1:] == (row_bytes,):
        raise TypeError(
            f"{name} must be in bfloat16 or in the format of store_mla_kv, got {cache.dtype} rows "
            f"of {row_bytes} bytes, as in vllm-ascend's cache. Its bytes lie in another order "
            "(latent, RoPE, scales, in place of latent, scales, RoPE), so no view of it can be used"
        )


def check_shape(name: str, cache: Tensor) -> None:
    """The caller checks the width of an unquantised row, which depends on other arguments."""
    if cache.dim() not in (2, 3) and (cache.dim() != 4 or cache.shape[2] != 1):
        raise ValueError(
            f"{name} must have shape [N, row], [pages, page, row] or [pages, page, 1, row], "
            f"got {list(cache.shape)}"
        )
    why = " (a slot's number is an int32)"
    require_range(f"the number of rows in {name}", slot_count(cache), 0, MAX_SLOTS, why)
    if (cache_format := format_of(cache)).quantized:
        require_one_of(
            f"the last size of a uint8 {name}", cache.shape[-1], [cache_format.row_bytes]
        )


def check_layout(name: str, cache: Tensor) -> None:
    """Kernels read and write rows in vectors of 16 bytes."""
    if not has_kernel_limits(cache) or cache.numel() == 0:
        return
    if cache.is_contiguous():  # every width that they take is a whole number of vectors
        return require_aligned(name, cache)
    if cache.stride(-1) != 1:
        raise ValueError(
            f"{name} is used in place, so its last stride must be 1, got {describe_layout(cache)}"
        )
    require_aligned(name, cache, *range(cache.dim() - 1))
    if cache.dim() > 2:
        row_bytes = stride_of(cache, 1, 0) * cache.itemsize
        require_range(f"the bytes between the rows of a page of {name}", row_bytes, 0, 2**32 - 1)


def check_rows_apart(name: str, cache: Tensor) -> None:
    """In the order of their strides, each axis must step over all that the ones before it span."""
    if cache.is_contiguous():
        return
    span = 1
    for stride, size in sorted(zip(cache.stride(), cache.shape, strict=True)):
        if size > 1 and stride < span:
            raise ValueError(
                f"{name} is written, so its rows must not overlap, got {describe_layout(cache)}"
            )
        span += stride * (size - 1)
