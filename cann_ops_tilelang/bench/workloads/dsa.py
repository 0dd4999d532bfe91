"""A layer of DeepSeek's sparse attention, the indexer and then MLA, as a benchmark workload."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from cann_ops_tilelang import hisa_indexer_paged, sparse_mla
from cann_ops_tilelang._sizes import ceil_div
from cann_ops_tilelang.attention.hisa.paged.cache import views
from cann_ops_tilelang.bench.peers.deep_gemm import deep_gemm_for
from cann_ops_tilelang.bench.workload import Call, Untuned, replayed
from cann_ops_tilelang.bench.workloads import hisa_paged
from cann_ops_tilelang.bench.workloads.mla import SOFTMAX_SCALE, Attention
from cann_ops_tilelang.bench.workloads.mla_cache import PAGE_SIZE
from cann_ops_tilelang.bench.workloads.pages import FP8, slots_of


class Inputs(NamedTuple):
    indexer: hisa_paged.Inputs
    q: Tensor
    kv: Tensor


@dataclass(frozen=True)
class DsaLayer(Untuned):
    """The last `queries` tokens of each request pick and attend. The caches are already written."""

    requests: int
    keys: int
    queries: int = 1
    heads: int = 128
    topk: int = 2048
    block_topk: int | None = None
    table_width: int = 2560
    quantized: bool = False
    graph: bool = False
    candidate_topk: int | None = None

    def __post_init__(self) -> None:
        self._parts()  # They check the fields.

    def _parts(self) -> tuple[hisa_paged.Paged, Attention]:
        attention = Attention(
            *(self.queries, self.keys, self.requests, self.heads, self.topk, self.quantized),
            graph=self.graph,
        )
        indexer = hisa_paged.Paged(
            *(self.requests, self.keys, self.queries),
            page_size=PAGE_SIZE,
            table_width=self.table_width,
            block_topk=self.block_topk,
            topk_tokens=self.topk,
            graph=self.graph,
            candidate_topk=self.candidate_topk,
        )
        return indexer, attention

    def inputs(self, device: torch.device) -> Inputs:
        indexer, attention = self._parts()
        rng = torch.Generator(device).manual_seed(1)
        return Inputs(indexer.inputs(device), *attention.states(rng))

    def flops(self) -> int:
        indexer, attention = self._parts()
        seen = self.keys - torch.arange(self.queries)
        dropped = ((seen - 1) // PAGE_SIZE + 1 - (self.block_topk or self.keys)).clamp(min=0)
        picks = (seen - dropped * PAGE_SIZE).clamp(max=self.topk)
        return indexer.flops() + self.requests * int(picks.sum()) * attention.flops_per_pick()

    def bytes(self) -> int:
        """The picks are neither an input nor an output."""
        picks = 4 * self.requests * self.queries * self.topk
        return sum(part.bytes() - picks for part in self._parts())

    def _pick(self, inputs: Inputs, block_topk: int | None, candidate_topk: int | None) -> Tensor:
        return hisa_indexer_paged(
            *inputs.indexer,
            block_topk=block_topk,
            topk_tokens=self.topk,
            candidate_topk=candidate_topk,
            slots=True,
            scale_format="fp32",
        )

    def call(self, inputs: Inputs) -> Call:
        def layer() -> Tensor:
            picks = self._pick(inputs, self.block_topk, self.candidate_topk)
            return sparse_mla(inputs.q, inputs.kv, picks, SOFTMAX_SCALE)

        return replayed(layer, self.graph, inputs.q.device)

    def others(self, inputs: Inputs) -> dict[str, Call]:
        """An engine's own top-k is much faster than PyTorch's, so its time is between these two."""
        deep_gemm = deep_gemm_for(inputs.indexer.q)
        if not (deep_gemm and (score := self._scorer(deep_gemm, inputs.indexer))):
            return {}
        picks = self._pick(inputs, None, None)
        if not (attend := self._parts()[1].flash_mla(inputs.q, inputs.kv, picks)):
            return {}
        top_k = self._top_k(inputs.indexer.block_table)
        lengths = inputs.indexer.context_lens.clamp(max=self.topk)
        short = self.keys - self.queries + 1 < self.topk

        def without_top_k() -> Tensor:
            score()
            return attend(picks, lengths if short else None)

        calls = {
            "deep_gemm + flash_mla (no top-k)": without_top_k,
            "deep_gemm + torch.topk + flash_mla": lambda: attend(top_k(score())),
        }
        return {name: replayed(call, self.graph, picks.device) for name, call in calls.items()}

    def _scorer(self, deep_gemm: ModuleType, inputs: hisa_paged.Inputs) -> Call | None:
        """For a prefill it needs one request's keys side by side. That gather is not timed."""
        if self.queries <= hisa_paged.MOST_DRAFT_ROWS:
            return hisa_paged.deep_gemm_scores(deep_gemm, inputs, [self.queries] * self.requests)
        if self.requests > 1:
            return None
        pages = inputs.block_table[0, : ceil_div(self.keys, PAGE_SIZE)]
        k, k_scale = (part[pages].flatten(0, 1) for part in views(inputs.cache, None))
        windows = torch.zeros_like(inputs.context_lens), inputs.context_lens
        arguments = inputs.q, (k.view(FP8), k_scale), inputs.weights, *windows
        return functools.partial(deep_gemm.fp8_mqa_logits, *arguments, False)

    def _top_k(self, block_table: Tensor) -> Callable[..., Tensor]:
        """From DeepGEMM's scores, which hold anything for keys that a row can't see, to slots."""
        slots = slots_of(block_table, PAGE_SIZE)
        later = slots.new_ones(self.queries, self.queries, dtype=torch.bool).triu_(1)

        def top_k(scores: Tensor) -> Tensor:
            scores = scores[:, : self.keys].unflatten(0, (self.requests, -1))
            scores[..., -self.queries :].masked_fill_(later, -torch.inf)
            best, positions = scores.topk(self.topk, sorted=False)
            picks = slots.gather(1, positions.flatten(1)).view_as(best)
            return picks.masked_fill_(best == -torch.inf, -1).flatten(0, 1)

        return top_k
