"""Launches the selected branch on either schedule, for `selected_attention` and for `native`.

forward    blocks_forward                      the picks that are not routed, which may be all
           for each chunk, if key-major:
               clear, route, partial_forward, combine_outputs

backward   for each chunk of KV heads:
               for each chunk of tokens: clear, route, blocks_key_gradients
               convert_key_gradients
               blocks_query_gradient           unless key-major
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from cann_ops_tilelang._jit.loader import Kernels
from cann_ops_tilelang._sizes import chunks
from cann_ops_tilelang._torch.arguments import dtype_name
from cann_ops_tilelang.attention.nsa.contract import EXTRA_COLUMNS, LSE, MAX_TOKENS
from cann_ops_tilelang.attention.nsa.cuda.shapes import Heads
from cann_ops_tilelang.attention.nsa.selected.cuda.plan import (
    Blocks,
    Limits,
    Shape,
    UnroutedArguments,
    make_chunking,
)
from cann_ops_tilelang.attention.nsa.selected.cuda.schedule import (
    first_key_major_position,
    prefers_key_major_backward,
)

_LIMITS = Limits()


class BackwardInputs(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    grad_out: Tensor


class RowConstants(NamedTuple):
    """The row constants of the query heads from `first_head` on."""

    rows: Tensor
    first_head: int


class Finished(NamedTuple):
    """Queries whose gradient from this branch is complete.

    On the key-major schedule it is in these partial rows, and otherwise in `grad_q`.
    """

    routes: Tensor
    partials: Tensor
    first_head: int
    heads: int
    first_token: int
    tokens: int


class SelectedBranch:
    """The plan of one pass for one set of shapes, and the launches that carry it out."""

    def __init__(
        self, shape: Shape, schedule: str, backward: bool, sms: int, limits: Limits
    ) -> None:
        self.shape, self.limits = shape, limits
        self.is_empty = not shape.tokens or not shape.key_rows
        if self.is_empty:
            return
        # The position from which tokens take the key-major schedule, if any do.
        first = 0 if schedule == "fsa" else None
        if schedule == "auto" and backward:
            first = 0 if prefers_key_major_backward(shape) else None
        elif schedule == "auto":
            first = first_key_major_position(shape)
        self.key_major = first is not None
        # Neighbours nearly always share the first block, their own and the one before. So the
        # forward pass leaves those to the query-major kernel.
        self._unrouted = UnroutedArguments(
            first_tiles=shape.blocks.tiles_per_block,
            reach=2 * shape.blocks.size - 1,
            first_positions=MAX_TOKENS if first is None else first,
        )
        if backward or self.key_major:
            skipped = 0 if shape.cached else first or 0
            chunking = make_chunking(shape, sms, limits, self.key_major, backward, skipped)
            self._workspace = chunking.workspace
            self._item_tokens, self._head_tiles = chunking.item_tokens, chunking.head_tiles
            self._head_chunks = list(chunks(shape.heads.kv, chunking.heads))
            self._token_chunks = [
                (skipped + start, tokens)
                for start, tokens in chunks(shape.tokens - skipped, chunking.tokens)
            ]

    def attend(
        self,
        kernels: Kernels,
        *,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        block_indices: Tensor,
        sequences: Tensor,
        scale: float,
        out: Tensor,
        statistics: Tensor,
    ) -> None:
        """`kernels` are those of `programs.forward`."""
        unrouted = self._unrouted
        kernels.blocks_forward(
            q=q,
            k=k,
            v=v,
            sequences=sequences,
            block_indices=block_indices,
            first_tiles=unrouted.first_tiles,
            reach=unrouted.reach,
            first_positions=unrouted.first_positions,
            scale=scale,
            out=out,
            statistics=statistics,
        )
        if not self.key_major:
            return

        scratch = self._workspace.allocate(out)
        for first_head, heads in self._head_chunks:
            for first_token, tokens in self._token_chunks:
                kernels.clear(block=scratch.whole, vectors=self._workspace.ends["lists"])
                kernels.route(
                    block_indices=block_indices,
                    sequences=sequences,
                    first_tiles=unrouted.first_tiles,
                    reach=unrouted.reach,
                    first_positions=unrouted.first_positions,
                    near=None,
                    chunk_heads=heads,
                    first_head=first_head,
                    first_token=first_token,
                    chunk_tokens=tokens,
                    item_tokens=self._item_tokens,
                    head_tiles=self._head_tiles,
                    lists=scratch.lists,
                    queue=scratch.queue,
                    routes=scratch.routes,
                )
                kernels.partial_forward(
                    q=q,
                    k=k,
                    v=v,
                    scale=scale,
                    first_head=first_head,
                    first_token=first_token,
                    chunk_tokens=tokens,
                    item_tokens=self._item_tokens,
                    head_tiles=self._head_tiles,
                    lists=scratch.lists,
                    queue=scratch.queue,
                    routes=scratch.routes,
                    partial_out=scratch.partials,
                    partial_statistics=scratch.partial_statistics,
                )
                kernels.combine_outputs(
                    routes=scratch.routes,
                    partials=scratch.partials,
                    partial_statistics=scratch.partial_statistics,
                    scale=scale,
                    first_head=first_head,
                    chunk_heads=heads,
                    first_token=first_token,
                    chunk_tokens=tokens,
                    out=out,
                    statistics=statistics,
                )

    def differentiate(
        self,
        kernels: Kernels,
        inputs: BackwardInputs,
        *,
        block_indices: Tensor,
        sequences: Tensor,
        scale: float,
        grad_q: Tensor,
        grad_k: Tensor,
        grad_v: Tensor,
        constants_of: Callable[[int, int], RowConstants],
        finish: Callable[[Finished], None],
        reach: int = -1,
        near: Tensor | None = None,
    ) -> None:
        """The keys' gradients are always key-major. The schedule decides only on the queries'.

        Args:
            kernels: Those of `programs.backward`, or with `near` of `backward_beside_window`.
            constants_of: Gives the row constants, for a first query head and a count of heads.
            finish: Called with each set of queries, while their partial rows are still there.
            reach: The tiles that begin at most this far before their token are left to the caller.
            near: Gets a word for each KV head and token, which says which tiles those are.
        """
        scratch, ends = self._workspace.allocate(grad_q), self._workspace.ends
        deterministic = int(torch.are_deterministic_algorithms_enabled())
        group = self.shape.heads.group
        for first_head, heads in self._head_chunks:
            constants = constants_of(first_head * group, heads * group)
            for first_token, tokens in self._token_chunks:
                # The accumulators follow the lists, and add up all chunks of these heads' tokens.
                cleared = ends["lists" if first_token else "grad_kv_accum"]
                kernels.clear(block=scratch.whole, vectors=cleared)
                kernels.route(
                    block_indices=block_indices,
                    sequences=sequences,
                    first_tiles=0,
                    reach=reach,
                    first_positions=0,
                    near=near,
                    chunk_heads=heads,
                    first_head=first_head,
                    first_token=first_token,
                    chunk_tokens=tokens,
                    item_tokens=self._item_tokens,
                    head_tiles=self._head_tiles,
                    lists=scratch.lists,
                    queue=scratch.queue,
                    routes=scratch.routes,
                )
                kernels.blocks_key_gradients(
                    q=inputs.q,
                    k=inputs.k,
                    v=inputs.v,
                    grad_out=inputs.grad_out,
                    row_constants=constants.rows,
                    first_constant_head=constants.first_head,
                    scale=scale,
                    first_head=first_head,
                    first_token=first_token,
                    chunk_tokens=tokens,
                    item_tokens=self._item_tokens,
                    head_tiles=self._head_tiles,
                    lists=scratch.lists,
                    queue=scratch.queue,
                    routes=scratch.routes,
                    deterministic=deterministic,
                    with_queries=int(self.key_major),
                    partial_grad_q=scratch.partials,
                    grad_kv_accum=scratch.grad_kv_accum,
                )
                if self.key_major:
                    finish(
                        Finished(
                            scratch.routes, scratch.partials, first_head, heads, first_token, tokens
                        )
                    )
            kernels.convert_key_gradients(
                grad_kv_accum=scratch.grad_kv_accum,
                first_head=first_head,
                chunk_heads=heads,
                grad_k=grad_k,
                grad_v=grad_v,
            )
            if not self.key_major:
                kernels.blocks_query_gradient(
                    q=inputs.q,
                    k=inputs.k,
                    v=inputs.v,
                    grad_out=inputs.grad_out,
                    row_constants=constants.rows,
                    first_constant_head=constants.first_head,
                    sequences=sequences,
                    block_indices=block_indices,
                    reach=reach,
                    scale=scale,
                    grad_q=grad_q,
                    first_head=first_head,
                    chunk_heads=heads,
                )
                finish(
                    Finished(
                        scratch.routes, scratch.partials, first_head, heads, 0, self.shape.tokens
                    )
                )
            del constants  # so that those of the next heads can reuse their memory


def plan_branch(
    q: Tensor,
    k: Tensor,
    sequences: Tensor,
    block_size: int,
    topk: int,
    schedule: str,
    sms: int,
    *,
    backward: bool = False,
    cached: bool = False,
    freed_bytes: int | None = None,
) -> SelectedBranch:
    """With `freed_bytes`, the workspace is sized to take the place of that much freed memory."""
    limits = _LIMITS if freed_bytes is None else _LIMITS.in_place_of(freed_bytes)
    return _plan(
        q.shape,
        k.shape,
        sequences.shape,
        dtype_name(q),
        block_size,
        topk,
        schedule,
        sms,
        backward,
        cached,
        limits,
    )


@functools.lru_cache(maxsize=256)
def _plan(
    q_shape: torch.Size,
    k_shape: torch.Size,
    table_shape: torch.Size,
    dtype: str,
    block_size: int,
    topk: int,
    schedule: str,
    sms: int,
    backward: bool,
    cached: bool,
    limits: Limits,
) -> SelectedBranch:
    (tokens, query_heads, dim), (key_rows, kv_heads, _) = q_shape, k_shape
    heads = Heads(kv_heads, query_heads // kv_heads, dim, dtype)
    sequences = table_shape[1] - EXTRA_COLUMNS
    shape = Shape(heads, Blocks(block_size, topk), tokens, key_rows, sequences, cached)
    return SelectedBranch(shape, schedule, backward, sms, limits)


def fill_without_keys(out: Tensor, statistics: Tensor) -> None:
    """Write the results of rows that see no key, for a plan that `is_empty`."""
    out.zero_()
    statistics.zero_()[..., LSE].fill_(-math.inf)
