"""Sparse MLA as a benchmark workload."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from cann_ops_tilelang import sparse_mla
from cann_ops_tilelang._sizes import ceil_div, chunks
from cann_ops_tilelang._torch.arguments import (
    require_flags,
    require_integers,
    require_one_of,
    require_range,
    require_types,
)
from cann_ops_tilelang.attention.mla import contract
from cann_ops_tilelang.attention.mla.cache import MAX_SLOTS
from cann_ops_tilelang.attention.mla.formats import KEY_DIM, LATENT_DIM, NAMED
from cann_ops_tilelang.bench import timing
from cann_ops_tilelang.bench.peers import flash_mla, pytorch_mla, torch_npu
from cann_ops_tilelang.bench.workload import (
    Call,
    Untuned,
    in_passes,
    passes_of,
    replayed,
    require_passes,
)
from cann_ops_tilelang.bench.workloads.mla_cache import PAGE_SIZE, random_rows, row_bytes
from cann_ops_tilelang.bench.workloads.pages import shuffled_slots

SOFTMAX_SCALE = KEY_DIM**-0.5

# Random numbers drawn at a time, to choose the lists.
_DRAWS = 2**26


def random_lists(rows: int, keys: int, topk: int, rng: torch.Generator) -> Tensor:
    """Each has `topk` different keys, in any order."""
    sizes = [count for _, count in chunks(rows, ceil_div(_DRAWS, keys))]
    draws = (torch.rand(count, keys, generator=rng, device=rng.device) for count in sizes)
    return torch.cat([each.topk(topk).indices for each in draws])


class Inputs(NamedTuple):
    q: Tensor
    kv: Tensor
    indices: Tensor
    grad: Tensor
    # The same lists as `indices`, as a request sees them.
    positions: Tensor
    block_table: Tensor


@dataclass(frozen=True)
class Attention(Untuned):
    """Each request has `keys` tokens in shuffled pages. Its queries list `topk`, in any order."""

    queries: int
    keys: int
    requests: int = 1
    heads: int = 128
    topk: int = 2048
    quantized: bool = False
    passes: str = "forward"
    graph: bool = False
    cache_format: str | None = None

    def __post_init__(self) -> None:
        require_integers(queries=self.queries, keys=self.keys, requests=self.requests)
        require_integers(heads=self.heads, topk=self.topk)
        require_flags(quantized=self.quantized, graph=self.graph)
        require_range("keys", self.keys, 1, MAX_SLOTS - PAGE_SIZE)
        require_range("requests", self.requests, 1, MAX_SLOTS // (self._pages_each * PAGE_SIZE))
        require_range("queries", self.queries, 1, MAX_SLOTS // self.requests)
        require_range("heads", self.heads, 1, contract.MAX_HEADS)
        require_range("topk", self.topk, 1, min(self.keys, contract.MAX_INDICES))
        require_passes(self.passes)
        if self.quantized or self.graph:
            require_one_of("passes, with quantized or graph,", self.passes, ["forward"])
        if self.cache_format is not None:
            require_types(str, cache_format=self.cache_format)
            require_one_of("cache_format", self.cache_format, list(NAMED))

    @property
    def _pages_each(self) -> int:
        return ceil_div(self.keys, PAGE_SIZE)

    @property
    def _rows(self) -> int:
        return self.requests * self.queries

    def states(self, rng: torch.Generator) -> tuple[Tensor, Tensor]:
        """The queries, and a cache with pages for every request."""
        q = torch.empty(self._rows, self.heads, KEY_DIM, dtype=torch.bfloat16, device=rng.device)
        kv = random_rows(self.requests * self._pages_each, self.quantized, rng, self.cache_format)
        return q.normal_(generator=rng), kv

    def inputs(self, device: torch.device) -> Inputs:
        rng = torch.Generator(device).manual_seed(0)
        q, kv = self.states(rng)
        positions = random_lists(len(q), self.keys, self.topk, rng)
        slots = shuffled_slots(self.requests, self._pages_each, PAGE_SIZE, rng).int()
        block_table = slots[:, ::PAGE_SIZE] // PAGE_SIZE
        indices = slots.gather(1, positions.view(self.requests, -1)).view(-1, self.topk)
        grad = q.new_empty(in_passes(self.passes, 0, len(q)), self.heads, LATENT_DIM)
        if self.passes != "forward":
            q, kv = q.requires_grad_(), kv.flatten(0, 1).requires_grad_()
        return Inputs(q, kv, indices, grad.normal_(generator=rng), positions.int(), block_table)

    def flops_per_pick(self) -> int:
        """Two GEMMs forward and five backward."""
        columns = in_passes(self.passes, KEY_DIM + LATENT_DIM, 3 * KEY_DIM + 2 * LATENT_DIM)
        return 2 * self.heads * columns

    def flops(self) -> int:
        return self._rows * self.topk * self.flops_per_pick()

    def bytes(self) -> int:
        """If a request's lists name as many of its keys as they can."""
        listed = self.requests * min(self.keys, self.queries * self.topk)
        states = self._rows * self.heads * 2 * (KEY_DIM + LATENT_DIM)
        states += listed * row_bytes(self.quantized)
        indices = 4 * self._rows * self.topk
        return in_passes(self.passes, states + indices, 2 * states + indices)

    def _timed(self, forward: Callable[[], Tensor], inputs: Inputs) -> Call:
        call = passes_of(forward, self.passes, (inputs.q, inputs.kv), inputs.grad)
        return replayed(call, self.graph, inputs.q.device)

    def call(self, inputs: Inputs) -> Call:
        attend = functools.partial(sparse_mla, cache_format=self.cache_format)
        return self._timed(functools.partial(attend, *inputs[:3], SOFTMAX_SCALE), inputs)

    def others(self, inputs: Inputs) -> dict[str, Call]:
        q, kv, indices, *_ = inputs
        plain = functools.partial(
            pytorch_mla.attend, q, [(kv, indices)], SOFTMAX_SCALE, None, self.cache_format
        )
        calls = {"pytorch": self._timed(plain, inputs)}
        if self.passes == "forward" and (attend := self.flash_mla(q, kv, indices)):
            calls["flash_mla"] = self._timed(functools.partial(attend, indices), inputs)
        if q.device.type == "npu" and self.npu_peer_name:
            calls[self.npu_peer_name] = self.npu_peer(inputs)
        return calls

    def flash_mla(self, q: Tensor, kv: Tensor, indices: Tensor) -> Callable[..., Tensor] | None:
        """The fork that is faster on these lists, as a function of lists."""
        forks = [] if self.cache_format == "vllm_ascend" else flash_mla.forks_for(q, self.topk)
        peers = [flash_mla.attention(fork, q, kv, self.requests, SOFTMAX_SCALE) for fork in forks]
        calls = [replayed(functools.partial(peer, indices), self.graph, q.device) for peer in peers]
        return peers[calls.index(timing.fastest(calls, q.device))] if peers else None

    @property
    def npu_peer_name(self) -> str | None:
        return {"forward": torch_npu.ATTENTION, "backward": torch_npu.ATTENTION_GRADIENTS}.get(
            self.passes
        )

    def npu_peer(self, inputs: Inputs) -> Call:
        if self.passes == "backward":
            return torch_npu.attention_gradients(*inputs[:3], SOFTMAX_SCALE, inputs.grad)
        lists = inputs.positions, inputs.block_table
        kv = pytorch_mla.in_bf16(inputs.kv, self.cache_format)
        return torch_npu.attention(inputs.q, kv, *lists, self.keys, SOFTMAX_SCALE)
