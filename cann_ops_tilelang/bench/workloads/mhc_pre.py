"""`mhc_pre` and `mhc_post_pre`, each with its norm, as benchmark workloads."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from cann_ops_tilelang import mhc_post_pre, mhc_pre
from cann_ops_tilelang._torch.arguments import require_flags, require_one_of
from cann_ops_tilelang.bench import timing
from cann_ops_tilelang.bench.peers import mhc, torch_npu
from cann_ops_tilelang.bench.workload import Call, Untuned, in_passes, passes_of, replayed
from cann_ops_tilelang.bench.workloads.mhc import Post, post_in_pytorch

Forward = Callable[..., mhc.Results]


class Inputs(NamedTuple):
    activations: tuple[Tensor, ...]  # the streams, or all of `mhc_post`'s arguments
    parameters: mhc.Parameters
    grads: tuple[Tensor, ...]  # those of every result but `pre`, which a layer does not use


@dataclass(frozen=True)
class Pre(Untuned):
    """The streams and the norm's weight are BF16, and the other parameters FP32."""

    tokens: int
    channels: int
    streams: int = 4
    passes: str = "forward"
    graph: bool = False

    after_post: ClassVar = False

    def __post_init__(self) -> None:
        self._post(self.passes)  # It checks the fields.
        require_flags(graph=self.graph)
        if self.graph:
            require_one_of("passes, with graph,", self.passes, ["forward"])

    def _post(self, passes: str) -> Post:
        return Post(self.tokens, self.channels, self.streams, passes=passes)

    @property
    def _logits(self) -> int:
        return self.streams * (self.streams + 2)

    def inputs(self, device: torch.device) -> Inputs:
        of_post, grad_residual = self._post("forward").inputs(device)
        x, residual, post, comb = of_post
        rng, width = torch.Generator(device).manual_seed(1), self.streams * self.channels
        normal = functools.partial(torch.randn, generator=rng, device=device)
        parameters = mhc.Parameters(
            weight=normal(self._logits, width) * width**-0.5,
            scale=1 + normal(3) / 8,
            bias=normal(self._logits),
            norm_weight=(1 + normal(self.channels) / 8).bfloat16(),
        )
        grads = tuple(normal(like.shape, dtype=like.dtype) for like in (x, post, comb))
        if self.after_post:
            return Inputs(of_post, parameters, (grad_residual, *grads))
        return Inputs((residual,), parameters, grads)

    def flops(self) -> int:
        """The projection, the mean square and the streams' sum, and twice that backward."""
        forward = 2 * self.tokens * (self._logits + 2) * self.streams * self.channels
        of_post = self._post(self.passes).flops() * self.after_post
        return in_passes(self.passes, forward, 2 * forward) + of_post

    def bytes(self) -> int:
        n, row = self.streams, 2 * self.channels
        streams, others = self.tokens * n * row, self.tokens * (row + 4 * n * (n + 1))
        parameters = 4 * (self._logits * (n * self.channels + 1) + 3) + row
        read = streams + others * self.after_post + parameters
        written = others + streams * self.after_post
        return in_passes(self.passes, read + written, 2 * read + written)

    def _timed(
        self,
        forward: Forward,
        inputs: Inputs,
        parameters: Sequence[Tensor] | None = None,
    ) -> Call:
        """`forward` takes a tuple of activations and a list of parameters."""
        activations, parameters = (
            [tensor.detach().requires_grad_() for tensor in tensors]
            for tensors in (inputs.activations, parameters or inputs.parameters)
        )
        run = functools.partial(forward, tuple(activations), parameters)
        call = passes_of(run, self.passes, activations + parameters, inputs.grads)
        return replayed(call, self.graph, activations[0].device)

    def call(self, inputs: Inputs) -> Call:
        op: Callable[..., Any] = mhc_post_pre if self.after_post else mhc_pre

        def forward(activations: mhc.Results, parameters: list[Tensor]) -> mhc.Results:
            return op(*activations, *parameters[:3], norm_weight=parameters[3])[:-1]

        return self._timed(forward, inputs)

    def _in_two_steps(self, post: Callable[..., Tensor], pre: Forward) -> Forward:
        def forward(activations: mhc.Results, parameters: list[Tensor]) -> mhc.Results:
            if not self.after_post:
                return pre(*activations, parameters)
            residual = post(*activations)
            return residual, *pre(residual, parameters)

        return forward

    def others(self, inputs: Inputs) -> dict[str, Call]:
        calls = {
            "pytorch": self._timed(self._in_two_steps(post_in_pytorch, mhc.in_pytorch), inputs)
        }
        residual = inputs.activations[1 if self.after_post else 0]
        if self.passes == "forward" and (vllm := mhc.vllm_for(residual)):
            if self.after_post:
                routes = mhc.vllm_post_pre, mhc.vllm_post_then_pre
                peers = [functools.partial(route, vllm, *inputs[:2]) for route in routes]
            else:
                peers = [functools.partial(mhc.vllm_pre, vllm, residual, inputs.parameters)]
            replays = [replayed(peer, self.graph, residual.device) for peer in peers]
            calls["vllm"] = timing.fastest(replays, residual.device)
        if self.passes == "backward" and (liger := mhc.liger_for(residual)):
            converted = liger.converted(inputs.parameters)
            calls["liger"] = self._timed(
                self._in_two_steps(liger.post, liger.pre), inputs, converted
            )
        if residual.device.type == "npu" and self.npu_peer_name:
            calls[self.npu_peer_name] = self.npu_peer(inputs)
        return calls

    @property
    def npu_peer_name(self) -> str | None:
        """Its manual offers it only for inference."""
        alone = self.passes == "forward" and not self.after_post
        takes = torch_npu.mhc_pre_takes(self.streams, self.channels)
        return torch_npu.MHC_PRE if alone and takes else None

    def npu_peer(self, inputs: Inputs) -> Call:
        return torch_npu.mhc_pre(inputs.activations[0].detach(), *inputs.parameters)


@dataclass(frozen=True)
class PostPre(Pre):
    after_post: ClassVar = True
