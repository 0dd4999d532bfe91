"""Runs the selected branch, on either schedule. The tensors' device must be current."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from cann_ops_tilelang.attention.nsa.contract import Bounds
from cann_ops_tilelang.attention.nsa.cuda.kernels import Gpu
from cann_ops_tilelang.attention.nsa.cuda.plan import Chunking, Shape, make_chunking
from cann_ops_tilelang.attention.nsa.cuda.schedule import prefers_key_major

# The query-major kernels' arguments for a band, which they ignore when they are built for blocks.
_NO_BAND = 0, 0, 0


class Backward(NamedTuple):
    """What every gradient kernel reads, in their order."""

    q: Tensor
    k: Tensor
    v: Tensor
    grad_out: Tensor
    lse: Tensor
    delta: Tensor


def attend(
    gpu: Gpu,
    shape: Shape,
    schedule: str,
    qkv: tuple[Tensor, Tensor, Tensor],
    block_indices: Tensor,
    bounds: Bounds,
    scale: float,
    out: Tensor,
    lse: Tensor,
) -> None:
    key_major = _is_key_major(schedule, shape, backward=False)
    # On either schedule, the blocks that neighbours share are visited query-major.
    first_lse = torch.empty_like(lse) if key_major else lse
    listed = block_indices, int(key_major), *_NO_BAND
    gpu.kernels["blocks_forward"](*qkv, *bounds, *listed, scale, out, first_lse)
    if not key_major:
        return
    chunking = make_chunking(shape, gpu.sms, partials=True, sums=False)
    slots, group = chunking.partial_slots, shape.heads.group
    partials = out.new_empty(slots, group * shape.heads.dim), lse.new_empty(slots, group)
    router = _Router(gpu, shape, chunking, block_indices, bounds, skip_shared=True)
    for heads in _ranges(shape.heads.kv, chunking.heads):
        for tokens in _ranges(shape.tokens, chunking.tokens):
            gpu.kernels["partial_forward"](*qkv, scale, *router.route(heads, tokens), *partials)
            gpu.kernels["merge_outputs"](
                router.routes, *partials, first_lse, *heads, *tokens, out, lse
            )


def differentiate(
    gpu: Gpu,
    shape: Shape,
    schedule: str,
    inputs: Backward,
    block_indices: Tensor,
    cu_seqlens: Tensor,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """The keys' gradients are always key-major. The schedule is that of the queries'."""
    grad_q, grad_k, grad_v = map(torch.empty_like, inputs[:3])
    key_major = _is_key_major(schedule, shape, backward=True)
    if not key_major:
        gpu.kernels["blocks_query_gradient"](
            *inputs, cu_seqlens, block_indices, *_NO_BAND, scale, grad_q
        )

    chunking = make_chunking(shape, gpu.sms, partials=key_major, sums=True)
    partials = grad_q.new_empty(chunking.partial_slots, shape.heads.group * shape.heads.dim)
    sums = inputs.lse.new_empty(2, shape.tokens, chunking.heads, shape.heads.dim)
    router = _Router(gpu, shape, chunking, block_indices, Bounds.of(cu_seqlens), skip_shared=False)
    flags = int(torch.are_deterministic_algorithms_enabled()), int(key_major)
    for heads in _ranges(shape.heads.kv, chunking.heads):
        sums.zero_()
        for tokens in _ranges(shape.tokens, chunking.tokens):
            chunk = router.route(heads, tokens)
            gpu.kernels["blocks_key_gradients"](*inputs, scale, *chunk, *flags, partials, sums)
            if key_major:
                gpu.kernels["merge_gradients"](
                    router.routes, partials, None, None, *heads, *tokens, grad_q, None
                )
        gpu.kernels["narrow_sums"](sums, *heads, grad_k, grad_v)
    return grad_q, grad_k, grad_v


class _Router:
    def __init__(
        self,
        gpu: Gpu,
        shape: Shape,
        chunking: Chunking,
        block_indices: Tensor,
        bounds: Bounds,
        skip_shared: bool,
    ) -> None:
        self._kernel = gpu.kernels["route"]
        self._inputs = block_indices, *bounds, shape.key_rows, int(skip_shared)
        self._lists = block_indices.new_empty(
            chunking.heads * chunking.head_tiles + 1, chunking.list_words
        )
        queue = block_indices.new_empty(chunking.pieces, 4)
        self.routes = block_indices.new_empty(chunking.heads * chunking.tokens, shape.blocks.slots)
        self._storage = chunking.piece_tokens, chunking.head_tiles, self._lists, queue, self.routes

    def route(self, heads: tuple[int, int], tokens: tuple[int, int]) -> tuple[int | Tensor, ...]:
        """Route a chunk, and return it as the key-major kernels take it."""
        self._lists.zero_()
        self._kernel(*self._inputs, *heads, *tokens, *self._storage)
        return heads[0], *tokens, *self._storage


def _is_key_major(schedule: str, shape: Shape, *, backward: bool) -> bool:
    return prefers_key_major(shape, backward=backward) if schedule == "auto" else schedule == "fsa"


def _ranges(total: int, step: int) -> Iterator[tuple[int, int]]:
    """The first index and the count of each."""
    return ((first, min(step, total - first)) for first in range(0, total, step))
