"""mHC post as a benchmark workload."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from cann_ops_tilelang import mhc_post
from cann_ops_tilelang._torch.arguments import require_integers, require_range
from cann_ops_tilelang.bench.workload import Call, Untuned, passes_of
from cann_ops_tilelang.mhc.post import contract

_PASSES = ("forward", "backward")


class Inputs(NamedTuple):
    arguments: tuple[Tensor, ...]
    grad_out: Tensor


@dataclass(frozen=True)
class Post(Untuned):
    tokens: int
    channels: int
    streams: int = 4
    identity: bool = False  # `comb=None`
    passes: str = "forward"

    def __post_init__(self) -> None:
        require_integers(tokens=self.tokens, channels=self.channels, streams=self.streams)
        require_range("tokens", self.tokens, 1, contract.MAX_TOKENS)
        require_range("channels", self.channels, 1, contract.MAX_CHANNELS)
        require_range("streams", self.streams, 1, contract.MAX_STREAMS)
        if not isinstance(self.identity, bool):
            raise TypeError(f"identity must be true or false, got {self.identity!r}")
        if self.passes not in _PASSES:
            raise ValueError(f"passes must be 'forward' or 'backward', got {self.passes!r}")

    @property
    def _weighted_rows(self) -> int:
        return 1 if self.identity else 1 + self.streams

    def inputs(self, device: torch.device) -> Inputs:
        rng = torch.Generator(device).manual_seed(0)
        normal = functools.partial(torch.randn, self.tokens, generator=rng, device=device)
        x = normal(self.channels, dtype=torch.bfloat16)
        residual, grad_out = (normal(self.streams, self.channels, dtype=x.dtype) for _ in range(2))
        post = 2 * normal(self.streams).sigmoid()
        comb = () if self.identity else (normal(self.streams, self.streams).softmax(-1),)
        return Inputs((x, residual, post, *comb), grad_out)

    def flops(self) -> int:
        """A multiply and an add for each weight and channel, and twice that backward."""
        forward = 2 * self.tokens * self._weighted_rows * self.streams * self.channels
        return forward if self.passes == "forward" else 2 * forward

    def bytes(self) -> int:
        row, weights = 2 * self.channels, 4 * self._weighted_rows * self.streams
        if self.passes == "forward":
            return self.tokens * ((1 + 2 * self.streams) * row + weights)
        return self.tokens * ((self.streams + 2 * self._weighted_rows) * row + 2 * weights)

    def call(self, inputs: Inputs) -> Call:
        return self._timed(mhc_post, inputs)

    def others(self, inputs: Inputs) -> dict[str, Call]:
        calls = {"pytorch": self._timed(post_in_pytorch, inputs)}
        if inputs.grad_out.is_cuda:
            # Dynamo stops compiling a function after a few shapes.
            torch.compiler.reset()
            compiled = torch.compile(_fusable, fullgraph=True, dynamic=False)
            calls["pytorch (compiled)"] = self._timed(compiled, inputs)
        return calls | self._tile_kernels(inputs)

    def _timed(self, forward: Callable[..., Tensor], inputs: Inputs) -> Call:
        leaves = [tensor.detach().requires_grad_() for tensor in inputs.arguments]
        return passes_of(lambda: forward(*leaves), self.passes, leaves, inputs.grad_out)

    def _tile_kernels(self, inputs: Inputs) -> dict[str, Call]:
        """The peer has no identity, and is written for four streams and whole tiles."""
        if inputs.grad_out.is_cpu or self.identity or self.streams != 4 or self.channels % 128:
            return {}
        try:
            from tile_kernels.mhc import mhc_post_bwd, mhc_post_fwd
        except ImportError:
            return {}
        x, residual, post, comb = (tensor[None] for tensor in inputs.arguments)
        arguments, grad_out = (x, residual, post[..., None], comb), inputs.grad_out[None]
        if self.passes == "forward":
            return {"tile-kernels": lambda: mhc_post_fwd(*arguments)}
        return {"tile-kernels": lambda: mhc_post_bwd(*arguments, grad_out)}


def post_in_pytorch(
    x: Tensor, residual: Tensor, post: Tensor, comb: Tensor | None = None
) -> Tensor:
    mixed = residual if comb is None else comb.mT @ residual.float()
    return torch.addcmul(mixed, post[..., None], x[:, None]).bfloat16()


def _fusable(x: Tensor, residual: Tensor, post: Tensor, comb: Tensor | None = None) -> Tensor:
    """The same without the matmul, which `torch.compile` would leave to cuBLAS."""
    mixed = residual if comb is None else (comb[..., None] * residual[:, :, None]).sum(1)
    return post_in_pytorch(x, mixed, post)
