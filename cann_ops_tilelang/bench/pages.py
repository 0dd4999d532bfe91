"""A cache of random index keys in vLLM's layout, for the workloads that read or write one."""

import torch
from torch import Tensor

from cann_ops_tilelang.attention.hisa.paged.cache import MEAN_TAIL_BYTES, SCALE_BYTES, sizes, views

FP8 = torch.float8_e4m3fn


def random_cache(pages: int, page_size: int, dim: int, rng: torch.Generator) -> Tensor:
    cache = torch.empty(pages, page_size, dim + SCALE_BYTES, dtype=torch.uint8, device=rng.device)
    keys, scales = views(cache, None)
    normal = torch.randn(keys.shape, generator=rng, device=rng.device, dtype=torch.bfloat16)
    keys.copy_(normal.to(FP8).view(torch.uint8))
    scales.uniform_(0.5, 1.5, generator=rng)
    return cache


def blank_means(cache: Tensor) -> Tensor:
    pages, _, dim = sizes(cache)
    return cache.new_zeros(pages, dim + MEAN_TAIL_BYTES)
