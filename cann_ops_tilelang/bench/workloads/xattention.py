"""XAttention's estimate and block-sparse attention as benchmark workloads."""

import dataclasses
import functools
import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from cann_ops_tilelang import block_sparse_attention, xattn_estimate
from cann_ops_tilelang._sizes import ceil_div
from cann_ops_tilelang._torch.arguments import (
    require_integers,
    require_number,
    require_one_of,
    require_range,
)
from cann_ops_tilelang.attention.xattention import contract
from cann_ops_tilelang.bench.peers.dense import on_each_backend
from cann_ops_tilelang.bench.workload import Call, Untuned

Inputs = tuple[Tensor, ...]


@dataclass(frozen=True)
class _Prompt(Untuned):
    """One causal prompt in BF16."""

    tokens: int
    heads: int = 32
    key_heads: int = 32
    dim: int = 128
    block_size: int = 128

    def __post_init__(self) -> None:
        sizes = {field.name: getattr(self, field.name) for field in dataclasses.fields(_Prompt)}
        require_integers(**sizes)
        require_range("tokens", self.tokens, 1, contract.MAX_LENGTH)
        require_range("heads", self.heads, 1, contract.MAX_TOKENS // self.tokens)
        if self.key_heads < 1 or self.heads % self.key_heads:
            raise ValueError(f"key_heads must divide heads ({self.heads}), got {self.key_heads}")
        require_one_of("dim", self.dim, contract.HEAD_DIMS)
        require_one_of("block_size", self.block_size, contract.BLOCK_SIZES)

    @property
    def _blocks(self) -> int:
        return ceil_div(self.tokens, self.block_size)

    def _states(self, device: torch.device, *head_counts: int) -> Inputs:
        rng = torch.Generator(device).manual_seed(0)
        normal = functools.partial(torch.randn, generator=rng, device=device, dtype=torch.bfloat16)
        return tuple(normal(1, heads, self.tokens, self.dim) for heads in head_counts)


@dataclass(frozen=True)
class Estimate(_Prompt):
    stride: int = 8

    def __post_init__(self) -> None:
        super().__post_init__()
        require_integers(stride=self.stride)
        require_one_of("stride", self.stride, contract.STRIDES)

    def inputs(self, device: torch.device) -> Inputs:
        return self._states(device, self.heads, self.key_heads)

    def flops(self) -> int:
        """Those of the visible strided scores."""
        rows = ceil_div(self.tokens, self.stride)
        return self.heads * rows * (rows + 1) * self.stride * self.dim

    def bytes(self) -> int:
        states = 2 * (self.heads + self.key_heads) * self.tokens * self.dim
        return states + 5 * self.heads * self._blocks**2

    def call(self, inputs: Inputs) -> Call:
        q, k = inputs
        return lambda: xattn_estimate(q, k, self.block_size, self.stride)

    def others(self, inputs: Inputs) -> dict[str, Call]:
        q, k = inputs
        return {"pytorch": lambda: _estimate_in_pytorch(q, k, self.block_size, self.stride)}


@dataclass(frozen=True)
class BlockSparse(_Prompt):
    """Each row keeps block 0, its diagonal, and random others up to `density` of what it sees."""

    density: float = 0.25

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 <= require_number("density", self.density) <= 1:
            raise ValueError(f"density must be from 0 to 1, got {self.density}")

    def _kept(self, device: torch.device) -> Tensor:
        visible = torch.arange(1, self._blocks + 1, device=device)
        return (visible * self.density).round().long().clamp(min=visible.clamp(max=2))

    def inputs(self, device: torch.device) -> Inputs:
        rng = torch.Generator(device).manual_seed(1)
        shape = 1, self.heads, self._blocks, self._blocks
        priority = torch.rand(shape, generator=rng, device=device).add_(1).tril_()
        priority[..., 0] = 3
        priority.diagonal(0, 2, 3).fill_(3)
        mask = priority.argsort(descending=True).argsort() < self._kept(device)[:, None]
        return *self._states(device, self.heads, self.key_heads, self.key_heads), mask

    def flops(self) -> int:
        """Those of the visible scores in kept blocks, and of weighing their values."""
        starts = torch.arange(0, self.tokens, self.block_size)
        rows = (self.tokens - starts).clamp(max=self.block_size)
        whole_blocks = self._kept(torch.device("cpu")) - 1
        scores = rows * whole_blocks * self.block_size + rows * (rows + 1) // 2
        return 4 * self.dim * self.heads * int(scores.sum())

    def bytes(self) -> int:
        states = 4 * (self.heads + self.key_heads) * self.tokens * self.dim
        return states + self.heads * self._blocks**2

    def call(self, inputs: Inputs) -> Call:
        q, k, v, mask = inputs
        return lambda: block_sparse_attention(q, k, v, mask, self.block_size)

    def others(self, inputs: Inputs) -> dict[str, Call]:
        """Dense causal attention, by the back end that PyTorch picks and by each of its fastest."""
        q, k, v, _ = inputs
        grouped = self.heads != self.key_heads
        dense = functools.partial(
            scaled_dot_product_attention, q, k, v, is_causal=True, enable_gqa=grouped
        )
        named = on_each_backend(dense, q, k, v, causal=True)
        return {"pytorch": dense} | {f"pytorch ({name})": call for name, call in named.items()}


def _estimate_in_pytorch(q: Tensor, k: Tensor, block_size: int, stride: int) -> Tensor:
    """The mask at a threshold of 0.9 as one would first write it, with BF16 scores and a sort."""
    size, scale = block_size // stride, 1 / (math.sqrt(q.shape[3]) * stride)
    q, k = (pad(x[0], (0, 0, 0, -x.shape[2] % block_size)) for x in (q, k))
    q = q.unflatten(1, (-1, stride)).flip(2).flatten(2).unflatten(0, (len(k), -1))
    k = k.unflatten(1, (-1, stride)).flatten(2)[:, None]
    rows = torch.arange(k.shape[2], device=q.device)

    sums = q.new_zeros(*q.shape[:2], len(rows) // size, len(rows) // size, dtype=torch.float32)
    for top in range(0, len(rows), 512):
        end = top + 512
        scores = (q[:, :, top:end] @ k[:, :, :end].mT).float().mul_(scale)
        shares = scores.masked_fill_(rows[top:end, None] < rows[:end], -math.inf).softmax(-1)
        tiles = shares.unflatten(3, (-1, size)).unflatten(2, (-1, size))
        sums[:, :, top // size : end // size, : end // size] = tiles.sum((3, 5))

    sums = sums.flatten(0, 1)[None]
    forced = torch.eye(sums.shape[3], dtype=torch.bool, device=q.device)
    forced[:, 0] = True
    order = sums.masked_fill(forced, math.inf).argsort(descending=True)
    ranked = sums.gather(3, order)
    joins = ranked.cumsum(3) - ranked < 0.9 * sums.sum(3, keepdim=True)
    return joins.scatter(3, order, joins) | forced
