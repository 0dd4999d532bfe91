"""Launches the kernels that keep a cache and its means."""

from typing import NamedTuple

import torch
from torch import Tensor

from cann_ops_tilelang._ascend.chip import chip_of
from cann_ops_tilelang._ascend.slots import launches
from cann_ops_tilelang._jit.loader import Kernels
from cann_ops_tilelang._torch.arguments import dtype_name
from cann_ops_tilelang._torch.layouts import as_aligned
from cann_ops_tilelang.attention.hisa.paged.cache import mean_views, sizes, views

from . import programs


class _Quantized(NamedTuple):
    """A cache's keys or its means, in the dtypes that the kernels declare."""

    values: Tensor
    scales: Tensor

    @classmethod
    def of(cls, raw_views: tuple[Tensor, Tensor]) -> "_Quantized":
        codes, scales = raw_views
        return cls(codes.view(torch.float8_e4m3fn), scales)


def store_index_keys(
    k: Tensor,
    cache: Tensor,
    slot_mapping: Tensor,
    page_means: Tensor | None,
    k_scale: Tensor | None,
    power_of_two: bool,
    _scale_format: str | None,
) -> None:
    pages, page_size, dim = sizes(cache)
    dtype, index_dtype = dtype_name(k), dtype_name(slot_mapping)
    kernels = chip_of(k.device).load(programs.writer, dim, page_size, dtype, index_dtype)
    if not pages:
        return
    keys, slots = _Quantized.of(views(cache, k_scale)), slot_mapping.contiguous()
    for own in launches(len(slots)):
        kernels.store_keys(
            k=as_aligned(k[own]),
            slot_mapping=slots[own],
            cache_k=keys.values,
            cache_scale=keys.scales,
            power_of_two=int(power_of_two),
        )
    if page_means is not None:
        _pool(kernels, slots, page_size, keys, page_means)


def pool_index_pages(
    cache: Tensor,
    page_means: Tensor,
    pages: Tensor,
    k_scale: Tensor | None,
    _scale_format: str | None,
    slots: bool,
) -> None:
    page_count, page_size, dim = sizes(cache)
    kernels = chip_of(cache.device).load(programs.pooler, dim, page_size, dtype_name(pages))
    if page_count:
        keys = _Quantized.of(views(cache, k_scale))
        _pool(kernels, pages.contiguous(), page_size if slots else 1, keys, page_means)


def _pool(
    kernels: Kernels, entries: Tensor, span: int, keys: _Quantized, page_means: Tensor
) -> None:
    means = _Quantized.of(mean_views(page_means))
    for own in launches(len(entries)):
        kernels.pool_pages(
            entries=entries[own],
            span=span,
            k=keys.values,
            k_scale=keys.scales,
            means=means.values,
            mean_scales=means.scales,
        )
