"""The paged indexer as a benchmark workload."""

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from cann_ops_tilelang import hisa_indexer_paged, pool_index_pages
from cann_ops_tilelang._sizes import ceil_div
from cann_ops_tilelang._torch.arguments import (
    require_flags,
    require_integers,
    require_one_of,
    require_range,
)
from cann_ops_tilelang.attention.hisa import contract
from cann_ops_tilelang.attention.hisa.paged.cache import PAGE_SIZES, views
from cann_ops_tilelang.bench.peers import pytorch_hisa, torch_npu
from cann_ops_tilelang.bench.peers.deep_gemm import deep_gemm_for
from cann_ops_tilelang.bench.workload import Call, Untuned, replayed
from cann_ops_tilelang.bench.workloads.hisa import Hisa
from cann_ops_tilelang.bench.workloads.pages import FP8, blank_means, random_cache, to_fp8

_MOST_REQUESTS = 2**16
# For a request with more rows, engines gather its keys and call DeepGEMM's other kernel.
MOST_DRAFT_ROWS = 8


class Inputs(NamedTuple):
    q: Tensor
    cache: Tensor
    weights: Tensor
    block_table: Tensor
    cu_seqlens_q: Tensor
    context_lens: Tensor
    page_means: Tensor | None


@dataclass(frozen=True)
class Paged(Untuned):
    """`requests` requests of `keys` tokens, in shuffled pages. The last `queries` of each ask.

    Lists of these three describe a batch of several such groups.
    """

    requests: int | list[int]
    keys: int | list[int]
    queries: int | list[int] = 1
    heads: int = 64
    dim: int = 128
    page_size: int = 64
    table_width: int = 2560
    block_topk: int | None = None
    topk_tokens: int = contract.DEFAULTS.topk_tokens
    graph: bool = False
    candidate_topk: int | None = None

    def __post_init__(self) -> None:
        require_flags(graph=self.graph)
        require_integers(page_size=self.page_size, table_width=self.table_width)
        require_one_of("page_size", self.page_size, PAGE_SIZES)
        require_range("table_width", self.table_width, 1, contract.MAX_KEYS // self.page_size)
        for count, request in self._groups():
            require_integers(requests=count)
            require_range("requests", count, 1, _MOST_REQUESTS)
            most = self.table_width * self.page_size
            require_range("keys", request.keys, 1, most, " (what the table holds)")

    def _groups(self) -> Iterator[tuple[int, Hisa]]:
        """How many requests each group has, and one of them as the unpaged op would see it."""
        fields = self.requests, self.keys, self.queries
        lengths = {len(field) for field in fields if isinstance(field, list)} or {1}
        if len(lengths) > 1 or 0 in lengths:
            raise ValueError("requests, keys and queries must be ints, or lists of one length > 0")
        columns = [field if isinstance(field, list) else [field] * max(lengths) for field in fields]
        shared = self.heads, self.dim, self.page_size, self.block_topk, self.topk_tokens
        for count, keys, queries in zip(*columns, strict=True):
            yield count, Hisa(queries, keys, 1, *shared, candidate_topk=self.candidate_topk)

    def _requests(self) -> list[Hisa]:
        return [request for count, request in self._groups() for _ in range(count)]

    def _pages(self, request: Hisa) -> int:
        return ceil_div(request.keys, self.page_size)

    def inputs(self, device: torch.device) -> Inputs:
        rng = torch.Generator(device).manual_seed(0)
        normal = functools.partial(torch.randn, generator=rng, device=device, dtype=torch.bfloat16)
        int32 = functools.partial(torch.tensor, dtype=torch.int32, device=device)
        requests = self._requests()
        pages = [self._pages(request) for request in requests]
        starts = [0, *itertools.accumulate(request.queries for request in requests)]
        lengths = [r.keys - before for r in requests for before in reversed(range(r.queries))]

        cache = random_cache(sum(pages), self.page_size, self.dim, rng)
        shuffled = torch.randperm(len(cache), generator=rng, dtype=torch.int32, device=device)
        used = torch.arange(self.table_width, device=device) < int32(pages)[:, None]
        table = shuffled.new_zeros(used.shape).masked_scatter_(used, shuffled)
        means = None if self.block_topk is None else blank_means(cache)
        if means is not None:
            pool_index_pages(cache, means, shuffled, scale_format="fp32")
        q, weights = normal(len(lengths), self.heads, self.dim), normal(len(lengths), self.heads)
        return Inputs(
            to_fp8(q), cache, weights.float(), table, int32(starts), int32(lengths), means
        )

    def flops(self) -> int:
        return sum(count * request.flops() for count, request in self._groups())

    def bytes(self) -> int:
        return sum(count * self._bytes_of(request) for count, request in self._groups())

    def _bytes_of(self, request: Hisa) -> int:
        """The picks and lengths, and what needs a score, if no two rows keep the same page."""
        total, pages = request.queries * (4 * self.topk_tokens + 4), self._pages(request)
        if request.flops():
            vectors = request.keys
            if self.block_topk is not None and pages > self.block_topk:
                vectors = pages + min(vectors, request.queries * self.block_topk * self.page_size)
            total += 4 * pages + (request.queries * self.heads + vectors) * (self.dim + 4)
        return total

    def call(self, inputs: Inputs) -> Call:
        call = functools.partial(
            hisa_indexer_paged,
            *inputs,
            block_topk=self.block_topk,
            topk_tokens=self.topk_tokens,
            candidate_topk=self.candidate_topk,
            scale_format="fp32",
        )
        return replayed(call, self.graph, inputs.q.device)

    def others(self, inputs: Inputs) -> dict[str, Call]:
        requests = self._requests()
        calls: dict[str, Call] = {"pytorch": lambda: self._in_pytorch(inputs, requests)}
        rows = [request.queries for request in requests]
        decoding = self.page_size == 64 and max(rows) <= MOST_DRAFT_ROWS
        if decoding and (deep_gemm := deep_gemm_for(inputs.q)):
            calls["deep_gemm (scores only)"] = deep_gemm_scores(deep_gemm, inputs, rows)
        if inputs.q.device.type == "npu" and self.npu_peer_name:
            calls[self.npu_peer_name] = self.npu_peer(inputs)
        return {name: replayed(call, self.graph, inputs.q.device) for name, call in calls.items()}

    @property
    def npu_peer_name(self) -> str | None:
        takes = torch_npu.indexer_takes(self.heads, self.dim, self.topk_tokens)
        return torch_npu.INDEXER if takes else None

    def npu_peer(self, inputs: Inputs) -> Callable[[], Tensor]:
        return torch_npu.indexer(*inputs[:-1], self.topk_tokens)

    def _in_pytorch(self, inputs: Inputs, requests: list[Hisa]) -> list[Tensor]:
        """Gathers one request's keys at a time, and runs the unpaged baseline on them."""
        keys, scales = views(inputs.cache, None)
        by_row = inputs.q, inputs.weights, inputs.context_lens
        split = [tensor.split([request.queries for request in requests]) for tensor in by_row]
        counts = self.block_topk, self.topk_tokens, self.candidate_topk
        settings = contract.Settings(self.page_size, *counts)
        picks = []
        for request, row, q, weights, end in zip(requests, inputs.block_table, *split, strict=True):
            pages = row[: self._pages(request)]
            k, k_scale = keys[pages].flatten(0, 1).view(FP8), scales[pages].flatten()
            alone = pytorch_hisa.Inputs(q, k, k_scale, weights, torch.zeros_like(end), end)
            picks.append(pytorch_hisa.in_pytorch(alone, settings))
        return picks


def deep_gemm_scores(deep_gemm: ModuleType, inputs: Inputs, rows: list[int]) -> Call:
    """On Hopper its requests all have one row or all two, so longer ones are split."""
    together = 1 if any(count % 2 for count in rows) else 2
    q, lengths = inputs.q.unflatten(0, (-1, together)), inputs.context_lens.view(-1, together)
    table = inputs.block_table.repeat_interleave(inputs.cu_seqlens_q.diff() // together, dim=0)
    cache, page_size = inputs.cache.unsqueeze(2), inputs.cache.shape[1]
    # An engine makes this once a step, for all its layers.
    schedule = deep_gemm.get_paged_mqa_logits_metadata(lengths, page_size, deep_gemm.get_num_sms())
    return lambda: deep_gemm.fp8_paged_mqa_logits(
        q, cache, inputs.weights, lengths, table, schedule, table.shape[1] * page_size, False
    )
