"""The dense warm-up of an indexer as a benchmark workload: its loss and gradients."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from cann_ops_tilelang import dense_indexer_loss
from cann_ops_tilelang._torch.arguments import (
    require_flags,
    require_integers,
    require_one_of,
    require_optional_integer,
    require_range,
)
from cann_ops_tilelang.attention.hisa import contract as hisa
from cann_ops_tilelang.attention.indexer_loss.dense import contract
from cann_ops_tilelang.bench.peers import pytorch_dense_indexer_loss
from cann_ops_tilelang.bench.workload import Call, Untuned

_INDEX_DIM = 128


class Inputs(NamedTuple):
    indexer: tuple[Tensor, Tensor, Tensor]  # its `q`, `k` and `weights`
    windows: tuple[Tensor, Tensor]
    teacher: tuple[Tensor, Tensor, float]  # its queries, keys and scale
    lse: Tensor | None


@dataclass(frozen=True)
class DenseLoss(Untuned):
    """Packed causal sequences of `tokens` each. `heads`, `kv_heads` and `dim` are the teacher's."""

    tokens: int
    sequences: int = 1
    heads: int = 128
    kv_heads: int | None = None  # None for latent keys
    dim: int = 576
    index_heads: int = 64
    lse: bool = True

    def __post_init__(self) -> None:
        require_integers(tokens=self.tokens, sequences=self.sequences, heads=self.heads)
        require_integers(dim=self.dim, index_heads=self.index_heads)
        require_optional_integer("kv_heads", self.kv_heads)
        require_flags(lse=self.lse)
        require_range("tokens", self.tokens, 1, hisa.MAX_KEYS)
        require_range("sequences", self.sequences, 1, hisa.MAX_KEYS // self.tokens)
        require_range("heads", self.heads, 1, contract.MAX_TEACHER_HEADS)
        require_range("index_heads", self.index_heads, 1, hisa.MAX_HEADS)
        if self.kv_heads is None:
            require_one_of("dim", self.dim, contract.LATENT_DIMS)
        else:
            divisors = [n for n in range(1, self.heads + 1) if self.heads % n == 0]
            require_one_of("kv_heads", self.kv_heads, divisors)
            require_one_of("dim", self.dim, contract.GROUPED_DIMS)

    def inputs(self, device: torch.device) -> Inputs:
        rng, rows = torch.Generator(device).manual_seed(0), self.sequences * self.tokens

        def normal(*shape: int) -> Tensor:
            return torch.randn(rows, *shape, generator=rng, dtype=torch.bfloat16, device=device)

        q, k = normal(self.index_heads, _INDEX_DIM), normal(_INDEX_DIM)
        weights = normal(self.index_heads).float() * (self.index_heads * _INDEX_DIM) ** -0.5
        indexer = q.requires_grad_(), k.requires_grad_(), weights.requires_grad_()
        ends = torch.arange(1, rows + 1, dtype=torch.int32, device=device)
        starts = (ends - 1) // self.tokens * self.tokens
        teacher_k = normal(self.dim) if self.kv_heads is None else normal(self.kv_heads, self.dim)
        teacher = normal(self.heads, self.dim), teacher_k, self.dim**-0.5
        # What standard normal logits would have, on average.
        lse = ((ends - starts).log() + 0.5)[:, None].repeat(1, self.heads)
        return Inputs(indexer, (starts, ends), teacher, lse if self.lse else None)

    def flops(self) -> int:
        """The target's GEMM, and three of the indexer: for its scores, its queries and its keys."""
        columns = self.heads * self.dim + 3 * self.index_heads * _INDEX_DIM
        return self.sequences * self.tokens * (self.tokens + 1) * columns

    def bytes(self) -> int:
        """The indexer's tensors also have gradients."""
        indexer = 2 * (self.index_heads + 1) * _INDEX_DIM + 4 * self.index_heads
        teacher = 2 * (self.heads + (self.kv_heads or 1)) * self.dim + 4 * self.heads * self.lse
        return self.sequences * self.tokens * (2 * indexer + 8 + teacher)

    def call(self, inputs: Inputs) -> Call:
        indexer, windows, teacher, lse = inputs
        arguments = *indexer, *windows, *teacher
        return lambda: torch.autograd.grad(dense_indexer_loss(*arguments, lse=lse), indexer)

    def others(self, inputs: Inputs) -> dict[str, Call]:
        arguments = inputs.indexer, *inputs.teacher, inputs.lse, self.tokens
        return {"pytorch": lambda: pytorch_dense_indexer_loss.gradients(*arguments)}
