"""Writing index keys into a paged cache, as a benchmark workload."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from cann_ops_tilelang import store_index_keys
from cann_ops_tilelang._sizes import ceil_div
from cann_ops_tilelang._torch.arguments import (
    require_flags,
    require_integers,
    require_one_of,
    require_range,
)
from cann_ops_tilelang.attention.hisa import contract
from cann_ops_tilelang.attention.hisa.paged.cache import PAGE_SIZES, mean_views, views
from cann_ops_tilelang.bench.peers import pytorch_quantize
from cann_ops_tilelang.bench.workload import Call, Untuned, replayed
from cann_ops_tilelang.bench.workloads.pages import FP8, blank_means, random_cache, written_slots


class Inputs(NamedTuple):
    k: Tensor
    cache: Tensor
    slot_mapping: Tensor
    page_means: Tensor | None


@dataclass(frozen=True)
class Store(Untuned):
    """Each request writes `tokens` consecutive keys into shuffled pages, and so fills its last."""

    requests: int
    tokens: int = 1
    dim: int = 128
    page_size: int = 64
    page_means: bool = False
    graph: bool = False

    def __post_init__(self) -> None:
        require_integers(
            requests=self.requests, tokens=self.tokens, dim=self.dim, page_size=self.page_size
        )
        require_flags(page_means=self.page_means, graph=self.graph)
        require_one_of("page_size", self.page_size, PAGE_SIZES)
        require_one_of("dim", self.dim, contract.HEAD_DIMS)
        require_range("tokens", self.tokens, 1, contract.MAX_KEYS)
        require_range("requests", self.requests, 1, contract.MAX_KEYS // self.tokens)

    @property
    def _pages(self) -> int:
        return self.requests * ceil_div(self.tokens, self.page_size)

    def inputs(self, device: torch.device) -> Inputs:
        rng = torch.Generator(device).manual_seed(0)
        cache = random_cache(self._pages, self.page_size, self.dim, rng)
        slots = written_slots(self.requests, self.tokens, self.page_size, rng)
        k = torch.randn(len(slots), self.dim, generator=rng, device=device, dtype=torch.bfloat16)
        return Inputs(k, cache, slots, blank_means(cache) if self.page_means else None)

    def flops(self) -> int:
        """Two for each element that is quantised, and two for each that is pooled."""
        pooled = self._pages * self.page_size * self.page_means
        return 2 * self.dim * (self.requests * self.tokens + pooled)

    def bytes(self) -> int:
        """A mean also needs those keys of its page that the call does not bring."""
        written = self.requests * self.tokens
        pooled = (self._pages * (self.page_size + 1) - written) * self.page_means
        return written * (2 * self.dim + 8) + (written + pooled) * (self.dim + 4)

    def call(self, inputs: Inputs) -> Call:
        call = functools.partial(store_index_keys, *inputs, scale_format="fp32")
        return replayed(call, self.graph, inputs.k.device)

    def others(self, inputs: Inputs) -> dict[str, Call]:
        return {"pytorch": replayed(lambda: _in_pytorch(*inputs), self.graph, inputs.k.device)}


def _in_pytorch(k: Tensor, cache: Tensor, slots: Tensor, means: Tensor | None) -> None:
    """It knows that the call writes to every page of this cache."""
    keys, scales = views(cache, None)
    place = slots // cache.shape[1], slots % cache.shape[1]
    values, scales[place] = pytorch_quantize.in_pytorch(k, power_of_two=True)
    keys[place] = values.view(torch.uint8)
    if means is not None:
        pooled, factors = mean_views(means)
        mean = (keys.view(FP8).float() * scales[..., None]).mean(1, keepdim=True)
        values, factors[:] = pytorch_quantize.in_pytorch(mean, power_of_two=False)
        pooled[:] = values.view(torch.uint8)
