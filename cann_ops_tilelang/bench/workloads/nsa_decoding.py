"""A decoding step of the NSA layer as a benchmark workload."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from cann_ops_tilelang import NativeSparseAttention
from cann_ops_tilelang._sizes import chunks
from cann_ops_tilelang._torch.arguments import require_flags, require_range
from cann_ops_tilelang.attention.nsa import NSACache, contract
from cann_ops_tilelang.attention.nsa.contract import DEFAULTS
from cann_ops_tilelang.bench.peers.dense import on_each_backend
from cann_ops_tilelang.bench.workload import Call, Untuned, replayed
from cann_ops_tilelang.bench.workloads.nsa import Layer

_PREFILL_TOKENS = 65_536


class Inputs(NamedTuple):
    layer: NativeSparseAttention
    x: Tensor
    cu_seqlens: Tensor
    cache: NSACache


@dataclass(frozen=True)
class Decoding(Untuned):
    """Each of `sequences` gets the last of its `tokens`. A call then takes it back, in a launch."""

    tokens: int
    sequences: int = 1
    heads: int = 32
    kv_heads: int = 8
    dim: int = 128
    block_size: int = DEFAULTS.block_size
    topk: int = DEFAULTS.topk
    hidden: int = 4096
    graph: bool = True

    def __post_init__(self) -> None:
        require_flags(graph=self.graph)
        whole = self._whole
        most = contract.MAX_TOKENS // (whole.tokens + -whole.tokens % DEFAULTS.kernel_stride)
        require_range("sequences", self.sequences, 1, min(most, contract.MAX_SEQUENCES))

    @property
    def _whole(self) -> Layer:
        """The same layer on all the tokens. It checks the sizes."""
        return Layer(**{name: size for name, size in vars(self).items() if name != "graph"})

    def inputs(self, device: torch.device) -> Inputs:
        rng = torch.Generator(device).manual_seed(0)
        normal = functools.partial(torch.randn, generator=rng, device=device, dtype=torch.bfloat16)
        layer = self._whole.new_layer(rng)
        cache = layer.new_cache(self.sequences, self.tokens)
        one_each = torch.arange(self.sequences + 1, dtype=torch.int32, device=device)
        for _, count in chunks(self.tokens - 1, max(_PREFILL_TOKENS // self.sequences, 1)):
            layer(normal(self.sequences * count, self.hidden), one_each * count, cache)
        return Inputs(layer, normal(self.sequences, self.hidden), one_each, cache)

    def flops(self) -> int:
        """Those of the three branches and the projections."""
        attention = 2 * self.heads * self.dim * int(self._whole.keys_seen()[-1])
        return 2 * self.sequences * (attention + self._whole.weights()[0])

    def bytes(self) -> int:
        """The projections' weights, and the keys and values that the branches read."""
        rows = self.sequences * self.kv_heads * int(self._whole.keys_seen()[-1])
        return 2 * (self._whole.weights()[0] + 2 * rows * self.dim)

    def call(self, inputs: Inputs) -> Call:
        layer, x, cu_seqlens, cache = inputs

        def step() -> Tensor:
            out = layer(x, cu_seqlens, cache)
            cache.lengths.sub_(1)
            return out

        return replayed(step, self.graph, x.device)

    def others(self, inputs: Inputs) -> dict[str, Call]:
        """Dense attention with the same projections. It has no RoPE, and writes no cache."""
        layer, x, *_ = inputs
        k, v = x.new_empty(2, self.sequences, self.kv_heads, self.tokens, self.dim).normal_()

        # A group's heads stand as so many queries.
        grouped = self.sequences, self.kv_heads, self.heads // self.kv_heads, self.dim

        @torch.no_grad()
        def step() -> Tensor:
            q, *_ = (each(x) for each in (layer.q_proj, layer.k_proj, layer.v_proj))
            return layer.o_proj(scaled_dot_product_attention(q.view(grouped), k, v).flatten(1))

        named = on_each_backend(step, x.new_empty(grouped), k, v, causal=False)
        steps = {"dense": step} | {f"dense, {name}": call for name, call in named.items()}
        return {
            f"pytorch ({name})": replayed(call, self.graph, x.device)
            for name, call in steps.items()
        }
