"""DeepSeek-V4's attention, to a window of tokens and to compressed entries, as a workload."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from cann_ops_tilelang import sparse_mla
from cann_ops_tilelang._sizes import ceil_div
from cann_ops_tilelang._torch.arguments import (
    require_flags,
    require_integers,
    require_one_of,
    require_range,
)
from cann_ops_tilelang.attention.mla import contract
from cann_ops_tilelang.attention.mla.cache import MAX_SLOTS
from cann_ops_tilelang.attention.mla.formats import LATENT_DIM
from cann_ops_tilelang.bench import timing
from cann_ops_tilelang.bench.peers import flash_mla, pytorch_mla
from cann_ops_tilelang.bench.workload import (
    Call,
    Untuned,
    in_passes,
    passes_of,
    replayed,
    require_passes,
)
from cann_ops_tilelang.bench.workloads.mla import random_lists
from cann_ops_tilelang.bench.workloads.mla_cache import PAGE_SIZE, random_v4_rows, v4_row_bytes
from cann_ops_tilelang.bench.workloads.pages import shuffled_slots

SOFTMAX_SCALE = LATENT_DIM**-0.5


class Inputs(NamedTuple):
    q: Tensor
    kv: Tensor
    indices: Tensor
    extra_kv: Tensor
    extra_indices: Tensor
    sinks: Tensor
    grad: Tensor


@dataclass(frozen=True)
class TwoLists(Untuned):
    """Each query lists its last `window` tokens, and `topk` of its request's `entries`.

    The picks are random, as in a CSA layer. If `topk` is `entries`, every query lists them all in
    order, as in an HCA layer. With a `topk` of 0 there is only the window.
    """

    queries: int
    entries: int
    requests: int = 1
    heads: int = 64
    window: int = 128
    topk: int = 512
    quantized: bool = False
    passes: str = "forward"
    graph: bool = False

    def __post_init__(self) -> None:
        require_integers(queries=self.queries, entries=self.entries, requests=self.requests)
        require_integers(heads=self.heads, window=self.window, topk=self.topk)
        require_flags(quantized=self.quantized, graph=self.graph)
        require_range("window", self.window, 1, contract.MAX_INDICES)
        require_range("queries", self.queries, 1, MAX_SLOTS // 4)
        require_range("entries", self.entries, 1, MAX_SLOTS // 4)
        slots_each = self._tokens + self.entries + 2 * PAGE_SIZE
        require_range("requests", self.requests, 1, MAX_SLOTS // slots_each)
        require_range("heads", self.heads, 1, contract.MAX_HEADS)
        require_range("topk", self.topk, 0, min(self.entries, contract.MAX_INDICES))
        require_passes(self.passes)
        if self.quantized or self.graph:
            require_one_of("passes, with quantized or graph,", self.passes, ["forward"])

    @property
    def _tokens(self) -> int:
        """Those of a request that are in some window."""
        return self.queries + self.window - 1

    @property
    def _rows(self) -> int:
        return self.requests * self.queries

    def inputs(self, device: torch.device) -> Inputs:
        rng = torch.Generator(device).manual_seed(0)
        normal = functools.partial(torch.randn, generator=rng, device=device, dtype=torch.bfloat16)

        def cache_and_lists(keys: int, positions: Tensor) -> tuple[Tensor, Tensor]:
            pages_each = ceil_div(keys, PAGE_SIZE)
            cache = random_v4_rows(self.requests * pages_each, self.quantized, rng)
            slots = shuffled_slots(self.requests, pages_each, PAGE_SIZE, rng).int()
            listed = slots.gather(1, positions.expand(self.requests, self.queries, -1).flatten(1))
            if self.passes != "forward":
                cache = cache.flatten(0, 1).requires_grad_()
            return cache, listed.view(self._rows, positions.shape[-1])

        windows = torch.arange(self._tokens, device=device).unfold(0, self.window, 1)
        if self.topk in (0, self.entries):
            picks = torch.arange(self.topk, device=device)
        else:
            picks = random_lists(self._rows, self.entries, self.topk, rng)
            picks = picks.unflatten(0, (self.requests, -1))
        return Inputs(
            normal(self._rows, self.heads, LATENT_DIM).requires_grad_(self.passes != "forward"),
            *cache_and_lists(self._tokens, windows),
            *cache_and_lists(self.entries, picks),
            sinks=normal(self.heads).float(),
            grad=normal(in_passes(self.passes, 0, self._rows), self.heads, LATENT_DIM),
        )

    def flops(self) -> int:
        """Two GEMMs forward and five backward."""
        gemm = 2 * self._rows * self.heads * (self.window + self.topk) * LATENT_DIM
        return in_passes(self.passes, 2, 5) * gemm

    def bytes(self) -> int:
        """If a request's lists name as many of its entries as they can."""
        listed = self.requests * (self._tokens + min(self.entries, self.queries * self.topk))
        states = self._rows * self.heads * 4 * LATENT_DIM + listed * v4_row_bytes(self.quantized)
        indices = 4 * self._rows * (self.window + self.topk)
        return in_passes(self.passes, states + indices, 2 * states + indices)

    def _timed(self, forward: Callable[[], Tensor], inputs: Inputs) -> Call:
        leaves = (inputs.q, inputs.kv, inputs.extra_kv)[: 3 if self.topk else 2]
        call = passes_of(forward, self.passes, leaves, inputs.grad)
        return replayed(call, self.graph, inputs.q.device)

    def call(self, inputs: Inputs) -> Call:
        extra_kv, extra_indices = inputs[3:5] if self.topk else (None, None)

        def forward() -> Tensor:
            return sparse_mla(
                *(inputs.q, inputs.kv, inputs.indices, SOFTMAX_SCALE),
                sinks=inputs.sinks,
                extra_kv=extra_kv,
                extra_indices=extra_indices,
            )

        return self._timed(forward, inputs)

    def others(self, inputs: Inputs) -> dict[str, Call]:
        lists = [inputs[1:3], inputs[3:5]] if self.topk else [inputs[1:3]]
        plain = functools.partial(pytorch_mla.attend, inputs.q, lists, SOFTMAX_SCALE, inputs.sinks)
        calls = {"pytorch": self._timed(plain, inputs)}
        forks = flash_mla.forks_for(inputs.q, self.window, self.topk)
        if forks and self.passes == "forward":
            peers = [self._timed(self._flash_mla(fork, inputs), inputs) for fork in forks]
            calls["flash_mla"] = timing.fastest(peers, inputs.q.device)
        return calls

    def _flash_mla(self, fork: flash_mla.Fork, inputs: Inputs) -> Callable[[], Tensor]:
        q, kv, indices, extra_kv, extra_indices, sinks, _ = inputs
        if self.quantized:
            extra = (extra_kv, extra_indices) if self.topk else None
            attend = flash_mla.decode(fork, q, kv, self.requests, SOFTMAX_SCALE, sinks, extra)
            return functools.partial(attend, indices)
        # Its prefill reads one buffer. Joining the two is not timed.
        attend = flash_mla.prefill(fork, q, torch.cat((kv, extra_kv)), SOFTMAX_SCALE, sinks)
        joined = torch.cat((indices, extra_indices + len(kv) * PAGE_SIZE), 1)
        return functools.partial(attend, joined)
