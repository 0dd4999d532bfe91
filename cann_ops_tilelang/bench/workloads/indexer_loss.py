"""The indexer's sparse loss as a benchmark workload, with its target and its gradients."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from cann_ops_tilelang import attention_mass, indexer_loss, sparse_mla
from cann_ops_tilelang._torch.arguments import (
    require_flags,
    require_integers,
    require_one_of,
    require_range,
)
from cann_ops_tilelang.attention.hisa import contract as hisa
from cann_ops_tilelang.attention.mla import contract as mla
from cann_ops_tilelang.attention.mla.formats import KEY_DIM, LATENT_DIM
from cann_ops_tilelang.bench.peers import pytorch_indexer_loss, torch_npu
from cann_ops_tilelang.bench.workload import Call, Untuned
from cann_ops_tilelang.bench.workloads.mla import SOFTMAX_SCALE, random_lists

_INDEX_DIM = 128


class Inputs(NamedTuple):
    q: Tensor
    kv: Tensor
    indices: Tensor
    lse: Tensor
    indexer: tuple[Tensor, Tensor, Tensor]  # its `q`, `k` and `weights`


@dataclass(frozen=True)
class SparseLoss(Untuned):
    """Each query lists `topk` of the keys, in any order. `heads` and `dim` are the attention's."""

    queries: int
    keys: int
    heads: int = 128
    dim: int = KEY_DIM
    index_heads: int = 64
    topk: int = 2048
    deterministic: bool = False

    def __post_init__(self) -> None:
        require_integers(queries=self.queries, keys=self.keys, heads=self.heads, dim=self.dim)
        require_integers(index_heads=self.index_heads, topk=self.topk)
        require_flags(deterministic=self.deterministic)
        require_range("queries", self.queries, 1, hisa.MAX_KEYS)
        require_range("keys", self.keys, 1, hisa.MAX_KEYS)
        require_range("heads", self.heads, 1, mla.MAX_HEADS)
        require_one_of("dim", self.dim, (LATENT_DIM, KEY_DIM))
        require_range("index_heads", self.index_heads, 1, hisa.MAX_HEADS)
        require_range("topk", self.topk, 1, min(self.keys, mla.MAX_INDICES))

    def inputs(self, device: torch.device) -> Inputs:
        rng = torch.Generator(device).manual_seed(0)

        def normal(*shape: int) -> Tensor:
            return torch.randn(shape, generator=rng, dtype=torch.bfloat16, device=device)

        q, kv = normal(self.queries, self.heads, self.dim), normal(self.keys, self.dim)
        indices = random_lists(self.queries, self.keys, self.topk, rng).int()
        _, lse = sparse_mla(q, kv, indices, SOFTMAX_SCALE, return_lse=True)
        index_q = normal(self.queries, self.index_heads, _INDEX_DIM).requires_grad_()
        weights = normal(*index_q.shape[:2]).float() * (self.index_heads * _INDEX_DIM) ** -0.5
        indexer = index_q, normal(self.keys, _INDEX_DIM).requires_grad_(), weights.requires_grad_()
        return Inputs(q, kv, indices, lse, indexer)

    def flops(self) -> int:
        """The target's GEMM, and three of the indexer: for its scores, its queries and its keys."""
        columns = self.heads * self.dim + 3 * self.index_heads * _INDEX_DIM
        return 2 * self.queries * self.topk * columns

    def bytes(self) -> int:
        """If the lists name as many keys as they can. The indexer's tensors also have gradients."""
        query = self.heads * (2 * self.dim + 4) + 2 * self.index_heads * (2 * _INDEX_DIM + 4)
        listed = min(self.keys, self.queries * self.topk)
        return self.queries * (query + 4 * self.topk) + listed * (2 * self.dim + 4 * _INDEX_DIM)

    def call(self, inputs: Inputs) -> Call:
        def gradients() -> tuple[Tensor, ...]:
            target = attention_mass(*inputs[:4], SOFTMAX_SCALE)
            loss = indexer_loss(*inputs.indexer, inputs.indices, target)
            return torch.autograd.grad(loss, inputs.indexer)

        return _deterministically(gradients) if self.deterministic else gradients

    def others(self, inputs: Inputs) -> dict[str, Call]:
        arguments = *inputs[:4], SOFTMAX_SCALE, *inputs.indexer
        calls: dict[str, Call] = {
            "pytorch": lambda: pytorch_indexer_loss.sparse_gradients(*arguments)
        }
        if inputs.q.device.type == "npu" and self.npu_peer_name:
            calls[self.npu_peer_name] = self.npu_peer(inputs)
        return calls

    @property
    def npu_peer_name(self) -> str | None:
        takes = torch_npu.indexer_loss_takes(self.heads, self.dim, self.index_heads, self.topk)
        return torch_npu.INDEXER_LOSS if takes else None

    def npu_peer(self, inputs: Inputs) -> Call:
        return torch_npu.indexer_loss(*inputs[:3], SOFTMAX_SCALE, inputs.indexer)


def _deterministically(function: Callable[[], object]) -> Call:
    def call() -> object:
        before = torch.get_deterministic_debug_mode()
        torch.set_deterministic_debug_mode("error")
        try:
            return function()
        finally:
            torch.set_deterministic_debug_mode(before)

    return call
