"""`compress_kv` as a benchmark workload."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from cann_ops_tilelang import compress_kv
from cann_ops_tilelang._torch.arguments import require_flags, require_integers, require_range
from cann_ops_tilelang.attention.compressor import contract
from cann_ops_tilelang.bench.workload import Call, Untuned, in_passes, passes_of, require_passes


class Inputs(NamedTuple):
    values: Tensor
    gates: Tensor
    bias: Tensor
    grad_entries: Tensor


@dataclass(frozen=True)
class Compress(Untuned):
    """The values and the gates are BF16, and the bias FP32. Every group is complete."""

    tokens: int
    sequences: int = 1
    ratio: int = 4
    dim: int = 512
    overlap: bool = True
    passes: str = "forward"

    def __post_init__(self) -> None:
        require_integers(
            tokens=self.tokens, sequences=self.sequences, ratio=self.ratio, dim=self.dim
        )
        require_flags(overlap=self.overlap)
        require_passes(self.passes)
        require_range("ratio", self.ratio, contract.MIN_RATIO, contract.MAX_RATIO)
        require_range("dim", self.dim, 1, contract.MAX_WIDTH // (1 + self.overlap))
        require_range("sequences", self.sequences, 1, contract.MAX_SEQUENCES)
        require_range("tokens", self.tokens, 1, contract.MAX_TOKENS // self.sequences)
        if self.tokens % self.ratio:
            raise ValueError(f"tokens must be a multiple of ratio {self.ratio}, got {self.tokens}")

    @property
    def _rows(self) -> int:
        return self.sequences * self.tokens

    @property
    def _width(self) -> int:
        return self.dim * (1 + self.overlap)

    def inputs(self, device: torch.device) -> Inputs:
        rng = torch.Generator(device).manual_seed(0)
        normal = functools.partial(torch.randn, generator=rng, device=device)
        values, gates = (normal(self._rows, self._width, dtype=torch.bfloat16) for _ in range(2))
        grad_entries = normal(self._rows // self.ratio, self.dim, dtype=torch.bfloat16)
        return Inputs(values, gates, normal(self.ratio, self._width), grad_entries)

    def flops(self) -> int:
        """For each term the bias, the softmax and a multiply-add, and four more backward."""
        terms = self._rows * self._width
        return in_passes(self.passes, 7 * terms, 11 * terms)

    def bytes(self) -> int:
        inputs = 4 * (self._rows + self.ratio) * self._width
        entries = 2 * (self._rows // self.ratio) * self.dim
        return in_passes(self.passes, inputs + entries, 2 * inputs + entries)

    def _timed(self, forward: Callable[..., Tensor], inputs: Inputs) -> Call:
        leaves = [tensor.detach().requires_grad_() for tensor in inputs[:3]]
        run = functools.partial(forward, *leaves)
        return passes_of(run, self.passes, leaves, inputs.grad_entries)

    def call(self, inputs: Inputs) -> Call:
        offsets = torch.arange(0, self._rows + 1, self.tokens).int().to(inputs.values.device)

        def forward(values: Tensor, gates: Tensor, bias: Tensor) -> Tensor:
            entries, _ = compress_kv(
                values, gates, offsets, self.ratio, bias=bias, overlap=self.overlap
            )
            return entries

        return self._timed(forward, inputs)

    def others(self, inputs: Inputs) -> dict[str, Call]:
        return {"pytorch": self._timed(self._in_pytorch, inputs)}

    def _in_pytorch(self, values: Tensor, gates: Tensor, bias: Tensor) -> Tensor:
        """It knows that the sequences have one length, and so needs no offsets."""
        by_group = self.sequences, -1, self.ratio, self._width
        terms, logits = values.view(by_group), gates.view(by_group) + bias
        if self.overlap:
            terms, logits = _overlapped(terms, 0), _overlapped(logits, -torch.inf)
        return (logits.softmax(2).to(terms.dtype) * terms).sum(2).flatten(0, 1)


def _overlapped(by_group: Tensor, missing: float) -> Tensor:
    for_next, own = by_group.chunk(2, 3)
    return torch.cat((pad(for_next[:, :-1], (0, 0, 0, 0, 1, 0), value=missing), own), 2)
