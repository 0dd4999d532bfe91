"""Runs the selected branch, on either schedule."""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cann_ops_tilelang._sizes import chunks
from cann_ops_tilelang.attention.nsa.contract import EXTRA_COLUMNS, MAX_TOKENS
from cann_ops_tilelang.attention.nsa.cuda.plan import (
    BandArguments,
    Blocks,
    ChunkArguments,
    Heads,
    Limits,
    Shape,
    UnroutedArguments,
    make_chunking,
)
from cann_ops_tilelang.attention.nsa.cuda.schedule import (
    first_key_major_position,
    prefers_key_major_backward,
)

# Built for blocks, the query-major kernel ignores its band, and mixes nothing.
_NO_BAND, _NO_MIX = BandArguments(), (0, None, None, None)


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


class Terms(NamedTuple):
    """The `row_terms` of the query heads from `first_head` on."""

    rows: Tensor
    first_head: int


class Finished(NamedTuple):
    """Queries whose selected gradient is made: in these partial rows, or else in `grad_q`."""

    routes: Tensor
    partials: Tensor
    first_head: int
    heads: int
    first_token: int
    tokens: int


class SelectedBranch:
    """One pass for one set of shapes, with all that those decide."""

    def __init__(
        self, shape: Shape, schedule: str, backward: bool, sms: int, limits: Limits
    ) -> None:
        self.shape = shape
        self.is_empty = not shape.tokens or not shape.key_rows
        if self.is_empty:
            return
        first = 0 if schedule == "fsa" else None
        if schedule == "auto" and backward:
            first = 0 if prefers_key_major_backward(shape) else None
        elif schedule == "auto":
            first = first_key_major_position(shape)
        self.key_major = first is not None
        # Forward, neighbours nearly always share the first block, their own and the one before.
        shared = shape.blocks.parts, 2 * shape.blocks.size - 1
        self._unrouted = UnroutedArguments(*shared, MAX_TOKENS if first is None else first)
        if backward or self.key_major:
            skipped = 0 if shape.cached else first or 0
            chunking = make_chunking(shape, sms, limits, self.key_major, backward, skipped)
            self._workspace = chunking.workspace
            self._sizes = chunking.piece_tokens, chunking.head_tiles
            self._head_chunks = list(chunks(shape.heads.kv, chunking.heads))
            self._token_chunks = [
                (skipped + start, tokens)
                for start, tokens in chunks(shape.tokens - skipped, chunking.tokens)
            ]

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
        listed = block_indices, *self._unrouted
        kernels.blocks_forward(
            *inputs, sequences, *listed, *_NO_BAND, scale, out, statistics, *_NO_MIX
        )
        if not self.key_major:
            return

        block, lists, partial_statistics, queue, routes, partial_out = self._workspace.allocate(out)
        partials, after_lists = (partial_out, partial_statistics), self._workspace.ends["lists"]
        for first_head, heads in self._head_chunks:
            for tokens in self._token_chunks:
                chunk = ChunkArguments(first_head, *tokens, *self._sizes, lists, queue, routes)
                kernels.clear(block, after_lists)
                kernels.route(block_indices, sequences, *self._unrouted, None, heads, *chunk)
                kernels.partial_forward(*inputs, scale, *chunk, *partials)
                merged = first_head, heads, *tokens, out, statistics
                kernels.merge_outputs(routes, *partials, scale, *merged)

    def differentiate(
        self,
        kernels: SimpleNamespace,
        inputs: Backward,
        terms_of: Callable[[int, int], Terms],
        block_indices: Tensor,
        sequences: Tensor,
        scale: float,
        grads: tuple[Tensor, Tensor, Tensor],
        finish: Callable[[Finished], None],
        reach: int = -1,
        near: Tensor | None = None,
    ) -> None:
        """The keys' gradients are always key-major. The schedule is that of the queries'.

        `terms_of` is given a first query head and a count. The tiles that begin within `reach` of a
        token are left out, and noted in `near`.
        """
        grad_q, grad_k, grad_v = grads
        block, lists, sums, queue, routes, partials = self._workspace.allocate(grad_q)
        after_lists, after_sums = self._workspace.ends["lists"], self._workspace.ends["sums"]
        routing = block_indices, sequences, *UnroutedArguments(reach=reach), near
        flags = int(torch.are_deterministic_algorithms_enabled()), int(self.key_major)
        group = self.shape.heads.group
        for first_head, heads in self._head_chunks:
            read = *inputs, *terms_of(first_head * group, heads * group)
            for tokens in self._token_chunks:
                chunk = ChunkArguments(first_head, *tokens, *self._sizes, lists, queue, routes)
                kernels.clear(block, after_lists if chunk.first_token else after_sums)
                kernels.route(*routing, heads, *chunk)
                kernels.blocks_key_gradients(*read, scale, *chunk, *flags, partials, sums)
                if self.key_major:
                    finish(Finished(routes, partials, first_head, heads, *tokens))
            kernels.narrow_sums(sums, first_head, heads, grad_k, grad_v)
            if not self.key_major:
                listed = sequences, block_indices, reach
                kernels.blocks_query_gradient(*read, *listed, scale, grad_q, first_head, heads)
                finish(Finished(routes, partials, first_head, heads, 0, self.shape.tokens))
            del read  # so that the next heads' terms take the place of these


@functools.lru_cache(maxsize=256)
def plan_branch(
    q_shape: torch.Size,
    k_shape: torch.Size,
    dtype: str,
    table_shape: torch.Size,
    cached: bool,
    block_size: int,
    topk: int,
    *options: Any,
) -> SelectedBranch:
    (tokens, query_heads, dim), (key_rows, kv_heads, _) = q_shape, k_shape
    heads = Heads(kv_heads, query_heads // kv_heads, dim, dtype)
    sequences = table_shape[1] - EXTRA_COLUMNS
    shape = Shape(heads, Blocks(block_size, topk), tokens, key_rows, sequences, cached)
    return SelectedBranch(shape, *options)
