"""Launches the kernels that keep a cache and its means."""

import torch
from torch import Tensor

from cann_ops_tilelang._ascend.chip import chip_of
from cann_ops_tilelang._ascend.slots import launches
from cann_ops_tilelang._jit.launch import Kernel
from cann_ops_tilelang._torch.arguments import dtype_name
from cann_ops_tilelang._torch.layouts import as_aligned
from cann_ops_tilelang.attention.hisa.paged.cache import mean_views, sizes, views

from . import programs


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
    dtypes = dtype_name(k), dtype_name(slot_mapping)
    kernels = chip_of(k.device).load(programs.writer, dim, page_size, *dtypes)
    if not pages:
        return
    keys, slots = _typed(*views(cache, k_scale)), slot_mapping.contiguous()
    for part in launches(len(slots)):
        kernels.store_keys(as_aligned(k[part]), slots[part], *keys, int(power_of_two))
    if page_means is not None:
        _pool(kernels.pool_pages, slots, page_size, keys, page_means)


def pool_index_pages(
    cache: Tensor,
    page_means: Tensor,
    pages: Tensor,
    k_scale: Tensor | None,
    _scale_format: str | None,
) -> None:
    page_count, page_size, dim = sizes(cache)
    kernels = chip_of(cache.device).load(programs.pooler, dim, page_size, dtype_name(pages))
    if page_count:
        keys = _typed(*views(cache, k_scale))
        _pool(kernels.pool_pages, pages.contiguous(), 1, keys, page_means)


def _pool(
    kernel: Kernel,
    numbers: Tensor,
    per_page: int,
    keys: tuple[Tensor, Tensor],
    page_means: Tensor,
) -> None:
    means = _typed(*mean_views(page_means))
    for part in launches(len(numbers)):
        kernel(numbers[part], per_page, *keys, *means)


def _typed(codes: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    return codes.view(torch.float8_e4m3fn), scales
