"""How the rows of MLA's cache lie in a tensor. They are used in place, and never copied.

A token has one row, in one of the formats of `formats.py`. The tensor is ``[N, row]``,
``[pages, page, row]`` or ``[pages, page, 1, row]``, and a token's *slot* is the number of its row.

If the format has tails, the tensor's last size counts a row and a tail. Its shape then misleads,
since a page's bytes are all its rows and then all their tails. `rows_of` and `tails_of` find them.
"""

import functools
import math

import torch
from torch import Tensor

from cann_ops_tilelang._ascend.chip import MODEL
from cann_ops_tilelang._torch.arguments import require_factor, require_one_of, require_range
from cann_ops_tilelang._torch.layouts import describe_layout, require_aligned, stride_of
from cann_ops_tilelang.attention.mla.formats import (
    FP8_DS_MLA,
    FP8_PLAIN,
    FP8_V4,
    NAMED,
    QUANTIZED_DTYPES,
    CacheFormat,
    format_of,
)

MAX_SLOTS = 2**31 - 1
MAX_PAGE_WITH_TAILS = 256


def has_kernel_limits(tensor: Tensor) -> bool:
    """Whether a kernel will get the tensor, so that its dtype, widths and strides are limited.

    The CPU takes FP32, any widths and any strides too. A meta tensor may stand for one on the CPU,
    so it is not limited either.
    """
    return MODEL.get() is not None if tensor.is_cpu else not tensor.is_meta


def float_dtypes(like: Tensor) -> tuple[torch.dtype, ...]:
    return (torch.bfloat16,) if has_kernel_limits(like) else (torch.bfloat16, torch.float32)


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


def rows_of(cache: Tensor, cache_format: CacheFormat) -> Tensor:
    """`as_pages` of the rows as they really lie. Quantised rows are uint8."""
    pages = _as_stored(cache)
    return _section(pages, 0, cache_format.row_bytes) if cache_format.tail_bytes else pages


def tails_of(cache: Tensor, cache_format: CacheFormat) -> Tensor:
    """A uint8 view ``[pages, page, tail]``."""
    pages = _as_stored(cache)
    return _section(pages, pages.shape[1] * cache_format.row_bytes, cache_format.tail_bytes)


def _as_stored(cache: Tensor) -> Tensor:
    return as_pages(cache.view(torch.uint8) if cache.dtype == torch.float8_e4m3fn else cache)


def _section(pages: Tensor, start: int, width: int) -> Tensor:
    """`width` bytes for each token, from byte `start` of its page on."""
    count, page, token_bytes = pages.shape
    strides = stride_of(pages, 0, page * token_bytes), width, 1
    return pages.as_strided((count, page, width), strides, pages.storage_offset() + start)


@functools.cache
def divider(size: int) -> tuple[int, int]:
    """A 32-bit factor and a shift: `n // size` is `n * factor >> shift` for any int32 `n >= 0`."""
    shift = 31 + (size - 1).bit_length()
    return 2**shift // size + 1, shift


def require_named_order(name: str, cache: Tensor, cache_format: str | None) -> None:
    """Call this before the check of the dtype, whose message would suggest a view as uint8."""
    row_bytes = FP8_DS_MLA.row_bytes
    if cache.itemsize != 1 or cache.dtype == torch.uint8 or cache.shape[-1:] != (row_bytes,):
        return
    if cache.dtype != torch.float8_e4m3fn:
        raise TypeError(
            f"{name} must hold its quantised values as float8_e4m3fn, got {cache.dtype} rows of "
            f"{row_bytes} bytes. A view as another dtype would not convert them"
        )
    if cache_format is None:
        raise TypeError(
            f"cache_format must be named for a {name} of {cache.dtype} rows of {row_bytes} bytes, "
            "got None. It is 'fp8_ds_mla' for FlashMLA's cache (latent, scales, RoPE), and "
            "'vllm_ascend' for vllm-ascend's, whose bytes lie in another order (latent, RoPE, "
            "scales)"
        )


def check_format(
    name: str, cache: Tensor, cache_format: str | None, kv_scale: float
) -> CacheFormat:
    """The caller checks the width of a row without scales, which depends on other arguments."""
    if cache.dim() not in (2, 3) and (cache.dim() != 4 or cache.shape[2] != 1):
        raise ValueError(
            f"{name} must have shape [N, row], [pages, page, row] or [pages, page, 1, row], "
            f"got {list(cache.shape)}"
        )
    why = " (a slot's number is an int32)"
    require_range(f"the number of rows in {name}", slot_count(cache), 0, MAX_SLOTS, why)
    if cache_format is not None:
        require_one_of("cache_format", cache_format, list(NAMED))
    if cache.dtype in QUANTIZED_DTYPES:
        plain = [] if cache.dtype == torch.uint8 else [FP8_PLAIN.latent_dim, FP8_PLAIN.key_dim]
        require_one_of(
            f"the last size of a {str(cache.dtype).removeprefix('torch.')} {name}",
            cache.shape[-1],
            [*plain, FP8_V4.token_bytes, FP8_DS_MLA.token_bytes],
        )
    found = format_of(cache, cache_format)
    if found.tail_bytes:
        _check_page_size(name, cache)
    require_factor("kv_scale", kv_scale)
    if not found.uses_kv_scale and kv_scale != 1:
        raise ValueError(
            f"kv_scale must be 1 unless {name} holds plain float8_e4m3fn values, got {kv_scale}"
        )
    return found


def _check_page_size(name: str, cache: Tensor) -> None:
    """An odd one would leave every other page's rows unaligned."""
    page = cache.shape[1] if cache.dim() > 2 else 1
    if page % 2 != 0 or not 2 <= page <= MAX_PAGE_WITH_TAILS:
        raise ValueError(
            f"{name} has {int(cache.shape[-1])} bytes for a token, so it must have pages of an "
            f"even size from 2 to {MAX_PAGE_WITH_TAILS}, got shape {list(cache.shape)}"
        )


def check_layout(name: str, cache: Tensor) -> None:
    """Kernels read and write rows in vectors of 16 bytes."""
    if cache.numel() == 0:
        return
    if format_of(cache).tail_bytes:
        return _check_whole_pages(name, cache)
    if not has_kernel_limits(cache):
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


def _check_whole_pages(name: str, cache: Tensor) -> None:
    if cache.stride(-1) != 1 or cache.stride(1) != cache.shape[-1]:
        raise ValueError(
            f"{name} keeps its scales at the end of each page, so a page must be contiguous, got "
            f"{describe_layout(cache)}"
        )
    if has_kernel_limits(cache):
        require_aligned(name, cache, 0)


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
