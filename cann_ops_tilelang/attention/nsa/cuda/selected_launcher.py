"""Runs the selected branch, on either schedule."""

import functools
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cann_ops_tilelang._sizes import chunks
from cann_ops_tilelang.attention.nsa.contract import EXTRA_COLUMNS
from cann_ops_tilelang.attention.nsa.cuda.plan import (
    BandArguments,
    Blocks,
    ChunkArguments,
    Heads,
    Limits,
    Shape,
    make_chunking,
)
from cann_ops_tilelang.attention.nsa.cuda.schedule import prefers_key_major

# Built for blocks, the query-major kernels ignore their band.
_NO_BAND = BandArguments()


class Forward(NamedTuple):
    """What every attention kernel reads, in their order."""

    q: Tensor
    k: Tensor
    v: Tensor


class Backward(NamedTuple):
    """What every gradient kernel reads, in their order."""

    q: Tensor
    k: Tensor
    v: Tensor
    grad_out: Tensor
    statistics: Tensor
    delta: Tensor


class SelectedBranch:
    """One pass for one set of shapes, with all that those decide."""

    def __init__(
        self, shape: Shape, schedule: str, backward: bool, sms: int, limits: Limits
    ) -> None:
        self.shape = shape
        self.is_empty = not shape.tokens or not shape.key_rows
        if self.is_empty:
            return
        auto = schedule == "auto"
        self._key_major = prefers_key_major(shape, backward=backward) if auto else schedule == "fsa"
        if backward or self._key_major:
            chunking = make_chunking(shape, sms, limits, self._key_major, backward)
            self._workspace = chunking.workspace
            self._sizes = chunking.piece_tokens, chunking.head_tiles
            self._head_chunks = list(chunks(shape.heads.kv, chunking.heads))
            self._token_chunks = list(chunks(shape.tokens, chunking.tokens))

    def attend(
        self,
        kernels: SimpleNamespace,
        inputs: Forward,
        block_indices: Tensor,
        sequences: Tensor,
        scale: float,
        out: Tensor,
        statistics: Tensor,
    ) -> None:
        # On either schedule, the blocks that neighbours share are visited query-major.
        only_shared = skip_shared = int(self._key_major)
        listed = block_indices, only_shared
        kernels.blocks_forward(*inputs, sequences, *listed, *_NO_BAND, scale, out, statistics)
        if not self._key_major:
            return

        block, lists, partial_statistics, queue, routes, partial_out = self._workspace.allocate(out)
        partials, after_lists = (partial_out, partial_statistics), self._workspace.ends[0]
        for first_head, heads in self._head_chunks:
            for tokens in self._token_chunks:
                chunk = ChunkArguments(first_head, *tokens, *self._sizes, lists, queue, routes)
                kernels.clear(block, after_lists)
                kernels.route(block_indices, sequences, skip_shared, heads, *chunk)
                kernels.partial_forward(*inputs, scale, *chunk, *partials)
                merged = first_head, heads, *tokens, out, statistics
                kernels.merge_outputs(routes, *partials, scale, *merged)

    def differentiate(
        self,
        kernels: SimpleNamespace,
        inputs: Backward,
        block_indices: Tensor,
        sequences: Tensor,
        scale: float,
        grads: tuple[Tensor, Tensor, Tensor],
    ) -> None:
        """The keys' gradients are always key-major. The schedule is that of the queries'."""
        grad_q, grad_k, grad_v = grads
        if not self._key_major:
            kernels.blocks_query_gradient(
                *inputs, sequences, block_indices, *_NO_BAND, scale, grad_q
            )

        block, lists, sums, queue, routes, partials = self._workspace.allocate(grad_q)
        after_lists, after_sums, *_ = self._workspace.ends
        skip_shared = 0
        flags = int(torch.are_deterministic_algorithms_enabled()), int(self._key_major)
        for first_head, heads in self._head_chunks:
            for tokens in self._token_chunks:
                chunk = ChunkArguments(first_head, *tokens, *self._sizes, lists, queue, routes)
                kernels.clear(block, after_lists if chunk.first_token else after_sums)
                kernels.route(block_indices, sequences, skip_shared, heads, *chunk)
                kernels.blocks_key_gradients(*inputs, scale, *chunk, *flags, partials, sums)
                if self._key_major:
                    merged = first_head, heads, *tokens, grad_q, None
                    kernels.merge_gradients(routes, partials, None, scale, *merged)
            kernels.narrow_sums(sums, first_head, heads, grad_k, grad_v)


@functools.lru_cache(maxsize=256)
def plan_branch(
    q_shape: torch.Size,
    k_shape: torch.Size,
    dtype: str,
    table_shape: torch.Size,
    block_size: int,
    topk: int,
    *options: Any,
) -> SelectedBranch:
    (tokens, query_heads, dim), (key_rows, kv_heads, _) = q_shape, k_shape
    heads = Heads(kv_heads, query_heads // kv_heads, dim, dtype)
    shape = Shape(heads, Blocks(block_size, topk), tokens, key_rows, table_shape[1] - EXTRA_COLUMNS)
    return SelectedBranch(shape, *options)
