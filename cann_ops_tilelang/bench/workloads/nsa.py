"""NSA's selected branch, and the whole layer, as benchmark workloads."""

import dataclasses
import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from cann_ops_tilelang import NativeSparseAttention, selected_attention
from cann_ops_tilelang._torch.arguments import require_integers, require_one_of, require_range
from cann_ops_tilelang.attention.nsa import contract
from cann_ops_tilelang.attention.nsa.compression import positions
from cann_ops_tilelang.attention.nsa.contract import BRANCHES, DEFAULTS
from cann_ops_tilelang.attention.nsa.cuda.shapes import Heads
from cann_ops_tilelang.attention.nsa.selected.cuda.plan import Blocks, Shape
from cann_ops_tilelang.attention.nsa.selected.cuda.schedule import (
    first_key_major_position,
    prefers_key_major_backward,
)
from cann_ops_tilelang.bench.workload import Call, Untuned, in_passes, passes_of, require_passes

_ROPE_THETA = 10_000.0
# cuDNN's is the fastest dense attention on Hopper, but PyTorch does not always pick it.
_DENSE_BACKENDS = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]


@dataclass(frozen=True)
class _Batch(Untuned):
    """`sequences` packed sequences of `tokens` each, in BF16."""

    tokens: int
    sequences: int = 1
    heads: int = 32
    kv_heads: int = 8
    dim: int = 128
    block_size: int = DEFAULTS.block_size
    topk: int = DEFAULTS.topk
    passes: str = "forward"

    def __post_init__(self) -> None:
        sizes = dataclasses.asdict(self)
        require_passes(sizes.pop("passes"))
        require_integers(**sizes)
        contract.check_heads("heads", self.heads, "kv_heads", self.kv_heads)
        most = min(contract.MAX_TOKENS, contract.MAX_ROWS // self.heads)
        require_range("tokens", self.tokens, 1, most)
        require_range("sequences", self.sequences, 1, most // self.tokens)
        require_one_of("dim", self.dim, contract.HEAD_DIMS)
        require_one_of("block_size", self.block_size, contract.BLOCK_SIZES)
        forced = DEFAULTS.init_blocks + DEFAULTS.local_blocks
        require_range("topk", self.topk, forced, contract.MAX_TOPK)

    @property
    def _all_tokens(self) -> int:
        return self.sequences * self.tokens

    def _cu_seqlens(self, device: torch.device) -> Tensor:
        return torch.arange(self.sequences + 1, dtype=torch.int32, device=device) * self.tokens

    def _selected_keys(self) -> Tensor:
        """For each position."""
        position = torch.arange(self.tokens)
        whole = (position // self.block_size).clamp(max=self.topk - 1)
        return whole * self.block_size + position % self.block_size + 1

    def _attention_flops(self, keys: Tensor) -> int:
        """Two GEMMs forward and five backward."""
        gemm = 2 * self.dim * self.heads * self.sequences * int(keys.sum())
        return gemm * in_passes(self.passes, 2, 5)

    def _dense(self, *qkv: Tensor) -> Tensor:
        q, k, v = (x.unflatten(0, (self.sequences, -1)).transpose(1, 2) for x in qkv)
        with sdpa_kernel(_DENSE_BACKENDS, set_priority=True):
            out = scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return out.transpose(1, 2).flatten(0, 1)

    def configuration(self, device: torch.device) -> Mapping[str, int]:
        if device.type != "cuda":
            return {}
        heads = Heads(self.kv_heads, self.heads // self.kv_heads, self.dim, "bfloat16")
        blocks = Blocks(self.block_size, self.topk)
        shape = Shape(heads, blocks, self._all_tokens, self._all_tokens, self.sequences)
        return {
            "key_major_forward": int(first_key_major_position(shape) is not None),
            "key_major_backward": int(prefers_key_major_backward(shape)),
        }


class SelectedInputs(NamedTuple):
    qkv: tuple[Tensor, Tensor, Tensor]
    block_indices: Tensor
    cu_seqlens: Tensor
    grad: Tensor


@dataclass(frozen=True)
class Selected(_Batch):
    """Each token keeps the first block, its own, the one before, and random others."""

    def inputs(self, device: torch.device) -> SelectedInputs:
        rng = torch.Generator(device).manual_seed(0)
        normal = functools.partial(torch.randn, generator=rng, device=device, dtype=torch.bfloat16)
        q, k, v, grad = (
            normal(self._all_tokens, heads, self.dim)
            for heads in (self.heads, self.kv_heads, self.kv_heads, self.heads)
        )
        block = torch.arange(max(self.tokens // self.block_size + 1, self.topk), device=device)
        rows = torch.arange(self.kv_heads * self._all_tokens, device=device)
        listed = []
        for own in (rows[:, None] % self.tokens // self.block_size).split(2**26 // len(block)):
            priority = torch.rand(len(own), len(block), generator=rng, device=device)
            priority.masked_fill_((block == 0) | (own - block < 2), 2).masked_fill_(block > own, -1)
            best, picks = priority.topk(self.topk)
            listed.append(picks.masked_fill_(best < 0, -1).int())
        block_indices = torch.cat(listed).unflatten(0, (self.kv_heads, -1))
        qkv = q.requires_grad_(), k.requires_grad_(), v.requires_grad_()
        return SelectedInputs(qkv, block_indices, self._cu_seqlens(device), grad)

    def flops(self) -> int:
        return self._attention_flops(self._selected_keys())

    def bytes(self) -> int:
        states, indices = 4 * (self.heads + self.kv_heads) * self.dim, 4 * self.kv_heads * self.topk
        return self._all_tokens * in_passes(self.passes, states + indices, 2 * states + indices)

    def call(self, inputs: SelectedInputs, schedule: str = "auto") -> Call:
        arguments = *inputs.qkv, inputs.block_indices, self.block_size, inputs.cu_seqlens
        forward = functools.partial(selected_attention, *arguments, schedule=schedule)
        return passes_of(forward, self.passes, inputs.qkv, inputs.grad)

    def others(self, inputs: SelectedInputs) -> dict[str, Call]:
        dense = passes_of(lambda: self._dense(*inputs.qkv), self.passes, inputs.qkv, inputs.grad)
        schedules = ("nsa", "fsa") if inputs.grad.is_cuda else ()
        return {name: self.call(inputs, name) for name in schedules} | {"pytorch (dense)": dense}


class LayerInputs(NamedTuple):
    layer: NativeSparseAttention
    x: Tensor
    cu_seqlens: Tensor
    grad: Tensor


@dataclass(frozen=True)
class Layer(_Batch):
    """With RoPE, run eagerly. Its dense rival has the same projections and RoPE."""

    hidden: int = 4096

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range("hidden", self.hidden, 1, 2**16)

    def new_layer(self, rng: torch.Generator) -> NativeSparseAttention:
        layer = NativeSparseAttention(
            *(self.hidden, self.heads, self.kv_heads, self.dim),
            rope_theta=_ROPE_THETA,
            block_size=self.block_size,
            topk=self.topk,
            device=rng.device,
            dtype=torch.bfloat16,
        )
        for parameter in layer.parameters():
            torch.nn.init.normal_(parameter, std=parameter.shape[1] ** -0.5, generator=rng)
        return layer

    def inputs(self, device: torch.device) -> LayerInputs:
        rng = torch.Generator(device).manual_seed(0)
        layer = self.new_layer(rng)
        normal = functools.partial(torch.randn, generator=rng, device=device, dtype=torch.bfloat16)
        x, grad = normal(self._all_tokens, self.hidden), normal(self._all_tokens, self.hidden)
        return LayerInputs(layer, x.requires_grad_(), self._cu_seqlens(device), grad)

    def weights(self) -> tuple[int, int]:
        """Those of the projections, and those of the compression."""
        outputs = 2 * (self.heads + self.kv_heads) * self.dim + BRANCHES * self.heads
        return self.hidden * outputs, 2 * self.kv_heads * DEFAULTS.kernel_size * self.dim**2

    def _entries_seen(self) -> Tensor:
        after_first = torch.arange(1, self.tokens + 1) - DEFAULTS.kernel_size
        return (after_first // DEFAULTS.kernel_stride + 1).clamp(min=0)

    def keys_seen(self) -> Tensor:
        """For each position, in all three branches."""
        window = torch.arange(1, self.tokens + 1).clamp(max=DEFAULTS.window_size + 1)
        return self._entries_seen() + self._selected_keys() + window

    def flops(self) -> int:
        """Those of the three branches, the projections and the compression."""
        entries, keys = self._entries_seen(), self.keys_seen()
        projections, compression = self.weights()
        linear = self.sequences * (self.tokens * projections + int(entries[-1]) * compression)
        return self._attention_flops(keys) + 2 * linear * in_passes(self.passes, 1, 2)

    def bytes(self) -> int:
        weights, states = sum(self.weights()), self._all_tokens * self.hidden
        return 2 * in_passes(self.passes, weights + 2 * states, 2 * weights + 3 * states)

    def call(self, inputs: LayerInputs, schedule: str = "auto") -> Call:
        def forward() -> Tensor:
            inputs.layer.schedule = schedule
            return inputs.layer(inputs.x, inputs.cu_seqlens)

        return passes_of(forward, self.passes, [inputs.x, *inputs.layer.parameters()], inputs.grad)

    def others(self, inputs: LayerInputs) -> dict[str, Call]:
        layer, x = inputs.layer, inputs.x
        projections = layer.q_proj, layer.k_proj, layer.v_proj
        position = torch.arange(len(x), dtype=torch.int32, device=x.device) % self.tokens

        def forward() -> Tensor:
            q, k, v = (each(x).unflatten(1, (-1, self.dim)) for each in projections)
            rotated = (positions.rotate(each, position, _ROPE_THETA) for each in (q, k))
            return layer.o_proj(self._dense(*rotated, v).flatten(1))

        leaves = [x, layer.o_proj.weight, *(each.weight for each in projections)]
        dense = passes_of(forward, self.passes, leaves, inputs.grad)
        schedules = ("nsa", "fsa") if x.is_cuda else ()
        return {name: self.call(inputs, name) for name in schedules} | {"pytorch (dense)": dense}
