"""Shuffled pages, and a cache of random index keys in vLLM's layout."""

import torch
from torch import Tensor

from cann_ops_tilelang._sizes import ceil_div
from cann_ops_tilelang.attention.hisa.paged.cache import MEAN_TAIL_BYTES, SCALE_BYTES, sizes, views

FP8 = torch.float8_e4m3fn


def to_fp8(values: Tensor) -> Tensor:
    """An NPU converts to FP8 only from FP32."""
    return (values.float() if values.device.type == "npu" else values).to(FP8)


def slots_of(block_table: Tensor, page_size: int) -> Tensor:
    """The slot of each position, ``[requests, pages * page_size]``."""
    offsets = torch.arange(page_size, dtype=block_table.dtype, device=block_table.device)
    return (block_table[..., None] * page_size + offsets).flatten(1)


def shuffled_slots(requests: int, pages_each: int, page_size: int, rng: torch.Generator) -> Tensor:
    pages = torch.randperm(requests * pages_each, generator=rng, device=rng.device)
    return slots_of(pages.view(requests, pages_each), page_size)


def written_slots(requests: int, tokens: int, page_size: int, rng: torch.Generator) -> Tensor:
    """Those of `tokens` consecutive tokens of each request, the last of which fills a page."""
    slots = shuffled_slots(requests, ceil_div(tokens, page_size), page_size, rng)
    return slots[:, -tokens:].contiguous().flatten()


def random_cache(pages: int, page_size: int, dim: int, rng: torch.Generator) -> Tensor:
    cache = torch.empty(pages, page_size, dim + SCALE_BYTES, dtype=torch.uint8, device=rng.device)
    keys, scales = views(cache, None)
    normal = torch.randn(keys.shape, generator=rng, device=rng.device, dtype=torch.bfloat16)
    keys.copy_(to_fp8(normal).view(torch.uint8))
    scales.uniform_(0.5, 1.5, generator=rng)
    return cache


def blank_means(cache: Tensor) -> Tensor:
    pages, _, dim = sizes(cache)
    return cache.new_zeros(pages, dim + MEAN_TAIL_BYTES)
