"""FP8 quantisation as a benchmark workload."""

from dataclasses import dataclass

import torch
from torch import Tensor

from cann_ops_tilelang import quantize_fp8
from cann_ops_tilelang._torch.arguments import (
    require_flags,
    require_integers,
    require_one_of,
    require_range,
)
from cann_ops_tilelang.attention.hisa import contract
from cann_ops_tilelang.bench.peers.pytorch_quantize import in_pytorch
from cann_ops_tilelang.bench.workload import Call, Untuned, replayed


@dataclass(frozen=True)
class Quantize(Untuned):
    """The indexer's BF16 queries, [tokens, heads, dim]."""

    tokens: int
    heads: int = 64
    dim: int = 128
    power_of_two: bool = False
    graph: bool = False

    def __post_init__(self) -> None:
        require_integers(tokens=self.tokens, heads=self.heads, dim=self.dim)
        require_flags(power_of_two=self.power_of_two, graph=self.graph)
        require_range("tokens", self.tokens, 1, contract.MAX_KEYS)
        require_range("heads", self.heads, 1, contract.MAX_HEADS)
        require_one_of("dim", self.dim, contract.HEAD_DIMS)

    def inputs(self, device: torch.device) -> Tensor:
        x = torch.empty(self.tokens, self.heads, self.dim, dtype=torch.bfloat16, device=device)
        return x.normal_(generator=torch.Generator(device).manual_seed(0))

    def flops(self) -> int:
        """A comparison and a division for each element."""
        return 2 * self.tokens * self.heads * self.dim

    def bytes(self) -> int:
        return self.tokens * self.heads * (3 * self.dim + 4)

    def call(self, x: Tensor) -> Call:
        return replayed(
            lambda: quantize_fp8(x, power_of_two=self.power_of_two), self.graph, x.device
        )

    def others(self, x: Tensor) -> dict[str, Call]:
        return {"pytorch": replayed(lambda: in_pytorch(x, self.power_of_two), self.graph, x.device)}
