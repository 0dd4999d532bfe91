"""The engines' two layouts of a key cache, and that of the pages' means. None is ever copied.

Packed: uint8 ``[pages, page, D + 4]``. A page holds all its E4M3 keys, then all its FP32 scales.
Split: E4M3 ``[pages, page, D]``, and FP32 ``[pages, page]`` in `k_scale`.
Means: uint8 ``[pages, D + 16]``. A row holds an E4M3 key, its FP32 factor and 12 spare bytes.
"""

import torch
from torch import Tensor

from cann_ops_tilelang._torch.arguments import (
    require_device,
    require_dtype,
    require_one_of,
    require_range,
    require_shape,
)
from cann_ops_tilelang._torch.layouts import describe_layout, is_fake, require_aligned, stride_of
from cann_ops_tilelang.attention.hisa.contract import HEAD_DIMS

PAGE_SIZES = (32, 64, 128)
MAX_SLOTS = 2**31
SCALE_BYTES = 4
MEAN_TAIL_BYTES = 16


def sizes(cache: Tensor) -> tuple[int, int, int]:
    """The number of pages, the keys in a page, and D."""
    shape = cache.shape
    return shape[0], shape[1], shape[-1] - SCALE_BYTES * (cache.dtype == torch.uint8)


def views(cache: Tensor, k_scale: Tensor | None) -> tuple[Tensor, Tensor]:
    """uint8 keys ``[pages, page, D]`` and FP32 scales ``[pages, page]``, dense within a page."""
    pages, page, dim = sizes(cache)
    stride = stride_of(cache, 0, page * (dim + SCALE_BYTES))
    if k_scale is None:
        keys = cache.as_strided((pages, page, dim), (stride, dim, 1))
        return keys, _floats(cache, page, stride, page * dim)
    keys = cache.view(torch.uint8).as_strided((pages, page, dim), (stride, dim, 1))
    return keys, k_scale.as_strided((pages, page), (stride_of(k_scale, 0, page), 1))


def mean_views(page_means: Tensor) -> tuple[Tensor, Tensor]:
    """Like the `views` of a cache whose pages hold one key."""
    pages, width = page_means.shape
    dim, stride = width - MEAN_TAIL_BYTES, stride_of(page_means, 0, width)
    keys = page_means.as_strided((pages, 1, dim), (stride, dim, 1))
    return keys, _floats(page_means, 1, stride, dim)


def _floats(raw: Tensor, count: int, stride: int, first_byte: int) -> Tensor:
    shape, offset = (raw.shape[0], count * SCALE_BYTES), raw.storage_offset() + first_byte
    return raw.as_strided(shape, (stride, 1), offset).view(torch.float32)


def check_shapes(cache: Tensor, k_scale: Tensor | None, page_means: Tensor | None) -> None:
    """All that shapes, dtypes and devices can tell, so that it may be `remembered`."""
    require_dtype("cache", cache, torch.uint8, torch.float8_e4m3fn)
    require_device("cache", cache, k_scale=k_scale, page_means=page_means)
    packed = cache.dtype == torch.uint8
    last = "D + 4" if packed else "D"
    if cache.dim() != 3 and (cache.dim() != 4 or cache.shape[2] != 1):
        raise ValueError(
            f"cache must have shape [pages, page, {last}] or [pages, page, 1, {last}], "
            f"got {list(cache.shape)}"
        )
    pages, page, dim = sizes(cache)
    require_one_of("page, the second size of cache,", page, PAGE_SIZES)
    widths = [each + SCALE_BYTES * packed for each in HEAD_DIMS]
    require_one_of(f"{last}, the last size of cache,", cache.shape[-1], widths)
    why = " (a slot's number is an int32)"
    require_range("pages, the first size of cache,", pages, 0, MAX_SLOTS // page, why)

    if k_scale is None:
        if not packed:
            raise ValueError("k_scale must be given with a float8_e4m3fn cache, got None")
    elif packed:
        raise ValueError("k_scale must be None with a uint8 cache, which holds its own scales")
    else:
        require_dtype("k_scale", k_scale, torch.float32)
        ones = [1] * min(max(k_scale.dim() - 2, 0), 2)
        require_shape("k_scale", k_scale, f"[pages, page{', 1' * len(ones)}]", pages, page, *ones)
    if page_means is not None:
        require_dtype("page_means", page_means, torch.uint8)
        require_shape("page_means", page_means, "[pages, D + 16]", pages, dim + MEAN_TAIL_BYTES)


def check_scale_format(scale_format: str | None) -> None:
    if scale_format is not None:
        require_one_of("scale_format", scale_format, ["fp32"])


def check_layouts(
    cache: Tensor,
    k_scale: Tensor | None,
    page_means: Tensor | None,
    *,
    writes_keys: bool = False,
    writes_means: bool = False,
) -> None:
    """Strides and addresses. The CPU could take more, but then code would not move to a GPU."""
    if cache.shape[0] == 0:
        return
    _require_in_place("cache", cache, writes_keys)
    require_aligned("cache", cache, 0)
    if k_scale is not None:
        _require_in_place("k_scale", k_scale, writes_keys)
    if page_means is not None:
        _require_in_place("page_means", page_means, writes_means)
        require_aligned("page_means", page_means, 0)
    if k_scale is not None and is_fake(k_scale):
        if writes_keys:
            _require_apart(k_scale, "cache", cache)
        if writes_means and page_means is not None:
            _require_apart(k_scale, "page_means", page_means)


def _require_in_place(name: str, tensor: Tensor, written: bool) -> None:
    shape, strides, elements = tensor.shape, tensor.stride(), 1
    for axis in range(len(shape) - 1, 0, -1):
        if shape[axis] != 1 and strides[axis] != elements:
            raise ValueError(
                f"{name} is used in place, so its axes after the first must be dense, "
                f"got {describe_layout(tensor)}"
            )
        elements *= shape[axis]
    if written and shape[0] > 1 and strides[0] < elements:
        raise ValueError(
            f"{name} is written, so its pages must not overlap: "
            f"stride(0) must be at least {elements}, got {strides[0]}"
        )


def _require_apart(k_scale: Tensor, name: str, written: Tensor) -> None:
    if k_scale.untyped_storage() is written.untyped_storage():
        raise ValueError(
            f"k_scale and {name} must not be views of one buffer in a compiled graph, which would "
            "copy it to write through two dtypes: allocate k_scale by itself, or use a uint8 cache"
        )
