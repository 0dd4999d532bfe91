"""Writing MLA's rows into a paged cache, as a benchmark workload."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from cann_ops_tilelang import store_mla_kv
from cann_ops_tilelang._sizes import ceil_div
from cann_ops_tilelang._torch.arguments import require_flags, require_integers, require_range
from cann_ops_tilelang.attention.mla.cache import MAX_SLOTS
from cann_ops_tilelang.attention.mla.formats import KEY_DIM, LATENT_DIM
from cann_ops_tilelang.bench.peers import pytorch_mla
from cann_ops_tilelang.bench.workload import Call, Untuned, replayed
from cann_ops_tilelang.bench.workloads.mla_cache import (
    PAGE_SIZE,
    random_rows,
    random_tokens,
    row_bytes,
)
from cann_ops_tilelang.bench.workloads.pages import written_slots


class Inputs(NamedTuple):
    latent: Tensor
    rope: Tensor
    cache: Tensor
    slot_mapping: Tensor


@dataclass(frozen=True)
class StoreRows(Untuned):
    """Each request writes `tokens` consecutive rows into shuffled pages."""

    requests: int
    tokens: int = 1
    quantized: bool = True
    graph: bool = False

    def __post_init__(self) -> None:
        require_integers(requests=self.requests, tokens=self.tokens)
        require_flags(quantized=self.quantized, graph=self.graph)
        require_range("tokens", self.tokens, 1, MAX_SLOTS - PAGE_SIZE)
        require_range("requests", self.requests, 1, MAX_SLOTS // (self.tokens + PAGE_SIZE))

    def inputs(self, device: torch.device) -> Inputs:
        rng = torch.Generator(device).manual_seed(0)
        cache = random_rows(self.requests * ceil_div(self.tokens, PAGE_SIZE), self.quantized, rng)
        slots = written_slots(self.requests, self.tokens, PAGE_SIZE, rng)
        return Inputs(*random_tokens(len(slots), rng), cache, slots)

    def flops(self) -> int:
        """Two for each element that is quantised."""
        return 2 * self.requests * self.tokens * LATENT_DIM * self.quantized

    def bytes(self) -> int:
        return self.requests * self.tokens * (2 * KEY_DIM + 8 + row_bytes(self.quantized))

    def call(self, inputs: Inputs) -> Call:
        return replayed(lambda: store_mla_kv(*inputs), self.graph, inputs.cache.device)

    def others(self, inputs: Inputs) -> dict[str, Call]:
        plain = replayed(lambda: pytorch_mla.store(*inputs), self.graph, inputs.cache.device)
        return {"pytorch": plain}
